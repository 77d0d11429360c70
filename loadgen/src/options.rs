//! What to measure, as the command line says it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::{ValueEnum, value_parser};

use crate::disk::PageCache;
use crate::generator::{Distribution, KEY_BYTES_MIN, TUPLE_BYTES_MAX, TUPLE_BYTES_MIN};
use crate::table::Index;
use crate::workloads::Workload;

const IN_FLIGHT_MAX: usize = 1_000_000;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// What to run
    #[arg(value_name = "WORKLOAD", ignore_case = true)]
    #[arg(default_values = ["select", "insert", "update", "mixed"])]
    pub workloads: Vec<Workload>,
    /// Start this peer on the same CPUs, take turns with it and print ratios
    #[arg(long, value_name = "PEER", ignore_case = true)]
    pub against: Option<Peer>,
    /// Measure this IPROTO server instead of starting one; the password may be in
    /// ROUNDHOUSE_PASSWORD
    #[arg(long, value_name = "[USER[:PASSWORD]@]HOST:PORT", conflicts_with_all = ["sweep", "wal_mode"])]
    pub server: Option<String>,
    /// Connections, and requests in flight on each [default: 10x10,16x200, or the workload's own]
    #[arg(long = "shape", value_name = "CONNECTIONSxDEPTH", value_delimiter = ',')]
    pub shapes: Vec<Shape>,
    /// Kinds of primary index
    #[arg(long = "index", value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "hash")]
    pub indexes: Vec<Index>,
    /// Tuples in the table, such as 500k or 20M [default: 1M, or the workload's own]
    #[arg(long, value_name = "COUNT", value_parser = count)]
    pub keys: Option<u32>,
    /// What Roundhouse is spoken to in [default: iproto, or memcached beside a cache]
    #[arg(long, ignore_case = true, conflicts_with = "server")]
    protocol: Option<Protocol>,
    /// Size of a cache's keys, which share all but their last 8 bytes
    #[arg(long, value_name = "BYTES", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u8).range(KEY_BYTES_MIN as i64..=250))]
    pub key_size: u8,
    /// Size of a whole tuple as MessagePack, or of a cache's values
    #[arg(long, value_name = "BYTES", default_value_t = 40)]
    #[arg(value_parser = value_parser!(u32).range(TUPLE_BYTES_MIN as i64..=TUPLE_BYTES_MAX as i64))]
    pub tuple_size: u32,
    /// How keys are chosen
    #[arg(long, default_value = "uniform", ignore_case = true)]
    pub distribution: Distribution,
    /// Share of updates in mixed traffic
    #[arg(long, value_name = "PERCENT", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u8).range(..=100))]
    pub write_percent: u8,
    /// Send this many requests a second instead of a closed loop
    #[arg(long, value_name = "COUNT", value_parser = count)]
    pub rate: Option<u32>,
    /// After each closed loop, also measure latency at fixed rates up to its peak
    #[arg(long, conflicts_with = "rate")]
    pub curve: bool,
    /// Length of each run, such as 500ms or 10m [default: 1s, or the workload's own]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub duration: Option<Duration>,
    /// Runs to take the median of [default: 5, or the workload's own]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=1000))]
    pub runs: Option<u32>,
    /// The CPU of each of the server's shards, such as 0,0,1,1 [default: the first CPU]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub cores: Vec<usize>,
    /// Repeat everything with the server on 1 to N CPUs
    #[arg(long, value_name = "N", conflicts_with = "cores", value_parser = value_parser!(u16).range(1..))]
    pub sweep: Option<u16>,
    /// Threads that generate the load
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: u16,
    /// When Roundhouse answers a write
    #[arg(long, value_name = "MODE", default_value = "fsync", value_parser = ["fsync", "write", "none"])]
    pub wal_mode: String,
    /// For bursts: the wait that fails the run
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
    pub wait_limit: Duration,
    /// For restart: the state of either server's files
    #[arg(long, value_name = "STATE", default_value = "cold", ignore_case = true)]
    pub page_cache: PageCache,
    /// For log workloads: the lines in each Scribe call
    #[arg(long, value_name = "COUNT", default_value_t = 500, value_parser = value_parser!(u16).range(1..=50_000))]
    pub lines_per_call: u16,
    /// For log-categories: how many
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = value_parser!(u32).range(2..=16_000))]
    pub categories: u32,
    /// For large-file and slow-bucket: the size of the file
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    pub file_size: roundhouse_formats::config::Size,
    /// For opensearch: the folder that holds bin/opensearch
    #[arg(long, value_name = "DIR")]
    pub opensearch: Option<PathBuf>,
    /// Where to make the scratch folder, on the disk to measure
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    pub scratch: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Peer {
    Tarantool,
    Rsyslog,
    Memcached,
    Valkey,
    /// s3fs and rclone
    Mounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Protocol {
    Iproto,
    /// memcached's binary protocol
    Memcached,
    MemcachedText,
    /// The protocol of Tarantool 1.4 and 1.5
    Legacy,
    #[value(skip)]
    Resp,
}

impl Protocol {
    /// Whether it has keys and values, and no spaces.
    pub fn is_of_a_cache(self) -> bool {
        !matches!(self, Self::Iproto | Self::Legacy)
    }
}

impl Peer {
    pub fn is_a_cache(self) -> bool {
        matches!(self, Self::Memcached | Self::Valkey)
    }
}

impl Options {
    pub fn protocol(&self) -> Protocol {
        let needs_a_cache = self.against.is_some_and(Peer::is_a_cache)
            || self.workloads.contains(&Workload::Sessions);
        self.protocol.unwrap_or(if needs_a_cache { Protocol::Memcached } else { Protocol::Iproto })
    }
}

/// How a value is spelled on the command line.
pub fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub connections: usize,
    pub depth: usize,
}

