use uuid::{Builder, Uuid};

use super::digest::fill_randomly;
use crate::cdata::Cdata;
use crate::state::Module;
use crate::{Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"uuid",
    source: include_str!("uuid.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"new", |stack| {
                let mut bytes = [0; 16];
                fill_randomly(&mut bytes)?;
                give(stack, Some(Builder::from_random_bytes(bytes).into_uuid()))
            }),
            (c"fromstr", |stack| {
                let text = stack.bytes_argument(1)?;
                give(stack, Uuid::try_parse_ascii(text).ok().filter(|_| text.len() == 36))
            }),
            (c"frombin", |stack| {
                let read =
                    if is_big_endian(stack)? { Uuid::from_slice } else { Uuid::from_slice_le };
                let uuid = read(stack.bytes_argument(1)?).map_err(|_| "a uuid has 16 bytes")?;
                give(stack, Some(uuid))
            }),
            (c"str", |stack| stack.return_bytes(Uuid::argument(stack, 1)?.to_string())),
            (c"bin", |stack| {
                let uuid = Uuid::argument(stack, 1)?;
                let bytes =
                    if is_big_endian(stack)? { uuid.into_bytes() } else { uuid.to_bytes_le() };
                stack.return_bytes(bytes)
            }),
        ]);
    },
};

fn give(stack: Stack, uuid: Option<Uuid>) -> Outcome {
    uuid.map_or_else(|| stack.push_nil(), |uuid| uuid.push(stack));
    Ok(1)
}

fn is_big_endian(stack: Stack) -> Outcome<bool> {
    match stack.bytes(2) {
        None | Some(b"l" | b"h" | b"host") => Ok(false),
        Some(b"b" | b"n" | b"network") => Ok(true),
        _ => Err("the byte order must be 'l', 'b', 'h' or 'n'".into()),
    }
}
