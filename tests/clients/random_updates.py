"""Lists of update operations, valid and not. See "updates" in PEER_BUGS.md for what is left out."""

OPERATORS_FOR = {
    **dict.fromkeys(["unsigned", "integer"], "=+-&|^"),
    **dict.fromkeys(["number", "double", "decimal"], "=+-"),
    "string": "=::",
}
MALFORMED = [
    7,
    [],
    [1, 1, 1],
    ["?", 1, 1],
    ["==", 1, 1],
    ["=", 1],
    ["+", 1, 1, 1],
    [":", 1, 1],
    ["=", None, 1],
    ["=", 2**31, 1],
    ["=", "", 1],
    ["=", "nobody", 1],
    ["=", "[0]", 1],
    ["=", "[*]", 1],
    ["=", "1st", 1],
    ["+", 1, "a"],
    ["&", 1, -1],
    ["#", 1, 0],
    ["#", 1, -1],
    [":", 1, "a", 1, "b"],
    [":", 1, 1, 2**40, "b"],
    [":", 1, 1, 1, 1],
]
KEY_STEPS = [".a", "['b']", '["c"]', ".d"]
INDEX_STEPS = ["[1]", "[2]", "[3]", "[4]"]
BAD_STEPS = ["[*]", "[0]", "[", ".", ".1", "[a]", "['a]", "['']", " "]


def operations(values, columns, names, base, upsert):
    """`columns` are the kinds that fields usually hold, and `names` those that the format gives."""
    rng = values.rng

    def path_to(field):
        return names[field] if field < len(names) and rng.random() < 0.6 else f"[{field + 1}]"

    ops = []
    nested = [field for field, kind in enumerate(columns) if kind in ("any", "array", "map")]
    for field in nested:
        if rng.random() < 0.3:
            ops += _path_operations(values, path_to(field), columns[field])
    for _ in range(rng.choice([0, 0, 1] if ops else [0, 1, 1, 1, 1, 1, 2, 2, 3, 5])):
        field = (
            rng.randrange(len(columns) + 2)
            if rng.random() < 0.2
            else rng.randrange(1, len(columns))
        )
        kind = columns[field] if field < len(columns) else "any"
        roll = rng.random()
        if roll < 0.15 and not (upsert and ops):
            target = field - len(columns) - rng.choice([0, 0, 1, 3])
        else:
            target = path_to(field) if roll > 0.75 else field + base
        operators = OPERATORS_FOR.get(kind, "=") if rng.random() < 0.75 else "=+-&|^:!!##"
        ops.append(_operation(values, rng.choice(operators), target, kind))
    if rng.random() < 0.04:
        ops.insert(rng.randint(0, len(ops)), rng.choice(MALFORMED))
    return ops


def _path_operations(values, path, kind):
    rng = values.rng
    steps = INDEX_STEPS if kind == "array" or rng.random() < 0.15 else KEY_STEPS
    if rng.random() < 0.25:
        siblings = rng.sample(steps, 2)
        return [_operation(values, rng.choice("==+"), path + step, "any") for step in siblings]
    path += rng.choice(steps)
    while rng.random() < 0.25:
        path += rng.choice(KEY_STEPS + INDEX_STEPS)
    if rng.random() < 0.05:
        path += rng.choice(BAD_STEPS)
    return [_operation(values, rng.choice("===!!##+-&|^:"), path, "any")]


def _operation(values, operator, target, kind):
    rng = values.rng
    if operator in "=!":
        arguments = [values.of(kind) if rng.random() < 0.9 else values.any()]
    elif operator in "+-":
        whole = kind in ("unsigned", "integer") and rng.random() < 0.8
        arguments = [values.integer() if whole else values.finite()]
    elif operator == ":":
        arguments = [rng.randint(-8, 8), rng.randint(-4, 6), rng.choice(["", "XY", "я"])]
    elif operator == "#":
        arguments = [rng.choice([1, 1, 1, 2, 100])]
    else:
        arguments = [values.unsigned()]
    return [operator, target, *arguments]
