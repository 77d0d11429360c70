//! Writing Scribe's files, with every message exactly once. A write is announced in the journal
//! first, and one that was announced but not recorded as done is cut off and made again.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use jiff::{Timestamp, Zoned};
use roundhouse_formats::scribe::FileSink;
use roundhouse_formats::scribe::files::{FileStore, Framing, Rotation, number_in, numbered_name};
use roundhouse_formats::stored::category::Intent;
use roundhouse_io::Fault;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Job, LANE_BYTES, Lane};
use crate::Collector;
use crate::category::Category;
use crate::settings::locked;

/// Each batch counts as this much, so a core has four threads at most in one destination.
const BATCH_BYTES_MAX: usize = LANE_BYTES / 4;

/// The file that is being written under one base name in one folder.
pub(crate) struct Open {
    store: FileStore,
    stem: String,
    number: u64,
    opened: Zoned,
    events: u64,
}

/// Categories on any core may share a target. Its lock is held from a write's announcement until
/// that write is recorded or undone, so that a cut never takes another category's messages.
type Target = Arc<Mutex<Option<Open>>>;
pub(crate) type HeldTarget = OwnedMutexGuard<Option<Open>>;

#[derive(Default)]
pub(crate) struct Targets(std::sync::Mutex<HashMap<PathBuf, Target>>);

impl Targets {
    fn get(&self, folder: &Path, base: &str) -> Target {
        locked(&self.0).entry(folder.join(base)).or_default().clone()
    }
}

pub(super) struct Outlet {
    sink: FileSink,
    target: Target,
    pub lane: Rc<Lane>,
}

impl Outlet {
    pub fn new(collector: &Collector, sink: &FileSink) -> Self {
        let target = collector.shared.targets.get(&sink.folder, &sink.base);
        Self { sink: sink.clone(), target, lane: collector.following.folder_lane(&sink.store.root) }
    }

    fn stem(&self, now: &Zoned) -> String {
        match self.sink.store.rotation {
            Rotation::Never => self.sink.base.clone(),
            _ => format!("{}-{}", self.sink.base, now.date()),
        }
    }

    fn path(&self, open: &Open) -> PathBuf {
        self.sink.folder.join(open.name())
    }
}

impl Open {
    fn name(&self) -> String {
        numbered_name(&self.stem, self.number)
    }

    fn has_expired(&self, now: &Zoned) -> bool {
        let is_another_day = now.date() != self.opened.date();
        match self.store.rotation {
            Rotation::Never => false,
            Rotation::Hourly { minute } => {
                (is_another_day || now.hour() != self.opened.hour()) && now.minute() >= minute
            }
            Rotation::Daily { hour, minute } => {
                is_another_day && now.hour() >= hour && now.minute() >= minute
            }
            Rotation::Every(period) => {
                now.duration_since(&self.opened).as_secs_f64() >= period.as_secs_f64()
            }
        }
    }
}

fn text(error: io::Error) -> String {
    error.to_string()
}

