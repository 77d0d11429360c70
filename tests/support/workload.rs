//! Seeded requests for several pipelining clients, recorded in a history. It does no I/O itself.

use std::collections::BTreeMap;

use fastrand::Rng;
use roundhouse_formats::iproto::reply::Reply;

use super::history::{History, Model, Role, Ticket};
use super::model::{Action, BY_GROUP, BY_TAG, PRIMARY, Row, Space};
use super::wire::{self, Shape};

pub const CLIENTS: usize = 3;
const KEYS: u64 = 12;
const TAGS: u64 = 48;
const GROUPS: u64 = 3;
const DEPTH_MAX: usize = 12;

pub struct Workload {
    pub history: History<Space>,
    /// What each space will hold if no request under way is refused.
    expected: Vec<Space>,
    /// By sync: the client that waits for each request.
    waiting: BTreeMap<u64, (usize, Ticket)>,
    random: Rng,
    /// Spaces that are being dropped, index by index.
    doomed: Vec<bool>,
    pub padding_bytes_max: usize,
    pub sent: u64,
    pub answered: u64,
    pub refused: u64,
}

impl Workload {
    pub fn new(seed: u64, spaces: usize) -> Self {
        assert!(spaces >= CLIENTS, "each client needs a space to write");
        let expected = vec![Space::default(); spaces];
        Self {
            history: History::new(expected.clone()),
            expected,
            waiting: BTreeMap::new(),
            random: Rng::with_seed(seed),
            doomed: vec![false; spaces],
            padding_bytes_max: 10_000,
            sent: 0,
            answered: 0,
            refused: 0,
        }
    }

    pub fn awaited_by(&self, client: usize) -> usize {
        self.waiting.values().filter(|(waiter, _)| *waiter == client).count()
    }

    /// Frames for `client` to send now. There are some if it awaits no reply.
    pub fn requests(&mut self, client: usize) -> Vec<u8> {
        let depth = self.random.usize(1..=DEPTH_MAX);
        (self.awaited_by(client)..depth).flat_map(|_| self.request(client)).collect()
    }

    pub fn hear(&mut self, client: usize, reply: &Reply<'_>) {
        let (waiter, ticket) = self.waiting.remove(&reply.header.sync).expect("a reply is due");
        assert_eq!(waiter, client, "a reply came on another connection");
        let outcome = wire::outcome(*self.history.action(ticket), reply);
        self.answered += 1;
        self.refused += u64::from(outcome.is_none());
        self.history.answer(ticket, outcome);
    }

    pub fn spaces(&self) -> usize {
        self.expected.len()
    }

    /// Panics unless the history allows `found`, and goes on from there with new connections.
    pub fn resume(&mut self, found: Vec<Space>) {
        self.history.recovered(&found).unwrap_or_else(|why| panic!("{why}"));
        self.waiting.clear();
        for (expected, found) in self.expected.iter_mut().zip(found) {
            *expected = Space { last_key: expected.last_key, ..found };
        }
    }

    fn request(&mut self, client: usize) -> Vec<u8> {
        self.sent += 1;
        let spaces = self.expected.len();
        let own = self.random.choice((client..spaces).step_by(CLIENTS)).expect("it has a space");
        let (stream, action) = if self.random.u8(..3) == 0 {
            let stream = self.random.usize(..spaces);
            (stream, self.read(stream))
        } else {
            (own, self.schema_change(own).unwrap_or_else(|| self.write(own)))
        };
        let role = if stream % CLIENTS == client { Role::Writer } else { Role::Reader };
        self.expected[stream].apply(&action);
        self.waiting.insert(self.sent, (client, self.history.send(role, stream, action)));
        wire::request(stream, action).frame(self.sent)
    }

    fn key(&mut self, stream: usize) -> u64 {
        self.expected[stream].last_key.saturating_sub(KEYS - 2) + self.random.u64(..KEYS)
    }

    fn read(&mut self, stream: usize) -> Action {
        let key = self.key(stream);
        let random = &mut self.random;
        match random.u8(..10) {
            0 => Action::Scan { index: random.u32(..3) },
            1 => Action::Find { index: BY_TAG, value: random.u64(..TAGS) },
            2 => Action::Find { index: BY_GROUP, value: random.u64(..GROUPS) },
            3 | 4 => Action::Probe(key),
            5 | 6 if Shape::of(stream) != Shape::Hash => {
                Action::Range { from: key, descending: random.bool(), limit: random.u32(1..5) }
            }
            _ => Action::Find { index: PRIMARY, value: key },
        }
    }

    fn write(&mut self, stream: usize) -> Action {
        let (key, stamp) = (self.key(stream), self.sent);
        let random = &mut self.random;
        let padding_bytes_max = if random.u8(..8) == 0 { self.padding_bytes_max } else { 60 };
        let padding_bytes = random.usize(..padding_bytes_max);
        let (tag, group) = (random.u64(..TAGS), random.u64(..GROUPS));
        let row = Row { key, tag, group, stamp, padding_bytes };
        match random.u8(..8) {
            0 | 1 => Action::Delete(key),
            2 | 3 => Action::Update { key, tag, stamp },
            _ if Shape::of(stream) == Shape::Numbered => Action::Append(row),
            4 | 5 => Action::Insert(row),
            6 => Action::Upsert(row),
            _ => Action::Replace(row),
        }
    }

    /// The next step in making or dropping the space, or now and then some other change.
    fn schema_change(&mut self, stream: usize) -> Option<Action> {
        let (space, doomed) = (&self.expected[stream], &mut self.doomed[stream]);
        let numbered = Shape::of(stream) == Shape::Numbered;
        *doomed &= space.name.is_some();
        // Whether a duplicate uses up a key of the sequence is not promised, so avoid one.
        let index = if numbered || self.random.bool() { BY_GROUP } else { BY_TAG };
        Some(match self.random.u32(..120) {
            _ if space.name.is_none() => Action::CreateSpace(self.sent),
            // That row is in another space, so it goes only once this one has nothing to lose.
            _ if *doomed && space.truncated && space.indexes.is_empty() => Action::ForgetTruncation,
            _ if *doomed => {
                space.indexes.last().map_or(Action::DropSpace, |&it| Action::DropIndex(it))
            }
            _ if space.indexes.is_empty() => Action::CreateIndex(PRIMARY),
            _ if numbered && !space.has_sequence => Action::CreateSequence,
            _ if numbered && !space.uses_sequence => Action::AttachSequence,
            0..8 if !space.indexes.contains(&index) => Action::CreateIndex(index),
            8 => Action::DropIndex(index),
            9 | 10 => Action::Truncate,
            11 => Action::Rename(self.sent),
            12 if !numbered => {
                *doomed = true;
                return None;
            }
            _ => return None,
        })
    }
}
