//! Becoming the leader: by election, or at an operator's word. Either way the candidate first has
//! the other members store its term, and takes from them whatever they have beyond it.

use std::time::Duration;

use futures::future::{join, join_all};
use roundhouse_formats::replication::{Id, Member, Request, Standing};
use roundhouse_io::process::uptime;
use tokio::sync::watch;

use crate::election::{Ballot, Set, View};
use crate::follow::{Follower, Parting};
use crate::lead::Mandate;
use crate::link::{ANSWER_TIME_MAX, Link};
use crate::trouble::{Outcome, Trouble, refused, within};
use crate::{Hub, Supervisor};

/// A member that takes longer is left behind by an election, and joins again later.
const FENCE_TIME_MAX: Duration = Duration::from_millis(600);
const FORCE: &str = "`roundhouse promote --force` makes it the leader all the same";

impl Hub {
    /// The set that this server would lead. Otherwise, what an operator should know, if anything.
    pub(crate) fn eligibility(&self, view: &View) -> Result<Set, Option<String>> {
        let own = self.state().current();
        match (&view.set, own.in_sync) {
            (Some(set), _) if set.id != own.set => Err(Some(format!(
                "etcd has another replica set under the name {}",
                self.settings.name
            ))),
            // A key that names this server is from an earlier run, or an earlier term.
            _ if view.leader.as_ref().is_some_and(|leader| leader.id != own.member) => Err(None),
            (Some(set), _)
                if set.in_sync.iter().any(|it| it.id == own.member) && !self.settings.is_async =>
            {
                Ok(set.clone())
            }
            (Some(_), _) => Err(Some("there is no leader, and this server is not in sync".into())),
            // The leader of a set that had no etcd brings it in.
            (None, Some(in_sync)) => Ok(Set { id: own.set, term: own.promised, in_sync }),
            (None, None) => {
                Err(Some(format!("etcd does not know this server's replica set; {FORCE}")))
            }
        }
    }
}

impl Supervisor {
    pub(crate) async fn ask(
        &self,
        address: &str,
        request: &Request,
        time_max: Duration,
    ) -> Outcome<Standing> {
        let asked = async {
            let mut link = Link::dial(&self.core.io, address, &self.hub.settings.login).await?;
            link.ask(request, time_max).await
        };
        within(&self.core.io, time_max, asked).await
    }

    pub(crate) async fn stand_for_election(&mut self, view: &View) -> Outcome<Option<Mandate>> {
        match (self.ballot.clone(), self.hub.eligibility(view)) {
            (Some(ballot), Ok(set)) if uptime() >= self.abstains_until => {
                self.claim(&ballot, view, set).await
            }
            _ => Ok(None),
        }
    }

    async fn claim(
        &mut self,
        ballot: &Ballot,
        view: &View,
        mut set: Set,
    ) -> Outcome<Option<Mandate>> {
        let own = self.hub.own();
        set.term = set.term.max(self.hub.state().membership.promised) + 1;
        set.in_sync.retain(|member| member.id != own.id);
        let others = Vec::from_iter(set.in_sync.iter().map(|member| member.address.clone()));
        set.in_sync.insert(0, own);
        let Some(lease) = ballot.claim(&self.hub, view, &set).await? else { return Ok(None) };
        tracing::info!("elected for term {}", set.term);
        let present = self.gather(set.term, &others, FENCE_TIME_MAX).await;
        let present = present.inspect_err(|_| self.hub.set_lease(None))?;
        let is_absent = |id: &Id| present.iter().all(|it| it.id != *id);
        let absent = set.in_sync.iter().map(|member| member.id).filter(is_absent).collect();
        Ok(Some(Mandate { lease: Some(lease), absent, ..Mandate::new(set.term, set.in_sync) }))
    }

    /// Has those at `addresses` store `term`, catches up with them, and returns those that did.
    async fn gather(
        &mut self,
        term: u32,
        addresses: &[String],
        time_max: Duration,
    ) -> Outcome<Vec<Member>> {
        let (set, candidate) = (self.hub.set(), self.hub.own());
        self.hub
            .edit(&self.core.io, |own| (own.promised, own.leader, own.in_sync) = (term, None, None))
            .await?;
        let fence = Request::Fence { set, term, candidate };
        let fenced =
            join_all(addresses.iter().map(|address| self.ask(address, &fence, time_max))).await;
        let mut present = Vec::new();
        for (source, standing) in addresses.iter().zip(fenced) {
            let Ok(standing) = standing else { continue };
            match self.catch_up(source, &standing).await {
                Ok(()) => present.push(standing.member),
                Err(Trouble::Fatal(fault)) => return Err(Trouble::Fatal(fault)),
                Err(trouble) => tracing::warn!("cannot catch up with {source}: {trouble}"),
            }
        }
        Ok(present)
    }

    async fn catch_up(&self, source: &str, other: &Standing) -> Outcome {
        let stop = &watch::Sender::new(false);
        Follower { core: &self.core, hub: &self.hub, source, stop }.catch_up(other).await
    }

    pub(crate) async fn seek_promotion(&mut self, is_forced: bool) -> Outcome<Mandate> {
        if self.hub.settings.is_async && self.ballot.is_some() {
            return refused("with etcd, a server that was started with --async cannot lead");
        }
        match self.ballot.clone() {
            Some(ballot) => self.promote_in_etcd(&ballot, is_forced).await,
            None => self.promote_by_hand(is_forced).await,
        }
    }

