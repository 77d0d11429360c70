//! A copy of the database's rows, and the rounds that keep it in step. Each round is one request:
//! it offers all transactions since the last as one commit, or else learns why it cannot.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::volume::journal::Row;
use roundhouse_formats::stored::volume::rows::{Key, Table};
use roundhouse_io::bucket::{Attempt, Refusal};
use roundhouse_io::database::{Commit, Database, Outcome, Position};
use roundhouse_io::{Fault, Io, yield_now};

use crate::kv::Writes;
use crate::rows::Rows;
use crate::tasks::Signal;
use crate::{Errno, Result};

const TAG_BYTES: usize = 16;
const START_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// After so many commits with no break, another mount's retry is given time to arrive first.
const STREAK_MAX: u32 = 32;
const BREAK_ROUNDS_MAX: u32 = 32;

/// Transactions that are made, or run again, together.
#[derive(Default)]
pub(super) struct Batch {
    pub writes: Writes,
    pub bytes: usize,
    pub is_made: Rc<Cell<Option<bool>>>,
}

#[derive(Default)]
pub(super) struct State {
    pub position: Position,
    /// The batch that the database has been offered, and the next, which builds on it.
    pub offered: Option<Batch>,
    pub open: Batch,
    /// Counts changes to what a transaction would read.
    pub changes: u64,
    rounds_begun: u64,
    rounds_ended: u64,
    round_wanted: u64,
    /// Counts the requests that failed.
    pub failures: u64,
    is_stalled: bool,
    /// Why this mount can no longer take part.
    loss: Option<String>,
}

pub struct Mirror {
    io: Io,
    database: Rc<dyn Database>,
    pub address: String,
    pub rows: Rows,
    pub(super) state: RefCell<State>,
    /// This mount's row among the members, and how long it waits for a failing database.
    pub(super) membership: RefCell<Option<(Key, Duration)>>,
    /// Inodes that other mounts have changed, each with the number of the last such commit.
    pub changed: RefCell<HashMap<u64, u64>>,
    pub(super) asked: Signal,
    answered: Signal,
}

impl Mirror {
    /// Reads all rows. Commits that were made meanwhile come with the first round.
    pub async fn load(
        io: &Io,
        database: Rc<dyn Database>,
        address: String,
    ) -> std::result::Result<Rc<Self>, Fault> {
        let (rows, state, membership, changed, asked, answered) = Default::default();
        let mirror = Self {
            io: io.clone(),
            database,
            address,
            rows,
            state,
            membership,
            changed,
            asked,
            answered,
        };
        let beyond = Position { number: 1 << 50, tag: Vec::new() };
        if let Outcome::Found { newest, .. } =
            mirror.persist(|| mirror.database.exchange(beyond.clone(), None)).await?
        {
            mirror.state.borrow_mut().position = newest;
        }
        let mut last = Vec::new();
        while let page @ [.., (key, _)] =
            &mirror.persist(|| mirror.database.rows_after(last.clone())).await?[..]
        {
            let mut tuples = Vec::new();
            for (key, value) in page {
                let key = Key::from_bytes(key).map_err(|damage| mirror.unusable(damage))?;
                Row::encode(&key, Some(value), &mut tuples);
            }
            mirror.rows.apply(&tuples).expect("they were just encoded");
            last = key.clone();
        }
        mirror.exchange(None).await?;
        Ok(Rc::new(mirror))
    }

    pub(super) fn unusable(&self, cause: impl std::fmt::Display) -> Fault {
        Fault::Unusable(format!("cannot use the metadata in {}: {cause}", self.address))
    }

