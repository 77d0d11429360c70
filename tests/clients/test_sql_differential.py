"""Random SQL must get the same rows, metadata and error codes as from Tarantool 2.6."""

import os
import random
from collections import Counter

import pytest
import servers
import wire
from random_sql import Table

SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
TABLES, STATEMENTS_PER_TABLE = 40, 200
EXECUTE, PREPARE = 11, 13
TEXT, BINDS, STATEMENT_ID = 0x40, 0x41, 0x43


def statements(rng):
    """Yields each text with its parameters."""
    for number in range(TABLES):
        table = Table(rng, f"t{number % 3}")
        yield f"DROP TABLE IF EXISTS {table.name}", []
        yield table.create(), []
        weights = {table.insert: 25, table.select: 40, table.summary: 15, table.update: 6}
        weights |= {table.delete: 2, table.index: 3, table.invalid: 5}
        for make in rng.choices(list(weights), list(weights.values()), k=STATEMENTS_PER_TABLE):
            table.binds = []
            yield make(), table.binds
        yield f"TRUNCATE TABLE {table.name}", []
        yield f"SELECT COUNT(*) FROM {table.name}", []


def outcome(connection, text, binds, prepared):
    """The error's code, or the bodies of the replies. Each server has its own statement ids."""
    bodies, source = [], {TEXT: text}
    if prepared:
        reply = connection.ask(PREPARE, source)
        if reply.code:
            return reply.code
        bodies.append(wire.unpack(reply.body))
        source = {STATEMENT_ID: bodies[0].pop(STATEMENT_ID)}
    reply = connection.ask(EXECUTE, {**source, BINDS: binds})
    if prepared:
        assert connection.ask(PREPARE, source).code == 0
    return reply.code or [*bodies, wire.unpack(reply.body)]


@pytest.mark.parametrize("shards", [1, 4])
def test_sql_answers_as_tarantool_does(shards, tmp_path_factory):
    rng, codes, differences = random.Random(SEED + shards), Counter(), []
    with (
        servers.tarantool(tmp_path_factory.mktemp("oracle")) as peer,
        servers.roundhouse(tmp_path_factory.mktemp("server"), shards) as server,
        wire.Connection(peer.address) as oracle,
        wire.Connection(server.address) as connection,
    ):
        for text, binds in statements(rng):
            if text.startswith("CREATE TABLE t") and "(id" in text:
                table = text
            prepared = text.startswith(("SELECT", "INSERT")) and rng.random() < 0.2
            expected = outcome(oracle, text, binds, prepared)
            actual = outcome(connection, text, binds, prepared)
            codes[expected if isinstance(expected, int) else 0] += 1
            if actual != expected:
                differences.append(
                    f"{table}\n{text} {binds}\nTarantool:  {expected}\nRoundhouse: {actual}"
                )
    if differences:
        pytest.fail("\n\n".join([f"DIFFERENTIAL_SEED={SEED}", *differences[:20]]), pytrace=False)
    assert codes[0] > codes.total() // 2
    assert {3, 36, 148, 153, 159, 171, 176, 177, 186} <= set(codes)
