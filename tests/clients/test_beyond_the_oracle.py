"""What Tarantool 2.6 cannot vouch for: pagination, and cases in PEER_BUGS.md."""

import pytest
import servers
import wire
from random_values import decimal
from wire import INDEX, ITERATOR, KEY, LIMIT, SPACE, TUPLE, Raw

ROWS = [[key, key % 4 or None] for key in range(30)]


def insert(connection, space, row):
    return connection.ask(wire.INSERT, {SPACE: space, TUPLE: row})


def create_space(connection, *indexes):
    insert(connection, wire.SPACES, [512, 1, "things", "memtx", 0, {}, []]).rows()
    for number, (kind, part) in enumerate(indexes):
        row = [512, number, f"index{number}", kind, {"unique": number == 0}, [part]]
        insert(connection, wire.INDEXES, row).rows()


def select(connection, options):
    return connection.ask(wire.SELECT, {SPACE: 512, KEY: [], LIMIT: wire.NO_LIMIT} | options)


@pytest.fixture
def connection(tmp_path):
    with servers.roundhouse(tmp_path) as server, wire.Connection(server.address) as connection:
        yield connection


@pytest.fixture
def filled(connection):
    nullable = {"field": 1, "type": "unsigned", "is_nullable": True}
    create_space(connection, ("tree", [0, "unsigned"]), ("tree", nullable))
    for row in ROWS:
        insert(connection, 512, row).rows()
    return connection


def pages(connection, query, resume_by):
    """Yields pages of up to three rows."""
    resume = {}
    for _ in ROWS:
        reply = select(connection, query | resume | {LIMIT: 3, wire.FETCH_POSITION: True})
        if not reply.rows():
            assert reply.field(wire.POSITION) is None
            return
        yield reply.rows()
        last = reply.field(wire.POSITION) if resume_by == wire.AFTER_POSITION else reply.rows()[-1]
        resume = {resume_by: last}
    pytest.fail("the pages never end")


@pytest.mark.parametrize("resume_by", [wire.AFTER_POSITION, wire.AFTER_TUPLE])
def test_pages_add_up_to_the_whole_result(filled, resume_by):
    assert select(filled, {}).rows() == ROWS
    for index, key in [(0, []), (0, [14]), (1, []), (1, [2]), (1, [None])]:
        for iterator in range(7):
            query = {INDEX: index, KEY: key, ITERATOR: iterator}
            paged = [row for page in pages(filled, query, resume_by) for row in page]
            assert paged == select(filled, query).rows(), query


def test_a_position_outlives_its_tuple(filled):
    seen = []
    for page in pages(filled, {INDEX: 1}, wire.AFTER_POSITION):
        seen += page
        filled.ask(wire.DELETE, {SPACE: 512, KEY: page[-1][:1]}).rows()
    assert seen == sorted(ROWS, key=lambda row: row[1] or 0)


def test_a_position_that_does_not_fit_is_refused(filled):
    assert select(filled, {wire.AFTER_POSITION: "nonsense"}).code != 0
    assert select(filled, {wire.AFTER_TUPLE: ["text"]}).code != 0
    assert select(filled, {wire.AFTER_TUPLE: ROWS[27]}).rows() == ROWS[28:]


@pytest.mark.parametrize("kind", ["hash", "tree"])
def test_keys_are_equal_by_value(connection, kind):
    create_space(connection, (kind, [0, "number"]))
    ones = [1, Raw(b"\xce\0\0\0\1"), Raw(b"\xd0\1"), 1.0, wire.float32(1), decimal("1.00")]
    for equals in [ones, [0.5, wire.float32(0.5), decimal("0.5")], [0.1], [decimal("0.1")]]:
        stored = insert(connection, 512, equals[:1]).rows()
        for key in equals:
            assert select(connection, {KEY: [key]}).rows() == stored
            assert insert(connection, 512, [key]).code == 3
