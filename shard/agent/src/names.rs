//! What rotation does to a file's name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const PACKED: [&[u8]; 7] = [b".gz", b".zst", b".xz", b".bz2", b".lz4", b".zip", b".Z"];
const DATE_DIGITS_MIN: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Generation {
    Number(u32),
    Date(Vec<u8>),
    /// Only compressed.
    Unmarked,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Rotated {
    /// The name of the live file.
    pub base: Vec<u8>,
    pub generation: Generation,
    /// `worker.2.log` may as well be the live file of a second worker.
    pub is_doubtful: bool,
}

/// `app.log.1`, `app.1.log`, `app.log-20240131` and `app-2024-01-31.log`, compressed or not, all
/// come from `app.log`. A name can read in several ways; the likeliest is first.
pub fn readings(name: &OsStr) -> Vec<Rotated> {
    let name = name.as_bytes();
    let unpacked = PACKED.iter().find_map(|ending| name.strip_suffix(*ending));
    let plain = unpacked.unwrap_or(name);
    let mut readings = Vec::new();
    let mut read = |stem: &[u8], extension: &[u8]| {
        readings.extend(marks(stem).map(|(stem, generation)| Rotated {
            base: [stem, extension].concat(),
            is_doubtful: !extension.is_empty() && matches!(generation, Generation::Number(_)),
            generation,
        }));
    };
    read(plain, b"");
    if let Some(dot) = plain.iter().rposition(|&byte| byte == b'.')
        && plain[dot..].iter().any(u8::is_ascii_alphabetic)
    {
        read(&plain[..dot], &plain[dot..]);
    }
    readings.extend(unpacked.map(|base| Rotated {
        base: base.into(),
        generation: Generation::Unmarked,
        is_doubtful: false,
    }));
    readings
}

/// Each way in which the text ends in a number or a date, the longest mark first.
fn marks(text: &[u8]) -> impl Iterator<Item = (&[u8], Generation)> {
    let in_mark = text.iter().rev().take_while(|byte| b"0123456789-_.:T".contains(byte)).count();
    ((text.len() - in_mark).max(1)..text.len()).filter_map(move |at| {
        let (separator, mark) = (text[at], &text[at + 1..]);
        let is_number = mark.iter().all(u8::is_ascii_digit);
        let opens_with_year = mark.get(..4).is_some_and(|year| year.iter().all(u8::is_ascii_digit));
        let digits = mark.iter().filter(|byte| byte.is_ascii_digit()).count();
        let generation = match separator {
            b'.' | b'-' | b'_' if digits >= DATE_DIGITS_MIN && opens_with_year => {
                Generation::Date(mark.into())
            }
            b'.' if is_number => Generation::Number(str::from_utf8(mark).ok()?.parse().ok()?),
            _ => return None,
        };
        Some((&text[..at], generation))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn base(name: &str) -> Option<String> {
        let first = readings(name.as_ref()).into_iter().next();
        first.map(|reading| String::from_utf8(reading.base).unwrap())
    }

    #[test]
    fn rotated_names_lead_back_to_the_live_one() {
        let names = "app.log.1 app.log.12.gz app.1.log app.3.log.gz app.log-20240131 app.log.gz \
            app.log.2024-01-31.gz app-2024-01-31T10-00-00.000.log app.log.20240131-101500 \
            app.2024-01-31.7.log.gz app.log-1706695200";
        for name in names.split(' ') {
            assert_eq!(base(name).as_deref(), Some("app.log"), "{name}");
        }
        assert_eq!(base("0.log.20240131-101500").as_deref(), Some("0.log"));
        assert_eq!(base("10.0.0.1.log.2").as_deref(), Some("10.0.0.1.log"));
    }

    #[test]
    fn other_names_are_not_rotated() {
        for name in ["app.log", "worker-1.log", "worker_12.log", "app2.log", ".1", "app.log.bak"] {
            assert_eq!(base(name), None, "{name}");
        }
    }
}
