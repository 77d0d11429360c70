"""`roundhouse import` from a real Tarantool."""

import os
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import servers
import tarantool
from servers import PASSWORD, WAIT_SECONDS
from tarantool.const import ITERATOR_ALL
from tarantool.error import DatabaseError

UNSUPPORTED = """
local function space(name, options, primary)
    local created = box.schema.space.create(name .. suffix, options)
    created:create_index('primary', primary)
    created:insert{'a', {1, 2}}
    box.schema.user.grant('guest', 'read', 'space', created.name)
    return created
end
local text = {parts = {1, 'string'}}
space('disk', {engine = 'vinyl'}, text)
space('mine', {is_local = true}, text)
space('folded', {}, {parts = {{1, 'string', collation = 'unicode_ci'}}})
space('places', {}, text):create_index('near', {type = 'rtree', parts = {2, 'array'}})
box.schema.func.create('native' .. suffix, {language = 'C'})
box.schema.user.grant('guest', 'execute', 'function', 'native' .. suffix)
box.execute(('CREATE TABLE t%s (a INT PRIMARY KEY, CONSTRAINT up CHECK (a > 0))'):format(suffix))
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    with servers.tarantool(tmp_path / "source") as running:
        running.command[-1] = running.address  # a restart keeps the port
        yield running


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    with servers.roundhouse(tmp_path / "target") as running:
        yield running


def connect(server, user="admin", password=PASSWORD):
    host, port = server.address.split(":")
    return closing(tarantool.Connection(host, int(port), user=user, password=password))


def lua(source, code):
    with connect(source) as connection:
        return connection.eval(code).data


def rows(server, space):
    with connect(server) as connection:
        return sorted(connection.select(space, iterator=ITERATOR_ALL).data, key=repr)


@contextmanager
def importing(source, target, *options, user="admin", password=PASSWORD):
    command = [target.command[0], "import", "--from", f"{user}@{source.address}", *options]
    with subprocess.Popen(
        [*command, "--data", target.folder / "data"],
        env={**os.environ, "ROUNDHOUSE_FROM_PASSWORD": password},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            print(process.stdout.closed or process.stdout.read())


def read_until(process, words):
    assert any(print(line) or words in line for line in process.stdout), words


def outcome(process, status=0):
    process.wait(WAIT_SECONDS)
    output = process.stdout.read()
    assert process.returncode == status, output
    return output


def run(source, target, *options, status=0, **login):
    with importing(source, target, *options, **login) as process:
        return outcome(process, status)


def contents(server):
    """All that is not built in."""

    def own_grant(row):
        return not (row[2] == "function" and row[3] < 68 or row[2] == "space" and row[3] < 512)

    own = {
        "_schema": lambda row: row[0] not in ("cluster", "version"),
        "_space": lambda row: row[0] >= 512,
        "_index": lambda row: row[0] >= 512,
        "_func": lambda row: row[0] >= 68,
        "_user": lambda row: row[0] not in (0, 1, 2, 3, 31),
        "_priv": lambda row: row[1] not in (1, 31) and own_grant(row),
        **dict.fromkeys(["_sequence", "_sequence_data", "_space_sequence", "_truncate"], bool),
    }
    found = {space: list(filter(keep, rows(server, space))) for space, keep in own.items()}
    with connect(server) as connection:
        for space, index, _, kind, *_ in found["_index"]:
            tuples = connection.select(space, index=index, iterator=ITERATOR_ALL).data
            found[space, index] = tuples if kind == "tree" else sorted(tuples)
    return found


def assert_identical(source, target):
    expected, found = contents(source), contents(target)
    # Tarantool's rows leave out what auto-increment has drawn.
    current = "return box.sequence.{}:current()".format
    values = [[row[0], *lua(source, current(row[2]))] for row in expected["_sequence"]]
    expected["_sequence_data"] = sorted(values, key=repr)
    assert expected.keys() == found.keys()
    for part in expected:
        assert found[part] == expected[part], part


def test_an_import_under_writes_ends_identical(source, target):
    lua(source, Path(__file__).with_name("import_source.lua").read_text())
    with importing(source, target, "--follow", user="copier", password="copier secret") as process:
        read_until(process, "following the source")
        lua(source, "box.space.doomed:drop()")
        goal = lua(source, "return steps")[0] + 300
        with connect(target) as reader:
            while lua(source, "return steps")[0] < goal:
                accounts = reader.select("accounts", limit=20)
                assert sum(balance for _, balance, _ in accounts) == 2000
        lua(source, "writing = false assert(writer:join()) for _ = 1, 120 do write() end")
        process.send_signal(signal.SIGTERM)
        output = outcome(process)
    assert "the target has all that the source has" in output
    assert "secret" not in output
    assert len(rows(source, "_cluster")) == 1
    assert_identical(source, target)
    target.restart()
    assert_identical(source, target)
    with connect(target, "ann", "old secret") as ann:
        assert ann.select("accounts", 777).data == [[777, 100, "name 777"]]
        with pytest.raises(DatabaseError):
            ann.delete("accounts", 777)
    with connect(target, "round5", "round5") as late:
        assert late.select("round5b").data == [[1, "round5"]]


def test_following_resumes_after_a_break(source, target):
    lua(source, "box.schema.space.create('s'):create_index('primary')")
    count = "for _ = 1, 500 do box.space.s:upsert({1, 1}, {{'+', 2, 1}}) end"
    with importing(source, target, "--follow") as process:
        read_until(process, "following the source")
        lua(source, count)
        source.restart()
        lua(source, count)
        read_until(process, "lost the source")
        process.send_signal(signal.SIGINT)
        outcome(process)
    assert rows(target, "s") == [[1, 1000]]


def test_heartbeats_keep_an_idle_connection(source, target):
    lua(source, "box.cfg{replication_timeout = 0.25}")
    with importing(source, target, "--follow") as process:
        read_until(process, "following the source")
        time.sleep(2)
        process.send_signal(signal.SIGINT)
        assert "lost the source" not in outcome(process)


def test_another_server_at_the_address_is_not_followed(source, target):
    with importing(source, target, "--follow") as process:
        read_until(process, "following the source")
        process.send_signal(signal.SIGSTOP)
        source.kill()
        for path in [*source.folder.glob("*.snap"), *source.folder.glob("*.xlog")]:
            path.unlink()
        source.start()
        process.send_signal(signal.SIGCONT)
        assert "another replica set" in outcome(process, 1)


def test_what_cannot_be_held_is_named_first(source, target):
    lua(source, "suffix = '1'" + UNSUPPORTED)
    before = contents(target)
    output = run(source, target, status=1)
    for name in ["disk1", "mine1", "folded1", "near", "native1", "UP"]:
        assert f"'{name}'" in output
    assert contents(target) == before

    with importing(source, target, "--follow", "--skip-unsupported", "--vinyl-as-memtx") as process:
        read_until(process, "following the source")
        lua(source, "suffix = '2'" + UNSUPPORTED)
        lua(source, "box.space.folded1:drop() box.space.mine1:drop() box.space.disk1:insert{'b'}")
        process.send_signal(signal.SIGINT)
        assert "skipping function 'native2'" in outcome(process)
    names = {row[2] for row in contents(target)["_space"]}
    assert names == {"disk1", "places1", "T1", "disk2", "places2", "T2", "folded2"}
    for space in ["disk1", "disk2", "places1", "places2"]:
        assert rows(target, space) == rows(source, space)


def test_an_unsupported_change_stops_the_following(source, target):
    with importing(source, target, "--follow") as process:
        read_until(process, "following the source")
        lua(source, "box.schema.space.create('disk', {engine = 'vinyl'})")
        assert "space 'disk'" in outcome(process, 1)


def test_a_clash_is_refused(source, target):
    lua(source, "box.schema.space.create('s'):create_index('primary') box.space.s:insert{1}")
    assert "has all" in run(source, target, "--until-caught-up")
    lua(source, "box.space.s:insert{2}")
    assert "space 's': its id is taken" in run(source, target, "--skip-unsupported", status=1)
    assert rows(target, "s") == [[1]]


def test_a_bad_login_is_explained_without_the_password(source, target):
    output = run(source, target, password="wrong words", status=1)
    assert "cannot log in as admin" in output
    assert "wrong words" not in output
    assert "'replication'" in run(source, target, user="guest", status=1)


def test_a_tarantool_folder_points_to_import(source, target):
    options = ["--data", source.folder, "--listen", "off", "--http", "off"]
    command = [target.command[0], "serve", *options, "--scribe", "off"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False
    )
    assert result.returncode == 1
    assert "roundhouse import" in result.stderr
