//! The task on the first core that decides this server's role, and takes it from one to the next.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, LocalBoxFuture, join, pending, select};
use roundhouse_formats::replication::{Id, Member};
use roundhouse_io::Fault;
use roundhouse_io::log::NoRoom;
use roundhouse_io::process::uptime;
use roundhouse_store::Core;
use tokio::sync::watch;

use crate::Hub;
use crate::election::{Ballot, View};
use crate::follow::{Follower, Parting};
use crate::hub::{Answer, Command, Commands, Phase};
use crate::lane::locked;
use crate::lead::Mandate;
use crate::trouble::{Outcome, Trouble, refused};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const LOOK_AT_ETCD_EVERY: Duration = Duration::from_millis(150);

/// The server around a member. It is called on the first core.
pub trait Host {
    /// This server has begun or ceased to take writes.
    fn role_changed(&self);
    /// Starts, or stops, what runs on a leader alone.
    fn set_leading(&self, is_leading: bool) -> LocalBoxFuture<'_, ()>;
    /// Ends the process as a crash would, and starts it again.
    fn start_over(&self) -> !;
}

pub(crate) enum Role {
    Alone,
    Follower,
    Leader(Mandate),
    Stopped,
}

enum Interruption {
    Command(Command, Answer),
    /// etcd names another leader, or has room for this server.
    News(View),
}

pub struct Supervisor {
    pub(crate) core: Rc<Core>,
    pub(crate) hub: Arc<Hub>,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) ballot: Option<Ballot>,
    pub(crate) commands: Commands,
    /// It stands for no election before this time.
    pub(crate) abstains_until: Duration,
    /// It has handed over, and has followed no one since.
    pub(crate) has_handed_over: bool,
}

impl Supervisor {
    /// Call it once recovery is over, before any request.
    pub async fn start(core: Rc<Core>, hub: Arc<Hub>, host: Rc<dyn Host>) {
        let commands = locked(&hub.inbox).take().expect("it starts once");
        let ballot = Ballot::new(&hub.settings);
        let (abstains_until, has_handed_over) = Default::default();
        let this = Self {
            core: core.clone(),
            hub,
            host,
            ballot,
            commands,
            abstains_until,
            has_handed_over,
        };
        let role = if this.hub.is_member() { this.resume().await } else { Role::Alone };
        core.spawn(this.run(role));
    }

    async fn resume(&self) -> Role {
        let hub = &self.hub;
        self.shut_logs(NoRoom::Full(hub.refuse_writes())).await;
        let membership = &mut hub.state().membership;
        if let Some(era) = membership.history.0.last_mut() {
            for (lane, end) in &mut era.ends {
                *end = hub.folder(*lane).retention.reached(era.term.0, lane.number).max(*end);
            }
        }
        match &membership.in_sync {
            Some(in_sync) if self.ballot.is_none() => {
                Role::Leader(Mandate::new(membership.promised, in_sync.clone()))
            }
            _ => Role::Follower,
        }
    }

    async fn run(mut self, mut role: Role) -> Result<(), Fault> {
        // The others are told where to find this server.
        crate::trouble::until(|| self.hub.address.get()).await;
        loop {
            role = match role {
                Role::Alone => self.stand_alone().await?,
                Role::Follower => self.follow().await?,
                Role::Leader(mandate) => self.lead(mandate).await?,
                Role::Stopped => match self.next_command().await {
                    (Command::Leave, answer) => {
                        reply(answer, Ok(Role::Stopped))?.unwrap_or(Role::Stopped)
                    }
                    (_, answer) => {
                        reply(answer, refused("the server is stopping"))?.unwrap_or(Role::Stopped)
                    }
                },
            };
        }
    }

    pub(crate) async fn next_command(&mut self) -> (Command, Answer) {
        self.commands.recv().await.expect("the hub has a sender")
    }

    /// Brings this server's own logs to rest, and ends their epoch.
    pub(crate) async fn shut_logs(&self, refusal: NoRoom) {
        let spaces = refusal.clone();
        let spaces = self.core.call_all(async move |core| core.shut_log(spaces).await);
        let (spaces, journals) = join(spaces, self.hub.logs.shut(refusal)).await;
        let ends = [spaces.into_iter().flatten().collect(), journals];
        for (folder, ends) in self.hub.folders().into_iter().zip(ends) {
            folder.next_epoch(&ends).await;
        }
    }

