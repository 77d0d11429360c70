//! Carrying out policies: deleting, packing and uploading. Each step makes the new copy durable,
//! then saves the catalog, and only then gives up the old copy.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use roundhouse_formats::config::{Policy, Time};
use roundhouse_formats::search::fits;
use roundhouse_formats::stored::catalog::{Home, Pack};
use roundhouse_formats::stored::category::Segment;
use roundhouse_io::Fault;
use roundhouse_io::folder::Setback;

use super::Archive;
use super::catalog::Unsaved;
use super::hot::Survey;
use super::packs::PackReader;
use super::sources::{Source, Stretch, share_out};
use crate::category::overlap;
use crate::settings::locked;
use crate::{Failure, Logs, Start};

const LOOK_EVERY: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);
/// In milliseconds: how long small segments can wait for others to be merged with.
const MERGE_WAIT_MAX: u64 = 24 * 3600 * 1000;
/// The catalog is saved after this many categories have changed, at the latest.
const UNSAVED_CATEGORIES_MAX: usize = 512;
const UPLOAD_READ_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Warm,
    Cold,
}

/// Moves that are started by hand. They keep to the bandwidth cap, but wait for nothing else.
#[derive(Clone, Debug, Default)]
pub struct Move {
    /// Patterns. With none, all categories.
    pub categories: Vec<Vec<u8>>,
    /// Where all messages older than this go, whatever the policies say.
    pub to: Option<(Tier, Duration)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    pub packed_messages: u64,
    pub uploaded_bytes: u64,
    pub deleted_messages: u64,
}

/// In milliseconds.
#[derive(Clone, Copy, Default)]
struct Ages {
    warm: Option<u64>,
    cold: Option<u64>,
    delete: Option<u64>,
}

fn ages(order: Option<&Move>, policy: Option<&Policy>, name: &[u8]) -> Option<Ages> {
    let is_named =
        |it: &Move| it.categories.is_empty() || it.categories.iter().any(|it| fits(it, name));
    if !order.is_none_or(is_named) {
        return None;
    }
    if let Some((tier, age)) = order.and_then(|order| order.to) {
        let age = Some(age.as_millis() as u64);
        return Some(Ages { warm: age, cold: age.filter(|_| tier == Tier::Cold), delete: None });
    }
    let millis = |age: Option<Time>| age.map(|age| age.0.as_millis() as u64);
    policy.map(|it| Ages {
        // Only packs are uploaded.
        warm: millis(it.warm_after.or(it.cold_after)),
        cold: millis(it.cold_after),
        delete: millis(it.delete_after),
    })
}

/// A segment or a pack: its offsets, the time of its newest message, and its size.
type Outline = (Range<u64>, u64, u64);

enum Stop {
    Failed(Failure),
    Fatal(Fault),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Setback> for Stop {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Harmless(fault) => Self::Failed(fault.into()),
            Setback::Fatal(fault) => Self::Fatal(fault),
        }
    }
}

/// One pass over all categories.
struct Pass<'a> {
    archive: &'a Rc<Archive>,
    unsaved: &'a mut Unsaved,
    order: Option<&'a Move>,
    now: u64,
    moved: Moved,
    /// The first. One category's damage does not hold up the others.
    failure: Option<Failure>,
}

impl Logs {
    pub async fn move_now(&self, order: Move) -> Result<Moved, Failure> {
        let tiers = &self.0.settings.config.tiers;
        if order.to.is_some_and(|(tier, _)| tier == Tier::Cold) && tiers.bucket.is_none() {
            return Err(Failure::Invalid("the cold tier needs logs.tiers.bucket".into()));
        }
        self.ready().await;
        let _alone = self.0.tiers.by_hand.lock().await;
        for flushed in self.on_all(async |core| core.flush_tails().await).await {
            flushed?;
        }
        let moved = self.in_archive(false, async move |it| it.make_moves(Some(&order)).await).await;
        // This frees the segments that were moved.
        self.on_all(async |core| core.checkpoints.request()).await;
        moved
    }
}

