"""Random SQL tables and statements. PEER_BUGS.md lists what is never generated."""

LITERALS = {
    "INTEGER": ["0", "1", "2", "3", "5", "-1", "-7", "40"],
    "UNSIGNED": ["0", "1", "2", "3", "5", "40"],
    "DOUBLE": ["0.5", "1.5", "2.0", "-3.5", "1e3"],
    "STRING": ["''", "'a'", "'ab'", "'Ab'", "' b '", "'b%'", "'é'", "'it''s'"],
    "BOOLEAN": ["TRUE", "FALSE"],
    "VARBINARY": ["X'40'", "X'41'", "X'4142'"],
}
BINDS = {"INTEGER": [0, 1, 3, -1], "DOUBLE": [0.5, 2.5], "STRING": ["a", "ab"], "BOOLEAN": [True]}
COMPARISONS = ["=", "=", "<>", "<", "<=", ">", ">="]

# A capital in braces stands for an expression of the type with that initial.
FORMS = {
    "INTEGER": """({I} + {I}); ({I} - {I} * {I}); ({I} / 2); (ABS({I}) % 3);
        -({I}); ({I} & 6 | 1);
        ABS({I}); LENGTH({S}); LENGTH({V}); POSITION({S}, {S}); COALESCE({I}, {I});
        IFNULL({I}, 9); NULLIF({I}, {I}); CAST({B} AS INTEGER); GREATEST({I}, {I});
        CASE WHEN {B} THEN {I} ELSE {I} END; CASE {I} WHEN 1 THEN {I} WHEN 2 THEN 0 END""",
    "DOUBLE": """({D} + {I}); ({D} * {D}); ({D} / 4); ABS({D}); ROUND({D}); ROUND({I} / 3.0, 1);
        CAST({I} AS DOUBLE); LEAST({D}, {D})""",
    "STRING": """({S} || {S}); UPPER({S}); LOWER({S}); SUBSTR({S}, {I}); SUBSTR({S}, {I}, {I});
        TRIM({S}); TRIM(LEADING 'a' FROM {S}); REPLACE({S}, 'a', {S}); HEX({V}); QUOTE({S});
        CAST({I} AS STRING); CAST({B} AS TEXT); CHAR(97, 233)""",
    "BOOLEAN": """({B} AND {B}); ({B} OR {B} AND NOT {B}); ({I} < {D}); ({I} = {I}); ({S} > {S});
        ({S} LIKE 'a%'); ({S} NOT LIKE '_b'); ({S} LIKE '%!%' ESCAPE '!'); ({I} IS NULL);
        (UPPER({S}) IS NOT NULL); ({I} NOT BETWEEN {I} AND {I}); ({I} IN (1, 2, NULL));
        ({S} NOT IN ('a', 'ab'))""",
    "VARBINARY": "COALESCE({V}, {V})",
}

INVALID = """SELECT nothing FROM {t}; SELECT {t}.nothing FROM {t}; SELECT * FROM nowhere; SELECT *;
    SELECT nothing(1); SELECT ABS(1, 2); SELECT 1 / 0; SELECT 18446744073709551615 + 1;
    SELECT 18446744073709551616; SELECT 'a' + 1; SELECT 1 || 'a'; SELECT 1 LIKE 'a'; SELECT NOT 1;
    SELECT TRUE = 1; SELECT CAST('a' AS INTEGER); SELECT CAST(-1 AS UNSIGNED); SELECT 'a;
    SELECT 1 1;
    SELECT $0; SELECT id FROM {t} ORDER BY 2; SELECT id FROM {t} LIMIT -1; ;
    SELECT id FROM {t} WHERE COUNT(*) > 1; SELECT SUM(MAX(id)) FROM {t};
    CREATE TABLE select (a INT);
    INSERT INTO {t} VALUES (1); INSERT INTO {t} (id, id) VALUES (1, 1); VALUES (1), (1, 2);
    INSERT INTO {t} (nothing) VALUES (1); UPDATE {t} SET nothing = 1; DROP INDEX nothing ON {t};
    DROP TABLE nowhere; DROP TABLE IF EXISTS nowhere; CREATE TABLE {t} (a INT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS {t} (a INT PRIMARY KEY); CREATE TABLE bad (a INT);
    CREATE TABLE bad (a INT PRIMARY KEY, a INT); CREATE TABLE bad (a INT NULL PRIMARY KEY);
    CREATE TABLE bad (a TEXT PRIMARY KEY AUTOINCREMENT); CREATE INDEX bad ON {t} (nothing); COMMIT;
    SAVEPOINT a;
    SELECT CAST(1e20 AS TEXT), CAST(0.1 AS TEXT), CAST(' 12' AS INT), '2' * 3, 5.5 % 2"""