impl Shape {
    pub const OF_2011: Self = Self { connections: 10, depth: 10 };
    pub const DEEP: Self = Self { connections: 16, depth: 200 };
    pub const LOG_SENDERS: Self = Self { connections: 8, depth: 4 };
    pub const WIDE: Self = Self { connections: 10_000, depth: 1 };

    pub fn in_flight(self) -> usize {
        self.connections.saturating_mul(self.depth)
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (connections, depth) =
            text.split_once(['x', 'X']).ok_or("expected connections and depth, as in 16x200")?;
        let shape =
            Self { connections: count(connections)? as usize, depth: count(depth)? as usize };
        if shape.in_flight() > IN_FLIGHT_MAX {
            return Err(format!("at most {IN_FLIGHT_MAX} requests can be in flight"));
        }
        Ok(shape)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}x{}", self.connections, self.depth)
    }
}

fn count(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let (digits, scale) = [(['k', 'K'], 1e3), (['m', 'M'], 1e6)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))
        .unwrap_or((text, 1.0));
    match digits.parse::<f64>().map(|number| number * scale) {
        Ok(count) if (1.0..=2e9).contains(&count) && (count - count.round()).abs() < 1e-3 => {
            Ok(count.round() as u32)
        }
        _ => Err("expected a whole number from 1 to 2000M, such as 200, 50k or 2M".into()),
    }
}

fn time(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration < Duration::from_millis(1) => Err("the least is 1ms".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_take_suffixes_and_must_be_whole_and_positive() {
        assert_eq!(["7", "50k", " 1.1M"].map(count), [Ok(7), Ok(50_000), Ok(1_100_000)]);
        assert!(["", "0", "-1", "1.5", "M", "nan", "3000M"].iter().all(|bad| count(bad).is_err()));
    }

    #[test]
    fn shapes_are_bounded() {
        assert_eq!("16 X 200".parse(), Ok(Shape::DEEP));
        assert_eq!("10kx1".parse(), Ok(Shape::WIDE));
        assert!(["16", "0x1", "1x", "2000x2000"].iter().all(|bad| bad.parse::<Shape>().is_err()));
    }
}
