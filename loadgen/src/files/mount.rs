//! A file system under test: a mount of a new bucket, or a folder on the bare disk.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::minio::USER;
use super::{Minio, Running, bare_command, wait_until};
use crate::disk::PageCache;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Roundhouse,
    S3fs,
    Rclone,
    Disk,
}

impl Kind {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub struct Mount<'a> {
    pub kind: Kind,
    pub point: PathBuf,
    minio: &'a Minio,
    command: Option<Command>,
    process: Option<Running>,
    bucket: (String, TempDir),
    folder: TempDir,
}

impl<'a> Mount<'a> {
    pub fn new(
        kind: Kind,
        roundhouse: &Path,
        minio: &'a Minio,
        scratch: &Path,
        meta: Option<&str>,
    ) -> Result<Self> {
        let (folder, bucket) = (TempDir::with_prefix_in("mount-", scratch)?, minio.new_bucket()?);
        let (home, name) = (folder.path(), &bucket.0);
        let point = home.join("point");
        fs::create_dir(&point)?;
        fs::set_permissions(home, PermissionsExt::from_mode(0o755))?;
        let mut command;
        match kind {
            Kind::Roundhouse => {
                command = bare_command(roundhouse, home);
                command.args([
                    "mount",
                    "point",
                    "--data",
                    "data",
                    "--bucket",
                    &format!("s3://{name}"),
                ]);
                command.envs(minio.variables());
                command.envs(meta.map(|url| ("ROUNDHOUSE_META", url)));
                // A search engine will not run as root.
                command.args(nix::unistd::geteuid().is_root().then_some("--allow-other"));
            }
            Kind::S3fs => {
                let (url, cache) = (&minio.endpoint, home.join("cache"));
                command = bare_command("s3fs", home);
                command.args([
                    name,
                    "point",
                    "-f",
                    "-o",
                    &format!("url={url},use_path_request_style"),
                ]);
                command.args(["-o", &format!("use_cache={}", cache.display())]);
                command.envs([("AWSACCESSKEYID", USER), ("AWSSECRETACCESSKEY", &minio.secret)]);
            }
            Kind::Rclone => {
                command = bare_command("rclone", home);
                command.args(["mount", &format!(":s3:{name}"), "point", "--s3-provider", "Minio"]);
                command.args(["--s3-endpoint", &minio.endpoint, "--s3-access-key-id", USER]);
                command.args([
                    "--vfs-cache-mode",
                    "full",
                    "--vfs-write-back",
                    "1s",
                    "--cache-dir",
                    "cache",
                ]);
                command.env("RCLONE_S3_SECRET_ACCESS_KEY", &minio.secret);
            }
            Kind::Disk => {
                return Ok(Self {
                    kind,
                    point,
                    minio,
                    command: None,
                    process: None,
                    bucket,
                    folder,
                });
            }
        }
        command.current_dir(home);
        let mut mount =
            Self { kind, point, minio, command: Some(command), process: None, bucket, folder };
        mount.start().map(|_| mount)
    }

    /// For the next start.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.command.as_mut().map(|command| command.env(name, value));
    }

    /// Runs `roundhouse fs` on the volume.
    pub fn run_fs(&self, words: &[&str]) -> Result<()> {
        let program = self.command.as_ref().context("nothing is mounted")?.get_program();
        let output = Command::new(program)
            .arg("fs")
            .args(words)
            .arg("--data")
            .arg(self.folder.path().join("data"))
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    pub fn cache_folder(&self) -> PathBuf {
        self.folder.path().join(if self.kind == Kind::Roundhouse {
            "data/volumes/default/cache"
        } else {
            "cache"
        })
    }

    /// Returns the seconds until the mount answers.
    pub fn start(&mut self) -> Result<f64> {
        let (start, home) = (Instant::now(), self.folder.path());
        let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
        let is_mounted = || {
            nix::sys::statvfs::statvfs(&self.point).is_ok()
                && device(&self.point).is_some_and(|it| Some(it) != device(home))
        };
        let log = home.join("log");
        self.process =
            self.command.as_mut().map(|it| Running::start(it, &log, is_mounted)).transpose()?;
        Ok(start.elapsed().as_secs_f64())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.process.take().map_or(Ok(()), Running::stop)
    }

    pub fn kill(&mut self) {
        if self.process.take().is_some() {
            // It fails if the program has unmounted itself.
            let _ = Command::new("fusermount3").args(["-u", "-z"]).arg(&self.point).output();
        }
    }

    /// Mounts again with nothing in memory, and with or without the cache on the disk.
    pub fn remount(&mut self, keeps_cache: bool) -> Result<()> {
        self.stop()?;
        if !keeps_cache && self.cache_folder().exists() {
            fs::remove_dir_all(self.cache_folder())?;
        }
        PageCache::Cold.prepare(self.folder.path())?;
        nix::unistd::sync();
        self.start().map(drop)
    }

    /// rclone uploads some time after `fsync` has returned.
    pub fn await_uploads(&self, bytes: u64) -> Result<()> {
        let is_stored =
            || Ok(self.kind == Kind::Disk || self.minio.stored_bytes(&self.bucket.0)? >= bytes);
        wait_until("the files are in the bucket", is_stored)
    }

    fn status(&self) -> Result<procfs::process::Status> {
        let process = self.process.as_ref().context("nothing is mounted")?;
        Ok(procfs::process::Process::new(process.0.id() as i32)?.status()?)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        Ok(self.status()?.vmrss.context("the mount has ended")? as f64 * 1024.0)
    }

    pub fn peak_resident_bytes(&self) -> Result<f64> {
        Ok(self.status()?.vmhwm.context("the mount has ended")? as f64 * 1024.0)
    }
}

impl Drop for Mount<'_> {
    fn drop(&mut self) {
        self.kill();
    }
}
