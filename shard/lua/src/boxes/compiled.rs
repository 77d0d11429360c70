//! Reads that compiled Lua makes through the FFI. Each gives up, with [`USE_NATIVE`], on anything
//! that needs the Lua state or another stack: an error, or a space that is on another core.

use std::cell::RefCell;

use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_spaces::data::Data;
use roundhouse_store::Access;

use crate::Stack;
use crate::encode::pack_token;
use crate::runtime::with_access;
use crate::value::number_token;

const USE_NATIVE: i32 = -1;
const KEPT_BYTES_MAX: usize = 1 << 20;

struct Buffers {
    key: Vec<u8>,
    found: Vec<u8>,
    /// How many bytes of `found` Lua has taken.
    taken: usize,
}

thread_local!(static BUFFERS: RefCell<Buffers> = const {
    RefCell::new(Buffers { key: Vec::new(), found: Vec::new(), taken: 0 })
});

pub fn export(stack: Stack) {
    stack.set_pointer(c"key_start", key_start as *const ());
    stack.set_pointer(c"key_number", key_number as *const ());
    stack.set_pointer(c"key_string", key_string as *const ());
    stack.set_pointer(c"key_packed", key_packed as *const ());
    stack.set_pointer(c"get_compiled", get as *const ());
    stack.set_pointer(c"select_compiled", select as *const ());
    stack.set_pointer(c"next_size", next_size as *const ());
    stack.set_pointer(c"take", take as *const ());
}

extern "C" fn key_start(parts: i32) {
    BUFFERS.with_borrow_mut(|Buffers { key, .. }| {
        key.clear();
        key.pack_array(parts as u32);
    });
}

extern "C" fn key_number(value: f64) {
    BUFFERS.with_borrow_mut(|buffers| pack_token(number_token(value), &mut buffers.key));
}

unsafe extern "C" fn key_string(start: *const u8, len: u32) {
    // SAFETY: the shim passes a string and its length.
    let text = unsafe { std::slice::from_raw_parts(start, len as usize) };
    BUFFERS.with_borrow_mut(|buffers| pack_token(Token::Str(text), &mut buffers.key));
}

unsafe extern "C" fn key_packed(start: *const u8, len: u32) {
    // SAFETY: the shim passes a tuple's bytes and their length.
    let packed = unsafe { std::slice::from_raw_parts(start, len as usize) };
    BUFFERS.with_borrow_mut(|buffers| packed.clone_into(&mut buffers.key));
}

/// Runs `work` with the key and an empty output.
#[inline(always)]
fn read(
    space: u32,
    work: impl FnOnce(&Access, &[u8], &mut Vec<u8>) -> roundhouse_formats::Result<i32>,
) -> i32 {
    BUFFERS.with_borrow_mut(|Buffers { key, found, taken }| {
        found.clear();
        *taken = 0;
        let count = with_access(|access| match access.reads_at_once(space) {
            true => work(access, key, found),
            false => Ok(USE_NATIVE),
        });
        count.unwrap_or(USE_NATIVE)
    })
}

/// Returns the size of the tuple, or 0.
extern "C" fn get(space: u32, index: u32) -> i32 {
    read(space, |access, key, out| {
        access.get(space, index, key, |tuple| {
            out.extend_from_slice(tuple.unwrap_or_default());
            out.len() as i32
        })
    })
}

/// Returns the number of tuples. `after` is a tuple, or empty.
unsafe extern "C" fn select(
    space: u32,
    index: u32,
    iterator: u32,
    offset: f64,
    limit: f64,
    after: *const u8,
    after_size: u32,
) -> i32 {
    // SAFETY: the shim passes a tuple's bytes, or an empty string, and their length.
    let after_tuple = unsafe { std::slice::from_raw_parts(after, after_size as usize) };
    let (offset, limit) = (offset as u32, limit as u32);
    let request =
        SpaceRequest { space, index, iterator, offset, limit, after_tuple, ..Default::default() };
    read(space, |access, key, out| {
        Ok(access.select(&SpaceRequest { key, ..request }, out)?.count as i32)
    })
}

extern "C" fn next_size() -> i32 {
    BUFFERS.with_borrow(|Buffers { found, taken, .. }| {
        Reader::new(&found[*taken..]).value().map_or(0, |tuple| tuple.len() as i32)
    })
}

/// Copies out the next tuple. The sizes differ only if a finalizer has made a read meanwhile, in
/// which case the shim starts over.
unsafe extern "C" fn take(target: *mut u8, size: u32) {
    BUFFERS.with_borrow_mut(|Buffers { key, found, taken }| {
        let Some(tuple) = found[*taken..].get(..size as usize) else { return };
        // SAFETY: the shim passes the bytes of a new tuple of this size.
        unsafe { target.copy_from_nonoverlapping(tuple.as_ptr(), tuple.len()) };
        *taken += tuple.len();
        if *taken == found.len() && key.capacity() + found.capacity() > KEPT_BYTES_MAX {
            (*key, *found, *taken) = Default::default();
        }
    });
}
