//! Cuts bytes into messages. Cutting the same bytes again gives the same messages, which is how a
//! line gets the same number after a crash.

use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use regex::bytes::Regex;
use roundhouse_formats::stored::tail::Format;

/// What is known of the bytes that follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Open,
    /// No further line belongs to the last record.
    Record,
    /// Nor will an unfinished line be finished.
    Final,
}

#[derive(Clone)]
pub struct Cutter {
    format: Format,
    encoding: Option<&'static Encoding>,
    pattern: Option<Regex>,
}

struct Line {
    text_end: usize,
    next: usize,
}

impl Cutter {
    pub fn new(format: Format) -> Result<Self> {
        let encoding = format.encoding.as_ref().map(|label| {
            Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| {
                format!("`{label}` is not an encoding, such as utf-16le, latin1 or shift_jis")
            })
        });
        let pattern = format.pattern.as_deref().map(Regex::new).transpose();
        let pattern = pattern.context("the multi-line pattern is not a regular expression")?;
        Ok(Self { encoding: encoding.transpose()?, pattern, format })
    }

    /// The cutter for a file that opens with these bytes, and the length of its BOM.
    pub fn for_head(&self, head: &[u8]) -> (Self, usize) {
        match (self.encoding, Encoding::for_bom(head)) {
            (Some(_), Some((encoding, bom_bytes))) => {
                let format =
                    Format { encoding: Some(encoding.name().into()), ..self.format.clone() };
                (
                    Self { format, encoding: Some(encoding), pattern: self.pattern.clone() },
                    bom_bytes,
                )
            }
            (None, Some((encoding, bom_bytes))) if encoding == UTF_8 => (self.clone(), bom_bytes),
            _ => (self.clone(), 0),
        }
    }

    pub fn format(&self) -> &Format {
        &self.format
    }

    pub fn is_multiline(&self) -> bool {
        self.pattern.is_some()
    }

    /// This many bytes always yield a message: a longest record, and the line that ends it.
    pub fn window_bytes(&self) -> usize {
        2 * self.format.bytes_max as usize + 16
    }

    fn line_ends(&self) -> (&'static [u8], &'static [u8]) {
        match self.encoding {
            Some(encoding) if encoding == UTF_16LE => (b"\r\0", b"\n\0"),
            Some(encoding) if encoding == UTF_16BE => (b"\0\r", b"\0\n"),
            _ => (b"\r", b"\n"),
        }
    }

    pub fn ends_a_line(&self, bytes: &[u8]) -> bool {
        let (_, newline) = self.line_ends();
        bytes.ends_with(newline) && bytes.len().is_multiple_of(newline.len())
    }

    /// Prepares the end of one file to be followed by the start of the next.
    pub fn close_line(&self, bytes: &mut Vec<u8>) {
        if !bytes.is_empty() && !self.ends_a_line(bytes) {
            let (_, newline) = self.line_ends();
            bytes.resize(bytes.len().next_multiple_of(newline.len()), 0);
            bytes.extend_from_slice(newline);
        }
    }

    /// Emits messages until `emit` returns false, and returns how many bytes they took up.
    pub fn cut(&self, bytes: &[u8], end: End, mut emit: impl FnMut(&[u8]) -> bool) -> usize {
        let Some(pattern) = &self.pattern else {
            let mut at = 0;
            while let Some(line) = self.line(bytes, at, end) {
                let text = &bytes[std::mem::replace(&mut at, line.next)..line.text_end];
                if !self.converted(text, &mut emit) {
                    break;
                }
            }
            return at;
        };
        let (mut record, mut start, mut at) = (Vec::new(), 0, 0);
        while let Some(line) = self.line(bytes, at, end) {
            let wants_more = self.converted(&bytes[at..line.text_end], |text| {
                let is_too_long = line.text_end - start > self.format.bytes_max as usize;
                if at > start && (is_too_long || pattern.is_match(text) == self.format.marks_start)
                {
                    start = at;
                    if !emit(&record) {
                        return false;
                    }
                    record.clear();
                } else if at > start {
                    record.push(b'\n');
                }
                record.extend_from_slice(text);
                true
            });
            if !wants_more {
                return start;
            }
            at = line.next;
        }
        if end == End::Open || at == start {
            return start;
        }
        emit(&record);
        at
    }

    #[inline]
    fn converted<T>(&self, text: &[u8], then: impl FnOnce(&[u8]) -> T) -> T {
        match self.encoding {
            None => then(text),
            Some(encoding) => then(encoding.decode_without_bom_handling(text).0.as_bytes()),
        }
    }

    /// A line above the limit comes in pieces of that size.
    #[inline]
    fn line(&self, bytes: &[u8], at: usize, end: End) -> Option<Line> {
        let (carriage, newline) = self.line_ends();
        let unit = newline.len();
        let max = self.format.bytes_max as usize & !(unit - 1);
        let rest = &bytes[at..bytes.len().min(at + max + 2 * unit)];
        let found = match unit {
            1 => memchr::memchr(b'\n', rest),
            _ => rest.chunks(2).position(|pair| pair == newline).map(|pairs| 2 * pairs),
        };
        let (text, taken) = match found {
            Some(len) if unit == 1 => {
                (len - usize::from(len > 0 && rest[len - 1] == b'\r'), len + 1)
            }
            Some(len) => (len - 2 * usize::from(rest[..len].ends_with(carriage)), len + 2),
            None if rest.len() == max + 2 * unit => (rest.len(), rest.len()),
            None if end == End::Final && !rest.is_empty() => (rest.len(), rest.len()),
            None => return None,
        };
        let (text, taken) = if text > max { (max, max) } else { (text, taken) };
        Some(Line { text_end: at + text, next: at + taken })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cutter(encoding: Option<&str>, pattern: Option<&str>, bytes_max: u32) -> Cutter {
        let (encoding, pattern) = (encoding.map(Into::into), pattern.map(Into::into));
        Cutter::new(Format { encoding, pattern, marks_start: true, bytes_max }).unwrap()
    }

    fn messages(cutter: &Cutter, bytes: &[u8], end: End, count: usize) -> (Vec<Vec<u8>>, usize) {
        let mut messages = Vec::new();
        let taken = cutter.cut(bytes, end, |message| {
            messages.push(message.to_vec());
            messages.len() < count
        });
        (messages, taken)
    }

    #[test]
    fn lines_lose_only_their_ends() {
        let (lines, taken) =
            messages(&cutter(None, None, 4), b"a\r\n\n\xff\rb\nlonger\nc", End::Open, 9);
        assert_eq!(lines, [&b"a"[..], b"", b"\xff\rb", b"long", b"er"]);
        assert_eq!(taken, 15);
    }

    #[test]
    fn a_newline_byte_inside_a_utf16_character_ends_no_line() {
        let text = "\u{0a05}\u{010a}\r\nb\n".encode_utf16();
        let bytes = Vec::from_iter(text.flat_map(u16::to_be_bytes));
        let (lines, _) = messages(&cutter(Some("utf-16be"), None, 64), &bytes, End::Open, 9);
        assert_eq!(lines, ["\u{0a05}\u{010a}".as_bytes(), b"b"]);
    }

    #[test]
    fn cutting_what_was_taken_again_gives_the_same_messages() {
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let encoding = random.choice([None, None, Some("utf-16le")]).unwrap();
            let mut cutter = cutter(encoding, None, random.u32(2..12));
            static START: std::sync::LazyLock<Regex> =
                std::sync::LazyLock::new(|| Regex::new("^a").unwrap());
            cutter.pattern = random.bool().then(|| START.clone());
            let bytes = Vec::from_iter(
                (0..random.usize(..60)).map(|_| b"aab\0\0\r\n\n"[random.usize(..8)]),
            );
            let end = random.choice([End::Open, End::Record, End::Final]).unwrap();
            let (first, taken) = messages(&cutter, &bytes, end, random.usize(1..9));
            assert_eq!(
                messages(&cutter, &bytes[..taken], End::Final, 99),
                (first, taken),
                "{seed}"
            );
            assert!(taken > 0 || bytes.len() < cutter.window_bytes(), "{seed}");
        }
    }
}
