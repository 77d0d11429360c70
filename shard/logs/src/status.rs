//! What the collector counts, and how it is doing.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use roundhouse_formats::stored::catalog::Home;
use roundhouse_io::log::LogMeters;

use crate::category::Category;
use crate::settings::locked;
use crate::{Collector, Cost, Logs, SavedStatus};

/// Since the server started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub received: u64,
    pub received_bytes: u64,
    /// Messages that a producer sent again, and that were not stored again.
    pub repeats: u64,
    /// Calls that were refused for this category's backlog.
    pub denied: u64,
    /// Failed attempts of its stores.
    pub retries: u64,
    pub sent: u64,
    pub ignored: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Overall {
    pub denied_for_rate: u64,
    pub spool_bytes_lost: u64,
}

#[derive(Clone, Debug)]
pub struct CategoryStatus {
    pub name: Vec<u8>,
    pub core: usize,
    /// The offsets that can be read are `first..end`.
    pub first: u64,
    pub end: u64,
    /// Milliseconds since 1970.
    pub last_time: u64,
    pub is_kept: bool,
    pub segment_bytes: u64,
    pub warm_bytes: u64,
    pub cold_bytes: u64,
    /// What its slowest store has yet to take.
    pub backlog: u64,
    pub backlog_bytes: u64,
    pub consumers: Vec<(Vec<u8>, u64)>,
    pub counters: Counters,
}

/// A `file_path`, or a list of servers.
#[derive(Clone, Debug)]
pub struct DestinationStatus {
    pub name: String,
    /// Why it fails, as long as it does.
    pub problem: Option<String>,
    /// Says so, while its messages go to another server than the preferred one.
    pub detour: Option<String>,
    /// `ignore_network_error` is set.
    pub is_quiet: bool,
}

#[derive(Clone, Default)]
pub struct Status {
    /// By name.
    pub categories: Vec<CategoryStatus>,
    pub destinations: Vec<DestinationStatus>,
    /// By core.
    pub journals: Vec<LogMeters>,
    /// Why all calls are refused, if they are.
    pub out_of_room: Option<String>,
    pub reload_problem: Option<String>,
    pub segment_bytes: u64,
    pub memory_bytes: u64,
    pub disk_free_bytes: u64,
    /// What the logs can still use of the disk.
    pub disk_left_bytes: u64,
    /// The backlog at which a category refuses calls.
    pub backlog_bytes_max: u64,
    pub connections: usize,
    pub denied_for_rate: u64,
    pub spool_bytes_lost: u64,
    pub cost: Cost,
    pub searches: Vec<SavedStatus>,
}

impl Status {
    /// The worst thing that is wrong.
    pub fn problem(&self) -> Option<&str> {
        let loud = self.destinations.iter().filter(|destination| !destination.is_quiet);
        let problems = [&self.out_of_room, &self.reload_problem].into_iter();
        problems.chain(loud.map(|it| &it.problem)).find_map(Option::as_deref)
    }
}

impl Logs {
    pub async fn status(&self) -> Status {
        let shared = &self.0;
        let mut all = Status {
            reload_problem: locked(&shared.reload_problem).clone(),
            segment_bytes: shared.segment_bytes.load(Ordering::Relaxed),
            backlog_bytes_max: shared.settings.config.max_spool_size.0,
            connections: shared.connections.load(Ordering::Relaxed),
            cost: self.cost(),
            searches: self.saved_searches(),
            ..Status::default()
        };
        let mut destinations = BTreeMap::new();
        for core in self.on_all(async |core| core.status().await).await {
            all.categories.extend(core.categories);
            all.journals.extend(core.journals);
            all.out_of_room = all.out_of_room.or(core.out_of_room);
            all.memory_bytes += core.memory_bytes;
            (all.disk_free_bytes, all.disk_left_bytes) =
                (core.disk_free_bytes, core.disk_left_bytes);
            all.denied_for_rate += core.denied_for_rate;
            all.spool_bytes_lost += core.spool_bytes_lost;
            for seen in core.destinations {
                let known = destinations.entry(seen.name.clone()).or_insert_with(|| seen.clone());
                known.problem = known.problem.take().or(seen.problem);
                known.detour = known.detour.take().or(seen.detour);
            }
        }
        all.categories.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let catalog = self.shelf().catalog;
        for category in &mut all.categories {
            for pack in catalog.categories.get(&category.name).into_iter().flat_map(|it| it.iter())
            {
                let is_cold = pack.home == Home::Bucket;
                *if is_cold { &mut category.cold_bytes } else { &mut category.warm_bytes } +=
                    pack.bytes;
            }
        }
        if let problem @ Some(_) = locked(&shared.tiers.problem).clone() {
            let name = String::from("the warm and cold tiers");
            destinations.insert(
                name.clone(),
                DestinationStatus { name, problem, detour: None, is_quiet: false },
            );
        }
        Status { destinations: destinations.into_values().collect(), ..all }
    }
}

impl Collector {
    async fn status(self: &Rc<Self>) -> Status {
        let (mut categories, mut destinations) = (Vec::new(), BTreeMap::new());
        let describe = async |category: &Rc<Category>| {
            let state = category.state.borrow();
            let (end, slowest) = (state.committed, state.slowest().unwrap_or(state.committed));
            categories.push(CategoryStatus {
                name: category.name.to_vec(),
                core: self.id(),
                first: state.first(),
                end: end.offset,
                last_time: state.last_time,
                is_kept: state.is_kept(),
                segment_bytes: state.segments.iter().map(|segment| segment.bytes).sum(),
                warm_bytes: 0,
                cold_bytes: 0,
                backlog: end.offset.saturating_sub(slowest.offset),
                backlog_bytes: end.bytes.saturating_sub(slowest.bytes),
                consumers: state.consumers.clone().into_iter().collect(),
                counters: state.counters,
            });
            state.followers.iter().for_each(|it| it.report(self.io.now(), &mut destinations));
        };
        self.each_category(describe).await;
        // The consumers' offsets are shown only once they are durable.
        self.committed().await;
        let Overall { denied_for_rate, spool_bytes_lost } = *self.overall.borrow();
        Status {
            categories,
            destinations: destinations.into_values().collect(),
            journals: vec![self.journal.borrow().meters()],
            out_of_room: self.why_out_of_room(),
            memory_bytes: self.pool.used_bytes.get() as u64,
            disk_free_bytes: self.room.free_bytes.get(),
            disk_left_bytes: self.room.left_bytes.get(),
            denied_for_rate,
            spool_bytes_lost,
            ..Status::default()
        }
    }
}
