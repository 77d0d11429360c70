"""The agent, following a file that grows for as long as a test runs."""

import contextlib
import subprocess
import threading

from cluster import BINARY
from processes import running, wait_for


@contextlib.contextmanager
def agent_ships_every_line_once(cluster):
    path, lines, is_over = cluster.folder / "app.log", [], threading.Event()
    path.touch()

    def write():
        with open(path, "a") as file:
            while not is_over.wait(0.02):
                lines.append(f"line {len(lines)}")
                print(lines[-1], file=file, flush=True)

    servers = ",".join(f"{node.host}:1463" for node in cluster.nodes)
    command = [BINARY, "tail", "--to", servers, "--category", "app", path]
    command += ["--state", cluster.folder / "agent"]
    writer = threading.Thread(target=write)
    with open(cluster.folder / "agent.log", "w") as log:
        with running(command, stdout=log, stderr=subprocess.STDOUT):
            writer.start()
            try:
                yield
            finally:
                is_over.set()
                writer.join()
            for node in cluster.nodes:

                def read(node=node):
                    stored = node.command("log", "read", "app").stdout.splitlines()
                    return lines[-1] in stored and stored

                assert wait_for(read) == lines
