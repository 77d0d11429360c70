//! Taking a call or refusing it, and journaling what was taken.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashSet;
use futures::channel::oneshot;
use futures::future::join_all;
use roundhouse_formats::scribe::{Leaf, Verdict};
use roundhouse_formats::stored::category::CategoryState;
use roundhouse_formats::stored::journal::{RECORD_OVERHEAD_BYTES, Run};
use roundhouse_formats::stored::messages::{Messages, Stamp};
use roundhouse_io::log::NoRoom;

use crate::Collector;
use crate::call::{Call, Parcel};
use crate::category::{Category, State};
use crate::collector::Sequel;
use crate::settings::{Shared, shown, weight};

/// Each connection has a bound too, but there may be many.
const WAITING_BYTES_MAX: usize = 256 << 20;
/// A sender of large calls is slowed down to the pace of stores that are working, since that costs
/// less than spilling to segments.
const BULK_CALL_BYTES: usize = 16 << 10;
const LEAD_BYTES_MAX: u64 = 48 << 20;
const SLOWING_TIME_MAX: Duration = Duration::from_millis(100);
const WORKING_WITHIN: Duration = Duration::from_millis(500);

struct Waiting {
    parcel: Parcel,
    /// That of each run.
    categories: Vec<Rc<Category>>,
    next_run: usize,
    /// Otherwise it can still be refused, until its first run is journaled.
    is_promised: bool,
    answer: oneshot::Sender<Verdict>,
}

#[derive(Default)]
pub(crate) struct Intake {
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
}

/// The answers of the cores that a call went to. Any but OK comes from a call with only one,
/// or from a leader that has stepped down, which leaves part of the call stored as a crash would.
pub(crate) struct Ticket(Vec<oneshot::Receiver<Verdict>>);

impl Ticket {
    pub async fn verdict(self) -> Verdict {
        let mut verdict = Verdict::Ok;
        for answer in self.0 {
            let next = answered(answer).await;
            verdict = if next == Verdict::Ok { verdict } else { next };
        }
        verdict
    }
}

/// A core that does not answer has failed, and the process is ending.
pub(crate) async fn answered<T>(answer: oneshot::Receiver<T>) -> T {
    match answer.await {
        Ok(answer) => answer,
        Err(oneshot::Canceled) => std::future::pending().await,
    }
}

impl Collector {
    /// Hands a call to the cores of its categories, behind the calls that were handed over before.
    /// With `is_sure`, the ticket can only say OK. A call that is refused here is left as it was.
    pub(crate) async fn submit(
        self: &Rc<Self>,
        call: &mut Call,
        is_sure: bool,
    ) -> Result<Ticket, Verdict> {
        if let Some(cause) = &call.refusal {
            return Err(Verdict::Refused(cause.clone()));
        }
        if self.is_refusing() || call.spool == 0 && self.is_over_rate(call.count) {
            return Err(Verdict::TryLater);
        }
        let needs_votes = is_sure || call.parcels.len() > 1;
        call.parcels
            .iter_mut()
            .for_each(|it| (it.producer, it.spool) = (call.producer, call.spool));
        let reserved = if needs_votes { self.gather_votes(call).await? } else { 0 };
        let answers = call.parcels.drain(..).map(|parcel| {
            let (answer, answered) = oneshot::channel();
            self.run_on(parcel.core, move |owner| owner.take(parcel, needs_votes, answer));
            answered
        });
        let ticket = Ticket(answers.collect());
        self.shared.category_weight.fetch_sub(reserved, Ordering::Relaxed);
        Ok(ticket)
    }

    /// Submits a call until it is taken, for senders that cannot be told to try later.
    pub(crate) async fn insist(self: &Rc<Self>, call: &mut Call) -> Result<Ticket, Verdict> {
        loop {
            match self.submit(call, true).await {
                Err(Verdict::TryLater)
                    if !self.shared.is_stopping.load(Ordering::Relaxed) && !self.is_passive() =>
                {
                    self.io.sleep(Duration::from_millis(50)).await;
                }
                decided => return decided,
            }
        }
    }

    /// Asks every owner before any of them appends. Returns the weight that they reserved.
    async fn gather_votes(self: &Rc<Self>, call: &mut Call) -> Result<u64, Verdict> {
        let votes = call.parcels.drain(..).map(|parcel| {
            let (vote, voted) = oneshot::channel();
            self.run_on(parcel.core, move |owner| drop(vote.send((owner.vet(&parcel), parcel))));
            answered(voted)
        });
        let (votes, parcels): (Vec<_>, _) = join_all(votes).await.into_iter().unzip();
        call.parcels = parcels;
        let reserved = votes.iter().flatten().sum();
        match votes.into_iter().find_map(Result::err) {
            None => Ok(reserved),
            Some(refusal) => {
                self.shared.category_weight.fetch_sub(reserved, Ordering::Relaxed);
                Err(refusal)
            }
        }
    }

