//! How an index orders tuples: by a 64-bit rank, and by the values of the key where ranks tie.

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;
use roundhouse_formats::definition::{FieldType, IndexDef, IndexKind, KeyPart};
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_formats::{Result, refuse, scalar};

#[derive(Debug)]
pub struct Order {
    /// The index's own parts, then those of the primary key if they are needed to break ties.
    parts: Vec<KeyPart>,
    own_parts: usize,
    kind: IndexKind,
    hasher: FixedState,
    /// The only part is an unsigned one that cannot be null.
    plain_unsigned: bool,
    /// The same for a string, in a HASH index.
    plain_hashed_string: bool,
}

/// A key, or its first parts, ready to be compared with tuples.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    /// The key's hash in a HASH index, and the hint of its first part in a TREE.
    pub rank: u64,
    /// A tuple of the same rank is equal, and need not be read.
    pub rank_decides: bool,
    parts: u32,
    first: Token<'a>,
    /// Most comparisons end at the first part, so the others are decoded only when needed.
    others: Others<'a>,
}

#[derive(Clone, Copy)]
enum Others<'a> {
    /// One after another.
    InKey(Reader<'a>),
    InTuple(&'a [u8]),
}

impl Probe<'_> {
    #[inline]
    pub fn parts(&self) -> usize {
        self.parts as usize
    }
}

/// A reader at the given field, or `None` if the tuple is shorter.
#[inline(always)]
pub fn seek_field(tuple: &[u8], field: u32) -> Option<Reader<'_>> {
    let mut reader = Reader::new(tuple);
    if reader.array().ok()? <= field {
        return None;
    }
    if field > 0 {
        reader.skip(field.into()).ok()?;
    }
    Some(reader)
}

/// An absent field is null.
#[inline(always)]
fn field(tuple: &[u8], field: u32) -> Token<'_> {
    match seek_field(tuple, field) {
        Some(mut reader) => reader.token().unwrap_or(Token::Nil),
        None => Token::Nil,
    }
}

/// The field, if it is the commonest kind of key. This is several times cheaper than a token.
#[inline(always)]
fn unsigned_field(tuple: &[u8], field: u32) -> Option<u64> {
    seek_field(tuple, field)?.uint().ok()
}

/// The same for the keys of caches: strings of up to 255 bytes.
#[inline(always)]
fn string_field(tuple: &[u8], field: u32) -> Option<&[u8]> {
    match seek_field(tuple, field)?.rest() {
        [marker @ 0xa0..=0xbf, rest @ ..] => rest.get(..usize::from(marker & 0x1f)),
        [0xd9, len, rest @ ..] => rest.get(..usize::from(*len)),
        _ => None,
    }
}

impl Order {
    pub fn new(def: &IndexDef, primary: &IndexDef, seed: u64) -> Self {
        let mut parts = def.parts.clone();
        if !def.unique || parts.iter().any(|part| part.nullable) {
            parts.extend(
                primary
                    .parts
                    .iter()
                    .filter(|part| def.parts.iter().all(|own| own.field != part.field)),
            );
        }
        Self {
            plain_unsigned: matches!(
                parts[..],
                [KeyPart { kind: FieldType::Unsigned, nullable: false, .. }]
            ),
            plain_hashed_string: def.kind == IndexKind::Hash
                && matches!(parts[..], [KeyPart { kind: FieldType::String, nullable: false, .. }]),
            parts,
            own_parts: def.parts.len(),
            kind: def.kind,
            hasher: FixedState::with_seed(seed.wrapping_add(def.id.into())),
        }
    }

    pub fn sorts_as(&self, other: &Self) -> bool {
        (&self.parts, self.own_parts, self.kind) == (&other.parts, other.own_parts, other.kind)
    }

    #[inline]
    pub fn own_parts(&self) -> usize {
        self.own_parts
    }

    pub fn all_parts(&self) -> usize {
        self.parts.len()
    }