impl Job<'_> {
    pub(super) async fn write_file(&mut self, outlet: &Outlet) -> Result<(), String> {
        let mut target = outlet.target.clone().lock_owned().await;
        let _turn = outlet.lane.enter(BATCH_BYTES_MAX).await;
        let written = self.write_batch(outlet, &mut target).await;
        if self.cursor.intent.is_some() {
            self.category.state.borrow_mut().held.push((self.cursor.key, target));
        }
        written
    }

    /// After a failure the target has no open file, as in Scribe.
    async fn write_batch(
        &mut self,
        outlet: &Outlet,
        target: &mut Option<Open>,
    ) -> Result<(), String> {
        let (store, files) = (&outlet.sink.store, &self.collector.files);
        let (mut open, mut len) = match target.take().filter(|open| open.store == *store) {
            Some(open) => {
                files.create(outlet.path(&open)).await.map(|len| (open, len)).map_err(text)?
            }
            None => self.open(outlet).await.map_err(text)?,
        };
        let bytes_max = store.bytes_max.unwrap_or(u64::MAX);
        while len > bytes_max || open.has_expired(&self.collector.local_time()) {
            (open, len) = self.rotate(outlet, open, len).await?;
        }

        let room = (bytes_max - len).saturating_add(1).min(BATCH_BYTES_MAX as u64) as usize;
        let mut out = Vec::with_capacity(self.backlog_bytes().min(room) / 8 * 9);
        let (name, mut ignored) = (&self.category.name, 0);
        let end = self.gather(u64::MAX, BATCH_BYTES_MAX, |_, message| {
            let is_written = store.framing.append(&mut out, len, name, message);
            *if is_written { &mut open.events } else { &mut ignored } += 1;
            out.len() < room
        });
        let (end, start) = (end.await?, len);
        len += out.len() as u64;
        self.append(outlet, &open, start, out, None).await?;
        self.record(end, None).await?;
        self.category.state.borrow_mut().counters.ignored += ignored;
        if len > bytes_max {
            (open, _) = self.rotate(outlet, open, len).await?;
        }
        *target = Some(open);
        Ok(())
    }

    /// Leaves the write's announcement standing.
    async fn append(
        &mut self,
        outlet: &Outlet,
        open: &Open,
        start: u64,
        bytes: Vec<u8>,
        next_file: Option<String>,
    ) -> Result<(), String> {
        if bytes.is_empty() {
            return Ok(());
        }
        let intent = Intent {
            folder: outlet.sink.folder.display().to_string(),
            base: outlet.sink.base.clone(),
            file: open.name(),
            bytes: start..start + bytes.len() as u64,
            next_file,
        };
        self.record(self.cursor.position, Some(intent)).await?;
        self.collector.files.append(outlet.path(open), bytes).await.map(drop).map_err(text)
    }

    async fn highest_number(&self, outlet: &Outlet, stem: &str) -> io::Result<Option<u64>> {
        let names = self.collector.files.list(outlet.sink.folder.clone()).await?;
        Ok(names.iter().filter_map(|name| number_in(name, stem)).max())
    }

    async fn open(&self, outlet: &Outlet) -> io::Result<(Open, u64)> {
        let (store, opened) = (outlet.sink.store.clone(), self.collector.local_time());
        let stem = outlet.stem(&opened);
        let is_hourly = matches!(store.rotation, Rotation::Hourly { .. });
        let first = if is_hourly { opened.hour() as u64 } else { 0 };
        let number = self.highest_number(outlet, &stem).await?.unwrap_or(first);
        let mut open = Open { store, stem, number, opened, events: 0 };
        let mut len = self.collector.files.create(outlet.path(&open)).await?;
        if open.store.rotates_on_open && len > 0 {
            open.number += 1;
            len = self.collector.files.create(outlet.path(&open)).await?;
        }
        self.link(outlet, &open).await;
        Ok((open, len))
    }

    async fn rotate(
        &mut self,
        outlet: &Outlet,
        old: Open,
        len: u64,
    ) -> Result<(Open, u64), String> {
        let (store, opened) = (&outlet.sink.store, self.collector.local_time());
        let stem = outlet.stem(&opened);
        let highest = match stem == old.stem {
            true => Some(old.number),
            false => self.highest_number(outlet, &stem).await.map_err(text)?,
        };
        let number = highest.map_or(0, |highest| highest + 1);
        let new = Open { store: store.clone(), stem, number, opened, events: 0 };
        if store.writes_meta {
            let adds_newline = matches!(store.framing, Framing::Plain { adds_newline: true, .. });
            let (path, end) = (outlet.path(&new), if adds_newline { "\n" } else { "" });
            let line = format!("scribe_meta<new_logfile>: {}{end}", path.display());
            self.append(outlet, &old, len, line.into(), Some(new.name())).await?;
        }
        let new_len = self.collector.files.create(outlet.path(&new)).await.map_err(text)?;
        self.record(self.cursor.position, None).await?;
        self.link(outlet, &new).await;
        if store.writes_stats {
            let (time, events, path) =
                (new.opened.strftime("%Y-%m-%d-%H:%M"), old.events, outlet.path(&old));
            let line = format!(
                "{time} wrote <{len}> bytes in <{events}> events to file <{}>\n",
                path.display()
            );
            let (files, stats) = (&self.collector.files, outlet.sink.folder.join("scribe_stats"));
            let noted = async {
                files.create(stats.clone()).await?;
                files.append(stats, line.into()).await
            };
            noted.await.err().inspect(|error| tracing::warn!("{error}"));
        }
        Ok((new, new_len))
    }

    /// Some file systems have no links, which is no reason to stop writing.
    async fn link(&self, outlet: &Outlet, open: &Open) {
        let FileSink { store, folder, base } = &outlet.sink;
        let link = folder.join(format!("{}_current", store.link_base.as_ref().unwrap_or(base)));
        if store.has_link
            && let Err(error) = self.collector.files.link(link, open.name()).await
        {
            tracing::warn!("{error}");
        }
    }

    /// With `may_give_up`, a file that cannot be reached is left as it is, so that another store can
    /// take the messages.
    pub(super) async fn undo_unfinished_write(&mut self, may_give_up: bool) -> Result<(), String> {
        let Some(intent) = self.cursor.intent.clone() else { return Ok(()) };
        let (files, folder) = (&self.collector.files, Path::new(&intent.folder));
        let root = self.plan.leaf.files().find(|it| it.folder == folder).map(|it| &*it.store.root);
        let lane = self.collector.following.folder_lane(root.unwrap_or(folder));
        let undone = async {
            let _turn = lane.enter(BATCH_BYTES_MAX).await;
            files.cut(folder.join(&intent.file), intent.bytes).await?;
            // Without it the rotation is made again, with its line.
            if let Some(next) = intent.next_file.map(|name| folder.join(name))
                && files.create(next.clone()).await? == 0
            {
                files.remove(next).await?;
            }
            Ok(())
        };
        undone.await.or_else(|error| if may_give_up { Ok(()) } else { Err(text(error)) })?;

        self.record(self.cursor.position, None).await?;
        self.category.state.borrow_mut().held.retain(|(key, _)| *key != self.cursor.key);
        Ok(())
    }
}

