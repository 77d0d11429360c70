//! One term as the leader: beginning it, keeping the in-sync set, and stepping down.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{Either, join_all, select};
use roundhouse_formats::Code;
use roundhouse_formats::replication::{Id, LaneId, Member, Request, Term};
use roundhouse_formats::stored::membership::Membership;
use roundhouse_io::Fault;
use roundhouse_io::log::NoRoom;
use roundhouse_io::process::uptime;

use crate::Supervisor;
use crate::election::Lease;
use crate::hub::{Answer, Command, Phase};
use crate::lane::{Lanes, covers};
use crate::link::ANSWER_TIME_MAX;
use crate::roster::{CONNECTED_WITHIN, FORGOTTEN_AFTER, Place, Replica, Roster};
use crate::supervisor::{Role, reply};
use crate::trouble::{Outcome, Trouble, refused, within};

const REVIEW_EVERY: Duration = Duration::from_millis(25);
const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBE_TIME_MAX: Duration = Duration::from_millis(300);
/// For what is in flight to commit, when this server has to step down, or is stopping.
const SETTLE_TIME_MAX: Duration = Duration::from_millis(1500);
/// A leader that has handed over stands for election again if no one has taken over by then.
const ABSTAIN_TIME: Duration = Duration::from_secs(5);

/// The right to lead a term.
pub(crate) struct Mandate {
    pub number: u32,
    /// With this server.
    pub in_sync: Vec<Member>,
    pub absent: Vec<Id>,
    pub lease: Option<Lease>,
    /// Hears when writes are taken.
    pub answer: Option<Answer>,
}

impl Mandate {
    pub fn new(number: u32, in_sync: Vec<Member>) -> Self {
        Self { number, in_sync, absent: Vec::new(), lease: None, answer: None }
    }
}

struct Reign {
    mandate: Mandate,
    /// Another server led the era before.
    takes_over: bool,
    is_stalled: bool,
    is_stopping: bool,
    probed: Duration,
    /// Each waits for a replica to be out.
    removals: Vec<(Id, Answer)>,
}

impl Supervisor {
    fn roster<T>(&self, look: impl FnOnce(&mut Roster) -> T) -> T {
        look(self.hub.state().roster().expect("this server leads"))
    }

    pub(crate) async fn lead(&mut self, mandate: Mandate) -> Result<Role, Fault> {
        let own = self.hub.state().current();
        let takes_over = own.history.last().is_some_and(|era| era.leader != own.member);
        let (is_stalled, is_stopping, probed, removals) = Default::default();
        let mut reign = Reign { mandate, takes_over, is_stalled, is_stopping, probed, removals };
        while let Err(trouble) = self.begin_era(&reign.mandate).await {
            self.hub.set_problem(Some(format!("cannot begin a term: {}", trouble.survive()?)));
            self.core.io.sleep(PROBE_EVERY).await;
        }
        loop {
            if let Some(why) = self.review(&mut reign).await? {
                tracing::warn!("stepping down: {why}");
                if let Err(trouble) = self.step_down(&mut reign, None).await {
                    self.hub.set_problem(Some(trouble.survive()?));
                }
                return Ok(Role::Follower);
            }
            let tick = self.core.io.sleep(REVIEW_EVERY);
            let command = match select(pin!(self.next_command()), tick).await {
                Either::Left((command, _)) => Some(command),
                Either::Right(_) => None,
            };
            if let Some((command, answer)) = command
                && let Some(role) = self.obey_as_leader(&mut reign, command, answer).await?
            {
                return Ok(role);
            }
        }
    }

