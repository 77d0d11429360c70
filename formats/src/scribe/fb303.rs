//! The calls of fb303, the service that Scribe's port also answers for monitoring.

use crate::thrift::{Header, Malformed, Reader, Write, kind};

pub const ALIVE: i32 = 2;
pub const STOPPING: i32 = 3;
pub const WARNING: i32 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Query {
    Name,
    Version,
    Status,
    StatusDetails,
    Counters,
    Counter(Vec<u8>),
    SetOption(Vec<u8>, Vec<u8>),
    Option(Vec<u8>),
    Options,
    CpuProfile,
    AliveSince,
    Reinitialize,
    Shutdown,
}

pub enum Answer {
    Nothing,
    Text(Vec<u8>),
    Status(i32),
    Number(i64),
    /// Of `Text` or of `Number`, as the type says.
    Map(u8, Vec<(Vec<u8>, Answer)>),
}

impl Query {
    /// `None` for a method that fb303 does not have.
    pub fn decode(method: &[u8], mut input: Reader<'_>) -> Result<Option<Self>, Malformed> {
        let [mut first, mut second] = [Vec::new(), Vec::new()];
        while let Some(field) = input.field()? {
            match field {
                (kind::STRING, 1) => first = input.string()?.into(),
                (kind::STRING, 2) => second = input.string()?.into(),
                (kind, _) => input.skip(kind)?,
            }
        }
        Ok(Some(match method {
            b"getName" => Self::Name,
            b"getVersion" => Self::Version,
            b"getStatus" => Self::Status,
            b"getStatusDetails" => Self::StatusDetails,
            b"getCounters" => Self::Counters,
            b"getCounter" => Self::Counter(first),
            b"setOption" => Self::SetOption(first, second),
            b"getOption" => Self::Option(first),
            b"getOptions" => Self::Options,
            b"getCpuProfile" => Self::CpuProfile,
            b"aliveSince" => Self::AliveSince,
            b"reinitialize" => Self::Reinitialize,
            b"shutdown" => Self::Shutdown,
            _ => return Ok(None),
        }))
    }
}

impl Answer {
    pub fn encode(&self, call: Header<'_>) -> Vec<u8> {
        call.reply(|out| {
            let kind = match self {
                Self::Nothing => return,
                Self::Text(_) => kind::STRING,
                Self::Status(_) => kind::I32,
                Self::Number(_) => kind::I64,
                Self::Map(..) => kind::MAP,
            };
            out.put_field(kind, 0);
            self.put(out);
        })
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Nothing => {}
            Self::Text(text) => out.put_string(text),
            Self::Status(status) => out.extend(status.to_be_bytes()),
            Self::Number(number) => out.extend(number.to_be_bytes()),
            Self::Map(values, pairs) => {
                out.extend([kind::STRING, *values]);
                out.put_count(pairs.len());
                for (name, value) in pairs {
                    out.put_string(name);
                    value.put(out);
                }
            }
        }
    }
}
