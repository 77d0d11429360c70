//! System spaces as plain maps, and random writes to them.

use std::collections::BTreeMap;

use fastrand::Rng;
use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::{Result, tuple};
use roundhouse_spaces::schema::ids::*;
use roundhouse_spaces::schema::{Effect, Function, Right, Schema, rows};

#[derive(Clone)]
pub struct Store {
    pub schema: Schema,
    pub rows: BTreeMap<(u32, Vec<u8>), Vec<u8>>,
}

#[derive(Debug)]
pub struct Write {
    pub user: u32,
    pub space: u32,
    pub deletes: bool,
    /// The key, if it deletes.
    pub row: Value,
}

fn key_of(space: u32, row: &Value) -> Value {
    match space {
        INDEX => tuple![row[0].clone(), row[1].clone()],
        PRIV => tuple![row[1].clone(), row[2].clone(), row[3].clone()],
        _ => tuple![row[0].clone()],
    }
}

impl Store {
    pub fn new() -> Self {
        let rows = Schema::builtin_rows().into_iter();
        let keyed = |(space, row): (u32, Vec<u8>)| {
            ((space, encode(&key_of(space, &decode(&row).unwrap()))), row)
        };
        Self { schema: Schema::builtin(), rows: rows.map(keyed).collect() }
    }

    pub fn write(&mut self, write: &Write) -> Result<Effect> {
        let key = if write.deletes { write.row.clone() } else { key_of(write.space, &write.row) };
        let key = (write.space, encode(&key));
        let (old, new) = (self.rows.get(&key), (!write.deletes).then(|| encode(&write.row)));
        let (schema, effect) =
            self.schema.apply(write.user, write.space, old.map(|old| &old[..]), new.as_deref())?;
        self.schema = schema;
        match new {
            Some(row) => self.rows.insert(key, row),
            None => self.rows.remove(&key),
        };
        Ok(effect)
    }
}

pub fn map<const N: usize>(pairs: [(&str, Value); N]) -> Value {
    Value::Map(pairs.map(|(key, value)| (key.into(), value)).into())
}

pub fn by_admin(space: u32, row: Value) -> Write {
    Write { user: ADMIN, space, deletes: false, row }
}

/// Valid and invalid writes, by admin and two users, of the kinds that Tarantool treats as we do.
pub fn random_writes(seed: u64, count: usize) -> Vec<Write> {
    let mut writes = Vec::new();
    for user in [32, 33] {
        writes.push(by_admin(USER, tuple![user, ADMIN, format!("u{user}"), "user", map([])]));
        writes.push(by_admin(PRIV, tuple![ADMIN, user, "universe", 0, 24]));
        for space in [SPACE, INDEX, TRUNCATE, SEQUENCE, SPACE_SEQUENCE, FUNC, USER, PRIV] {
            writes.push(by_admin(PRIV, tuple![ADMIN, user, "space", space, Right::WRITE.bits()]));
        }
    }
    let mut random = Random(Rng::with_seed(seed));
    writes.extend((0..count).map(|_| random.write()));
    writes
}

struct Random(Rng);

impl Random {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn rarely(&mut self) -> bool {
        self.0.u8(..16) == 0
    }

    fn mostly<T: Clone>(&mut self, usual: &[T], odd: &[T]) -> T {
        let choices = if self.rarely() { odd } else { usual };
        self.pick(choices)
    }

    fn write(&mut self) -> Write {
        let n = self.0.u32(..3);
        let (id, owner) = (512 + n, [ADMIN, 32, 33][n as usize]);
        let name = self.mostly(&[format!("n{n}")], &["".into(), "a\nb".into(), "x".repeat(65001)]);
        let mut user = self.pick(&[ADMIN, ADMIN, 32, 33]);
        let (space, row) = match self.0.u8(..16) {
            0..3 => (SPACE, self.space(id, owner, name)),
            3..8 => (INDEX, self.index(id)),
            8 => (TRUNCATE, tuple![id, 1]),
            9 => {
                let (step, min) = (self.mostly(&[1, -2], &[0]), self.mostly(&[0], &[7, 99]));
                (SEQUENCE, tuple![n + 1, owner, name, step, min, 9, 5, 0, false])
            }
            10 if self.0.u8(..3) == 0 => (SEQUENCE_DATA, tuple![n + 1, 3]),
            10 => {
                let sequence = self.0.u8(1..4);
                (SPACE_SEQUENCE, tuple![id, sequence, sequence == 1, self.0.u8(..2), ""])
            }
            11 => {
                let function = Function {
                    id: 100 + n,
                    owner,
                    name,
                    setuid: false,
                    body: String::new(),
                    is_sandboxed: false,
                };
                (FUNC, decode(&rows::function(&function)).unwrap())
            }
            12 => {
                let auth = self.mostly(&[map([])], &[map([("chap-sha1", "short".into())])]);
                (USER, tuple![40 + n, owner, name, self.mostly(&["role"], &["group"]), auth])
            }
            _ => (PRIV, self.grant(user, n)),
        };
        let deletes = self.0.u8(..5) < 2;
        if deletes && space == TRUNCATE {
            user = ADMIN;
        }
        Write { user, space, deletes, row: if deletes { key_of(space, &row) } else { row } }
    }

