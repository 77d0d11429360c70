//! What a search asks of a message, and the terms by which an index can rule messages out.

mod filter;
mod terms;

pub use filter::{Conditions, Filter};
pub use terms::{Term, message_terms};

/// Whether a category's name fits a pattern, in which `*` stands for any bytes.
pub fn fits(pattern: &[u8], name: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let Some(rest) = pieces.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    let after =
        |rest: &'_ [u8], piece: &[u8]| Some(memchr::memmem::find(rest, piece)? + piece.len());
    let found = pieces.try_fold(rest, |rest, piece| Some(&rest[after(rest, piece)?..]));
    found.is_some_and(|rest| rest.ends_with(last))
}
