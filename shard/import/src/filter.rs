//! Which of the source's system rows are copied, and in what form.

use std::collections::HashSet;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::tuple;
use roundhouse_spaces::schema::{Schema, ids::*};

use crate::Options;

/// Rows refer only to rows of the spaces before theirs.
pub const COPIED_SPACES: [u32; 10] =
    [SCHEMA, USER, SPACE, INDEX, TRUNCATE, SEQUENCE, SEQUENCE_DATA, SPACE_SEQUENCE, FUNC, PRIV];
/// System spaces of which we can hold no row: what a row is, and the field that names it.
const SQL_SPACES: [(u32, &str, usize); 3] =
    [(328, "SQL trigger", 0), (356, "foreign key", 0), (364, "check constraint", 1)];
/// Keys of `_schema` that describe the server. Programs and `box.once` write the others.
const OWN_SETTINGS: [&str; 5] =
    ["version", "cluster", "replicaset_uuid", "replicaset_name", "instance_name"];

pub fn is_sql_space(space: u32) -> bool {
    SQL_SPACES.iter().any(|(id, ..)| *id == space)
}

pub fn key_of(space: u32, row: &Value) -> Value {
    let fields: &[usize] = match space {
        INDEX => &[0, 1],
        PRIV => &[1, 2, 3],
        _ if is_sql_space(space) => &[0, 1],
        _ => &[0],
    };
    fields.iter().map(|&field| row[field].clone()).collect()
}

pub fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Names the object of a row for people. `schema` gives names to ids.
pub fn describe(space: u32, row: &Value, schema: &Schema) -> String {
    let parent = number(&row[0]).and_then(|id| schema.space(id));
    let parent = parent.map_or_else(|| row[0].to_string(), |def| format!("'{}'", def.name));
    let name = text(&row[2]);
    if let Some((_, what, field)) = SQL_SPACES.iter().find(|(id, ..)| *id == space) {
        return format!("{what} '{}'", text(&row[*field]));
    }
    match space {
        SPACE => format!("space '{name}'"),
        INDEX if number(&row[1]) == Some(0) => {
            format!("primary index '{name}' of space {parent}, and so its tuples")
        }
        INDEX => format!("index '{name}' of space {parent}"),
        SPACE_SEQUENCE => format!("the auto-increment of space {parent}"),
        SEQUENCE => format!("sequence '{name}'"),
        FUNC => format!("function '{name}'"),
        USER => format!("{} '{name}'", text(&row[3])),
        PRIV => format!("the grant to user {} on {name} {}", row[1], row[3]),
        SCHEMA => format!("key '{}' of _schema", text(&row[0])),
        _ => format!("row {} of system space {space}", row[0]),
    }
}

pub struct Filter {
    pub options: Options,
    /// Rows that the source has and the target does not, by system space and encoded key.
    omitted: HashSet<(u32, Vec<u8>)>,
    /// Spaces whose definition or primary index is omitted.
    without_tuples: HashSet<u32>,
}

impl Filter {
    pub fn new(options: Options) -> Self {
        Self { options, omitted: HashSet::new(), without_tuples: HashSet::new() }
    }

    pub fn takes_tuples(&self, space: u32) -> bool {
        !self.without_tuples.contains(&space)
    }

    pub fn omit(&mut self, space: u32, key: &Value) {
        self.omitted.insert((space, encode(key)));
        self.without_tuples.extend(Self::holder_of_tuples(space, key));
    }

    /// The source has deleted the row, and may use its key again.
    pub fn forget(&mut self, space: u32, key: &Value) {
        if self.omitted.remove(&(space, encode(key)))
            && let Some(holder) = Self::holder_of_tuples(space, key)
        {
            self.without_tuples.remove(&holder);
        }
    }

    fn holder_of_tuples(space: u32, key: &Value) -> Option<u32> {
        number(&key[0]).filter(|_| space == SPACE || space == INDEX && number(&key[1]) == Some(0))
    }

    fn is_omitted(&self, space: u32, id: &Value) -> bool {
        self.omitted.contains(&(space, encode(&tuple![id.clone()])))
    }

    /// Whether the row with this key is the target's business: it is not one of Tarantool's own,
    /// was not omitted, and belongs to nothing that was.
    pub fn takes(&self, space: u32, key: &Value) -> bool {
        let id = number(&key[0]).unwrap_or(u32::MAX);
        let taken = match space {
            SCHEMA => !OWN_SETTINGS.contains(&text(&key[0])),
            USER => ![GUEST, ADMIN, PUBLIC, REPLICATION, SUPER].contains(&id),
            INDEX | TRUNCATE | SPACE_SEQUENCE => !is_system_space(id) && self.takes_tuples(id),
            SEQUENCE_DATA => !self.is_omitted(SEQUENCE, &key[0]),
            PRIV => !self.is_omitted(USER, &key[0]) && self.takes_grant(id, text(&key[1]), &key[2]),
            _ => COPIED_SPACES.contains(&space) || is_sql_space(space),
        };
        taken && !self.omitted.contains(&(space, encode(key)))
    }

    fn takes_grant(&self, grantee: u32, kind: &str, object: &Value) -> bool {
        match (kind, number(object)) {
            ("universe", _) => ![ADMIN, SUPER].contains(&grantee),
            ("space", Some(COLLATION)) if grantee == PUBLIC => false,
            ("space", Some(id)) if is_system_space(id) => {
                let has_view = roundhouse_spaces::schema::view_source(id).is_some();
                has_view || id == COLLATION || COPIED_SPACES.contains(&id)
            }
            ("space", _) => !self.is_omitted(SPACE, object),
            ("function", _) => !self.is_omitted(FUNC, object),
            ("sequence", _) => !self.is_omitted(SEQUENCE, object),
            _ => !self.is_omitted(USER, object),
        }
    }

    /// A whole row as the target should get it, or `None` if it should not.
    pub fn translate(&mut self, space: u32, mut row: Value) -> Option<Value> {
        let (key, name) = (key_of(space, &row), text(&row[2]));
        let builtin = match space {
            SPACE => number(&row[0]).is_some_and(is_system_space) && name.starts_with('_'),
            FUNC => {
                text(&row[4]) == "SQL_BUILTIN" || ["LUA", "box.schema.user.info"].contains(&name)
            }
            _ => false,
        };
        if builtin {
            self.omit(space, &key);
        }
        if (space, text(&row[3]), self.options.vinyl_as_memtx) == (SPACE, "vinyl", true)
            && let Value::Array(fields) = &mut row
        {
            fields[3] = "memtx".into();
            if let Some(Value::Map(flags)) = fields.get_mut(5) {
                flags.retain(|(flag, _)| text(flag) != "defer_deletes");
            }
        }
        self.takes(space, &key).then_some(row)
    }
}
