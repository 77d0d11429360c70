//! Reads and writes. Each function takes a space's id, and most an index's id after it.

use std::ffi::c_int;

use mlua::ffi::LUA_TTABLE;
use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Pack, Reader};
use roundhouse_spaces::data::Data;

use super::{catalog, compiled, id_argument};
use crate::encode::{encode, encode_tuple, with_buffer};
use crate::runtime::with_access;
use crate::state::Module;
use crate::{Options, Outcome, Stack, tuple};

/// A count goes through this many tuples at a time.
const COUNTED_PER_PAGE: u32 = 512;

pub const MODULE: Module = Module {
    name: c"internal.box.data",
    source: include_str!("data.lua"),
    exports: |stack| {
        compiled::export(stack);
        stack.set_natives(&[
            (c"get", get),
            (c"select", select),
            (c"count", count),
            (c"sample", sample),
            (c"len", |stack| measure(stack, |access, space| access.count(space))),
            (c"bsize", |stack| measure(stack, |access, space| access.tuple_bytes(space))),
            (c"index_bsize", |stack| {
                let index = id_argument(stack, 2)?;
                measure(stack, |access, space| access.index_bytes(space, index))
            }),
            (c"insert", |stack| write(stack, kind::INSERT)),
            (c"replace", |stack| write(stack, kind::REPLACE)),
            (c"update", |stack| write(stack, kind::UPDATE)),
            (c"upsert", |stack| write(stack, kind::UPSERT)),
            (c"delete", |stack| write(stack, kind::DELETE)),
        ]);
    },
};

fn measure(
    stack: Stack,
    read: impl FnOnce(&roundhouse_store::Access, u32) -> roundhouse_formats::Result<u64>,
) -> Outcome {
    let space = id_argument(stack, 1)?;
    stack.return_number(with_access(|access| read(access, space))? as f64)
}

/// A key is a list of parts, one part alone, or nil for none.
#[inline]
fn encode_key(stack: Stack, at: c_int, out: &mut Vec<u8>) -> Outcome<()> {
    if stack.kind(at) == LUA_TTABLE || tuple::bytes(stack, at).is_some() {
        return encode_tuple(stack, at, out);
    }
    let start = out.len();
    encode(stack, at, &Options::DEFAULT, out.pack_array(1))?;
    if out[start + 1] == 0xc0 {
        out.truncate(start);
        out.pack_array(0);
    }
    Ok(())
}

/// (space, index, key)
fn get(stack: Stack) -> Outcome {
    let (space, index) = (id_argument(stack, 1)?, id_argument(stack, 2)?);
    with_buffer(|buffer| {
        encode_key(stack, 3, buffer)?;
        with_buffer(|out| {
            let keep = |tuple: Option<&[u8]>| out.extend_from_slice(tuple.unwrap_or_default());
            with_access(|access| access.get(space, index, buffer, keep))?;
            return_any(stack, out, space)
        })
    })
}

/// (space, index, seed)
fn sample(stack: Stack) -> Outcome {
    let (space, index) = (id_argument(stack, 1)?, id_argument(stack, 2)?);
    let seed = stack.number_argument(3)? as u64;
    with_buffer(|out| {
        with_access(|access| access.sample(space, index, seed, out))?;
        return_any(stack, out, space)
    })
}

/// Returns a tuple, or for no bytes no value.
#[inline]
fn return_any(stack: Stack, bytes: &[u8], space: u32) -> Outcome {
    if !bytes.is_empty() {
        tuple::push(stack, bytes, space);
    }
    Ok((!bytes.is_empty()).into())
}

/// Gives `work` the select that (space, index, key, iterator) describe, and a buffer.
fn with_range(
    stack: Stack,
    work: impl FnOnce(SpaceRequest<'_>, &mut Vec<u8>) -> Outcome,
) -> Outcome {
    let (space, index) = (id_argument(stack, 1)?, id_argument(stack, 2)?);
    let iterator = stack.number_argument(4)? as i64 as u32;
    with_buffer(|key| {
        encode_key(stack, 3, key)?;
        let request = SpaceRequest { space, index, key, iterator, ..Default::default() };
        with_buffer(|out| work(request, out))
    })
}

/// (space, index, key, iterator, offset, limit, after, whether to return a position too)
fn select(stack: Stack) -> Outcome {
    with_range(stack, |range, out| {
        let request = SpaceRequest {
            offset: stack.number_argument(5)? as u32,
            limit: stack.number_argument(6)? as u32,
            after_position: stack.bytes(7).unwrap_or_default(),
            after_tuple: tuple::bytes(stack, 7).unwrap_or_default(),
            fetch_position: stack.is_true(8),
            ..range
        };
        let found = with_access(|access| access.select(&request, out))?;
        let mut tuples = Reader::new(out);
        stack.push_table(found.count as usize, 0);
        for number in 1..=found.count {
            tuple::push(stack, tuples.value()?, request.space);
            stack.set_item(-2, number as c_int);
        }
        found.position.iter().for_each(|position| stack.push_bytes(position));
        Ok(1 + c_int::from(found.position.is_some()))
    })
}

/// (space, index, key, iterator)
fn count(stack: Stack) -> Outcome {
    with_range(stack, |range, out| {
        let (mut total, mut position) = (0.0, String::new());
        loop {
            let (limit, after_position) = (COUNTED_PER_PAGE, position.as_bytes());
            let page = SpaceRequest { limit, after_position, fetch_position: true, ..range };
            out.clear();
            let found = with_access(|access| access.select(&page, out))?;
            total += f64::from(found.count);
            match found.position {
                Some(next) if found.count == limit => position = next,
                _ => return stack.return_number(total),
            }
        }
    })
}

/// (space, index, key or tuple, operations)
#[inline(always)]
fn write(stack: Stack, request_kind: u64) -> Outcome {
    let (space, index) = (id_argument(stack, 1)?, id_argument(stack, 2)?);
    let by_key = matches!(request_kind, kind::UPDATE | kind::DELETE);
    with_buffer(|input| {
        if by_key {
            encode_key(stack, 3, input)?
        } else {
            encode_tuple(stack, 3, input)?
        }
        let first_bytes = input.len();
        if matches!(request_kind, kind::UPDATE | kind::UPSERT) {
            encode_tuple(stack, 4, input)?;
        }
        let (first, ops) = input.split_at(first_bytes);
        let (key, tuple) = if by_key { (first, &[][..]) } else { (&[][..], first) };
        let request =
            SpaceRequest { space, index, key, tuple, ops, index_base: 1, ..Default::default() };
        with_buffer(|out| {
            with_access(|access| access.write(request_kind, &request, out))?;
            if is_system_space(space) {
                catalog::refresh(stack);
            }
            return_any(stack, out, space)
        })
    })
}