    fn is_refusing(&self) -> bool {
        let Shared { is_stopping, is_passive, is_stalled, .. } = &*self.shared;
        [is_stopping, is_passive, is_stalled].iter().any(|it| it.load(Ordering::Relaxed))
            || self.is_out_of_room()
    }

    /// As in Scribe, a call with more than half a second's allowance is let through uncounted.
    fn is_over_rate(&self, count: u64) -> bool {
        let limit = self.stores.borrow().messages_per_second_max;
        let Some(limit) = limit.filter(|limit| count <= limit / 2) else { return false };
        let second = (self.time() / 1000) << 32;
        let add = |rate: u64| {
            let total = count + if rate >> 32 == second >> 32 { rate - second } else { 0 };
            (total <= limit.min(u32::MAX.into())).then_some(second + total)
        };
        let is_over =
            self.shared.rate.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err();
        self.overall.borrow_mut().denied_for_rate += u64::from(is_over);
        is_over
    }

    /// Whether this core would take its part of a call. If so, returns the weight that it has
    /// reserved for new categories, which the caller gives back.
    fn vet(&self, parcel: &Parcel) -> Result<u64, Verdict> {
        if self.is_refusing() || self.intake.borrow().waiting_bytes > WAITING_BYTES_MAX {
            return Err(Verdict::TryLater);
        }
        let (config, by_name) = (&self.shared.settings.config, self.by_name.borrow());
        let limit = u64::from(config.max_categories);
        let (mut new_names, mut new_weight) = (HashSet::default(), 0);
        let (mut last_name, mut message_bytes_max) = (None, None);
        for run in &parcel.runs {
            let name = parcel.name(run);
            if last_name.replace(name) != Some(name) {
                message_bytes_max = match by_name.get(name) {
                    Some(category) => self.vet_backlog(&mut category.state.borrow_mut())?,
                    None if new_weight > limit => break,
                    None => {
                        new_weight += if new_names.insert(name) { weight(name) } else { 0 };
                        self.route(name).leaves.iter().filter_map(Leaf::message_bytes_max).min()
                    }
                };
            }
            if let Some(max) = message_bytes_max
                && Messages::new(parcel.entries(run), 0).any(|it| it.bytes.len() as u64 > max)
            {
                return Err(Verdict::Refused(format!(
                    "a message in {} is over the {max} bytes that fit its thriftfile's chunk_size",
                    shown(name)
                )));
            }
        }
        let Some(name) = new_names.into_iter().next() else { return Ok(0) };
        let add = |used: u64| Some(used + new_weight).filter(|&used| used <= limit);
        match self.shared.category_weight.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            Ok(_) => Ok(new_weight),
            Err(_) => Err(Verdict::Refused(format!(
                "the category {} would be over logs.max_categories, {limit}",
                shown(name)
            ))),
        }
    }

    /// Returns the largest message that the category's stores can hold, if they have a limit.
    #[inline]
    fn vet_backlog(&self, state: &mut State) -> Result<Option<u64>, Verdict> {
        let spool_bytes_max = self.shared.settings.config.max_spool_size.0;
        let mut message_bytes_max = None;
        for (at, follower) in state.followers.iter().enumerate() {
            let leaf = &follower.plan.borrow().leaf;
            let limit =
                leaf.backlog_bytes_max.map_or(spool_bytes_max, |it| it.min(spool_bytes_max));
            if state.is_bound
                && state.tail.end.bytes - state.standing.cursors[at].position.bytes > limit
            {
                state.counters.denied += 1;
                return Err(Verdict::TryLater);
            }
            message_bytes_max = leaf.message_bytes_max().into_iter().chain(message_bytes_max).min();
        }
        Ok(message_bytes_max)
    }

    fn take(self: &Rc<Self>, parcel: Parcel, is_promised: bool, answer: oneshot::Sender<Verdict>) {
        let reserved = match if is_promised { Ok(0) } else { self.vet(&parcel) } {
            Ok(reserved) => reserved,
            Err(refusal) => return drop(answer.send(refusal)),
        };
        let categories = parcel.runs.iter().map(|run| self.find_or_add(parcel.name(run))).collect();
        if reserved > 0 {
            self.shared.category_weight.fetch_sub(reserved, Ordering::Relaxed);
        }
        let mut intake = self.intake.borrow_mut();
        intake.waiting_bytes += parcel.bytes.len();
        intake.waiting.push_back(Waiting { parcel, categories, next_run: 0, is_promised, answer });
    }

    #[inline]
    pub(crate) fn find_or_add(&self, name: &[u8]) -> Rc<Category> {
        self.find(name).unwrap_or_else(|| {
            let category =
                self.add_category(CategoryState { name: name.into(), ..Default::default() });
            self.plan(&category);
            category
        })
    }

    /// Journals waiting runs, up to about `budget_bytes`. Returns how much that was.
    pub(crate) fn admit(self: &Rc<Self>, budget_bytes: usize) -> usize {
        let Intake { waiting, waiting_bytes } = &mut *self.intake.borrow_mut();
        if waiting.is_empty() {
            return 0;
        }
        if self.is_out_of_room() || self.is_passive() {
            for refused in waiting.split_off(0) {
                if (refused.is_promised || refused.next_run > 0) && !self.is_passive() {
                    waiting.push_back(refused);
                } else {
                    *waiting_bytes -= refused.parcel.bytes.len();
                    drop(refused.answer.send(Verdict::TryLater));
                }
            }
        }
        let (time, mut admitted) = (self.time(), 0);
        // Whatever ends one of these waits happens in a later turn.
        while let Some(first) =
            waiting.front_mut().filter(|_| self.has_memory() && self.room.is_known())
        {
            if admitted >= budget_bytes {
                self.wake();
                break;
            }
            let Ok(bytes) = self.journal_run(first, time) else { break };
            (admitted, first.next_run) = (admitted + bytes, first.next_run + 1);
            if let Some(mut done) = waiting.pop_front_if(|it| it.next_run == it.categories.len()) {
                *waiting_bytes -= done.parcel.bytes.len();
                let last =
                    done.categories.pop().filter(|_| done.parcel.bytes.len() >= BULK_CALL_BYTES);
                self.after_commit(Sequel::Answer(done.answer, last));
            }
        }
        self.room.spend(admitted);
        admitted
    }

    #[inline]
    fn journal_run(self: &Rc<Self>, waiting: &Waiting, time: u64) -> Result<usize, NoRoom> {
        let (parcel, category) = (&waiting.parcel, &waiting.categories[waiting.next_run]);
        let sent = &parcel.runs[waiting.next_run];
        self.try_bind(category)?;
        let mut state = category.state.borrow_mut();
        let mut run = Run {
            first: state.tail.end.offset,
            count: sent.count.into(),
            stamp: Stamp { time: time.max(state.last_time), spool: parcel.spool },
            producer: parcel.producer.map(|id| (id, sent.first_number + u64::from(sent.count) - 1)),
            entries: parcel.entries(sent),
        };
        let known = parcel.producer.and_then(|id| state.producers.get(&id));
        let repeats = known.map_or(0, |it| (it.number + 1).saturating_sub(sent.first_number));
        let repeats = repeats.min(run.count);
        if repeats > 0 {
            let mut messages = Messages::new(run.entries, 0);
            messages.nth(repeats as usize - 1);
            (run.entries, run.count) = (messages.rest, run.count - repeats);
        }
        let bytes = RECORD_OVERHEAD_BYTES + category.name.len() + run.entries.len();
        if run.count > 0 {
            let mut journal = self.journal.borrow_mut();
            journal.reserve(bytes)?;
            journal.append(bytes, |out| run.append(&category.name, out));
            drop(journal);
            state.append(&run);
            self.after_commit(Sequel::Show(category.clone(), state.tail.end));
            self.write_if_due(category, &mut state);
        }
        state.counters.received += run.count;
        state.counters.received_bytes += run.entries.len() as u64;
        state.counters.repeats += repeats;
        Ok(bytes)
    }

    /// Says OK, after a short wait if the sender has run far ahead of stores that are working.
    pub(crate) fn answer_in_step(
        self: &Rc<Self>,
        answer: oneshot::Sender<Verdict>,
        category: Rc<Category>,
    ) {
        if !self.is_outrunning(&category.state.borrow()) {
            return drop(answer.send(Verdict::Ok));
        }
        let this = self.clone();
        self.spawn(async move {
            let caught_up = async {
                while this.is_outrunning(&category.state.borrow()) {
                    this.journal_moved.notified().await;
                }
            };
            this.at_most(SLOWING_TIME_MAX, caught_up).await;
            drop(answer.send(Verdict::Ok));
            Ok(())
        });
    }

    fn is_outrunning(&self, state: &State) -> bool {
        let lead_bytes_max = LEAD_BYTES_MAX.min(self.segments.memory_bytes_max as u64 / 3);
        state.slowest().is_some_and(|slowest| {
            state.committed.bytes.saturating_sub(slowest.bytes) > lead_bytes_max
                && slowest >= state.tail.start()
                && self.io.now() < state.last_followed + WORKING_WITHIN
        })
    }
}
