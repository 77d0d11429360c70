//! A folder of logs, a server, and an agent between them.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::mock::{Collector, Webhook};
use crate::server::{roundhouse, scratch, wait_until};

pub fn numbered(numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("line {number:06}")).collect()
}

pub fn text(numbers: Range<usize>) -> String {
    numbered(numbers).iter().map(|line| format!("{line}\n")).collect()
}

pub struct Site {
    pub collector: Collector,
    pub webhook: Webhook,
    pub options: Vec<String>,
    folder: TempDir,
    agent: Option<Child>,
}

impl Site {
    /// `options` are the patterns, and any flags that differ from the usual.
    pub fn new(options: &[&str]) -> Self {
        let (collector, webhook, folder) = (Collector::start(), Webhook::start(), scratch());
        fs::create_dir(folder.path().join("logs")).unwrap();
        let options = options.iter().map(|&option| option.into()).collect();
        Self { collector, webhook, options, folder, agent: None }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("logs").join(name)
    }

    pub fn open(&self, name: &str) -> File {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        File::options().create(true).append(true).open(self.path(name)).unwrap()
    }

    pub fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.open(name).write_all(bytes.as_ref()).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn copy_and_truncate(&self, from: &str, to: &str) {
        fs::copy(self.path(from), self.path(to)).unwrap();
        File::create(self.path(from)).unwrap();
    }

    pub fn gzip(&self, name: &str) {
        let packed = File::create(self.path(&format!("{name}.gz"))).unwrap();
        let mut encoder = flate2::write::GzEncoder::new(packed, flate2::Compression::fast());
        std::io::copy(&mut File::open(self.path(name)).unwrap(), &mut encoder).unwrap();
        encoder.finish().unwrap();
        self.remove(name);
    }

    pub fn command(&self) -> Command {
        let usual = [
            ["--to", &self.collector.address],
            ["--category", "app"],
            ["--state", "../state"],
            ["--rotate-wait", "500ms"],
            ["--flush-after", "500ms"],
            ["--alert-webhook", &self.webhook.url],
            ["--alert-delay", "300ms"],
        ];
        let is_given = |flag: &str| self.options.iter().any(|option| option == flag);
        let is_wanted = |flag| !(is_given(flag) || flag == "--category" && is_given("--config"));
        let mut command = roundhouse();
        command.arg("tail").args(&self.options).current_dir(self.path(""));
        command.args(usual.iter().filter(|[flag, _]| is_wanted(flag)).flatten());
        command.stderr(self.open("../agent.txt"));
        command
    }

    pub fn start(&mut self) {
        assert!(self.agent.replace(self.command().spawn().unwrap()).is_none());
    }

    /// Runs the agent until it has sent all there is.
    #[track_caller]
    pub fn run_once(&mut self) {
        self.agent = Some(self.command().arg("--once").spawn().unwrap());
        assert_eq!(self.wait(), Some(0));
    }

    pub fn pid(&self) -> u32 {
        self.agent.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    fn wait(&mut self) -> Option<i32> {
        wait_until("the agent exits", || {
            self.agent.as_mut().unwrap().try_wait().unwrap().is_some()
        });
        self.agent.take().unwrap().wait().unwrap().code()
    }

    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.wait(), Some(0));
    }

    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        assert_eq!(self.wait(), None, "the agent had ended already");
    }

    #[track_caller]
    pub fn await_count(&self, count: usize) {
        wait_until(&format!("{count} messages arrive"), || self.collector.count() >= count);
    }

    /// Waits for as many messages, then shows that not even a restart sends any more.
    #[track_caller]
    pub fn finish_with(&mut self, expected: &[impl AsRef<str>]) {
        if self.agent.is_some() {
            self.await_count(expected.len());
            self.stop();
        }
        self.run_once();
        self.run_once();
        let (found, expected) =
            (self.collector.texts(), Vec::from_iter(expected.iter().map(AsRef::as_ref)));
        let at =
            found.iter().zip(&expected).take_while(|(found, expected)| found == expected).count();
        assert_eq!(
            (found.get(at).map(|it| &**it), found.len()),
            (expected.get(at).copied(), expected.len()),
            "at {at}"
        );
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("../agent.txt")).unwrap_or_default()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(agent) = &mut self.agent {
            let _ = agent.kill();
            let _ = agent.wait();
        }
        if std::thread::panicking() {
            eprintln!(
                "{} messages arrived. The agent's log:\n{}",
                self.collector.count(),
                self.log()
            );
        }
    }
}
