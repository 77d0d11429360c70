"""Records requests with the oracle's replies, then replays them against another server."""

import json
from typing import NamedTuple

import wire

PIPELINE_DEPTH = 100
RESTART = "restart"


class Exchange(NamedTuple):
    kind: int
    body: bytes
    compare: str
    expected: wire.Reply


def _loosely(encoded_tuple):
    """Scalars keep their bytes. The order of keys in a map is nobody's promise."""
    fields = wire.items(encoded_tuple)
    head = encoded_tuple[: len(encoded_tuple) - sum(map(len, fields))]
    return head, [
        json.dumps(wire.unpack(field), sort_keys=True, default=repr).encode()
        if 0x80 <= field[0] < 0xA0 or 0xDC <= field[0] <= 0xDF
        else field
        for field in fields
    ]


# What must be equal in two successful replies.
COMPARISONS = {
    "exact": lambda reply: [_loosely(row) for row in reply.tuples()],
    "unordered": lambda reply: sorted(map(_loosely, reply.tuples())),
    "count": lambda reply: len(reply.tuples()),
    "code": lambda reply: None,
}


def agree(exchange, actual):
    expected, essence = exchange.expected, COMPARISONS[exchange.compare]
    if expected.code or actual.code:
        return expected.code == actual.code
    return expected.body == actual.body or essence(expected) == essence(actual)


class Script:
    def __init__(self, oracle):
        self.oracle, self.unsent, self.batches, self.length = oracle, [], [], 0

    def send(self, kind, body, compare="exact"):
        self.unsent.append((kind, body, compare))
        self.length += 1
        if len(self.unsent) == PIPELINE_DEPTH:
            self.flush()

    def ask(self, kind, body, compare="exact"):
        """Sends a request behind those that wait, and returns the oracle's reply."""
        self.send(kind, wire.pack(body), compare)
        self.flush()
        return self.batches[-1][-1].expected

    def flush(self):
        if self.unsent:
            replies = self.oracle.pipeline([request[:2] for request in self.unsent])
            pairs = zip(self.unsent, replies, strict=True)
            self.batches.append([Exchange(*request, reply) for request, reply in pairs])
            self.unsent = []

    def restart(self):
        self.flush()
        self.batches.append(RESTART)

    def exchanges(self):
        return (exchange for batch in self.batches if batch is not RESTART for exchange in batch)

    def replay(self, server):
        """Yields each exchange with the reply that `server` gave."""
        batches = iter(self.batches)
        while True:
            with wire.Connection(server.address) as connection:
                for batch in batches:
                    if batch is RESTART:
                        break
                    replies = connection.pipeline([exchange[:2] for exchange in batch])
                    yield from zip(batch, replies, strict=True)
                else:
                    return
            server.restart()