impl Archive {
    pub(super) async fn run_mover(self: &Rc<Self>) -> Result<(), Fault> {
        let times = |it: &Policy| [it.warm_after.or(it.cold_after), Some(Time(it.rollover_age()))];
        let soonest =
            self.settings().config.policies().flat_map(times).flatten().map(|it| it.0).min();
        let period = soonest.map_or(LOOK_EVERY.end, |age| age / 4);
        let period = period.clamp(LOOK_EVERY.start, LOOK_EVERY.end);
        loop {
            self.fatal.take().map_or(Ok(()), Err)?;
            let has_packs = !locked(&self.desk().catalog).categories.is_empty();
            if has_packs || soonest.is_some() || self.bucket.is_some() {
                drop(self.make_moves(None).await);
            }
            let wanted = std::pin::pin!(self.desk().mover_is_wanted.notified());
            futures::future::select(wanted, self.io.sleep(period)).await;
        }
    }

    /// Lets the mover stop the process if the catalog's file is in doubt.
    pub(super) fn settle(&self, setback: Setback) -> Failure {
        self.explain(setback.into())
    }

    fn explain(&self, stop: Stop) -> Failure {
        match stop {
            Stop::Failed(failure) => failure,
            Stop::Fatal(fault) => {
                let failure = Failure::Disk(fault.to_string());
                self.fatal.set(Some(fault));
                self.desk().mover_is_wanted.notify_one();
                failure
            }
        }
    }

    async fn make_moves(self: &Rc<Self>, order: Option<&Move>) -> Result<Moved, Failure> {
        let unsaved = &mut *self.unsaved.lock().await;
        let (now, moved) = (self.time(), Moved::default());
        let mut pass = Pass { archive: self, unsaved, order, now, moved, failure: None };
        let failure = pass.run().await.err().map(|stop| self.explain(stop)).or(pass.failure);
        let problem = failure.as_ref().map(ToString::to_string);
        match (std::mem::replace(&mut *locked(&self.desk().problem), problem.clone()), problem) {
            (None, Some(cause)) => {
                tracing::warn!("moving logs fails, and will be retried: {cause}")
            }
            (Some(_), None) => tracing::info!("logs are moved again"),
            _ => {}
        }
        failure.map_or(Ok(pass.moved), Err)
    }
}

