//! Bringing this server in line with another, one era after another, and staying there.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, join, select};
use roundhouse_formats::replication::{Era, Plan, Report, Request, Standing};
use roundhouse_formats::stored::membership::{Membership, Repair};
use roundhouse_io::process::uptime;
use roundhouse_store::{Core, Order};
use tokio::sync::watch;

use crate::Hub;
use crate::hub::{Contact, Phase};
use crate::lane::{Lanes, Samples, covers};
use crate::link::{ANSWER_TIME_MAX, Dialed, Link};
use crate::mirror::{self, Task};
use crate::trouble::{Outcome, Trouble, refused};

const REPORT_EVERY: Duration = Duration::from_millis(200);

pub(crate) enum Parting {
    Stopped,
    /// The other does not lead, but may know who does.
    Elsewhere(Option<String>),
    /// The folder is marked for a repair, which takes a new start.
    MustRepair(&'static str),
}

pub(crate) struct Follower<'a> {
    pub core: &'a Rc<Core>,
    pub hub: &'a Arc<Hub>,
    pub source: &'a str,
    /// Set to have it end, which it does with all that it stored applied.
    pub stop: &'a watch::Sender<bool>,
}

/// Whether `own` can differ from `leader` only if that has lost data. It takes an election or a
/// promotion to leave writes behind.
fn was_set_back(leader: &Standing, own: &Membership) -> bool {
    own.history.last().is_some_and(|era| era.term.number() == leader.promised)
        && leader.history.0.first().is_some_and(|oldest| own.history.era(oldest.term).is_some())
}

