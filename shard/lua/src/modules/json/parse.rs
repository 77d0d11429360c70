use roundhouse_formats::msgpack::Token;

use super::ESCAPES;
use crate::decode::{open_table, push_int, push_scalar};
use crate::modules::text::parse_number;
use crate::{Failure, Options, Outcome, Stack};

pub fn decode(stack: Stack) -> Outcome {
    let text = stack.bytes_argument(1)?;
    let rest = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut parser = Parser { stack, options: Options::argument(stack, 2), text, rest };
    parser.value(0)?;
    parser.rest = parser.rest.trim_ascii_start();
    if parser.rest.is_empty() { Ok(1) } else { Err(parser.expected("the end")) }
}

struct Parser<'a> {
    stack: Stack,
    options: Options,
    text: &'a [u8],
    rest: &'a [u8],
}

impl Parser<'_> {
    #[cold]
    fn expected(&self, what: &str) -> Failure {
        let lines = self.text[..self.text.len() - self.rest.len()].split(|byte| *byte == b'\n');
        let (line, column) = lines.fold((0, 0), |(count, _), line| (count + 1, line.len() + 1));
        format!("invalid JSON: expected {what} on line {line} at character {column}").into()
    }

    fn accept(&mut self, symbol: u8) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(&[symbol]).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, symbol: u8, what: &str) -> Outcome<()> {
        if self.accept(symbol) { Ok(()) } else { Err(self.expected(what)) }
    }

    fn value(&mut self, depth: u32) -> Outcome<()> {
        if self.accept(b'"') {
            self.string()
        } else if self.accept(b'{') {
            self.table(b'}', depth)
        } else if self.accept(b'[') {
            self.table(b']', depth)
        } else {
            self.word()
        }
    }

    fn table(&mut self, close: u8, depth: u32) -> Outcome<()> {
        let is_map = close == b'}';
        open_table(self.stack, is_map, 0, &self.options, depth)?;
        let mut count = 0;
        while !self.accept(close) {
            if count > 0 {
                self.require(b',', "a comma or a closing bracket")?;
            }
            count += 1;
            if is_map {
                self.require(b'"', "a key")?;
                self.string()?;
                self.require(b':', "a colon")?;
                self.value(depth + 1)?;
                self.stack.raw_set(-3);
            } else {
                self.value(depth + 1)?;
                self.stack.set_item(-2, count);
            }
        }
        Ok(())
    }

    fn word(&mut self) -> Outcome<()> {
        let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let (word, rest) = self.rest.split_at(self.rest.iter().take_while(in_word).count());
        let token = match word {
            b"null" => Token::Nil,
            b"true" => Token::Bool(true),
            b"false" => Token::Bool(false),
            _ => parse_number(word).ok_or_else(|| self.expected("a value"))?,
        };
        self.rest = rest;
        // Unlike MessagePack's, a large integer here is signed if it can be.
        if let Some(Ok(value)) = token.integer().map(i64::try_from) {
            push_int(self.stack, value);
            return Ok(());
        }
        push_scalar(self.stack, token, &self.options)
    }

    /// Starts after the opening quote.
    fn string(&mut self) -> Outcome<()> {
        let mut unescaped = Vec::new();
        loop {
            let end = self.rest.iter().position(|byte| matches!(byte, b'"' | b'\\'));
            let end = end.ok_or_else(|| self.expected("a string that ends"))?;
            let (plain, is_last) = (&self.rest[..end], self.rest[end] == b'"');
            self.rest = &self.rest[end + 1..];
            if is_last && unescaped.is_empty() {
                self.stack.push_bytes(plain);
                return Ok(());
            }
            unescaped.extend_from_slice(plain);
            if is_last {
                self.stack.push_bytes(unescaped);
                return Ok(());
            }
            let symbol = self.escape().ok_or_else(|| self.expected("an escape sequence"))?;
            unescaped.extend(symbol.encode_utf8(&mut [0; 4]).bytes());
        }
    }

    /// Starts after the backslash.
    fn escape(&mut self) -> Option<char> {
        if let Some((byte, _)) =
            ESCAPES.iter().find(|(_, letter)| self.rest.first() == Some(letter))
        {
            self.rest = &self.rest[1..];
            return Some(char::from(*byte));
        }
        let first = self.code_unit(b"u")?;
        let second = if (0xd800..0xdc00).contains(&first) { self.code_unit(b"\\u") } else { None };
        char::decode_utf16([first].into_iter().chain(second)).next()?.ok()
    }

    fn code_unit(&mut self, prefix: &[u8]) -> Option<u16> {
        let (digits, rest) = self.rest.strip_prefix(prefix)?.split_at_checked(4)?;
        self.rest = rest;
        digits.iter().try_fold(0, |unit, c| Some(unit << 4 | char::from(*c).to_digit(16)? as u16))
    }
}
