//! Log lines as services write them: some fixed text, and much that differs from line to line.

use std::io::{self, Read};

use fastrand::Rng;

pub const LINE_BYTES: usize = 200;
/// Far more text than any compressor's window, so repeating it gains nothing.
const LINES: usize = 64_000;

const WORDS: &str = "account archive basket billing cache campaign cart catalog checkout comment config \
    coupon customer delivery device export feed gateway image index inventory invoice ledger login \
    message metrics notify order partner payment photo policy price profile queue quota ranking refund \
    region report review route search session shard shipment stock storage stream tenant ticket token \
    upload user video wallet warehouse webhook worker";
const AGENTS: [&str; 4] = [
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) Mobile/15E148",
    "okhttp/4.12.0",
    "curl/8.5.0",
];
const EVENTS: [&str; 6] = [
    "request completed",
    "retrying after a timeout",
    "cache miss, loading from the store",
    "connection reset by peer",
    "slow query",
    "state changed",
];

pub struct Lines(Vec<Vec<u8>>);

impl Lines {
    /// Access logs, JSON events and plain application lines, each of [`LINE_BYTES`] without its end.
    pub fn generate() -> Self {
        Self::from_seed(1)
    }

    pub fn from_seed(seed: u64) -> Self {
        let (mut random, words) = (Rng::with_seed(seed), Vec::from_iter(WORDS.split_whitespace()));
        Self((0..LINES).map(|number| line(number, &words, &mut random)).collect())
    }

    pub fn map(&self, change: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        Self(self.0.iter().map(|line| change(line)).collect())
    }

    pub fn all(&self) -> &[Vec<u8>] {
        &self.0
    }
}

fn line(number: usize, words: &[&str], random: &mut Rng) -> Vec<u8> {
    let mut word = || {
        let popular = random.usize(1..=words.len());
        words[random.usize(..popular)]
    };
    let [service, noun, other] = [word(), word(), word()];
    let micros = number * 900 + random.usize(..900);
    let time = format!("2026-03-09T14:05:{:02}.{:06}Z", micros / 1_000_000, micros % 1_000_000);
    let ip = format!("10.{}.{}.{}", random.u8(..16), random.u8(..), random.u8(..));
    let (id, millis, trace) = (random.u32(..10_000_000), random.u32(1..2000), random.u64(..));
    let level = ["INFO", "INFO", "INFO", "INFO", "DEBUG", "WARN", "ERROR"][random.usize(..7)];
    let event = EVENTS[random.usize(..EVENTS.len())];
    let mut text = match random.u8(..3) {
        0 => {
            let status = [200, 200, 200, 200, 304, 404, 500][random.usize(..7)];
            let (size, agent) = (random.u32(..90_000), AGENTS[random.usize(..AGENTS.len())]);
            format!(
                r#"{ip} - - [{time}] "GET /{service}/{noun}/{id}?ref={other} HTTP/1.1" {status} {size} "{agent}" rt={millis}ms"#
            )
        }
        1 => format!(
            r#"{{"time":"{time}","level":"{level}","service":"{service}","trace":"{trace:016x}","user":{id},"ms":{millis},"msg":"{event}"}}"#
        ),
        _ => format!(
            "{time} {level} [{service}-{}] {noun}.{other}: {event} peer={ip} took={millis}ms id={trace:016x}",
            random.u8(..32)
        ),
    };
    while text.len() < LINE_BYTES {
        text += &format!(" {}={}", words[random.usize(..words.len())], random.u32(..100_000));
    }
    text.truncate(LINE_BYTES);
    text.into()
}

/// Equal for the same lines, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub lines: u64,
    sum: u64,
}

impl Tally {
    pub fn of(lines: &[Vec<u8>]) -> Self {
        let mut tally = Self::default();
        lines.iter().for_each(|line| tally.count(line));
        tally
    }

    /// For lines of which only the number is known.
    pub fn counting(lines: u64) -> Self {
        Self { lines, sum: 0 }
    }

    fn count(&mut self, line: &[u8]) {
        self.add(Self { lines: 1, sum: crc32fast::hash(line).into() });
    }

    pub fn add(&mut self, other: Self) {
        (self.lines, self.sum) = (self.lines + other.lines, self.sum.wrapping_add(other.sum));
    }

    /// Counts the lines of `text`, each with its end.
    pub fn read(&mut self, text: impl Read) -> io::Result<()> {
        let (mut text, mut line) = (io::BufReader::with_capacity(1 << 20, text), Vec::new());
        while io::BufRead::read_until(&mut text, b'\n', &mut line)? > 0 {
            self.count(line.strip_suffix(b"\n").unwrap_or(&line));
            line.clear();
        }
        Ok(())
    }
}
