//! One log, and the file that holds it at present.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use roundhouse_formats::stored::tail::{FileId, Log};

use crate::fingerprint;
use crate::records::Cutter;
use crate::source::{Facts, Source};

/// The size of a gzipped file that has not been read to its end.
pub const UNKNOWN_SIZE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Under the name that writers open.
    Live,
    Rotated,
    /// Deleted, or under a name that no rule knows.
    Departed,
    /// No file is known to hold it, since this time.
    Missing(Instant),
}

/// Why a log cannot be read now. In each case its family needs another look.
#[derive(Debug)]
pub enum Trouble {
    /// Its name leads to another file.
    Moved,
    /// Its file has been truncated or overwritten.
    Replaced,
    Failed(io::Error),
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle => Self::Moved,
            _ => Self::Failed(error),
        }
    }
}

pub struct Stream {
    pub log: Log,
    /// `log` differs from the checkpoint's.
    pub is_dirty: bool,
    pub place: Place,
    pub cutter: Cutter,
    /// Where its first line starts.
    pub begin: u64,
    /// Its size when this round began. Later logs of the family wait until that is read.
    pub limit: u64,
    /// The size at which the unread rest proved to be an unfinished record.
    pub held_at: Option<u64>,
    /// That rest has no whole line.
    pub is_bare: bool,
    /// A gzipped copy of a deleted file that is still being drained.
    pub copy: Option<FileId>,
    /// It was live when the agent last ran, and has not been found since.
    pub is_unaccounted: bool,
    /// It is gzipped, and ends early.
    pub is_cut: bool,
    pub source: Option<Source>,
    facts: Facts,
    changed: Instant,
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

impl Stream {
    pub fn new(mut log: Log, cutter: &Cutter) -> Self {
        let (cutter, bom_bytes) = cutter.for_head(&log.print.head);
        let (begin, now) = (log.print.start + bom_bytes as u64, Instant::now());
        log.offset = log.offset.max(begin);
        Self {
            is_dirty: false,
            place: Place::Missing(now),
            cutter,
            begin,
            limit: 0,
            held_at: None,
            is_bare: false,
            copy: None,
            is_unaccounted: false,
            is_cut: false,
            source: None,
            facts: Facts::default(),
            changed: now,
            log,
        }
    }

    pub fn path(&self) -> &Path {
        path(&self.log.path)
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.place, Place::Missing(_))
    }

    pub fn is_packed(&self) -> bool {
        self.log.packed_bytes.is_some()
    }

    /// Deleted, and still open.
    pub fn is_deleted(&self) -> bool {
        self.place == Place::Departed && self.was_deleted()
    }

    pub fn was_deleted(&self) -> bool {
        self.facts.is_deleted
    }

    pub fn has_unread(&self) -> bool {
        !self.is_missing() && self.log.offset < self.log.size
    }

    /// How long it has been neither written nor renamed.
    pub fn quiet(&self) -> Duration {
        self.changed.elapsed()
    }

    /// Takes a file for its own. `source` is open on it, unless it is the file that it had.
    pub fn settle_in(&mut self, path: &Path, facts: Facts, source: Option<Source>) {
        if let Some(source) = source {
            let was_drained = self.facts.is_deleted && self.log.offset >= self.log.size;
            self.log.packed_bytes = source.is_packed().then_some(facts.size);
            self.log.size = match source.is_packed() {
                true if was_drained => self.log.size,
                true => UNKNOWN_SIZE,
                false => facts.size,
            };
            self.source = Some(source).filter(|source| !source.is_packed());
            (self.held_at, self.copy, self.is_dirty) = (None, None, true);
        }
        if self.path() != path || self.log.file != facts.id || self.log.missing_since.is_some() {
            (self.log.path, self.log.file, self.log.missing_since) = (bytes(path), facts.id, None);
            self.is_dirty = true;
        }
        (self.place, self.is_unaccounted) = (Place::Departed, false);
        if self.facts.id != facts.id {
            self.changed = Instant::now().checked_sub(facts.age()).unwrap_or(self.changed);
            // The difference in size makes the next poll look at the content.
            self.facts = Facts { size: u64::MAX, ..facts };
        }
    }

    pub fn go_missing(&mut self) {
        if !self.is_missing() {
            (self.place, self.source) = (Place::Missing(Instant::now()), None);
        }
    }

    fn open(&mut self) -> Result<&mut Source, Trouble> {
        let source = match self.source.take() {
            Some(source) => source,
            None => Source::open(self.path(), self.log.file)?,
        };
        if source.is_packed() != self.is_packed() {
            return Err(self.disown());
        }
        Ok(self.source.insert(source))
    }

    fn disown(&mut self) -> Trouble {
        self.go_missing();
        (self.log.file, self.is_dirty) = (FileId::default(), true);
        Trouble::Replaced
    }

    /// Learns the file's size, and returns whether anything has changed.
    pub fn poll(&mut self) -> Result<bool, Trouble> {
        let facts = match &self.source {
            Some(source) => source.facts().inspect_err(|_| self.source = None)?,
            None => Facts::at(self.path())?,
        };
        if facts.id != self.log.file {
            return Err(Trouble::Moved);
        } else if facts == self.facts {
            return Ok(false);
        }
        match self.log.packed_bytes {
            None => {
                self.verify()?;
                self.is_dirty |= self.log.size != facts.size;
                self.log.size = facts.size;
            }
            Some(bytes) if bytes == facts.size => {}
            Some(_) => {
                let mut source = Source::open(self.path(), self.log.file)?;
                if fingerprint::compare(&self.log.print, &mut source)?
                    != fingerprint::Likeness::Same
                {
                    return Err(self.disown());
                }
                (self.log.packed_bytes, self.log.size) = (Some(facts.size), UNKNOWN_SIZE);
                (self.source, self.is_dirty) = (None, true);
            }
        }
        if (facts.changed_ns, facts.size)
            != (self.facts.changed_ns, self.facts.size.min(facts.size))
        {
            self.changed = Instant::now();
        }
        self.facts = facts;
        Ok(true)
    }

    /// Checks that its file still holds it.
    pub fn verify(&mut self) -> Result<(), Trouble> {
        self.open()?;
        let source = self.source.as_mut().expect("it was just opened");
        if source.is_packed() || fingerprint::still_holds(&self.log.print, source)? {
            return Ok(());
        }
        Err(self.disown())
    }

    /// Reads bytes that are certain to be this log's, even if the file is truncated meanwhile.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<usize, Trouble> {
        self.open()?;
        let source = self.source.as_mut().expect("it was just opened");
        let len = source.read(offset, buffer)?;
        let end = offset + len as u64;
        let print = fingerprint::extended(&self.log.print, source, if len > 0 { end } else { 0 })?;
        // Had the file changed before or during those reads, the old samples would be gone by now.
        self.verify()?;
        let is_short = len < buffer.len();
        if is_short && self.is_packed() {
            (self.log.size, self.is_dirty) = (end, true);
            self.is_cut = self.source.as_ref().is_some_and(Source::is_cut);
        } else if is_short {
            self.log.size = self.log.size.min(end);
        }
        self.log.print = print.ok_or(Trouble::Moved)?;
        Ok(len)
    }

    pub fn append(&mut self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> Result<(), Trouble> {
        let before = bytes.len();
        bytes.resize(before + len, 0);
        let len = self.read(offset, &mut bytes[before..])?;
        bytes.truncate(before + len);
        Ok(())
    }

    pub fn advance(&mut self, bytes: u64) {
        self.log.offset += bytes;
        (self.held_at, self.is_dirty) = (None, true);
    }
}
