"""Raw IPROTO, with control over every byte of a request."""

import base64
import socket
import struct
from hashlib import sha1
from typing import NamedTuple

import msgpack
from servers import PASSWORD, WAIT_SECONDS

SELECT, INSERT, REPLACE, UPDATE, DELETE, AUTH, UPSERT = 1, 2, 3, 4, 5, 7, 9
SPACE, INDEX, LIMIT, OFFSET, ITERATOR, INDEX_BASE = range(0x10, 0x16)
FETCH_POSITION, KEY, TUPLE, USER, OPS = 0x1F, 0x20, 0x21, 0x23, 0x28
AFTER_POSITION, AFTER_TUPLE, DATA, ERROR_TEXT, POSITION = 0x2E, 0x2F, 0x30, 0x31, 0x35
EQ, REQ, ALL, LT, LE, GE, GT = range(7)
SPACES, SEQUENCES, SEQUENCE_VALUES, INDEXES = 280, 284, 285, 288
TRUNCATIONS, SPACE_SEQUENCES = 330, 340
NO_LIMIT = 2**32 - 1


class Raw(bytes):
    """Bytes that are MessagePack already."""


def float32(value):
    return Raw(struct.pack(">Bf", 0xCA, value))


_packer = msgpack.Packer()


def pack(value, widen=None):
    """A value for which `widen` returns true gets a longer head than it needs."""
    kind = type(value)
    if kind is Raw:
        return value
    wide = widen and widen(value)
    if kind is list:
        head = (
            struct.pack(">BI", 0xDD, len(value)) if wide else _packer.pack_array_header(len(value))
        )
        return head + b"".join([pack(item, widen) for item in value])
    if kind is dict:
        head = struct.pack(">BH", 0xDE, len(value)) if wide else _packer.pack_map_header(len(value))
        return head + b"".join([pack(key) + pack(item, widen) for key, item in value.items()])
    if wide and kind is int:
        if value < 0:
            return struct.pack(">Bi", 0xD2, value) if value >= -(2**31) else _packer.pack(value)
        return struct.pack(">BI", 0xCE, value) if value < 2**16 else struct.pack(">BQ", 0xCF, value)
    if wide and kind is str:
        return struct.pack(">BH", 0xDA, len(value.encode())) + value.encode()
    if wide and kind is bytes:
        return struct.pack(">BI", 0xC6, len(value)) + value
    return _packer.pack(value)


def _unpacker(data):
    unpacker = msgpack.Unpacker(
        strict_map_key=False, unicode_errors="surrogateescape", read_size=max(len(data), 1)
    )
    unpacker.feed(data)
    return unpacker


def unpack(data):
    return _unpacker(data).unpack()


def _next_raw(unpacker, data):
    start = unpacker.tell()
    unpacker.skip()
    return Raw(data[start : unpacker.tell()])


def items(array):
    """The items of an encoded array, still encoded."""
    unpacker = _unpacker(array)
    return [_next_raw(unpacker, array) for _ in range(unpacker.read_array_header())]


class Reply(NamedTuple):
    code: int
    body: bytes

    def field(self, wanted):
        """One value of the body, still encoded, or None."""
        unpacker = _unpacker(self.body)
        for _ in range(unpacker.read_map_header() if self.body else 0):
            key, value = unpacker.unpack(), _next_raw(unpacker, self.body)
            if key == wanted:
                return value
        return None

    def tuples(self):
        return items(self.field(DATA) or b"\x90")

    def rows(self):
        assert self.code == 0, str(self)
        return [unpack(row) for row in self.tuples()]

    def __str__(self):
        if self.code:
            return f"error {self.code}: {unpack(self.field(ERROR_TEXT))}"
        return f"{self.rows()!r:.1500} (body {self.body.hex():.400})"


class Connection:
    """Logged in as admin."""

    def __init__(self, address):
        if address.startswith("unix/:"):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(address.removeprefix("unix/:"))
        else:
            self.socket = socket.create_connection(address.split(":"))
        self.socket.settimeout(WAIT_SECONDS)
        self.input = self.socket.makefile("rb")
        salt = base64.b64decode(self.input.read(128)[64:108])[:20]
        secret = sha1(PASSWORD.encode()).digest()
        mask = sha1(salt + sha1(secret).digest()).digest()
        scramble = bytes(a ^ b for a, b in zip(secret, mask, strict=True))
        self.ask(AUTH, {USER: "admin", TUPLE: ["chap-sha1", scramble]}).rows()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.input.close()
        self.socket.close()

    def ask(self, kind, body):
        return self.pipeline([(kind, pack(body))])[0]

    def pipeline(self, requests):
        """Sends every (kind, encoded body), then returns the replies in that order."""
        frames = [
            _packer.pack({0: kind, 1: sync}) + body for sync, (kind, body) in enumerate(requests)
        ]
        self.socket.sendall(b"".join(_packer.pack(len(frame)) + frame for frame in frames))
        replies = {}
        for _ in requests:
            prefix = self.input.read(5)
            assert prefix, "the server closed the connection"
            frame = self.input.read(int.from_bytes(prefix[1:]))
            header = msgpack.unpackb(frame[:23], strict_map_key=False)
            replies[header[1]] = Reply(header[0] & 0x7FFF, frame[23:])
        return [replies[sync] for sync in range(len(requests))]
