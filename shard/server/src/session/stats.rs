//! memcached's `stats`, under the names that its tools look for.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use roundhouse_formats::memcached::{Answer, Command, Op, VERSION};
use roundhouse_store::Verdict::{self, Conflict, Error, Hit, Miss};
use roundhouse_store::meters::SpaceMeters;
use roundhouse_store::{Core, ItemCounts};

const STORES: &[Op] = &[Op::Set, Op::Add, Op::Replace, Op::Append, Op::Prepend, Op::Cas];
const TOUCHES: &[Op] = &[Op::Touch, Op::GetAndTouch];

const COUNTS: &[(&str, &[Op], &[Verdict])] = &[
    ("cmd_get", &[Op::Get, Op::GetAndTouch], &[Hit, Miss]),
    ("cmd_set", STORES, &[Hit, Miss, Conflict, Error]),
    ("cmd_touch", TOUCHES, &[Hit, Miss]),
    ("get_hits", &[Op::Get], &[Hit]),
    ("get_misses", &[Op::Get], &[Miss]),
    ("delete_hits", &[Op::Delete], &[Hit]),
    ("delete_misses", &[Op::Delete], &[Miss]),
    ("incr_hits", &[Op::Increment], &[Hit]),
    ("incr_misses", &[Op::Increment], &[Miss]),
    ("decr_hits", &[Op::Decrement], &[Hit]),
    ("decr_misses", &[Op::Decrement], &[Miss]),
    ("cas_hits", &[Op::Cas], &[Hit]),
    ("cas_misses", &[Op::Cas], &[Miss]),
    ("cas_badval", &[Op::Cas], &[Conflict]),
    ("touch_hits", TOUCHES, &[Hit]),
    ("touch_misses", TOUCHES, &[Miss]),
    ("total_items", STORES, &[Hit]),
];

type Lines = Vec<(&'static str, String)>;

/// What all memcached connections share.
pub struct Statistics {
    pub(super) value_bytes_max: usize,
    started: Instant,
    open_connections: AtomicU64,
    connections: AtomicU64,
    flushes: AtomicU64,
    /// The counters at the last `stats reset`.
    zero: Mutex<BTreeMap<&'static str, u64>>,
}

/// A connection, counted as open for as long as it holds this.
pub(super) struct Counted(Arc<Statistics>);

impl Counted {
    pub fn new(statistics: Arc<Statistics>) -> Self {
        statistics.open_connections.fetch_add(1, Relaxed);
        statistics.connections.fetch_add(1, Relaxed);
        Self(statistics)
    }

    pub fn share(&self) -> Arc<Statistics> {
        self.0.clone()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.open_connections.fetch_sub(1, Relaxed);
    }
}

/// What the cores have counted, and the items' spaces.
async fn gather(core: &Core) -> (Vec<ItemCounts>, Vec<SpaceMeters>) {
    let ids = Vec::from_iter(core.catalog().schema.item_spaces().into_iter().flatten());
    let by_core = core.call_all(async move |core: Rc<Core>| {
        let spaces = ids.iter().filter_map(|&id| Some((id, core.space_meters(id)?)));
        let sample = (core.item_counts(), Vec::from_iter(spaces));
        core.settled().await;
        sample
    });
    let (counts, spaces): (_, Vec<_>) = by_core.await.into_iter().unzip();
    // A space that moved between two cores' answers is in both.
    (counts, BTreeMap::from_iter(spaces.into_iter().flatten()).into_values().collect())
}

impl Statistics {
    pub(super) fn new(value_bytes_max: usize) -> Self {
        let [open_connections, connections, flushes] = Default::default();
        let (started, zero) = (Instant::now(), Mutex::default());
        Self { value_bytes_max, started, open_connections, connections, flushes, zero }
    }

    pub(super) fn note_flush(&self) {
        self.flushes.fetch_add(1, Relaxed);
    }

    pub(super) async fn answer(&self, core: &Core, command: &Command<'_>, out: &mut Vec<u8>) {
        let lines = match command.key {
            b"" => self.general(core).await,
            b"settings" => self.settings(core),
            b"reset" => {
                let (counts, spaces) = gather(core).await;
                *self.zero.lock().expect("a panic ends the process") =
                    self.counters(&counts, &spaces).collect();
                Vec::new()
            }
            // There are no slab classes to list.
            b"items" | b"slabs" | b"sizes" => Vec::new(),
            _ => return command.answer(Answer::NotFound, out),
        };
        lines.iter().for_each(|(name, value)| command.answer(Answer::Stat { name, value }, out));
        command.answer(Answer::Done, out);
    }

    fn counters(
        &self,
        counts: &[ItemCounts],
        spaces: &[SpaceMeters],
    ) -> impl Iterator<Item = (&'static str, u64)> {
        let commands = COUNTS.iter().map(|&(name, ops, verdicts)| {
            let by_verdict = counts.iter().flat_map(|all| ops.iter().map(|&op| all[op as usize]));
            (
                name,
                by_verdict.flat_map(|all| verdicts.iter().map(move |&it| all[it as usize])).sum(),
            )
        });
        commands.chain([
            ("cmd_flush", self.flushes.load(Relaxed)),
            ("total_connections", self.connections.load(Relaxed)),
            ("evictions", spaces.iter().map(|space| space.evicted).sum()),
            ("reclaimed", spaces.iter().map(|space| space.expired).sum()),
        ])
    }

    async fn general(&self, core: &Core) -> Lines {
        let (counts, spaces) = gather(core).await;
        let total =
            |of: fn(&SpaceMeters) -> usize| spaces.iter().map(of).sum::<usize>().to_string();
        let mut lines = vec![
            ("pid", std::process::id().to_string()),
            ("uptime", self.started.elapsed().as_secs().to_string()),
            ("time", (core.shared.now_ms() / 1000).to_string()),
            ("version", VERSION.into()),
            ("roundhouse_version", env!("CARGO_PKG_VERSION").into()),
            ("pointer_size", usize::BITS.to_string()),
            ("threads", core.shared.settings.cores.to_string()),
            ("curr_connections", self.open_connections.load(Relaxed).to_string()),
            ("limit_maxbytes", core.shared.memory().limit().to_string()),
            ("bytes", total(|space| space.memory_bytes)),
            ("curr_items", total(|space| space.tuples)),
        ];
        let zero = self.zero.lock().expect("a panic ends the process");
        lines.extend(self.counters(&counts, &spaces).map(|(name, count)| {
            (name, count.saturating_sub(zero.get(name).copied().unwrap_or(0)).to_string())
        }));
        lines
    }

    fn settings(&self, core: &Core) -> Lines {
        let schema = &core.catalog().schema;
        let mut spaces = schema.item_spaces().into_iter().filter_map(|id| schema.space(id?));
        vec![
            ("maxbytes", core.shared.memory().limit().to_string()),
            ("evictions", if spaces.any(|space| space.evicts) { "on" } else { "off" }.into()),
            ("num_threads", core.shared.settings.cores.to_string()),
            ("cas_enabled", "yes".into()),
            ("binding_protocol", "auto-negotiate".into()),
            ("item_size_max", self.value_bytes_max.to_string()),
        ]
    }
}
