"""Starts Roundhouse and Tarantool on loopback, each with its own folder."""

import os
import subprocess
import threading
from pathlib import Path

PASSWORD = "test-password"
WAIT_SECONDS = 60


class Server:
    """A process that prints `listening iproto ADDRESS` and then `ready`."""

    def __init__(self, folder, command):
        self.folder, self.command = folder, command

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *failure):
        self.kill()
        # pytest shows this when a test fails.
        print((self.folder / "stderr.log").read_text(errors="replace")[-2000:])

    def start(self):
        with open(self.folder / "stderr.log", "ab") as log:
            self.process = subprocess.Popen(
                self.command,
                cwd=self.folder,
                env={**os.environ, "ROUNDHOUSE_ADMIN_PASSWORD": PASSWORD},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        watchdog = threading.Timer(WAIT_SECONDS, self.process.kill)
        watchdog.start()
        try:
            self.addresses = {}
            for line in self.process.stdout:
                if line.startswith("listening "):
                    self.addresses[line.split()[1]] = line.split()[-1]
                if line.startswith("listening iproto "):
                    self.address = line.removeprefix("listening iproto ").strip()
                elif line.startswith("listening iproto+tls "):
                    self.tls_address = line.split()[-1]
                elif line == "ready\n":
                    return
        finally:
            watchdog.cancel()
        raise RuntimeError(f"not ready: {(self.folder / 'stderr.log').read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self):
        self.kill()
        self.start()


def roundhouse(folder, shards=2, listen="127.0.0.1:0", scribe="off"):
    binary = Path(os.environ["ROUNDHOUSE_BIN"]).resolve()
    cpus = sorted(os.sched_getaffinity(0))
    cores = ",".join(str(cpus[shard % len(cpus)]) for shard in range(shards))
    options = ["--data", "data", "--cores", cores, "--listen", listen, "--http", "off"]
    return Server(folder, [binary, "serve", *options, "--scribe", scribe])


def tarantool(folder):
    return Server(folder, ["tarantool", Path(__file__).with_name("peer.lua"), "127.0.0.1:0"])
