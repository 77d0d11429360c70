//! SQL over spaces. `syntax` reads a statement, `plan` resolves it against a schema, and `run`
//! carries the plan out through the data API.

mod aggregate;
mod expr;
mod functions;
mod limits;
mod operators;
mod plan;
mod run;
mod statements;
mod syntax;
mod value;

pub use roundhouse_formats::iproto::sql::Source;
pub use statements::Statements;

fn unsupported<T>(what: impl std::fmt::Display) -> roundhouse_formats::Result<T> {
    roundhouse_formats::refuse!(UNSUPPORTED, "Roundhouse's SQL does not support {what}")
}
