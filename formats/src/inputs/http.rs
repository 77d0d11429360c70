//! The bodies of HTTP requests: gzip, lines and NDJSON.

use std::io::Read;

use serde::de::IgnoredAny;

use super::{BOM, Rejection, Sink, malformed, without_carriage_return};

pub const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub fn gunzip(packed: &[u8], limit: usize) -> Result<Vec<u8>, Rejection> {
    let (mut bytes, decoder) = (Vec::new(), flate2::bufread::MultiGzDecoder::new(packed));
    match decoder.take(limit as u64 + 1).read_to_end(&mut bytes) {
        Ok(len) if len > limit => Err(Rejection::TooLarge { what: "the unpacked data", limit }),
        Ok(_) => Ok(bytes),
        Err(error) => Err(malformed(format_args!("the gzip data is damaged: {error}"))),
    }
}

pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(BOM).unwrap_or(text)
}

/// Without their ends. The last needs no end.
pub fn lines(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || match memchr::memchr(b'\n', rest) {
        Some(len) => Some(without_carriage_return(&rest.split_off(..=len)?[..len])),
        None => Some(std::mem::take(&mut rest)).filter(|last| !last.is_empty()),
    })
}

/// The lines that are not blank, each with its number.
pub(super) fn json_lines(body: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    lines(without_bom(body)).map(<[u8]>::trim_ascii).zip(1..).filter(|(line, _)| !line.is_empty())
}

/// The cause leaves out the parser's line number, which within one line is always 1.
pub(super) fn json_mistake(error: serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

pub(super) fn check_json(text: &[u8]) -> Result<(), String> {
    serde_json::from_slice::<IgnoredAny>(text).map(drop).map_err(json_mistake)
}

pub fn decode_lines(body: &[u8], category: &[u8], mut sink: impl Sink) -> Result<(), Rejection> {
    lines(without_bom(body)).try_for_each(|line| sink(category, line))
}

pub fn decode_ndjson(body: &[u8], category: &[u8], mut sink: impl Sink) -> Result<(), Rejection> {
    json_lines(body).try_for_each(|(line, number)| {
        check_json(line)
            .map_err(|cause| malformed(format_args!("line {number} is not JSON: {cause}")))?;
        sink(category, line)
    })
}