    async fn begin_era(&mut self, mandate: &Mandate) -> Outcome {
        let (hub, io) = (&self.hub, &self.core.io);
        let (term, own) = (Term::new(mandate.number, io.random() as u32), hub.own());
        let cores =
            (0..hub.store.settings.cores as u32).map(|number| LaneId { is_journal: false, number });
        let lanes =
            cores.chain(hub.logs.journals().map(|number| LaneId { is_journal: true, number }));
        let others = Vec::from_iter(mandate.in_sync.iter().filter(|it| it.id != own.id).cloned());
        let begin = |it: &mut Membership| {
            it.history.begin(term, own.id, lanes);
            (it.promised, it.leader, it.uses_etcd) = (mandate.number, None, self.ballot.is_some());
            it.in_sync = self.ballot.is_none().then(|| mandate.in_sync.clone());
        };
        hub.edit(io, begin).await?;
        let lanes = Lanes::new(hub.state().membership.history.last().expect("it was begun"), true);
        let mut roster = Roster::new(lanes.clone(), others, uptime());
        roster.least = self.ballot.as_ref().map(|_| hub.settings.min_in_sync);
        roster.absent.clone_from(&mandate.absent);
        {
            let mut state = hub.state();
            (state.lanes, state.phase) = (Some(lanes.clone()), Phase::Leading(Box::new(roster)));
        }
        let journals = lanes.clone();
        let reopened = self.core.call_all(async move |core| {
            core.reopen_log(lanes.origin(LaneId { is_journal: false, number: core.id() as u32 }));
        });
        reopened.await;
        hub.logs.reopen(move |number| journals.origin(LaneId { is_journal: true, number })).await;
        self.has_handed_over = false;
        Ok(())
    }

