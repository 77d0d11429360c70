//! The thread that sends calls until they are acknowledged, in order within each category.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use roundhouse_alerts::{Alerts, Kind, Problem};
use roundhouse_formats::config::Address;
use roundhouse_formats::scribe::{LogCall, Origin, Verdict};
use roundhouse_io::scribe::{Blocking, Client};

use roundhouse_io::tls::ClientTls;

use crate::follower::Event;

const TIMEOUT: Duration = Duration::from_secs(10);
const IN_FLIGHT_MAX: usize = 64;
/// An idle agent asks this often whether its server is there.
const HEARTBEAT: Duration = Duration::from_secs(1);
const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_MAX: Duration = Duration::from_secs(1);

pub struct Call {
    pub id: u64,
    pub category: String,
    pub frame: Vec<u8>,
}

struct Refusal {
    cause: String,
    pause: Duration,
    retry_at: Instant,
}

struct Courier {
    client: Client<Blocking>,
    servers: Vec<Address>,
    events: Sender<Event>,
    alerts: Alerts,
    /// By id, which is the order of their numbers.
    waiting: BTreeMap<u64, Call>,
    in_flight: VecDeque<Call>,
    /// By category.
    refusals: HashMap<String, Refusal>,
    /// Why no server answers.
    outage: Option<String>,
    /// The server that was last logged.
    server: Option<Address>,
}

/// Runs until `calls` is closed.
pub fn run(
    servers: Vec<Address>,
    tls: Option<ClientTls>,
    calls: Receiver<Vec<Call>>,
    events: Sender<Event>,
    alerts: Alerts,
) {
    let mut courier = Courier {
        client: Client::new(Blocking, servers.clone(), TIMEOUT).with_tls(tls),
        servers,
        events,
        alerts,
        waiting: BTreeMap::new(),
        in_flight: VecDeque::new(),
        refusals: HashMap::new(),
        outage: None,
        server: None,
    };
    let mut pause = RETRY_FIRST;
    loop {
        let outcome = courier.exchange(&calls);
        let returned = courier.in_flight.drain(..).map(|call| (call.id, call));
        courier.waiting.extend(returned);
        if let (Err(error), None) = (&outcome, &courier.outage) {
            tracing::warn!("cannot send, and will retry: {error}");
        }
        courier.outage = outcome.err().map(|error| error.to_string());
        courier.tell_alerts();
        if courier.outage.is_some() {
            std::thread::sleep(pause);
            (pause, courier.server) = ((pause * 2).min(RETRY_MAX), None);
            continue;
        }
        pause = RETRY_FIRST;
        match calls.recv_timeout(courier.idle_time()) {
            Ok(new) => courier.enqueue(new),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Courier {
    fn enqueue(&mut self, calls: Vec<Call>) {
        self.waiting.extend(calls.into_iter().map(|call| (call.id, call)));
    }

    fn next_due(&self) -> Option<u64> {
        let now = Instant::now();
        let is_due =
            |call: &&Call| self.refusals.get(&call.category).is_none_or(|it| it.retry_at <= now);
        // The oldest call of a category is always the first one met.
        self.waiting.values().find(is_due).map(|call| call.id)
    }

    fn idle_time(&self) -> Duration {
        let retries =
            self.refusals.values().map(|it| it.retry_at.saturating_duration_since(Instant::now()));
        if self.next_due().is_some() {
            Duration::ZERO
        } else {
            retries.fold(HEARTBEAT, Duration::min)
        }
    }

    /// Sends what is due, for a limited time, and takes every reply.
    fn exchange(&mut self, calls: &Receiver<Vec<Call>>) -> io::Result<()> {
        Blocking::run(self.client.connect())?;
        if self.server.as_ref() != Some(self.client.server()) {
            tracing::info!("sending to {}", self.server.insert(self.client.server().clone()));
        }
        if self.waiting.is_empty() {
            Blocking::run(self.client.send(&LogCall::new(Origin::default()).finish()))?;
            return Blocking::run(self.client.receive()).map(drop);
        }
        // Scribe could store a call after refusing the one before it.
        let depth = if self.client.counts_once() { IN_FLIGHT_MAX } else { 1 };
        let (start, mut is_ending, mut is_refusing) = (Instant::now(), false, false);
        loop {
            calls.try_iter().for_each(|new| self.enqueue(new));
            while !is_ending && self.in_flight.len() < depth {
                let Some(mut call) = self.next_due().and_then(|id| self.waiting.remove(&id)) else {
                    break;
                };
                // Whatever followed a call that is likely to be refused would be refused with it.
                is_ending = self.refusals.contains_key(&call.category);
                LogCall::set_follows(&mut call.frame, !self.in_flight.is_empty());
                let sent = Blocking::run(self.client.send(&call.frame));
                self.in_flight.push_back(call);
                sent?;
            }
            if self.in_flight.is_empty() {
                return Ok(());
            }
            let verdict = Blocking::run(self.client.receive())?;
            let call = self.in_flight.pop_front().expect("a reply was owed");
            if verdict == Verdict::Ok {
                self.refusals.remove(&call.category);
                let _ = self.events.send(Event::Acknowledged(call));
            } else {
                if !std::mem::replace(&mut is_refusing, true) {
                    self.note_refusal(&call.category, verdict);
                }
                self.waiting.insert(call.id, call);
            }
            is_ending |= is_refusing || start.elapsed() > HEARTBEAT;
        }
    }

    fn note_refusal(&mut self, category: &str, verdict: Verdict) {
        let last = self.refusals.get(category).map(|refusal| refusal.pause);
        let pause = last.map_or(RETRY_FIRST, |pause| (pause * 2).min(RETRY_MAX));
        let cause = match verdict {
            Verdict::Refused(cause) => cause,
            _ => "it answers TRY_LATER".into(),
        };
        if pause == RETRY_MAX && last != Some(RETRY_MAX) {
            tracing::warn!("{} refuses the category {category:?}: {cause}", self.client.server());
        }
        if last.is_some() {
            let _ = self.events.send(Event::Refused(category.into()));
        }
        self.refusals
            .insert(category.into(), Refusal { cause, pause, retry_at: Instant::now() + pause });
    }

    fn tell_alerts(&self) {
        let (preferred, in_use) = (&self.servers[0], self.client.server());
        let refusal = self.refusals.iter().map(|(category, Refusal { cause, .. })| {
            format!("{in_use} refuses the category {category}: {cause}")
        });
        let stoppage = self.outage.clone().or(refusal.min());
        let detour = self.client.avoided().map(|_| format!("lines go to {in_use} meanwhile"));
        let mut problems = Vec::new();
        problems.extend(stoppage.clone().or(detour).map(|cause| Problem::new(preferred, cause)));
        let all = stoppage.filter(|_| self.servers.len() > 1);
        problems.extend(all.map(|cause| Problem::new("every server", cause)));
        self.alerts.set(Kind::DestinationDown, problems);
    }
}
