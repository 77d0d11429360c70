//! One thread of the generator: it paces requests over its connections and checks the replies.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use roundhouse_io::pipeline::Pipelines;
use roundhouse_perf::latency::Latencies;
use roundhouse_perf::timeline::Timeline;

use super::keys::Keys;
use super::requests::{Dialect, Operation, Request, Tag};
use super::window::{Pending, Window};
use super::{Load, Outcome, Pace, Until};
use crate::interrupt;

/// At a fixed rate, a connection whose server lags gets no more than this many groups ahead.
const GROUPS_IN_FLIGHT_MAX: usize = 64;
/// Silences last from 2^10 to 2^27 ns: from before a core can fall asleep to well after.
const SILENCE_LOG2_NS: std::ops::Range<u32> = 10..27;
const SLEEP_MAX_MS: u64 = 20;

/// Which of the generator's threads a worker is.
#[derive(Clone, Copy)]
pub struct Share {
    pub thread: u32,
    pub threads: u32,
    /// It has a CPU to itself, so it spins, and no server pays for waking it.
    pub spins: bool,
}

/// Everything but the sockets, so that it can be used while they lend out their input.
struct Traffic<'a, D> {
    load: &'a Load<'a>,
    requests: D,
    keys: Keys,
    random: fastrand::Rng,
    windows: Vec<Window>,
    in_flight: u64,
    /// How many more requests may be sent.
    allowance: u64,
    latencies: Latencies,
    timeline: Timeline,
}

impl<D: Dialect> Traffic<'_, D> {
    fn append_requests(&mut self, id: usize, count: usize, since_ns: u64, out: &mut Vec<u8>) {
        let count = self.allowance.min(count as u64);
        let window = &mut self.windows[id];
        let read_below = ((100 - u32::from(self.load.write_percent)) << 16) / 100;
        for _ in 0..count {
            let draw = self.random.u64(..);
            let reads = u32::from(draw as u16) < read_below;
            let request = Request {
                operation: if reads { Operation::Select } else { self.load.write },
                key: self.keys.next((draw >> 32) as u32),
                version: (draw >> 16) as u16,
            };
            let sync = window.open(Pending { request, since_ns });
            if D::TAG == Tag::Order {
                window.line.push_back(sync);
            }
            self.requests.append(request, sync, out);
        }
        self.allowance -= count;
        self.in_flight += count;
    }

    /// Checks the whole replies in `input` and returns their size.
    fn read_replies(&mut self, id: usize, input: &[u8], now_ns: u64) -> Result<usize> {
        let window = &mut self.windows[id];
        let waiting_before = window.in_flight();
        let mut rest = input;
        // Requests that left together mostly return together, and are recorded as one entry.
        let (mut group_since_ns, mut group_size) = (now_ns, 0);
        while let Some((answer, after)) = self.requests.split_answer(rest)? {
            let sync = match D::TAG {
                Tag::Sync => Some(answer.sync),
                Tag::Slot => window.sync_of(answer.sync),
                Tag::Order => window.line.pop_front(),
            };
            let pending = sync.and_then(|sync| window.close(sync));
            let pending = pending.context("a reply answers no request")?;
            self.requests.check(pending.request, answer.content)?;
            if pending.since_ns != group_since_ns {
                self.latencies.record(now_ns - group_since_ns, group_size);
                (group_since_ns, group_size) = (pending.since_ns, 0);
            }
            group_size += 1;
            rest = after;
        }
        self.latencies.record(now_ns - group_since_ns, group_size);
        let answered = (waiting_before - window.in_flight()) as u64;
        self.timeline.record(now_ns, answered);
        self.in_flight -= answered;
        Ok(input.len() - rest.len())
    }
}

pub struct Worker<'a, D> {
    traffic: Traffic<'a, D>,
    pipelines: Pipelines<'a>,
    share: Share,
    out: Vec<u8>,
    start: Instant,
    /// When the next group or burst is to leave, if that is known.
    due_ns: Option<u64>,
    groups_sent: u64,
    /// When a reply last came, or a request left with none before it.
    progress_ns: u64,
}

impl<'a, D: Dialect> Worker<'a, D> {
    pub fn new(
        load: &'a Load<'a>,
        requests: D,
        sockets: Vec<BorrowedFd<'a>>,
        share: Share,
    ) -> Result<Self> {
        let Share { thread, threads, .. } = share;
        let traffic = Traffic {
            load,
            requests,
            keys: match load.distribution {
                Some(distribution) => Keys::random(distribution, load.table.spec.keys),
                None => Keys::Ascending { next: thread, step: threads },
            },
            random: fastrand::Rng::with_seed(load.seed ^ u64::from(thread) << 48),
            windows: vec![Window::default(); sockets.len()],
            in_flight: 0,
            allowance: match load.until {
                Until::Sent(count) => count.saturating_sub(thread).div_ceil(threads).into(),
                Until::Elapsed(_) | Until::Stopped => u64::MAX,
            },
            latencies: Latencies::default(),
            timeline: Timeline::default(),
        };
        Ok(Self {
            traffic,
            pipelines: Pipelines::new(sockets)?,
            share,
            out: Vec::new(),
            start: Instant::now(),
            due_ns: Some(0),
            groups_sent: 0,
            progress_ns: 0,
        })
    }

