//! A server under test, whoever started it.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};

use crate::disk::{self, PageCache};
use crate::generator::{Load, Operation, Outcome};
use crate::interrupt;
use crate::machine::{self, Placement};
use crate::options::{Protocol, name_of};
use crate::process::{Process, Program};
use crate::table::Table;

/// Enough connections to keep a server busy while a table is filled or read through.
const BULK_CONNECTIONS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: String,
    /// Nobody logs in as `guest`.
    pub user: String,
    pub password: String,
}

impl Endpoint {
    /// From `[USER[:PASSWORD]@]HOST:PORT`.
    pub fn parse(text: &str, default_password: &str) -> Self {
        let (login, address) = text.rsplit_once('@').unwrap_or(("guest", text));
        let (user, password) = login.split_once(':').unwrap_or((login, default_password));
        Self { address: address.into(), user: user.into(), password: password.into() }
    }

    pub fn connect(&self) -> Result<Client> {
        interrupt::check()?;
        self.connect_to_clean_up()
    }

    /// Works after Ctrl-C too.
    pub fn connect_to_clean_up(&self) -> Result<Client> {
        self.log_in(match self.address.strip_prefix("unix/:") {
            Some(path) => Client::connect_unix(Path::new(path)),
            None => Client::connect(&self.address),
        })
    }

    pub fn log_in(&self, client: Result<Client, ClientError>) -> Result<Client> {
        let Self { address, user, password } = self;
        let mut client = client.with_context(|| format!("cannot connect to {address}"))?;
        if user != "guest" {
            client.login(user, password).with_context(|| format!("cannot log in as {user}"))?;
        }
        Ok(client)
    }
}

/// A load's outcome, and what it cost.
pub struct Measurement {
    pub outcome: Outcome,
    /// Known for a server that the benchmark started.
    pub server_cpu: Option<Duration>,
    pub steal_share: f64,
}

pub struct Server {
    pub name: String,
    pub endpoint: Endpoint,
    pub placement: Placement,
    /// A Roundhouse that the benchmark started: its spaces can be pinned to shards.
    pub is_own: bool,
    /// What loads speak. All else is IPROTO.
    pub protocol: Protocol,
    process: Option<Process>,
}

impl Server {
    pub fn external(endpoint: Endpoint, placement: &Placement) -> Self {
        let (name, placement) = (endpoint.address.clone(), placement.clone());
        Self { name, endpoint, placement, is_own: false, protocol: Protocol::Iproto, process: None }
    }

    pub fn start(program: Program<'_>, scratch: &Path, placement: &Placement) -> Result<Self> {
        let random = || getrandom::u64().map_err(anyhow::Error::msg);
        let password = format!("{:016x}{:016x}", random()?, random()?);
        Self::start_with(program, &[], password, scratch, placement)
    }

    /// With further `arguments`, and this password for `admin`.
    pub fn start_with(
        program: Program<'_>,
        arguments: &[&str],
        password: String,
        scratch: &Path,
        placement: &Placement,
    ) -> Result<Self> {
        let mut process = Process::new(program, scratch, &placement.server, &password)?;
        process.add_arguments(arguments);
        let address = match program {
            Program::Cache { port, .. } => process.start_on(port)?,
            _ => process.start()?,
        };
        Ok(Self {
            protocol: Protocol::Iproto,
            name: match program {
                Program::Roundhouse { wal_mode: "fsync", .. } => "roundhouse".into(),
                Program::Roundhouse { wal_mode, .. } => format!("roundhouse {wal_mode}"),
                Program::Tarantool { wal_mode: "write" } => "tarantool default".into(),
                Program::Tarantool { wal_mode } => format!("tarantool {wal_mode}"),
                Program::Rsyslog { .. } => "rsyslog".into(),
                Program::Cache { peer, .. } => name_of(peer),
                Program::Agent { .. } => "agent".into(),
            },
            endpoint: Endpoint { address, user: "admin".into(), password },
            placement: placement.clone(),
            is_own: matches!(program, Program::Roundhouse { .. }),
            process: Some(process),
        })
    }

    pub fn is_external(&self) -> bool {
        self.process.is_none()
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("this workload is refused for an external server")
    }

    /// Kills the server and starts it again. Returns the moment of that start.
    pub fn restart(&mut self, page_cache: PageCache) -> Result<Instant> {
        let process = self.process.as_mut().context("an external server cannot be restarted")?;
        process.kill();
        page_cache.prepare(&process.data_folder())?;
        let start = Instant::now();
        self.endpoint.address = process.start()?;
        Ok(start)
    }

    pub fn sockets(&self, count: usize) -> Result<Vec<OwnedFd>> {
        let connect = |_| match self.protocol {
            Protocol::Iproto => Ok(self.endpoint.connect()?.into_socket()),
            _ => self.stream().map(OwnedFd::from),
        };
        (0..count).map(connect).collect()
    }

    /// A connection in a protocol that has no greeting.
    fn stream(&self) -> Result<TcpStream> {
        interrupt::check()?;
        let address = match self.protocol {
            _ if !self.is_own => &self.endpoint.address,
            Protocol::Legacy => self.process().address("legacy")?,
            _ => self.process().address("memcached")?,
        };
        let stream = TcpStream::connect(address).with_context(|| self.blame())?;
        Ok(stream.set_nodelay(true).map(|()| stream)?)
    }

