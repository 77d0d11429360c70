"""Running other programs on loopback, and waiting for them."""

import contextlib
import socket
import subprocess
import time
import urllib.request

WAIT_SECONDS = 60
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_for(find):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
