//! The workload's actions as IPROTO requests, and replies as outcomes.

use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::msgpack::{self, Value};
use roundhouse_formats::{Code, tuple};

use super::model::{Action, BY_GROUP, BY_TAG, Outcome, PRIMARY, Row, Space};
use super::schema::*;

const LESS: u32 = 3;
const GREATER_OR_EQUAL: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Tree,
    Hash,
    /// A tree whose keys come from a sequence.
    Numbered,
}

impl Shape {
    pub fn of(stream: usize) -> Self {
        [Self::Tree, Self::Hash, Self::Numbered][stream % 3]
    }
}

fn space_id(stream: usize) -> u32 {
    FIRST_USER_SPACE + stream as u32
}

fn padding(bytes: usize) -> Vec<u8> {
    let mut padding = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut padding);
    padding
}

fn tuple_of(key: impl Into<Value>, row: Row) -> Value {
    tuple![key.into(), row.tag, row.group, row.stamp, padding(row.padding_bytes)]
}

fn row_of(tuple: &Value) -> Row {
    let [key, tag, group, stamp] = [0, 1, 2, 3].map(|field| tuple[field].as_u64().unwrap());
    let row = Row { key, tag, group, stamp, padding_bytes: tuple[4].as_slice().unwrap().len() };
    assert!(*tuple == tuple_of(key, row), "the bytes of {row:?} changed");
    row
}

/// In the order of their keys: a HASH index has none of its own.
fn sorted_rows(tuples: &[Value]) -> Vec<Row> {
    let mut rows: Vec<_> = tuples.iter().map(row_of).collect();
    rows.sort_by_key(|row| row.key);
    rows
}

pub fn request(stream: usize, action: Action) -> Request {
    let space = space_id(stream);
    let name = |number| format!("rig{stream}_{number}");
    let set = |field: u32, value: u64| tuple!["=", field, value];
    match action {
        Action::Find { index, value } => Request::select(space, index, tuple![value]),
        Action::Range { from, descending, limit } => {
            let iterator = if descending { LESS } else { GREATER_OR_EQUAL };
            Request { iterator, limit, ..Request::select(space, PRIMARY, tuple![from]) }
        }
        Action::Scan { index } => Request::scan(space, index),
        Action::Probe(key) => Request::update(space, tuple![key], tuple![tuple!["+", 4, 1]]),
        Action::Insert(row) => Request::insert(space, tuple_of(row.key, row)),
        Action::Append(row) => Request::insert(space, tuple_of(Value::Nil, row)),
        Action::Replace(row) => Request::replace(space, tuple_of(row.key, row)),
        Action::Update { key, tag, stamp } => {
            Request::update(space, tuple![key], tuple![set(1, tag), set(3, stamp)])
        }
        Action::Upsert(row) => {
            Request::upsert(space, tuple_of(row.key, row), tuple![set(3, row.stamp)])
        }
        Action::Delete(key) => Request::delete(space, tuple![key]),
        Action::Truncate => Request::truncate(space),
        Action::ForgetTruncation => Request::delete(TRUNCATIONS, tuple![space]),
        Action::CreateSpace(number) => Request::create_space(space, &name(number)),
        Action::Rename(number) => {
            Request::update(SPACES, tuple![space], tuple![tuple!["=", 2, name(number)]])
        }
        Action::DropSpace => Request::delete(SPACES, tuple![space]),
        Action::CreateIndex(index) => {
            let hash = index == BY_TAG || index == PRIMARY && Shape::of(stream) == Shape::Hash;
            Request::create_index(
                space,
                index,
                if hash { "hash" } else { "tree" },
                index != BY_GROUP,
            )
        }
        Action::DropIndex(index) => Request::delete(INDEXES, tuple![space, index]),
        Action::CreateSequence => {
            Request::insert(SEQUENCES, tuple![space, ADMIN, name(0), 1, 1, i64::MAX, 1, 0, false])
        }
        Action::AttachSequence => {
            Request::insert(SPACE_SEQUENCES, tuple![space, space, false, 0, ""])
        }
    }
}

pub fn tuples(reply: &Reply<'_>) -> Vec<Value> {
    assert_eq!(reply.error(), None);
    msgpack::decode(reply.data).unwrap().try_into().unwrap()
}

/// `None` if the server had no room for the action.
pub fn outcome(action: Action, reply: &Reply<'_>) -> Option<Outcome> {
    Some(match (reply.error().map(|error| error.code()), action) {
        (Some(Code::WAL_IO | Code::MEMORY_ISSUE), _) => return None,
        (error, _) if action.changes_schema() => Outcome::Accepted(error.is_none()),
        (Some(code), _) => Outcome::Error(code),
        (None, Action::Scan { .. }) => Outcome::Rows(sorted_rows(&tuples(reply))),
        (None, _) => Outcome::Rows(tuples(reply).iter().map(row_of).collect()),
    })
}

/// Reads the first `spaces` of the workload's spaces through `select`.
pub async fn survey(
    spaces: usize,
    mut select: impl AsyncFnMut(Request) -> Vec<Value>,
) -> Vec<Space> {
    let mut found = Vec::new();
    for stream in 0..spaces {
        found.push(read_space(stream, &mut select).await);
    }
    found
}

/// Also demands that the space's indexes agree.
async fn read_space(stream: usize, select: &mut impl AsyncFnMut(Request) -> Vec<Value>) -> Space {
    let id = space_id(stream);
    let mut rows_in = async |system| select(Request::select(system, 0, tuple![id])).await;
    let number_in = |name: &str| name.split_once('_').unwrap().1.parse().unwrap();
    let mut space = Space {
        name: rows_in(SPACES).await.first().map(|row| number_in(row[2].as_str().unwrap())),
        indexes: rows_in(INDEXES).await.iter().map(|row| row[1].as_u64().unwrap() as u32).collect(),
        truncated: !rows_in(TRUNCATIONS).await.is_empty(),
        has_sequence: !rows_in(SEQUENCES).await.is_empty(),
        uses_sequence: !rows_in(SPACE_SEQUENCES).await.is_empty(),
        ..Space::default()
    };
    for &index in &space.indexes {
        let rows = sorted_rows(&select(Request::scan(id, index)).await);
        if index == PRIMARY {
            space.rows = rows.iter().map(|row| (row.key, *row)).collect();
        }
        assert!(space.rows.values().eq(&rows), "index {index} of space {id} has {rows:?}");
    }
    space
}
