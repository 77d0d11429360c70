//! Starting from a data folder, on all cores: load snapshots, replay logs, derive the schema from
//! the system spaces, and build the other indexes. Nothing is changed until all of it has passed.

pub(crate) mod contents;
pub(crate) mod replay;
pub(crate) mod snapshot;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use futures::future::try_join_all;
use roundhouse_formats::config::Declarations;
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::change::SequenceState;
use roundhouse_formats::stored::manifest::{LogEntry, Manifest, Mark};
use roundhouse_io::Fault;
use roundhouse_io::folder::listed_files;
use roundhouse_spaces::Sequence;
use roundhouse_spaces::schema::{RowWrite, Schema, ids};

use self::contents::Contents;
use self::replay::{Rebuilding, Replay, locked};
use self::snapshot::SnapshotReader;
use crate::core::FIRST;
use crate::journal::{LOG_BUSY, WRITE_OVERHEAD_BYTES};
use crate::{Catalog, Core, Shared};

/// Below this, a phase is over before anyone could read about it.
const WORTH_LOGGING_BYTES: u64 = 64 << 20;

/// How far a phase of recovery has come, shown by `/ready` and at each tenth in the log.
struct Phase {
    name: &'static str,
    total_bytes: u64,
    done_bytes: AtomicU64,
}

impl Phase {
    fn new(name: &'static str, total_bytes: u64) -> Arc<Self> {
        Arc::new(Self { name, total_bytes: total_bytes.max(1), done_bytes: AtomicU64::new(0) })
    }

    fn advance(&self, shared: &Shared, bytes: u64) {
        let before = self.done_bytes.fetch_add(bytes, Ordering::Relaxed);
        let [was, percent] =
            [before, before + bytes].map(|done| (done * 100 / self.total_bytes).min(100));
        if percent > was || before == 0 {
            shared.set_progress(Some(format!("{}: {percent}%", self.name)));
        }
        if percent / 10 > was / 10 && self.total_bytes >= WORTH_LOGGING_BYTES {
            tracing::info!("{}: {percent}%", self.name);
        }
    }
}

pub(crate) fn unusable(error: impl std::fmt::Display) -> Fault {
    Fault::Unusable(error.to_string())
}

impl Core {
    /// Recovers the store and brings its schema in line with `declared`. Runs on the first core,
    /// before any request. `admin_password` is asked only when the store is new.
    pub async fn start(
        self: &Rc<Self>,
        declared: &Declarations,
        admin_password: impl FnOnce() -> Result<String, Fault>,
    ) -> Result<(), Fault> {
        let folder = &self.shared.folder;
        let manifest = folder.manifest().await;
        for (kind, id, bytes) in listed_files(&manifest) {
            folder.open_listed(&self.io, kind, id, bytes).await?;
        }
        let leftovers = folder.leftovers(&self.io).await?;
        let replay = Arc::new(Replay::new(self.shared.limits.clone()));
        self.load_snapshots(&manifest, &replay).await?;
        let ends = self.replay_logs(&manifest, &replay).await?;
        let is_new = self.place_spaces(replay.finish().collect()).await?;

        let close_logs = |manifest: &mut Manifest| {
            manifest.logs.iter_mut().for_each(|log| log.end = Some(ends[&log.id]))
        };
        folder.settle(&self.io, leftovers, close_logs).await?;
        let manifest = folder.manifest().await;
        self.allow_log(&manifest, manifest.logs.iter().map(LogEntry::replay_bytes).sum());
        if is_new {
            self.write_builtin_rows(&admin_password()?).await.map_err(unusable)?;
        }
        self.declare(declared).await.map_err(|error| {
            unusable(format!("cannot apply the configured spaces and grants: {error}"))
        })?;
        self.flush_items_if_due().await;
        self.spawn(self.clone().flush_items_when_due());
        self.spawn(self.clone().schedule_checkpoints());
        let core = self.clone();
        self.spawn(async move { core.end_idle_leases().await });
        self.shared.set_progress(None);
        Ok(())
    }

    /// Each core takes the largest file that is left.
    async fn load_snapshots(&self, manifest: &Manifest, replay: &Arc<Replay>) -> Result<(), Fault> {
        let mut entries = manifest.newest_snapshots();
        entries.sort_by_key(|entry| entry.bytes);
        let phase = Phase::new("loading snapshots", entries.iter().map(|entry| entry.bytes).sum());
        let (queue, replay) = (Arc::new(Mutex::new(entries)), replay.clone());
        let loads = self.call_all(async move |core| {
            let shared = &core.shared;
            loop {
                let Some(entry) = locked(&queue).pop() else { return Ok(()) };
                let reader = SnapshotReader::open(&core.io, &shared.folder, &entry).await?;
                replay.add(
                    reader
                        .load(shared.limits.clone(), |bytes| phase.advance(shared, bytes))
                        .await?,
                );
            }
        });
        loads.await.into_iter().collect()
    }

