//! An ext4 file system in an image file.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::server::{assert_succeeds, scratch, wait_until};

/// Makes `image` an empty file system of `bytes`.
pub fn format(image: &Path, bytes: u64) {
    std::fs::File::create(image).unwrap().set_len(bytes).unwrap();
    let options = ["-q", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0"];
    assert_succeeds(Command::new("mkfs.ext4").args(options).arg(image).output().unwrap());
}

/// Unmounted when dropped, which also frees its loop device.
pub struct Mounted(TempDir);

impl Mounted {
    pub fn new(image: &Path) -> Self {
        let point = scratch();
        let mut mount = Command::new("mount");
        assert_succeeds(
            mount.args(["-t", "ext4", "-o", "loop"]).args([image, point.path()]).output().unwrap(),
        );
        Self(point)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // A ring can hold the files of a dead process for a moment.
        wait_until("the file system is unmounted", || {
            Command::new("umount").arg(self.0.path()).output().unwrap().status.success()
        });
    }
}