    /// Sends until the load ends or `stop` is set, then waits for the remaining replies.
    pub fn run(&mut self, stop: &AtomicBool) -> Result<Outcome> {
        let load = self.traffic.load;
        let end_ns = match load.until {
            Until::Elapsed(duration) => duration.as_nanos().try_into().unwrap_or(u64::MAX),
            Until::Sent(_) | Until::Stopped => u64::MAX,
        };
        self.start = Instant::now();
        let (mut now_ns, mut idle_ns) = (0, 0);
        while self.traffic.allowance > 0 || self.traffic.in_flight > 0 {
            let sent = self.send_due(now_ns)?;
            let timeout_ms = if sent { 0 } else { self.sleep_ms(now_ns) };
            let ready = self.pipelines.wait(timeout_ms)?;
            if !ready && !sent {
                // The kernel may need this CPU to finish a server's disk write.
                std::thread::yield_now();
            }
            if timeout_ms > 0 || !(ready || sent) {
                let before_ns = std::mem::replace(&mut now_ns, elapsed_ns(self.start));
                idle_ns += now_ns - before_ns;
            }
            if ready || sent {
                self.take_turns()?;
                now_ns = elapsed_ns(self.start);
            }
            // Groups that fell due before the end still leave, so that a late stall is counted.
            // A server that cannot keep up at all gets as long again, and no more.
            let owed = self.due_ns.is_some_and(|due_ns| due_ns < end_ns) && now_ns / 2 < end_ns;
            if (now_ns >= end_ns && !owed) || stop.load(Ordering::Relaxed) {
                self.traffic.allowance = 0;
            }
            interrupt::check()?;
            let silence = Duration::from_nanos(now_ns - self.progress_ns);
            ensure!(
                self.traffic.in_flight == 0 || silence <= load.wait_limit,
                "{} requests were left waiting for over {:?}",
                self.traffic.in_flight,
                load.wait_limit
            );
        }
        Ok(Outcome {
            latencies: std::mem::take(&mut self.traffic.latencies),
            timeline: std::mem::take(&mut self.traffic.timeline),
            elapsed: Duration::from_nanos(now_ns),
            busy: Duration::from_nanos(now_ns - idle_ns),
            busy_share: (now_ns - idle_ns) as f64 / now_ns.max(1) as f64,
        })
    }

    fn sleep_ms(&self, now_ns: u64) -> u16 {
        if self.share.spins {
            return 0;
        }
        // A sleep may overrun, so the last millisecond before a send is spent awake.
        let until = |due_ns: u64| (due_ns.saturating_sub(now_ns) / 1_000_000).saturating_sub(1);
        self.due_ns.map_or(SLEEP_MAX_MS, until).min(SLEEP_MAX_MS) as u16
    }

    fn take_turns(&mut self) -> Result<()> {
        let (load, start) = (self.traffic.load, self.start);
        while let Some(id) = self.pipelines.receive(|id, input| {
            self.progress_ns = elapsed_ns(start);
            self.traffic.read_replies(id, input, self.progress_ns)
        })? {
            if load.pace == Pace::ClosedLoop {
                let room = load.depth - self.traffic.windows[id].in_flight();
                self.send(id, room, self.progress_ns)?;
            }
        }
        if load.pace == Pace::Bursts && self.traffic.in_flight == 0 && self.due_ns.is_none() {
            let scale = 1 << self.traffic.random.u32(SILENCE_LOG2_NS);
            self.due_ns = Some(self.progress_ns + self.traffic.random.u64(scale..2 * scale));
        }
        Ok(())
    }

    /// Sends what the clock calls for, and says whether there was any.
    fn send_due(&mut self, now_ns: u64) -> Result<bool> {
        let due = self.due_ns.filter(|due_ns| *due_ns <= now_ns && self.traffic.allowance > 0);
        let Some(due_ns) = due else { return Ok(false) };
        let Load { depth, pace, .. } = *self.traffic.load;
        let connections = self.traffic.windows.len();
        if self.traffic.in_flight == 0 {
            self.progress_ns = now_ns;
        }
        match pace {
            Pace::ClosedLoop => {
                for id in 0..connections {
                    self.send(id, depth, elapsed_ns(self.start))?;
                }
                self.due_ns = None;
            }
            Pace::Rate(per_second) => {
                let id = self.groups_sent as usize % connections;
                if self.traffic.windows[id].in_flight() >= GROUPS_IN_FLIGHT_MAX * depth {
                    return Ok(false);
                }
                self.send(id, depth, due_ns)?;
                self.groups_sent += 1;
                let sent_by_all = self.groups_sent * depth as u64 * u64::from(self.share.threads);
                self.due_ns = Some((sent_by_all as f64 / per_second * 1e9) as u64);
            }
            Pace::Bursts => {
                let first = self.traffic.random.usize(..connections);
                for id in first..first + self.mostly_small(connections) {
                    let count = self.mostly_small(depth);
                    self.send(id % connections, count, now_ns)?;
                }
                self.due_ns = None;
            }
        }
        Ok(true)
    }

    /// From 1 to `max`. In a large burst, a later request hides the lost wake-up of an earlier.
    fn mostly_small(&mut self, max: usize) -> usize {
        (((max + 1) as f64).powf(self.traffic.random.f64()) as usize).min(max)
    }

    fn send(&mut self, id: usize, count: usize, since_ns: u64) -> Result<()> {
        self.out.clear();
        self.traffic.append_requests(id, count, since_ns, &mut self.out);
        if !self.out.is_empty() {
            self.pipelines.send(id, &self.out)?;
        }
        Ok(())
    }
}

fn elapsed_ns(start: Instant) -> u64 {
    start.elapsed().as_nanos() as u64
}
