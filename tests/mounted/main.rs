//! Rigs that mount file systems, and so need root, `/dev/fuse`, loop devices and `mkfs.ext4`.

#[path = "../support/mod.rs"]
mod support;

mod ext4;
mod full;
mod logs;
mod power_cut;
mod volatile;
mod volume;
