//! The workloads. Each starts its servers, fills sections of the report and names its own metrics.

mod agent;
mod cluster;
mod cores;
mod files;
mod inputs;
mod logs;
mod lookups;
mod metrics;
mod pushes;
mod replicas;
mod sessions;
mod steady;
mod storage;
mod throughput;
mod tiers;

use std::time::Duration;

use anyhow::Result;
use roundhouse_perf::report::Section;

use crate::generator::{ITEMS_KEPT, Lifetime, Load, Operation, Pace, Until};
use crate::machine::{self, Placement};
use crate::options::{Options, Peer, Protocol, Shape, name_of};
use crate::server::Server;
use crate::session::Session;
use crate::table::{Index, Table, TableSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// Reads by primary key
    Select,
    /// Inserts of ascending keys into an empty table
    Insert,
    /// Updates of one field
    Update,
    /// Replacements of whole tuples
    Replace,
    /// Selects and updates
    Mixed,
    /// Selects over 10,000 connections
    Connections,
    /// Server CPU for requests that cross between two shards, and for those that do not
    CrossCore,
    /// Bursts and silences; fails if a request is left waiting
    Bursts,
    /// CPU used with nothing to do
    Idle,
    /// Resident memory per tuple
    Memory,
    /// Time to write a snapshot
    Snapshot,
    /// Time until a read is answered, from the log alone and from a snapshot
    Restart,
    /// Latency at half the peak rate through a snapshot, an index build and a table's growth
    Steady,
    /// The same for memcached's items, while a quarter of them expire
    Sessions,
    /// Calls that push an item to a user's FIFO
    Fifo,
    /// Calls that push an item and raise an unread count, in one transaction
    Notify,
    /// Notify with its spaces on two shards, beside the same on one
    Borrow,
    /// Calls of a procedure that returns one tuple by key
    Call,
    /// A prepared SELECT by primary key
    Sql,
    /// One call that makes a million gets on random keys
    LuaLoop,
    /// Updates that wait for a replica's sync too
    SyncWrite,
    /// The rate at which a replica applies updates, beside its primary's peak
    ReplicaApply,
    /// Time until a new replica has all of its primary's tuples
    Join,
    /// Log lines into the built-in store, each call acknowledged after its sync
    LogStore,
    /// The same into plain files
    LogFiles,
    /// Log lines into many categories, beside the same into one
    LogCategories,
    /// Reading a category back, beside the rate at which it was filled
    LogRead,
    /// The time from a message's OK until a follower has it
    LogFollow,
    /// The latency of selects beside a log flood on the same core
    LogSteady,
    /// Searches of cold logs on MinIO, beside `zstd -dc | grep -F`
    LogSearch,
    /// The latency of log calls while older logs are moved to the cold tier
    LogMoves,
    /// Syslog over TCP into the built-in store
    LogSyslog,
    /// Every log input in turn, beside Scribe's
    LogInputs,
    /// The agent, shipping a file that is there already
    Tail,
    /// The agent's CPU use on 1,000 quiet files
    TailIdle,
    /// Creating, listing and unlinking small files on a mount, and their PUT requests
    SmallFiles,
    /// Writing one large file to a mount, and reading it from the bucket and from the cache
    LargeFile,
    /// The time to mount a volume of many files, and its memory
    ManyFiles,
    /// OpenSearch's indexing on a mount, beside the bare disk
    Opensearch,
    /// A cold read with 30 ms added to each request to the bucket
    SlowBucket,
    /// The memory of a shared mount that holds 6.4 TB, and its reads while 50 GB are deleted
    ColdNode,
    /// Small files from 16 writers on a shared volume
    SharedFiles,
}

impl Workload {
    fn mounts(self) -> bool {
        use Workload::*;
        matches!(
            self,
            SmallFiles | LargeFile | ManyFiles | Opensearch | SlowBucket | ColdNode | SharedFiles
        )
    }

    pub fn is_throughput(self) -> bool {
        use Workload::*;
        matches!(self, Select | Insert | Update | Replace | Mixed | Connections)
    }

    fn sends_logs(self) -> bool {
        use Workload::*;
        matches!(self, LogStore | LogFiles | LogCategories | LogRead | LogFollow | LogSteady)
            || matches!(self, LogSyslog | LogInputs | Tail | TailIdle | LogSearch | LogMoves)
    }

    /// Whether `--against` this peer makes sense beside this workload.
    pub fn suits(self, peer: Peer) -> bool {
        (self.sends_logs(), self.mounts()) == (peer == Peer::Rsyslog, peer == Peer::Mounts)
    }

