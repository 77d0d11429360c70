//! Commands of the text protocol.

use std::str::FromStr;

use memchr::{memchr, memchr2};

use super::{Command, Expecting, KEY_BYTES_MAX, Op, Parser, Style};

/// The longest line of keys to retrieve, and of any other command.
const KEYS_LINE_BYTES_MAX: usize = 1 << 20;
const LINE_BYTES_MAX: usize = 2048;
/// A command's name and arguments, with one more to tell that there are too many.
const WORDS_MAX: usize = 8;

const BAD_FORMAT: &str = "bad command line format";
const BAD_EXPTIME: &str = "invalid exptime argument";

fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}

/// Takes the next word of a line whose end is in `input`. The word is empty at that end.
#[inline(always)]
fn take_word<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let rest = &input[input.iter().take_while(|&&byte| byte == b' ').count()..];
    let word;
    (word, *input) = rest.split_at(memchr2(b' ', b'\n', rest).expect("the line has its end"));
    if input[0] == b'\n' { word.strip_suffix(b"\r").unwrap_or(word) } else { word }
}

fn words(mut line: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || Some(take_word(&mut line)).filter(|word| !word.is_empty()))
}

impl Parser {
    pub(super) fn text<'a>(&mut self, input: &mut &'a [u8]) -> Option<Command<'a>> {
        let searched = match self.expecting {
            Expecting::Keys(command) => return Some(self.next_key(command, input)),
            Expecting::Line(searched) => searched,
            _ => {
                let end = memchr(b'\n', input);
                *input = &input[end.map_or(input.len(), |end| end + 1)..];
                end.map(|_| 0)?
            }
        };
        let found = memchr(b'\n', &input[searched..]).map(|end| searched + end + 1);
        if found.unwrap_or(input.len()) > KEYS_LINE_BYTES_MAX {
            self.expecting = Expecting::EndOfLine;
            return Some(Command::invalid(Style::default(), "line too long"));
        }
        self.expecting = Expecting::Line(if found.is_some() { 0 } else { input.len() });
        let (mut line, rest) = input.split_at(found?);
        let name = take_word(&mut line);
        let (retrieves, is_verbose) = match name {
            b"get" | b"gets" => (Op::Get, name == b"gets"),
            b"gat" | b"gats" => (Op::GetAndTouch, name == b"gats"),
            _ if input.len() - rest.len() > LINE_BYTES_MAX => {
                *input = rest;
                return Some(Command::invalid(Style::default(), "line too long"));
            }
            _ => return self.other(name, line, rest, input),
        };
        let style = Style { is_verbose, ..Style::default() };
        match retrieval(Command::bare(retrieves, style), &mut line) {
            Ok(command) => {
                *input = &input[input.len() - rest.len() - line.len()..];
                self.expecting = Expecting::Keys(command);
                Some(self.next_key(command, input))
            }
            Err(refusal) => {
                *input = rest;
                Some(refusal)
            }
        }
    }

    #[inline]
    fn next_key<'a>(&mut self, command: Command<'a>, input: &mut &'a [u8]) -> Command<'a> {
        match take_word(input) {
            [] => {
                (*input, self.expecting) = (&input[1..], Expecting::Line(0));
                Command::bare(Op::End, command.style)
            }
            key => Command { key, ..command },
        }
    }

    /// A command other than a retrieval. `rest` follows its line.
    fn other<'a>(
        &mut self,
        name: &[u8],
        line: &'a [u8],
        mut rest: &'a [u8],
        input: &mut &'a [u8],
    ) -> Option<Command<'a>> {
        let mut all = [&[][..]; WORDS_MAX];
        let count = all.iter_mut().zip(words(line)).map(|(slot, word)| *slot = word).count();
        let is_quiet = count > 0 && all[count - 1] == b"noreply";
        let style = Style { is_quiet, ..Style::default() };
        let (mut command, value_bytes) =
            read(name, &all[..count], style).unwrap_or_else(|refusal| (refusal, None));
        let is_key_too_long = command.key.len() > KEY_BYTES_MAX;
        match value_bytes {
            // The value must not be taken for commands.
            Some(bytes) if bytes > self.value_bytes_max || is_key_too_long => {
                (command, self.unwanted_bytes) = (command.too_large(), bytes + 2);
            }
            Some(bytes) => {
                let block;
                (block, rest) = rest.split_at_checked(bytes + 2)?;
                command = match block.strip_suffix(b"\r\n") {
                    Some(value) => Command { value, ..command },
                    None => Command::invalid(style, "bad data chunk"),
                };
            }
            None => {}
        }
        *input = rest;
        Some(if is_key_too_long { Command::invalid(style, BAD_FORMAT) } else { command })
    }
}

