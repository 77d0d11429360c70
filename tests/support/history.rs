//! The checker. It keeps what clients sent and heard, and judges what a store holds after a crash.
//!
//! A store is a set of streams, such as spaces. One client at a time writes to a stream, so its
//! changes have a known order and the stream passes through known versions. Any client may read.
//! Each stream must come back as one of its versions, and no older than any reply has shown.

use std::collections::BTreeMap;
use std::fmt::Debug;

/// What one stream holds, and how it answers.
pub trait Model: Clone + Debug + PartialEq {
    type Action: Debug;
    type Outcome: Debug + PartialEq;

    fn apply(&mut self, action: &Self::Action) -> Self::Outcome;

    /// Whether reading all of the stream could give `found`.
    fn looks_like(&self, found: &Self) -> bool {
        self == found
    }
}

/// The place of an event in the order in which clients saw them.
pub type Moment = u64;
pub const NEVER: Moment = Moment::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Writer,
    /// Its actions change nothing, and are in no known order with the writer's.
    Reader,
}

#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    stream: usize,
    entry: usize,
}

#[derive(Debug)]
struct Entry<M: Model> {
    role: Role,
    action: M::Action,
    sent: Moment,
    answered: Moment,
    /// `None` with an answer means that the store refused, for lack of room.
    outcome: Option<M::Outcome>,
}

struct Version<M> {
    state: M,
    sent: Moment,
    /// When this change or a later one was first acknowledged.
    acknowledged: Moment,
}

struct Stream<M: Model> {
    /// What it may have started from: more than one state if reading cannot tell them apart.
    starts: Vec<M>,
    entries: Vec<Entry<M>>,
}

/// A version that explains what was found.
struct Match<M> {
    state: M,
    /// When the last change in it was sent.
    last_sent: Moment,
    /// When the first change that it lacks was sent, and acknowledged.
    next_sent: Moment,
    next_acknowledged: Moment,
}

pub struct History<M: Model> {
    streams: Vec<Stream<M>>,
    /// The streams of each action that spans several, by when it was sent.
    transactions: BTreeMap<Moment, Vec<usize>>,
    clock: Moment,
    /// Only replies before this bind the store.
    promised_until: Moment,
}

impl<M: Model> History<M> {
    pub fn new(states: Vec<M>) -> Self {
        let stream = |state| Stream { starts: vec![state], entries: Vec::new() };
        let streams = states.into_iter().map(stream).collect();
        Self { streams, transactions: BTreeMap::new(), clock: 0, promised_until: NEVER }
    }

    pub fn now(&mut self) -> Moment {
        self.clock += 1;
        self.clock
    }

    pub fn send(&mut self, role: Role, stream: usize, action: M::Action) -> Ticket {
        let sent = self.now();
        self.enter(role, stream, action, sent)
    }

    /// One action on each of several streams, which survive together or not at all.
    pub fn send_transaction(&mut self, parts: Vec<(usize, M::Action)>) -> Vec<Ticket> {
        let sent = self.now();
        self.transactions.insert(sent, parts.iter().map(|(stream, _)| *stream).collect());
        let enter = |(stream, action)| self.enter(Role::Writer, stream, action, sent);
        parts.into_iter().map(enter).collect()
    }

    fn enter(&mut self, role: Role, stream: usize, action: M::Action, sent: Moment) -> Ticket {
        let entries = &mut self.streams[stream].entries;
        entries.push(Entry { role, action, sent, answered: NEVER, outcome: None });
        Ticket { stream, entry: entries.len() - 1 }
    }

    pub fn action(&self, ticket: Ticket) -> &M::Action {
        &self.streams[ticket.stream].entries[ticket.entry].action
    }

    /// `None` records a refusal: the action must leave no trace.
    pub fn answer(&mut self, ticket: Ticket, outcome: Option<M::Outcome>) {
        let answered = self.now();
        let entry = &mut self.streams[ticket.stream].entries[ticket.entry];
        (entry.answered, entry.outcome) = (answered, outcome);
    }

    /// Lets the next recovery lose what was answered from `moment` on, as weaker modes may.
    pub fn forgive_from(&mut self, moment: Moment) {
        self.promised_until = self.promised_until.min(moment);
    }

    /// Judges the store after a restart. From then on it must keep what it showed.
    pub fn recovered(&mut self, found: &[M]) -> Result<(), String> {
        let matches = self.matches(found, self.promised_until)?;
        for (stream, matches) in self.streams.iter_mut().zip(matches) {
            *stream = Stream { starts: Vec::new(), entries: Vec::new() };
            for Match { state, .. } in matches {
                if !stream.starts.contains(&state) {
                    stream.starts.push(state);
                }
            }
        }
        self.transactions.clear();
        self.promised_until = NEVER;
        Ok(())
    }

