//! Rows of `_priv`.

use imbl::{OrdMap, OrdSet};
use roundhouse_formats::{Code, Result, refuse};

use super::catalog::Entry;
use super::decode::Row;
use super::{Change, Effect, Object, ObjectKind, Right, Schema, ids};

#[derive(Clone, Copy, Debug, PartialEq)]
struct Grant {
    grantor: u32,
    grantee: u32,
    object: Object,
    rights: Right,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Grants {
    by_grantee: OrdMap<(u32, Object), Grant>,
    by_object: OrdSet<(Object, u32)>,
}

impl Grants {
    /// What was granted directly, not through a role.
    pub fn rights(&self, grantee: u32, object: Object) -> Right {
        self.by_grantee.get(&(grantee, object)).map_or(Right::empty(), |grant| grant.rights)
    }

    /// The grants to `grantee` on `first` and the objects that sort after it.
    pub fn held_from(&self, grantee: u32, first: Object) -> impl Iterator<Item = (Object, Right)> {
        let grants = self.by_grantee.range((grantee, first)..).map(|(_, grant)| grant);
        grants
            .take_while(move |grant| grant.grantee == grantee)
            .map(|grant| (grant.object, grant.rights))
    }

    pub fn any_on(&self, object: Object) -> bool {
        self.by_object.range((object, 0)..=(object, u32::MAX)).next().is_some()
    }

    pub fn any_by_or_to(&self, user: u32) -> bool {
        self.by_grantee.values().any(|grant| grant.grantor == user || grant.grantee == user)
    }

    fn put(&mut self, grant: Grant) {
        self.by_grantee.insert((grant.grantee, grant.object), grant);
        self.by_object.insert((grant.object, grant.grantee));
    }

    fn remove(&mut self, grant: Grant) {
        self.by_grantee.remove(&(grant.grantee, grant.object));
        self.by_object.remove(&(grant.object, grant.grantee));
    }
}

impl Schema {
    pub(super) fn load_grant(&mut self, row: &Row) -> Result<()> {
        self.grants.put(decode_grant(row)?);
        Ok(())
    }

    pub(super) fn write_grant(&mut self, change: &Change) -> Result<Effect> {
        let grant = decode_grant(&change.row)?;
        let right = if change.deletes { Right::REVOKE } else { Right::GRANT };
        self.check_grantor(change.user, grant, right)?;
        if let (ObjectKind::Role, Some(role)) = (grant.object.kind, grant.object.id)
            && !change.deletes
            && self.roles_of(role).contains(&grant.grantee)
        {
            refuse!(ROLE_LOOP, "Role '{}' would contain itself", self.existing_user(role)?.name);
        }
        if grant.rights.is_empty() {
            refuse!(GRANT, "A grant must give some right");
        }
        if (grant.grantee, grant.object) == (ids::ADMIN, Object::UNIVERSE)
            && (change.deletes || !grant.rights.is_all())
        {
            refuse!(GRANT, "'admin' must keep every right");
        }
        if change.deletes {
            self.grants.remove(grant);
        } else {
            self.grants.put(grant);
        }
        self.update_rights(grant.grantee, grant.object);
        Ok(Effect::None)
    }

    /// The actor must be the grantor or hold `right`; the grantor must be the owner or admin.
    fn check_grantor(&self, actor: u32, grant: Grant, right: Right) -> Result<()> {
        self.existing_user(grant.grantor)?;
        self.existing_user(grant.grantee)?;
        if !self.may_change(actor, grant.object, grant.grantor, right) {
            return Err(self.denied(actor, right, grant.object.kind, ""));
        }
        let (owner, name) = self.owner_and_name(grant.object)?;
        let is_public = (grant.object, grant.rights)
            == (Object::one(ObjectKind::Role, ids::PUBLIC), Right::EXECUTE);
        if grant.grantor == ids::ADMIN || grant.grantor == owner || is_public {
            return Ok(());
        }
        Err(self.denied(grant.grantor, right, grant.object.kind, name))
    }

    pub(super) fn owner_and_name(&self, object: Object) -> Result<(u32, &str)> {
        fn describe(entry: &impl Entry) -> (u32, &str) {
            (entry.owner(), entry.name())
        }
        let Some(id) = object.id else { return Ok((ids::ADMIN, "")) };
        let user = |code: Code| {
            let user = self.user(id).filter(|user| user.kind() == object.kind);
            user.ok_or_else(|| code.because(format!("There is no {} {id}", object.kind.name())))
        };
        Ok(match object.kind {
            ObjectKind::Universe => (ids::ADMIN, ""),
            ObjectKind::Space => describe(self.existing_space(id)?),
            ObjectKind::Function => describe(self.existing_function(id)?),
            ObjectKind::Sequence => describe(self.existing_sequence(id)?),
            ObjectKind::User => describe(user(Code::NO_SUCH_USER)?),
            ObjectKind::Role => describe(user(Code::NO_SUCH_ROLE)?),
        })
    }
}

fn decode_grant(row: &Row) -> Result<Grant> {
    let id = if row.str(3) == Ok("") { None } else { Some(row.u32(3)?) };
    let name = row.str(2)?;
    let object = match ObjectKind::ALL.into_iter().find(|kind| kind.name() == name) {
        Some(ObjectKind::Universe) if id == Some(0) => Object::UNIVERSE,
        Some(ObjectKind::Universe) => refuse!(UNKNOWN_SCHEMA_OBJECT, "The universe has the id 0"),
        Some(kind) => Object { kind, id },
        None => refuse!(UNKNOWN_SCHEMA_OBJECT, "Rights cannot be granted on a '{name}'"),
    };
    let rights = Right::from_bits_retain(row.u32(4)?);
    Ok(Grant { grantor: row.u32(0)?, grantee: row.u32(1)?, object, rights })
}
