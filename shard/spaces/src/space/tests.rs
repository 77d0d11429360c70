//! Seeded comparisons of a space with a plain map, through every kind of index and walk.

use std::collections::BTreeMap;

use fastrand::Rng;
use roundhouse_formats::Code;
use roundhouse_formats::definition::{FieldType, IndexDef, IndexKind, KeyPart, iterator};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Pack, Reader};
use roundhouse_formats::stored::snapshot::take_tuple;

use super::*;

const READER: ViewId = 1;

/// Gives each write a position of its own, and commits nothing.
#[derive(Default)]
struct Counting(u64);

impl Journal for Counting {
    fn committed(&self) -> u64 {
        0
    }

    fn record(&mut self, _: &mut Stream, _: Write<'_>) -> Result<u64> {
        self.0 += 1;
        Ok(self.0)
    }
}

pub(super) fn index(
    id: u32,
    kind: IndexKind,
    unique: bool,
    field: u32,
    field_type: FieldType,
) -> IndexDef {
    IndexDef {
        id,
        name: format!("i{id}"),
        kind,
        unique,
        parts: vec![KeyPart { field, kind: field_type, nullable: false }],
    }
}

pub(super) fn definition(indexes: Vec<IndexDef>) -> Arc<SpaceDef> {
    Arc::new(SpaceDef { id: 512, name: "s".into(), indexes, ..SpaceDef::default() })
}

/// Tuples are [id, group, name, padding]. Names share a prefix, so their ranks all tie.
fn full_definition(primary: IndexKind) -> Arc<SpaceDef> {
    definition(vec![
        index(0, primary, true, 0, FieldType::Unsigned),
        index(1, IndexKind::Tree, false, 1, FieldType::Unsigned),
        index(2, IndexKind::Tree, true, 2, FieldType::String),
        index(3, IndexKind::Hash, true, 2, FieldType::String),
    ])
}

pub(super) fn limits(memory_bytes: usize) -> Limits {
    Limits {
        memory: Arc::new(Memory::new(memory_bytes)),
        tuple_bytes_max: 1 << 20,
        hash_seed: 5,
        clock: Default::default(),
    }
}

pub(super) fn key(value: u64) -> Vec<u8> {
    Vec::new().pack_array(1).pack_uint(value).clone()
}

fn row(id: u64, group: u64, padding: usize) -> Vec<u8> {
    let mut tuple = Vec::new();
    tuple
        .pack_array(4)
        .pack_uint(id)
        .pack_uint(group)
        .pack_str(format!("a long prefix {:08}", 99_999_999 - id));
    tuple.pack_str("x".repeat(padding)).clone()
}

pub(super) fn number(tuple: &[u8], field: u64) -> u64 {
    let mut reader = Reader::new(tuple);
    reader.array().and_then(|_| reader.skip(field)).and_then(|()| reader.uint()).unwrap()
}

pub(super) fn split(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| take_tuple(&mut bytes).ok().map(<[u8]>::to_vec)).collect()
}

struct Pair {
    space: Space,
    model: BTreeMap<u64, Vec<u8>>,
    journal: Counting,
    random: Rng,
    keys: u64,
}

impl Pair {
    fn new(def: Arc<SpaceDef>, keys: u64, seed: u64) -> Self {
        let space = Space::new(def, 600, limits(usize::MAX / 2));
        Self {
            space,
            model: BTreeMap::new(),
            journal: Counting::default(),
            random: Rng::with_seed(seed),
            keys,
        }
    }

    fn put(&mut self, tuple: Vec<u8>) -> Result<()> {
        self.space.write(
            kind::REPLACE,
            &SpaceRequest { tuple: &tuple, ..Default::default() },
            &mut self.journal,
            &mut Vec::new(),
        )?;
        self.model.insert(number(&tuple, 0), tuple);
        Ok(())
    }

    fn delete(&mut self, id: u64) {
        let (key, mut scratch) = (key(id), Vec::new());
        let request = SpaceRequest { key: &key, ..Default::default() };
        let deleted =
            self.space.write(kind::DELETE, &request, &mut self.journal, &mut scratch).unwrap();
        assert_eq!(deleted, self.model.remove(&id).as_deref());
    }

