//! Making and reading cdata from Rust. The structs mirror those in `types.lua`.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use mlua::ffi::lua_State;
use roundhouse_formats::datetime::{Datetime, Interval, MonthEnd};
use roundhouse_formats::decimal::Decimal;
use uuid::Uuid;

use crate::{Outcome, Stack};

/// What `lua_type` says of a cdata.
pub const LUA_TCDATA: c_int = 10;

unsafe extern "C-unwind" {
    fn roundhouse_cdata_push(state: *mut lua_State, id: u32, size: u32) -> *mut u8;
    fn roundhouse_cdata_push_variable(state: *mut lua_State, id: u32, size: u32) -> *mut u8;
    fn roundhouse_cdata_get(state: *mut lua_State, at: c_int, id: &mut u32) -> *const u8;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Uint64,
    Int64,
    Pointer,
    Tuple,
    Decimal,
    Uuid,
    Datetime,
    Interval,
    Error,
    Double,
    Float,
    Bool,
    Int8,
    Int16,
    Int32,
    Uint8,
    Uint16,
    Uint32,
    Char,
}

const TYPES: [(Type, &CStr); 19] = [
    (Type::Uint64, c"uint64_t"),
    (Type::Int64, c"int64_t"),
    (Type::Pointer, c"void *"),
    (Type::Tuple, c"struct tuple"),
    (Type::Decimal, c"decimal_t"),
    (Type::Uuid, c"struct tt_uuid"),
    (Type::Datetime, c"struct datetime"),
    (Type::Interval, c"struct interval"),
    (Type::Error, c"struct error"),
    (Type::Double, c"double"),
    (Type::Float, c"float"),
    (Type::Bool, c"bool"),
    (Type::Int8, c"int8_t"),
    (Type::Int16, c"int16_t"),
    (Type::Int32, c"int32_t"),
    (Type::Uint8, c"uint8_t"),
    (Type::Uint16, c"uint16_t"),
    (Type::Uint32, c"uint32_t"),
    (Type::Char, c"const char"),
];

/// LuaJIT's number for each type. Every state declares them first, so all states agree.
static IDS: OnceLock<[u32; TYPES.len()]> = OnceLock::new();

/// Takes a function from a type's name to its number.
pub(crate) fn learn_ids(stack: Stack) -> Outcome {
    let ids = TYPES.map(|(_, name)| {
        stack.push_copy(1);
        stack.push_bytes(name.to_bytes());
        stack.call(1, 1);
        let id = stack.number(-1).expect("a type has a number") as u32;
        stack.pop(1);
        id
    });
    assert_eq!(*IDS.get_or_init(|| ids), ids, "every state numbers its types alike");
    Ok(0)
}

#[inline]
fn ids() -> &'static [u32] {
    IDS.get().expect("a state exists")
}

/// The type and contents of a cdata of one of the known types.
#[inline]
pub(crate) fn get(stack: Stack, at: c_int) -> Option<(Type, *const u8)> {
    if stack.kind(at) != LUA_TCDATA {
        return None;
    }
    let mut id = 0;
    // SAFETY: the value is a cdata.
    let contents = unsafe { roundhouse_cdata_get(stack.raw(), at, &mut id) };
    Some((TYPES[ids().iter().position(|known| *known == id)?].0, contents))
}

/// `T` must be laid out as `kind` is.
#[inline]
pub(crate) fn push_as<T>(stack: Stack, kind: Type, value: T) {
    let (id, size) = (ids()[kind as usize], size_of::<T>() as u32);
    // SAFETY: the new cdata has room for a `T`.
    unsafe { roundhouse_cdata_push(stack.raw(), id, size).cast::<T>().write_unaligned(value) }
}

/// Pushes a cdata of a variable-length type, for the caller to fill.
#[inline]
pub(crate) fn push_variable(stack: Stack, kind: Type, size: u32) -> *mut u8 {
    // SAFETY: it only allocates.
    unsafe { roundhouse_cdata_push_variable(stack.raw(), ids()[kind as usize], size) }
}

/// A Rust value that Lua holds as a cdata.
pub trait Cdata: Sized {
    const TYPE: Type;
    const DESCRIPTION: &str;
    /// Laid out as [`Self::TYPE`] is.
    type Layout;

    fn to_layout(self) -> Self::Layout;
    /// A program can write to the fields, so they may be out of range.
    fn from_layout(layout: Self::Layout) -> Option<Self>;

    fn push(self, stack: Stack) {
        push_as(stack, Self::TYPE, self.to_layout());
    }

    fn read(stack: Stack, at: c_int) -> Option<Self> {
        let (_, contents) = get(stack, at).filter(|(kind, _)| *kind == Self::TYPE)?;
        // SAFETY: the cdata is of the type that `Layout` mirrors.
        Self::from_layout(unsafe { contents.cast::<Self::Layout>().read_unaligned() })
    }

    fn argument(stack: Stack, at: c_int) -> Outcome<Self> {
        Self::read(stack, at).ok_or_else(|| stack.wrong_argument(at, Self::DESCRIPTION))
    }
}

const _: () = assert!(size_of::<Decimal>() == 32, "`decimal_t` holds a `Decimal`");

impl Cdata for Decimal {
    const TYPE: Type = Type::Decimal;
    const DESCRIPTION: &str = "a decimal";
    type Layout = Self;

    fn to_layout(self) -> Self {
        self
    }

    fn from_layout(layout: Self) -> Option<Self> {
        Some(layout)
    }
}

#[repr(C)]
pub struct UuidLayout(u32, u16, u16, [u8; 8]);

impl Cdata for Uuid {
    const TYPE: Type = Type::Uuid;
    const DESCRIPTION: &str = "a uuid";
    type Layout = UuidLayout;

    fn to_layout(self) -> UuidLayout {
        let (low, middle, high, rest) = self.as_fields();
        UuidLayout(low, middle, high, *rest)
    }

    fn from_layout(UuidLayout(low, middle, high, rest): UuidLayout) -> Option<Self> {
        Some(Self::from_fields(low, middle, high, &rest))
    }
}

#[repr(C)]
pub struct DatetimeLayout(f64, u32, i16, i16);

impl Cdata for Datetime {
    const TYPE: Type = Type::Datetime;
    const DESCRIPTION: &str = "a datetime";
    type Layout = DatetimeLayout;

    fn to_layout(self) -> DatetimeLayout {
        DatetimeLayout(self.seconds as f64, self.nanos, self.offset_minutes, self.zone)
    }

    fn from_layout(layout: DatetimeLayout) -> Option<Self> {
        let DatetimeLayout(seconds, nanos, offset_minutes, zone) = layout;
        Self { seconds: seconds as i64, nanos, offset_minutes, zone }.validated()
    }
}

impl Cdata for Interval {
    const TYPE: Type = Type::Interval;
    const DESCRIPTION: &str = "an interval";
    type Layout = [i32; 9];

    fn to_layout(self) -> [i32; 9] {
        std::array::from_fn(|at| self.amounts.get(at).map_or(self.month_end as i32, |n| *n as i32))
    }

    fn from_layout([amounts @ .., month_end]: [i32; 9]) -> Option<Self> {
        let rules = [MonthEnd::Spill, MonthEnd::Clamp, MonthEnd::Stick];
        Some(Self { amounts: amounts.map(i64::from), month_end: *rules.get(month_end as usize)? })
    }
}
