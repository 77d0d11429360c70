//! What runs on a core and passes between cores, whatever the messages mean.

mod fibers;
mod mailbox;
mod tasks;

pub use fibers::{Fiber, Fibers, Yielding};
pub use mailbox::{Address, Mailbox};
pub use tasks::Tasks;
