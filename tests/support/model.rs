//! What a space of the workload should hold and answer.

use std::collections::{BTreeMap, BTreeSet};

use roundhouse_formats::Code;

use super::history::Model;

pub const PRIMARY: u32 = 0;
/// A unique HASH index.
pub const BY_TAG: u32 = 1;
/// A TREE index that is not unique.
pub const BY_GROUP: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub key: u64,
    pub tag: u64,
    pub group: u64,
    /// No two writes use the same one.
    pub stamp: u64,
    pub padding_bytes: usize,
}

impl Row {
    pub fn indexed(&self, index: u32) -> u64 {
        [self.key, self.tag, self.group][index as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Find {
        index: u32,
        value: u64,
    },
    Range {
        from: u64,
        descending: bool,
        limit: u32,
    },
    Scan {
        index: u32,
    },
    /// An update that fails if the key is there, so that an error is what shows it.
    Probe(u64),
    Insert(Row),
    /// An insert whose key comes from the sequence.
    Append(Row),
    Replace(Row),
    Update {
        key: u64,
        tag: u64,
        stamp: u64,
    },
    /// Sets only the stamp if the key is there.
    Upsert(Row),
    Delete(u64),
    Truncate,
    /// Deletes its row in `_truncate`, which keeps a space from being dropped.
    ForgetTruncation,
    CreateSpace(u64),
    Rename(u64),
    DropSpace,
    CreateIndex(u32),
    DropIndex(u32),
    CreateSequence,
    AttachSequence,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Rows(Vec<Row>),
    Error(Code),
    /// Whether a schema change was answered without an error.
    Accepted(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Space {
    /// The number in its name, while it exists.
    pub name: Option<u64>,
    pub indexes: BTreeSet<u32>,
    pub rows: BTreeMap<u64, Row>,
    pub truncated: bool,
    pub has_sequence: bool,
    pub uses_sequence: bool,
    /// The last key from the sequence. Only the next append shows it.
    pub last_key: u64,
}

impl Model for Space {
    type Action = Action;
    type Outcome = Outcome;

    fn apply(&mut self, action: &Action) -> Outcome {
        match self.change_schema(*action) {
            Some(accepted) => Outcome::Accepted(accepted),
            None => self.request(*action).map_or_else(Outcome::Error, Outcome::Rows),
        }
    }

    fn looks_like(&self, found: &Self) -> bool {
        *self == Self { last_key: self.last_key, ..found.clone() }
    }
}

impl Action {
    pub fn changes_schema(self) -> bool {
        Space::default().change_schema(self).is_some()
    }
}

impl Space {
    fn change_schema(&mut self, action: Action) -> Option<bool> {
        let (exists, has_primary) = (self.name.is_some(), self.indexes.contains(&PRIMARY));
        match action {
            Action::CreateSpace(name) if !exists => self.name = Some(name),
            Action::Rename(name) => self.name = self.name.and(Some(name)),
            Action::DropSpace if self.indexes.is_empty() && !self.truncated => self.name = None,
            Action::Truncate if exists => (self.rows, self.truncated) = (BTreeMap::new(), true),
            Action::ForgetTruncation => self.truncated = false,
            Action::CreateIndex(BY_TAG) if self.rows.values().any(|row| self.tag_is_taken(row)) => {
                return Some(false);
            }
            Action::CreateIndex(index) if exists && (has_primary || index == PRIMARY) => {
                return Some(self.indexes.insert(index));
            }
            Action::DropIndex(PRIMARY) if self.indexes.len() <= 1 => {
                self.indexes.clear();
                self.rows.clear();
            }
            Action::DropIndex(index @ 1..) => drop(self.indexes.remove(&index)),
            Action::CreateSequence if !self.has_sequence => self.has_sequence = true,
            Action::AttachSequence if has_primary && self.has_sequence && !self.uses_sequence => {
                self.uses_sequence = true;
            }
            Action::CreateSpace(_)
            | Action::DropSpace
            | Action::Truncate
            | Action::CreateIndex(_)
            | Action::DropIndex(_)
            | Action::CreateSequence
            | Action::AttachSequence => return Some(false),
            _ => return None,
        }
        Some(true)
    }

    fn request(&mut self, action: Action) -> Result<Vec<Row>, Code> {
        let index = match action {
            Action::Find { index, .. } | Action::Scan { index } => index,
            _ => PRIMARY,
        };
        self.name.ok_or(Code::NO_SUCH_SPACE)?;
        self.indexes.get(&index).ok_or(Code::NO_SUCH_INDEX_ID)?;
        let all = self.rows.values().copied();
        Ok(match action {
            Action::Find { value, .. } => all.filter(|row| row.indexed(index) == value).collect(),
            Action::Scan { .. } => all.collect(),
            Action::Range { from, descending: false, limit } => {
                all.filter(|row| row.key >= from).take(limit as usize).collect()
            }
            Action::Range { from, descending: true, limit } => {
                all.rev().filter(|row| row.key < from).take(limit as usize).collect()
            }
            Action::Probe(key) if self.rows.contains_key(&key) => Err(Code::UPDATE_ARG_TYPE)?,
            Action::Probe(_) => Vec::new(),
            Action::Insert(row) if self.rows.contains_key(&row.key) => Err(Code::TUPLE_FOUND)?,
            Action::Insert(row) | Action::Replace(row) => self.put(row)?,
            Action::Append(_) if !self.uses_sequence => Err(Code::FIELD_TYPE)?,
            Action::Append(row) => {
                self.last_key += 1;
                self.put(Row { key: self.last_key, ..row })?
            }
            Action::Update { key, tag, stamp } => match self.rows.get(&key) {
                Some(&old) => self.put(Row { tag, stamp, ..old })?,
                None => Vec::new(),
            },
            Action::Upsert(row) => {
                self.put(
                    self.rows.get(&row.key).map_or(row, |&old| Row { stamp: row.stamp, ..old }),
                )?;
                Vec::new()
            }
            Action::Delete(key) => self.rows.remove(&key).into_iter().collect(),
            _ => unreachable!("{action:?} changes the schema"),
        })
    }

    fn tag_is_taken(&self, row: &Row) -> bool {
        self.rows.values().any(|other| other.tag == row.tag && other.key != row.key)
    }

    fn put(&mut self, row: Row) -> Result<Vec<Row>, Code> {
        if self.indexes.contains(&BY_TAG) && self.tag_is_taken(&row) {
            return Err(Code::TUPLE_FOUND);
        }
        self.rows.insert(row.key, row);
        Ok(vec![row])
    }
}
