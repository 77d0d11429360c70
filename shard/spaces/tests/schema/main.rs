//! The schema, through writes to its system spaces.

mod access;
mod declared;
mod store;

use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::{Code, tuple};
use roundhouse_spaces::schema::ids::*;
use roundhouse_spaces::schema::{Effect, Schema};
use store::{Store, Write, by_admin, map, random_writes};

impl Store {
    fn put(&mut self, space: u32, row: Value) -> Effect {
        self.write(&by_admin(space, row)).unwrap()
    }

    fn delete(&mut self, space: u32, key: Value) -> roundhouse_formats::Result<Effect> {
        self.write(&Write { deletes: true, ..by_admin(space, key) })
    }

    fn reloaded(&self, seed: u64) -> Schema {
        let mut rows: Vec<_> =
            self.rows.iter().map(|((space, _), row)| (*space, &row[..])).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut rows);
        Schema::from_rows(rows.into_iter()).unwrap()
    }
}

fn space_row(flags: Value, format: Value) -> Value {
    tuple![512, ADMIN, "things", "memtx", 0, flags, format]
}

#[test]
fn a_restart_rebuilds_the_schema_that_was_running() {
    for seed in 0..10 {
        let (mut store, mut accepted) = (Store::new(), 0);
        for write in random_writes(seed, 600) {
            if store.write(&write).is_ok_and(|_| !write.deletes) {
                accepted += 1;
                assert!(store.reloaded(seed) == store.schema, "seed {seed}, after {write:?}");
            }
        }
        assert!(accepted > 40, "seed {seed}: only {accepted} writes were accepted");
    }
}

#[test]
fn a_damaged_row_is_refused_or_can_be_loaded_again() {
    let (mut store, mut rng) = (Store::new(), fastrand::Rng::with_seed(1));
    for mut write in random_writes(1, 5000) {
        let mut bytes = encode(&write.row);
        let at = rng.usize(..bytes.len());
        bytes[at] = if rng.bool() { bytes[at] } else { rng.u8(..) };
        write.row = decode(&bytes).unwrap_or(Value::Nil);
        if store.write(&write).is_ok_and(|_| !write.deletes) {
            assert!(store.reloaded(0) == store.schema, "after {write:?}");
        }
    }
}

#[test]
fn each_write_names_its_effect() {
    let mut store = Store::new();
    let flags = map([("core", 3.into()), ("is_local", false.into()), ("is_sync", false.into())]);
    let part = map([("field", 0.into()), ("type", "integer".into()), ("sort_order", "asc".into())]);
    let index = tuple![512, 0, "pk", "tree", map([("hint", true.into())]), tuple![part]];
    assert_eq!(store.put(SPACE, space_row(flags, tuple![])), Effect::Space(512));
    assert_eq!(store.put(INDEX, index), Effect::Space(512));
    assert_eq!(store.put(SEQUENCE, tuple![7, 1, "s", 1, 1, 9, 1, 0, true]), Effect::Sequence(7));
    assert_eq!(store.put(SPACE_SEQUENCE, tuple![512, 7, true, 0, ""]), Effect::Space(512));
    assert_eq!(store.put(SEQUENCE_DATA, tuple![7, 4]), Effect::SequenceValue(7, Some(4)));
    assert_eq!(store.delete(SEQUENCE_DATA, tuple![7]), Ok(Effect::SequenceValue(7, None)));
    assert_eq!(store.put(TRUNCATE, tuple![512, 1]), Effect::Truncate(512));
    let space = store.schema.space_named("things").unwrap();
    assert_eq!((space.core, space.auto_increment.unwrap().sequence), (Some(3), 7));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let mut store = Store::new();
    store.put(SPACE, space_row(map([]), tuple![]));
    let flag = |key, value: Value| (SPACE, space_row(map([(key, value)]), tuple![]));
    let field = |key, value: Value| {
        (SPACE, space_row(map([]), tuple![map([("name", "a".into()), (key, value)])]))
    };
    let index = |kind, options, part| (INDEX, tuple![512, 0, "pk", kind, options, tuple![part]]);
    let part =
        |key, value: Value| index("tree", map([]), map([("type", "string".into()), (key, value)]));
    for (word, (space, row)) in [
        ("vinyl", (SPACE, tuple![513, 1, "v", "vinyl", 0, map([]), tuple![]])),
        ("is_sync", flag("is_sync", true.into())),
        ("group_id", flag("group_id", 1.into())),
        ("default", field("default", 1.into())),
        ("constraint", field("constraint", map([("c", 1.into())]))),
        ("RTREE", index("rtree", map([]), tuple![0, "array"])),
        ("BITSET", index("bitset", map([]), tuple![0, "unsigned"])),
        ("func", index("tree", map([("func", 5.into())]), tuple![0, "unsigned"])),
        ("collation", part("collation", 1.into())),
        ("multikey", part("path", "[*]".into())),
        ("exclude_null", part("exclude_null", true.into())),
        ("desc", part("sort_order", "desc".into())),
    ] {
        let error = store.write(&by_admin(space, row)).unwrap_err();
        assert_eq!(error.code(), Code::UNSUPPORTED, "{error}");
        assert!(error.message().contains(word), "{error}");
    }
}

#[test]
fn built_in_spaces_cannot_be_changed() {
    let mut store = Store::new();
    for (space, row, code) in [
        (SPACE, tuple![USER, 1, "other", "memtx", 0, map([]), tuple![]], Code::ALTER_SPACE),
        (SPACE, tuple![300, 1, "other", "memtx", 0, map([]), tuple![]], Code::CREATE_SPACE),
        (INDEX, tuple![USER, 5, "i", "tree", map([]), tuple![tuple![0, "num"]]], Code::ALTER_SPACE),
        (TRUNCATE, tuple![USER, 1], Code::TRUNCATE_SYSTEM_SPACE),
        (VSPACE, tuple![600], Code::VIEW_IS_READ_ONLY),
    ] {
        assert_eq!(store.write(&by_admin(space, row)).unwrap_err().code(), code);
    }
    for (space, key, code) in [
        (SPACE, tuple![VSPACE], Code::DROP_SPACE),
        (INDEX, tuple![TRUNCATE, 0], Code::LAST_DROP),
        (USER, tuple![SUPER], Code::DROP_USER),
        (PRIV, tuple![ADMIN, "universe", 0], Code::GRANT),
    ] {
        assert_eq!(store.delete(space, key).unwrap_err().code(), code);
    }
}
