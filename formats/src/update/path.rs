//! Paths into a tuple, such as `owner.phones[2]["area code"]`.

use super::operation::Fault;
use crate::msgpack::{Reader, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step<'a> {
    /// Counted from 0, though a path always spells it from 1.
    Index(u64),
    Key(&'a [u8]),
    /// `[*]`, which is valid in a path but names no single value.
    Every,
}

impl Step<'_> {
    /// The item of an array or map that this step names.
    pub fn descend(self, value: &[u8]) -> Option<&[u8]> {
        let mut reader = Reader::new(value);
        match (reader.token().ok()?, self) {
            (Token::Array(len), Step::Index(at)) if at < len.into() => reader.skip(at).ok()?,
            (Token::Map(pairs), Step::Index(at)) => seek(&mut reader, pairs, Token::Uint(at + 1))?,
            (Token::Map(pairs), Step::Key(key)) => seek(&mut reader, pairs, Token::Str(key))?,
            _ => return None,
        }
        reader.value().ok()
    }
}

fn seek(reader: &mut Reader, pairs: u32, key: Token) -> Option<()> {
    for _ in 0..pairs {
        if reader.step().ok()? == key {
            return Some(());
        }
        reader.skip(1).ok()?;
    }
    None
}

/// The steps not yet taken. They are parsed one at a time, so an error in one that is never
/// reached goes unnoticed, as in Tarantool.
#[derive(Clone, Copy, Default)]
pub struct Path<'a>(&'a [u8]);

impl<'a> Path<'a> {
    /// The first step, which needs no leading dot, and the rest.
    pub fn start(text: &'a [u8]) -> Result<(Step<'a>, Self), Fault> {
        let mut path = Self(text);
        let step = match text.first() {
            None => return Err(Fault::Missing),
            Some(b'[' | b'.') => path.step()?,
            Some(_) => path.identifier(text).ok_or(Fault::BAD_PATH)?,
        };
        Ok((step, path))
    }

    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.0.is_empty()
    }

    pub fn step(&mut self) -> Result<Step<'a>, Fault> {
        match self.0 {
            [b'.', rest @ ..] => self.identifier(rest),
            [b'[', rest @ ..] => self.bracketed(rest),
            _ => None,
        }
        .ok_or(Fault::BAD_PATH)
    }

    /// The part of `value` that the remaining steps lead to, if there is one.
    pub fn follow(mut self, mut value: &[u8]) -> Option<&[u8]> {
        while !self.is_finished() {
            value = self.step().ok()?.descend(value)?;
        }
        Some(value)
    }

    fn identifier(&mut self, text: &'a [u8]) -> Option<Step<'a>> {
        let end = text.iter().position(|byte| b".[".contains(byte)).unwrap_or(text.len());
        let valid = text[..end].utf8_chunks().next()?.valid();
        let name = valid.split(|symbol: char| !symbol.is_alphanumeric() && symbol != '_').next()?;
        self.0 = &text[name.len()..];
        (!name.chars().next()?.is_numeric()).then_some(Step::Key(name.as_bytes()))
    }

    fn bracketed(&mut self, text: &'a [u8]) -> Option<Step<'a>> {
        let (step, rest) = match text {
            [b'*', rest @ ..] => (Step::Every, rest),
            [quote @ (b'"' | b'\''), rest @ ..] => {
                let len = rest.iter().position(|byte| byte == quote).filter(|len| *len > 0)?;
                (Step::Key(str::from_utf8(&rest[..len]).ok()?.as_bytes()), &rest[len + 1..])
            }
            _ => {
                let (digits, rest) = text.split_at(text.iter().position(|c| !c.is_ascii_digit())?);
                let position = digits.iter().fold(0, |sum: u32, digit| {
                    sum.saturating_mul(10).saturating_add((digit - b'0').into())
                });
                (Step::Index(position.checked_sub(1)?.into()), rest)
            }
        };
        self.0 = rest.strip_prefix(b"]")?;
        Some(step)
    }
}
