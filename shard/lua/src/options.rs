//! The settings that Tarantool's serializers share.

use std::ffi::c_int;

use crate::Stack;

/// Laid out as the struct in `serializer.lua`, which holds the Lua names.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Options {
    /// An array is too sparse when its last index exceeds both `sparse_safe` and this many times
    /// its number of items. With 0, none is.
    pub sparse_ratio: u32,
    pub sparse_safe: u32,
    pub encode_depth_max: u32,
    pub decode_depth_max: u32,
    /// Significant digits of a float in text.
    pub number_precision: u32,
    /// Whether an array that is too sparse becomes a map, or is refused.
    pub sparse_as_map: bool,
    pub deep_as_nil: bool,
    pub encode_invalid_numbers: bool,
    pub decode_invalid_numbers: bool,
    /// Whether `__serialize` is obeyed.
    pub load_metatables: bool,
    /// Whether a decoded table remembers that it was an array or a map.
    pub save_metatables: bool,
    pub use_tostring: bool,
    pub invalid_as_nil: bool,
    /// Whether an error object becomes the error extension, or its message.
    pub error_as_extension: bool,
}

impl Options {
    pub const DEFAULT: Self = Self {
        sparse_ratio: 2,
        sparse_safe: 10,
        encode_depth_max: 128,
        decode_depth_max: 128,
        number_precision: 14,
        sparse_as_map: true,
        deep_as_nil: false,
        encode_invalid_numbers: true,
        decode_invalid_numbers: true,
        load_metatables: true,
        save_metatables: true,
        use_tostring: false,
        invalid_as_nil: false,
        error_as_extension: true,
    };

    /// Reads the struct that `serializer.lua` passes.
    pub(crate) fn argument(stack: Stack, at: c_int) -> Self {
        // SAFETY: only the serializers' shims can reach the functions that call this.
        unsafe { *(stack.address(at) as *const Self) }
    }
}
