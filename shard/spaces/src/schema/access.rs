//! Who may do what. Rights are worked out when grants change, so that a check is a look-up.

use std::collections::BTreeSet;
use std::sync::Arc;

use roundhouse_formats::definition::{SequenceDef, SpaceDef};
use roundhouse_formats::error::Details;
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::{Code, Error, Result};

use super::catalog::{Entry, Map};
use super::{Schema, ids};

bitflags::bitflags! {
    /// The last field of a row of `_priv`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Right: u32 {
        const READ = 1;
        const WRITE = 2;
        /// On a role, membership.
        const EXECUTE = 4;
        const SESSION = 8;
        const USAGE = 16;
        const CREATE = 32;
        const DROP = 64;
        const ALTER = 128;
        const GRANT = 8192;
        const REVOKE = 16384;
        const _ = !0;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ObjectKind {
    Universe,
    Space,
    Function,
    Sequence,
    User,
    Role,
}

impl ObjectKind {
    pub(super) const ALL: [Self; 6] =
        [Self::Universe, Self::Space, Self::Function, Self::Sequence, Self::User, Self::Role];

    pub fn name(self) -> &'static str {
        ["universe", "space", "function", "sequence", "user", "role"][self as usize]
    }
}

/// What a grant is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Object {
    pub kind: ObjectKind,
    /// `None` is every object of the kind.
    pub id: Option<u32>,
}

impl Object {
    /// Sorts before every other object.
    pub const UNIVERSE: Self = Self { kind: ObjectKind::Universe, id: None };

    pub const fn one(kind: ObjectKind, id: u32) -> Self {
        Self { kind, id: Some(id) }
    }
}

/// The grants to a user and to all its roles, merged.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Effective {
    /// The user and its roles, however nested.
    holders: BTreeSet<u32>,
    on_kind: [Right; ObjectKind::ALL.len()],
    on_object: Map<Object, Right>,
}

impl Effective {
    fn set(&mut self, object: Object, rights: Right) {
        match object.id {
            None => self.on_kind[object.kind as usize] = rights,
            Some(_) if rights.is_empty() => drop(self.on_object.remove(&object)),
            Some(_) => drop(self.on_object.insert(object, rights)),
        }
    }

    #[inline]
    fn on_all(&self, kind: ObjectKind) -> Right {
        self.on_kind[ObjectKind::Universe as usize] | self.on_kind[kind as usize]
    }

    #[inline]
    fn on(&self, object: Object) -> Right {
        self.on_object.get(&object).copied().unwrap_or_default()
    }
}

impl Schema {
    /// `user` and every role that it holds, however nested.
    pub(super) fn roles_of(&self, user: u32) -> BTreeSet<u32> {
        let (mut found, mut pending) = (BTreeSet::from([user]), vec![user]);
        while let Some(holder) = pending.pop() {
            // Roles sort last.
            for (role, rights) in self.grants.held_from(holder, Object::one(ObjectKind::Role, 0)) {
                let role = role.id.filter(|_| rights.contains(Right::EXECUTE));
                pending.extend(role.filter(|&role| found.insert(role)));
            }
        }
        found
    }

    pub(super) fn compute_rights(&mut self, user: u32) {
        if self.user(user).is_none_or(|user| user.is_role) {
            return;
        }
        let (holders, mut effective) = (self.roles_of(user), Effective::default());
        for &holder in &holders {
            for (object, rights) in self.grants.held_from(holder, Object::UNIVERSE) {
                let before = match object.id {
                    None => effective.on_kind[object.kind as usize],
                    Some(_) => effective.on(object),
                };
                effective.set(object, before | rights);
            }
        }
        self.rights.insert(user, Arc::new(Effective { holders, ..effective }));
    }

    /// Follows a change to one grant.
    pub(super) fn update_rights(&mut self, grantee: u32, object: Object) {
        for (&user, old) in &self.rights.clone() {
            if !old.holders.contains(&grantee) {
                continue;
            }
            if object.kind == ObjectKind::Role {
                self.compute_rights(user);
                continue;
            }
            let mut new = Effective::clone(old);
            new.set(object, old.holders.iter().map(|&id| self.grants.rights(id, object)).collect());
            self.rights.insert(user, Arc::new(new));
        }
    }

    /// An owner has every right on its object, but nobody has any without usage.
    #[inline]
    fn may(&self, user: u32, object: Object, owner: u32, right: Right) -> bool {
        user == ids::ADMIN
            || self.rights.get(&user).is_some_and(|effective| {
                let missing = (right | Right::USAGE) - effective.on_all(object.kind);
                missing.is_empty()
                    || !missing.contains(Right::USAGE)
                        && (owner == user || effective.on(object).contains(missing))
            })
    }

    /// Like `may`, but naming oneself as the owner gives no right to create.
    pub(super) fn may_change(&self, user: u32, object: Object, owner: u32, right: Right) -> bool {
        let owner = if right.contains(Right::CREATE) { ids::ADMIN } else { owner };
        self.may(user, object, owner, right)
    }