    fn churn(&mut self, writes: usize, delete_percent: u32) {
        for _ in 0..writes {
            let id = self.random.u64(..self.keys);
            if self.random.u32(..100) < delete_percent {
                self.delete(id);
            } else {
                let padding = [0, 0, 0, 1, 200, 230][self.random.usize(..6)]
                    + 9000 * usize::from(self.random.u32(..500) == 0);
                let group = self.random.u64(..7);
                self.put(row(id, group, padding)).unwrap();
            }
        }
        self.space.compact();
    }

    /// Selects with `writes` writes between slices.
    fn select(&mut self, request: &SpaceRequest<'_>, writes: usize) -> (Vec<Vec<u8>>, Selected) {
        let mut out = Vec::new();
        loop {
            match self
                .space
                .select(
                    request,
                    &Reading { reader: READER, committed: 0, visible: None, watch: None },
                    &mut out,
                )
                .unwrap()
            {
                Some(selected) => {
                    return (split(&[out, selected.more.concat()].concat()), selected);
                }
                None => self.churn(writes, 50),
            }
        }
    }

    fn assert_indexes_agree(&mut self, writes: usize) {
        for def in self.space.def().indexes.clone() {
            let reverse = def.kind == IndexKind::Tree && self.random.bool();
            let mut expected: Vec<_> = self.model.values().cloned().collect();
            let request = SpaceRequest {
                index: def.id,
                key: &[0x90],
                limit: u32::MAX,
                iterator: if reverse { iterator::LE } else { iterator::ALL },
                ..Default::default()
            };
            let (mut found, _) = self.select(&request, writes);
            match (def.kind, def.id) {
                (IndexKind::Hash, _) => found.sort_by_key(|tuple| number(tuple, 0)),
                (_, 1) => expected.sort_by_key(|tuple| number(tuple, 1)),
                (_, 2) => expected.reverse(),
                _ => {}
            }
            if reverse {
                expected.reverse();
            }
            assert!(
                found == expected,
                "index {} holds {} tuples for {}",
                def.id,
                found.len(),
                expected.len()
            );
        }
        assert_eq!(self.space.count(), self.model.len());
        assert_eq!(self.space.tuple_bytes(), self.model.values().map(Vec::len).sum::<usize>());
    }
}

#[test]
fn indexes_and_frozen_selects_follow_growth_and_shrinkage() {
    for (seed, primary) in [(1, IndexKind::Tree), (2, IndexKind::Hash)] {
        let mut pair = Pair::new(full_definition(primary), 12_000, seed);
        let empty_bytes = pair.space.memory_bytes();
        for delete_percent in [0, 10, 50, 95, 5, 100] {
            pair.churn(15_000, delete_percent);
            pair.assert_indexes_agree(0);
            pair.assert_indexes_agree(700);
        }
        (0..pair.keys).for_each(|id| pair.delete(id));
        assert!(
            pair.space.memory_bytes() < empty_bytes + (16 << 10),
            "{} bytes are left",
            pair.space.memory_bytes()
        );
    }
}

#[test]
fn pages_cover_a_range_exactly_once() {
    for (primary, index, iterator) in [
        (IndexKind::Hash, 0, iterator::ALL),
        (IndexKind::Tree, 1, iterator::REQ),
        (IndexKind::Tree, 1, iterator::GT),
    ] {
        let mut pair = Pair::new(full_definition(primary), 5000, 3);
        pair.churn(5000, 0);
        let key = key(3);
        let whole =
            SpaceRequest { index, iterator, key: &key, limit: u32::MAX, ..Default::default() };
        let (mut paged, mut position) = (Vec::new(), Some(String::new()));
        while let Some(after) = position {
            let (page, selected) = pair.select(
                &SpaceRequest {
                    limit: 97,
                    fetch_position: true,
                    after_position: after.as_bytes(),
                    ..whole
                },
                0,
            );
            paged.extend(page);
            position = selected.position;
        }
        assert!(paged.len() > 300 && paged == pair.select(&whole, 0).0);
    }
}