    /// Judges a copy that was asked for at `asked`. It must show one moment of the whole store: if
    /// it has a change, it has all that were acknowledged before that one was sent.
    pub fn copied(&self, asked: Moment, found: &[M]) -> Result<(), String> {
        let matches = self.matches(found, asked)?;
        let has = matches.iter().filter_map(|all| all.iter().map(|it| it.last_sent).min());
        let lacks =
            matches.iter().filter_map(|all| all.iter().map(|it| it.next_acknowledged).max());
        match has.max().zip(lacks.min()) {
            Some((sent, acknowledged)) if acknowledged < sent => Err(format!(
                "the copy has a change sent at {sent} but lacks one acknowledged at {acknowledged}"
            )),
            _ => Ok(()),
        }
    }

    fn matches(&self, found: &[M], heard_by: Moment) -> Result<Vec<Vec<Match<M>>>, String> {
        assert_eq!(found.len(), self.streams.len());
        let mut matches = Vec::new();
        for (at, (stream, found)) in self.streams.iter().zip(found).enumerate() {
            let judged = stream.starts.iter().map(|start| stream.matches(start, found, heard_by));
            let (sound, unsound): (Vec<_>, Vec<_>) = judged.partition(Result::is_ok);
            if sound.is_empty() {
                let why: Vec<_> = unsound.into_iter().filter_map(Result::err).collect();
                return Err(format!("stream {at}: {}", why.join("\nor: ")));
            }
            matches.push(Vec::from_iter(sound.into_iter().flatten().flatten()));
        }
        for (&sent, streams) in &self.transactions {
            let each_may = |test: &dyn Fn(&Match<M>) -> bool| {
                streams.iter().all(|&stream| matches[stream].iter().any(test))
            };
            if !each_may(&|it| sent < it.next_sent) && !each_may(&|it| it.last_sent < sent) {
                return Err(format!("only part of the transaction sent at {sent} survived"));
            }
        }
        Ok(matches)
    }
}

impl<M: Model> Stream<M> {
    fn matches(&self, start: &M, found: &M, heard_by: Moment) -> Result<Vec<Match<M>>, String> {
        let versions = self.versions(start)?;
        let acknowledged_by =
            |moment| versions.partition_point(|version| version.acknowledged < moment) - 1;
        let mut oldest = (acknowledged_by(heard_by), None);
        for entry in self.entries.iter().filter(|entry| entry.outcome.is_some()) {
            let latest = if entry.role == Role::Writer { entry.sent } else { entry.answered };
            let possible =
                acknowledged_by(entry.sent)..versions.partition_point(|it| it.sent < latest);
            let explains = |&at: &usize| {
                Some(versions[at].state.clone().apply(&entry.action)) == entry.outcome
            };
            let Some(seen) = possible.clone().find(explains) else {
                let states: Vec<_> = versions[possible].iter().map(|it| &it.state).collect();
                return Err(format!("none of {states:?} explains {entry:?}"));
            };
            if seen > oldest.0 && entry.answered < heard_by {
                oldest = (seen, Some(entry));
            }
        }
        let fits = |&at: &usize| versions[at].state.looks_like(found);
        let describe = |at: usize| Match {
            state: versions[at].state.clone(),
            last_sent: versions[at].sent,
            next_sent: versions.get(at + 1).map_or(NEVER, |next| next.sent),
            next_acknowledged: versions.get(at + 1).map_or(NEVER, |next| next.acknowledged),
        };
        let matches: Vec<_> = (oldest.0..versions.len()).filter(fits).map(describe).collect();
        match ((0..oldest.0).rfind(fits), oldest) {
            _ if !matches.is_empty() => Ok(matches),
            (Some(at), (due, None)) => Err(format!("version {due} was acknowledged; found {at}")),
            (Some(at), (due, Some(reply))) => {
                Err(format!("version {due} was shown by {reply:?}; found {at}"))
            }
            (None, (due, _)) => {
                Err(format!("found {found:?}, which never was; due is {:?}", versions[due].state))
            }
        }
    }

    /// Replays the writer's actions, and checks that each was answered as if run in its turn.
    fn versions(&self, start: &M) -> Result<Vec<Version<M>>, String> {
        let mut versions = vec![Version { state: start.clone(), sent: 0, acknowledged: 0 }];
        let refused = |entry: &Entry<M>| entry.answered != NEVER && entry.outcome.is_none();
        for entry in self.entries.iter().filter(|it| it.role == Role::Writer && !refused(it)) {
            let before = &versions.last().expect("never empty").state;
            let mut state = before.clone();
            let due = state.apply(&entry.action);
            if entry.outcome.as_ref().is_some_and(|outcome| *outcome != due) {
                return Err(format!("{due:?} was due for {entry:?} in {before:?}"));
            }
            if state != *before {
                versions.push(Version { state, sent: entry.sent, acknowledged: entry.answered });
            }
        }
        for at in (1..versions.len()).rev() {
            versions[at - 1].acknowledged =
                versions[at - 1].acknowledged.min(versions[at].acknowledged);
        }
        Ok(versions)
    }
}
