//! What memcached's commands do to items.

use std::cell::Cell;

use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::memcached::item::{Item, deadline_ms};
use roundhouse_formats::memcached::{Answer, Command, Frame, Op};
use roundhouse_formats::{Error, Result, refuse};

use super::{Front, Read, Table};
use crate::{Core, Replies};

pub const ITEM_OPS: usize = Op::Discard as usize + 1;

/// How a command to an item ended.
#[derive(Clone, Copy)]
pub enum Verdict {
    Hit,
    Miss,
    /// The item was there already, or had another CAS value.
    Conflict,
    Error,
}

/// By operation, then by verdict.
pub type ItemCounts<T = u64> = [[T; Verdict::Error as usize + 1]; ITEM_OPS];

pub(crate) struct Memcached<'a> {
    pub core: &'a Core,
    pub value_bytes_max: usize,
}

impl Core {
    pub fn item_counts(&self) -> ItemCounts {
        self.item_counts.each_ref().map(|verdicts| verdicts.each_ref().map(Cell::get))
    }
}

impl Memcached<'_> {
    #[inline(always)]
    fn answer(&self, command: &Command<'_>, answer: Answer<'_>, out: &mut Vec<u8>) {
        let verdict = match answer {
            Answer::NotFound => Verdict::Miss,
            Answer::Exists => Verdict::Conflict,
            Answer::NotNumeric | Answer::TooLarge | Answer::Failed(_) => Verdict::Error,
            _ => Verdict::Hit,
        };
        if let Some(counts) = self.core.item_counts.get(command.op as usize) {
            counts[verdict as usize].update(|count| count + 1);
        }
        command.answer(answer, out);
    }
}

#[inline(always)]
fn found<'a>(item: &Item<'a>, command: &Command<'_>) -> Answer<'a> {
    let shows_cas = command.style.is_binary || command.style.is_verbose;
    Answer::Item {
        value: item.value,
        flags: item.flags,
        cas: if shows_cas { item.cas() } else { 0 },
    }
}

#[inline(always)]
fn stored(item: &Item<'_>, command: &Command<'_>) -> Answer<'static> {
    let shows_cas = command.style.is_binary && !command.style.is_quiet;
    Answer::Stored { cas: if shows_cas { item.cas() } else { 0 } }
}

/// What a command does to its item.
enum Effect {
    None,
    /// The new tuple is in the draft.
    Put,
    Delete,
}

/// Works out a command that depends on the `old` item. `fresh` is the item that it brings. A
/// touched item is not in the answer yet, since its value must not stay borrowed from the space.
fn decide(
    command: &Command<'_>,
    old: Option<Item<'_>>,
    fresh: Item<'_>,
    value_bytes_max: usize,
    draft: &mut Vec<u8>,
) -> (Effect, Answer<'static>) {
    let mut put = |item: Item<'_>| {
        item.encode(command.key, draft);
        (Effect::Put, stored(&item, command))
    };
    let mut count = |value: u64, item: Item<'_>| {
        let mut digits = itoa::Buffer::new();
        let item = Item { value: digits.format(value).as_bytes(), version: fresh.version, ..item };
        (put(item).0, Answer::Counter { value, cas: item.cas() })
    };
    let Some(old) = old else {
        return match (command.op, command.initial) {
            (_, Some(initial)) => count(initial, fresh),
            (Op::Add, _) => put(fresh),
            _ => (Effect::None, Answer::NotFound),
        };
    };
    let checks_cas = command.op == Op::Cas || command.cas != 0;
    match command.op {
        op if op == Op::Add || checks_cas && command.cas != old.cas() => {
            (Effect::None, Answer::Exists)
        }
        Op::Delete => (Effect::Delete, Answer::Done),
        Op::Touch | Op::GetAndTouch => put(Item { deadline_ms: fresh.deadline_ms, ..old }),
        Op::Increment | Op::Decrement => match (old.counter(), command.op) {
            (None, _) => (Effect::None, Answer::NotNumeric),
            (Some(value), Op::Increment) => count(value.wrapping_add(command.delta), old),
            (Some(value), _) => count(value.saturating_sub(command.delta), old),
        },
        Op::Append | Op::Prepend if old.value.len() + fresh.value.len() > value_bytes_max => {
            // As memcached has it, which for these commands is spelt "not stored".
            (Effect::None, Answer::NotFound)
        }
        Op::Append | Op::Prepend => {
            let mut parts = [old.value, fresh.value];
            parts.rotate_left((command.op == Op::Prepend).into());
            put(Item { value: &parts.concat(), version: fresh.version, ..old })
        }
        _ => put(fresh),
    }
}

