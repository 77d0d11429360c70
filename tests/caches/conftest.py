import os
import subprocess
import time
from pathlib import Path

import pytest
import servers
import tarantool


def split(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


@pytest.fixture
def server(tmp_path):
    """Three shards with both protocols, running the program beside this file."""
    server = servers.roundhouse(tmp_path, shards=3)
    server.command += ["--memcached", "127.0.0.1:0", "--legacy", "127.0.0.1:0"]
    server.command += ["--legacy-user", "old", Path(__file__).with_name("app.lua")]
    with server:
        server.port = lambda protocol: split(server.addresses[protocol])
        yield server


@pytest.fixture
def modern(server):
    db = tarantool.Connection(*server.port("iproto"), user="admin", password=servers.PASSWORD)
    yield db
    db.close()


@pytest.fixture
def memcached(tmp_path):
    """The address of a real memcached."""
    ports = tmp_path / "ports"
    command = ["memcached", "-l", "127.0.0.1", "-p", "-1", "-U", "0", "-t", "1", "-u", "root"]
    with subprocess.Popen(command, env={**os.environ, "MEMCACHED_PORT_FILENAME": ports}) as peer:
        try:
            deadline = time.monotonic() + servers.WAIT_SECONDS
            while not ports.exists():
                assert peer.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.01)
            yield "127.0.0.1", int(ports.read_text().split()[2])
        finally:
            peer.kill()