impl Follower<'_> {
    /// `None` means that it was stopped.
    async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Outcome<T>>,
    ) -> Outcome<Option<T>> {
        match select(pin!(self.stop.subscribe().wait_for(|it| *it)), pin!(work)).await {
            Either::Left(_) => Ok(None),
            Either::Right((outcome, _)) => outcome.map(Some),
        }
    }

    async fn dial(&self) -> Outcome<Option<Link<Dialed>>> {
        self.unless_stopped(Link::dial(&self.core.io, self.source, &self.hub.settings.login)).await
    }

    async fn report(&self, link: &mut Link<Dialed>) -> Outcome<Standing> {
        let (Membership { set, promised, history, .. }, time) =
            (self.hub.state().current(), uptime());
        let Some(reached) = history.last().cloned() else {
            return refused("this server has no data of the set");
        };
        let (is_async, uses_etcd) = (self.hub.settings.is_async, self.hub.settings.etcd.is_some());
        let report = Report { set, member: self.hub.own(), is_async, uses_etcd, promised, reached };
        let standing = link.ask(&Request::Report(report), ANSWER_TIME_MAX).await?;
        standing.check_can_be_followed()?;
        if standing.is_leader && standing.promised < promised {
            return refused(format!(
                "it leads term {}, but term {promised} has begun",
                standing.promised
            ));
        }
        if let (true, Some(era), Phase::Following(contact)) =
            (standing.is_leader, standing.history.last(), &mut self.hub.state().phase)
        {
            let is_same =
                |it: &Contact| it.leader.history.last().is_some_and(|it| it.term == era.term);
            let before = contact.take().filter(|it| is_same(it));
            let is_connected = before.as_ref().is_some_and(|it| it.is_connected);
            let mut samples = before.map_or_else(Samples::default, |it| it.samples);
            samples.note(uptime(), era.ends.clone());
            let leader = standing.clone();
            *contact = Some(Box::new(Contact {
                time,
                leader,
                samples,
                is_connected,
                is_current: true,
                has_failed: false,
            }));
        }
        Ok(standing)
    }

    /// Follows the source for as long as it leads.
    pub async fn follow(&self) -> Outcome<Parting> {
        let Some(mut link) = self.dial().await? else { return Ok(Parting::Stopped) };
        while let Some(leader) = self.unless_stopped(self.report(&mut link)).await? {
            if !leader.is_leader {
                return Ok(Parting::Elsewhere(leader.leader));
            }
            self.remember(&leader).await?;
            let mut plan = Plan::Resume;
            // Deciding here keeps a checkpoint from covering more meanwhile.
            let decide = |own: &mut Membership| {
                plan = own.history.plan(own.covered.as_ref(), &leader.history);
                match &plan {
                    _ if was_set_back(&leader, own) => {}
                    Plan::Resume => {}
                    Plan::Rewind(kept) => {
                        (own.repair, own.history) = (Some(Repair::Rewind), kept.clone())
                    }
                    Plan::Copy => own.repair = Some(Repair::Copy),
                }
            };
            self.hub.edit(&self.core.io, decide).await?;
            let repair = self.hub.state().membership.repair;
            match (plan, repair) {
                (_, Some(Repair::Rewind)) => {
                    return Ok(Parting::MustRepair(
                        "it must drop writes that its leader does not have",
                    ));
                }
                (_, Some(Repair::Copy)) => {
                    return Ok(Parting::MustRepair("it needs a new copy of its leader"));
                }
                (Plan::Resume, None) => {}
                _ => {
                    return refused(
                        "it lacks writes that it once sent here, so its folder was set back; promote a replica, or empty this server's folder to give them up",
                    );
                }
            }
            match self.advance(&mut link, &leader).await {
                Err(Trouble::Trimmed) => {
                    self.hub.edit(&self.core.io, |own| own.repair = Some(Repair::Copy)).await?;
                    return Ok(Parting::MustRepair("it is too far behind, and needs a new copy"));
                }
                advanced => advanced?,
            }
        }
        Ok(Parting::Stopped)
    }

    /// Takes what a member that has stopped has beyond this one, unless their histories differ.
    pub async fn catch_up(&self, other: &Standing) -> Outcome {
        let mut link = None;
        while let Some(own) = { self.hub.state().current().history.0.pop() } {
            let is_behind = match other.history.since(own.term) {
                // Each may be ahead in another lane.
                Some([same]) => !covers(&own.ends, &same.ends),
                Some([same, ..]) => covers(&same.ends, &own.ends),
                _ => false,
            };
            if is_behind && link.is_none() {
                other.check_can_be_followed()?;
                link = self.dial().await?;
            }
            let Some(link) = link.as_mut().filter(|_| is_behind) else { break };
            self.advance(link, other).await?;
        }
        Ok(())
    }

    async fn remember(&self, leader: &Standing) -> Outcome {
        let (own, uses_etcd) = (self.hub.own().id, self.hub.settings.etcd.is_some());
        let others = leader.roster.iter().map(|seat| &seat.member).filter(|it| it.id != own);
        let others = Vec::from_iter(others.map(|it| it.address.clone()));
        let remember = |own: &mut Membership| {
            (own.leader, own.others, own.uses_etcd) = (Some(self.source.into()), others, uses_etcd);
            (own.promised, own.in_sync) = (own.promised.max(leader.promised), None);
        };
        self.hub.edit(&self.core.io, remember).await?;
        self.hub.refuse_writes();
        Ok(())
    }

    /// Fills this server's last era, or enters the next once that is whole.
    async fn advance(&self, link: &mut Link<Dialed>, other: &Standing) -> Outcome {
        let own = self.hub.state().current().history.0.pop().expect("a member has an era");
        match other.history.since(own.term).expect("the plan was to resume") {
            [same, next, ..] if same.ends == own.ends => {
                let enter = |own: &mut Membership| {
                    own.history.begin(next.term, next.leader, next.ends.keys().copied())
                };
                Ok(self.hub.edit(&self.core.io, enter).await?)
            }
            [live] if other.is_leader => self.mirror(link, &own, live, true).await,
            eras => self.mirror(link, &own, &eras[0], false).await,
        }
    }

    async fn mirror(
        &self,
        link: &mut Link<Dialed>,
        own: &Era,
        theirs: &Era,
        is_live: bool,
    ) -> Outcome {
        let (hub, cores) = (self.hub, self.hub.store.settings.cores);
        let task = Arc::new(Task {
            hub: hub.clone(),
            source: self.source.into(),
            lanes: Lanes::new(own, false),
            order: Order::of(self.core).await,
            halt: watch::Sender::new(false),
        });
        hub.state().lanes = Some(task.lanes.clone());
        let mirrors = own.ends.keys().map(|&lane| {
            let end = if is_live { u64::MAX } else { theirs.ends.get(&lane).copied().unwrap_or(0) };
            // A journal's number has its core in the lower half.
            let (task, core) = (task.clone(), lane.number as u16 as usize % cores);
            self.core.call(core, async move |core| {
                mirror::run(&core, &task, lane, end)
                    .await
                    .map(|(end, outcome)| (lane, end, outcome))
            })
        });
        let mirroring = async {
            let mirrored = futures::future::try_join_all(mirrors).await;
            task.halt.send_replace(true);
            mirrored
        };
        let watching = async {
            let watched = self.unless_stopped(self.watch(link, &task, is_live)).await;
            task.halt.send_replace(true);
            watched
        };
        let (mirrored, watched) = join(mirroring, watching).await;
        let mirrored = mirrored.map_err(Trouble::Fatal)?;
        for (folder, is_journal) in hub.folders().into_iter().zip([false, true]) {
            let own = mirrored.iter().filter(|(lane, ..)| lane.is_journal == is_journal);
            folder.next_epoch(&Vec::from_iter(own.filter_map(|(_, end, _)| *end))).await;
        }
        hub.state().contact().into_iter().for_each(|contact| contact.is_connected = false);
        watched?;
        mirrored.into_iter().try_for_each(|(.., outcome)| outcome)
    }

    /// Reports until the task is halted, or the source leaves the era that it was writing.
    async fn watch(&self, link: &mut Link<Dialed>, task: &Task, is_live: bool) -> Outcome {
        let (mut halted, began) = (task.halt.subscribe(), uptime());
        while !*halted.borrow() {
            let other = self.report(link).await?;
            if is_live {
                if !other.is_leader
                    || other.history.last().is_none_or(|era| era.term != task.lanes.term)
                {
                    break;
                }
                self.remember(&other).await?;
                self.hub
                    .state()
                    .contact()
                    .into_iter()
                    .for_each(|contact| contact.is_connected = true);
                // A lane that cannot go on fails at once.
                if uptime() > began + REPORT_EVERY && self.hub.state().problem.take().is_some() {
                    tracing::info!("following {}", self.source);
                }
            }
            select(pin!(halted.wait_for(|it| *it)), self.core.io.sleep(REPORT_EVERY)).await;
        }
        Ok(())
    }
}
