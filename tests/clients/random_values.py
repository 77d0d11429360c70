"""Field values, from domains small enough that keys collide."""

from decimal import Decimal
from typing import NamedTuple

from msgpack import ExtType
from wire import float32, pack


def decimal(text):
    sign, digits, exponent = Decimal(text).as_tuple()
    nibbles = "".join(map(str, digits)) + "cd"[sign]
    return ExtType(1, pack(-exponent) + bytes.fromhex("0" * (len(nibbles) % 2) + nibbles))


LARGE = [255, 256, 65536, 2**32, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
LARGE_NEGATIVE = [-33, -129, -(2**31) - 1, -(2**53) - 1, -(2**63) + 1, -(2**63)]
STRINGS = [
    "",
    "a",
    "a\0",
    "A",
    "ab",
    "b",
    "hello",
    "я",
    "abcdefgh",
    "abcdefghi",
    "abcdefghj",
    "x" * 40,
]
SHORT_FLOATS = [0.0, -0.0, 0.5, 1.0, 1.5, 2.0, -1.0, -2.25, 7.0]
FLOATS = [*SHORT_FLOATS, 0.1, 1e-7, 1 / 3, 2.0**53, 2.0**63, -(2.0**63), 2.0**64, 1e30, 1e300]
INFINITIES = [float("inf"), float("-inf")]
WHOLE_DECIMALS = [decimal(number) for number in [*range(-3, 12), 10**20, 10**38 - 1]]
DECIMALS = [
    *WHOLE_DECIMALS,
    *map(decimal, ["0.0", "-0", "0.1", "0.50", "1.00", "1.5", "-2.25", "2e3", "1e-38"]),
    *map(decimal, ["0." + "9" * 38, "-" + "9" * 38, "12345678901234567890.123456789012345675"]),
]
COMMON = ["unsigned", "unsigned", "string", "string", "integer", "boolean", "varbinary"]
UNINDEXABLE = ["any", "array", "map"]


class Palette(NamedTuple):
    """What one space may hold. Updates move and add values, so limits apply to the whole space."""

    kinds: list
    hashable: list
    floats: list
    decimals: list
    large_integers: bool = True
    # Never used as the argument of a sum, which could make a NaN.
    not_finite: tuple = ()


# No single palette has everything: see "values" in PEER_BUGS.md.
PALETTES = [
    Palette(["number", "scalar"], [], FLOATS, [], not_finite=(*INFINITIES, float("nan"))),
    Palette(["number", "scalar", "decimal", "double"], [], SHORT_FLOATS, DECIMALS, False),
    Palette(
        ["uuid", "decimal", "double"], ["uuid", "double"], FLOATS, DECIMALS, True, (*INFINITIES,)
    ),
    Palette(["number", "scalar"], ["number", "scalar"], [], []),
    Palette(["uuid", "decimal"], ["uuid", "decimal"], [], WHOLE_DECIMALS),
]


class Values:
    def __init__(self, rng, palette):
        self.rng, self.palette = rng, palette
        self.kinds = COMMON + palette.kinds * 2

    def of(self, kind):
        return getattr(self, kind)()

    def unsigned(self):
        if self.palette.large_integers and self.rng.random() < 0.12:
            return self.rng.choice(LARGE)
        return self.rng.randrange(self.rng.choice([4, 12, 200]))

    def integer(self):
        if self.palette.large_integers and self.rng.random() < 0.06:
            return self.rng.choice(LARGE_NEGATIVE)
        return self.unsigned() if self.rng.random() < 0.7 else self.rng.randrange(-12, 0)

    def string(self):
        return self.rng.choice(STRINGS) + self.rng.choice(["", "", "", "0", "1", "z"])

    def varbinary(self):
        return self.string().encode() + self.rng.choice([b"", b"", b"\xff"])

    def boolean(self):
        return self.rng.random() < 0.5

    def double(self):
        return self.rng.choice([*self.palette.floats, *self.palette.not_finite])

    def decimal(self):
        return self.rng.choice(self.palette.decimals)

    def uuid(self):
        # Tarantool's Lua refuses a UUID of the reserved variant, which 0xe0 and up would make.
        return ExtType(2, b"".join(self.rng.choice([b"\0\0\0\1", b"\xb0\0\0\0"]) for _ in range(4)))

    def finite(self):
        roll = self.rng.random()
        if roll < 0.3 and self.palette.floats:
            value = self.rng.choice(self.palette.floats)
            return float32(value) if roll < 0.1 and abs(value) < 1e38 else value
        return self.decimal() if roll > 0.7 and self.palette.decimals else self.integer()

    def number(self):
        return self.double() if self.palette.floats and self.rng.random() < 0.1 else self.finite()

    def scalar(self):
        return self.of(self.rng.choice(["number", "number", "string", "boolean", "varbinary"]))

    def array(self):
        return [self.any() for _ in range(self.rng.randrange(4))]

    def map(self):
        return {key: self.any() for key in self.rng.sample("abc", self.rng.randrange(4))}

    def any(self):
        return (
            self.of(self.rng.choice(self.kinds + UNINDEXABLE[1:]))
            if self.rng.random() < 0.95
            else None
        )


def accepts(kind, field):
    """Whether a field type takes an encoded value."""
    marker = field[0]
    if marker < 0x80 or 0xCC <= marker <= 0xCF:
        kinds = ["unsigned", "integer", "number", "scalar"]
    elif marker >= 0xE0 or 0xD0 <= marker <= 0xD3:
        kinds = ["integer", "number", "scalar"]
    elif 0xA0 <= marker < 0xC0 or 0xD9 <= marker <= 0xDB:
        kinds = ["string", "scalar"]
    elif marker < 0x90 or marker in (0xDE, 0xDF):
        kinds = ["map"]
    elif marker < 0xA0 or marker in (0xDC, 0xDD):
        kinds = ["array"]
    elif field.startswith(b"\xd8\x02"):
        kinds = ["uuid"]
    else:
        kinds = {
            0xC0: [],
            **dict.fromkeys([0xC2, 0xC3], ["boolean", "scalar"]),
            **dict.fromkeys([0xC4, 0xC5, 0xC6], ["varbinary", "scalar"]),
            0xCA: ["number", "scalar"],
            0xCB: ["double", "number", "scalar"],
        }.get(marker, ["decimal", "number", "scalar"])
    return kind == "any" or kind in kinds
