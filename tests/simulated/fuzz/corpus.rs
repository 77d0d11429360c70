//! Valid inputs for the fuzzer to start from.

use roundhouse_formats::iproto::request::encode as encode_request;
use roundhouse_formats::iproto::{key, kind, split_frame, sql};
use roundhouse_formats::msgpack::{Reader, Value, decode, encode};
use roundhouse_formats::tuple;
use roundhouse_spaces::schema::ids;

use crate::support::schema::*;

/// A request's type and body.
pub type Seed = (u64, Value);

const STATEMENTS: [&str; 22] = [
    "SELECT id, name || 'x', -n, n * 2 / 3 % 5 FROM t WHERE id >= ? AND name LIKE 'a%' ORDER BY n DESC LIMIT 5 OFFSET 1",
    "SELECT count(*), sum(n), avg(n), min(name), max(id) FROM t GROUP BY n HAVING count(*) > 0",
    "SELECT DISTINCT t.id, u.v FROM t LEFT JOIN u ON t.id = u.id WHERE n BETWEEN 1 AND 9 OR v IS NULL",
    "SELECT CASE WHEN n IN (1, 2) THEN abs(n) ELSE coalesce(n, 0) END, CAST(id AS STRING) FROM t",
    "SELECT substr(name, 1, 2), length(name), upper(name), round(1.5, 1), 1 << 2, x'00' FROM t",
    "SELECT * FROM \"wide\" WHERE \"id\" = ?",
    "SELECT * FROM t WHERE id IN (SELECT id FROM u)",
    "VALUES (1, 'a'), (?, NULL)",
    "INSERT INTO t VALUES (NULL, 'b', 2), (?, 'c', 3)",
    "INSERT INTO u SELECT id, n FROM t",
    "REPLACE INTO u (id, v) VALUES (1, 2.5)",
    "UPDATE t SET n = n + 1, name = 'z' WHERE id = ?",
    "DELETE FROM t WHERE n < 2",
    "CREATE TABLE IF NOT EXISTS w (a INT, b TEXT NOT NULL UNIQUE, c DOUBLE, PRIMARY KEY (a, b))",
    "CREATE UNIQUE INDEX i ON t (n, name)",
    "DROP INDEX i ON t",
    "DROP TABLE IF EXISTS u",
    "ALTER TABLE u RENAME TO w",
    "TRUNCATE TABLE u",
    "START TRANSACTION",
    "COMMIT",
    "ROLLBACK",
];