impl Front for Memcached<'_> {
    #[inline(always)]
    fn split(frames: &[u8]) -> Option<(&[u8], u32)> {
        Frame::first(frames).map(|frame| (frame.0, frame.space()))
    }

    #[inline(always)]
    fn kind(frame: &[u8]) -> u64 {
        match Frame(frame).op() {
            Op::Get => kind::SELECT,
            Op::Set | Op::Replace | Op::Cas => kind::REPLACE,
            Op::Add => kind::INSERT,
            Op::Delete | Op::Discard => kind::DELETE,
            op if op.has_item() => kind::UPDATE,
            Op::End => crate::meters::UNCOUNTED,
            _ => 0,
        }
    }

    #[inline(always)]
    fn number(frame: &[u8]) -> Option<u32> {
        Some(Frame(frame).number())
    }

    #[inline(always)]
    fn key<'a>(frame: &'a [u8], _: &SpaceDef, _: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        Some(Frame(frame).index_key())
    }

    #[inline(always)]
    fn read(&self, frame: &[u8], read: Read<'_>, out: &mut Replies) -> Result<Option<u64>> {
        let (command, mut digits) = (Frame(frame).command(), itoa::Buffer::new());
        let (tuple, seen) = read.space.get_seen(0, Frame(frame).index_key(), read.committed)?;
        let answer = match tuple {
            Some(tuple) => found(&Item::decode(tuple, &mut digits)?, &command),
            None => Answer::NotFound,
        };
        self.answer(&command, answer, &mut out.tail);
        Ok(Some(seen))
    }

    #[inline(always)]
    fn write(
        &self,
        frame: &[u8],
        table: &mut impl Table,
        draft: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (command, key) = (Frame(frame).command(), Frame(frame).index_key());
        let mut digits = itoa::Buffer::new();
        let fresh = Item {
            value: command.value,
            flags: command.flags,
            deadline_ms: deadline_ms(command.exptime, self.core.shared.now_ms()),
            version: table.serial() as u32,
        };
        draft.clear();
        let (effect, mut answer) = match command.op {
            Op::Set => {
                fresh.encode(command.key, draft);
                (Effect::Put, stored(&fresh, &command))
            }
            Op::Discard => (Effect::Delete, Answer::TooLarge),
            _ => {
                let old = table.get(key)?.map(|old| Item::decode(old, &mut digits)).transpose()?;
                decide(&command, old, fresh, self.value_bytes_max, draft)
            }
        };
        match effect {
            Effect::None => {}
            Effect::Delete => {
                table.write(kind::DELETE, &SpaceRequest { key, ..Default::default() })?;
            }
            Effect::Put => {
                table.write(kind::REPLACE, &SpaceRequest { tuple: draft, ..Default::default() })?;
                if matches!(command.op, Op::Touch | Op::GetAndTouch) {
                    answer = found(&Item::decode(draft, &mut digits)?, &command);
                }
            }
        }
        self.answer(&command, answer, out);
        Ok(())
    }

    fn without_space(&self, frame: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let command = Frame(frame).command();
        match command.op {
            op if op.has_item() => refuse!(NO_SUCH_SPACE, "the space for this key does not exist"),
            Op::TooLarge => command.answer(Answer::TooLarge, out),
            _ => command.answer(Answer::Done, out),
        }
        Ok(())
    }

    #[cold]
    fn refuse(&self, frame: &[u8], error: &Error, out: &mut Vec<u8>) {
        self.answer(&Frame(frame).command(), Answer::Failed(error), out);
    }
}
