//! A log file's bytes by offset, whether or not it is gzipped.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use flate2::bufread::MultiGzDecoder;
use roundhouse_formats::stored::tail::FileId;
use roundhouse_io::host;

const GZIP: &[u8] = b"\x1f\x8b\x08";
const OTHER_PACKINGS: [(&str, usize, &[u8]); 6] = [
    ("zstd", 0, b"\x28\xb5\x2f\xfd"),
    ("xz", 0, b"\xfd7zXZ\0"),
    ("bzip2", 4, b"1AY&SY"),
    ("lz4", 0, b"\x04\x22\x4d\x18"),
    ("zip", 0, b"PK\x03\x04"),
    ("compress", 0, b"\x1f\x9d"),
];
const UNPACK_BYTES: u64 = 64 << 10;
/// A fingerprint looks this far back from the place that is being read.
const KEPT_BEHIND: u64 = 1024;

/// What `stat` says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub id: FileId,
    pub size: u64,
    pub modified_ns: u64,
    /// A rename or an unlink counts too.
    pub changed_ns: u64,
    pub is_deleted: bool,
    pub is_regular: bool,
}

impl Facts {
    pub fn at(path: &Path) -> io::Result<Self> {
        path.metadata().map(Self::from)
    }

    pub fn age(&self) -> Duration {
        Duration::from_nanos(unix_ns(SystemTime::now()).saturating_sub(self.changed_ns))
    }
}

impl From<Metadata> for Facts {
    fn from(file: Metadata) -> Self {
        let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        let born_ns = file.created().map_or(0, unix_ns);
        Self {
            id: FileId { device: file.dev(), inode: file.ino(), born_ns },
            size: file.len(),
            modified_ns: file.modified().map_or(0, unix_ns),
            changed_ns: changed.as_nanos() as u64,
            is_deleted: file.nlink() == 0,
            is_regular: file.is_file(),
        }
    }
}

pub fn unix_ns(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub struct Source {
    file: File,
    unpacker: Option<Box<Unpacker>>,
}

struct Unpacker {
    decoder: MultiGzDecoder<BufReader<File>>,
    window: Vec<u8>,
    window_at: u64,
    has_ended: bool,
    is_cut: bool,
}

impl Source {
    /// Fails with `NotFound` if the name now belongs to another file.
    pub fn open(path: &Path, id: FileId) -> io::Result<Self> {
        let mut source = Self { file: host::open_promptly(path)?, unpacker: None };
        if source.facts()?.id != id {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut magic = [0; 10];
        let len = source.read(0, &mut magic)?;
        let has =
            |at: usize, mark: &[u8]| magic[..len].get(at..).is_some_and(|it| it.starts_with(mark));
        if let Some((name, ..)) = OTHER_PACKINGS.iter().find(|(_, at, mark)| has(*at, mark)) {
            let cause = format!("it is compressed with {name}, and only gzip can be read");
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        if has(0, GZIP) {
            source.unpacker = Some(Unpacker::new(&source.file)?);
        }
        Ok(source)
    }

    pub fn facts(&self) -> io::Result<Facts> {
        self.file.metadata().map(Facts::from)
    }

    pub fn is_packed(&self) -> bool {
        self.unpacker.is_some()
    }

    /// A gzipped file ended early: it is damaged, or still being written.
    pub fn is_cut(&self) -> bool {
        self.unpacker.as_ref().is_some_and(|unpacker| unpacker.is_cut)
    }

    /// Only zeros lie before this. `None` if there is nothing else.
    pub fn first_data(&self) -> io::Result<Option<u64>> {
        if self.is_packed() { Ok(Some(0)) } else { host::first_data(&self.file) }
    }

    /// Fills `buffer` unless the file ends first. A gzipped file is quick only in rising order.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(unpacker) = &mut self.unpacker {
            if offset < unpacker.window_at {
                *unpacker = Unpacker::new(&self.file)?;
            }
            return unpacker.read(offset, buffer);
        }
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64)? {
                0 => break,
                count => filled += count,
            }
        }
        Ok(filled)
    }

    /// Adds to `bytes` what the file has of the `len` bytes at `offset`.
    pub fn append(&mut self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let before = bytes.len();
        bytes.resize(before + len, 0);
        let count = self.read(offset, &mut bytes[before..])?;
        bytes.truncate(before + count);
        Ok(count)
    }
}

impl Unpacker {
    fn new(file: &File) -> io::Result<Box<Self>> {
        let mut file = file.try_clone()?;
        file.rewind()?;
        let decoder = MultiGzDecoder::new(BufReader::with_capacity(32 << 10, file));
        Ok(Box::new(Self {
            decoder,
            window: Vec::new(),
            window_at: 0,
            has_ended: false,
            is_cut: false,
        }))
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted_end = offset + buffer.len() as u64;
        while self.window_at + (self.window.len() as u64) < wanted_end && !self.has_ended {
            let spent = offset.saturating_sub(KEPT_BEHIND).saturating_sub(self.window_at);
            let spent = spent.min(self.window.len() as u64);
            self.window.drain(..spent as usize);
            self.window_at += spent;
            match self.decoder.by_ref().take(UNPACK_BYTES).read_to_end(&mut self.window) {
                Ok(count) => self.has_ended = count == 0,
                Err(error) if error.raw_os_error().is_some() => return Err(error),
                Err(_) => (self.has_ended, self.is_cut) = (true, true),
            }
        }
        let held = self.window.get((offset - self.window_at) as usize..).unwrap_or_default();
        let len = held.len().min(buffer.len());
        buffer[..len].copy_from_slice(&held[..len]);
        Ok(len)
    }
}
