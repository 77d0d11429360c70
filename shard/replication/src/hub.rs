//! This server's place in its set, shared by all threads. Only the supervisor changes its role.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use futures::lock::Mutex as AsyncMutex;
use roundhouse_formats::Code;
use roundhouse_formats::replication::{Era, Id, LaneId, Member, Seat, Standing};
use roundhouse_formats::stored::membership::Membership;
use roundhouse_io::folder::{self, Folder, Setback};
use roundhouse_io::log::Overseer;
use roundhouse_io::process::uptime;
use roundhouse_io::{Fault, Io};
use roundhouse_logs::Logs;
use roundhouse_store::Shared;
use tokio::sync::mpsc;

use crate::Settings;
use crate::lane::{Lanes, Samples, locked};
use crate::roster::{CONNECTED_WITHIN, Roster};
use crate::trouble::Trouble;

/// In the data folder of a member.
pub const MEMBERSHIP: &str = "replication";
const NO_LEASE: u64 = u64::MAX;
const COMMANDS_MAX: usize = 16;

pub(crate) enum Command {
    /// A first replica wants to join.
    Found,
    Fence(u32, Member),
    HandOver(Member),
    Promote {
        is_forced: bool,
    },
    /// Names a replica by its id or its address.
    Remove(String),
    /// Take on no other role, since the process is ending.
    Stop,
    /// The logs are closed.
    Leave,
}

pub(crate) type Answer = oneshot::Sender<Result<(), String>>;
pub(crate) type Commands = mpsc::Receiver<(Command, Answer)>;

/// What a replica last heard from its leader.
pub(crate) struct Contact {
    /// When the question was sent.
    pub time: Duration,
    pub leader: Standing,
    pub samples: Samples,
    pub is_connected: bool,
    /// The leader cannot have stopped waiting for this server since.
    pub is_current: bool,
    pub has_failed: bool,
}

impl Contact {
    /// Only a leader whose process was seen to end cannot have gone on alone.
    pub fn note_failure(&mut self, trouble: &Trouble) {
        let is_prompt = self.has_failed || uptime() < self.time + CONNECTED_WITHIN;
        self.is_current &= is_prompt && matches!(trouble, Trouble::Gone(_));
        self.has_failed = true;
    }
}

pub(crate) enum Phase {
    /// It has never had a replica.
    Alone,
    Following(Option<Box<Contact>>),
    Leading(Box<Roster>),
}

pub(crate) struct State {
    pub membership: Membership,
    /// Those of the last era that was written or stored in this run.
    pub lanes: Option<Arc<Lanes>>,
    pub phase: Phase,
    /// Why it does not follow, or does not take writes.
    pub problem: Option<String>,
}

pub struct Hub {
    pub(crate) settings: Settings,
    pub(crate) store: Arc<Shared>,
    pub(crate) logs: Logs,
    pub(crate) address: OnceLock<String>,
    pub(crate) began: Duration,
    state: Mutex<State>,
    saving: AsyncMutex<()>,
    commands: mpsc::Sender<(Command, Answer)>,
    pub(crate) inbox: Mutex<Option<Commands>>,
    /// In nanoseconds of [`uptime`].
    lease_end: AtomicU64,
    /// How often it has stopped leading, and how often against its will.
    pub(crate) step_downs: AtomicU64,
    pub(crate) lapses: AtomicU64,
    /// How much of a leader's journal was stored since the last checkpoint.
    pub(crate) mirrored_bytes: AtomicU64,
}

impl State {
    /// With all that the logs hold by now.
    pub fn current(&self) -> Membership {
        let mut membership = self.membership.clone();
        if let Some((era, lanes)) = membership.history.0.last_mut().zip(self.lanes.as_ref())
            && era.term == lanes.term
            && membership.repair.is_none()
        {
            era.ends = lanes.synced();
        }
        membership
    }

