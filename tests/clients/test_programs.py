"""The programs that test `roundhouse run` pass under Tarantool, so they expect its behaviour."""

import os
import subprocess
from pathlib import Path

import pytest
from servers import WAIT_SECONDS

ROOT = Path(__file__).parents[2]
FILES = sorted(ROOT.glob("tests/programs/*.lua"))
assert FILES


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_tarantool_agrees(file, tmp_path):
    run = subprocess.run(
        ["tarantool", file],
        capture_output=True,
        text=True,
        timeout=WAIT_SECONDS,
        cwd=tmp_path,
        env=os.environ | {"LUA_PATH": f"{ROOT}/shard/lua/tests/lua/?/init.lua"},
    )
    assert run.returncode == 0 and "\nok - " in run.stdout, run.stdout + run.stderr
