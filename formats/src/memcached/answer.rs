//! What a command can come to, and how each protocol spells it.

use super::{Command, Header, Op, VERSION, status};
use crate::{Code, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer<'a> {
    /// What was retrieved or touched.
    Item {
        value: &'a [u8],
        flags: u32,
        cas: u64,
    },
    Stored {
        cas: u64,
    },
    Counter {
        value: u64,
        cas: u64,
    },
    /// Any other success.
    Done,
    NotFound,
    /// The item is there, or has another CAS value.
    Exists,
    NotNumeric,
    TooLarge,
    /// One line of statistics. `Done` ends them.
    Stat {
        name: &'a str,
        value: &'a str,
    },
    Failed(&'a Error),
}

impl Command<'_> {
    /// Appends what the client is to be sent, which may be nothing.
    #[inline(always)]
    pub fn answer(&self, answer: Answer<'_>, out: &mut Vec<u8>) {
        match self.style.is_binary {
            true => self.answer_in_binary(answer, out),
            false if self.style.is_quiet => {}
            false => self.answer_in_text(answer, out),
        }
    }

    #[inline(always)]
    fn answer_in_binary(&self, answer: Answer<'_>, out: &mut Vec<u8>) {
        let (style, retrieves) = (self.style, matches!(self.op, Op::Get | Op::GetAndTouch));
        let header = |status, cas| Header {
            is_reply: true,
            opcode: style.opcode,
            opaque: style.opaque,
            status,
            cas,
            ..Header::default()
        };
        let key = if style.is_verbose { self.key } else { &[] };
        let (status, text): (_, &[u8]) = match (answer, self.op) {
            (Answer::Item { value, flags, cas }, _) => {
                let value = if retrieves { value } else { &[] };
                return header(status::OK, cas).encode([&flags.to_be_bytes(), key, value], out);
            }
            (Answer::Done, Op::Unknown) => (status::UNKNOWN_COMMAND, b"Unknown command"),
            (Answer::Done, Op::Invalid) => (status::INVALID, self.value),
            (Answer::Done | Answer::Stored { .. } | Answer::Counter { .. }, _)
                if style.is_quiet =>
            {
                return;
            }
            (Answer::Stored { cas }, _) => return header(status::OK, cas).encode([&[]; 3], out),
            (Answer::Counter { value, cas }, _) => {
                return header(status::OK, cas).encode([&[], &[], &value.to_be_bytes()], out);
            }
            (Answer::Stat { name, value }, _) => {
                return header(status::OK, 0).encode([&[], name.as_bytes(), value.as_bytes()], out);
            }
            (Answer::Done, Op::Version) => (status::OK, VERSION.as_bytes()),
            (Answer::Done, _) => (status::OK, b""),
            (Answer::NotFound, _) if retrieves && style.is_quiet => return,
            (Answer::NotFound, _) if style.is_verbose => {
                return header(status::NOT_FOUND, 0).encode([&[], key, &[]], out);
            }
            (Answer::NotFound, Op::Append | Op::Prepend) => (status::NOT_STORED, b"Not stored."),
            (Answer::NotFound, _) => (status::NOT_FOUND, b"Not found"),
            (Answer::Exists, _) => (status::EXISTS, b"Data exists for key."),
            (Answer::NotNumeric, _) => {
                (status::NOT_NUMERIC, b"Non-numeric server-side value for incr or decr")
            }
            (Answer::TooLarge, _) => (status::TOO_LARGE, b"Too large."),
            (Answer::Failed(error), _) => match error.code() {
                Code::MEMORY_ISSUE => (status::NO_MEMORY, error.message().as_bytes()),
                Code::TUPLE_TOO_LARGE => (status::TOO_LARGE, error.message().as_bytes()),
                _ => (status::INTERNAL_ERROR, error.message().as_bytes()),
            },
        };
        header(status, 0).encode([&[], &[], text], out);
    }

    fn answer_in_text(&self, answer: Answer<'_>, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let mut line = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
        match (answer, self.op) {
            (Answer::Item { .. }, Op::Touch) => line(&[b"TOUCHED"]),
            (Answer::Item { value, flags, cas }, _) => {
                line(&[b"VALUE ", self.key, b" ", digits.format(flags).as_bytes()]);
                line(&[b" ", digits.format(value.len()).as_bytes()]);
                if self.style.is_verbose {
                    line(&[b" ", digits.format(cas).as_bytes()]);
                }
                out.reserve(value.len() + b"\r\n\r\nEND\r\n".len());
                out.extend_from_slice(b"\r\n");
                out.extend_from_slice(value);
            }
            (Answer::Stored { .. }, _) => line(&[b"STORED"]),
            (Answer::Counter { value, .. }, _) => line(&[digits.format(value).as_bytes()]),
            (Answer::Done, Op::Quit) | (Answer::NotFound, Op::Get | Op::GetAndTouch) => return,
            (Answer::Done, Op::Delete) => line(&[b"DELETED"]),
            (Answer::Done, Op::Stats) if self.key == b"reset" => line(&[b"RESET"]),
            (Answer::Done, Op::End | Op::Stats) => line(&[b"END"]),
            (Answer::Done, Op::Version) => line(&[b"VERSION ", VERSION.as_bytes()]),
            (Answer::Done, Op::Unknown) | (Answer::NotFound, Op::Stats) => line(&[b"ERROR"]),
            (Answer::Done, Op::Invalid) => line(&[b"CLIENT_ERROR ", self.value]),
            (Answer::Done, _) => line(&[b"OK"]),
            (Answer::NotFound, Op::Replace | Op::Append | Op::Prepend)
            | (Answer::Exists, Op::Add) => line(&[b"NOT_STORED"]),
            (Answer::NotFound, _) => line(&[b"NOT_FOUND"]),
            (Answer::Exists, _) => line(&[b"EXISTS"]),
            (Answer::NotNumeric, _) => {
                line(&[b"CLIENT_ERROR cannot increment or decrement non-numeric value"])
            }
            (Answer::TooLarge, _) => line(&[b"SERVER_ERROR object too large for cache"]),
            (Answer::Stat { name, value }, _) => {
                line(&[b"STAT ", name.as_bytes(), b" ", value.as_bytes()])
            }
            // Clients know these two by their words.
            (Answer::Failed(error), _) => line(&[
                b"SERVER_ERROR ",
                &match error.code() {
                    Code::MEMORY_ISSUE => b"out of memory storing object".into(),
                    Code::TUPLE_TOO_LARGE => b"object too large for cache".into(),
                    _ => error.message().replace(char::is_control, " ").into_bytes(),
                },
            ]),
        }
        out.extend_from_slice(b"\r\n");
    }
}
