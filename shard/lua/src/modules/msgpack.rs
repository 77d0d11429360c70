use roundhouse_formats::msgpack::Reader;

use crate::decode::decode;
use crate::encode::{encode, with_buffer};
use crate::state::Module;
use crate::{Options, Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"msgpack",
    source: include_str!("msgpack.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"encode", |stack| {
                with_buffer(|out| {
                    encode(stack, 2, &Options::argument(stack, 1), out)?;
                    stack.return_bytes(out)
                })
            }),
            (c"decode", |stack| {
                read(stack, |reader| decode(stack, reader, &Options::argument(stack, 1)))
            }),
            (c"array_header", |stack| {
                read(stack, |reader| stack.return_number(reader.array()?).map(drop))
            }),
            (c"map_header", |stack| {
                read(stack, |reader| stack.return_number(reader.map()?).map(drop))
            }),
        ]);
    },
};

/// Takes options, then a string and a position in it, or a pointer and a size. Returns what `push`
/// pushed and the number of bytes that it read.
fn read(stack: Stack, push: impl FnOnce(&mut Reader) -> Outcome<()>) -> Outcome {
    let number = stack.number_argument(3)? as usize;
    let input = match stack.bytes(2) {
        Some(text) => text.get(number.wrapping_sub(1)..).ok_or("the position is out of bounds")?,
        // SAFETY: the shim passes a `const char *` that is not null, and its caller vouches for the
        // memory, as with any use of the FFI.
        None => unsafe { std::slice::from_raw_parts(*(stack.address(2) as *const _), number) },
    };
    let mut reader = Reader::new(input);
    push(&mut reader)?;
    stack.push_number((input.len() - reader.rest().len()) as f64);
    Ok(2)
}