    /// Finds this tuple and no other.
    #[inline(always)]
    pub fn probe_tuple<'a>(&self, tuple: &'a [u8]) -> Probe<'a> {
        self.probe_fields(tuple, &self.parts)
    }

    /// Finds every tuple that has this one's key.
    #[inline]
    pub fn probe_own_key<'a>(&self, tuple: &'a [u8]) -> Probe<'a> {
        self.probe_fields(tuple, &self.parts[..self.own_parts])
    }

    #[inline(always)]
    fn probe_fields<'a>(&self, tuple: &'a [u8], parts: &[KeyPart]) -> Probe<'a> {
        if self.plain_unsigned
            && let Some(value) = unsigned_field(tuple, parts[0].field)
        {
            return self.probe_unsigned(value);
        }
        if self.plain_hashed_string
            && let Some(value) = string_field(tuple, parts[0].field)
        {
            return self.probe_string(value);
        }
        self.probe_any_fields(tuple, parts)
    }

    #[inline(never)]
    fn probe_any_fields<'a>(&self, tuple: &'a [u8], parts: &[KeyPart]) -> Probe<'a> {
        self.probe(parts.len(), field(tuple, parts[0].field), Others::InTuple(tuple))
    }

    #[inline(always)]
    fn probe_unsigned(&self, value: u64) -> Probe<'static> {
        let tree = self.kind == IndexKind::Tree;
        let rank = if tree { value } else { self.hasher.hash_one(value) };
        Probe {
            rank,
            rank_decides: tree,
            parts: 1,
            first: Token::Uint(value),
            others: Others::InTuple(&[]),
        }
    }

    #[inline(always)]
    fn probe_string<'a>(&self, value: &'a [u8]) -> Probe<'a> {
        let (rank, first) = (self.hasher.hash_one(value), Token::Str(value));
        Probe { rank, rank_decides: false, parts: 1, first, others: Others::InTuple(&[]) }
    }

    /// Checks the types in `key`, an array of at most [`all_parts`](Self::all_parts) values.
    #[inline(always)]
    pub fn probe_key<'a>(&self, key: &'a [u8], allow_null: bool) -> Result<Probe<'a>> {
        if self.plain_unsigned
            && let Some(value) = unsigned_field(key, 0)
        {
            return Ok(self.probe_unsigned(value));
        }
        if self.plain_hashed_string
            && let Some(value) = string_field(key, 0)
        {
            return Ok(self.probe_string(value));
        }
        self.probe_any_key(key, allow_null)
    }

    #[inline(never)]
    fn probe_any_key<'a>(&self, key: &'a [u8], allow_null: bool) -> Result<Probe<'a>> {
        let mut reader = Reader::new(key);
        let parts = self.parts.len().min(reader.array()? as usize);
        let (mut first, mut others) = (Token::Nil, reader);
        for (at, part) in self.parts[..parts].iter().enumerate() {
            let value = reader.token()?;
            if !(part.kind.accepts(value)
                || allow_null && part.nullable && matches!(value, Token::Nil))
            {
                refuse!(KEY_PART_TYPE, "Key part {} must be of type {}", at + 1, part.kind.name());
            }
            if at == 0 {
                (first, others) = (value, reader);
            }
        }
        Ok(self.probe(parts, first, Others::InKey(others)))
    }

    #[inline(always)]
    fn probe<'a>(&self, parts: usize, first: Token<'a>, others: Others<'a>) -> Probe<'a> {
        let mut probe =
            Probe { rank: 0, rank_decides: parts == 0, parts: parts as u32, first, others };
        let KeyPart { kind, nullable, .. } = self.parts[0];
        if self.kind == IndexKind::Hash {
            probe.rank = self.hash(&probe);
        } else {
            probe.rank = scalar::hint(kind, first);
            probe.rank_decides |= parts == 1 && scalar::hint_is_exact(kind, nullable, probe.rank);
        }
        probe
    }

    /// The probe's values after the first, each with its part.
    #[inline]
    fn other_values<'a>(&self, probe: &Probe<'a>) -> impl Iterator<Item = (&KeyPart, Token<'a>)> {
        let mut others = probe.others;
        self.parts[..probe.parts()].iter().skip(1).map(move |part| match &mut others {
            Others::InKey(reader) => (part, reader.token().unwrap_or(Token::Nil)),
            Others::InTuple(tuple) => (part, field(tuple, part.field)),
        })
    }

    pub fn has_null(&self, probe: &Probe<'_>) -> bool {
        probe.first == Token::Nil || self.other_values(probe).any(|(_, value)| value == Token::Nil)
    }

    #[inline(always)]
    fn hash(&self, probe: &Probe<'_>) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        scalar::hash(probe.first, &mut hasher);
        if self.own_parts > 1 {
            self.other_values(probe)
                .take(self.own_parts - 1)
                .for_each(|(_, value)| scalar::hash(value, &mut hasher));
        }
        hasher.finish()
    }

    /// A hash of the index's own parts, all of which `probe` must have.
    #[inline]
    pub fn fingerprint(&self, probe: &Probe<'_>) -> u64 {
        match probe.first {
            _ if self.kind == IndexKind::Hash => probe.rank,
            Token::Uint(value) if self.plain_unsigned => self.hasher.hash_one(value),
            _ => self.hash(probe),
        }
    }

    /// Compares by value, over the parts that `probe` has: at least one.
    #[inline(always)]
    pub fn compare_values(&self, tuple: &[u8], probe: &Probe<'_>) -> Ordering {
        if let (Token::Uint(wanted), 1) = (&probe.first, probe.parts)
            && let Some(value) = unsigned_field(tuple, self.parts[0].field)
        {
            return value.cmp(wanted);
        }
        if let (Token::Str(wanted), 1) = (&probe.first, probe.parts)
            && let Some(value) = string_field(tuple, self.parts[0].field)
        {
            return value.cmp(wanted);
        }
        self.compare_any_values(tuple, probe)
    }

    #[inline(never)]
    fn compare_any_values(&self, tuple: &[u8], probe: &Probe<'_>) -> Ordering {
        match scalar::compare(field(tuple, self.parts[0].field), probe.first) {
            Ordering::Equal if probe.parts > 1 => self.compare_other_values(tuple, probe),
            order => order,
        }
    }

    fn compare_other_values(&self, tuple: &[u8], probe: &Probe<'_>) -> Ordering {
        let mut by_part = self
            .other_values(probe)
            .map(|(part, value)| scalar::compare(field(tuple, part.field), value));
        by_part.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Compares two tuples by value.
    #[inline]
    pub fn compare_tuples(&self, a: &[u8], b: &[u8]) -> Ordering {
        let mut by_part = self
            .parts
            .iter()
            .map(|part| scalar::compare(field(a, part.field), field(b, part.field)));
        by_part.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Where `tuple` stands in the index relative to `probe`.
    #[inline]
    pub fn compare(&self, tuple: &[u8], probe: &Probe<'_>) -> Ordering {
        match self.kind {
            IndexKind::Hash => self
                .probe_tuple(tuple)
                .rank
                .cmp(&probe.rank)
                .then_with(|| self.compare_values(tuple, probe)),
            IndexKind::Tree => self.compare_values(tuple, probe),
        }
    }

    /// Where `a` stands in the index relative to `b`, over the parts that both have.
    pub fn compare_probes(&self, a: &Probe<'_>, b: &Probe<'_>) -> Ordering {
        let others = self
            .other_values(a)
            .zip(self.other_values(b))
            .map(|((_, a), (_, b))| scalar::compare(a, b));
        others.fold(a.rank.cmp(&b.rank).then(scalar::compare(a.first, b.first)), Ordering::then)
    }

    /// Appends, as an array, the key that finds this tuple and no other.
    pub fn pack_key(&self, tuple: &[u8], out: &mut Vec<u8>) {
        Self::pack_parts(&self.parts, tuple, out);
    }

    pub fn pack_own_key(&self, tuple: &[u8], out: &mut Vec<u8>) {
        Self::pack_parts(&self.parts[..self.own_parts], tuple, out);
    }

    fn pack_parts(parts: &[KeyPart], tuple: &[u8], out: &mut Vec<u8>) {
        out.pack_array(parts.len() as u32);
        for part in parts {
            out.pack_raw(
                seek_field(tuple, part.field)
                    .and_then(|mut reader| reader.value().ok())
                    .unwrap_or(&[0xc0]),
            );
        }
    }
}
