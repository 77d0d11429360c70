//! A live file and the files that it was rotated into, as one sequence of logs.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use roundhouse_alerts::{Alerts, Kind, Problem};
use roundhouse_formats::stored::tail::Log;

use crate::Waits;
use crate::source::{Facts, unix_ns};
use crate::stream::{self, Place, Stream, Trouble, UNKNOWN_SIZE};
use crate::survey::Listing;

/// A family that changed this recently is looked at on every tick.
const BUSY_FOR: Duration = Duration::from_secs(2);
/// A file that was moved out of sight is followed until it has been quiet for this long.
const DEPARTED_FOR: Duration = Duration::from_secs(3600);
/// Logs whose whole folder is gone are remembered for this long, as it may only be unmounted.
const REMEMBERED_SECONDS: u64 = 7 * 24 * 3600;

pub struct Family {
    /// The path of the live file.
    pub base: PathBuf,
    pub listing: Listing,
    pub category: String,
    /// Oldest first.
    pub streams: Vec<Stream>,
    /// Files that hold no log yet: empty ones, and copies that are being made.
    pub watched: Vec<(PathBuf, Facts)>,
    pub problems: Vec<Problem>,
    /// Nothing is read until its files have been matched to its logs again.
    pub needs_survey: bool,
    /// Some log has not been read up to its limit.
    pub is_in_round: bool,
    /// It is not read before this, because reading failed.
    pub resume_at: Option<Instant>,
    /// There are descriptors enough to keep its files open.
    pub stays_open: bool,
    changed: Option<Instant>,
}

impl Family {
    pub fn new(base: PathBuf, listing: Listing, category: String) -> Self {
        Self {
            base,
            listing,
            category,
            streams: Vec::new(),
            watched: Vec::new(),
            problems: Vec::new(),
            needs_survey: true,
            is_in_round: false,
            resume_at: None,
            stays_open: true,
            changed: None,
        }
    }

    /// Takes in a log that the checkpoint or another family had.
    pub fn admit(&mut self, mut stream: Stream) {
        stream.log.family = stream::bytes(&self.base);
        stream.log.origin = stream::bytes(&self.listing.origin);
        (stream.is_dirty, self.needs_survey) = (true, true);
        self.streams.push(stream);
    }

    /// Whether it has, or lately had, a file under the live name.
    pub fn has_live_name(&self) -> bool {
        self.listing.members.iter().any(|member| member.generation.is_none())
            || self.streams.iter().any(|stream| stream.path() == self.base)
    }

    pub fn is_readable(&self) -> bool {
        !self.needs_survey && self.resume_at.is_none()
    }

    /// Nothing is left but an unfinished line of the live file, and every loss is reported.
    pub fn is_drained(&self) -> bool {
        let is_drained = |stream: &Stream| match stream.place {
            Place::Missing(_) => stream.log.missing_since.is_some(),
            Place::Live if !stream.is_packed() && stream.held_at == Some(stream.log.size) => {
                stream.is_bare || !stream.cutter.is_multiline()
            }
            _ => !stream.has_unread() && !stream.is_cut,
        };
        self.resume_at.is_some()
            || self
                .streams
                .iter()
                .all(|it| is_drained(it) || it.is_missing() && !self.problems.is_empty())
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.is_in_round || self.changed.is_some_and(|changed| now - changed < BUSY_FOR)
    }

    /// How many calls to `stat` one look at it takes.
    pub fn polled_count(&self) -> usize {
        self.streams.iter().filter(|stream| is_polled(stream)).count() + self.watched.len()
    }

    /// Sets each log's limit, newest first. A writer finishes with an old file before it writes
    /// to a new one, so all that precedes a log's limit lies within the limits of the older logs.
    pub fn begin_round(&mut self) {
        self.needs_survey |=
            self.watched.iter().any(|(path, seen)| Facts::at(path).ok() != Some(*seen));
        for at in (0..self.streams.len()).rev() {
            let stream = &mut self.streams[at];
            match if is_polled(stream) { stream.poll() } else { Ok(false) } {
                Ok(has_changed) => {
                    stream.limit = stream.log.size;
                    self.is_in_round |= stream.has_unread();
                    if has_changed {
                        self.changed = Some(Instant::now());
                    }
                }
                Err(trouble) => return self.meet(at, trouble),
            }
        }
    }

