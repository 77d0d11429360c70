//! Expiry against a plain map, and eviction under a small limit.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use roundhouse_formats::Code;
use roundhouse_formats::definition::{FieldType, IndexKind, iterator};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::encode;
use roundhouse_formats::stored::change::Change;
use roundhouse_formats::tuple;

use super::tests::{definition, index, key, limits, number, split};
use super::*;

/// Replays each write into a space whose tuples do not expire, as recovery would.
struct Mirror {
    copy: Space,
    /// It refuses one write in this many.
    refusals: Option<(Rng, u32)>,
}

impl Journal for Mirror {
    fn committed(&self) -> u64 {
        0
    }

    fn is_final(&self) -> bool {
        true
    }

    fn record(&mut self, _: &mut Stream, write: Write<'_>) -> Result<u64> {
        if self.refusals.as_mut().is_some_and(|(random, odds)| random.u32(..*odds) == 0) {
            refuse!(WAL_IO, "no room");
        }
        self.copy.replay(&write.change).unwrap();
        Ok(0)
    }
}

/// Tuples are [id, unique name, deadline, padding].
fn space(primary: IndexKind, evicts: bool, limits: &Limits) -> (Space, Mirror) {
    let plain = definition(vec![
        index(0, primary, true, 0, FieldType::Unsigned),
        index(1, IndexKind::Tree, true, 1, FieldType::Unsigned),
    ]);
    let def = SpaceDef { expires: Some(2), evicts, ..SpaceDef::clone(&plain) };
    let copy = Space::new(plain, 600, super::tests::limits(usize::MAX / 2));
    (Space::new(def.into(), 600, limits.clone()), Mirror { copy, refusals: None })
}

fn put(space: &mut Space, journal: &mut Mirror, kind: u64, tuple: &[u8]) -> Result<()> {
    let request = SpaceRequest { tuple, ..Default::default() };
    space.write(kind, &request, journal, &mut Vec::new()).map(drop)
}

fn select(space: &mut Space, request: &SpaceRequest<'_>) -> Vec<Vec<u8>> {
    let mut out = Vec::new();
    let reading = Reading { reader: 1, committed: 0, visible: None, watch: None };
    space.select_whole(request, &reading, &mut out).unwrap();
    split(&out)
}

#[test]
fn expired_tuples_are_never_seen_and_all_get_removed() {
    for seed in 0..6 {
        let (mut random, limits) = (Rng::with_seed(seed), limits(usize::MAX / 2));
        let (mut space, mut log) =
            space([IndexKind::Hash, IndexKind::Tree][seed as usize % 2], seed > 3, &limits);
        log.refusals = Some((random.fork(), 50));
        let (mut model, mut now) = (BTreeMap::<u64, Vec<u8>>::new(), 1000);
        for step in 0..8000 {
            if step % 100 == 0 {
                now += 1;
                limits.clock.set(Duration::from_secs(now));
                model.retain(|_, tuple| !(1..=now).contains(&number(tuple, 2)));
                assert_eq!(space.live_count(), model.len(), "seed {seed}");
                let all = SpaceRequest { key: &[0x90], limit: u32::MAX, ..Default::default() };
                let mut all = select(&mut space, &SpaceRequest { iterator: iterator::ALL, ..all });
                all.sort_by_key(|tuple| number(tuple, 0));
                assert!(all.iter().eq(model.values()), "seed {seed}");
            }
            if step == 4000 {
                // As after a restart, the deadlines are unknown.
                let def = space.def().clone();
                space.complete(log.copy.def().clone()).and_then(|()| space.complete(def)).unwrap();
            }
            let (id, name) = (random.u64(..600), random.u64(..2000));
            let deadline = if random.u8(..8) == 0 { 0 } else { now + random.u64(1..12) };
            let padding = "x".repeat([0, 0, 0, 300, 9000][random.usize(..5)]);
            let (new, key) = (encode(&tuple![id, name, deadline, padding]), key(id));
            let by_key = SpaceRequest { key: &key, limit: 1, ..Default::default() };
            assert_eq!(space.get(0, &key).unwrap(), model.get(&id).map(|it| &it[..]));
            assert_eq!(select(&mut space, &by_key).first(), model.get(&id));
            space.get_each(0, [&key[..]].into_iter(), 0, |found, _| {
                assert_eq!(found, model.get(&id).map(|it| &it[..]));
                true
            });
            match random.u8(..12) {
                0 if step % 2000 < 1000 => drop(space.expire(&mut log)),
                1 => space.compact(),
                2 => {
                    if let Ok(old) = space.write(kind::DELETE, &by_key, &mut log, &mut Vec::new()) {
                        assert_eq!(old, model.remove(&id).as_deref(), "seed {seed}");
                    }
                }
                choice => {
                    let kind = if choice % 2 == 0 { kind::INSERT } else { kind::REPLACE };
                    let collides = model.iter().any(|(&other, tuple)| {
                        if other == id { kind == kind::INSERT } else { number(tuple, 1) == name }
                    });
                    match put(&mut space, &mut log, kind, &new).map_err(|error| error.code()) {
                        Ok(()) if !collides => drop(model.insert(id, new)),
                        Err(Code::TUPLE_FOUND) if collides => {}
                        outcome => assert_eq!(outcome, Err(Code::WAL_IO), "seed {seed}"),
                    }
                }
            }
        }
        limits.clock.set(Duration::from_secs(now + 12));
        while space.has_expiry_due() {
            drop(space.expire(&mut log));
        }
        model.retain(|_, tuple| number(tuple, 2) == 0);
        assert_eq!((space.count(), log.copy.count()), (model.len(), model.len()), "seed {seed}");
    }
}