    /// A member tries for ever, and its callers give up by themselves.
    async fn persist<T>(&self, attempt: impl Fn() -> Attempt<T>) -> std::result::Result<T, Fault> {
        let (start, mut pause) = (self.io.now(), FIRST_PAUSE);
        loop {
            let refusal = match attempt().await {
                Ok(answer) => {
                    self.state.borrow_mut().is_stalled = false;
                    return Ok(answer);
                }
                Err(refusal) => refusal,
            };
            let (waited, patience) =
                (self.io.now() - start, self.membership.borrow().as_ref().map(|it| it.1));
            match patience {
                Some(patience) => self.state.borrow_mut().is_stalled = waited >= patience,
                None if waited < START_PATIENCE && !matches!(refusal, Refusal::Denied(_)) => {}
                None => return Err(self.unusable(refusal)),
            }
            self.state.borrow_mut().failures += 1;
            if pause == FIRST_PAUSE {
                tracing::warn!(
                    "a request to {} failed and is tried again: {refusal}",
                    self.address
                );
            }
            self.answered.notify();
            self.io.sleep(pause).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// Waits until `check` finds something, unless the database is out of reach.
    pub(super) async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> Result<T> {
        let outcome = || {
            let state = self.state.borrow();
            let is_hopeless = state.is_stalled || state.loss.is_some();
            check(&state).map(Ok).or(is_hopeless.then_some(Err(Errno::EIO)))
        };
        self.answered.until(outcome).await
    }

    /// Returns once the copy has every commit that was made, anywhere, before the call.
    pub async fn refresh(&self) -> Result<()> {
        let round = self.state.borrow().rounds_begun + 1;
        self.state.borrow_mut().round_wanted = round;
        self.asked.notify();
        self.until(|state| (state.rounds_ended >= round).then_some(())).await
    }

    pub fn number(&self) -> u64 {
        self.state.borrow().position.number
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.state.borrow().is_stalled
    }

    pub fn loss(&self) -> Option<String> {
        self.state.borrow().loss.clone()
    }

    pub async fn lost(&self) {
        self.answered.when(|| self.state.borrow().loss.is_some()).await;
    }

    pub async fn run_rounds(self: Rc<Self>) {
        let (mut streak, mut took) = (0_u32, Duration::ZERO);
        let is_wanted = || {
            let state = self.state.borrow();
            state.round_wanted > state.rounds_ended || !state.open.writes.is_empty()
        };
        loop {
            let idle_since = self.io.now();
            self.asked.when(is_wanted).await;
            let (start, commit) = (self.io.now(), self.begin_round());
            let commits = commit.is_some();
            streak = if start - idle_since > took * BREAK_ROUNDS_MAX { 0 } else { streak };
            if !self.end_round(self.exchange(commit).await) {
                return;
            }
            (streak, took) = (streak.wrapping_add(commits.into()), self.io.now() - start);
            if commits
                && streak % STREAK_MAX == 0
                && self.rows.scan(&Table::Members.all(), 2).len() > 1
            {
                // Every second break is twice as long, for mounts that are further away.
                let rounds =
                    2 << (streak / STREAK_MAX).trailing_zeros().min(BREAK_ROUNDS_MAX.ilog2() - 1);
                self.io.sleep(PAUSE_MAX.min(took * rounds)).await;
            }
            // Those that were answered can still join the next round.
            yield_now().await;
        }
    }

    /// Returns whether this mount can go on.
    fn end_round(&self, outcome: std::result::Result<(), Fault>) -> bool {
        let mut state = self.state.borrow_mut();
        match outcome {
            Ok(()) => state.rounds_ended = state.rounds_begun,
            Err(fault) => state.loss = Some(fault.to_string()),
        }
        self.answered.notify();
        state.loss.is_none()
    }

    fn begin_round(&self) -> Option<Arc<Commit>> {
        let state = &mut *self.state.borrow_mut();
        state.rounds_begun += 1;
        if state.open.writes.is_empty() {
            return None;
        }
        // A record starts with the tag of the one before, so a history that was rewritten shows.
        let mut record = state.position.tag.clone();
        record.resize(TAG_BYTES, 0);
        let tag = self.io.random().to_le_bytes().into();
        let mut commit = Commit { tag, record, puts: Vec::new(), deletions: Vec::new() };
        for (key, value) in &state.offered.insert(std::mem::take(&mut state.open)).writes {
            Row::encode(key, value.as_deref(), &mut commit.record);
            match value {
                Some(value) => commit.puts.push((key.to_bytes(), value.clone())),
                None => commit.deletions.push(key.to_bytes()),
            }
        }
        Some(Arc::new(commit))
    }

    async fn exchange(&self, mut commit: Option<Arc<Commit>>) -> std::result::Result<(), Fault> {
        let mut goal = None;
        loop {
            let seen = self.state.borrow().position.clone();
            let outcome =
                self.persist(|| self.database.exchange(seen.clone(), commit.clone())).await?;
            let own = commit.take();
            let (newest, following) = match (outcome, &own) {
                (Outcome::Found { newest, following }, _) => (newest, following),
                (Outcome::Committed, Some(own)) => {
                    let made = Position { number: seen.number + 1, tag: own.tag.clone() };
                    (made.clone(), vec![(made, own.record.clone())])
                }
                (Outcome::Committed, None) => return Err(self.unusable(Damage::Foreign)),
            };
            if following.is_empty() && (newest != seen || own.is_some()) {
                return Err(self.has_diverged());
            }
            for (position, record) in following {
                // Ours is among these if an earlier attempt's answer was lost.
                let is_own = own.as_ref().is_some_and(|own| own.tag == position.tag);
                self.apply(position, &record, is_own)?;
            }
            if self.number() >= *goal.get_or_insert(newest.number) {
                return Ok(());
            }
        }
    }

    fn has_diverged(&self) -> Fault {
        self.unusable("its journal does not go on from what this mount has seen: the database was restored, or this mount was away for too long")
    }

    fn apply(
        &self,
        position: Position,
        record: &[u8],
        is_own: bool,
    ) -> std::result::Result<(), Fault> {
        let state = &mut *self.state.borrow_mut();
        let (before, rows) =
            record.split_at_checked(TAG_BYTES).ok_or_else(|| self.unusable(Damage::CutShort))?;
        if position.number != state.position.number + 1 || !before.starts_with(&state.position.tag)
        {
            return Err(self.has_diverged());
        }
        self.rows.apply(rows).map_err(|damage| self.unusable(damage))?;
        state.offered.take().inspect(|offered| offered.is_made.set(Some(is_own)));
        if !is_own {
            std::mem::take(&mut state.open).is_made.set(Some(false));
            state.changes += 1;
            let keys = Row::all(rows).flatten().map(|row| Key { id: row.id, rest: Vec::new() });
            let inodes = keys.filter(|key| Table::Inodes.all().contains(key));
            self.changed.borrow_mut().extend(inodes.map(|key| (key.owner(), position.number)));
            if self
                .membership
                .borrow()
                .as_ref()
                .is_some_and(|(key, _)| self.rows.get(key).is_none())
            {
                return Err(self.unusable("this mount was silent for longer than its lease, so the others have released its locks and open files; mount it again"));
            }
        }
        state.position = position;
        Ok(())
    }
}
