use roundhouse_formats::iproto::greeting::scramble;
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::msgpack::{decode, encode};
use roundhouse_formats::{Code, tuple};
use roundhouse_spaces::schema::Right;
use roundhouse_spaces::schema::ids::*;

use crate::space_row;
use crate::store::{Store, Write, by_admin, map};

const ANN: u32 = 32;

fn with_ann_and_a_space() -> Store {
    let mut store = Store::new();
    store.put(SPACE, space_row(map([]), tuple![]));
    store.put(USER, tuple![ANN, ADMIN, "ann", "user", map([])]);
    store.put(PRIV, tuple![ADMIN, ANN, "universe", 0, 24]);
    store
}

impl Store {
    fn may(&self, user: u32, space: u32, right: Right) -> bool {
        self.schema.check_space(user, self.schema.space(space).unwrap(), right).is_ok()
    }

    fn sees(&self, user: u32, source: u32, id: u32) -> bool {
        self.schema.is_visible(user, source, &self.rows[&(source, encode(&tuple![id]))])
    }

    fn set_password(&mut self, user: u32, password: &str) {
        self.put(USER, decode(&self.schema.password_row(user, password)).unwrap());
    }

    fn log_in(&self, name: &str, password: &str) -> Result<u32, Code> {
        let arguments = encode(&tuple!["chap-sha1", &scramble(password.as_bytes(), &[7; 32])[..]]);
        let request = NamedRequest { name: name.as_bytes(), arguments: &arguments };
        self.schema.authenticate(&[7; 32], &request).map_err(|error| error.code())
    }
}

#[test]
fn guest_can_only_read_the_views() {
    let mut store = with_ann_and_a_space();
    store.put(TRUNCATE, tuple![512, 1]);
    assert!(store.may(GUEST, VSPACE, Right::READ) && store.sees(GUEST, SPACE, VINDEX));
    assert!(!store.may(GUEST, 512, Right::READ) && !store.sees(GUEST, SPACE, 512));
    assert!(!store.may(GUEST, USER, Right::READ) && !store.sees(GUEST, USER, ADMIN));
    assert!(store.schema.check_function(GUEST, "f").is_err());
    for (space, deletes, row) in [
        (TRUNCATE, false, tuple![512, 2]),
        (TRUNCATE, true, tuple![512]),
        (PRIV, false, tuple![GUEST, GUEST, "role", SUPER, 4]),
    ] {
        let refusal = store.write(&Write { user: GUEST, space, deletes, row }).unwrap_err();
        assert_eq!(refusal.code(), Code::ACCESS_DENIED);
    }
    store.put(PRIV, tuple![ADMIN, GUEST, "role", SUPER, 4]);
    assert!(store.may(GUEST, 512, Right::WRITE) && store.schema.check_function(GUEST, "f").is_ok());
}

#[test]
fn rights_flow_through_nested_roles_and_need_usage() {
    let mut store = with_ann_and_a_space();
    for (role, holder) in [(40, ANN), (41, 40)] {
        store.put(USER, tuple![role, ADMIN, format!("r{role}"), "role", map([])]);
        store.put(PRIV, tuple![ADMIN, holder, "role", role, 4]);
    }
    store.put(PRIV, tuple![ADMIN, 41, "space", 512, 1]);
    assert!(store.may(ANN, 512, Right::READ) && store.sees(ANN, SPACE, 512));
    assert!(!store.may(ANN, 512, Right::READ | Right::WRITE));
    let looped = store.write(&by_admin(PRIV, tuple![ADMIN, 41, "role", 40, 4]));
    assert_eq!(looped.unwrap_err().code(), Code::ROLE_LOOP);

    let mut disabled = store.clone();
    disabled.put(PRIV, tuple![ADMIN, ANN, "universe", 0, Right::SESSION.bits()]);
    assert!(!disabled.may(ANN, 512, Right::READ));
    store.delete(PRIV, tuple![40, "role", 41]).unwrap();
    assert!(!store.may(ANN, 512, Right::READ));
}

#[test]
fn a_login_needs_the_password_and_the_session_right() {
    let mut store = with_ann_and_a_space();
    assert_eq!(store.log_in("guest", ""), Ok(GUEST));
    for name in ["admin", "ann", "nobody", "public"] {
        assert_eq!(store.log_in(name, ""), Err(Code::CREDENTIALS_MISMATCH));
    }
    store.set_password(ANN, "secret");
    assert_eq!(store.log_in("ann", "secret"), Ok(ANN));
    assert_eq!(store.log_in("ann", "Secret"), Err(Code::CREDENTIALS_MISMATCH));
    store.put(PRIV, tuple![ADMIN, ANN, "universe", 0, Right::USAGE.bits()]);
    assert_eq!(store.log_in("ann", "secret"), Err(Code::ACCESS_DENIED));
}

#[test]
fn only_readers_of_user_see_the_hashes_of_others() {
    let mut store = with_ann_and_a_space();
    store.set_password(ADMIN, "one");
    store.set_password(ANN, "two");
    store.put(PRIV, tuple![ADMIN, ANN, "universe", 0, (!Right::READ).bits()]);
    assert!(store.sees(ANN, USER, ANN) && store.sees(ANN, USER, SUPER));
    assert!(!store.sees(ANN, USER, ADMIN));
    store.put(PRIV, tuple![ADMIN, ANN, "space", USER, 1]);
    assert!(store.sees(ANN, USER, ADMIN));
}

#[test]
fn naming_oneself_the_owner_does_not_take_a_space() {
    let mut store = with_ann_and_a_space();
    store.put(PRIV, tuple![ADMIN, ANN, "space", SPACE, 2]);
    let row = tuple![512, ANN, "things", "memtx", 0, map([]), tuple![]];
    let refusal = store.write(&Write { user: ANN, ..by_admin(SPACE, row) }).unwrap_err();
    assert_eq!(refusal.code(), Code::ACCESS_DENIED);
}
