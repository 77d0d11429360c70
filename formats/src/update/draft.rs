//! A tuple under edit. An array or map is scanned once, when an operation first enters it; after
//! that the cost of an operation does not depend on how many items it has.

use std::ops::Range;

use super::compute::Computed;
use super::is_double;
use super::operation::{Action, Fault, Operation};
use super::path::{Path, Step};
use crate::definition::FieldDef;
use crate::msgpack::{DEPTH_MAX, Malformed, Pack, Reader, Token};

const CHANGED_TWICE: Fault = Fault::field("an earlier operation already changed it");

pub struct Draft<'a>(Array<'a>);

impl<'a> Draft<'a> {
    pub fn new(tuple: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(tuple);
        let count = reader.array()?;
        Ok(Self(Array::new(count, reader)?))
    }

    /// A failed operation changes nothing.
    pub fn apply(&mut self, operation: &Operation<'a>) -> Result<(), Fault> {
        let Operation { field, path, action, .. } = *operation;
        let inserts = path.is_finished() && matches!(action, Action::Insert(_));
        let from_end = if field < 0 { self.0.len as i64 + i64::from(inserts) } else { 0 };
        let at = usize::try_from(field + from_end).map_err(|_| Fault::Missing)?;
        self.0.edit(at, Edit { path, action, depth: 1 })
    }

    pub fn pack(&self, fields: &[FieldDef], out: &mut Vec<u8>) {
        self.0.pack(fields, out);
    }
}

/// An operation on its way down.
#[derive(Clone, Copy)]
struct Edit<'a> {
    path: Path<'a>,
    action: Action<'a>,
    /// How many arrays and maps enclose the value that it has reached.
    depth: u32,
}

impl<'a> Edit<'a> {
    /// The value to add where the edit found none.
    fn addition(mut self) -> Result<&'a [u8], Fault> {
        match self.action {
            Action::Set(value) | Action::Insert(value) if self.path.is_finished() => {
                self.fit(value)
            }
            Action::Set(_) | Action::Insert(_) => self.path.step().and(Err(Fault::Missing)),
            _ => Err(Fault::Missing),
        }
    }

    fn fit(self, value: &'a [u8]) -> Result<&'a [u8], Fault> {
        let room = DEPTH_MAX.checked_sub(self.depth).ok_or(Malformed::TooDeep)?;
        Reader::new(value).skip_nested(1, room)?;
        Ok(value)
    }
}