    /// Empties a cache.
    pub fn flush(&self) -> Result<()> {
        let (request, wanted) = match self.protocol {
            Protocol::Resp => ("FLUSHALL\r\n", "+OK\r\n"),
            _ => ("flush_all\r\n", "OK\r\n"),
        };
        let (mut stream, mut reply) = (self.stream()?, vec![0; wanted.len()]);
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_exact(&mut reply))?;
        ensure!(reply == wanted.as_bytes(), "{} refused to flush", self.name);
        self.wait_until_quiet()
    }

    /// How many tuples Roundhouse has, and the memory that its spaces use.
    pub fn holdings(&self) -> Result<(u64, u64)> {
        let status = status(&mut self.endpoint.connect()?)?;
        let spaces = status["spaces"].as_array().into_iter().flatten();
        let tuples = spaces.filter_map(|space| space["tuples"].as_u64()).sum();
        Ok((tuples, status["memory_used"].as_u64().context("the status names no memory")?))
    }

    pub fn speaking(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Connections that all belong to one shard.
    pub fn sockets_on_shard(&self, count: usize, shard: u64) -> Result<Vec<OwnedFd>> {
        let mut sockets = Vec::new();
        for _ in 0..(count + 1) * self.placement.server.len() {
            let mut client = self.endpoint.connect()?;
            if status(&mut client)?["connection_core"].as_u64() == Some(shard) {
                sockets.push(client.into_socket());
            }
        }
        ensure!(sockets.len() >= count, "too few connections were dealt to shard {shard}");
        sockets.truncate(count);
        Ok(sockets)
    }

    /// Returns the array of the code's results.
    pub fn eval(&self, lua: &str, arguments: &Value) -> Result<Value> {
        let results = self.endpoint.connect()?.eval(lua, arguments);
        Ok(results.with_context(|| format!("Lua failed on {}", self.name))?.into())
    }

    /// How many of Roundhouse's shards hold a user's space at this moment.
    pub fn shards_with_spaces(&self) -> Result<usize> {
        let status = status(&mut self.endpoint.connect()?)?;
        let spaces = status["spaces"].as_array().into_iter().flatten();
        Ok(spaces.filter_map(|space| space["core"].as_u64()).collect::<HashSet<_>>().len())
    }

    /// Runs `load`, and `beside` meanwhile.
    pub fn measure_beside(
        &self,
        load: &Load<'_>,
        sockets: &[OwnedFd],
        beside: impl FnOnce() -> Result<()>,
    ) -> Result<Measurement> {
        let cpu_time = || self.process.as_ref().map(Process::cpu_time).transpose();
        let (stolen_before, cpu_before) = (machine::stolen_seconds()?, cpu_time()?);
        let outcome = load.run(sockets, &self.placement, beside).with_context(|| self.blame())?;
        Ok(Measurement {
            server_cpu: cpu_time()?.zip(cpu_before).map(|(after, before)| after - before),
            steal_share: (machine::stolen_seconds()? - stolen_before)
                / outcome.elapsed.as_secs_f64(),
            outcome,
        })
    }

    pub fn measure(&self, load: &Load<'_>, connections: usize) -> Result<Measurement> {
        self.measure_beside(load, &self.sockets(connections)?, || Ok(()))
    }

    /// Applies `operation` to each of the table's keys, as fast as it goes.
    pub fn for_each_key(&self, table: &Table, operation: Operation) -> Result<()> {
        self.measure(&Load::each_key(table, operation), BULK_CONNECTIONS).map(drop)
    }

    /// Gives the server a few seconds to finish closing connections and freeing tuples, which
    /// would take CPU from whatever is measured next.
    pub fn wait_until_quiet(&self) -> Result<()> {
        const GLANCE: Duration = Duration::from_millis(30);
        let Some(process) = &self.process else { return Ok(()) };
        for _ in 0..100 {
            let before = process.cpu_time()?;
            interrupt::sleep(GLANCE)?;
            if process.cpu_time()? - before < GLANCE / 20 {
                break;
            }
        }
        Ok(())
    }

    fn blame(&self) -> String {
        match self.process.as_ref().map(Process::log_tail).filter(|log| !log.is_empty()) {
            Some(log) => format!("the load on {} failed (its log ends: {log})", self.name),
            None => format!("the load on {} failed", self.name),
        }
    }

    /// Takes a snapshot. Returns how long that took, and the size of the files that it added.
    pub fn snapshot(&self, client: &mut Client) -> Result<(Duration, u64)> {
        let folder = self.process().data_folder();
        let snapshots =
            || disk::files_under(&folder).filter(|path| path.extension() == Some("snap".as_ref()));
        let (older, start): (HashSet<_>, _) = (snapshots().collect(), Instant::now());
        client.call("box.snapshot", &tuple![]).context("the snapshot failed")?;
        let elapsed = start.elapsed();
        let added = snapshots().filter(|path| !older.contains(path));
        Ok((elapsed, added.flat_map(|path| path.metadata()).map(|file| file.len()).sum()))
    }
}

/// The longest slice of background work on any of Roundhouse's cores since the last call.
pub fn longest_slice(client: &mut Client) -> Result<Duration> {
    let status = status(client)?;
    let cores = status["cores"].as_array().into_iter().flatten();
    let longest_us = cores.filter_map(|core| core["slice_max_us"].as_u64()).max();
    longest_us.map(Duration::from_micros).context("the status names no slice")
}

fn status(client: &mut Client) -> Result<Value> {
    client.call("roundhouse.status", &tuple![])?.pop().context("the status is empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_may_leave_out_its_password_or_its_user() {
        for (text, user, password) in [
            ("127.0.0.1:1", "guest", "default"),
            ("ann@127.0.0.1:1", "ann", "default"),
            ("ann:p@ss:word@127.0.0.1:1", "ann", "p@ss:word"),
        ] {
            let (address, user, password) = ("127.0.0.1:1".into(), user.into(), password.into());
            assert_eq!(Endpoint::parse(text, "default"), Endpoint { address, user, password });
        }
    }
}
