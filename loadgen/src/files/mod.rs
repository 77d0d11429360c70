//! What the file workloads run on: an object store, mounts of it, and a search engine.

mod minio;
mod mount;
mod search;
pub mod synthetic;

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use self::minio::Minio;
pub use self::mount::{Kind, Mount};
pub use self::search::SearchNode;
use crate::interrupt;

const PATIENCE: Duration = Duration::from_secs(180);

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

fn http() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().into()
}

/// A command that sees none of the user's settings for clouds and proxies.
fn bare_command(program: impl AsRef<std::ffi::OsStr>, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", home);
    command
}

/// Killed when dropped.
struct Running(Child);

impl Running {
    /// Starts a program, and waits until it `is_ready`.
    fn start(
        command: &mut Command,
        log: &Path,
        mut is_ready: impl FnMut() -> bool,
    ) -> Result<Self> {
        let (name, output) =
            (command.get_program().display().to_string(), std::fs::File::create(log)?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let child = command.spawn().with_context(|| format!("cannot run `{name}`: install it"))?;
        let (mut running, start) = (Self(child), Instant::now());
        while !is_ready() {
            if running.0.try_wait()?.is_some() || start.elapsed() > PATIENCE {
                let log = std::fs::read_to_string(log).unwrap_or_default();
                bail!("{name} did not start: {}", log.lines().last().unwrap_or_default());
            }
            interrupt::sleep(Duration::from_millis(2).max(start.elapsed() / 100))?;
        }
        Ok(running)
    }

    fn stop(mut self) -> Result<()> {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM)?;
        wait_until("a program stops", || Ok(self.0.try_wait()?.is_some()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn wait_until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        interrupt::sleep(Duration::from_millis(20))?;
    }
    Ok(())
}
