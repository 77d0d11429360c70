//! Log traffic: its lines, its senders, and the check of what a server kept.

mod flood;
mod http;
mod lines;

pub use flood::{Flood, category_name, send_plain};
pub use http::{Dialect, Http};
pub use lines::{LINE_BYTES, Lines, Tally};