    /// Replays one epoch after another, its logs side by side. Returns where each log ends.
    async fn replay_logs(
        &self,
        manifest: &Manifest,
        replay: &Arc<Replay>,
    ) -> Result<BTreeMap<LogId, Mark>, Fault> {
        let phase =
            Phase::new("replaying the log", manifest.logs.iter().map(LogEntry::replay_bytes).sum());
        let mut logs = manifest.logs.clone();
        logs.sort_by_key(|log| log.id);
        let mut ends = BTreeMap::new();
        for epoch in logs.chunk_by(|a, b| a.id.epoch == b.id.epoch) {
            let replays = epoch.iter().cloned().enumerate().map(|(at, log)| {
                let (replay, phase) = (replay.clone(), phase.clone());
                self.call(at % self.mailbox.cores(), async move |core| {
                    let advance = |bytes| phase.advance(&core.shared, bytes);
                    let end =
                        replay.apply_log(&core.io, &core.shared.folder, &log, advance).await?;
                    Ok::<_, Fault>((log.id, end))
                })
            });
            ends.extend(try_join_all(replays).await?);
        }
        Ok(ends)
    }

    /// Derives the schema, sends each space home and builds its indexes there. Returns whether
    /// nothing was ever stored.
    async fn place_spaces(&self, rebuilt: Vec<Rebuilding>) -> Result<bool, Fault> {
        let Contents { schema, changes, sequences, spaces } = Contents::of(rebuilt)?;
        let mut catalog = Catalog::new(schema.clone(), changes as u32 + 1, &self.shared);
        for def in schema.sequences() {
            let state = sequences
                .get(&def.id)
                .copied()
                .unwrap_or(SequenceState { id: def.id, ..Default::default() });
            catalog.sequences.insert(def.id, Arc::new(Sequence::new(def.clone(), state)));
        }

        let mut by_core: Vec<Vec<_>> = (0..self.mailbox.cores()).map(|_| Vec::new()).collect();
        for (def, mut space) in spaces {
            space.sequence = catalog.sequence_of(&def);
            by_core[catalog.home(def.id)].push((def, Box::new(space)));
        }
        let phase = Phase::new(
            "building indexes",
            by_core.iter().flatten().map(|(_, space)| space.tuple_bytes() as u64).sum(),
        );
        let builds = by_core.into_iter().enumerate().map(|(home, spaces)| {
            let phase = phase.clone();
            self.call(home, async move |core| {
                for (def, mut space) in spaces {
                    phase.advance(&core.shared, 0);
                    space.complete(def).map_err(unusable)?;
                    phase.advance(&core.shared, space.tuple_bytes() as u64);
                    core.state.borrow_mut().install(space);
                }
                Ok::<_, Fault>(())
            })
        });
        try_join_all(builds).await?;
        self.publish(catalog).await;
        Ok(changes == 0)
    }

    /// Stores the rows of the built-in schema in one batch, so that a crash leaves all or none.
    async fn write_builtin_rows(&self, admin_password: &str) -> roundhouse_formats::Result<()> {
        let mut catalog = Catalog::clone(&self.catalog());
        let mut rows = Schema::builtin_rows();
        rows.push((ids::USER, catalog.schema.password_row(ids::ADMIN, admin_password)));
        let bytes = rows.iter().map(|(_, row)| row.len() + 2 * WRITE_OVERHEAD_BYTES).sum();
        self.until(|state| {
            Some(state.log.reserve(bytes))
                .filter(|reserved| !reserved.as_ref().is_err_and(|error| error.code() == LOG_BUSY))
        })
        .await?;
        let position = {
            let state = &mut *self.state.borrow_mut();
            rows.into_iter()
                .try_for_each(|(space, row)| state.write_row(&RowWrite::Replace(space, row)))?;
            let stored =
                state.places.values_mut().filter_map(|place| place.space()).map(|space| &*space);
            catalog.schema = Schema::from_rows(
                stored.flat_map(|space| space.all().map(|row| (space.def().id, row))),
            )?;
            state.log.writer.last_position()
        };
        self.durable(position).await;
        self.publish(catalog).await;
        Ok(())
    }

    /// On the first core. A member of a replica set does this whenever it begins to lead.
    pub async fn apply_declarations(
        self: &Rc<Self>,
        declared: &Declarations,
    ) -> roundhouse_formats::Result<()> {
        for step in self.catalog().schema.steps(declared)? {
            self.write_schema(ids::ADMIN, &step).await?;
        }
        Ok(())
    }

    async fn declare(self: &Rc<Self>, declared: &Declarations) -> roundhouse_formats::Result<()> {
        if self.shared.role.check().is_ok() {
            self.apply_declarations(declared).await?;
        }
        // No request has come yet, so a space that was pinned anew can still move.
        let (before, mut after) = (self.catalog(), Catalog::clone(&self.catalog()));
        for def in before.schema.spaces() {
            after.place(def);
            let (id, from, to) = (def.id, before.home(def.id), after.home(def.id));
            if from != to {
                let space = self.call(from, async move |core| core.release(id, None).await).await;
                self.run_on(to, |core| core.state.borrow_mut().install(space));
            }
        }
        assert_eq!(self.id(), FIRST, "the schema belongs to the first core");
        self.publish(after).await;
        Ok(())
    }
}
