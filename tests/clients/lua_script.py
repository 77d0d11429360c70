"""A script that makes its requests through the Lua API, by EVAL, where Lua can express them."""

from pathlib import Path

import wire
from script import Script

EVAL, EXPRESSION = 8, 0x27
CALLS = Path(__file__).with_name("lua_calls.lua").read_text()
WRITES = {
    wire.INSERT: ("insert", [wire.TUPLE]),
    wire.REPLACE: ("replace", [wire.TUPLE]),
    wire.UPDATE: ("update", [wire.KEY, wire.TUPLE]),
    wire.UPSERT: ("upsert", [wire.TUPLE, wire.OPS]),
    wire.DELETE: ("delete", [wire.KEY]),
}
ITERATORS = ["EQ", "req", "ALL", "lt", "LE", "ge", "GT"]


class LuaScript(Script):
    """Gathers some runs of data requests into transactions."""

    def __init__(self, oracle, rng):
        super().__init__(oracle)
        self.rng, self.steps, self.steps_wanted = rng, [], 0
        self.evaluate(CALLS, [])

    def restart(self):
        super().restart()
        self.evaluate(CALLS, [])

    def evaluate(self, source, arguments, compare="exact"):
        super().send(EVAL, wire.pack({EXPRESSION: source, wire.TUPLE: arguments}), compare)

    def call(self, name, arguments, compare="exact"):
        self.evaluate(f"return {name}(...)", arguments, compare)

    def ask(self, kind, body, compare="exact"):
        self.end_transaction()
        if call := schema_call(kind, body):
            self.call(*call)
        else:
            super().send(kind, wire.pack(body), compare)
        self.flush()
        return self.batches[-1][-1].expected

    def send(self, kind, body, compare="exact"):
        step = self.data_call(kind, body, compare)
        if step and compare == "exact" and self.steps_wanted:
            self.steps += [step, *self.rng.choice([[], [], [], ["savepoint"], ["undo"]])]
            if len(self.steps) >= self.steps_wanted:
                self.end_transaction()
            return
        self.end_transaction()
        if step:
            self.call("data", step, compare)
        else:
            super().send(kind, body, compare)
        self.steps_wanted = self.rng.choice([0] * 9 + [3, 12])

    def end_transaction(self):
        steps, self.steps, self.steps_wanted = self.steps, [], 0
        if steps:
            self.call("transaction", [steps, self.rng.random() < 0.8])

    def data_call(self, kind, body, compare):
        """The arguments of `data` in lua_calls.lua, or None."""
        rng, fields, raw = self.rng, wire.unpack(body), wire.Reply(0, body).field
        method, wanted = WRITES.get(kind, ("select", [wire.KEY]))
        well_formed = type(fields.get(wire.SPACE)) is int and all(
            type(fields.get(key)) is list for key in wanted
        )
        if not well_formed or fields.get(wire.INDEX_BASE) == 0:
            return None
        arguments = [raw(key) for key in wanted]
        key = fields.get(wire.KEY, [])
        if len(key) == 1 and type(key[0]) in (int, str, bool) and rng.random() < 0.5:
            arguments[0] = key[0]
        if kind == wire.SELECT:
            limit, iterator = fields.get(wire.LIMIT), fields[wire.ITERATOR]
            if type(limit) is not int or any(map(is_huge_float, key)):
                return None
            if iterator < len(ITERATORS) and rng.random() < 0.5:
                iterator = ITERATORS[iterator]
            offset, limit = fields.get(wire.OFFSET, 0), min(limit, wire.NO_LIMIT)
            arguments.append({"iterator": iterator, "offset": offset, "limit": limit})
            methods = ["select", "select", "pairs", "count"]
            if compare == "exact":
                methods += ["get", *(["min", "max"] if wire.INDEX in fields else [])]
            method = rng.choice(methods)
        return [method, fields[wire.SPACE], fields.get(wire.INDEX), *arguments]


def is_huge_float(value):
    """See "Lua" in PEER_BUGS.md."""
    return type(value) is float and abs(value) >= 2**63


def schema_call(kind, body):
    """The function of lua_calls.lua that does what a write to a system space does, or None."""
    space, row = body[wire.SPACE], body.get(wire.TUPLE)
    if space == wire.INDEXES and kind == wire.DELETE and body[wire.KEY][1] > 0:
        return "drop_index", body[wire.KEY]
    if space == wire.INDEXES and row and row[2] == f"index{row[1]}":
        return "put_index", [*row[:3], {"type": row[3], "parts": row[5], **row[4]}]
    if space == wire.SPACES and kind == wire.REPLACE:
        return "alter_space", [row[0], row[4], row[6]]
    return None
