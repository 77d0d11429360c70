//! Tuples in Lua. Each is a cdata that holds a copy of its bytes, so it needs no finalizer and
//! compiled code can make and read one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::rc::Rc;

use mlua::ffi;
use roundhouse_formats::definition::FieldDef;
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_formats::update::path::{Path, Step};
use roundhouse_formats::update::{update, upsert};

use crate::cdata::{self, Type};
use crate::decode::{self, NUMBER_LIMIT};
use crate::encode::{encode, encode_rest, encode_tuple, with_buffer};
use crate::state::Module;
use crate::{Options, Outcome, Stack};

/// The format of a tuple whose fields have no names. No space can have this id.
pub const NO_FORMAT: u32 = 256;

pub(crate) const MODULE: Module = Module {
    name: c"internal.tuple",
    source: include_str!("tuple.lua"),
    exports: |stack| {
        stack.set_pointer(c"peek", peek as *const ());
        stack.set_pointer(c"count", count as *const ());
        stack.set_natives(&[
            (c"new", new),
            (c"fields", fields),
            (c"totable", totable),
            (c"by_path", by_path),
            (c"transform", transform),
            (c"update", |stack| apply(stack, update)),
            (c"upsert", |stack| apply(stack, upsert)),
            (c"tostring", |stack| {
                argument(stack)?;
                stack.set_top(1);
                crate::modules::yaml::one_line(stack)
            }),
        ]);
    },
};

/// What precedes the bytes in a `struct tuple`.
#[repr(C)]
struct Head {
    size: u32,
    format: u32,
}

thread_local!(static FORMATS: RefCell<BTreeMap<u32, Rc<[FieldDef]>>> = const {
    RefCell::new(BTreeMap::new())
});

/// Names the fields of every tuple of this format, those that exist already too. With no fields,
/// the format is forgotten.
pub fn set_format(stack: Stack, format: u32, fields: &[FieldDef]) {
    stack.push_registered(c"roundhouse.formats");
    if fields.is_empty() {
        FORMATS.with_borrow_mut(|formats| formats.remove(&format));
        stack.push_nil();
    } else {
        FORMATS.with_borrow_mut(|formats| formats.insert(format, fields.into()));
        stack.push_table(0, fields.len());
    }
    for (number, field) in (1..).zip(fields).filter(|(_, field)| !field.name.is_empty()) {
        stack.push_bytes(&field.name);
        stack.push_number(number.into());
        stack.raw_set(-3);
    }
    stack.set_item(-2, format as c_int);
    stack.pop(1);
}

fn format_fields(format: u32) -> Rc<[FieldDef]> {
    FORMATS.with_borrow(|formats| formats.get(&format).cloned()).unwrap_or_default()
}

/// Pushes a tuple that holds a copy of `bytes`, which are a MessagePack array.
#[inline]
pub fn push(stack: Stack, bytes: &[u8], format: u32) {
    let size = bytes.len() as u32;
    let head = cdata::push_variable(stack, Type::Tuple, size_of::<Head>() as u32 + size);
    // SAFETY: the cdata is aligned, and has room for the head and the bytes.
    unsafe {
        head.cast::<Head>().write(Head { size, format });
        head.add(size_of::<Head>()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    }
}

/// The MessagePack of a tuple, which lasts as long as Lua refers to it.
#[inline]
pub fn bytes<'a>(stack: Stack, at: c_int) -> Option<&'a [u8]> {
    read(stack, at).map(|(_, bytes)| bytes)
}

#[inline]
fn read<'a>(stack: Stack, at: c_int) -> Option<(u32, &'a [u8])> {
    let (_, head) = cdata::get(stack, at).filter(|(kind, _)| *kind == Type::Tuple)?;
    // SAFETY: the cdata is a tuple.
    Some(unsafe { contents(head.cast()) })
}

/// # Safety
/// `head` must be that of a live tuple.
#[inline(always)]
unsafe fn contents<'a>(head: *const Head) -> (u32, &'a [u8]) {
    // SAFETY: `size` bytes follow the head.
    unsafe {
        ((*head).format, std::slice::from_raw_parts(head.add(1).cast(), (*head).size as usize))
    }
}

fn argument<'a>(stack: Stack) -> Outcome<(u32, &'a [u8])> {
    read(stack, 1).ok_or_else(|| stack.wrong_argument(1, "a tuple"))
}

/// What [`peek`] found. `tuple.lua` knows these numbers.
#[repr(i32)]
enum Found {
    Number,
    Text,
    Nothing,
    Null,
    False,
    True,
    Other,
}

/// A number, or where a string lies among the tuple's bytes.
#[repr(C)]
struct Peeked {
    number: f64,
    offset: u32,
    len: u32,
}

