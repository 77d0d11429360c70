//! The data API that procedures and SQL statements run against.

use roundhouse_formats::Result;
use roundhouse_formats::iproto::request::SpaceRequest;

use crate::schema::Schema;

/// What a select found, beside the tuples.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub count: u32,
    /// Where the next page starts, if the request asked for that and found a tuple.
    pub position: Option<String>,
}

/// A point in a transaction that it can go back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Savepoint {
    pub transaction: u64,
    pub writes: usize,
}

/// All spaces as one user sees them, wherever they live. Each call checks that user's rights.
///
/// Calls block their caller, but not its core. Between two yields nothing else changes a space that
/// the caller has touched; only a commit and a schema change yield.
pub trait Data {
    fn user(&self) -> u32;

    /// Changes whenever [`schema`](Self::schema) does.
    fn schema_version(&self) -> u32;

    fn schema(&self) -> Schema;

    /// Appends the selected tuples to `out`, back to back.
    fn select(&self, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<Found>;

    /// Runs an insert, replace, update, upsert or delete, with the space's triggers, and appends
    /// the tuple that it returns, if any, to `out`. A write that fails undoes only itself. Outside
    /// a transaction it commits. A write to a system space changes the schema, which no rollback
    /// undoes. So that is refused in a transaction that has written, or is interactive.
    fn write(&self, kind: u64, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<()>;

    /// The number of tuples in a space.
    fn count(&self, space: u32) -> Result<u64>;

    fn in_transaction(&self) -> bool;

    fn begin(&self) -> Result<()>;

    /// Returns once the transaction is durable. After an error it is rolled back.
    fn commit(&self) -> Result<()>;

    fn rollback(&self);

    fn savepoint(&self) -> Result<Savepoint>;

    fn rollback_to(&self, savepoint: Savepoint) -> Result<()>;
}