impl Collector {
    fn local_time(&self) -> Zoned {
        let now = Timestamp::try_from(self.files.time()).expect("the year is below 10000");
        now.to_zoned(self.shared.settings.zone.clone())
    }

    /// Runs in recovery, before any store on any core starts.
    pub(crate) fn hold_unfinished_files(&self, category: &Category) {
        let state = &mut *category.state.borrow_mut();
        for cursor in &state.standing.cursors {
            let Some(intent) = &cursor.intent else { continue };
            let target = self.shared.targets.get(intent.folder.as_ref(), &intent.base);
            state.held.extend(target.try_lock_owned().ok().map(|held| (cursor.key, held)));
        }
    }

    pub(crate) async fn rotate_idle_files(self: Rc<Self>) -> Result<(), Fault> {
        loop {
            let interval = self.stores.borrow().check_interval;
            self.at_most(interval, self.following.retry_now.notified()).await;
            let now = self.local_time();
            let is_due = |(outlet, _): &(super::Outlet, _)| {
                let super::Outlet::File(outlet) = outlet else { return false };
                outlet
                    .target
                    .try_lock()
                    .is_ok_and(|it| it.as_ref().is_some_and(|it| it.has_expired(&now)))
            };
            let rotate = async |category: &Rc<Category>| {
                for follower in &category.state.borrow().followers {
                    if follower.plan.borrow().outlets.first().is_some_and(is_due) {
                        follower.has_chores.set(true);
                        self.start_followers(category);
                    }
                }
            };
            self.each_category(rotate).await;
        }
    }
}