impl Pass<'_> {
    async fn survey(&self) -> Vec<(Survey, Ages)> {
        let (logs, order) = (&self.archive.logs, self.order.cloned());
        let surveyed = logs.on_all(async move |core| {
            let config = &core.shared.settings.config;
            core.survey(|name| ages(order.as_ref(), config.policy_of(name), name).is_some()).await
        });
        let with_ages = |it: Survey| {
            let policy = logs.0.settings.config.policy_of(&it.name);
            let ages = ages(self.order, policy, &it.name).unwrap_or_default();
            (it, ages)
        };
        surveyed.await.into_iter().flatten().map(with_ages).collect()
    }

    async fn run(&mut self) -> Result<(), Stop> {
        let mut surveys = self.survey().await;
        for (survey, ages) in &mut surveys {
            let expired = self.expire(survey, ages.delete).await;
            self.carry_on(expired.map_err(Stop::from))?;
        }
        for (survey, ages) in &surveys {
            let packed = self.pack(survey, ages.warm).await;
            self.carry_on(packed)?;
            let chosen = self.choose_uploads(&survey.name, ages.cold).await;
            self.carry_on(chosen)?;
        }
        self.save(true).await?;
        let uploaded = self.upload_all().await;
        self.save(true).await?;
        uploaded?;
        self.delete_garbage().await?;
        self.try_bucket().await
    }

    /// So that a wrong setting shows long before the first upload is due.
    async fn try_bucket(&self) -> Result<(), Stop> {
        let archive = self.archive;
        if archive.bucket.is_some() && !archive.has_reached_bucket.get() {
            archive.request("list objects", async |bucket| bucket.list("none").await).await?;
            archive.has_reached_bucket.set(true);
        }
        Ok(())
    }

    fn carry_on(&mut self, outcome: Result<(), Stop>) -> Result<(), Stop> {
        let Err(Stop::Failed(failure)) = outcome else { return outcome };
        self.failure.get_or_insert(failure);
        Ok(())
    }

    fn merge_bytes(&self) -> u64 {
        self.archive.settings().config.tiers.merge_size.0
    }

    fn packs(&self, name: &[u8]) -> std::sync::Arc<Vec<Pack>> {
        locked(&self.archive.desk().catalog).of(name)
    }

    /// Unless it `must`, it waits for enough changes to be worth the catalog's size.
    async fn save(&mut self, must: bool) -> Result<(), Setback> {
        let Unsaved { categories, new_bytes, .. } = &*self.unsaved;
        let is_much =
            *new_bytes >= self.merge_bytes() / 2 || categories.len() >= UNSAVED_CATEGORIES_MAX;
        if is_much || must && !categories.is_empty() {
            self.archive.save(self.unsaved).await?;
        }
        Ok(())
    }

    fn may_move(&self) -> bool {
        let settings = self.archive.settings();
        let now = Timestamp::from_millisecond(self.archive.time() as i64).unwrap_or_default();
        let now = settings.zone.to_datetime(now);
        let minute = now.hour() as u32 * 60 + now.minute() as u32;
        !self.archive.logs.is_stopping()
            && (self.order.is_some()
                || settings.config.tiers.window.is_none_or(|it| it.holds(minute)))
    }

    fn is_older(&self, last_time: u64, age: u64) -> bool {
        last_time.saturating_add(age) <= self.now
    }

    /// How many of the first `items` move now. They have no gap between them.
    fn due(&self, items: impl Iterator<Item = Outline>, age: u64) -> usize {
        let (mut count, mut bytes, mut end, mut is_overdue) = (0, 0, None, self.order.is_some());
        for (offsets, last_time, size) in items {
            if !self.is_older(last_time, age) {
                break;
            } else if end.replace(offsets.end).is_some_and(|end| end != offsets.start) {
                return count;
            }
            is_overdue |= self.is_older(last_time, age.saturating_add(MERGE_WAIT_MAX.min(age / 4)));
            (count, bytes) = (count + 1, bytes + size);
        }
        if is_overdue || bytes >= self.merge_bytes() / 2 { count } else { 0 }
    }

    async fn expire(&mut self, survey: &mut Survey, age: Option<u64>) -> Result<(), Failure> {
        let (packs, first) = (self.packs(&survey.name), survey.kept.first().map(|it| it.start));
        let ends = packs.iter().map(|it| (it.offsets.end, it.last_time));
        let ends = ends.chain(survey.segments.iter().map(|it| (it.end, it.last_time)));
        let is_expired = |(_, time): &(u64, u64)| age.is_some_and(|age| self.is_older(*time, age));
        let before = ends.filter(is_expired).map(|(end, _)| end).max();
        // A replica deletes what its leader does.
        if let Some((first, before)) = first.zip(before).filter(|(first, before)| first < before)
            && !self.archive.logs.is_passive()
        {
            self.archive.logs.trim(survey.name.clone(), Start::Offset(before)).await?;
            self.moved.deleted_messages += before - first;
            crate::category::trim(&mut survey.kept, before);
            survey.segments.retain(|segment| segment.end > before);
        }
        let is_spent = |pack: &Pack| !survey.kept.iter().any(|kept| overlap(kept, &pack.offsets));
        if packs.iter().any(is_spent) {
            self.archive.change(self.unsaved, &survey.name, |it| it.take(&survey.name, is_spent));
        }
        Ok(())
    }

    async fn pack(&mut self, survey: &Survey, age: Option<u64>) -> Result<(), Stop> {
        let (Some(age), Some(kept)) = (age, survey.kept.first()) else { return Ok(()) };
        let is_forced = self.order.is_some_and(|order| order.to.is_some());
        let closed =
            survey.segments.len().saturating_sub((survey.last_is_open && !is_forced).into());
        let (mut segments, mut first) = (&survey.segments[..closed], kept.start);
        while let Some(segment) = segments.first().filter(|_| self.may_move()) {
            let packs = self.packs(&survey.name);
            first = first.max(segment.first);
            let next = packs.get(packs.partition_point(|it| it.offsets.end <= first));
            if first >= segment.end {
                segments = &segments[1..];
            } else if let Some(pack) = next.filter(|pack| pack.offsets.start <= first) {
                first = pack.offsets.end;
            } else {
                let outline = |it: &Segment| (it.first..it.end, it.last_time, it.bytes);
                let due = &segments[..self.due(segments.iter().map(outline), age)];
                let Some(last) = due.last() else { break };
                let end = next.map_or(last.end, |pack| pack.offsets.start.min(last.end));
                let sources = due.iter().copied().map(Source::Segment).collect();
                let pack = self.add_pack(&survey.name, first..end, sources, true).await?;
                self.moved.packed_messages += pack.offsets.end - first;
            }
        }
        Ok(())
    }

    async fn add_pack(
        &mut self,
        name: &[u8],
        offsets: Range<u64>,
        sources: Vec<Source>,
        may_stop: bool,
    ) -> Result<Pack, Stop> {
        let home = self.archive.prepare(self.unsaved).await?;
        let whole = Stretch { category: name.into(), end: offsets.end, offsets };
        let pack = self.archive.make_pack(share_out(whole, sources), home, may_stop).await?;
        self.unsaved.new_bytes += pack.bytes;
        self.archive.change(self.unsaved, name, |catalog| catalog.put(name, pack.clone()));
        self.save(false).await?;
        Ok(pack)
    }

    /// Merges small packs, and marks those to upload. The catalog then names every object that can
    /// come to exist.
    async fn choose_uploads(&mut self, name: &[u8], age: Option<u64>) -> Result<(), Stop> {
        while let Some(age) = age.filter(|_| self.may_move()) {
            let (packs, mut bytes) = (self.packs(name), 0);
            let waiting = || packs.iter().filter(|pack| pack.writer == 0);
            let due =
                self.due(waiting().map(|it| (it.offsets.clone(), it.last_time, it.bytes)), age);
            let fits = |pack: &&Pack| {
                bytes += pack.bytes;
                bytes == pack.bytes || bytes <= self.merge_bytes()
            };
            let pack = match Vec::from_iter(waiting().take(due).take_while(fits))[..] {
                [] => break,
                [only] => only.clone(),
                ref parts @ [first, .., last] => {
                    let sources = parts.iter().map(|&it| Source::Pack(it.clone())).collect();
                    self.add_pack(name, first.offsets.start..last.offsets.end, sources, false)
                        .await?
                }
            };
            self.archive.prepare(self.unsaved).await?;
            let marked = Pack { writer: self.archive.writer().expect("it was prepared"), ..pack };
            self.archive.change(self.unsaved, name, |catalog| catalog.put(name, marked));
        }
        Ok(())
    }

    /// Stops at the first refusal of the bucket, which would refuse the others too.
    async fn upload_all(&mut self) -> Result<(), Stop> {
        let (archive, catalog) = (self.archive, self.archive.logs.shelf().catalog);
        for (name, packs) in &catalog.categories {
            for pack in packs.iter().filter(|it| it.writer != 0 && it.home != Home::Bucket) {
                if !self.may_move() {
                    return Ok(());
                }
                let start = archive.io.now();
                let parts = match self.read_whole(pack).await {
                    Ok(parts) => parts,
                    Err(failure) => {
                        self.failure.get_or_insert(failure);
                        continue;
                    }
                };
                let (object, what) = (pack.object_name(), format!("store {}", pack.object_name()));
                archive.request(&what, async |bucket| bucket.put(&object, parts).await).await?;
                let cold = Pack { home: Home::Bucket, ..pack.clone() };
                archive.change(self.unsaved, name, |catalog| catalog.put(name, cold));
                self.unsaved.new_bytes += pack.bytes;
                self.moved.uploaded_bytes += pack.bytes;
                self.save(false).await?;
                archive.pace(start, pack.bytes).await;
            }
        }
        Ok(())
    }

    async fn read_whole(&self, pack: &Pack) -> Result<Vec<bytes::Bytes>, Failure> {
        let reader = PackReader { archive: self.archive, pack, downloaded_bytes: &Cell::new(0) };
        let mut parts = Vec::new();
        for start in (0..pack.bytes).step_by(UPLOAD_READ_BYTES as usize) {
            parts.push(reader.fetch(start..pack.bytes.min(start + UPLOAD_READ_BYTES)).await?);
        }
        let is_whole = parts.iter().map(|part| part.len() as u64).sum::<u64>() == pack.bytes;
        let cut = || Failure::Disk(format!("the warm pack {} is cut short", pack.file_name()));
        is_whole.then_some(parts).ok_or_else(cut)
    }

    /// Runs when the catalog's file lists the same garbage.
    async fn delete_garbage(&mut self) -> Result<(), Stop> {
        let (archive, names) = (self.archive, locked(&self.archive.desk().catalog).garbage.clone());
        if !names.is_empty() {
            archive.request("delete objects", async |bucket| bucket.delete(&names).await).await?;
            locked(&archive.desk().catalog).garbage.clear();
            archive.save(self.unsaved).await?;
        }
        Ok(())
    }
}
