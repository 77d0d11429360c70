//! Measurements and their presentation. Nothing here knows the services that are measured.

pub mod latency;
pub mod report;
mod text;
