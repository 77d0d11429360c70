//! Measurements and their presentation. Nothing here knows the services that are measured.

pub mod compare;
pub mod distribution;
mod histogram_log;
pub mod latency;
pub mod monitor;
pub mod report;
mod text;
pub mod timeline;
pub mod trace;
pub mod web;