enum Node<'a> {
    /// As it was found or inserted.
    Intact(&'a [u8]),
    Assigned(&'a [u8]),
    Computed(Computed<'a>),
    Array(Box<Array<'a>>),
    Map(Box<Map<'a>>),
}

impl<'a> Node<'a> {
    /// Insertions and deletions that end here are the container's business.
    fn edit(&mut self, edit: Edit<'a>) -> Result<(), Fault> {
        if !edit.path.is_finished() {
            return self.descend(edit);
        }
        *self = match (edit.action, &*self) {
            (Action::Set(value), _) => Self::Assigned(edit.fit(value)?),
            (Action::Compute(computation), Self::Intact(old)) => {
                Self::Computed(computation.apply(Reader::new(old).token()?)?)
            }
            _ => return Err(CHANGED_TWICE),
        };
        Ok(())
    }

    fn descend(&mut self, mut edit: Edit<'a>) -> Result<(), Fault> {
        let step = edit.path.step()?;
        edit.depth += 1;
        if let Self::Intact(value) = *self {
            let mut reader = Reader::new(value);
            match reader.token()? {
                Token::Array(count) => *self = Self::Array(Box::new(Array::new(count, reader)?)),
                Token::Map(count) => *self = Self::Map(Box::new(Map::new(count, reader)?)),
                _ => {}
            }
        }
        match (self, step) {
            (_, Step::Every) => Err(Fault::BAD_PATH),
            (Self::Assigned(_) | Self::Computed(_), _) => Err(CHANGED_TWICE),
            (Self::Array(array), Step::Index(at)) => array.edit(at as usize, edit),
            (Self::Map(map), _) => map.edit(step, edit),
            _ => edit.addition().and(Err(Fault::field("the path does not suit the value's type"))),
        }
    }

    fn pack(&self, wide: bool, out: &mut Vec<u8>) {
        match self {
            Self::Intact(value) | Self::Assigned(value) => _ = out.pack_raw(value),
            Self::Computed(value) => value.pack(wide, out),
            Self::Array(array) => array.pack(&[], out),
            Self::Map(map) => map.pack(out),
        }
    }
}

/// Consecutive values, with where each starts and where the last ends.
struct Values<'a> {
    bytes: &'a [u8],
    bounds: Vec<u32>,
}

impl<'a> Values<'a> {
    fn scan(count: usize, mut reader: Reader<'a>) -> Result<Self, Malformed> {
        let bytes = reader.rest();
        let mut bounds = Vec::with_capacity(count.min(bytes.len()) + 1);
        bounds.push(0);
        for _ in 0..count {
            reader.step()?;
            bounds.push((bytes.len() - reader.rest().len()) as u32);
        }
        Ok(Self { bytes, bounds })
    }

    fn get(&self, values: Range<usize>) -> &'a [u8] {
        &self.bytes[self.bounds[values.start] as usize..self.bounds[values.end] as usize]
    }
}

/// One or more items of an array. An operation adds at most two pieces.
enum Piece {
    Original(Range<usize>),
    Node(usize),
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Original(items) => items.len(),
            Self::Node(_) => 1,
        }
    }
}

struct Array<'a> {
    original: Values<'a>,
    nodes: Vec<Node<'a>>,
    pieces: Vec<Piece>,
    len: usize,
}

impl<'a> Array<'a> {
    fn new(count: u32, items: Reader<'a>) -> Result<Self, Malformed> {
        let len = count as usize;
        let mut pieces = Vec::with_capacity(4);
        pieces.extend((len > 0).then_some(Piece::Original(0..len)));
        Ok(Self { original: Values::scan(len, items)?, nodes: Vec::new(), pieces, len })
    }

    fn edit(&mut self, at: usize, edit: Edit<'a>) -> Result<(), Fault> {
        match edit.action {
            _ if at > self.len => edit.addition().and(Err(Fault::Missing))?,
            _ if at == self.len => self.insert(at, edit.addition()?),
            Action::Insert(value) if edit.path.is_finished() => self.insert(at, edit.fit(value)?),
            Action::Delete(count) if edit.path.is_finished() => {
                let count = (count as usize).min(self.len - at);
                let pieces = self.split(at)..self.split(at + count);
                self.pieces.drain(pieces);
                self.len -= count;
            }
            _ => self.node(at).edit(edit)?,
        }
        Ok(())
    }

    /// Makes a piece start at item `at`, and returns which.
    fn split(&mut self, mut at: usize) -> usize {
        for (index, piece) in self.pieces.iter_mut().enumerate() {
            match piece {
                _ if at == 0 => return index,
                Piece::Original(items) if at < items.len() => {
                    let tail = items.start + at..items.end;
                    items.end = tail.start;
                    self.pieces.insert(index + 1, Piece::Original(tail));
                    return index + 1;
                }
                _ => at -= piece.len(),
            }
        }
        self.pieces.len()
    }

    fn insert(&mut self, at: usize, value: &'a [u8]) {
        let index = self.split(at);
        self.pieces.insert(index, Piece::Node(self.nodes.len()));
        self.nodes.push(Node::Intact(value));
        self.len += 1;
    }

