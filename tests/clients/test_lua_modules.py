"""The Lua modules' tests pass under Tarantool, so what they expect is its behaviour."""

import subprocess
from pathlib import Path

import pytest
from servers import WAIT_SECONDS

FOLDER = Path(__file__).parents[2] / "shard/lua/tests/lua"
FILES = sorted(set(FOLDER.glob("*.lua")) - {FOLDER / "beyond_the_oracle.lua"})
assert FILES


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_tarantool_agrees(file):
    run = subprocess.run(["tarantool", file], capture_output=True, text=True, timeout=WAIT_SECONDS)
    assert run.returncode == 0 and "\nok - " in run.stdout, run.stdout + run.stderr