    async fn stand_alone(&mut self) -> Result<Role, Fault> {
        let (command, answer) = self.next_command().await;
        let next = match command {
            Command::Found => match self.found().await {
                Ok(mandate) => {
                    return Ok(Role::Leader(Mandate { answer: Some(answer), ..mandate }));
                }
                Err(trouble) => Err(trouble),
            },
            Command::Stop => Ok(Role::Stopped),
            _ => refused("this server is in no replica set"),
        };
        Ok(reply(answer, next)?.unwrap_or(Role::Alone))
    }

    /// Makes this server the leader of a new set. Its writes wait for a moment, and none fails.
    async fn found(&self) -> Outcome<Mandate> {
        let (hub, io) = (&self.hub, &self.core.io);
        if let Some(obstacle) = &hub.settings.obstacle {
            return refused(format!("it cannot have replicas: {obstacle}"));
        }
        let (set, member) = (Id(io.random() as u64), Id(io.random() as u64));
        let in_sync = vec![hub.member(member)];
        hub.edit(io, |own| {
            (own.set, own.member, own.promised, own.in_sync) =
                (set, member, 1, Some(in_sync.clone()))
        })
        .await?;
        hub.keep_log();
        // Volumes are mounted anew, so that they wait for their bucket.
        self.host.set_leading(false).await;
        self.shut_logs(NoRoom::Busy).await;
        Ok(Mandate::new(1, in_sync))
    }

    /// Follows whoever leads, until this server takes on another role.
    async fn follow(&mut self) -> Result<Role, Fault> {
        let mut view = View::default();
        loop {
            let stop = watch::Sender::new(false);
            let Self { core, hub, host, ballot, commands, abstains_until, .. } = self;
            let interrupted = async {
                let news = watch_etcd(core, hub, ballot.as_ref(), &view, *abstains_until);
                let interruption = match select(pin!(commands.recv()), pin!(news)).await {
                    Either::Left((command, _)) => {
                        let (command, answer) = command.expect("the hub has a sender");
                        Interruption::Command(command, answer)
                    }
                    Either::Right((news, _)) => Interruption::News(news),
                };
                stop.send_replace(true);
                Ok(interruption)
            };
            let leader = view.leader.as_ref().filter(|leader| leader.id != hub.own().id);
            let following = keep_following(core, hub, &**host, leader, &stop);
            let next = match futures::future::try_join(interrupted, following).await?.0 {
                Interruption::Command(command, answer) => self.obey(command, answer).await?,
                Interruption::News(news) => {
                    view = news;
                    match self.stand_for_election(&view).await {
                        Ok(won) => won.map(Role::Leader),
                        Err(trouble) => {
                            self.hub.set_problem(Some(trouble.survive()?));
                            self.abstains_until = uptime() + RETRY_AFTER;
                            None
                        }
                    }
                }
            };
            if let Some(role) = next {
                return Ok(role);
            }
        }
    }

    /// As a follower that has stopped following for the moment.
    async fn obey(&mut self, command: Command, answer: Answer) -> Result<Option<Role>, Fault> {
        let next = match command {
            Command::Promote { is_forced } => match self.seek_promotion(is_forced).await {
                Ok(mandate) => {
                    return Ok(Some(Role::Leader(Mandate { answer: Some(answer), ..mandate })));
                }
                Err(trouble) => Err(trouble),
            },
            Command::Fence(term, candidate) => {
                self.promise(term, &candidate).await.map(|()| Role::Follower)
            }
            Command::Stop => Ok(Role::Stopped),
            _ => refused(match &self.hub.state().membership.leader {
                Some(leader) => format!("this server is a replica of {leader}"),
                None => "this server is a replica".into(),
            }),
        };
        Ok(reply(answer, next)?.filter(|role| !matches!(role, Role::Follower)))
    }

    /// Stores a candidate's term. From then on this server acknowledges nothing to an earlier one.
    pub(crate) async fn promise(&mut self, term: u32, candidate: &Member) -> Outcome {
        let own = self.hub.state().current();
        let is_repeat = term == own.promised && own.leader.as_ref() == Some(&candidate.address);
        if term <= own.promised && !is_repeat {
            return refused(format!("term {} has begun already", own.promised));
        }
        let leader = Some(candidate.address.clone());
        self.hub
            .edit(&self.core.io, |own| {
                (own.promised, own.leader, own.in_sync) = (term, leader, None)
            })
            .await?;
        (self.hub.state().phase, self.has_handed_over) = (Phase::Following(None), false);
        self.hub.refuse_writes();
        Ok(())
    }
}