    /// Returns why this server can lead no longer, if so.
    async fn review(&mut self, reign: &mut Reign) -> Result<Option<&'static str>, Fault> {
        reign.mandate.lease.iter().for_each(Lease::keep);
        if self.hub.lease_has_expired() {
            return Ok(Some("its lease in etcd has run out"));
        }
        let mut trouble = None;
        if let Some(others) = self.roster(|roster| roster.review(uptime())) {
            match self.change_set(reign.mandate.number, others).await {
                Ok(is_leader) => self.roster(|roster| roster.is_deposed |= !is_leader),
                Err(failed) => trouble = Some(failed.survive()?),
            }
        }
        let is_out =
            |id: &Id| self.roster(|it| it.replicas.get(id).is_none_or(|it| !it.is_in_set()));
        reign
            .removals
            .extract_if(.., |(id, _)| is_out(id))
            .for_each(|(_, answer)| drop(answer.send(Ok(()))));
        if self.ballot.is_none() && uptime() > reign.probed + PROBE_EVERY {
            if let Err(failed) = self.probe(reign.mandate.number).await {
                trouble = Some(failed.survive()?);
            }
            reign.probed = uptime();
        }
        if self.roster(|roster| roster.is_deposed) {
            return Ok(Some("a later term has begun"));
        }
        let problem = match self.roster(|roster| roster.is_serving) {
            true => self.watch_commits(reign).await,
            false => self.serve_once_matched(reign).await,
        };
        self.hub.set_problem(problem.or(trouble));
        Ok(None)
    }

    /// Returns `false` if a later term has begun.
    async fn change_set(&self, term: u32, others: Vec<Member>) -> Outcome<bool> {
        let in_sync = Vec::from_iter([self.hub.own()].into_iter().chain(others.iter().cloned()));
        match &self.ballot {
            Some(ballot) if !ballot.set_in_sync(term, in_sync.clone()).await? => return Ok(false),
            Some(_) => {}
            None => {
                let change = |own: &mut Membership| {
                    own.others.extend(others.iter().map(|it| it.address.clone()));
                    own.in_sync = Some(in_sync);
                };
                self.hub.edit(&self.core.io, change).await?;
            }
        }
        self.roster(|roster| roster.settle(&others));
        Ok(true)
    }

    /// Without etcd, this is how a leader that was away learns of its successor.
    async fn probe(&self, term: u32) -> Outcome {
        let (now, set) = (uptime(), self.hub.set());
        let mut others = self.hub.state().membership.others.clone();
        let mut silent = Vec::new();
        self.roster(|roster| {
            if now > roster.began + FORGOTTEN_AFTER {
                others.clear();
            }
            others.extend(roster.replicas.values().map(|it| it.member.address.clone()));
            others.sort();
            others.dedup();
            let is_connected = |address: &String| {
                roster
                    .replicas
                    .values()
                    .any(|it| it.member.address == *address && it.is_connected(now))
            };
            silent.extend(others.iter().filter(|address| !is_connected(address)).cloned());
        });
        let asked = silent.iter().map(|address| self.ask(address, &Request::Ask, PROBE_TIME_MAX));
        let later = join_all(asked)
            .await
            .into_iter()
            .flatten()
            .any(|it| it.set == set && it.promised > term);
        self.roster(|roster| roster.is_deposed |= later);
        Ok(self.hub.edit(&self.core.io, |own| own.others = others).await?)
    }

    /// What a client is told while these replicas hold things up.
    fn waiting_for(&self, is_awaited: impl Fn(&Roster, &Replica) -> bool) -> Option<String> {
        let address = self.roster(|roster| {
            let mut awaited = roster.replicas.values().filter(|it| it.place != Place::Outside);
            awaited.find(|it| is_awaited(roster, it)).map(|it| it.member.address.clone())
        })?;
        Some(match self.ballot {
            None => format!(
                "the replica {address} does not keep up; to go on without it, run `roundhouse replicas remove {address}`"
            ),
            Some(_) => format!(
                "the replica {address} does not keep up, and etcd or replication.min_in_sync keeps it in the set"
            ),
        })
    }

    async fn serve_once_matched(&self, reign: &mut Reign) -> Option<String> {
        let (hub, least) = (&self.hub, self.hub.settings.min_in_sync);
        let (count, began) = self.roster(|roster| (1 + roster.in_set().count(), roster.began));
        let too_few = (count < least)
            .then(|| format!("replication.min_in_sync is {least}, and the set has {count}"));
        if let Some(why) = self.waiting_for(|roster, it| !roster.has_matched(it)).or(too_few) {
            hub.refuse_writes_because(&why);
            if let Some(answer) =
                reign.mandate.answer.take_if(|_| uptime() > began + ANSWER_TIME_MAX)
            {
                drop(answer.send(Err(format!("it leads, but takes no writes yet: {why}"))));
            }
            return Some(why).filter(|_| uptime() > began + CONNECTED_WITHIN);
        }
        if reign.is_stopping {
            return None;
        }
        hub.store.role.allow();
        self.roster(|roster| roster.is_serving = true);
        tracing::info!("leading term {}", reign.mandate.number);
        reign.mandate.answer.take().map(|answer| answer.send(Ok(())));
        // These may wait for commits, which the reviews must go on to see through.
        let (hub, host, takes_over) = (hub.clone(), self.host.clone(), reign.takes_over);
        self.core.spawn(async move {
            let logs = async {
                if takes_over {
                    hub.logs.disown_unfinished_writes().await;
                }
                if hub.is_leader() {
                    hub.logs.activate().await;
                }
            };
            futures::future::join(logs, host.set_leading(true)).await;
            host.role_changed();
            Ok(())
        });
        None
    }

    async fn watch_commits(&self, reign: &mut Reign) -> Option<String> {
        let (hub, now, timeout) = (&self.hub, uptime(), self.hub.settings.timeout);
        let why = self.waiting_for(|roster, it| roster.lag(it, now) > timeout);
        match &why {
            Some(why) => hub.store.role.stall(Code::SYNC_QUORUM_TIMEOUT.because(format!(
                "Quorum collection for a synchronous transaction is timed out, and it may yet take effect: {why}"
            ))),
            None if reign.is_stalled => hub.store.role.allow(),
            None => {}
        }
        if std::mem::replace(&mut reign.is_stalled, why.is_some()) != why.is_some() {
            hub.logs.set_stalled(why.is_some());
            self.core.call_all(async |_| ()).await;
        }
        why
    }

    async fn obey_as_leader(
        &mut self,
        reign: &mut Reign,
        command: Command,
        answer: Answer,
    ) -> Result<Option<Role>, Fault> {
        let next = match command {
            Command::Found | Command::Promote { .. } => Ok(None),
            Command::Stop => {
                reign.is_stopping = true;
                self.roster(|it| it.is_serving)
                    .then_some(None)
                    .ok_or(Trouble::Refused("it has not begun".into()))
            }
            Command::Leave => {
                self.leave(reign).await;
                Ok(Some(Role::Stopped))
            }
            _ if reign.is_stopping => refused("the server is stopping"),
            Command::Remove(name) => match self.begin_removal(&name) {
                Ok(id) => {
                    reign.removals.push((id, answer));
                    return Ok(None);
                }
                Err(trouble) => Err(trouble),
            },
            Command::Fence(term, _) if term <= reign.mandate.number => {
                refused("it leads that term")
            }
            Command::Fence(term, candidate) => {
                tracing::warn!("stepping down: {} has begun term {term}", candidate.address);
                let promised = match self.step_down(reign, None).await {
                    Ok(()) => self.promise(term, &candidate).await,
                    failed => failed,
                };
                reply(answer, promised)?;
                return Ok(Some(Role::Follower));
            }
            Command::HandOver(_) if self.hub.settings.login.password.is_none() => refused(
                "it has no password with which to follow: set ROUNDHOUSE_REPLICATION_PASSWORD there",
            ),
            Command::HandOver(_) if reign.is_stalled => {
                refused(self.hub.state().problem.clone().unwrap_or_default())
            }
            Command::HandOver(to) => {
                tracing::info!("handing over to {}", to.address);
                let stepped = self.step_down(reign, Some(&to)).await;
                (self.abstains_until, self.has_handed_over) = (uptime() + ABSTAIN_TIME, true);
                reply(answer, stepped)?;
                return Ok(Some(Role::Follower));
            }
        };
        Ok(reply(answer, next)?.flatten())
    }

    fn begin_removal(&self, name: &str) -> Outcome<Id> {
        let least = self.hub.settings.min_in_sync;
        self.roster(|roster| {
            let is_named =
                |it: &&Replica| it.member.address == name || it.member.id.to_string() == name;
            let named = roster.replicas.values().filter(is_named).max_by_key(|it| it.is_in_set());
            let Some((id, is_in_set)) = named.map(|it| (it.member.id, it.is_in_set())) else {
                return refused(format!(
                    "there is no replica {name:?}; `roundhouse status` lists them"
                ));
            };
            if !is_in_set {
                roster.forget(|it| it.member.id == id);
            } else if roster
                .replicas
                .values()
                .filter(|it| it.place == Place::InSync || it.member.id == id)
                .count()
                < least
            {
                return refused(format!(
                    "that would leave fewer than replication.min_in_sync, {least}"
                ));
            } else {
                // By then the replica has heard of it, or knows that it has been out of touch.
                roster.set_place(id, Place::Leaving(uptime() + CONNECTED_WITHIN * 3 / 2));
            }
            Ok(id)
        })
    }

    /// Becomes a replica. What cannot commit first must never be acknowledged, nor be read from
    /// memory, and so the process starts over.
    async fn step_down(&mut self, reign: &mut Reign, successor: Option<&Member>) -> Outcome {
        let (hub, io) = (&self.hub, &self.core.io);
        if reign.is_stopping {
            roundhouse_io::process::exit(0);
        }
        let refusal = NoRoom::Full(hub.refuse_writes_because("it is stepping down"));
        let others = self.roster(|roster| {
            roster.is_serving = false;
            Vec::from_iter(roster.replicas.values().map(|it| it.member.address.clone()))
        });
        hub.lapses.fetch_add(successor.is_none().into(), Ordering::SeqCst);
        hub.step_downs.fetch_add(1, Ordering::SeqCst);
        reign.mandate.lease = None;
        hub.set_lease(None);
        self.host.role_changed();
        let time_max = if successor.is_some() { hub.settings.timeout } else { SETTLE_TIME_MAX };
        let leader = successor.map(|it| it.address.clone());
        let saved = hub
            .edit(io, |own| {
                (own.in_sync, own.leader) = (None, leader);
                own.others.extend(others);
                own.others.sort();
                own.others.dedup();
            })
            .await;
        let settled = async {
            self.shut_logs(refusal).await;
            Ok(())
        };
        let (settled, ()) =
            futures::future::join(within(io, time_max, settled), self.host.set_leading(false))
                .await;
        if settled.is_err() {
            tracing::warn!("starting over: it has writes that its replicas have not confirmed");
            self.host.start_over();
        }
        self.roster(|roster| roster.lanes.close());
        hub.state().phase = Phase::Following(None);
        hub.logs.set_stalled(false);
        hub.refuse_writes();
        Ok(saved?)
    }

    async fn leave(&self, reign: &mut Reign) {
        let (hub, deadline) = (&self.hub, uptime() + SETTLE_TIME_MAX);
        hub.refuse_writes_because("it is stopping");
        let is_behind = |roster: &mut Roster| {
            let mut connected = roster.replicas.values().filter(|it| it.is_connected(uptime()));
            connected
                .any(|it| !covers(&roster.lanes.stored_by(it.member.id), &roster.lanes.synced()))
        };
        while uptime() < deadline && self.roster(is_behind) {
            self.core.io.sleep(REVIEW_EVERY).await;
        }
        if let Some(lease) = reign.mandate.lease.take() {
            lease.resign(hub).await;
        }
    }
}
