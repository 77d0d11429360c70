"""The two databases that hold shared volumes, on loopback."""

import contextlib
import os
import subprocess
import uuid

import mounts
import servers
from processes import free_address


class Database(contextlib.ExitStack):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.address = engine, free_address()
        self.folder = self.enter_context(mounts.open_folder())
        if engine == "roundhouse":
            self.url = f"roundhouse://admin:{servers.PASSWORD}@{self.address}"
            self.server = self.enter_context(servers.roundhouse(self.folder, listen=self.address))
            return
        self.url = f"mysql://files:{servers.PASSWORD}@{self.address}/volumes"
        self.options = ["--no-defaults", f"--datadir={self.folder}/data", "--user=root"]
        mounts.run("mariadb-install-db", *self.options, "--skip-test-db")
        self.start_mariadb()
        user = f"files@'127.0.0.1' IDENTIFIED BY '{servers.PASSWORD}'"
        self.sql(f"CREATE DATABASE volumes; GRANT ALL ON volumes.* TO {user}").check_returncode()

    def sql(self, text):
        client = ["mariadb", "--no-defaults", f"--socket={self.folder}/socket", "--execute", text]
        return subprocess.run(client, capture_output=True)

    def start_mariadb(self):
        host, port = self.address.split(":")
        place = [f"--bind-address={host}", f"--port={port}", f"--socket={self.folder}/socket"]
        command = ["mariadbd", *self.options, *place, "--skip-name-resolve"]
        variables = {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        self.process = self.enter_context(
            mounts.running(command, self.folder / "log", env=variables)
        )
        mounts.wait_for(lambda: self.sql("SELECT 1").returncode == 0)

    def crash(self):
        if self.engine == "roundhouse":
            return self.server.restart()
        self.process.kill()
        self.process.wait()
        self.start_mariadb()

    def new_volume(self):
        return ["--meta", self.url, f"--volume=v-{uuid.uuid4().hex[:8]}"]
