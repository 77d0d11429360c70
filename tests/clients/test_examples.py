"""The documented clients get the documented answers from each example, under both servers."""

import doctest
import re
import time
from pathlib import Path

import pytest
import servers
import tarantool

DOCS = Path(__file__).parents[2] / "docs"
LINK_AND_SNIPPET = re.compile(r"\(examples/(\w+)\.lua\).*?```pycon\n(.*?)```", re.DOTALL)
SNIPPETS = dict(LINK_AND_SNIPPET.findall((DOCS / "examples.md").read_text()))
assert set(SNIPPETS) == {file.stem for file in (DOCS / "examples").glob("*.lua")}


@pytest.fixture(params=[servers.roundhouse, servers.tarantool], ids=lambda start: start.__name__)
def db(request, tmp_path, name):
    server = request.param(tmp_path)
    server.command.append(DOCS / "examples" / f"{name}.lua")
    with server:
        # A second start must find what the first created.
        server.restart()
        host, port = server.address.rsplit(":", 1)
        yield tarantool.connect(host, int(port), user="admin", password=servers.PASSWORD)


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_snippet_prints_what_the_page_shows(db, name):
    names = {"db": db, "tarantool": tarantool}
    snippet = doctest.DocTestParser().get_doctest(SNIPPETS[name], names, name, None, None)
    results = doctest.DocTestRunner().run(snippet)
    assert results.attempted > 0 and results.failed == 0


@pytest.mark.parametrize("name", ["sessions"])
def test_the_fiber_deletes_only_expired_sessions(db):
    [lasting] = db.call("session_open", "lasting", 3600)
    db.call("session_open", "brief", 0.01)
    deadline = time.monotonic() + servers.WAIT_SECONDS
    while len(db.select("sessions")) > 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [session[0] for session in db.select("sessions")] == [lasting]
