//! Spaces in memory, and the schema that describes them. Nothing here does I/O.

pub mod schema;
