//! Reads as the command line and the server exchange them. Blocks travel as they are stored, so
//! the reader unpacks them, not the core.

use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::stored::messages::{Block, BlockHead, Codec};
use roundhouse_formats::tuple;

use crate::{Page, Query, Start};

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
            tuple![head.first, head.end, head.last_time, head.plain_bytes, head.codec as u8, body]
        };
        tuple![self.from, self.next, self.end, Value::from_iter(self.blocks.into_iter().map(block))]
    }

    pub fn from_value(value: Value) -> Option<Self> {
        let block = |value: Value| {
            let number = |at: usize| value[at].as_u64();
            let codec =
                [Codec::Plain, Codec::Lz4].into_iter().find(|it| number(4) == Some(*it as u64))?;
            let (first, end, last_time) = (number(0)?, number(1)?, number(2)?);
            let head = BlockHead { first, end, last_time, plain_bytes: number(3)? as u32, codec };
            Some(Block { head, body: last(value)?.try_into().ok()? }.into())
        };
        let (from, next, end) = (value[0].as_u64()?, value[1].as_u64()?, value[2].as_u64()?);
        let blocks = Vec::<Value>::try_from(last(value)?).ok()?.into_iter().map(block);
        Some(Self { blocks: blocks.collect::<Option<_>>()?, from, next, end })
    }
}

fn last(array: Value) -> Option<Value> {
    Vec::<Value>::try_from(array).ok()?.pop()
}
