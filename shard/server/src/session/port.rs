//! The ports of memcached and of the 2011 protocol, which have no login.

use std::sync::Arc;

use roundhouse_formats::config::{Address, Networks};

use super::stats::Statistics;

#[derive(Clone)]
pub struct FrontPort {
    pub address: Address,
    pub allow: Networks,
    pub front: Front,
}

/// What its connections speak.
#[derive(Clone)]
pub enum Front {
    Memcached(Arc<Statistics>),
    /// With the name of the user that they act as.
    Legacy(Arc<str>),
}

impl Front {
    pub fn memcached(value_bytes_max: usize) -> Self {
        Self::Memcached(Statistics::new(value_bytes_max).into())
    }

    /// As in the line `listening NAME ADDRESS`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Memcached(_) => "memcached",
            Self::Legacy(_) => "legacy",
        }
    }
}
