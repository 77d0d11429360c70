//! Senders that go as fast as a server takes their lines.

use std::collections::VecDeque;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use roundhouse_formats::scribe::{Entry, LogCall, Origin, Reply, Verdict};
use roundhouse_formats::thrift::{self, FRAME_HEAD_BYTES};

use super::{Lines, Tally};
use crate::generator::Outcome;
use crate::interrupt;
use crate::options::Shape;

const LINES_PER_WRITE: usize = 500;
/// With many categories, a call has this many lines in a row for each that it names.
const LINES_PER_CATEGORY: usize = 10;
const AWAITED_MAX: usize = 4096;
const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// All have one length, so that a call's categories can be changed in place.
pub fn category_name(number: u32) -> String {
    format!("bench{number:07}")
}

struct Call {
    frame: Vec<u8>,
    /// Where each entry's category is.
    names_at: Vec<usize>,
    tally: Tally,
}

pub(super) fn connect(address: &str) -> Result<TcpStream> {
    let socket =
        TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(WAIT_LIMIT))?;
    socket.set_write_timeout(Some(WAIT_LIMIT))?;
    Ok(socket)
}

/// Scribe calls in a closed loop. Any answer but OK is an error.
pub struct Flood {
    calls: Vec<Call>,
    names: Vec<String>,
    sockets: Vec<(BufReader<TcpStream>, VecDeque<Instant>)>,
    depth: usize,
    /// All that has been sent.
    pub tally: Tally,
}

impl Flood {
    pub fn new(
        address: &str,
        shape: Shape,
        lines: &Lines,
        per_call: usize,
        categories: u32,
    ) -> Result<Self> {
        let names: Vec<_> = (0..categories).map(category_name).collect();
        let encode = |lines: &[Vec<u8>]| {
            let (mut call, mut names_at) = (LogCall::new(Origin::default()), Vec::new());
            for message in lines {
                // After the field's head and the string's length.
                names_at.push(call.bytes() + 7);
                call.push(Entry { category: names[0].as_bytes(), message, number: 0 });
            }
            Call { frame: call.finish(), names_at, tally: Tally::of(lines) }
        };
        let calls = lines.all().chunks_exact(per_call).map(encode).collect();
        let socket = |_| Ok((BufReader::new(connect(address)?), VecDeque::new()));
        let sockets = (0..shape.connections).map(socket).collect::<Result<_>>()?;
        Ok(Self { calls, names, sockets, depth: shape.depth, tally: Tally::default() })
    }

    /// All calls have one length.
    pub fn sent_bytes(&self) -> u64 {
        self.tally.lines / self.calls[0].tally.lines * self.calls[0].frame.len() as u64
    }

    /// Sends for `duration`, and at least one call, then waits for the last answer. Each line
    /// counts with the wait of its call.
    pub fn run(&mut self, duration: Duration) -> Result<Outcome> {
        let (start, mut outcome, mut random) =
            (Instant::now(), Outcome::default(), fastrand::Rng::with_seed(2));
        let (count, per_call) = (self.calls.len(), self.calls[0].tally.lines);
        let mut next_call = (self.tally.lines / per_call) as usize;
        for (round, at) in (0..self.sockets.len()).cycle().enumerate() {
            interrupt::check()?;
            let (socket, sent) = &mut self.sockets[at];
            let is_sending = round == 0 || start.elapsed() < duration;
            let must_wait = sent.len() == self.depth || !is_sending;
            if let Some(since) = sent.pop_front_if(|_| must_wait) {
                expect_ok(socket)?;
                outcome.latencies.record(since.elapsed().as_nanos() as u64, per_call);
                outcome.timeline.record(start.elapsed().as_nanos() as u64, per_call);
            }
            if is_sending {
                let call = &mut self.calls[next_call % count];
                for run in call.names_at.chunks(LINES_PER_CATEGORY).filter(|_| self.names.len() > 1)
                {
                    let name = self.names[random.usize(..self.names.len())].as_bytes();
                    run.iter().for_each(|&at| call.frame[at..][..name.len()].copy_from_slice(name));
                }
                sent.push_back(Instant::now());
                socket.get_mut().write_all(&call.frame)?;
                self.tally.add(call.tally);
                next_call += 1;
            } else if self.sockets.iter().all(|(_, sent)| sent.is_empty()) {
                break;
            }
        }
        Ok(Outcome { elapsed: start.elapsed(), ..outcome })
    }

    /// Sends `rate` lines a second until `is_over`, whether or not earlier calls are answered. Each
    /// wait counts from when its call was due.
    pub fn run_at(&mut self, rate: f64, mut is_over: impl FnMut() -> bool) -> Result<Outcome> {
        let (start, per_call) = (Instant::now(), self.calls[0].tally.lines);
        let (sent, awaited) = std::sync::mpsc::sync_channel::<(usize, Instant)>(AWAITED_MAX);
        let writers = self.sockets.iter().map(|(socket, _)| socket.get_ref().try_clone());
        let (writers, readers) = (writers.collect::<Result<Vec<_>, _>>()?, &mut self.sockets);
        let receive = move || {
            let mut outcome = Outcome::default();
            for (at, due) in awaited {
                expect_ok(&mut readers[at].0)?;
                outcome.latencies.record(due.elapsed().as_nanos() as u64, per_call);
            }
            Ok(Outcome { elapsed: start.elapsed(), ..outcome })
        };
        std::thread::scope(|scope| {
            let receiver = scope.spawn(receive);
            for (number, call) in self.calls.iter().cycle().enumerate().take_while(|_| !is_over()) {
                let due = start + Duration::from_secs_f64(number as f64 * per_call as f64 / rate);
                interrupt::sleep(due.saturating_duration_since(Instant::now()))?;
                (&writers[number % writers.len()]).write_all(&call.frame)?;
                self.tally.add(call.tally);
                if sent.send((number % writers.len(), due)).is_err() {
                    break;
                }
            }
            drop(sent);
            receiver.join().expect("it does not panic")
        })
    }
}

fn expect_ok(socket: &mut impl Read) -> Result<()> {
    let mut frame = vec![0; FRAME_HEAD_BYTES];
    socket.read_exact(&mut frame).context("no answer to a Log call")?;
    frame.resize(thrift::frame_bytes(&frame).expect("the head is whole").min(1 << 16), 0);
    socket.read_exact(&mut frame[FRAME_HEAD_BYTES..])?;
    let verdict = Reply::decode(&frame)?.verdict;
    ensure!(verdict == Verdict::Ok, "a Log call was answered {verdict:?}");
    Ok(())
}

/// Writes lines to each connection in turn for `duration`, and closes them.
pub fn send_plain(
    address: &str,
    connections: usize,
    lines: &Lines,
    duration: Duration,
) -> Result<Tally> {
    let piece = |lines: &[Vec<u8>]| ([&lines.join(&b'\n')[..], b"\n"].concat(), Tally::of(lines));
    let pieces: Vec<_> = lines.all().chunks(LINES_PER_WRITE).map(piece).collect();
    let sockets = (0..connections).map(|_| connect(address)).collect::<Result<Vec<_>>>()?;
    let (start, mut sent) = (Instant::now(), Tally::default());
    for (mut socket, (text, tally)) in sockets.iter().cycle().zip(pieces.iter().cycle()) {
        interrupt::check()?;
        socket.write_all(text)?;
        sent.add(*tally);
        if start.elapsed() >= duration {
            break;
        }
    }
    Ok(sent)
}