    /// Where descriptors are short, closes the files that can be opened again by name.
    pub fn rest(&mut self) {
        for stream in self.streams.iter_mut().filter(|_| !self.stays_open) {
            stream.source.take_if(|source| !source.is_packed() && stream.place != Place::Departed);
        }
    }

    pub fn meet(&mut self, at: usize, trouble: Trouble) {
        self.is_in_round = false;
        match trouble {
            Trouble::Moved | Trouble::Replaced => self.needs_survey = true,
            Trouble::Failed(error) => {
                self.problems = vec![Problem::new(self.streams[at].path().display(), error)];
                self.streams[at].source = None;
                self.resume_at = Some(Instant::now() + Duration::from_secs(1));
            }
        }
    }

    /// Closes the files that are finished, and reports logs that are gone. Returns the logs that
    /// can be forgotten.
    pub fn tidy(
        &mut self,
        waits: Waits,
        alerts: &Alerts,
        is_pending: impl Fn(u64) -> bool,
    ) -> Vec<u64> {
        if self.needs_survey {
            return Vec::new();
        }
        for stream in &mut self.streams {
            match stream.place {
                // A copy that cannot be opened yet may be the missing one.
                Place::Missing(since)
                    if since.elapsed() >= waits.rotate && self.problems.is_empty() =>
                {
                    mourn(stream, alerts);
                }
                _ if stream.has_unread() || stream.quiet() < waits.rotate => {}
                _ if stream.is_cut => {
                    stream.is_cut = false;
                    let cause =
                        format!("its gzip data is cut or damaged after {} bytes", stream.log.size);
                    alerts.report(Kind::FileLost, Problem::new(stream.path().display(), cause));
                }
                Place::Rotated => stream.source = None,
                Place::Departed if stream.is_deleted() || stream.quiet() > DEPARTED_FOR => {
                    stream.go_missing();
                    mourn(stream, alerts);
                    self.needs_survey = true;
                }
                Place::Missing(_) | Place::Live | Place::Departed => {}
            }
        }
        // A copy may yet prove to hold a missing log.
        if self.needs_survey || !self.problems.is_empty() {
            return Vec::new();
        }
        let is_spent = |stream: &mut Stream| {
            let is_in_sight = !self.listing.members.is_empty() || stream.was_deleted();
            stream.log.missing_since.is_some()
                && (is_in_sight || is_forgettable(&stream.log))
                && !is_pending(stream.log.id)
        };
        self.streams.extract_if(.., is_spent).map(|stream| stream.log.id).collect()
    }
}

pub fn is_forgettable(log: &Log) -> bool {
    log.missing_since.is_some_and(|since| unix_seconds().saturating_sub(since) > REMEMBERED_SECONDS)
}

pub fn unix_seconds() -> u64 {
    unix_ns(SystemTime::now()) / 1_000_000_000
}

/// A gzipped file under a rotated name is written once.
fn is_polled(stream: &Stream) -> bool {
    let is_archived = stream.is_packed() && stream.place == Place::Rotated && !stream.is_cut;
    !stream.is_missing() && (!is_archived || stream.has_unread())
}

fn mourn(stream: &mut Stream, alerts: &Alerts) {
    if stream.log.missing_since.is_some() {
        return;
    }
    (stream.log.missing_since, stream.is_dirty) = (Some(unix_seconds()), true);
    let Log { offset, size, .. } = stream.log;
    let loss = match size {
        UNKNOWN_SIZE => format!("it is gone, and was sent only up to byte {offset}"),
        _ if offset < size => {
            format!("it is gone, and at least {} bytes were not sent", size - offset)
        }
        _ if stream.is_unaccounted => {
            "it went while the agent was stopped, with any lines added in that time".into()
        }
        _ => return,
    };
    alerts.report(Kind::FileLost, Problem::new(stream.path().display(), loss));
}
