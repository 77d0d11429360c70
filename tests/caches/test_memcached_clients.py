import subprocess
import time

import bmemcached
import pytest
from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheClientError, MemcacheServerError


@pytest.mark.parametrize("protocol", ["-a", "-b"])
def test_memccapable(server, protocol):
    host, port = server.port("memcached")
    command = ["memccapable", "-h", host, "-p", str(port), "-t", "60", protocol]
    output = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (output.stdout.count("[pass]"), output.returncode) == (27, 0), output


def test_a_text_client(server):
    cache = Client(server.port("memcached"), timeout=60)
    items = {f"key:{number}": bytes([number]) * number for number in range(256)}
    cache.set_many(items)
    assert cache.get_many([*items, "missing"]) == items
    value, token = cache.gets("key:3")
    assert cache.cas("key:3", b"41", token) and not cache.cas("key:3", value, token)
    assert cache.incr("key:3", 1) == 42
    with pytest.raises(MemcacheClientError, match="non-numeric"):
        cache.incr("key:65", 1)
    with pytest.raises(MemcacheServerError, match="too large"):
        cache.set("large", bytes(2**20 + 1), noreply=False)
    assert cache.touch("key:4", -1, noreply=False) and cache.get("key:4") is None
    stats = cache.stats()
    assert (stats[b"cas_hits"], stats[b"cas_badval"], stats[b"threads"]) == (1, 1, 3)

    server.restart()
    cache = Client(server.port("memcached"), timeout=60)
    assert cache.get_many(["key:3", "key:4", "key:5"]) == {"key:3": b"42", "key:5": items["key:5"]}
    assert cache.flush_all(noreply=False) and cache.get_many(items) == {}


def test_a_binary_client(server):
    cache = bmemcached.Client([server.addresses["memcached"]], socket_timeout=60)
    items = {f"key:{number}": {"number": number} for number in range(300)}
    assert cache.set_multi(items) == []
    assert cache.get_multi([*items, "missing"]) == items
    _, token = cache.gets("key:1")
    assert cache.cas("key:1", "new", token) and not cache.cas("key:1", "newer", token)
    assert not cache.add("key:1", 1) and cache.delete("key:1") and cache.add("key:1", 1)
    assert cache.incr("key:1", 5) == 6
    assert int(cache.stats()[server.addresses["memcached"]]["curr_items"]) == 300


def test_items_are_tuples(server, modern):
    cache = Client(server.port("memcached"), timeout=60)
    cache.set("greeting", "hello", expire=1000, flags=7, noreply=False)
    find = "box.space._schema:get('memcached_spaces')[2]"
    space = modern.eval(f"return 'memcached_' .. require('digest').crc32('greeting') % {find}")[0]
    [[_, value, flags, expires, _]] = modern.select(space, "greeting").data
    assert (value, flags) == ("hello", 7) and 900 < expires - time.time() <= 1001

    _, token = cache.gets("greeting")
    modern.update(space, "greeting", [("=", "value", b"\xff")])
    assert not cache.cas("greeting", "lost update", token)
    assert cache.get("greeting") == b"\xff"
    modern.replace(space, ["greeting", 41])
    assert cache.incr("greeting", 1) == 42
