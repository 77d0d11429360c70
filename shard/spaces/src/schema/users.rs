//! Rows of `_user`, and logging in.

use base64::prelude::{BASE64_STANDARD, Engine};
use roundhouse_formats::iproto::greeting::{self, AUTH_METHOD, Digest20, Salt};
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::msgpack::{Reader, Token};
use roundhouse_formats::{Code, Result, refuse};

use super::decode::{Row, settings, unsupported};
use super::spaces::check_unused;
use super::{Change, Effect, Object, ObjectKind, Right, Schema, ids, rows};

/// Users and roles together. A grant to a role is copied to each of its holders.
const USERS_MAX: usize = 1024;

/// A user or a role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub id: u32,
    pub owner: u32,
    pub name: String,
    pub is_role: bool,
    /// Without one, nobody can log in as this user.
    pub password_hash: Option<Digest20>,
}

impl User {
    pub(super) fn kind(&self) -> ObjectKind {
        if self.is_role { ObjectKind::Role } else { ObjectKind::User }
    }

    fn is_builtin(&self) -> bool {
        [ids::GUEST, ids::ADMIN, ids::PUBLIC, ids::REPLICATION, ids::SUPER].contains(&self.id)
    }
}

impl Schema {
    /// The user that an AUTH request proves itself to be.
    pub fn authenticate(&self, salt: &Salt, request: &NamedRequest) -> Result<u32> {
        let name = String::from_utf8_lossy(request.name);
        let user = self.user_named(&name).filter(|user| !user.is_role);
        let mut arguments = Reader::new(request.arguments);
        let proven = match arguments.array()? {
            0 if name == "guest" => true,
            0 | 1 => refuse!(INVALID_MSGPACK, "A login needs a method and a scramble"),
            _ => {
                let scramble = read_scramble(&mut arguments)?;
                // An unknown name takes the same work, and gets the same answer, as a bad password.
                let hash = user.and_then(|user| user.password_hash);
                greeting::scramble_matches(&scramble, salt, &hash.unwrap_or_default())
                    && hash.is_some()
            }
        };
        let Some(user) = user.filter(|_| proven) else {
            refuse!(CREDENTIALS_MISMATCH, "The user name or the password is wrong")
        };
        self.check_universe(user.id, Right::SESSION)?;
        Ok(user.id)
    }

    /// The row of `_user` that gives `user` this password.
    ///
    /// # Panics
    /// If there is no such user.
    pub fn password_row(&self, user: u32, password: &str) -> Vec<u8> {
        let user = self.user(user).expect("the caller names a user of this schema").clone();
        let password_hash = Some(greeting::password_hash(password.as_bytes()));
        rows::user(&User { password_hash, ..user })
    }

    pub(super) fn existing_user(&self, id: u32) -> Result<&User> {
        self.user(id).ok_or_else(|| Code::NO_SUCH_USER.because(format!("There is no user {id}")))
    }

    pub(super) fn load_user(&mut self, row: &Row) -> Result<()> {
        self.users.put(decode_user(row)?)
    }

    pub(super) fn write_user(&mut self, change: &Change) -> Result<Effect> {
        let id = change.row.u32(0)?;
        if change.deletes {
            self.drop_user(change.user, id)?;
            return Ok(Effect::None);
        }
        let new = decode_user(&change.row)?;
        if let Some(old) = self.user(id) {
            // A user may alter itself, which its owner may not.
            let own = User { owner: id, ..old.clone() };
            self.check_change(change.user, old.kind(), &own, Right::ALTER)?;
            if old.is_role != new.is_role || old.is_builtin() && old.name != new.name {
                refuse!(CREATE_USER, "'{}' cannot change its type, or a built-in name", old.name);
            }
        } else {
            self.check_change(change.user, new.kind(), &new, Right::CREATE)?;
            if self.users.len() >= USERS_MAX {
                refuse!(USER_MAX, "There can be at most {USERS_MAX} users and roles");
            }
        }
        self.users.put(new)?;
        self.compute_rights(id);
        Ok(Effect::None)
    }

    fn drop_user(&mut self, actor: u32, id: u32) -> Result<()> {
        let user = self.existing_user(id)?;
        self.check_change(actor, user.kind(), user, Right::DROP)?;
        let uses = [
            (user.is_builtin(), "a built-in purpose"),
            (self.spaces.any_owned_by(id), "spaces"),
            (self.sequences.any_owned_by(id), "sequences"),
            (self.functions.any_owned_by(id), "functions"),
            (self.grants.any_by_or_to(id), "grants, given or received"),
            (self.grants.any_on(Object::one(user.kind(), id)), "been granted to someone"),
        ];
        check_unused(Code::DROP_USER, &user.name, &uses)?;
        self.users.remove(id);
        self.rights.remove(&id);
        Ok(())
    }
}

fn read_scramble(arguments: &mut Reader) -> Result<Digest20> {
    if arguments.str()? != AUTH_METHOD.as_bytes() {
        refuse!(UNKNOWN_AUTH_METHOD, "The only login method is '{AUTH_METHOD}'");
    }
    let scramble = match arguments.token()? {
        Token::Str(bytes) | Token::Bin(bytes) => bytes.try_into().ok(),
        _ => None,
    };
    scramble.ok_or_else(|| Code::INVALID_MSGPACK.because("A scramble must be 20 bytes"))
}

fn decode_user(row: &Row) -> Result<User> {
    let is_role = match row.str(3)? {
        "user" => false,
        "role" => true,
        other => refuse!(CREATE_USER, "A user's type is 'user' or 'role', not '{other}'"),
    };
    let (id, owner, name) = (row.u32(0)?, row.u32(1)?, row.name(2, Code::CREATE_USER)?);
    let mut password_hash = None;
    for method in settings(row.map(4)?, Code::CREATE_USER)? {
        if is_role {
            refuse!(CREATE_ROLE, "Role '{name}' cannot have a password");
        }
        if !method.key.eq_ignore_ascii_case(AUTH_METHOD) {
            return unsupported(format!("the login method '{}'", method.key));
        }
        if !method.str()?.is_empty() {
            let hash = BASE64_STANDARD.decode(method.str()?).ok();
            let hash = hash.and_then(|hash| hash.try_into().ok());
            password_hash = Some(hash.ok_or_else(|| method.must_be("20 bytes in base64"))?);
        }
    }
    if id == ids::GUEST && password_hash.is_some_and(|hash| hash != greeting::password_hash(b"")) {
        refuse!(GUEST_USER_PASSWORD, "'guest' cannot have a password");
    }
    Ok(User { id, owner, name, is_role, password_hash })
}
