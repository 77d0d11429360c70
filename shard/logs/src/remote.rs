//! Reads and searches as the command line and the server exchange them. A read's blocks travel as
//! they are stored, so the reader unpacks them, not the core.

use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::search::Conditions;
use roundhouse_formats::stored::messages::{Block, BlockHead, Codec};
use roundhouse_formats::tuple;

use crate::text::Format;
use crate::tiers::sources::Stretch;
use crate::{Findings, Page, Query, Search, Show, Start};

impl Start {
    pub fn to_value(&self) -> Value {
        match self {
            Self::Offset(offset) => tuple!["offset", *offset],
            Self::Time(time) => tuple!["time", *time],
            Self::Consumer(name) => tuple!["consumer", &name[..]],
            Self::End => tuple!["end"],
        }
    }

    pub fn from_value(value: &Value) -> Option<Self> {
        Some(match value[0].as_str()? {
            "offset" => Self::Offset(value[1].as_u64()?),
            "time" => Self::Time(value[1].as_u64()?),
            "consumer" => Self::Consumer(value[1].as_slice()?.into()),
            "end" => Self::End,
            _ => return None,
        })
    }
}

impl Query {
    pub fn to_value(&self) -> Value {
        tuple![&self.category[..], self.start.to_value(), self.wait.as_millis() as u64]
    }

    pub fn from_value(value: &Value) -> Option<Self> {
        let (category, wait) =
            (value[0].as_slice()?.into(), Duration::from_millis(value[2].as_u64()?));
        Some(Self { category, start: Start::from_value(&value[1])?, wait })
    }
}

impl Page {
    pub fn into_value(self) -> Value {
        let block = |block| {
            let Block { head, body } = std::sync::Arc::unwrap_or_clone(block);
            let BlockHead { first, end, first_time, last_time, plain_bytes, codec } = head;
            tuple![first, end, last_time, plain_bytes, codec as u8, first_time, body]
        };
        tuple![self.from, self.next, self.end, Value::from_iter(self.blocks.into_iter().map(block))]
    }

    pub fn from_value(value: Value) -> Option<Self> {
        let block = |value: Value| {
            let number = |at: usize| value[at].as_u64();
            let codec = [Codec::Plain, Codec::Lz4, Codec::Zstd]
                .into_iter()
                .find(|it| number(4) == Some(*it as u64))?;
            let (first, end, last_time) = (number(0)?, number(1)?, number(2)?);
            let head = BlockHead {
                first,
                end,
                first_time: number(5)?,
                last_time,
                plain_bytes: number(3)? as u32,
                codec,
            };
            Some(Block { head, body: last(value)?.try_into().ok()? }.into())
        };
        let (from, next, end) = (value[0].as_u64()?, value[1].as_u64()?, value[2].as_u64()?);
        let blocks = Vec::<Value>::try_from(last(value)?).ok()?.into_iter().map(block);
        Some(Self { blocks: blocks.collect::<Option<_>>()?, from, next, end })
    }
}

fn stretch_value(done: &Option<Stretch>) -> Value {
    done.as_ref().map_or(Value::Nil, |it| tuple![&*it.category, it.offsets.end, it.end])
}

fn stretch_from(value: &Value) -> Option<Stretch> {
    let (category, next) = (value[0].as_slice()?.into(), value[1].as_u64()?);
    Some(Stretch { category, offsets: next..next, end: value[2].as_u64()? })
}

fn list<T, All: FromIterator<T>>(value: &Value, item: impl Fn(&Value) -> Option<T>) -> Option<All> {
    value.as_array()?.iter().map(item).collect()
}

impl Search {
    pub fn to_value(&self) -> Value {
        let Conditions { words, regexes, fields } = &self.conditions;
        let texts = |texts: &[String]| Value::from_iter(texts.iter().map(String::as_str));
        let show = match self.show {
            Show::All => tuple!["all"],
            Show::First(count) => tuple!["first", count],
            Show::Last(count) => tuple!["last", count],
        };
        tuple![
            Value::from_iter(self.categories.iter().map(Vec::as_slice)),
            tuple![texts(words), texts(regexes), texts(fields)],
            tuple![self.times.start, self.times.end, self.every.map_or(Value::Nil, Value::from)],
            show,
            self.format == Format::Json,
            stretch_value(&self.done),
        ]
    }

    pub fn from_value(value: &Value) -> Option<Self> {
        let texts = |at: usize| list(&value[1][at], |text| text.as_str().map(String::from));
        Some(Self {
            categories: list(&value[0], |name| name.as_slice().map(Vec::from))?,
            conditions: Conditions { words: texts(0)?, regexes: texts(1)?, fields: texts(2)? },
            times: value[2][0].as_u64()?..value[2][1].as_u64()?,
            every: value[2][2].as_u64(),
            show: match (value[3][0].as_str()?, value[3][1].as_u64()) {
                ("all", _) => Show::All,
                ("first", Some(count)) => Show::First(count),
                ("last", Some(count)) => Show::Last(count),
                _ => return None,
            },
            format: if value[4].as_bool()? { Format::Json } else { Format::Lines },
            done: stretch_from(&value[5]),
        })
    }
}

impl Findings {
    pub fn into_value(self) -> Value {
        tuple![
            tuple![self.matches, self.scanned_bytes, self.skipped_blocks, self.downloaded_bytes],
            Value::from_iter(self.counts.into_iter().map(|(time, count)| tuple![time, count])),
            Value::from_iter(self.hits.into_iter().map(|(time, text)| tuple![time, text])),
            stretch_value(&self.done),
            self.text,
        ]
    }

    pub fn from_value(value: Value) -> Option<Self> {
        let number = |at: usize| value[0][at].as_u64();
        Some(Self {
            matches: number(0)?,
            scanned_bytes: number(1)?,
            skipped_blocks: number(2)?,
            downloaded_bytes: number(3)?,
            counts: list(&value[1], |it| it[0].as_u64().zip(it[1].as_u64()))?,
            hits: list(&value[2], |it| Some((it[0].as_u64()?, it[1].as_slice()?.into())))?,
            done: stretch_from(&value[3]),
            text: last(value)?.try_into().ok()?,
        })
    }
}

fn last(array: Value) -> Option<Value> {
    Vec::<Value>::try_from(array).ok()?.pop()
}
