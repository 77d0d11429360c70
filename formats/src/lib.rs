//! Bytes to values and back. Nothing here touches a socket, a file or a clock.

pub mod datetime;

pub mod decimal;

pub mod config;

pub mod definition;

pub mod error;

pub mod error_stack;

pub mod fuse;

pub mod inputs;

pub mod iproto;

pub mod legacy;

pub mod memcached;

pub mod msgpack;

mod number;

pub mod replication;

pub mod scalar;

pub mod scribe;
pub mod search;

pub mod stored;
pub mod thrift;
pub mod update;

pub use error::{Code, Error, Result};
