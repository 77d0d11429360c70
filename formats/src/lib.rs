//! Bytes to values and back. Nothing here touches a socket, a file or a clock.

pub mod definition;

pub mod error;

pub mod iproto;

pub mod msgpack;

pub use error::{Code, Error, Result};