type Refusal = Command<'static>;

/// Checks a retrieval's arguments, and leaves its keys in `line`.
#[inline]
fn retrieval(mut command: Command<'static>, line: &mut &[u8]) -> Result<Command<'static>, Refusal> {
    let mut after_first = *line;
    let first = take_word(&mut after_first);
    if first.is_empty() {
        return Err(Command::bare(Op::Unknown, command.style));
    }
    if command.op == Op::GetAndTouch {
        command.exptime = number(first).ok_or(Command::invalid(command.style, BAD_EXPTIME))?;
        *line = after_first;
    }
    if line.len() > KEY_BYTES_MAX && words(line).any(|key| key.len() > KEY_BYTES_MAX) {
        return Err(Command::invalid(command.style, BAD_FORMAT));
    }
    Ok(command)
}

/// Also returns the size of the value that follows the line, if one does.
fn read<'a>(
    name: &[u8],
    arguments: &[&'a [u8]],
    style: Style,
) -> Result<(Command<'a>, Option<usize>), Refusal> {
    // Most take one more argument, which counts only if it is `noreply`.
    let op = match (name, arguments.len()) {
        (b"set", 4 | 5) => Op::Set,
        (b"add", 4 | 5) => Op::Add,
        (b"replace", 4 | 5) => Op::Replace,
        (b"append", 4 | 5) => Op::Append,
        (b"prepend", 4 | 5) => Op::Prepend,
        (b"cas", 5 | 6) => Op::Cas,
        (b"delete", 1..=3) => Op::Delete,
        (b"incr", 2 | 3) => Op::Increment,
        (b"decr", 2 | 3) => Op::Decrement,
        (b"touch", 2 | 3) => Op::Touch,
        (b"flush_all", 0..=2) => Op::Flush,
        (b"verbosity", 1 | 2) => Op::Noop,
        (b"stats", _) => Op::Stats,
        (b"version", 0) => Op::Version,
        (b"quit", 0) => Op::Quit,
        _ => return Err(Command::bare(Op::Unknown, Style::default())),
    };
    let (mut command, invalid) = (Command::bare(op, style), |cause| Command::invalid(style, cause));
    if op.has_item() || op == Op::Stats {
        command.key = arguments.first().copied().unwrap_or_default();
    }
    match (op, arguments) {
        (Op::Stats, _) | (Op::Delete, [_]) => command.style.is_quiet = false,
        (Op::Delete, [_, b"0" | b"noreply"] | [_, b"0", b"noreply"]) => {}
        (Op::Delete, _) => {
            return Err(invalid("bad command line format.  Usage: delete <key> [noreply]"));
        }
        (Op::Increment | Op::Decrement, [_, delta, ..]) => {
            command.delta = number(delta).ok_or(invalid("invalid numeric delta argument"))?;
        }
        (Op::Flush, [b"noreply"]) => {}
        (Op::Touch, [_, exptime, ..]) | (Op::Flush, [exptime, ..]) => {
            command.exptime = number(exptime).ok_or(invalid(BAD_EXPTIME))?;
        }
        (Op::Noop, [level, ..]) => drop(number::<u32>(level).ok_or(invalid(BAD_FORMAT))?),
        (_, [_, flags, exptime, bytes, more @ ..]) => {
            let cas = if op == Op::Cas { number(more[0]) } else { Some(0) };
            let bytes = number::<i32>(bytes).and_then(|bytes| usize::try_from(bytes).ok());
            let (Some(flags), Some(exptime), Some(cas), Some(_)) =
                (number(flags), number(exptime), cas, bytes)
            else {
                return Err(invalid(BAD_FORMAT));
            };
            return Ok((Command { flags, exptime, cas, ..command }, bytes));
        }
        _ => {}
    }
    Ok((command, None))
}