/// Tells whoever gave a command how it went.
pub(crate) fn reply<T>(answer: Answer, outcome: Outcome<T>) -> Result<Option<T>, Fault> {
    let (told, value) = match outcome {
        Ok(value) => (Ok(()), Some(value)),
        Err(trouble) => (Err(trouble.survive()?), None),
    };
    drop(answer.send(told));
    Ok(value)
}

async fn watch_etcd(
    core: &Core,
    hub: &Hub,
    ballot: Option<&Ballot>,
    known: &View,
    abstains_until: Duration,
) -> View {
    let Some(ballot) = ballot else { return pending().await };
    loop {
        match ballot.read().await {
            Ok(view) if view.leader != known.leader => return view,
            Ok(view) => match hub.eligibility(&view) {
                Ok(_) if uptime() >= abstains_until => return view,
                Err(Some(why)) => hub.set_problem(Some(why)),
                _ => {}
            },
            Err(trouble) if known.leader.is_none() => hub.set_problem(Some(trouble.to_string())),
            Err(_) => {}
        }
        core.io.sleep(LOOK_AT_ETCD_EVERY).await;
    }
}

/// Follows `elected` or, without etcd, whichever member turns out to lead, until it is stopped.
async fn keep_following(
    core: &Rc<Core>,
    hub: &Arc<Hub>,
    host: &dyn Host,
    elected: Option<&Member>,
    stop: &watch::Sender<bool>,
) -> Result<(), Fault> {
    let mut hint = None;
    for attempt in 0.. {
        let own = hub.state().current();
        let others = Vec::from_iter(own.others.iter().chain(&hub.settings.replica_of));
        let other = others.get(attempt / 2 % others.len().max(1)).copied();
        let source = match hub.settings.etcd {
            Some(_) => elected.map(|leader| leader.address.clone()),
            None => {
                hint.take().or(own.leader.as_ref().filter(|_| attempt % 2 == 0).or(other).cloned())
            }
        };
        if let Some(source) = source.filter(|source| *source != hub.own().address) {
            let is_leader = elected.is_some() || own.leader.as_ref().is_none_or(|it| *it == source);
            match (Follower { core, hub, source: &source, stop }).follow().await {
                Ok(Parting::Stopped) => {}
                Ok(Parting::Elsewhere(leader)) => {
                    hint = leader.filter(|it| Some(it) != own.leader.as_ref() && attempt % 4 < 3)
                }
                Ok(Parting::MustRepair(why)) => {
                    tracing::warn!("starting over: {why}");
                    host.start_over();
                }
                Err(Trouble::Fatal(fault)) => return Err(fault),
                Err(trouble)
                    if is_leader || hub.state().membership.leader.as_ref() == Some(&source) =>
                {
                    hub.state()
                        .contact()
                        .into_iter()
                        .for_each(|contact| contact.note_failure(&trouble));
                    hub.set_problem(Some(format!("cannot follow {source}: {trouble}")));
                }
                Err(_) => {}
            }
        }
        let mut stopped = stop.subscribe();
        if let Either::Left(_) =
            select(pin!(stopped.wait_for(|it| *it)), core.io.sleep(RETRY_AFTER)).await
        {
            break;
        }
    }
    Ok(())
}

impl Hub {
    pub fn calls_over_tls(&self) -> bool {
        self.settings.login.tls.is_some()
    }

    /// `listening` is the first address of IPROTO. Until this is called, a member does nothing.
    pub fn set_address(&self, listening: String) {
        self.address.get_or_init(|| self.settings.advertise.clone().unwrap_or(listening));
    }

    /// Runs `closing`, which closes the logs at a stop, unless that would wait for a replica that
    /// is gone. Then lets the replicas catch up, and another member lead.
    pub async fn close(
        &self,
        core: &Core,
        closing: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        if self.address.get().is_none() {
            return closing.await;
        }
        // Whatever the supervisor says, the process ends.
        let is_stopped = self.command(Command::Stop).await.is_ok();
        if is_stopped
            && let Either::Left((closed, _)) = select(pin!(closing), pin!(core.stalled())).await
        {
            closed?;
        }
        drop(self.command(Command::Leave).await);
        Ok(())
    }
}
