"""The differential test's random requests, made through the Lua API on both servers."""

import random
from collections import Counter

import pytest
import servers
import wire
from lua_script import EVAL, LuaScript
from script import agree
from test_differential import SEED, write_script

REQUESTS = 40_000


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    with (
        servers.tarantool(tmp_path_factory.mktemp("oracle")) as peer,
        wire.Connection(peer.address) as oracle,
    ):
        rng = random.Random(SEED)
        recorded = LuaScript(oracle, rng)
        write_script(recorded, rng, REQUESTS)
    return recorded


def test_the_calls_reach_many_outcomes(script):
    codes = Counter(each.expected.code for each in script.exchanges() if each.kind == EVAL)
    assert codes[0] > REQUESTS // 3
    assert {3, 18, 19, 23, 26, 31, 35, 39, 41, 94, 112, 136} <= set(codes)
    assert 32 not in codes, "a call failed in Lua, not in the API"


@pytest.mark.parametrize("shards", [1, 4])
def test_roundhouse_answers_as_tarantool_does(script, shards, tmp_path):
    with servers.roundhouse(tmp_path, shards) as server:
        for number, (exchange, actual) in enumerate(script.replay(server)):
            if not agree(exchange, actual):
                pytest.fail(
                    f"DIFFERENTIAL_SEED={SEED}, request {number}: {wire.unpack(exchange.body)}\n"
                    f"Tarantool:  {exchange.expected}\nRoundhouse: {actual}",
                    pytrace=False,
                )
    assert number + 1 == script.length >= REQUESTS
