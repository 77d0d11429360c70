"""A MinIO on loopback, and mounts of it. All of this needs root."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import processes
from processes import WAIT_SECONDS, direct, free_address

BINARY = Path(os.environ["ROUNDHOUSE_BIN"]).resolve()
MIB = 1 << 20


def wait_for(find):
    """An OSError counts as not yet."""

    def attempt():
        with contextlib.suppress(OSError):
            return find()

    return processes.wait_for(attempt)


def run(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": 3600, **options}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout + done.stderr


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


@contextlib.contextmanager
def open_folder():
    """A temporary folder that other users can enter, with a path short enough for sockets."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Minio(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder, address = self.enter_context(open_folder()), free_address()
        self.variables = {
            "PATH": os.environ["PATH"],
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
        }
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": self.folder,
            "MINIO_ROOT_USER": self.variables["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = ["minio", "server", self.folder / "data", "--address", address]
        self.process = self.enter_context(running(command, self.folder / "log", env=settings))
        wait_for(lambda: direct.open(f"http://{address}/minio/health/cluster"))

    def new_bucket(self):
        """On one drive, a bucket is a folder."""
        name = uuid.uuid4().hex
        (self.folder / "data" / name).mkdir()
        return f"s3://{name}/some/prefix"

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Mount(contextlib.ExitStack):
    """One machine: a data folder, a mount point and the command that joins them."""

    def __init__(self, variables, *options):
        super().__init__()
        self.folder, self.variables = self.enter_context(open_folder()), variables
        self.point, self.data = self.folder / "point", self.folder / "data"
        self.point.mkdir()
        self.command = ["mount", self.point, "--data", self.data, "--allow-other", *options]
        self.process = None
        self.callback(self.clean_up)

    def __truediv__(self, name):
        return self.point / name

    def log(self):
        return (self.folder / "log").read_text()

    def is_mounted(self):
        return f" {self.point} " in Path("/proc/mounts").read_text()

    def try_start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [BINARY, *self.command], env=self.variables, stdout=subprocess.PIPE, stderr=log
            )
        with self.process.stdout as lines:
            return b"ready\n" in lines

    def start(self):
        assert self.try_start(), self.log()
        return self

    def refusal(self):
        """The last line of a start that must fail."""
        assert not self.try_start() and self.process.wait() == 1 and not self.is_mounted()
        return self.log().splitlines()[-1]

    def stop(self):
        self.process.terminate()
        assert self.process.wait(WAIT_SECONDS) == 0, self.log()
        assert not self.is_mounted()

    def kill(self):
        assert self.process.poll() is None, self.log()
        self.process.kill()
        self.process.wait()

    def wipe_cache(self):
        shutil.rmtree(next(self.data.glob("volumes/*/cache")))

    def fs(self, *words):
        command = [BINARY, "fs", *words, "--data", self.data, "--json"]
        command += [word for word in map(str, self.command) if word.startswith("--volume=")]
        return json.loads(run(*command, env=self.variables).splitlines()[0])

    def assert_sound(self):
        assert self.fs("check", "--read-data")["problems"] == []

    def clean_up(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            # pytest shows this when a test fails.
            print(self.log()[-3000:])
        if self.is_mounted():
            run("fusermount3", "-u", "-z", self.point)
