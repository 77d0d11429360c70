//! What runs on a core and passes between cores, whatever the messages mean.

mod mailbox;
mod tasks;

pub use mailbox::{Address, Mailbox};
pub use tasks::Tasks;
