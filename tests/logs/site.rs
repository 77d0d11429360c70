//! A folder with a configuration, and a Scribe address that stays the same through restarts.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Output;
use std::sync::atomic::{AtomicU8, Ordering};

use tempfile::TempDir;

use crate::support::scribe::files_in;
use crate::support::server::{Server, roundhouse, scratch};

pub struct Site {
    folder: TempDir,
    flag: &'static str,
    pub address: String,
}

impl Site {
    /// `$OUT` stands for a folder of this site.
    pub fn with_scribe_conf(text: &str) -> Self {
        Self::new("--scribe-conf", text)
    }

    pub fn with_toml(text: &str) -> Self {
        Self::new("--config", text)
    }

    fn new(flag: &'static str, text: &str) -> Self {
        // On a loopback address of its own, nothing else takes the port while the server is down.
        static SITES: AtomicU8 = AtomicU8::new(1);
        let (process, site) = (std::process::id(), SITES.fetch_add(1, Ordering::Relaxed));
        let host = format!("127.{}.{}.{site}", 1 + process / 256 % 250, process % 256);
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
        let site = Self { folder: scratch(), flag, address };
        site.configure(text);
        site
    }

    pub fn configure(&self, text: &str) {
        let text = text.replace("$OUT", self.out("").to_str().unwrap().trim_end_matches('/'));
        fs::write(self.path("config"), text).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn out(&self, name: &str) -> PathBuf {
        self.path("out").join(name)
    }

    pub fn try_start(&self, cores: usize) -> Result<Server, String> {
        let config = self.path("config");
        let config = [self.flag, config.to_str().unwrap()];
        let ports = ["--scribe", &self.address, "--http", "127.0.0.1:0"];
        Server::try_start(&self.path("data"), cores, &[&config[..], &ports].concat())
    }

    #[track_caller]
    pub fn start(&self, cores: usize) -> Server {
        self.try_start(cores).unwrap()
    }

    pub fn try_log(&self, arguments: &[&str]) -> Output {
        let mut command = roundhouse();
        command.arg("log").args(arguments).arg("--data").arg(self.path("data")).output().unwrap()
    }

    /// What `roundhouse log` prints.
    #[track_caller]
    pub fn log(&self, arguments: &[&str]) -> String {
        let output = self.try_log(arguments);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into()
    }

    #[track_caller]
    pub fn text(&self, name: &str) -> String {
        String::from_utf8(fs::read(self.out(name)).unwrap()).unwrap()
    }

    /// All the files of a folder, one after another.
    pub fn all_text(&self, folder: &str) -> String {
        String::from_utf8(files_in(&self.out(folder)).concat()).unwrap()
    }
}

/// A `scribe.conf` written on one line, with a space for each line end.
pub fn conf(words: &str) -> String {
    words.split_whitespace().flat_map(|word| [word, "\n"]).collect()
}

/// Lines of about 100 bytes that hardly shrink.
pub fn noise(seed: u64, count: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let line = |at| format!("{at} {}", String::from_iter((0..96).map(|_| random.alphanumeric())));
    (0..count).map(line).collect()
}

pub fn as_bytes(lines: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    lines.iter().map(|line| line.as_ref().into()).collect()
}