#[test]
fn a_snapshot_taken_under_writes_restores_the_frozen_tuples() {
    for (seed, primary) in [(4, IndexKind::Tree), (5, IndexKind::Hash)] {
        let mut pair = Pair::new(full_definition(primary), 9000, seed);
        pair.churn(12_000, 10);
        let frozen = pair.model.clone();
        let mut loader = Loader::new(&pair.space.outline(), 600, frozen.len(), limits(0)).unwrap();
        pair.space.freeze(9);
        let mut read = 0;
        while read < frozen.len() as u64 {
            let piece = pair.space.read_frozen(9).unwrap();
            split(&piece.bytes)
                .iter()
                .for_each(|tuple| loader.push(tuple, piece.in_order).unwrap());
            read += piece.count;
            pair.churn(300, 40);
        }
        (pair.space, pair.model) = (loader.finish().unwrap(), frozen);
        pair.space.complete(full_definition(primary)).unwrap();
        pair.assert_indexes_agree(0);
        pair.space.limits = limits(usize::MAX / 2);
        pair.space.limits.memory.recharge(0, pair.space.charged_bytes, false);
        pair.churn(9000, 50);
        pair.assert_indexes_agree(0);
    }
}

#[test]
fn indexes_built_under_writes_are_whole_and_a_violation_fails_the_build() {
    let mut pair = Pair::new(
        definition(vec![index(0, IndexKind::Hash, true, 0, FieldType::Unsigned)]),
        6000,
        6,
    );
    pair.churn(8000, 10);
    pair.space.begin_alter(full_definition(IndexKind::Tree));
    while !pair.space.continue_alter().unwrap() {
        pair.churn(200, 40);
    }
    pair.churn(200, 40);
    let mut garbage = pair.space.finish_alter();
    while !garbage.shed() {}
    pair.assert_indexes_agree(0);

    let mut unique_groups = (**pair.space.def()).clone();
    unique_groups.indexes[1].unique = true;
    pair.space.begin_alter(Arc::new(unique_groups));
    assert_eq!(pair.space.continue_alter().unwrap_err().code(), Code::TUPLE_FOUND);
    drop(pair.space.cancel_alter());
    pair.assert_indexes_agree(0);
}

#[test]
fn memory_freed_by_small_tuples_serves_large_ones() {
    let mut pair = Pair::new(full_definition(IndexKind::Hash), 0, 7);
    pair.space = Space::new(pair.space.def().clone(), 600, limits(4 << 20));
    let filled = (0..)
        .find(|&id| pair.put(row(id, 0, 20)).is_err_and(|error| error.code() == Code::MEMORY_ISSUE))
        .unwrap();
    (0..filled).filter(|id| id % 10 != 0).for_each(|id| pair.delete(id));
    while pair.space.is_sparse() {
        pair.space.compact();
    }
    let large = (filled..).take_while(|&id| pair.put(row(id, 0, 30_000)).is_ok()).count();
    assert!(large * 30_000 > 3 << 20, "only {large} large tuples fit");
    pair.assert_indexes_agree(0);
}

#[test]
fn a_read_waits_only_for_changes_that_it_could_see() {
    let mut pair = Pair::new(full_definition(IndexKind::Tree), 0, 8);
    for (id, group) in [(10, 1), (20, 2), (30, 3), (20, 5)] {
        pair.put(row(id, group, 0)).unwrap();
    }
    pair.delete(10);
    let mut seen = |index, iterator, value, limit| {
        pair.select(
            &SpaceRequest { index, iterator, key: &key(value), limit, ..Default::default() },
            0,
        )
        .1
        .seen
    };
    assert_eq!([10, 20, 30, 40].map(|id| seen(0, iterator::EQ, id, 1)), [5, 4, 3, 0]);
    assert_eq!([2, 3, 4, 5].map(|group| seen(1, iterator::EQ, group, 9)), [4, 3, 0, 4]);
    assert_eq!([21, 31, 5].map(|id| seen(0, iterator::GE, id, 1)), [3, 0, 5]);
    assert_eq!(
        [(25, 1), (25, 2), (9, 1)].map(|(id, limit)| seen(0, iterator::LE, id, limit)),
        [4, 5, 0]
    );
}
