"""Seeded commands, sent to Roundhouse and to memcached, must get the same bytes back.

CAS values are each server's own, so they are replaced by the order in which they first appeared.
memcached may pad a counter that got shorter with spaces, so counters are only ever counted. They
stay below 2^63, above which it looks for a minus sign in the memory after the value.
"""

import random
import socket
import struct
import time

import pytest

KEYS = [b"a", b"b", b"user:17", b"\xc3\xa9\x01", b"k" * 250] + [b"key%d" % n for n in range(8)]
COUNTERS = [b"n1", b"n2"]
HEADER = struct.Struct(">BBHBBHIIQ")
ROUNDS = 400


class Talk:
    def __init__(self, address):
        self.socket = socket.create_connection(address, timeout=60)
        self.input = self.socket.makefile("rb")
        self.tokens = []

    def name(self, token):
        if token and token not in self.tokens:
            self.tokens.append(token)
        return token and self.tokens.index(token) + 1

    def token(self, age):
        """One that this server has given, or for a negative age one that it has not."""
        return self.tokens[-1 - age] if 0 <= age < len(self.tokens) else 2**60

    def text(self, commands):
        self.socket.sendall(b"".join(command(self) for command in commands) + b"version\r\n")
        lines = []
        while not (line := self.input.readline()).startswith(b"VERSION"):
            assert line, "the connection was closed"
            if line.startswith(b"VALUE "):
                words = line.split(b" ")
                token = self.name(int(words[4])) if words[4:] else None
                line = (words[1:3], token, self.input.read(int(words[3]) + 2))
            lines.append(line)
        return lines

    def binary(self, commands):
        last = packet(0x0A, opaque=1)
        self.socket.sendall(b"".join(command(self) for command in commands) + last)
        replies = []
        while True:
            *head, length, opaque, token = HEADER.unpack(self.input.read(HEADER.size))
            replies.append((head, opaque, self.name(token), self.input.read(length)))
            if opaque == 1:
                return replies


def packet(opcode, extras=b"", key=b"", value=b"", opaque=0, token=0):
    body = extras + key + value
    return HEADER.pack(0x80, opcode, len(key), len(extras), 0, 0, len(body), opaque, token) + body


def exptime(choose):
    month, now = 30 * 24 * 3600, int(time.time())
    return choose([0, 0, 0, 0, 1000, month, month + 1, now - 1000, now + 1000])


def value(rng):
    size = rng.choice([0, 1, 3, 3, 20, 20, 200, 5000])
    return b"x" + rng.randbytes(size) if rng.random() < 0.9 else rng.choice([b"", b"x\r\nEND\r\n"])


BAD_LINES = [
    b"",
    b"bogus",
    b"GET a",
    b"get",
    b"get a " + b"k" * 251,
    b"gat soon a",
    b"gat 10",
    b"set a 0 0",
    b"set a x 0 1",
    b"set a 0 0 -1",
    b"set a 0 0 1\r\nxyz",
    b"set a 0 0 1 noreply extra",
    b"cas a 0 0 1 x",
    b"incr n1 -1",
    b"incr n1 18446744073709551616",
    b"incr n1",
    b"touch a x",
    b"touch a x noreply",
    b"delete a 1",
    b"delete a b c d",
    b"flush_all x",
    b"verbosity",
    b"stats nonsense",
]


def text_command(rng):
    choose = rng.choice
    key, quiet, age = choose(KEYS), choose([b"", b"", b" noreply"]), rng.randint(-1, 2)
    seconds, data = choose([-1, *[exptime(choose)] * 12]), value(rng)
    flags = choose([0, 1, 65536, 2**32 - 1])
    keys = b" ".join(rng.choices([*KEYS, b"missing"], k=choose([1, 1, 2, 30])))
    head = b"%s %d %d %d" % (key, flags, seconds, len(data))
    number = b"%d" % choose([0, 1, 9, 1000, 2**32, 2**50])
    verb = choose(b"set set set add replace append prepend".split())
    line = choose(
        [
            *[b"%s %s%s\r\n%s" % (verb, head, quiet, data)] * 5,
            *[None] * 2,
            b"get " + keys,
            b"gets  " + keys + b" ",
            b"gets " + key,
            b"%s %d %s" % (choose([b"gat", b"gats"]), seconds, key),
            b"touch %s %d%s" % (key, seconds, quiet),
            b"delete %s%s%s" % (choose(KEYS + COUNTERS), choose([b"", b" 0"]), quiet),
            b"%s %s %s%s" % (choose([b"incr", b"decr"]), choose([key, *COUNTERS]), number, quiet),
            b"add %s 0 0 %d\r\n%s" % (choose(COUNTERS), len(number), number),
            b"flush_all" + quiet if rng.random() < 0.1 else b"verbosity 0" + quiet,
        ]
    )
    if line is None:
        return lambda talk: b"cas %s %d%s\r\n%s\r\n" % (head, talk.token(age), quiet, data)
    return lambda talk: line + b"\r\n"


def binary_command(rng):
    choose = rng.choice
    key, seconds = choose(KEYS + [b"a key with\r\nanything"]), struct.pack(">I", exptime(choose))
    amounts = struct.pack(">QQ", choose([0, 1, 1000, 2**50]), choose([0, 5, 2**50]))
    store = rng.randbytes(4) + seconds, key, value(rng)
    count = amounts + choose([seconds, b"\xff" * 4]), choose([key, *COUNTERS * 3])
    if count[1] == key:
        count = amounts + b"\xff" * 4, key
    opcodes, parts, takes_token = choose(
        [
            *[([0x01, 0x01, 0x02, 0x03, 0x11, 0x12, 0x13], store, True)] * 4,
            *[([0x00, 0x09, 0x0C, 0x0D], (b"", key), False)] * 4,
            ([0x0E, 0x0F, 0x19, 0x1A], (b"", key, value(rng)), True),
            ([0x04, 0x14], (b"", choose(KEYS + COUNTERS)), True),
            ([0x05, 0x06, 0x15, 0x16], count, count[1] != key),
            ([0x1C, 0x1D, 0x1E, 0x23, 0x24], (seconds, key), False),
            ([0x08, 0x18, *[0x0A] * 10], (), False),
            ([0x1F, 0x60, 0xFF], (), False),
        ]
    )
    opcode, opaque = choose(opcodes), rng.randrange(2, 2**32)
    age = rng.randint(-1, 3) if takes_token and rng.random() < 0.3 else None
    return lambda talk: packet(
        opcode, *parts, opaque=opaque, token=0 if age is None else talk.token(age)
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("protocol", ["text", "binary"])
def test_the_same_commands_get_the_same_replies(server, memcached, protocol, seed):
    rng, talks = random.Random(seed), [Talk(server.port("memcached")), Talk(memcached)]
    make = text_command if protocol == "text" else binary_command
    for number in range(ROUNDS):
        commands = [make(rng) for _ in range(rng.choice([1, 1, 5, 25]))]
        ours, theirs = [getattr(talk, protocol)(commands) for talk in talks]
        assert ours == theirs, (number, [command(talks[1])[:80] for command in commands])


def test_the_same_bad_input_gets_the_same_errors(server, memcached):
    talks = [Talk(server.port("memcached")), Talk(memcached)]
    too_large = b"set a 0 0 1\r\nx\r\nset a 0 0 2000000\r\n" + bytes(2000000) + b"\r\nget a"
    for line in [*BAD_LINES, too_large]:
        ours, theirs = [talk.text([lambda _, line=line: line + b"\r\n"]) for talk in talks]
        assert ours == theirs, line[:80]
