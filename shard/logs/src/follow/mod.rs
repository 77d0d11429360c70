//! The stores that follow a category. Each has a durable offset, and a task while it has work.

mod feed;
mod files;
mod forward;
mod spool;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub(crate) use files::{HeldTarget, Targets};
use roundhouse_formats::scribe::{Leaf, NetworkStore, Sink};
use roundhouse_formats::stored::category::{Cursor, Intent};
use roundhouse_formats::stored::journal::Note;
use roundhouse_formats::stored::messages::Position;
use roundhouse_io::Fault;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::Collector;
use crate::category::Category;
use crate::settings::shown;
use crate::status::DestinationStatus;

const FIRST_RETRY_AFTER: Duration = Duration::from_millis(100);
/// What one core has under way for one destination.
const LANE_BYTES: usize = 32 << 20;
/// A batch that takes this long counts as a failure in the status, though it may yet end well.
const HUNG_AFTER: Duration = Duration::from_secs(30);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Bounds the batches for one destination, so that a hung one holds little memory and few threads.
struct Lane {
    name: String,
    bytes: Semaphore,
    warned_at: Cell<Option<Duration>>,
}

impl Lane {
    fn new(name: String) -> Self {
        Self { name, bytes: Semaphore::new(LANE_BYTES), warned_at: Cell::new(None) }
    }

    async fn enter(&self, bytes: usize) -> SemaphorePermit<'_> {
        self.bytes.acquire_many(bytes as u32).await.expect("a lane is never closed")
    }
}

#[derive(Default)]
pub(crate) struct Following {
    /// No batch begins while this is set.
    pub is_paused: Cell<bool>,
    /// Ends the waits of followers that are gathering a batch.
    pub hurry: Notify,
    /// Also ends the waits of those that have failed.
    retry_now: Notify,
    /// The followers that are not waiting after a failure, and those of them in a batch.
    awake: Cell<usize>,
    in_batch: Cell<usize>,
    settled: Notify,
    folders: RefCell<BTreeMap<PathBuf, Rc<Lane>>>,
    servers: RefCell<Vec<(NetworkStore, Rc<forward::Servers>)>>,
    is_replaying_spools: RefCell<Vec<PathBuf>>,
}

impl Following {
    fn folder_lane(&self, root: &Path) -> Rc<Lane> {
        let new = || Rc::new(Lane::new(root.display().to_string()));
        self.folders.borrow_mut().entry(root.into()).or_insert_with(new).clone()
    }

    /// Connections close once no plan uses them.
    pub fn forget_destinations(&self) {
        self.servers.take();
    }

    /// Counts its holder in `count`.
    fn count<'a>(&'a self, count: &'a Cell<usize>) -> impl Drop + 'a {
        struct Counted<'a>(&'a Cell<usize>, &'a Notify);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.update(|count| count - 1);
                self.1.notify_waiters();
            }
        }
        count.update(|count| count + 1);
        Counted(count, &self.settled)
    }

    async fn none_left(&self, count: &Cell<usize>) {
        while count.get() > 0 {
            self.settled.notified().await;
        }
    }
}

enum Outlet {
    File(Box<files::Outlet>),
    Network(Rc<forward::Servers>),
    Null,
}

#[derive(Default)]
struct Health {
    problem: RefCell<Option<String>>,
    retry_at: Cell<Duration>,
    last_wait: Cell<Duration>,
    busy_since: Cell<Option<Duration>>,
}

/// A leaf of the configuration, with what it needs on this core.
pub(crate) struct Plan {
    pub leaf: Leaf,
    /// Those of the whole category. A message from any other is for all its stores.
    spools: Rc<[u32]>,
    outlets: Vec<(Outlet, Health)>,
}

impl Plan {
    pub fn new(collector: &Collector, leaf: Leaf, spools: Rc<[u32]>) -> Self {
        let outlet = |sink: &Sink| match sink {
            Sink::File(file) => Outlet::File(files::Outlet::new(collector, file).into()),
            Sink::Network(store) => Outlet::Network(collector.servers(store)),
            Sink::Null => Outlet::Null,
        };
        let outlets = leaf.sinks.iter().map(|sink| (outlet(sink), Health::default())).collect();
        Self { leaf, spools, outlets }
    }
}

impl Outlet {
    fn lane(&self) -> Option<&Lane> {
        match self {
            Self::File(outlet) => Some(&outlet.lane),
            Self::Network(servers) => Some(&servers.lane),
            Self::Null => None,
        }
    }
}

