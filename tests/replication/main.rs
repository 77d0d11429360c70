//! Replica sets without etcd, through the built binary. `tests/failover` has those with it.

#[path = "../support/mod.rs"]
mod support;

mod following;
mod logs;
mod node;
mod promotion;
mod refusals;