class Table:
    """Each method returns a statement, or a part of one, and leaves its parameters in `binds`."""

    def __init__(self, rng, name):
        self.rng, self.name, self.binds = rng, name, []
        self.values = {f"c{at}": rng.choice(list(LITERALS)) for at in range(rng.randint(2, 5))}
        self.columns = {"id": rng.choice(["INTEGER", "UNSIGNED"]), **self.values}
        self.generates_ids = rng.random() < 0.3

    def create(self):
        key = "PRIMARY KEY AUTOINCREMENT" if self.generates_ids else "PRIMARY KEY"
        options = ["", "", "", "", "NOT NULL", "UNIQUE"]
        columns = [
            f"{name} {kind} {self.rng.choice(options)}" for name, kind in self.values.items()
        ]
        return f"CREATE TABLE {self.name} (id {self.columns['id']} {key}, {', '.join(columns)})"

    def index(self):
        name = f"i{self.rng.randrange(3)}"
        if self.rng.random() < 0.3:
            return f"DROP INDEX {name} ON {self.name}"
        kind = self.rng.choice(list(self.values.values()))
        alike = [column for column, own in self.values.items() if own == kind]
        parts = ", ".join(self.rng.sample(alike, self.rng.randint(1, len(alike))))
        return f"CREATE INDEX {name} ON {self.name} ({parts})"

    def constant(self, kind, nulls=0.1):
        if self.rng.random() < nulls:
            return "NULL"
        if kind in BINDS and self.rng.random() < 0.15:
            self.binds.append(self.rng.choice(BINDS[kind]))
            return "?"
        return self.rng.choice(LITERALS[kind])

    def expression(self, kind, depth=2):
        if depth and kind in FORMS and self.rng.random() < 0.7:
            head, *holes = self.rng.choice(FORMS[kind].split(";")).strip().split("{")
            kinds = {kind[0]: kind for kind in FORMS}
            return head + "".join(
                self.expression(kinds[hole[0]], depth - 1) + hole[2:] for hole in holes
            )
        columns = [name for name, own in self.columns.items() if own == kind]
        if columns and self.rng.random() < 0.7:
            return self.rng.choice(columns)
        return self.rng.choice(LITERALS[kind])

    def condition(self):
        name, kind = self.rng.choice(list(self.columns.items()))
        match self.rng.randrange(8):
            case 0:
                return self.expression("BOOLEAN")
            case 1:
                return f"{name} IN ({self.constant(kind, 0)}, {self.constant(kind, 0)})"
            case 2:
                return f"{name} BETWEEN {self.constant(kind)} AND {self.constant(kind)}"
            case 3:
                return self.rng.choice([f"{name} IS NULL", f"NOT ({name} IS NULL)"])
        return f"{name} {self.rng.choice(COMPARISONS)} {self.constant(kind)}"

    def where(self):
        conditions = [self.condition() for _ in range(self.rng.randint(0, 2))]
        return f" WHERE {' AND '.join(conditions)}" if conditions else ""

    def insert(self):
        verbs = ["INSERT", "INSERT OR IGNORE", "INSERT OR REPLACE", "REPLACE"]
        verb, rows = self.rng.choice(verbs), []
        generated = self.generates_ids and "REPLACE" not in verb
        for _ in range(self.rng.randint(1, 3)):
            values = [self.constant(kind) for kind in self.values.values()]
            rows.append(f"({'NULL' if generated else self.rng.randrange(60)}, {', '.join(values)})")
        return f"{verb} INTO {self.name} VALUES {', '.join(rows)}"

    def update(self):
        name, kind = self.rng.choice(list(self.values.items()))
        return f"UPDATE {self.name} SET {name} = {self.expression(kind, 1)} WHERE {self.victims()}"

    def victims(self):
        """A condition that no secondary index can serve."""
        if self.rng.random() < 0.5:
            return f"id {self.rng.choice(COMPARISONS)} {self.rng.randrange(60)}"
        return f"IFNULL({self.condition()}, FALSE)"

    def delete(self):
        return f"DELETE FROM {self.name} WHERE {self.victims()}"

    def select(self):
        kinds = self.rng.choices(list(FORMS), k=self.rng.randint(1, 3))
        outputs = "*" if self.rng.random() < 0.4 else ", ".join(map(self.expression, kinds))
        direction = self.rng.choice(["", " DESC"])
        terms = [*self.rng.sample(list(self.values), self.rng.randint(0, 2)), "id"]
        order = ", ".join(term + direction for term in terms)
        limit = self.rng.choice(["", "", " LIMIT 3", " LIMIT 5 OFFSET 2", " LIMIT 1, 20"])
        return f"SELECT {outputs} FROM {self.name}{self.where()} ORDER BY {order}{limit}"

    def summary(self):
        group = self.rng.choice(
            [name for name, kind in self.columns.items() if kind != "VARBINARY"]
        )
        column = self.rng.choice(list(self.columns))
        number = self.expression(self.rng.choice(["INTEGER", "DOUBLE"]), 0)
        counts = ["COUNT(*)", f"COUNT(DISTINCT {column})", f"MIN({column})", f"MAX({column})"]
        fold = self.rng.choice([*counts, f"SUM({number})", f"AVG({number})", f"TOTAL({number})"])
        source = f"FROM {self.name}{self.where()}"
        return self.rng.choice(
            [
                f"SELECT {fold} {source}",
                f"SELECT DISTINCT {group} {source} ORDER BY 1",
                f"SELECT {group}, {fold} AS f {source} GROUP BY {group} ORDER BY f, 1",
                f"SELECT {group}, {fold} {source} GROUP BY 1 HAVING COUNT(*) > 1 ORDER BY 1",
            ]
        )

    def invalid(self):
        return self.rng.choice(INVALID.split(";")).format(t=self.name).strip()