pub(crate) struct Follower {
    pub key: u64,
    pub plan: RefCell<Rc<Plan>>,
    is_running: Cell<bool>,
    /// Its file is to be opened or rotated, even with nothing to write.
    pub has_chores: Cell<bool>,
}

impl Follower {
    pub fn new(plan: Plan) -> Rc<Self> {
        let (key, plan) = (plan.leaf.key, Rc::new(plan).into());
        Rc::new(Self { key, plan, is_running: false.into(), has_chores: false.into() })
    }

    pub fn replanned(self: &Rc<Self>, plan: Plan) -> Rc<Self> {
        self.plan.replace(Rc::new(plan));
        self.clone()
    }

    pub fn report(&self, now: Duration, destinations: &mut BTreeMap<String, DestinationStatus>) {
        for (outlet, health) in &self.plan.borrow().outlets {
            let Some(Lane { name, .. }) = outlet.lane() else { continue };
            let is_hung = health.busy_since.get().is_some_and(|since| now > since + HUNG_AFTER);
            let hung = is_hung.then(|| format!("{name} does not answer"));
            let (is_quiet, detour) = match outlet {
                Outlet::Network(servers) => (servers.is_quiet, servers.detour.borrow().clone()),
                _ => (false, None),
            };
            let new = || DestinationStatus { name: name.clone(), problem: None, detour, is_quiet };
            let known = destinations.entry(name.clone()).or_insert_with(new);
            known.problem = known.problem.take().or(hung).or(health.problem.borrow().clone());
        }
    }
}

/// One store of one category, for the length of a batch.
struct Job<'a> {
    collector: &'a Rc<Collector>,
    category: &'a Category,
    plan: &'a Plan,
    cursor: Cursor,
}

impl Job<'_> {
    fn backlog_bytes(&self) -> usize {
        self.category.state.borrow().committed.bytes.saturating_sub(self.cursor.position.bytes)
            as usize
    }

    /// Durably moves the cursor.
    async fn record(&mut self, position: Position, intent: Option<Intent>) -> Result<(), String> {
        let cursor = Cursor { key: self.cursor.key, position, intent };
        if cursor != self.cursor {
            self.collector.note(self.category, Note::Cursor(cursor.clone())).await?;
            self.category.state.borrow_mut().last_followed = self.collector.io.now();
            self.cursor = cursor;
        }
        Ok(())
    }

    async fn run(&mut self, outlet: &Outlet, is_fallback: bool) -> Result<(), String> {
        self.undo_unfinished_write(is_fallback).await?;
        match outlet {
            Outlet::File(outlet) => self.write_file(outlet).await,
            Outlet::Network(servers) => self.forward(servers).await,
            Outlet::Null => {
                let mut count = 0;
                let end = self.gather(u64::MAX, LANE_BYTES, |_, _| {
                    count += 1;
                    true
                });
                self.record(end.await?, None).await?;
                self.category.state.borrow_mut().counters.ignored += count;
                Ok(())
            }
        }
    }
}

impl Collector {
    #[inline]
    pub(crate) fn start_followers(self: &Rc<Self>, category: &Rc<Category>) {
        for follower in &category.state.borrow().followers {
            if !follower.is_running.replace(true) {
                self.spawn(self.clone().follow(category.clone(), follower.clone()));
            }
        }
    }

    /// The follower's cursor and its backlog, if it has anything to do and may do it.
    fn work(&self, category: &Category, follower: &Rc<Follower>) -> Option<(Cursor, u64)> {
        let state = category.state.borrow();
        let is_current =
            state.is_bound && state.followers.iter().any(|it| Rc::ptr_eq(it, follower));
        let cursor = state.cursor(follower.key).filter(|_| is_current)?;
        let is_behind = cursor.position.offset < state.committed.offset;
        (is_behind || cursor.intent.is_some() || follower.has_chores.get())
            .then(|| (cursor.clone(), state.committed.bytes.saturating_sub(cursor.position.bytes)))
    }

