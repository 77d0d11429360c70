//! Everything that talks to the kernel. Nothing here knows what a stored record means.

pub mod client;