    /// Has a live leader stop, and takes all that it wrote.
    async fn take_over(&self, leader: &str) -> Outcome<Standing> {
        let (set, to) = (self.hub.set(), self.hub.own());
        let time_max = self.hub.settings.timeout + 2 * ANSWER_TIME_MAX;
        let stop = &watch::Sender::new(false);
        let asking = async {
            let stopped = self.ask(leader, &Request::HandOver { set, to }, time_max).await;
            stop.send_replace(true);
            stopped
        };
        // Its last writes wait for this server.
        let follower = Follower { core: &self.core, hub: &self.hub, source: leader, stop };
        let stopped = match join(asking, follower.follow()).await {
            (_, Ok(Parting::MustRepair(_))) => self.host.start_over(),
            (_, Err(fatal @ Trouble::Fatal(_))) => return Err(fatal),
            (stopped, _) => stopped,
        };
        let stopped = stopped
            .or_else(|trouble| refused(format!("{leader} does not hand over: {trouble}")))?;
        self.catch_up(leader, &stopped).await?;
        Ok(stopped)
    }

    async fn promote_in_etcd(&mut self, ballot: &Ballot, is_forced: bool) -> Outcome<Mandate> {
        let view = ballot.read().await?;
        let own = self.hub.state().current();
        let is_in_sync = |view: &View| {
            view.set.iter().flat_map(|set| &set.in_sync).any(|it| it.id == own.member)
        };
        if view.set.as_ref().is_some_and(|set| set.id != own.set) {
            return refused("etcd has another replica set under this name");
        }
        if !is_in_sync(&view) && !is_forced {
            return refused(format!(
                "this server is not in sync, so it may lack acknowledged writes; {FORCE}"
            ));
        }
        let term = |view: &View| view.set.as_ref().map_or(0, |set| set.term);
        if let Some(leader) = view.leader.as_ref().filter(|leader| leader.id != own.member) {
            self.take_over(&leader.address).await?;
        }
        let after = ballot.read().await?;
        let in_sync = after.set.iter().flat_map(|set| set.in_sync.clone()).collect();
        let set = Set { id: own.set, term: term(&after), in_sync };
        let is_unchanged = term(&after) == term(&view) && (is_in_sync(&after) || is_forced);
        let won = if is_unchanged { self.claim(ballot, &after, set).await? } else { None };
        won.map_or_else(|| refused("another server was elected meanwhile"), Ok)
    }

    async fn promote_by_hand(&mut self, is_forced: bool) -> Outcome<Mandate> {
        let own = self.hub.state().current();
        let mut addresses = Vec::from_iter(own.leader.iter().chain(&own.others).cloned());
        addresses.sort();
        addresses.dedup();
        let asked =
            addresses.iter().map(|address| self.ask(address, &Request::Ask, ANSWER_TIME_MAX));
        let mut others: Vec<(String, Standing)> = Vec::new();
        for (address, answer) in addresses.iter().zip(join_all(asked).await) {
            match (answer, self.hub.state().contact()) {
                (Ok(other), _) if other.set != own.set || other.member.id == own.member => {}
                (Ok(other), _) if others.iter().any(|(_, it)| it.member.id == other.member.id) => {}
                (Ok(other), _) => others.push((address.clone(), other)),
                (Err(trouble), Some(contact)) if own.leader.as_ref() == Some(address) => {
                    contact.note_failure(&trouble)
                }
                (Err(_), _) => {}
            }
        }
        let promised = others.iter().map(|(_, it)| it.promised).fold(own.promised, u32::max);
        let leader = others.iter().find(|(_, it)| it.is_leader && it.promised == promised);
        let contact = self.hub.state().contact().map(|it| (it.is_current, it.leader.clone()));
        let known = others.iter().map(|(_, it)| it).chain(contact.as_ref().map(|(_, it)| it));
        let roster = known.max_by_key(|it| it.roster_version).map_or(&[][..], |it| &it.roster);
        let was_in_sync = |id| roster.iter().any(|seat| seat.member.id == id && seat.is_in_sync);
        let is_current =
            contact.as_ref().is_some_and(|(is_current, it)| *is_current && it.promised == promised);
        let doubt = match leader {
            None if self.has_handed_over && promised == own.promised && contact.is_none() => None,
            _ if self.hub.settings.is_async => Some("this replica is asynchronous"),
            _ if !roster.is_empty() && !was_in_sync(own.member) => {
                Some("this replica is not in sync")
            }
            None if !is_current => Some(
                "its leader cannot be asked, and may have gone on without this replica after a `roundhouse replicas remove`",
            ),
            _ => None,
        };
        if let Some(doubt) = doubt.filter(|_| !is_forced) {
            return refused(format!("{doubt}, so it may lack acknowledged writes; {FORCE}"));
        }
        if let Some((leader, _)) = leader {
            self.take_over(leader).await?;
        }
        let reached = Vec::from_iter(others.iter().map(|(address, _)| address.clone()));
        let mut in_sync = self.gather(promised + 1, &reached, ANSWER_TIME_MAX).await?;
        in_sync.retain(|member| was_in_sync(member.id));
        in_sync.insert(0, self.hub.own());
        Ok(Mandate::new(promised + 1, in_sync))
    }
}
