//! The greeting and the `chap-sha1` login that uses its salt.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

pub const GREETING_BYTES: usize = 128;
pub const AUTH_METHOD: &str = "chap-sha1";

pub type Salt = [u8; 32];
pub type Digest20 = [u8; 20];

pub fn encode(instance_uuid: &str, salt: &Salt) -> Vec<u8> {
    let version = format!("Tarantool 2.11.0 (Binary) {instance_uuid}");
    format!("{version:63}\n{:63}\n", BASE64_STANDARD.encode(salt)).into_bytes()
}

/// The salt of a greeting, or `None` if this is not one.
pub fn salt(greeting: &[u8; GREETING_BYTES]) -> Option<Salt> {
    let salt = greeting.starts_with(b"Tarantool ").then(|| &greeting[64..108])?;
    BASE64_STANDARD.decode(salt).ok()?.try_into().ok()
}

/// What the server stores in place of a password.
pub fn password_hash(password: &[u8]) -> Digest20 {
    Sha1::digest(Sha1::digest(password)).into()
}

/// What a client sends in place of a password.
pub fn scramble(password: &[u8], salt: &Salt) -> Digest20 {
    mask(&Sha1::digest(password).into(), salt, &password_hash(password))
}

pub fn scramble_matches(scramble: &Digest20, salt: &Salt, stored: &Digest20) -> bool {
    Digest20::from(Sha1::digest(mask(scramble, salt, stored))) == *stored
}

fn mask(digest: &Digest20, salt: &Salt, stored: &Digest20) -> Digest20 {
    let pad = Sha1::new().chain_update(&salt[..20]).chain_update(stored).finalize();
    std::array::from_fn(|at| digest[at] ^ pad[at])
}
