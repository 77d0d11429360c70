"""A server that answers HTTP, load for it, and a Prometheus to scrape it, all on loopback."""

import base64
import contextlib
import itertools
import json
import os
import socket
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import servers
import tarantool
from processes import direct, free_address, running

BINARY = Path(os.environ["ROUNDHOUSE_BIN"]).resolve()
DEPLOY = Path(__file__).parents[2] / "docs" / "deploy"
SMALL = ["--keys", "5k", "--shape", "4x10"]
MARKUP = '<img src=x onerror=alert(1)>"</script>\\'


def watched(folder):
    server = servers.roundhouse(folder)
    server.http = free_address()
    server.command[server.command.index("--http") + 1] = server.http
    return server


@contextlib.contextmanager
def with_volume(server):
    """Starts the server with memcached's port, and a mount that is used until it ends."""

    def use():
        with contextlib.suppress(OSError):
            while True:
                (point / "file").write_bytes(b"text")
                (point / "file").read_bytes()
                time.sleep(0.2)

    point = server.folder / "point"
    point.mkdir()
    (server.folder / "volume.toml").write_text('[[mount]]\npath = "point"\n')
    server.command += ["--config", "volume.toml", "--memcached", "0"]
    try:
        with server:
            threading.Thread(target=use, daemon=True).start()
            yield server
    finally:
        subprocess.run(["fusermount3", "-u", "-z", point])


def connect(server):
    host, port = server.address.rsplit(":", 1)
    return tarantool.connect(host, int(port), user="admin", password=servers.PASSWORD)


def scrape(server):
    return direct.open(f"http://{server.http}/metrics").read().decode()


def series(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def bench_command(server, *options):
    login = f"admin:{servers.PASSWORD}@{server.address}"
    return [BINARY, "bench", *SMALL, "--server", login, *options]


def send_logs(server):
    """Sends lines by HTTP until the server ends."""
    login = base64.b64encode(f"admin:{servers.PASSWORD}".encode()).decode()
    with contextlib.suppress(OSError):
        for category in itertools.cycle([MARKUP, "orders", "orders"]):
            url = f"http://{server.http}/logs/{urllib.parse.quote(category, safe='')}"
            headers = {"Authorization": f"Basic {login}"}
            direct.open(urllib.request.Request(url, b"a line\n" * 20, headers)).close()
            time.sleep(0.05)


def use_cache(server):
    """Sets and gets items until the server ends."""
    host, port = server.addresses["memcached"].rsplit(":", 1)
    with contextlib.suppress(OSError), socket.create_connection((host, port)) as client:
        while True:
            client.sendall(b"set key 0 1 1\r\nx\r\nget key\r\nget absent\r\n")
            client.recv(4096)
            time.sleep(0.1)


@contextlib.contextmanager
def under_load(server):
    """Keeps every part of the server at work, under names that are markup."""
    program = """
        local space = box.schema.space.create(...)
        space:create_index('key')
        require('fiber').create(function()
            for key = 1, math.huge do space:replace{key % 100} require('fiber').sleep(0.01) end
        end)
    """
    connect(server).eval(program, [MARKUP])
    # The tiers hold nothing, and so have no price, until a segment is written.
    for command in (["send", "orders", "a line"], ["move", "--to", "warm"]):
        data = ["--data", server.folder / "data"]
        subprocess.run([BINARY, "log", *command, *data], check=True, stdout=subprocess.DEVNULL)
    threading.Thread(target=send_logs, args=[server], daemon=True).start()
    threading.Thread(target=use_cache, args=[server], daemon=True).start()
    load = bench_command(server, "mixed", "--rate", "2k", "--runs", "1", "--duration", "10m")
    with running(load, stdout=subprocess.DEVNULL) as process:
        yield
        assert process.poll() is None, "the load ended early"


class Prometheus:
    def __init__(self, folder, server):
        self.address = free_address()
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(DEPLOY / "alerts.yml")],
            "scrape_configs": [
                {"job_name": "roundhouse", "static_configs": [{"targets": [server.http]}]}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.command = [
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/tsdb",
            f"--web.listen-address={self.address}",
            "--log.level=warn",
        ]

    def query(self, expression):
        """The labels and value of each series; none while Prometheus starts."""
        form = urllib.parse.urlencode({"query": expression}).encode()
        try:
            answer = json.load(direct.open(f"http://{self.address}/api/v1/query", form))
        except OSError as error:
            assert getattr(error, "code", 503) == 503, f"{expression}: {error.read()}"
            return []
        return [(found["metric"], float(found["value"][1])) for found in answer["data"]["result"]]
