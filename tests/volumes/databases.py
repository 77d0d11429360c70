"""The two databases that hold shared volumes, on loopback."""

import contextlib
import os
import socket
import subprocess
import uuid

import mounts
import servers
from processes import free_address


class Database(contextlib.ExitStack):
    def __init__(self, engine):
        super().__init__()
        self.address, self.folder = free_address(), self.enter_context(mounts.open_folder())
        host, port = self.address.split(":")
        if engine == "roundhouse":
            self.url = f"roundhouse://admin:{servers.PASSWORD}@{self.address}"
            self.command = servers.roundhouse(self.folder, listen=self.address).command
        else:
            self.url = f"mysql://files:{servers.PASSWORD}@{self.address}/volumes"
            options = ["--no-defaults", f"--datadir={self.folder}/data", "--user=root"]
            mounts.run("mariadb-install-db", *options, "--skip-test-db")
            (self.folder / "init.sql").write_text(
                "CREATE DATABASE IF NOT EXISTS volumes;\n"
                f"GRANT ALL ON volumes.* TO files@'{host}' IDENTIFIED BY '{servers.PASSWORD}';\n"
            )
            place = [f"--bind-address={host}", f"--port={port}", f"--socket={self.folder}/socket"]
            start = ["--skip-name-resolve", f"--init-file={self.folder}/init.sql"]
            self.command = ["/usr/sbin/mariadbd", *options, *place, *start]
        self.standby = self.spawn_waiting()
        self.start()

    def spawn_waiting(self):
        """A new process closes this one's files, which on a shared volume needs the database."""
        command = ["sh", "-c", 'read _ && exec "$@"', "-", *self.command]
        variables = {**os.environ, "ROUNDHOUSE_ADMIN_PASSWORD": servers.PASSWORD}
        options = {"cwd": self.folder, "env": variables, "stdin": subprocess.PIPE}
        return self.enter_context(mounts.running(command, self.folder / "log", **options))

    def start(self):
        def greets():
            with socket.create_connection(tuple(self.address.split(":"))) as probe:
                return probe.recv(1)

        self.process = self.standby
        with self.process.stdin as go:
            go.write(b"\n")
        mounts.wait_for(greets)
        self.standby = self.spawn_waiting()

    def crash(self):
        self.process.kill()
        self.process.wait()
        self.start()

    def new_volume(self):
        return ["--meta", self.url, f"--volume=v-{uuid.uuid4().hex[:8]}"]
