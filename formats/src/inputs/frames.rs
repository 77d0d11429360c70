//! Cuts a connection's bytes, or a datagram, into lines or syslog messages.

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
}

impl Splitter {
    pub fn new(framing: Framing, bytes_max: usize) -> Self {
        let frames = Frames { framing, bytes_max, partial: Vec::new(), is_first: true };
        Self { packing: Packing::Unknown, frames }
    }

    /// Returns how much of `input` was used: all of it, unless it is gzipped and unpacks to a lot.
    pub fn feed(&mut self, input: &[u8], each: &mut impl FnMut(&[u8])) -> Result<usize, Rejection> {
        match &mut self.packing {
            Packing::Plain => self.frames.feed(input, each).map(|()| input.len()),
            Packing::Gzip(decoder) => {
                let (mut used, mut unpacked) = (0, 0);
                for step in input.chunks(PACKED_STEP_BYTES) {
                    decoder.write_all(step).and_then(|()| decoder.flush()).map_err(damaged)?;
                    self.frames.feed(decoder.get_ref(), each)?;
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
        let Frames { framing, partial, .. } = &self.frames;
        match (framing, counted(partial)) {
            _ if partial.is_empty() => Ok(()),
            (Framing::Syslog, Some(_)) => Err(malformed("the connection ended inside a message")),
            _ => self.frames.feed(b"\n", each),
        }
    }
}

impl Frames {
    fn feed(&mut self, mut input: &[u8], each: &mut impl FnMut(&[u8])) -> Result<(), Rejection> {
        // Only what can complete the held message is copied to it.
        while !self.partial.is_empty() && !input.is_empty() {
            let (wanted, may_end) =
                match counted(&self.partial).filter(|_| self.framing == Framing::Syslog) {
                    Some((start, len)) => (start + len - self.partial.len(), false),
                    None if self.partial.len() <= COUNT_DIGITS_MAX + 2 => (1, true),
                    None => self.end_in(input).map_or((input.len(), false), |at| (at + 1, true)),
                };
            let is_counted = self.framing == Framing::Syslog && counted(&self.partial).is_some();
            let mut partial = std::mem::take(&mut self.partial);
            partial
                .extend_from_slice(input.split_off(..wanted.min(input.len())).unwrap_or_default());
            if !(may_end || is_counted) || self.take(&partial, each)? == 0 {
                self.hold(partial)?;
            }
        }
        if !input.is_empty() {
            let used = self.take(input, each)?;
            self.hold(input[used..].into())?;
        }
        Ok(())
    }

    fn hold(&mut self, partial: Vec<u8>) -> Result<(), Rejection> {
        self.partial = partial;
        self.check(self.partial.len().saturating_sub(COUNT_DIGITS_MAX + 1))
    }

    fn check(&self, len: usize) -> Result<(), Rejection> {
        let too_large = || Rejection::TooLarge { what: "a message", limit: self.bytes_max };
        (len <= self.bytes_max).then_some(()).ok_or_else(too_large)
    }

    #[inline]
    fn end_in(&self, bytes: &[u8]) -> Option<usize> {
        match self.framing {
            Framing::Lines => memchr::memchr(b'\n', bytes),
            Framing::Syslog => memchr::memchr2(b'\n', 0, bytes),
        }
    }

    /// Takes the whole messages at the start of `bytes`, and returns how many bytes they are.
    fn take(&mut self, bytes: &[u8], each: &mut impl FnMut(&[u8])) -> Result<usize, Rejection> {
        let (mut rest, is_syslog) = (bytes, self.framing == Framing::Syslog);
        loop {
            let (mut message, used) = match if is_syslog { counted(rest) } else { None } {
                Some((start, len)) => {
                    self.check(len)?;
                    let Some(message) = rest.get(start..start + len) else { break };
                    (without_end(message), start + len)
                }
                None => {
                    let Some(len) = self.end_in(rest) else { break };
                    (without_carriage_return(&rest[..len]), len + 1)
                }
            };
            if std::mem::take(&mut self.is_first) {
                message = without_bom(message);
            }
            self.check(message.len())?;
            if !(is_syslog && message.is_empty()) {
                each(message);
            }
            rest = &rest[used..];
        }
        Ok(bytes.len() - rest.len())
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
