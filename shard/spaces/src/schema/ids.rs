//! The numbers of built-in spaces, users and roles, which are Tarantool's.

pub const SCHEMA: u32 = 272;
pub const COLLATION: u32 = 276;
pub const VCOLLATION: u32 = 277;
pub const SPACE: u32 = 280;
pub const VSPACE: u32 = 281;
pub const SEQUENCE: u32 = 284;
pub const SEQUENCE_DATA: u32 = 285;
pub const VSEQUENCE: u32 = 286;
pub const INDEX: u32 = 288;
pub const VINDEX: u32 = 289;
pub const FUNC: u32 = 296;
pub const VFUNC: u32 = 297;
pub const USER: u32 = 304;
pub const VUSER: u32 = 305;
pub const PRIV: u32 = 312;
pub const VPRIV: u32 = 313;
pub const TRUNCATE: u32 = 330;
pub const SPACE_SEQUENCE: u32 = 340;
pub const VSPACE_SEQUENCE: u32 = 341;
pub const FIRST_USER_SPACE: u32 = 512;

pub const GUEST: u32 = 0;
pub const ADMIN: u32 = 1;
pub const PUBLIC: u32 = 2;
pub const REPLICATION: u32 = 3;
pub const SUPER: u32 = 31;
pub const FIRST_USER: u32 = 32;

pub const COLLATION_NONE: u32 = 0;
pub const COLLATION_BINARY: u32 = 3;