    pub fn roster(&mut self) -> Option<&mut Roster> {
        if let Phase::Leading(roster) = &mut self.phase { Some(roster) } else { None }
    }

    pub fn contact(&mut self) -> Option<&mut Contact> {
        if let Phase::Following(contact) = &mut self.phase { contact.as_deref_mut() } else { None }
    }
}

impl Hub {
    /// `membership` is what [`prepare`](crate::prepare) returned. Recovery has not begun.
    pub fn new(
        settings: Settings,
        membership: Option<Membership>,
        store: Arc<Shared>,
        logs: Logs,
    ) -> Arc<Self> {
        let (commands, inbox) = mpsc::channel(COMMANDS_MAX);
        let phase = if membership.is_some() { Phase::Following(None) } else { Phase::Alone };
        let membership = membership.unwrap_or_default();
        let hub = Arc::new(Self {
            settings,
            store,
            logs,
            address: OnceLock::new(),
            began: uptime(),
            state: Mutex::new(State { membership, lanes: None, phase, problem: None }),
            saving: AsyncMutex::new(()),
            commands,
            inbox: Mutex::new(Some(inbox)),
            lease_end: NO_LEASE.into(),
            step_downs: 0.into(),
            lapses: 0.into(),
            mirrored_bytes: 0.into(),
        });
        for folder in hub.folders() {
            folder.retention.overseer.get_or_init(|| Arc::new(Checkpoints(Arc::downgrade(&hub))));
        }
        if hub.is_member() {
            hub.keep_log();
            hub.refuse_writes();
        }
        hub
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    pub(crate) fn root(&self) -> &PathBuf {
        &self.store.settings.data
    }

    pub(crate) fn folders(&self) -> [&Arc<Folder>; 2] {
        [&self.store.folder, self.logs.folder()]
    }

    pub(crate) fn folder(&self, lane: LaneId) -> &Arc<Folder> {
        self.folders()[usize::from(lane.is_journal)]
    }

    pub(crate) fn keep_log(&self) {
        for folder in self.folders() {
            folder.retention.kept_bytes.store(self.settings.kept_bytes, Ordering::Relaxed);
        }
    }

    pub fn is_member(&self) -> bool {
        !matches!(self.state().phase, Phase::Alone)
    }

    /// Whether it is the one that takes writes, as a server with no replicas is.
    pub fn is_leader(&self) -> bool {
        match &self.state().phase {
            Phase::Alone => true,
            Phase::Following(_) => false,
            Phase::Leading(roster) => roster.is_serving && !self.lease_has_expired(),
        }
    }

    pub(crate) fn member(&self, id: Id) -> Member {
        Member { id, address: self.address.get().cloned().unwrap_or_default() }
    }

    pub(crate) fn set(&self) -> Id {
        self.state().membership.set
    }

    pub(crate) fn own(&self) -> Member {
        self.member(self.state().membership.member)
    }

    #[inline]
    pub(crate) fn lease_has_expired(&self) -> bool {
        let end = self.lease_end.load(Ordering::SeqCst);
        end != NO_LEASE && uptime().as_nanos() as u64 >= end
    }

    pub(crate) fn set_lease(&self, end: Option<Duration>) {
        self.lease_end.store(end.map_or(NO_LEASE, |end| end.as_nanos() as u64), Ordering::SeqCst);
    }

    /// Makes the store and the logs refuse writes as a replica does.
    pub(crate) fn refuse_writes(&self) -> String {
        let leader = self.state().membership.leader.clone();
        let why = match leader {
            Some(leader) => format!("it is a replica of {leader}"),
            None => "it is a replica, and knows of no leader".into(),
        };
        self.refuse_writes_because(&why)
    }

    /// Returns the whole message.
    pub(crate) fn refuse_writes_because(&self, why: &str) -> String {
        let message = format!("Can't modify data on a read-only instance - {why}");
        self.store.role.refuse(Code::READONLY.because(&message));
        self.logs.make_passive();
        message
    }

    /// Logs a problem when it is new.
    pub(crate) fn set_problem(&self, problem: Option<String>) {
        if std::mem::replace(&mut self.state().problem, problem.clone()) != problem {
            problem.inspect(|problem| tracing::warn!("{problem}"));
        }
    }

    pub(crate) fn standing(&self) -> Standing {
        let state = self.state();
        let Membership { set, member, promised, history, covered, leader, .. } = state.current();
        let member = self.member(member);
        let (roster_version, roster): (_, Vec<Seat>) = match &state.phase {
            Phase::Leading(roster) => ((promised, roster.version), roster.seats(&member)),
            Phase::Following(Some(it)) => (it.leader.roster_version, it.leader.roster.clone()),
            _ => Default::default(),
        };
        let is_leader = matches!(state.phase, Phase::Leading(_));
        Standing {
            set,
            promised,
            is_leader,
            is_serving: matches!(&state.phase, Phase::Leading(roster) if roster.is_serving),
            leader: if is_leader { Some(member.address.clone()) } else { leader },
            format: roundhouse_formats::stored::FORMAT_VERSION,
            member,
            history,
            covered,
            roster_version,
            roster,
        }
    }

    /// Durably changes the membership. No one sees the change before it is on the disk.
    pub(crate) async fn edit(
        &self,
        io: &Io,
        edit: impl FnOnce(&mut Membership),
    ) -> Result<(), Setback> {
        let _alone = self.saving.lock().await;
        let mut next = self.state().current();
        let before = next.clone();
        edit(&mut next);
        if next != before {
            folder::replace(io, self.root(), MEMBERSHIP, &next.encode()).await?;
            self.state().membership = next;
        }
        Ok(())
    }

    pub(crate) async fn command(&self, command: Command) -> Result<(), String> {
        let (answer, answered) = oneshot::channel();
        let busy = |_| "the server is busy with other changes to its replica set".to_owned();
        self.commands.try_send((command, answer)).map_err(busy)?;
        answered.await.unwrap_or_else(|_| Err("the server's role has changed meanwhile".into()))
    }

    /// Makes this server the leader, and returns once it takes writes.
    pub async fn promote(&self, is_forced: bool) -> Result<(), String> {
        self.command(Command::Promote { is_forced }).await
    }

    /// Stops waiting for a replica, named by its id or its address.
    pub async fn remove(&self, replica: String) -> Result<(), String> {
        self.command(Command::Remove(replica)).await
    }
}

struct Checkpoints(Weak<Hub>);

impl Overseer for Checkpoints {
    fn defers_checkpoints(&self) -> bool {
        self.0.upgrade().is_some_and(|hub| match &hub.state().phase {
            Phase::Alone => false,
            Phase::Following(it) => {
                !it.as_ref().is_some_and(|it| it.is_connected && it.leader.is_serving)
            }
            Phase::Leading(roster) => !roster.is_serving,
        })
    }

    /// The log that snapshots cover will go, so the membership must say how far it reached.
    fn before_checkpoint<'a>(&'a self, io: &'a Io) -> LocalBoxFuture<'a, Result<(), Setback>> {
        let noted = async move {
            let Some(hub) = self.0.upgrade().filter(|hub| hub.is_member()) else { return Ok(()) };
            let cover = |membership: &mut Membership| {
                let last = membership.history.last().filter(|_| membership.repair.is_none());
                let Some(last) = last.cloned() else { return };
                let lanes = hub.state().lanes.clone().filter(|lanes| lanes.term == last.term);
                let ends = lanes.map_or(last.ends.clone(), |lanes| lanes.committed());
                membership.covered = Some(Era { ends, ..last });
            };
            hub.edit(io, cover).await?;
            match hub.state().membership.repair {
                None => Ok(()),
                Some(_) => Err(Fault::Unusable("the server is about to start over".into()).into()),
            }
        };
        noted.boxed_local()
    }
}
