//! Cuts a connection's bytes, or a datagram, into lines or syslog messages.
//!
//! A sender cannot be told that a message is too long, so such a message comes out in pieces.

use std::io::Write;

use flate2::write::MultiGzDecoder;

use super::http::{GZIP_MAGIC, gunzip, lines, without_bom};
use super::{Rejection, malformed, without_carriage_return};

const COUNT_DIGITS_MAX: usize = 9;
/// One call of [`Splitter::feed`] unpacks about this much.
const UNPACKED_BYTES: usize = 256 << 10;
/// Deflate can make about a thousand times as much of it.
const PACKED_STEP_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Lines,
    /// Each message has its length before it, or a newline or a NUL after it (RFC 6587).
    Syslog,
}

enum Packing {
    /// The first bytes have not all arrived.
    Unknown,
    Plain,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
}

pub struct Splitter {
    packing: Packing,
    frames: Frames,
}

struct Frames {
    framing: Framing,
    bytes_max: usize,
    /// The start of a message.
    partial: Vec<u8>,
    is_first: bool,
    rest: Option<Rest>,
}

/// What is still to come of a message that is too long.
#[derive(Clone, Copy)]
enum Rest {
    Counted(usize),
    UntilEnd,
}

impl Splitter {
    pub fn new(framing: Framing, bytes_max: usize) -> Self {
        let frames = Frames { framing, bytes_max, partial: Vec::new(), is_first: true, rest: None };
        Self { packing: Packing::Unknown, frames }
    }

    /// Returns how much of `input` was used: all of it, unless it is gzipped and unpacks to a lot.
    pub fn feed(&mut self, input: &[u8], each: &mut impl FnMut(&[u8])) -> Result<usize, Rejection> {
        match &mut self.packing {
            Packing::Plain => {
                self.frames.feed(input, each);
                Ok(input.len())
            }
            Packing::Gzip(decoder) => {
                let (mut used, mut unpacked) = (0, 0);
                for step in input.chunks(PACKED_STEP_BYTES) {
                    decoder.write_all(step).and_then(|()| decoder.flush()).map_err(damaged)?;
                    self.frames.feed(decoder.get_ref(), each);
                    (used, unpacked) = (used + step.len(), unpacked + decoder.get_ref().len());
                    decoder.get_mut().clear();
                    if unpacked >= UNPACKED_BYTES {
                        break;
                    }
                }
                Ok(used)
            }
            Packing::Unknown => {
                let held = self.frames.partial.len();
                let opening =
                    Vec::from_iter(self.frames.partial.iter().chain(input).take(2).copied());
                if opening.len() < 2 && GZIP_MAGIC.starts_with(&opening) {
                    self.frames.partial = opening;
                    return Ok(input.len());
                }
                self.frames.partial.clear();
                self.packing = match opening == GZIP_MAGIC {
                    true => Packing::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
                    false => Packing::Plain,
                };
                self.feed(&opening[..held], each)?;
                self.feed(input, each)
            }
        }
    }

    /// The sender has closed the connection, which ends its last line.
    pub fn finish(&mut self, each: &mut impl FnMut(&[u8])) -> Result<(), Rejection> {
        if let Packing::Gzip(decoder) = &mut self.packing {
            decoder.try_finish().map_err(damaged)?;
        }
        let frames = &mut self.frames;
        if frames.counted(&frames.partial).is_some() {
            return Err(malformed("the connection ended inside a message"));
        } else if !frames.partial.is_empty() {
            frames.feed(b"\n", each);
        }
        Ok(())
    }
}

impl Frames {
    fn feed(&mut self, mut input: &[u8], each: &mut impl FnMut(&[u8])) {
        // Only what can complete the held message is copied to it.
        while !self.partial.is_empty() && !input.is_empty() {
            let mut partial = std::mem::take(&mut self.partial);
            let (wanted, may_end) = match self.counted(&partial) {
                Some((start, len)) => (start + len.min(self.bytes_max) - partial.len(), true),
                None if partial.len() <= COUNT_DIGITS_MAX + 2 => (1, true),
                None => self.end_in(input).map_or((input.len(), false), |at| (at + 1, true)),
            };
            partial
                .extend_from_slice(input.split_off(..wanted.min(input.len())).unwrap_or_default());
            if may_end || partial.len() > self.bytes_max {
                partial.drain(..self.take(&partial, each));
            }
            self.partial = partial;
        }
        if !input.is_empty() {
            self.partial = input[self.take(input, each)..].into();
        }
    }

