import subprocess
from pathlib import Path

from servers import PASSWORD, WAIT_SECONDS


def test_every_operation(server):
    command = ["tarantool", Path(__file__).with_name("net_box.lua"), server.address, PASSWORD]
    client = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_SECONDS)
    assert (client.returncode, client.stdout) == (0, "done\n"), client.stderr