    fn kind(&mut self) -> &'static str {
        let usual = ["unsigned", "unsigned", "integer", "number", "scalar", "string", "NUM"];
        self.mostly(&usual, &["any", "map", "array", "double", "decimal", "what"])
    }

    fn column(&mut self, key: &str, value: Value) -> Value {
        let mut pairs = vec![(key.into(), value), ("type".into(), self.kind().into())];
        let odd: [(&str, Value); 7] = [
            ("is_nullable", 1.into()),
            ("is_nullable", true.into()),
            ("is_nullable", true.into()),
            ("nullable_action", "none".into()),
            ("nullable_action", "default".into()),
            ("collation", 3.into()),
            ("note", 3.into()),
        ];
        if self.0.u8(..5) == 0 {
            let (key, value) = self.pick(&odd);
            pairs.push((key.into(), value));
        }
        self.mostly(&[Value::Map(pairs)], &[map([]), 7.into()])
    }

    fn space(&mut self, id: u32, owner: u32, name: String) -> Value {
        let field = |at| {
            let name = self.mostly(&[format!("f{at}")], &["f0".into(), "".into()]);
            self.column("name", name.into())
        };
        let format: Value = (0..id % 2 + 1).map(field).collect();
        let format = self.pick(&[format, tuple![]]);
        let flags = self.mostly(
            &[map([]), map([("temporary", true.into()), ("group_id", 0.into())])],
            &[
                map([("temporary", 1.into())]),
                map([("a", 1.into())]),
                map([("group_id", 5.into())]),
            ],
        );
        let (engine, count) = (self.mostly(&["memtx"], &["what", ""]), self.mostly(&[0], &[1, 3]));
        tuple![id, owner, name, engine, count, flags, format]
    }

    fn index(&mut self, space: u32) -> Value {
        let (id, pairs, first) =
            (self.mostly(&[0, 0, 1, 2], &[128]), self.0.bool(), self.0.u32(..2));
        let count = self.0.u32(1..3);
        let part = |at| {
            let field = self.mostly(&[first + at], &[0, 40000]);
            if pairs {
                let part = tuple![field, self.kind()];
                self.mostly(&[part], &[tuple![0], tuple!["a", "string"]])
            } else {
                self.column("field", field.into())
            }
        };
        let parts: Value = (0..count).map(part).collect();
        let options = self.mostly(
            &[map([]), map([("unique", true.into())]), map([("unique", false.into())])],
            &[map([("unique", 1.into())]), map([("a", 1.into())]), map([("bloom_fpr", 2.into())])],
        );
        tuple![space, id, format!("i{id}"), self.pick(&["tree", "TREE", "hash"]), options, parts]
    }

    fn grant(&mut self, user: u32, n: u32) -> Value {
        let rights = self.mostly(&[1, 2, 3, 32, 64, 128, 227], &[0]);
        let (kind, id, rights): (_, Value, _) = match self.0.u8(..9) {
            0 => ("universe", 0.into(), self.mostly(&[rights | 24], &[rights])),
            1 => (self.pick(&["space", "sequence", "function", "role"]), "".into(), rights),
            2 | 3 => ("space", (512 + n).into(), rights),
            4 => ("sequence", (1 + n).into(), rights),
            5 => (self.mostly(&["function"], &["what"]), (100 + n).into(), rights),
            _ => ("role", (40 + n).into(), 4),
        };
        let grantor = self.mostly(&[user], &[ADMIN, 32, 99]);
        tuple![grantor, self.pick(&[32, 33, 40, 41, 42]), kind, id, rights]
    }
}