    pub(super) fn check_change(
        &self,
        user: u32,
        kind: ObjectKind,
        entry: &impl Entry,
        right: Right,
    ) -> Result<()> {
        let allowed = self.may_change(user, Object::one(kind, entry.id()), entry.owner(), right);
        self.verdict(allowed, user, right, kind, entry.name())
    }

    #[inline]
    pub fn check_space(&self, user: u32, space: &SpaceDef, right: Right) -> Result<()> {
        let allowed = self.may(user, Object::one(ObjectKind::Space, space.id), space.owner, right);
        self.verdict(allowed, user, right, ObjectKind::Space, &space.name)
    }

    /// Every right but `SESSION` needs usage too.
    pub fn check_universe(&self, user: u32, right: Right) -> Result<()> {
        let needed = if right == Right::SESSION { right } else { right | Right::USAGE };
        let allowed = self.on_universe(user).contains(needed);
        self.verdict(allowed, user, right, ObjectKind::Universe, "")
    }

    /// Whether `user` may call `name`. One that is not in `_func` takes a right on all functions.
    pub fn check_function(&self, user: u32, name: &str) -> Result<()> {
        let (kind, function) = (ObjectKind::Function, self.function_named(name));
        let object = Object { kind, id: function.map(|function| function.id) };
        let owner = function.map_or(ids::ADMIN, |function| function.owner);
        let allowed = self.may(user, object, owner, Right::EXECUTE);
        self.verdict(allowed, user, Right::EXECUTE, kind, name)
    }

    /// Whether `user` may advance or set the sequence.
    pub fn check_sequence(&self, user: u32, sequence: &SequenceDef) -> Result<()> {
        self.check_change(user, ObjectKind::Sequence, sequence, Right::WRITE)
    }

    fn on_universe(&self, user: u32) -> Right {
        self.rights.get(&user).map_or(Right::empty(), |all| all.on_all(ObjectKind::Universe))
    }

    #[inline]
    fn verdict(
        &self,
        allowed: bool,
        user: u32,
        right: Right,
        kind: ObjectKind,
        name: &str,
    ) -> Result<()> {
        if allowed { Ok(()) } else { Err(self.denied(user, right, kind, name)) }
    }

    #[cold]
    pub(super) fn denied(&self, user: u32, right: Right, kind: ObjectKind, name: &str) -> Error {
        let who = match self.existing_user(user) {
            Ok(user) => &user.name,
            Err(dropped) => return dropped,
        };
        let lacks_usage = right != Right::SESSION && !self.on_universe(user).contains(Right::USAGE);
        let (right, kind, name) = if lacks_usage {
            (Right::USAGE, ObjectKind::Universe, "")
        } else {
            (right, kind, name)
        };
        let rights: Vec<_> = right.iter_names().map(|(name, _)| name).collect();
        let mut access = rights.join(" and ").to_lowercase();
        access.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
        let kind = kind.name();
        let payload = [("access_type", &*access), ("object_type", kind), ("object_name", name)];
        Details {
            code: Code::ACCESS_DENIED,
            // Clients match on this wording.
            message: format!("{access} access to {kind} '{name}' is denied for user '{who}'"),
            class: Some("AccessDeniedError".into()),
            payload: payload.map(|(name, value)| (name.into(), value.into())).into(),
            ..Details::default()
        }
        .into()
    }

    /// Whether a row of a system space shows in that space's view.
    pub fn is_visible(&self, user: u32, source_system_space: u32, row: &[u8]) -> bool {
        let Some(effective) = self.rights.get(&user) else { return false };
        let source = Object::one(ObjectKind::Space, source_system_space);
        if self.may(user, source, ids::ADMIN, Right::READ) {
            return true;
        }
        let mut fields = Reader::new(row);
        let Ok(Ok(id)) = fields.array().and_then(|_| fields.uint()).map(u32::try_from) else {
            return false;
        };
        let telling = Right::READ | Right::WRITE | Right::DROP | Right::ALTER;
        let sees_all = self.on_universe(user).intersects(telling);
        let concerns = |kind, telling| {
            let object = Object::one(kind, id);
            (effective.on_all(kind) | effective.on(object)).intersects(telling)
                || self.owner_and_name(object).is_ok_and(|(owner, _)| owner == user)
        };
        match source_system_space {
            ids::COLLATION => true,
            ids::SPACE | ids::INDEX | ids::SPACE_SEQUENCE => concerns(ObjectKind::Space, telling),
            ids::FUNC => concerns(ObjectKind::Function, telling | Right::EXECUTE),
            ids::SEQUENCE => concerns(ObjectKind::Sequence, telling | Right::EXECUTE),
            ids::PRIV => sees_all || id == user || fields.uint() == Ok(user.into()),
            ids::USER => self.user(id).is_some_and(|other| {
                // A hash and one overheard login are enough to log in.
                let is_secret = other.password_hash.is_some() && id != ids::GUEST;
                id == user || !is_secret && (sees_all || other.owner == user || id == ids::PUBLIC)
            }),
            _ => false,
        }
    }
}
