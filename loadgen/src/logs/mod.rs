//! Log traffic: its lines, its senders, and the check of what a server kept.

mod flood;
mod lines;

pub use flood::{Flood, category_name, send_plain};
pub use lines::{LINE_BYTES, Lines, Tally};