fn map<K: Into<Value>, const N: usize>(pairs: [(K, Value); N]) -> Value {
    Value::Map(pairs.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn seed_of(frame: Vec<u8>) -> Seed {
    let mut reader = Reader::new(split_frame(&frame).unwrap().unwrap().0);
    let header = decode(reader.value().unwrap()).unwrap();
    (header.as_map().unwrap()[0].1.as_u64().unwrap(), decode(reader.rest()).unwrap())
}

pub fn frame_of((kind, body): &Seed) -> Vec<u8> {
    let mut frame = Vec::new();
    encode_request(*kind, 0, &mut frame, |out| out.extend(encode(body)));
    frame
}

fn statement(kind: u64, text: &str) -> Seed {
    let binds = text.matches('?').map(|_| Value::from(7)).collect();
    (kind, map([(sql::TEXT, text.into()), (sql::BINDS, binds)]))
}

pub fn wide_tuple(id: u32) -> Value {
    let doc = map([("a", tuple![1, 2, map([("b", "text".into())])]), ("n", 5.into())]);
    let (decimal, uuid) = (Value::Ext(1, vec![1, 0x12, 0x5c]), Value::Ext(2, vec![id as u8; 16]));
    let time = Value::Ext(4, vec![1, 0, 0, 0, 0, 0, 0, 0]);
    tuple![id, format!("name{id}"), f64::from(id) / 2.0, doc, decimal, uuid, time, -7, u64::MAX]
}

pub fn operations() -> Vec<Value> {
    vec![
        tuple!["=", 1, "other"],
        tuple!["+", 2, 1.5],
        tuple!["-", 7, 1],
        tuple!["+", 4, Value::Ext(1, vec![0, 0x9c])],
        tuple!["+", 6, Value::Ext(6, vec![1, 1, 1])],
        tuple!["&", 8, 255],
        tuple!["|", -1, 1],
        tuple!["^", 8, 3],
        tuple![":", "name", 2, 1, "spliced"],
        tuple!["!", -1, tuple![1]],
        tuple!["#", 9, 1],
        tuple!["=", "doc.a[3].b", 1],
        tuple!["+", "[4][\"n\"]", 1],
        tuple!["!", "doc.a[1]", 0],
        tuple!["#", "doc.n", 1],
    ]
}

fn index(space: u32, id: u32, kind: &str, unique: bool, parts: &[(u32, &str)]) -> Request {
    let part = |&(field, kind): &(u32, &str)| map([("field", field.into()), ("type", kind.into())]);
    let (options, parts) =
        (map([("unique", unique.into())]), parts.iter().map(part).collect::<Value>());
    Request::replace(INDEXES, tuple![space, id, format!("i{id}"), kind, options, parts])
}

/// Makes spaces of every kind, with a few tuples. All of these succeed on a new store.
pub fn setup() -> Vec<Seed> {
    let field = |name: &str, kind: &str| map([("name", name.into()), ("type", kind.into())]);
    let format = tuple![
        field("id", "unsigned"),
        field("name", "string"),
        field("score", "number"),
        field("doc", "any")
    ];
    let mut requests = vec![
        Request::replace(
            SPACES,
            tuple![512, ADMIN, "wide", "memtx", 0, map([("core", 1.into())]), format],
        ),
        index(512, 0, "tree", true, &[(0, "unsigned")]),
        index(512, 1, "hash", true, &[(1, "string")]),
        index(512, 2, "tree", false, &[(4, "decimal"), (5, "uuid"), (2, "scalar")]),
        Request::create_space(513, "hashed"),
        index(513, 0, "hash", true, &[(0, "scalar"), (1, "string")]),
        Request::create_space(514, "numbered"),
        index(514, 0, "tree", true, &[(0, "integer")]),
        Request::replace(SEQUENCES, tuple![9, ADMIN, "numbers", 1, 1, 1000, 1, 0, true]),
        Request::insert(SPACE_SEQUENCES, tuple![514, 9, false, 0, ""]),
        Request::replace(
            ids::USER,
            tuple![
                32,
                ADMIN,
                "ann",
                "user",
                map([("chap-sha1", format!("{}=", "A".repeat(27)).into())])
            ],
        ),
        Request::replace(ids::PRIV, tuple![ADMIN, 32, "space", 512, 3]),
        Request::replace(ids::SCHEMA, tuple!["max_id", 514]),
    ];
    requests.extend((0..18).map(|id| Request::replace(512 + id % 3, wide_tuple(id / 3))));
    let statements = [
        "CREATE TABLE t (id INT PRIMARY KEY AUTOINCREMENT, name STRING, n INT)",
        "CREATE TABLE u (id INT PRIMARY KEY, v SCALAR)",
        "INSERT INTO t VALUES (1, 'a', 1), (2, 'ab', NULL), (3, NULL, -4)",
    ];
    let seeds = requests.iter().map(|request| seed_of(request.frame(0)));
    seeds.chain(statements.map(|text| statement(kind::EXECUTE, text))).collect()
}

/// Writes that, after [`setup`], put every kind of entry in the log.
pub fn writes() -> Vec<Seed> {
    let requests = [
        Request::replace(514, tuple![Value::Nil, "next"]),
        Request::replace(512, wide_tuple(20)),
        Request::delete(512, tuple![20]),
        Request::update(512, tuple![2], tuple![tuple!["+", 2, 1]]),
        Request::truncate(513),
        Request::upsert(513, wide_tuple(3), tuple![tuple!["+", 2, 1]]),
        Request::replace(ids::SEQUENCE_DATA, tuple![9, 100]),
        Request::create_space(600, "brief"),
        Request::create_index(600, 0, "tree", true),
        Request::insert(600, tuple![1]),
        Request::delete(INDEXES, tuple![600, 0]),
        Request::delete(SPACES, tuple![600]),
    ];
    requests.iter().map(|request| seed_of(request.frame(0))).collect()
}

/// Requests of every type but EVAL.
pub fn requests() -> Vec<Seed> {
    let mut requests = vec![
        Request::delete(INDEXES, tuple![512, 1]),
        Request::delete(SPACE_SEQUENCES, tuple![514]),
        Request::delete(SEQUENCES, tuple![9]),
        Request::delete(ids::PRIV, tuple![32, "space", 512]),
        Request::delete(ids::USER, tuple![32]),
        Request::update(SPACES, tuple![513], tuple![tuple!["=", 4, 9]]),
        Request::update(INDEXES, tuple![512, 0], tuple![tuple!["=", 3, "hash"]]),
        Request::select(ids::VINDEX, 2, tuple![512, "i0"]),
        Request::select(512, 1, tuple!["name1"]),
        Request::select(513, 0, tuple![1, "name1"]),
        Request::scan(512, 2),
    ];
    for ops in operations().chunks(2) {
        requests.push(Request::update(512, tuple![1], ops.to_vec().into()));
        requests.push(Request::upsert(514, wide_tuple(1), ops.to_vec().into()));
    }
    let mut seeds = [setup(), writes()].concat();
    seeds.extend(requests.iter().map(|request| seed_of(request.frame(0))));
    for (name, after) in [(key::AFTER_TUPLE, wide_tuple(2)), (key::AFTER_POSITION, "kQI=".into())] {
        let numbers = [
            (key::SPACE, 512),
            (key::INDEX, 0),
            (key::LIMIT, 2),
            (key::OFFSET, 1),
            (key::ITERATOR, 5),
        ];
        let rest = [(key::KEY, tuple![1]), (key::FETCH_POSITION, true.into()), (name, after)];
        let pairs =
            numbers.map(|(name, number)| (name, Value::from(number))).into_iter().chain(rest);
        seeds.push((
            kind::SELECT,
            Value::Map(pairs.map(|(name, value)| (name.into(), value)).collect()),
        ));
    }
    seeds.extend(STATEMENTS.map(|text| statement(kind::EXECUTE, text)));
    seeds.extend([
        statement(kind::PREPARE, STATEMENTS[0]),
        (kind::EXECUTE, map([(sql::STATEMENT_ID, 1.into())])),
        (
            kind::AUTH,
            map([(key::USER, "ann".into()), (key::TUPLE, tuple!["chap-sha1", vec![0u8; 20]])]),
        ),
        (kind::ID, map([(key::VERSION, 3.into()), (key::FEATURES, tuple![0, 1])])),
    ]);
    let bare = [
        kind::BEGIN,
        kind::BEGIN,
        kind::BEGIN,
        kind::COMMIT,
        kind::COMMIT,
        kind::ROLLBACK,
        kind::PING,
    ];
    seeds.extend(bare.map(|kind| (kind, map([(key::TIMEOUT, 0.1.into())]))));
    seeds.extend(
        ["box.snapshot", "roundhouse.status"].map(|name| seed_of(call(name, &tuple![], 0))),
    );
    seeds
}
