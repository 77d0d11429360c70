"""Tarantool's own console client works here."""

import subprocess

from servers import PASSWORD, WAIT_SECONDS, roundhouse


def test_tarantoolctl_connects(tmp_path):
    with roundhouse(tmp_path) as server:
        command = ["tarantoolctl", "connect", f"admin:{PASSWORD}@{server.address}"]
        client = subprocess.run(
            command, input="6 * 7\n", capture_output=True, text=True, timeout=WAIT_SECONDS
        )
    assert "---\n- 42\n...\n" in client.stdout, client.stderr