    pub fn speaks(self, protocol: Protocol) -> bool {
        match self {
            Self::Sessions => protocol == Protocol::Memcached,
            _ => protocol == Protocol::Iproto || self.is_throughput(),
        }
    }

    fn runs_an_example(self) -> bool {
        matches!(self, Self::Fifo | Self::Notify | Self::Borrow)
    }

    pub fn sends_calls(self) -> bool {
        self.runs_an_example() || matches!(self, Self::Call | Self::Sql)
    }

    pub fn needs_own_process(self) -> bool {
        !self.is_throughput() && self != Self::Bursts
    }

    /// Empty for a workload that measures no traffic.
    pub fn shapes(self, options: &Options) -> &[Shape] {
        match self {
            Self::Memory | Self::Snapshot | Self::Restart | Self::Idle | Self::LuaLoop => &[],
            Self::Tail | Self::TailIdle | Self::LogSearch => &[],
            _ if self.mounts() => &[],
            Self::Join => &[],
            Self::Connections => &[Shape::WIDE],
            Self::LogFollow => &[Shape { connections: 1, depth: 1 }],
            _ if !options.shapes.is_empty() => &options.shapes,
            // Tarantool 2.6 stops answering synchronous writes at the deep shape.
            Self::SyncWrite => &[Shape::OF_2011],
            _ if self.sends_logs() => &[Shape::LOG_SENDERS],
            Self::CrossCore | Self::Bursts | Self::ReplicaApply => &[Shape::DEEP],
            _ if matches!(self, Self::Steady | Self::Sessions) || self.sends_calls() => {
                &[Shape::OF_2011]
            }
            _ => &[Shape::OF_2011, Shape::DEEP],
        }
    }

    fn runs(self, options: &Options) -> u32 {
        options.runs.unwrap_or(match self {
            Self::Bursts | Self::Idle | Self::LogFollow | Self::TailIdle => 1,
            Self::ManyFiles | Self::ColdNode | Self::Sessions => 1,
            Self::Join => 3,
            _ if self.sends_logs() || self.mounts() => 3,
            _ => 5,
        })
    }

    fn duration(self, options: &Options) -> Duration {
        let seconds = match self {
            Self::Sessions => 60,
            Self::LogStore | Self::LogFiles | Self::LogCategories => 30,
            Self::Tail | Self::LogInputs => 5,
            Self::Bursts | Self::Idle => 10,
            _ if self.sends_logs() => 10,
            _ => 1,
        };
        options.duration.unwrap_or(Duration::from_secs(seconds))
    }

    fn keys(self, options: &Options) -> u32 {
        options.keys.unwrap_or(match self {
            Self::Sessions => 20_000_000,
            Self::Memory | Self::Snapshot | Self::Restart | Self::Steady => 2_000_000,
            Self::LogSearch => 25_000_000,
            Self::SmallFiles | Self::SharedFiles => 10_000,
            Self::Join => 10_000_000,
            Self::Opensearch => 100_000,
            Self::Bursts | Self::Idle => 100_000,
            _ => 1_000_000,
        })
    }

    fn sections(self, options: &Options) -> usize {
        let per_shape = match self {
            Self::Restart | Self::CrossCore => 2,
            Self::Steady => 3,
            _ => 1,
        };
        per_shape * self.shapes(options).len().max(1)
    }
}

/// How many runs one placement takes.
pub fn runs_in_all(options: &Options) -> u64 {
    let runs = |workload: &Workload| workload.sections(options) * workload.runs(options) as usize;
    (options.workloads.iter().map(runs).sum::<usize>() * options.indexes.len()) as u64
}

pub fn run(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    // Neighbouring throughput workloads share their servers and one load of keys.
    for group in plan.options.workloads.chunk_by(|a, b| a.is_throughput() && b.is_throughput()) {
        match group[0] {
            Workload::CrossCore => cores::cross_core(session, plan),
            Workload::Bursts => cores::bursts(session, plan),
            Workload::Idle => cores::idle(session, plan),
            Workload::Memory => storage::memory(session, plan),
            Workload::Snapshot => storage::snapshot(session, plan),
            Workload::Restart => storage::restart(session, plan),
            Workload::SyncWrite => replicas::synchronous(session, plan),
            Workload::ReplicaApply => replicas::apply(session, plan),
            Workload::Join => replicas::join(session, plan),
            Workload::Steady => steady::run(session, plan),
            Workload::Sessions => sessions::run(session, plan),
            Workload::Fifo | Workload::Notify => pushes::beside_peer(session, plan, group[0]),
            Workload::Borrow => pushes::borrow(session, plan),
            Workload::Call => lookups::call(session, plan),
            Workload::Sql => lookups::sql(session, plan),
            Workload::LuaLoop => lookups::lua_loop(session, plan),
            Workload::LogSyslog | Workload::LogInputs => inputs::run(session, plan, group[0]),
            Workload::LogSearch => tiers::search(session, plan),
            Workload::LogMoves => tiers::moves(session, plan),
            Workload::Tail => agent::ship(session, plan),
            Workload::TailIdle => agent::idle(session, plan),
            workload if workload.mounts() => files::run(session, plan, workload),
            workload if workload.sends_logs() => logs::run(session, plan, workload),
            _ => throughput::run(session, plan, group),
        }?;
    }
    Ok(())
}

