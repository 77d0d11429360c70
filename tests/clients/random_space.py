"""One space with a random shape, the requests that use it and the schema changes that it meets."""

import wire
from random_updates import operations
from random_values import COMMON, PALETTES, UNINDEXABLE, Values, accepts
from wire import INDEX, ITERATOR, KEY, LIMIT, OFFSET, SPACE, TUPLE

WIDER = {"unsigned": "integer", "integer": "number", "double": "number", "number": "scalar"}


class Space:
    """Tracks only the schema, as the oracle accepts changes to it. The oracle tracks the data."""

    def __init__(self, script, rng, space_id):
        self.script, self.rng, self.id = script, rng, space_id
        self.values = Values(rng, rng.choice(PALETTES))
        self.hashable = COMMON + self.values.palette.hashable if rng.random() < 0.5 else []
        if not self.hashable and rng.random() < 0.4:
            self.values.kinds = [kind for kind in self.values.kinds if kind != "unsigned"]
        self.has_sequence = rng.random() < 0.2
        self.columns = [rng.choice(self.values.kinds) for _ in range(rng.randint(2, 5))]
        if self.has_sequence or self.columns[0] == "boolean":
            self.columns[0] = rng.choice(
                [k for k in ("unsigned", "integer") if k in self.values.kinds]
            )
        self.indexable = len(self.columns)
        self.columns += rng.sample(UNINDEXABLE, rng.randint(0, 2))
        self.nullable = [field > 0 and rng.random() < 0.25 for field in range(len(self.columns))]
        self.indexes = {}
        self.recent = [self.new_row()]

        self.format = self.random_format()
        assert self.put(wire.INSERT, wire.SPACES, self.space_row(self.format, 0))
        while 0 not in self.indexes:
            self.put_index(0)
        if self.has_sequence:
            self.attach_sequence()
        for _ in range(rng.randint(0, 3)):
            self.put_index(rng.randint(1, 4))

    # Requests for data

    def new_row(self):
        return [
            None if nullable and self.rng.random() < 0.3 else self.values.of(kind)
            for kind, nullable in zip(self.columns, self.nullable, strict=True)
        ]

    def row_to_write(self):
        rng, row = self.rng, self.new_row()
        if rng.random() < 0.3:
            kept = rng.randint(1, 2)
            row[:kept] = rng.choice(self.recent)[:kept]
        self.recent = [*self.recent[-40:], list(row)]
        roll = rng.random()
        if self.has_sequence and rng.random() < 0.6:
            row[0] = None
        if roll < 0.04:
            row[rng.randrange(len(row))] = self.values.any()
        elif roll < 0.07:
            del row[rng.randrange(len(row)) :]
        elif roll < 0.15:
            row += [self.values.any() for _ in range(rng.choice([1, 2, 14]))]
        elif roll < 0.4 and self.nullable[-1]:
            row.pop()
        return row

    def key(self, index, partial):
        rng = self.rng
        row = rng.choice(self.recent) if rng.random() < 0.8 else self.new_row()
        key = [row[part["field"]] for part in index["parts"]]
        roll = rng.random()
        if roll < 0.02:
            key.append(1)
        elif roll < 0.05:
            key[rng.randrange(len(key))] = self.values.any()
        elif roll < partial:
            del key[rng.randrange(len(key)) :]
        return key

    def data_request(self):
        rng = self.rng
        kind = rng.choices(
            [wire.SELECT, wire.INSERT, wire.REPLACE, wire.UPDATE, wire.UPSERT, wire.DELETE],
            [30, 12, 14, 26, 12, 6],
        )[0]
        index_id = rng.choice([0, *self.indexes]) if rng.random() < 0.98 else rng.randrange(6)
        if kind != wire.SELECT and rng.random() < 0.6:
            index_id = 0
        index = self.indexes.get(index_id, {"type": "tree", "parts": [{"field": 0}]})
        body, compare = {SPACE: self.id}, "exact"
        if kind == wire.SELECT:
            compare = self.fill_select(body, index)
        elif kind in (wire.UPDATE, wire.DELETE):
            body[KEY] = self.key(index, partial=0.08)
        else:
            body[TUPLE] = self.row_to_write()
        if KEY in body and (index_id or rng.random() < 0.5):
            body[INDEX] = index_id
        if kind in (wire.UPDATE, wire.UPSERT):
            base, names = rng.randrange(2), [field["name"] for field in self.format]
            ops = operations(self.values, self.columns, names, base, kind == wire.UPSERT)
            body |= {wire.INDEX_BASE: base, wire.OPS if kind == wire.UPSERT else TUPLE: ops}
        if rng.random() < 0.01:
            self.spoil(body)
        odd = not self.hashable and rng.random() < 0.2
        if odd:
            body = dict(rng.sample(list(body.items()), len(body)))
        self.script.send(kind, wire.pack(body, self.widen if odd else None), compare)

    def widen(self, value):
        if type(value) is int and value >= 0 and "unsigned" in self.values.kinds:
            return False
        return self.rng.random() < 0.3

    def fill_select(self, body, index):
        rng, hashed = self.rng, index["type"] == "hash"
        body[KEY] = self.key(index, partial=0.2 if hashed else 0.45)
        body[ITERATOR] = rng.randrange(7) if rng.random() < 0.97 else rng.randrange(7, 14)
        body[LIMIT] = rng.choice([0, 1, 1, 2, 3, 5, 5, 10, 10, 30, wire.NO_LIMIT, 2**64 - 1])
        if rng.random() < 0.3:
            body[OFFSET] = rng.choice([0, 1, 1, 2, 7, 1000])
        if not hashed:
            return "exact"
        if rng.random() < 0.6:
            body[ITERATOR] = wire.EQ
        if body[ITERATOR] == wire.GT:
            # What follows a key depends on hash order.
            body[KEY] = []
        if body[ITERATOR] not in (wire.ALL, wire.GT):
            return "exact"
        return "unordered" if body[LIMIT] >= wire.NO_LIMIT and not body.get(OFFSET) else "count"

    def spoil(self, body):
        key = self.rng.choice([key for key in (SPACE, KEY, TUPLE, wire.OPS, LIMIT) if key in body])
        roll = self.rng.random()
        if roll < 0.4:
            del body[key]
        elif roll < 0.8:
            body[key] = "wrong type"
        else:
            body[SPACE] = 99_999

    def contents(self, index_id=0):
        compare = "unordered" if self.indexes[index_id]["type"] == "hash" else "exact"
        body = {SPACE: self.id, INDEX: index_id, ITERATOR: wire.ALL, LIMIT: wire.NO_LIMIT, KEY: []}
        return self.script.ask(wire.SELECT, body, compare).tuples()

    def check_every_index(self):
        for index_id in self.indexes:
            self.contents(index_id)

    # Schema changes

    def put(self, kind, system_space, row):
        return self.script.ask(kind, {SPACE: system_space, TUPLE: row}).code == 0

    def delete(self, system_space, key, compare="exact"):
        return self.script.ask(wire.DELETE, {SPACE: system_space, KEY: key}, compare).code == 0

    def change_schema(self):
        rng = self.rng
        change = rng.choices(
            [
                lambda: self.put_index(rng.randint(1, 4)),
                lambda: self.put_index(rng.choice([0, *self.indexes])),
                lambda: self.drop_index_if_safe(rng.randint(0, 4)),
                self.change_format,
                self.truncate,
                self.refused_change,
            ],
            [5, 4, 3, 4, 1, 2],
        )[0]
        change()
        if 0 not in self.indexes:
            self.data_request()
        while 0 not in self.indexes:
            self.put_index(0)
        self.check_every_index()

    def declaration(self, field):
        """Mostly what the column holds; now and then wider, or plain wrong."""
        kind, nullable, roll = self.columns[field], self.nullable[field], self.rng.random()
        if roll < 0.15 and WIDER.get(kind) in self.values.kinds:
            kind = WIDER[kind]
        elif roll > 0.97 and self.indexes:
            kind = self.rng.choice(self.values.kinds)
        return {"type": kind, "is_nullable": nullable != (self.rng.random() < 0.08)}

    def random_format(self):
        length = self.rng.choice([0, len(self.columns), self.rng.randint(1, len(self.columns))])
        return [{"name": f"f{field}", **self.declaration(field)} for field in range(length)]

    def space_row(self, fields, field_count):
        return [self.id, 1, f"space{self.id}", "memtx", field_count, {}, fields]

    def faults(self, declarations, field_count=0):
        """The ways in which stored tuples break (field number, declaration) pairs."""
        found = set()
        for row in map(wire.items, self.contents() if 0 in self.indexes else []):
            if field_count not in (0, len(row)):
                found.add("count")
            for field, declared in declarations:
                if field >= len(row):
                    found |= set() if declared["is_nullable"] else {"missing"}
                elif not accepts(declared["type"], row[field]):
                    found |= (
                        set() if declared["is_nullable"] and row[field] == b"\xc0" else {"type"}
                    )
        return found

    def change_format(self):
        fields = self.random_format()
        field_count = len(self.columns) if self.rng.random() < 0.15 else 0
        # Which of several faults is reported depends on the order of a scan.
        if len(self.faults(list(enumerate(fields)), field_count)) > 1:
            return
        if self.put(wire.REPLACE, wire.SPACES, self.space_row(fields, field_count)):
            self.format = fields

    def put_index(self, index_id):
        rng, old = self.rng, self.indexes.get(index_id)
        fields = rng.sample(range(self.indexable), min(rng.choice([1, 1, 2, 2, 3]), self.indexable))
        if old and rng.random() < 0.5:
            fields = [part["field"] for part in old["parts"]]
        elif index_id == 0:
            fields = [0, *(field for field in fields[1:] if field and not self.nullable[field])]
        parts = [{"field": field, **self.declaration(field)} for field in fields]
        unique = index_id == 0 or rng.random() < 0.35
        # This and the last condition for HASH avoid "Schema changes" in PEER_BUGS.md.
        if old and any(part["is_nullable"] for part in old["parts"]):
            unique &= len(parts) >= len(old["parts"])
        hashed = (
            unique
            and rng.random() < 0.7
            and all(part["type"] in self.hashable and not part["is_nullable"] for part in parts)
            and not (old and old["type"] == "hash" and old["parts"] != parts)
        )
        if len(self.faults([(part["field"], part) for part in parts])) + unique > 1:
            return
        index = {"type": "hash" if hashed else "tree", "parts": parts}
        row = [self.id, index_id, f"index{index_id}", index["type"], {"unique": unique}, parts]
        if self.put(wire.REPLACE if old else wire.INSERT, wire.INDEXES, row):
            self.indexes[index_id] = index

    def drop_index_if_safe(self, index_id):
        """Leaves an index that alone makes tuples long enough for another: see PEER_BUGS.md."""

        def last_required(parts):
            declared = [*enumerate(self.format), *((part["field"], part) for part in parts)]
            return max((field for field, how in declared if not how["is_nullable"]), default=0)

        own = self.indexes[index_id]["parts"] if index_id in self.indexes else []
        rest = [
            part
            for other, index in self.indexes.items()
            if other != index_id
            for part in index["parts"]
        ]
        if not any(last_required(rest) < part["field"] <= last_required(own) for part in rest):
            self.drop_index(index_id)

    def drop_index(self, index_id):
        if self.delete(wire.INDEXES, [self.id, index_id]):
            self.indexes.pop(index_id, None)

    def truncate(self):
        body = {SPACE: wire.TRUNCATIONS, TUPLE: [self.id, 1], wire.OPS: [["+", 1, 1]]}
        assert self.script.ask(wire.UPSERT, body).code == 0

    def refused_change(self):
        """Each has exactly one thing wrong with it."""
        part = self.indexes[0]["parts"][0]

        def index(space=self.id, name="extra", kind="tree", unique=True, parts=(part,)):
            return wire.INDEXES, [space, 9, name, kind, {"unique": unique}, list(parts)]

        system_space, row = self.rng.choice(
            [
                index(space=99_999),
                index(name="index0"),
                index(kind="heap"),
                index(kind="hash", unique=False),
                index(parts=[part, part]),
                index(parts=[{"field": 30, "type": "map"}]),
                index(parts=[{"field": 30, "type": "colour"}]),
                index(kind="hash", parts=[{"field": 30, "type": "string", "is_nullable": True}]),
                (wire.SPACES, self.space_row([], 0)),
                (wire.SPACES, [99_999, *self.space_row([], 0)[1:]]),
                (
                    wire.SPACES,
                    [99_999, 1, "twins", "memtx", 0, {}, [{"name": "a", "type": "any"}] * 2],
                ),
            ]
        )
        assert not self.put(wire.INSERT, system_space, row)
        assert not self.delete(wire.SPACES, [self.id])

    def attach_sequence(self):
        step, low, high, start, cycle = self.rng.choice(
            [(1, 1, 2**63 - 1, 1, False), (3, 0, 300, 10, True), (-2, -50, 250, 200, False)]
        )
        row = [self.id, 1, f"sequence{self.id}", step, low, high, start, 0, cycle]
        assert self.put(wire.INSERT, wire.SEQUENCES, row)
        self.has_sequence = self.put(
            wire.INSERT, wire.SPACE_SEQUENCES, [self.id, self.id, False, 0, ""]
        )

    def drop(self):
        self.check_every_index()
        if self.has_sequence:
            assert self.delete(wire.SPACE_SEQUENCES, [self.id])
            assert self.delete(wire.SEQUENCE_VALUES, [self.id], compare="code")
            assert self.delete(wire.SEQUENCES, [self.id])
        for index_id in sorted(self.indexes, reverse=True):
            self.drop_index(index_id)
        assert self.delete(wire.TRUNCATIONS, [self.id])
        assert self.delete(wire.SPACES, [self.id])
        self.data_request()
