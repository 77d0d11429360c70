"""Random requests, valid and not, must get the same answers from Roundhouse as from Tarantool 2.6.

DIFFERENTIAL_SEED picks another sequence of requests. PEER_BUGS.md lists what is never generated.
"""

import itertools
import os
import random
from collections import Counter

import pytest
import servers
import wire
from random_space import Space
from script import Script, agree

SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
REQUESTS = 100_000
LIVE_SPACES = 8


def write_script(script, rng, requests):
    ids = itertools.count(512)
    spaces = [Space(script, rng, next(ids)) for _ in range(LIVE_SPACES)]

    def renew(slot):
        spaces[slot].drop()
        spaces[slot] = Space(script, rng, next(ids))

    def run_until(length):
        while script.length < length:
            slot, roll = rng.randrange(LIVE_SPACES), rng.random()
            if roll < 0.002:
                renew(slot)
            elif roll < 0.012:
                spaces[slot].change_schema()
            else:
                spaces[slot].data_request()
        for space in spaces:
            space.check_every_index()

    run_until(requests // 2)
    script.restart()
    for slot, space in enumerate(spaces):
        space.check_every_index()
        # A number drawn by a failed insert is not logged, so it may be drawn again.
        if space.has_sequence:
            renew(slot)
    run_until(requests)


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    print(f"DIFFERENTIAL_SEED={SEED}")
    with (
        servers.tarantool(tmp_path_factory.mktemp("oracle")) as peer,
        wire.Connection(peer.address) as oracle,
    ):
        recorded = Script(oracle)
        write_script(recorded, random.Random(SEED), REQUESTS)
    return recorded


def test_the_requests_reach_every_outcome(script):
    codes = Counter(exchange.expected.code for exchange in script.exchanges())
    assert codes[0] > REQUESTS // 2
    expected = {1, 3, 11, 13, 14, 17, 18, 19, 20, 23, 25, 26, 28, 29, 31, 35, 36, 37, 39, 41, 69}
    assert expected | {94, 95, 112, 136, 152, 160, 201} <= set(codes)


def schema_history(script, failed):
    """The accepted schema changes of the space that `failed` concerns."""

    def space_of(exchange):
        body = wire.unpack(exchange.body)
        is_schema = body.get(wire.SPACE) in range(512)
        return is_schema, body.get(wire.TUPLE, body.get(wire.KEY))[0] if is_schema else body.get(
            wire.SPACE
        )

    wanted = (True, space_of(failed)[1])
    earlier = itertools.takewhile(lambda exchange: exchange is not failed, script.exchanges())
    return "\n".join(
        f"  type {exchange.kind} {wire.unpack(exchange.body)}"
        for exchange in earlier
        if exchange.expected.code == 0 and space_of(exchange) == wanted
    )


@pytest.mark.parametrize("shards", [1, 4])
def test_roundhouse_answers_as_tarantool_does(script, shards, tmp_path):
    print(f"DIFFERENTIAL_SEED={SEED}")
    with servers.roundhouse(tmp_path, shards) as server:
        for number, (exchange, actual) in enumerate(script.replay(server)):
            if not agree(exchange, actual):
                pytest.fail(
                    f"DIFFERENTIAL_SEED={SEED}, request {number}, type {exchange.kind}\n"
                    f"body:       {wire.unpack(exchange.body)} ({exchange.body.hex()})\n"
                    f"Tarantool:  {exchange.expected}\n"
                    f"Roundhouse: {actual}\n"
                    f"schema:\n{schema_history(script, exchange)}",
                    pytrace=False,
                )
    assert number + 1 == script.length >= REQUESTS