#[test]
fn a_few_deadlines_in_a_large_space_take_a_few_slices() {
    let limits = limits(usize::MAX / 2);
    let (mut space, mut log) = space(IndexKind::Hash, false, &limits);
    for id in 0..50_000 {
        let deadline = if id % 5000 == 0 { 10.5 } else { 99.0 };
        space.replay(&Change::Put(&encode(&tuple![id, id, deadline]))).unwrap();
        log.copy.replay(&Change::Put(&encode(&tuple![id, id]))).unwrap();
    }
    limits.clock.set(Duration::from_millis(10_499));
    assert_eq!(space.live_count(), 50_000);
    limits.clock.set(Duration::from_millis(10_500));
    assert_eq!(space.live_count(), 49_990);
    limits.clock.set(Duration::from_secs(11));
    space.expire(&mut log).unwrap();
    assert_eq!((space.count(), space.expired, space.has_expiry_due()), (49_990, 10, false));
}

#[test]
fn eviction_holds_the_limit_and_spares_what_is_used() {
    let (mut random, limits) = (Rng::with_seed(1), limits(2 << 20));
    let (mut space, mut log) = space(IndexKind::Hash, true, &limits);
    for id in 0..40_000 {
        // The sizes change, so pages of the old sizes must be given up.
        let padding = "x".repeat(if id < 20_000 { 100 } else { random.usize(200..900) });
        put(&mut space, &mut log, kind::INSERT, &encode(&tuple![id, id, 0, padding])).unwrap();
        assert!(limits.memory.used() <= limits.memory.limit() + (64 << 10));
        assert!(space.get_seen(0, &key(id % 100), 0).unwrap().0.is_some(), "at {id}");
        assert!(space.get(0, &key(id.saturating_sub(50))).unwrap().is_some(), "at {id}");
    }
    assert!(space.tuple_bytes() > 1 << 20, "only {} bytes are kept", space.tuple_bytes());
    assert_eq!((space.count(), space.evicted), (log.copy.count(), 40_000 - space.count() as u64));
    drop(space);
    assert_eq!((limits.memory.used(), limits.memory.evictable()), (0, 0));
}

#[test]
fn nothing_is_evicted_unless_the_space_asks() {
    let (mut space, mut log) = space(IndexKind::Hash, false, &limits(256 << 10));
    let full = (0..).find_map(|id| {
        let error = put(&mut space, &mut log, kind::INSERT, &encode(&tuple![id, id, 0])).err();
        error.map(|error| (id, error.code()))
    });
    assert_eq!(full, Some((space.count(), Code::MEMORY_ISSUE)));
    assert!(!space.has_eviction_due());
}
