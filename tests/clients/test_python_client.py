"""The `tarantool` package from PyPI, unmodified."""

import uuid
from contextlib import closing
from decimal import Decimal

import pytest
import tarantool
from servers import PASSWORD
from tarantool.error import DatabaseError


def connect(server, **login):
    host, port = server.address.split(":", 1)
    address = (None, port) if host == "unix/" else (host, int(port))
    return closing(tarantool.Connection(*address, **login))


@pytest.fixture
def admin(server):
    with connect(server, user="admin", password=PASSWORD) as connection:
        yield connection


def create_space(admin, fields, indexes):
    columns = [{"name": name, "type": kind} for name, kind in fields.items()]
    admin.insert("_space", [512, 1, "things", "memtx", 0, {}, columns])
    for number, (name, kind, unique) in enumerate(indexes):
        parts = [[list(fields).index(name), fields[name]]]
        admin.insert("_index", [512, number, name, kind, {"unique": unique}, parts])
    return admin.space("things")


def error_code(action, *arguments):
    with pytest.raises(DatabaseError) as refusal:
        action(*arguments)
    return refusal.value.code


def test_every_operation(admin):
    things = create_space(
        admin,
        {"id": "unsigned", "name": "string", "score": "integer"},
        [("id", "tree", True), ("name", "hash", True), ("score", "tree", False)],
    )
    assert admin.ping(notime=True) == "Success"
    ann, bob, cy = [1, "ann", 10], [2, "bob", 10], [3, "cy", -5]
    assert things.insert(ann).data == [ann]
    assert things.insert([2, "old", 0]).data == [[2, "old", 0]]
    assert things.replace(bob).data == [bob]
    assert things.upsert([3, "cy", 0], [("-", 2, 5)]).data == []
    assert things.upsert([3, "cy", 0], [("-", 2, 5)]).data == []

    assert things.select().data == [ann, bob, cy]
    assert things.select("bob", index="name").data == [bob]
    assert things.select(offset=1, limit=1).data == [bob]
    for iterator, rows in enumerate(
        [[ann, bob], [bob, ann], [ann, bob], [cy], [bob, ann, cy], [ann, bob], []]
    ):
        assert things.select(10, index="score", iterator=iterator).data == rows

    for operation, row in [
        (("+", 2, 5), [1, "ann", 15]),
        (("-", "score", 1), [1, "ann", 14]),
        (("&", 2, 7), [1, "ann", 6]),
        (("|", 2, 1), [1, "ann", 7]),
        (("^", 2, 2), [1, "ann", 5]),
        ((":", 1, 1, 1, "my"), [1, "amyn", 5]),
        (("!", 3, {"tags": []}), [1, "amyn", 5, {"tags": []}]),
        (("=", 3, "new"), [1, "amyn", 5, "new"]),
        (("#", -1, 1), [1, "amyn", 5]),
    ]:
        assert things.update(1, [operation]).data == [row]
    assert things.delete("amyn", index="name").data == [[1, "amyn", 5]]
    assert things.delete(1).data == []

    assert error_code(things.insert, bob) == 3
    assert error_code(things.insert, [9, 9, 9]) == 23
    assert error_code(things.update, 2, [("=", 0, 7)]) == 94

    admin.upsert("_truncate", [512, 1], [("+", 1, 1)])
    assert things.select().data == []
    for index in (2, 1, 0):
        admin.delete("_index", [512, index])
    admin.delete("_truncate", 512)
    admin.delete("_space", 512)
    assert error_code(admin.insert, 512, ann) == 36


def test_extension_types(admin):
    things = create_space(
        admin,
        {"id": "uuid", "price": "decimal", "due": "datetime"},
        [("id", "hash", True), ("price", "tree", False), ("due", "tree", False)],
    )
    key, due = uuid.UUID(int=7), tarantool.Datetime(year=2024, month=1, day=31, tzoffset=180)
    things.insert([key, Decimal("1.10"), due])
    assert things.select(Decimal("1.1"), index="price").data == [[key, Decimal("1.10"), due]]
    month = tarantool.Interval(month=1, hour=2)
    row = [key, Decimal("1.35"), due + month]
    assert things.update(key, [("+", 1, Decimal("0.25")), ("+", 2, month)]).data == [row]
    assert things.select(due, index="due", iterator=6).data == [row]


def test_a_login_is_needed(server, admin):
    create_space(admin, {"id": "unsigned"}, [("id", "tree", True)])
    with connect(server) as guest:
        assert error_code(guest.insert, 512, [1]) == 42
        assert error_code(guest.authenticate, "admin", "wrong") == 47
        guest.authenticate("admin", PASSWORD)
        assert guest.insert("things", [1]).data == [[1]]
