"""The Lua modules' tests pass under Tarantool, so what they expect is its behaviour."""

import subprocess
from pathlib import Path

import pytest
from servers import WAIT_SECONDS

ROOT = Path(__file__).parents[2]
FILES = sorted(
    file
    for folder in ["shard/lua/tests/lua", "tests/lua_box"]
    for file in (ROOT / folder).glob("*.lua")
    if file.stem != "beyond_the_oracle"
)
assert FILES


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_tarantool_agrees(file, tmp_path):
    run = subprocess.run(
        ["tarantool", file], cwd=tmp_path, capture_output=True, text=True, timeout=WAIT_SECONDS
    )
    assert run.returncode == 0 and "\nok - " in run.stdout, run.stdout + run.stderr
