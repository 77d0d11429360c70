//! Messages and places as people write and read them, on the command line and over HTTP alike.

use std::io::Write;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, civil};
use roundhouse_formats::config::Time;
pub use roundhouse_formats::inputs::http::{lines, without_bom};
use roundhouse_formats::stored::messages::Message;

use crate::Start;

impl FromStr for Start {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, at) =
            (text.trim(), |time: Timestamp| Self::Time(time.as_millisecond().max(0) as u64));
        let local =
            |time: civil::DateTime| Some(time.to_zoned(TimeZone::system()).ok()?.timestamp());
        let ago =
            |Time(time)| Timestamp::now().checked_sub(SignedDuration::try_from(time).ok()?).ok();
        let has_unit = text.ends_with(char::is_alphabetic);
        (text.parse().ok().map(Self::Offset))
            .or(text.eq_ignore_ascii_case("end").then_some(Self::End))
            .or(text.parse().ok().map(at))
            .or(text.parse().ok().and_then(local).map(at))
            .or(text.parse().ok().filter(|_| has_unit).and_then(ago).map(at))
            .ok_or_else(|| {
                format!("`{text}` is not an offset, `end`, a time such as 2026-03-09T14:05Z, or an age such as 15m")
            })
    }
}

/// A time or an age, as milliseconds since 1970.
pub fn parse_time(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(Start::Time(time)) => Ok(time),
        _ => {
            Err(format!("`{text}` is not a time such as 2026-03-09T14:05Z, or an age such as 15m"))
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Each message, with a line end unless it has one.
    #[default]
    Lines,
    /// An object a line. A message that is not UTF-8 is in `base64` instead of `message`.
    Json,
}

pub fn time_text(milliseconds: u64) -> String {
    format!("{:.3}", Timestamp::from_millisecond(milliseconds as i64).unwrap_or(Timestamp::MAX))
}

/// Renders messages one after another.
pub struct Printer {
    format: Format,
    /// Most messages have the time of the one before.
    time: (u64, String),
    /// Names the category on each line.
    prefix: Vec<u8>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, time: (0, time_text(0)), prefix: Vec::new() }
    }

    /// From now on each message comes with this category.
    pub fn name(&mut self, category: &[u8]) {
        let as_json = serde_json::Value::from(String::from_utf8_lossy(category));
        self.prefix = match self.format {
            Format::Lines => [category, b": "].concat(),
            Format::Json => format!(r#""category":{as_json},"#).into(),
        };
    }

    #[inline]
    pub fn print(&mut self, message: Message<'_>, out: &mut Vec<u8>) {
        out.extend((self.format == Format::Json).then_some(b'{'));
        out.extend_from_slice(&self.prefix);
        if self.format == Format::Lines {
            out.extend_from_slice(message.bytes);
            return out.extend((!message.bytes.ends_with(b"\n")).then_some(b'\n'));
        }
        if self.time.0 != message.stamp.time {
            self.time = (message.stamp.time, time_text(message.stamp.time));
        }
        let written = write!(out, r#""offset":{},"time":"{}","#, message.offset, self.time.1);
        let written = written.and_then(|()| match str::from_utf8(message.bytes) {
            Ok(text) => {
                out.extend_from_slice(br#""message":"#);
                Ok(serde_json::to_writer(&mut *out, text)?)
            }
            Err(_) => write!(out, r#""base64":"{}""#, STANDARD.encode(message.bytes)),
        });
        written.expect("writing to a Vec cannot fail");
        out.extend_from_slice(b"}\n");
    }
}
