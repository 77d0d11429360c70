//! A server that keeps its addresses and its folder across restarts.

use std::path::PathBuf;
use std::process::Output;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};
use tempfile::TempDir;

use crate::support::Raise;
use crate::support::server::{PASSWORD, Server, roundhouse, scratch, wait_until};

/// All that a replica must have alike.
const DUMP: &str = "
    local all = {}
    for _, row in box.space._space:pairs() do
        local space, indexes = box.space[row[1]], {}
        for id = 0, (space.temporary or space.name:startswith('_v') or space.name == '_sequence_data') and -1 or 4 do
            local rows = space.index[id] and space.index[id]:select() or {}
            for at, tuple in ipairs(rows) do rows[at] = require('msgpack').encode(tuple) end
            table.sort(rows)
            indexes[id + 1] = #rows .. ' ' .. require('digest').md5_hex(table.concat(rows))
        end
        all[#all + 1] = {space.name, indexes}
    end
    return all";

pub struct Node {
    pub folder: TempDir,
    /// A loopback address of its own, so that no other test takes its ports while it is down.
    pub host: String,
    pub cores: usize,
    pub options: Vec<String>,
    server: Option<Server>,
}

impl Node {
    /// `config` is its TOML file.
    pub fn new(cores: usize, config: &str) -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(1);
        let ([_, _, high, low], folder) = (std::process::id().to_be_bytes(), scratch());
        let host = format!("127.{}.{low}.{}", high | 128, COUNT.fetch_add(1, Ordering::Relaxed));
        let file = folder.path().join("config.toml");
        std::fs::write(&file, config).unwrap();
        let mut options = vec!["--config".into(), file.to_str().unwrap().into()];
        for (flag, port) in [("--listen", 13301), ("--scribe", 11463), ("--http", 13380)] {
            options.extend([flag.into(), format!("{host}:{port}")]);
        }
        Self { folder, host, cores, options, server: None }
    }

    pub fn with(mut self, options: &[&str]) -> Self {
        self.options.extend(options.iter().map(ToString::to_string));
        self
    }

    pub fn replica_of(self, leader: &Self) -> Self {
        self.with(&["--replica-of", &leader.address()])
    }

    pub fn address(&self) -> String {
        format!("{}:13301", self.host)
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn try_start(&mut self) -> Result<(), String> {
        let options = Vec::from_iter(self.options.iter().map(String::as_str));
        Server::try_start(&self.data(), self.cores, &options)
            .map(|server| self.server = Some(server))
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.try_start().unwrap();
    }

    #[track_caller]
    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        self.server.take().unwrap().kill();
    }

    pub fn stop(&mut self) {
        self.server.take().unwrap().stop();
    }

    /// It fails while the server starts over.
    pub fn try_eval(&self, lua: &str) -> Result<Value, ClientError> {
        let mut client = Client::connect_unix(&self.data().join("admin.sock"))?;
        Ok(client.eval(lua, &tuple![])?.pop().unwrap_or(Value::Nil))
    }

    #[track_caller]
    pub fn eval(&self, lua: &str) -> Value {
        self.try_eval(lua).unwrap()
    }

    pub fn command(&self, words: &[&str]) -> Output {
        roundhouse().args(words).arg("--data").arg(self.data()).output().unwrap()
    }

    /// Returns its error.
    #[track_caller]
    pub fn refuses(&self, words: &[&str]) -> String {
        let output = self.command(words);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// It is nil while the server starts over.
    pub fn status(&self) -> Value {
        let client = Client::connect_unix(&self.data().join("admin.sock"));
        let status = client.and_then(|mut client| client.call("roundhouse.status", &tuple![]));
        status.map_or(Value::Nil, |mut status| status.remove(0))
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, is_so: impl Fn(&Value) -> bool) {
        wait_until(what, || {
            is_so(&self.status()) || {
                std::thread::sleep(Duration::from_millis(20));
                false
            }
        });
    }

    /// Until this server has heard that it and as many others are in sync.
    #[track_caller]
    pub fn wait_in_sync(&self, count: u64) {
        self.wait_for("the set is whole", |status| {
            let is_working =
                status["role"] == "leader".into() || status["connected"] == true.into();
            is_working && status["in_sync"] == count.into()
        });
    }

    #[track_caller]
    pub fn wait_for_position_of(&self, leader: &Self) {
        self.wait_for("it has caught up", |status| {
            let theirs = leader.status();
            status["connected"] == true.into()
                && ["term", "position"].iter().all(|&it| status[it] == theirs[it])
        });
    }

    #[track_caller]
    pub fn assert_becomes_like(&self, leader: &Self) {
        self.wait_for_position_of(leader);
        assert_eq!(self.eval(DUMP), leader.eval(DUMP));
    }

    /// Calls `step` over and over on each of a few connections while `meanwhile` runs.
    pub fn under_load<T>(
        &self,
        step: impl Fn(&mut Client, u64) + Sync,
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        let (is_over, step, address) = (&AtomicBool::new(false), &step, &self.address());
        std::thread::scope(|scope| {
            let _stop = Raise(is_over);
            for first in 0..2 {
                scope.spawn(move || {
                    let mut client = Client::connect(address).unwrap();
                    client.login("admin", PASSWORD).unwrap();
                    for number in
                        (first..).step_by(2).take_while(|_| !is_over.load(Ordering::Relaxed))
                    {
                        step(&mut client, number);
                        std::thread::sleep(Duration::from_micros(300));
                    }
                });
            }
            meanwhile()
        })
    }
}

/// A leader with the space `s`, whose id is 512.
pub fn leader(cores: usize, config: &str) -> Node {
    let leader = Node::new(cores, config).started();
    leader.eval("box.schema.space.create('s'):create_index('primary')");
    leader
}
