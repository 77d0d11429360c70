//! The password that `admin` gets when a store is made.

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use roundhouse_formats::iproto::greeting::{self, AUTH_METHOD};
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::{msgpack, tuple};
use roundhouse_io::{At, Fault};
use roundhouse_spaces::schema::Schema;

/// Saves a password made from `random` where only this user can read it, and returns it.
pub fn generate(data: &Path, random: u128) -> Result<String, Fault> {
    let (path, password) = (data.join("admin.password"), format!("{random:032x}"));
    let mut file = fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&path)
        .at("create", &path)?;
    // It must be durable before the store demands it.
    writeln!(file, "{password}").and_then(|()| file.sync_all()).at("write", &path)?;
    fs::File::open(data).and_then(|dir| dir.sync_all()).at("sync", data)?;
    tracing::info!("the password of admin is in {}", path.display());
    Ok(password)
}

pub fn is_admins(schema: &Schema, password: &str) -> bool {
    user_with(schema, b"admin", password.as_bytes()).is_some()
}

/// The id of the user with this name, if this is its password.
pub fn user_with(schema: &Schema, name: &[u8], password: &[u8]) -> Option<u32> {
    let salt = [0; 32];
    let arguments = msgpack::encode(&tuple![AUTH_METHOD, &greeting::scramble(password, &salt)[..]]);
    schema.authenticate(&salt, &NamedRequest { name, arguments: &arguments }).ok()
}
