"""A server with every log input open, and an agent for it."""

import json
import os
import subprocess
from pathlib import Path

import servers
from processes import wait_for

BINARY = Path(os.environ["ROUNDHOUSE_BIN"]).resolve()


def serve(folder, config="", **ports):
    """`ports` gives flags such as `syslog_tls` their addresses. Port 0 is a free one."""
    (folder / "roundhouse.toml").write_text(config)
    server = servers.roundhouse(folder)
    server.command += ["--config", "roundhouse.toml"]
    for name, address in {"scribe": "0", **ports}.items():
        flag = "--" + name.replace("_", "-")
        if flag in server.command:
            server.command[server.command.index(flag) + 1] = address
        else:
            server.command += [flag, address]
    return server


def agent(folder, to, *options):
    where = ["--state", folder / "state", "--to", to, "--category", "{name}"]
    return [BINARY, "tail", folder / "logs" / "*.log", *where, *options]


def log(server, *arguments):
    command = [BINARY, "log", *arguments, "--data", server.folder / "data"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def counts(server):
    return {found["category"]: found["end"] for found in json.loads(log(server, "list", "--json"))}


def read(server, category, count=1):
    """All messages, as bytes, once there are so many."""
    wait_for(lambda: counts(server).get(category, 0) >= count)
    return log(server, "read", category).split(b"\n")[:-1]