    async fn follow(
        self: Rc<Self>,
        category: Rc<Category>,
        follower: Rc<Follower>,
    ) -> Result<(), Fault> {
        let following = &self.following;
        while self.work(&category, &follower).is_some() {
            let awake = following.count(&following.awake);
            self.wait_for_batch(&category, &follower).await;
            if following.is_paused.get() {
                drop(awake);
                self.io.sleep(FIRST_RETRY_AFTER / 10).await;
                continue;
            }
            let Some((cursor, _)) = self.work(&category, &follower) else { break };
            let plan = follower.plan.borrow().clone();
            let job = Job { collector: &self, category: &category, plan: &plan, cursor };
            follower.has_chores.set(false);
            if let Err(retry_at) = self.try_outlets(job).await {
                drop(awake);
                let wait = retry_at.saturating_sub(self.io.now());
                self.at_most(wait, following.retry_now.notified()).await;
                plan.outlets[0].1.retry_at.take();
                // A file that could not be opened is tried again, though nothing waits for it.
                follower.has_chores.set(true);
            }
        }
        follower.is_running.set(false);
        Ok(())
    }

    async fn wait_for_batch(&self, category: &Category, follower: &Rc<Follower>) {
        let batching = follower.plan.borrow().leaf.batching;
        let is_small = || {
            !follower.has_chores.get()
                && !self.shared.is_stopping.load(Ordering::Relaxed)
                && self.work(category, follower).is_some_and(|(_, bytes)| bytes < batching.bytes)
        };
        let filled = async {
            while is_small() {
                category.grown.notified().await;
            }
        };
        if is_small() {
            let (filled, hurried) =
                (std::pin::pin!(filled), std::pin::pin!(self.following.hurry.notified()));
            self.at_most(batching.interval, futures::future::select(filled, hurried)).await;
        }
    }

    /// Gives one batch to the first outlet that takes it. If none does, returns when to try again.
    async fn try_outlets(&self, mut job: Job<'_>) -> Result<(), Duration> {
        let _counted = self.following.count(&self.following.in_batch);
        let (plan, mut retry_at) = (job.plan, Duration::MAX);
        for (at, (outlet, health)) in plan.outlets.iter().enumerate() {
            if self.io.now() >= health.retry_at.get() {
                health.busy_since.set(Some(self.io.now()));
                let done = job.run(outlet, at > 0).await;
                health.busy_since.take();
                match done {
                    Ok(()) => {
                        self.note_success(outlet, health);
                        return Ok(());
                    }
                    Err(problem) => self.note_failure(&job, outlet, health, problem),
                }
            }
            retry_at = retry_at.min(health.retry_at.get());
        }
        Err(retry_at)
    }

    fn note_success(&self, outlet: &Outlet, health: &Health) {
        health.last_wait.take();
        if let Some(lane) = health.problem.take().and(outlet.lane())
            && lane.warned_at.take().is_some()
        {
            tracing::info!("{} takes log messages again", lane.name);
        }
    }

    fn note_failure(&self, job: &Job<'_>, outlet: &Outlet, health: &Health, problem: String) {
        let (now, longest) = (self.io.now(), job.plan.leaf.retry_max.max(FIRST_RETRY_AFTER));
        // Growing slowly keeps the wait after an outage to a fraction of that outage.
        let wait = (health.last_wait.get() * 5 / 4).clamp(FIRST_RETRY_AFTER, longest);
        health.last_wait.set(wait);
        health.retry_at.set(now + wait - wait / 256 * (self.io.random() % 64) as u32);
        job.category.state.borrow_mut().counters.retries += 1;
        if let Some(lane) = outlet.lane()
            && lane.warned_at.get().is_none_or(|at| now > at + WARN_EVERY)
        {
            lane.warned_at.set(Some(now));
            tracing::warn!(
                "a store of {} fails, and will be retried: {problem}",
                shown(&job.category.name)
            );
        }
        health.problem.replace(Some(problem));
    }

    /// Ends when no store is in a batch, or after `time_max`.
    pub(crate) async fn pause_followers(&self, time_max: Duration) {
        let following = &self.following;
        following.is_paused.set(true);
        following.retry_now.notify_waiters();
        self.at_most(time_max, following.none_left(&following.in_batch)).await;
    }

    /// Ends when every store has caught up or is failing, or after `time_max`.
    pub(crate) async fn let_followers_catch_up(self: &Rc<Self>, time_max: Duration) {
        self.committed().await;
        // Followers that the commit has started get their first turn.
        self.io.sleep(Duration::from_millis(1)).await;
        self.following.hurry.notify_waiters();
        self.at_most(time_max, self.following.none_left(&self.following.awake)).await;
    }
}
