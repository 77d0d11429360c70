//! The log protocols other than Scribe's. Each decoder turns bytes into categories and messages.

pub mod bulk;
pub mod frames;
pub mod http;
pub mod otlp;
pub mod syslog;

/// Takes a category and a message. An error ends the decoding.
pub trait Sink: FnMut(&[u8], &[u8]) -> Result<(), Rejection> {}

impl<F: FnMut(&[u8], &[u8]) -> Result<(), Rejection>> Sink for F {}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Malformed(String),
    #[error("{what} is above the limit of {limit} bytes")]
    TooLarge { what: &'static str, limit: usize },
}

fn malformed(cause: impl ToString) -> Rejection {
    Rejection::Malformed(cause.to_string())
}

const BOM: &[u8] = "\u{feff}".as_bytes();

fn without_carriage_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Appends a JSON string. Bytes that are not UTF-8 become U+FFFD.
#[inline]
fn put_json_string(out: &mut Vec<u8>, text: &[u8]) {
    let is_plain = |byte: u8| (0x20..0x80).contains(&byte) & (byte != b'"') & (byte != b'\\');
    // With no early exit, this is vectorised.
    if text.iter().fold(true, |all, &byte| all & is_plain(byte)) {
        out.push(b'"');
        out.extend_from_slice(text);
        out.push(b'"');
    } else {
        let written = match str::from_utf8(text) {
            Ok(text) => serde_json::to_writer(out, text),
            Err(_) => serde_json::to_writer(out, &String::from_utf8_lossy(text)),
        };
        written.expect("writing to a Vec cannot fail");
    }
}
