//! What a space, its indexes and a sequence are declared to be.

#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[repr(u8)]
// The order is stored on disk: add new types at the end.
pub enum FieldType {
    Any,
    Unsigned,
    String,
    Number,
    Double,
    Integer,
    Boolean,
    Varbinary,
    Scalar,
    Decimal,
    Uuid,
    Datetime,
    Interval,
    Array,
    Map,
}

impl FieldType {
    const NAMES: [(Self, &'static str); 18] = [
        (Self::Any, "any"),
        (Self::Unsigned, "unsigned"),
        (Self::String, "string"),
        (Self::Number, "number"),
        (Self::Double, "double"),
        (Self::Integer, "integer"),
        (Self::Boolean, "boolean"),
        (Self::Varbinary, "varbinary"),
        (Self::Scalar, "scalar"),
        (Self::Decimal, "decimal"),
        (Self::Uuid, "uuid"),
        (Self::Datetime, "datetime"),
        (Self::Interval, "interval"),
        (Self::Array, "array"),
        (Self::Map, "map"),
        (Self::Unsigned, "num"),
        (Self::String, "str"),
        (Self::Any, "*"),
    ];

    /// Takes any case, and Tarantool's old spellings.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES
            .iter()
            .find(|(_, known)| known.eq_ignore_ascii_case(name))
            .map(|(kind, _)| *kind)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldDef {
    pub name: String,
    pub kind: FieldType,
    pub nullable: bool,
    /// The size of an integer in the 2011 protocol: 1, 2, 4 or 8.
    pub legacy_bytes: Option<u8>,
}

impl FieldDef {
    pub fn new(name: impl Into<String>, kind: FieldType, nullable: bool) -> Self {
        Self { name: name.into(), kind, nullable, legacy_bytes: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct KeyPart {
    /// Counted from 0.
    pub field: u32,
    pub kind: FieldType,
    pub nullable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum IndexKind {
    Hash,
    Tree,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexDef {
    pub id: u32,
    pub name: String,
    pub kind: IndexKind,
    pub unique: bool,
    pub parts: Vec<KeyPart>,
}

/// Binds a sequence to one field of a space's primary key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutoIncrement {
    pub sequence: u32,
    pub field: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpaceDef {
    pub id: u32,
    pub name: String,
    pub owner: u32,
    /// The exact number of fields in every tuple, or 0 for any.
    pub field_count: u32,
    pub fields: Vec<FieldDef>,
    /// Its tuples are neither logged nor snapshotted.
    pub temporary: bool,
    /// Pins the space to this core, modulo the number of cores.
    pub core: Option<u32>,
    /// In order of id; the primary index has id 0.
    pub indexes: Vec<IndexDef>,
    pub auto_increment: Option<AutoIncrement>,
    /// The field, counted from 0, that says when a tuple expires.
    pub expires: Option<u32>,
    /// It drops little-used tuples when memory is short.
    pub evicts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SequenceDef {
    pub id: u32,
    pub name: String,
    pub owner: u32,
    pub step: i64,
    pub min: i64,
    pub max: i64,
    pub start: i64,
    pub cycle: bool,
}

/// The numbers of the iterators that a select can name.
pub mod iterator {
    pub const EQ: u32 = 0;
    pub const REQ: u32 = 1;
    pub const ALL: u32 = 2;
    pub const LT: u32 = 3;
    pub const LE: u32 = 4;
    pub const GE: u32 = 5;
    pub const GT: u32 = 6;
    /// Those from 7 up to this are for kinds of index that are not served.
    pub const KNOWN_MAX: u32 = 11;
}

#[inline]
pub fn is_system_space(id: u32) -> bool {
    (256..512).contains(&id)
}