/// Reads the field at `position`, from 0, as far as that needs no Lua state.
unsafe extern "C" fn peek(head: *const Head, position: i32, out: &mut Peeked) -> Found {
    // SAFETY: the FFI checks the argument's type.
    let (_, bytes) = unsafe { contents(head) };
    let mut reader = Reader::new(bytes);
    if !reader.array().is_ok_and(|count| (position as u32) < count)
        || (0..position).any(|_| reader.step().is_err())
    {
        return Found::Nothing;
    }
    out.number = match reader.token() {
        Ok(Token::Uint(value)) if value < NUMBER_LIMIT as u64 => value as i64 as f64,
        Ok(Token::Negative(value)) if value > -NUMBER_LIMIT => value as f64,
        Ok(Token::F32(value)) if !value.is_nan() => value.into(),
        // Some NaNs would be taken for tagged Lua values.
        Ok(Token::F64(value)) if !value.is_nan() => value,
        Ok(Token::Str(text) | Token::Bin(text)) => {
            out.offset = (bytes.len() - reader.rest().len() - text.len()) as u32;
            out.len = text.len() as u32;
            return Found::Text;
        }
        Ok(Token::Nil) => return Found::Null,
        Ok(Token::Bool(false)) => return Found::False,
        Ok(Token::Bool(true)) => return Found::True,
        _ => return Found::Other,
    };
    Found::Number
}

unsafe extern "C" fn count(head: *const Head) -> i32 {
    // SAFETY: the FFI checks the argument's type.
    Reader::new(unsafe { contents(head) }.1).array().unwrap_or(0) as i32
}

/// Returns the tuple that `fill` writes.
fn build(stack: Stack, format: u32, fill: impl FnOnce(&mut Vec<u8>) -> Outcome<()>) -> Outcome {
    with_buffer(|out| {
        fill(out)?;
        push(stack, out, format);
        Ok(1)
    })
}

fn new(stack: Stack) -> Outcome {
    let is_whole =
        stack.top() == 1 && (stack.kind(1) == ffi::LUA_TTABLE || read(stack, 1).is_some());
    build(stack, NO_FORMAT, |out| match is_whole {
        true => encode_tuple(stack, 1, out),
        false => encode_rest(stack, 1, &Options::DEFAULT, out),
    })
}

/// A reader at the field that argument 2 numbers, and the count up to that of argument 3.
fn range<'a>(stack: Stack) -> Outcome<(Reader<'a>, u32)> {
    let mut reader = Reader::new(argument(stack)?.1);
    let count = reader.array()?;
    let bound = |at, default| match stack.is_nil(at) {
        true => Ok(default),
        false => stack.number_argument(at).map(|number| number as u32),
    };
    let skipped = bound(2, 1)?.checked_sub(1).ok_or("fields are numbered from 1")?.min(count);
    reader.skip(skipped.into())?;
    Ok((reader, bound(3, count)?.min(count).saturating_sub(skipped)))
}

fn fields(stack: Stack) -> Outcome {
    let (mut reader, count) = range(stack)?;
    stack.reserve(count as usize)?;
    (0..count).try_for_each(|_| decode::decode(stack, &mut reader, &Options::DEFAULT))?;
    Ok(count as c_int)
}

fn totable(stack: Stack) -> Outcome {
    let (mut reader, count) = range(stack)?;
    decode::open_table(stack, false, count as usize, &Options::DEFAULT, 0)?;
    for item in 1..=count {
        decode::decode(stack, &mut reader, &Options::DEFAULT)?;
        stack.set_item(-2, item as c_int);
    }
    Ok(1)
}

fn by_path(stack: Stack) -> Outcome {
    let (format, bytes) = argument(stack)?;
    let found = Path::start(stack.bytes_argument(2)?).ok().and_then(|(mut first, rest)| {
        if let Step::Key(name) = first {
            let at =
                format_fields(format).iter().position(|field| field.name.as_bytes() == name)?;
            first = Step::Index(at as u64);
        }
        rest.follow(first.descend(bytes)?)
    });
    let Some(value) = found else { return Ok(0) };
    decode::decode(stack, &mut Reader::new(value), &Options::DEFAULT).map(|()| 1)
}

/// Removes some fields and puts the remaining arguments in their place.
fn transform(stack: Stack) -> Outcome {
    let mut reader = Reader::new(argument(stack)?.1);
    let count = i64::from(reader.array()?);
    let kept = match stack.number_argument(2)? as i64 {
        start @ 1.. => (start - 1).min(count),
        start @ ..=-1 if start >= -count => count + start,
        _ => return Err("transform: the tuple has no such field".into()),
    };
    let removed = match stack.number_argument(3)? as i64 {
        ..0 => return Err("transform: the number of fields to remove is negative".into()),
        removed => removed.min(count - kept),
    };
    let all = reader.rest();
    reader.skip(kept as u64)?;
    let before = &all[..all.len() - reader.rest().len()];
    reader.skip(removed as u64)?;
    let top = stack.top();
    build(stack, NO_FORMAT, |out| {
        out.pack_array((count - removed + i64::from(top - 3)) as u32).pack_raw(before);
        (4..=top).try_for_each(|at| encode(stack, at, &Options::DEFAULT, out))?;
        out.pack_raw(reader.rest());
        Ok(())
    })
}

fn apply(
    stack: Stack,
    change: fn(&[u8], &[u8], u32, &[FieldDef], &mut Vec<u8>) -> roundhouse_formats::Result<()>,
) -> Outcome {
    let (format, bytes) = argument(stack)?;
    let mut operations = Vec::new();
    encode_tuple(stack, 2, &mut operations)?;
    build(stack, format, |out| Ok(change(bytes, &operations, 1, &format_fields(format), out)?))
}