/// The options, with one choice from each list that every workload repeats over.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub options: &'a Options,
    pub placement: &'a Placement,
    pub index: Index,
    /// Requests per second, instead of a closed loop.
    pub rate: Option<f64>,
}

impl Plan<'_> {
    fn table(self, workload: Workload) -> TableSpec {
        TableSpec {
            index: self.index,
            keys: workload.keys(self.options),
            tuple_bytes: self.options.tuple_size as usize,
            spaces: self.placement.server.len() as u32,
            key_bytes: self.options.key_size.into(),
            lifetime: Lifetime::Unlimited,
        }
    }

    fn is_of_a_cache(self) -> bool {
        self.options.protocol().is_of_a_cache()
    }

    /// The placement with this many shards, on its first CPUs in turn.
    fn shards(self, count: usize) -> Placement {
        let server = self.placement.server.iter().copied().cycle().take(count).collect();
        Placement { server, ..self.placement.clone() }
    }

    /// A full table on each server.
    fn fill(self, workload: Workload, servers: &[Server]) -> Result<Vec<Table>> {
        servers.iter().map(|server| Table::filled(server, self.table(workload))).collect()
    }

    fn section(self, workload: Workload) -> Section {
        let mut section = Section::new(name_of(workload))
            .with("index", name_of(self.index))
            .with("keys", workload.keys(self.options));
        section = if workload.runs_an_example() {
            section.with("items_kept", ITEMS_KEPT)
        } else {
            section.with("tuple_bytes", self.options.tuple_size)
        };
        if self.options.protocol() != Protocol::Iproto {
            section = section.with("protocol", name_of(self.options.protocol()));
        }
        if self.is_of_a_cache() {
            section = section.with("key_bytes", self.options.key_size);
        }
        if self.options.server.is_none() {
            section = section.with("cores", machine::list(&self.placement.server));
        }
        section.with("runs", workload.runs(self.options))
    }

    /// A section for traffic from the generator.
    fn traffic_section(self, workload: Workload, shape: Shape) -> Section {
        let mut section = self.section(workload).with("shape", shape);
        if workload != Workload::Insert {
            section = section.with("distribution", name_of(self.options.distribution));
        }
        if matches!(
            workload,
            Workload::Mixed | Workload::Bursts | Workload::Steady | Workload::Sessions
        ) {
            section = section.with("write_percent", self.options.write_percent);
        }
        if self.options.against.is_some()
            && matches!(
                workload,
                Workload::CrossCore | Workload::Steady | Workload::Borrow | Workload::Sessions
            )
        {
            section
                .notes
                .push("Roundhouse is compared with itself here, not with the peer.".into());
        }
        if !self.placement.load.iter().all(|cpu| self.placement.is_dedicated(*cpu)) {
            section.notes.push("A thread of the generator had to share its CPU.".into());
        }
        section
    }

    /// The requests of `workload`. Every server gets the same ones in the run of that number.
    fn load(self, workload: Workload, table: &Table, shape: Shape, run: u32) -> Load<'_> {
        let (write, write_percent) = match workload {
            Workload::Select | Workload::Connections => (Operation::Update, 0),
            Workload::Insert => (Operation::Insert, 100),
            Workload::Update => (Operation::Update, 100),
            Workload::Replace => (Operation::Replace, 100),
            _ => (Operation::Update, self.options.write_percent),
        };
        Load {
            write_percent,
            distribution: (write != Operation::Insert).then_some(self.options.distribution),
            depth: shape.depth,
            pace: self.rate.map_or(Pace::ClosedLoop, Pace::Rate),
            until: Until::Elapsed(workload.duration(self.options)),
            seed: u64::from(run) << 32 | (workload as u64) << 24 | shape.in_flight() as u64,
            ..Load::each_key(table, write)
        }
    }
}
