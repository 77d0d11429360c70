//! An error and its causes, as IPROTO's replies and the error extension carry them.

use crate::error::{CHAIN_MAX, Details};
use crate::msgpack::{Malformed, Pack, Reader};
use crate::{Code, Error};

pub const EXTENSION: i8 = 3;

const STACK: u64 = 0;
const CLASS: u64 = 0;
const FILE: u64 = 1;
const LINE: u64 = 2;
const MESSAGE: u64 = 3;
const ERRNO: u64 = 4;
const CODE: u64 = 5;
const FIELDS: u64 = 6;
const CUSTOM_TYPE: &str = "custom_type";
/// Clients insist on a file and a line, so the first line of this stands for none.
const NO_FILE: &str = "roundhouse";

pub fn pack(error: &Error, out: &mut Vec<u8>) {
    out.pack_map(1).pack_uint(STACK).pack_array(error.chain().count() as u32);
    for details in error.chain() {
        let (file, line) =
            details.place.as_ref().map_or((NO_FILE, 1), |(file, line)| (file, *line));
        let fields = details.payload.len() as u32 + u32::from(details.custom_type.is_some());
        out.pack_map(6 + fields.min(1));
        out.pack_uint(CLASS).pack_str(details.class());
        out.pack_uint(FILE).pack_str(file).pack_uint(LINE).pack_uint(line.into());
        out.pack_uint(MESSAGE).pack_str(&details.message);
        out.pack_uint(ERRNO).pack_uint(details.errno.into());
        out.pack_uint(CODE).pack_uint(details.code.0.into());
        if fields > 0 {
            out.pack_uint(FIELDS).pack_map(fields);
        }
        if let Some(name) = &details.custom_type {
            out.pack_str(CUSTOM_TYPE).pack_str(name);
        }
        for (name, value) in &details.payload {
            out.pack_str(name).pack_str(value);
        }
    }
}

pub fn decode(bytes: &[u8]) -> Result<Error, Malformed> {
    let mut reader = Reader::new(bytes);
    let mut chain = Vec::new();
    for _ in 0..reader.map()? {
        if reader.uint()? != STACK {
            reader.skip(1)?;
            continue;
        }
        let mut stack = Reader::new(reader.value()?);
        chain = (0..stack.array()?.min(CHAIN_MAX as u32))
            .map(|_| decode_one(&mut stack))
            .collect::<Result<_, _>>()?;
    }
    Error::from_chain(chain).ok_or(Malformed::Truncated)
}

fn decode_one(reader: &mut Reader) -> Result<Details, Malformed> {
    fn text(reader: &mut Reader) -> Result<String, Malformed> {
        Ok(String::from_utf8_lossy(reader.str()?).into())
    }
    let (mut details, mut file, mut line) = (Details::default(), None, 0);
    for _ in 0..reader.map()? {
        match reader.uint()? {
            CLASS => details.set_class(text(reader)?),
            FILE => file = Some(text(reader)?).filter(|file| file != NO_FILE),
            LINE => line = reader.uint()? as u32,
            MESSAGE => details.message = text(reader)?,
            ERRNO => details.errno = reader.uint()? as u32,
            CODE => details.code = Code(reader.uint()? as u32),
            FIELDS => {
                for _ in 0..reader.map()? {
                    match (text(reader)?, text(&mut Reader::new(reader.value()?))) {
                        (name, value) if name == CUSTOM_TYPE => details.custom_type = Some(value?),
                        (name, Ok(value)) => details.payload.push((name, value)),
                        // Only texts are kept.
                        (_, Err(_)) => {}
                    }
                }
            }
            _ => reader.skip(1)?,
        }
    }
    Ok(Details { place: file.map(|file| (file, line)), ..details })
}
