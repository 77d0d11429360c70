"""Clients on every server that claims to lead, what they were told, and the checker of that."""

import base64
import itertools
import random
import select
import socket
import threading
import time
from dataclasses import dataclass
from hashlib import sha1

import msgpack
from processes import wait_for
from servers import PASSWORD, WAIT_SECONDS

SELECT, INSERT, AUTH, EVAL = 1, 2, 7, 8
READ_ONLY = 7
PLAIN, PAIR = (512, 513), (514, 515)
SCHEMA = """
for id = 512, 515 do
    box.schema.space.create('s' .. id, {id = id, if_not_exists = true})
        :create_index('primary', {if_not_exists = true})
end"""
TRANSACTION = "box.begin() box.space[514]:insert{...} box.space[515]:insert{...} box.commit()"
TICK_SECONDS = 0.02
# With this many unanswered, a client sends half as often, so that a slow server can catch up.
UNANSWERED_HALVING = 30


class Session:
    """A connection that need not wait for its replies."""

    def __init__(self, node):
        self.socket = socket.create_connection((node.host, 3301), timeout=WAIT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = msgpack.Unpacker(strict_map_key=False)
        self.values = []
        try:
            salt = base64.b64decode(self.socket.recv(128, socket.MSG_WAITALL)[64:108])[:20]
            secret = sha1(PASSWORD.encode()).digest()
            mask = sha1(salt + sha1(secret).digest()).digest()
            scramble = bytes(a ^ b for a, b in zip(secret, mask, strict=True))
            self.exchange(AUTH, {0x23: "admin", 0x21: ["chap-sha1", scramble]})
        except OSError:
            self.socket.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, sync, body):
        frame = msgpack.packb({0: kind, 1: sync}) + msgpack.packb(body)
        self.socket.sendall(msgpack.packb(len(frame)) + frame)

    def receive(self):
        """Some replies, each as its sync, its error code or None, and its data or message."""
        if not (data := self.socket.recv(1 << 20)):
            raise ConnectionError("closed")
        self.input.feed(data)
        self.values += self.input
        while len(self.values) >= 3:
            (_, header, body), self.values = self.values[:3], self.values[3:]
            code = header[0] & 0x7FFF if header[0] else None
            yield header[1], code, body.get(0x30, body.get(0x31))

    def exchange(self, kind, body):
        self.send(kind, 0, body)
        while True:
            for _, code, data in self.receive():
                if code is not None:
                    raise ConnectionError(data)
                return data

    def eval(self, lua):
        return self.exchange(EVAL, {0x27: lua, 0x21: []})

    def keys(self, space):
        body = {0x10: space, 0x12: 2**32 - 1, 0x14: 2, 0x20: []}
        return {row[0] for row in self.exchange(SELECT, body)}


@dataclass
class Write:
    key: int
    spaces: tuple
    node: object
    term: int
    sent: float
    acknowledged: float = None
    was_refused: bool = False
    was_read: bool = False


class History:
    """Each client asks once per connection whether its server leads, and then trusts that."""

    def __init__(self, nodes, seed=0):
        self.writes, self.acknowledged, self.stale = [], [], []
        self.reads = 0
        self.keys = itertools.count(1)
        self.is_over = False
        self.failures = []
        self.threads = [
            threading.Thread(target=self.keep_calling, args=(node, random.Random(seed + at)))
            for at, node in enumerate(nodes * 2)
        ]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.is_over = True
        for thread in self.threads:
            thread.join()
        assert not self.failures

    def keep_calling(self, node, chance):
        while not self.is_over:
            try:
                with Session(node) as session:
                    while not self.is_over:
                        [role] = session.eval("return box.info.election")
                        if not role["is_ro"]:
                            self.call(session, node, role["term"], chance)
                            break
                        time.sleep(0.05)
            except OSError:
                time.sleep(0.05)
            except Exception as failure:
                self.failures.append(failure)
                return

    def call(self, session, node, term, chance):
        """It goes on sending to a server that is silent, whose answers may come much later."""
        syncs, unanswered, due = itertools.count(1), {}, 0
        while not self.is_over:
            if time.monotonic() >= due:
                slowing = 1 + len(unanswered) / UNANSWERED_HALVING
                due = time.monotonic() + chance.uniform(0, 2 * TICK_SECONDS) * slowing
                for kind, body, note in self.requests(node, term, chance):
                    unanswered[sync := next(syncs)] = note
                    session.send(kind, sync, body)
            if not select.select([session.socket], [], [], TICK_SECONDS / 2)[0]:
                continue
            for sync, code, data in session.receive():
                kind, write = unanswered.pop(sync)
                if kind == "write" and code is None:
                    write.acknowledged = time.monotonic()
                    self.acknowledged.append(write)
                elif kind == "write":
                    write.was_refused = code == READ_ONLY
                elif code is None:
                    self.reads += 1
                    write.was_read |= bool(data)
                    if kind == "read of acknowledged" and not data:
                        self.stale.append((node, term, write))

    def requests(self, node, term, chance):
        for _ in range(chance.choice([1, 1, 4])):
            spaces = chance.choice([PLAIN[:1], PLAIN[1:], PAIR])
            write = Write(next(self.keys), spaces, node, term, time.monotonic())
            self.writes.append(write)
            if spaces == PAIR:
                yield EVAL, {0x27: TRANSACTION, 0x21: [write.key]}, ("write", write)
            else:
                yield INSERT, {0x10: spaces[0], 0x21: [write.key]}, ("write", write)
        reads = [("read", write)] + [("read of acknowledged", w) for w in self.acknowledged[-1:]]
        for kind, write in reads:
            yield SELECT, {0x10: write.spaces[-1], 0x12: 1, 0x20: [write.key]}, (kind, write)

    def wait_for_writes(self, besides=None):
        """Returns when a write that was sent from now on was acknowledged."""
        start, known = time.monotonic(), len(self.acknowledged)

        def find():
            assert not self.failures
            fresh = (w for w in self.acknowledged[known:] if w.sent > start and w.node != besides)
            return next(fresh, None)

        return wait_for(find).acknowledged

    def problems(self, stored):
        """`stored` has the keys of each space at the end."""
        for node, term, write in self.stale:
            yield f"stale read: {node}, as leader of term {term}, lacked {write}"
        for write in self.writes:
            there = [write.key in stored[space] for space in write.spaces]
            if any(there) != all(there):
                yield f"half a transaction: {write}"
            elif not any(there) and (write.acknowledged or write.was_read):
                yield f"lost: {write}"
            elif any(there) and write.was_refused:
                yield f"refused, but stored: {write}"
        firsts = {}
        for write in sorted(self.acknowledged, key=lambda write: write.acknowledged):
            if firsts.setdefault(write.term, write).node != write.node:
                yield f"two leaders in one term: {firsts[write.term]} and {write}"
        earliest_later, successor = {}, None
        for term in sorted(firsts, reverse=True):
            earliest_later[term] = successor
            successor = min(filter(None, [successor, firsts[term]]), key=lambda w: w.acknowledged)
        for write in self.acknowledged:
            if (later := earliest_later[write.term]) and later.acknowledged < write.sent:
                yield f"two leaders: {write} was taken after {later}"

    def check(self, cluster):
        cluster.wait_until_alike()
        copies = []
        for node in cluster.nodes:
            with Session(node) as session:
                copies.append({space: session.keys(space) for space in PLAIN + PAIR})
        assert all(copy == copies[0] for copy in copies), "the replicas differ"
        assert list(itertools.islice(self.problems(copies[0]), 5)) == []
        assert self.acknowledged and self.reads
