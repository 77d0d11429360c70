//! A volume without a mount: on the real disk with a folder for its bucket, and on the simulated
//! disk with a bucket in memory, where time costs nothing and the power can be cut.

mod bucket;
mod crashes;
mod data;
mod faults;
mod names;
mod rig;
mod shared;
mod upkeep;
mod writers;
