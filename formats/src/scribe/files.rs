//! The names and the records of the files that Scribe writes.

use std::path::PathBuf;
use std::time::Duration;

/// Leaves a file name room for a date and a number.
const NAME_BYTES_MAX: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    Never,
    Hourly { minute: i8 },
    Daily { hour: i8, minute: i8 },
    Every(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Plain { adds_newline: bool, has_category: bool, chunk_bytes: Option<u64> },
    Thrift { chunk_bytes: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStore {
    /// `file_path` as configured. `path` also has a bucket's folder.
    pub root: PathBuf,
    pub path: PathBuf,
    pub sub_directory: Option<String>,
    pub uses_host_name: bool,
    pub base: Option<String>,
    pub has_link: bool,
    pub link_base: Option<String>,
    pub bytes_max: Option<u64>,
    pub rotation: Rotation,
    pub rotates_on_open: bool,
    pub writes_meta: bool,
    pub writes_stats: bool,
    pub framing: Framing,
}

impl Framing {
    pub const BARE: Self =
        Self::Plain { adds_newline: false, has_category: false, chunk_bytes: None };

    /// Appends a record to `out`, which will be written at `start` in its file. Returns `false`
    /// for an empty message in a thriftfile, whose record would read as padding.
    #[inline]
    pub fn append(self, out: &mut Vec<u8>, start: u64, category: &[u8], message: &[u8]) -> bool {
        let mut pad = |record_bytes: usize, chunk_bytes: u64| {
            let used = (start + out.len() as u64) % chunk_bytes;
            if used > 0 && used + record_bytes as u64 > chunk_bytes {
                out.resize(out.len() + (chunk_bytes - used) as usize, 0);
            }
        };
        match self {
            Self::Plain { adds_newline, has_category, chunk_bytes } => {
                if let Some(chunk_bytes) = chunk_bytes {
                    let heading = if has_category { category.len() + 1 } else { 0 };
                    pad(heading + message.len() + usize::from(adds_newline), chunk_bytes);
                }
                if has_category {
                    out.extend_from_slice(category);
                    out.push(b'\n');
                }
                out.extend_from_slice(message);
                if adds_newline {
                    out.push(b'\n');
                }
            }
            Self::Thrift { .. } if message.is_empty() => return false,
            Self::Thrift { chunk_bytes } => {
                pad(4 + message.len(), chunk_bytes);
                out.extend((message.len() as u32).to_ne_bytes());
                out.extend_from_slice(message);
            }
        }
        true
    }

    pub fn message_bytes_max(self) -> Option<u64> {
        match self {
            Self::Thrift { chunk_bytes } => Some(chunk_bytes.saturating_sub(4)),
            Self::Plain { .. } => None,
        }
    }
}

/// `stem` is the base name, with `-YYYY-MM-DD` if the store rotates by time.
pub fn numbered_name(stem: &str, number: u64) -> String {
    format!("{stem}_{number:05}")
}

pub fn number_in(name: &str, stem: &str) -> Option<u64> {
    let number = name.strip_prefix(stem)?.strip_prefix('_')?.parse::<u32>().ok()?.into();
    (numbered_name(stem, number) == name).then_some(number)
}

/// A category as one component of a path. Ordinary names stay as they are, and no two names give
/// the same result.
pub fn path_name(category: &[u8]) -> String {
    let mut name = String::new();
    for chunk in category.utf8_chunks() {
        for (at, char) in chunk.valid().char_indices() {
            let next = chunk.valid().as_bytes().get(at + 1..at + 3).unwrap_or_default();
            let looks_escaped = next.len() == 2 && next.iter().all(u8::is_ascii_hexdigit);
            match char {
                '%' if looks_escaped => name.push_str("%25"),
                '.' if name.is_empty() => name.push_str("%2E"),
                '/' | '\0'..'\x20' | '\x7f' => name += &format!("%{:02X}", char as u8),
                _ => name.push(char),
            }
        }
        name.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    if name.len() > NAME_BYTES_MAX {
        name.truncate(name.floor_char_boundary(NAME_BYTES_MAX - 16));
        name += &format!("~{:032x}", super::route::fingerprint(category));
    }
    name
}

/// The record at the start of a Scribe spool file, and its length with its head.
pub fn spool_record(input: &[u8]) -> Option<(&[u8], usize)> {
    let (head, rest) = input.split_first_chunk()?;
    let len = u32::from_le_bytes(*head) as usize;
    Some((rest.get(..len)?, 4 + len))
}
