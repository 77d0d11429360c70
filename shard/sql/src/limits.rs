//! The bounds on a statement, which docs/sql.md lists.

use roundhouse_formats::{Result, refuse};

pub const TEXT_BYTES_MAX: usize = 1 << 20;
/// The parser recurses for each level, with large frames.
pub const NESTING_MAX: usize = 32;
/// Tokens on the way to any one token, leaving out other items of lists. This bounds the height of
/// the parser's tree, which is dropped recursively.
pub const PATH_TOKENS_MAX: usize = 2000;
pub const DEPTH_MAX: usize = 200;
/// Counted after aliases and `*` are expanded.
pub const NODES_MAX: usize = 1 << 19;
pub const COLUMNS_MAX: usize = 2000;
pub const PARAMETERS_MAX: usize = 65_000;
pub const VALUE_BYTES_MAX: usize = 16 << 20;
pub const PATTERN_BYTES_MAX: usize = 5000;
pub const WORKING_BYTES_MAX: usize = 128 << 20;
pub const SAVEPOINTS_MAX: usize = 1000;
pub const PREPARED_BYTES_MAX: usize = 32 << 20;
pub const CACHED_BYTES_MAX: usize = 8 << 20;

pub fn check(what: &str, count: usize, max: usize) -> Result<()> {
    if count > max {
        refuse!(SQL_PARSER_LIMIT, "The {what} is over the limit of {max}");
    }
    Ok(())
}

pub fn check_value(bytes: usize) -> Result<()> {
    if bytes > VALUE_BYTES_MAX {
        refuse!(SQL_EXECUTE, "A value would be over the limit of {VALUE_BYTES_MAX} bytes");
    }
    Ok(())
}

/// The memory that a statement holds: its result, and what it sorts, groups or is about to change.
#[derive(Default)]
pub struct Budget(usize);

impl Budget {
    #[inline]
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.0 += bytes;
        if self.0 > WORKING_BYTES_MAX {
            refuse!(SQL_EXECUTE, "The statement needs over {WORKING_BYTES_MAX} bytes: narrow it");
        }
        Ok(())
    }

    pub fn refund(&mut self, bytes: usize) {
        self.0 -= bytes;
    }
}