    fn node(&mut self, at: usize) -> &mut Node<'a> {
        self.split(at + 1);
        let index = self.split(at);
        let node = match &self.pieces[index] {
            Piece::Node(node) => *node,
            Piece::Original(item) => {
                self.nodes.push(Node::Intact(self.original.get(item.clone())));
                self.nodes.len() - 1
            }
        };
        self.pieces[index] = Piece::Node(node);
        &mut self.nodes[node]
    }

    fn pack(&self, fields: &[FieldDef], out: &mut Vec<u8>) {
        out.pack_array(self.len as u32);
        let mut at = 0;
        for piece in &self.pieces {
            match piece {
                Piece::Original(items) => _ = out.pack_raw(self.original.get(items.clone())),
                Piece::Node(node) => self.nodes[*node].pack(is_double(fields, at), out),
            }
            at += piece.len();
        }
    }
}

struct Map<'a> {
    /// Keys and values in turn.
    original: Values<'a>,
    /// The pair that each step leads to. Added pairs are numbered after the original ones.
    pairs: foldhash::HashMap<Step<'a>, usize>,
    added_keys: Vec<&'a [u8]>,
    /// The values that differ from the original, `None` for a deleted pair.
    edited: foldhash::HashMap<usize, Option<Node<'a>>>,
    len: u32,
}

impl<'a> Map<'a> {
    fn new(len: u32, items: Reader<'a>) -> Result<Self, Malformed> {
        let original = Values::scan(len as usize * 2, items)?;
        let mut pairs = foldhash::HashMap::default();
        // In reverse, so that the first of two equal keys wins.
        for pair in (0..len as usize).rev() {
            match Reader::new(original.get(pair * 2..pair * 2 + 1)).token()? {
                Token::Str(key) => pairs.insert(Step::Key(key), pair),
                Token::Uint(key @ 1..) => pairs.insert(Step::Index(key - 1), pair),
                _ => None,
            };
        }
        Ok(Self { original, pairs, added_keys: Vec::new(), edited: <_>::default(), len })
    }

    fn original_len(&self) -> usize {
        self.original.bounds.len() / 2
    }

    fn edit(&mut self, step: Step<'a>, edit: Edit<'a>) -> Result<(), Fault> {
        let Some(&pair) = self.pairs.get(&step) else {
            return self.add(step, edit.addition()?);
        };
        match (edit.action, edit.path.is_finished()) {
            (Action::Insert(_), true) => Err(Fault::field("the map already has this key")),
            (Action::Delete(2..), true) => Err(Fault::field("a map loses one key at a time")),
            (Action::Delete(_), true) => {
                self.pairs.remove(&step);
                self.edited.insert(pair, None);
                self.len -= 1;
                Ok(())
            }
            _ => {
                let intact = || Node::Intact(self.original.get(pair * 2 + 1..pair * 2 + 2));
                self.edited.entry(pair).or_default().get_or_insert_with(intact).edit(edit)
            }
        }
    }

    fn add(&mut self, step: Step<'a>, value: &'a [u8]) -> Result<(), Fault> {
        let Step::Key(key) = step else {
            return Err(Fault::field("a new key in a map must be a string"));
        };
        let pair = self.original_len() + self.added_keys.len();
        self.added_keys.push(key);
        self.pairs.insert(step, pair);
        self.edited.insert(pair, Some(Node::Intact(value)));
        self.len += 1;
        Ok(())
    }

    /// New keys come first, where Tarantool puts a single one.
    fn pack(&self, out: &mut Vec<u8>) {
        out.pack_map(self.len);
        for (pair, key) in (self.original_len()..).zip(&self.added_keys) {
            if let Some(value) = &self.edited[&pair] {
                value.pack(false, out.pack_str(key));
            }
        }
        for pair in 0..self.original_len() {
            let key = pair * 2;
            match self.edited.get(&pair) {
                None => _ = out.pack_raw(self.original.get(key..key + 2)),
                Some(Some(value)) => {
                    value.pack(false, out.pack_raw(self.original.get(key..key + 1)))
                }
                Some(None) => {}
            }
        }
    }
}