    #[inline]
    fn counted(&self, bytes: &[u8]) -> Option<(usize, usize)> {
        match (self.framing, self.rest) {
            (Framing::Syslog, None) => counted(bytes),
            (_, Some(Rest::Counted(len))) => Some((0, len)),
            _ => None,
        }
    }

    #[inline]
    fn end_in(&self, bytes: &[u8]) -> Option<usize> {
        match self.framing {
            Framing::Lines => memchr::memchr(b'\n', bytes),
            Framing::Syslog => memchr::memchr2(b'\n', 0, bytes),
        }
    }

    /// The first message or piece, the bytes that it takes up, and what is left of it.
    #[inline]
    fn first<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], usize, Option<Rest>)> {
        let max = self.bytes_max;
        if let Some((start, len)) = self.counted(bytes) {
            let piece = bytes.get(start..start + len.min(max))?;
            return Some(match len - piece.len() {
                0 => (without_end(piece), start + len, None),
                left => (piece, start + max, Some(Rest::Counted(left))),
            });
        }
        let end = self.end_in(&bytes[..bytes.len().min(max + 2)]);
        match end.map(|len| (without_carriage_return(&bytes[..len]), len + 1)) {
            Some((line, used)) if line.len() <= max => Some((line, used, None)),
            None if bytes.len() < max + 2 => None,
            _ => Some((&bytes[..max], max, Some(Rest::UntilEnd))),
        }
    }

    /// Takes the whole messages at the start of `bytes`, and returns how many bytes they are.
    fn take(&mut self, bytes: &[u8], each: &mut impl FnMut(&[u8])) -> usize {
        let mut at = 0;
        while let Some((mut message, used, rest)) = self.first(&bytes[at..]) {
            if std::mem::take(&mut self.is_first) {
                message = without_bom(message);
            }
            if self.framing == Framing::Lines || !message.is_empty() {
                each(message);
            }
            (at, self.rest) = (at + used, rest);
        }
        at
    }
}

/// Where a message that has its length before it starts, and that length.
#[inline]
fn counted(bytes: &[u8]) -> Option<(usize, usize)> {
    let digits =
        bytes.iter().take(COUNT_DIGITS_MAX).take_while(|byte| byte.is_ascii_digit()).count();
    let len = bytes[..digits].iter().fold(0, |len, digit| len * 10 + usize::from(digit - b'0'));
    (len > 0 && bytes[digits..].starts_with(b" <")).then_some((digits + 1, len))
}

fn without_end(message: &[u8]) -> &[u8] {
    let message = message.strip_suffix(b"\0").unwrap_or(message);
    message.strip_suffix(b"\n").map_or(message, without_carriage_return)
}

fn damaged(error: std::io::Error) -> Rejection {
    malformed(format_args!("the gzip data is damaged: {error}"))
}

/// A datagram is one syslog message, or any number of lines.
pub fn split_datagram(
    framing: Framing,
    datagram: &[u8],
    bytes_max: usize,
    each: &mut impl FnMut(&[u8]),
) -> Result<(), Rejection> {
    let unpacked =
        datagram.starts_with(GZIP_MAGIC).then(|| gunzip(datagram, bytes_max)).transpose()?;
    let datagram = unpacked.as_deref().unwrap_or(datagram);
    match (framing, without_end(datagram)) {
        _ if datagram.len() > bytes_max => {
            return Err(Rejection::TooLarge { what: "a datagram", limit: bytes_max });
        }
        (Framing::Lines, _) => lines(without_bom(datagram)).for_each(each),
        (Framing::Syslog, b"") => {}
        (Framing::Syslog, message) => each(message),
    }
    Ok(())
}
