//! Seeded properties of values, updates and the wire format, against `rmpv` and naive models.

mod fronts;
mod generate;
mod inputs;
mod iproto;
mod msgpack;
mod replication;
mod scalar;
mod scribe;
mod search;
mod stored_logs;
mod update;
mod update_model;
