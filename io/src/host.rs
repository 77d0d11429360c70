//! Facts about the machine, and the calls on log files that the standard library lacks.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

/// The bytes used on the file system of `path`, and those plus what an ordinary user may add.
pub fn disk_use(path: &Path) -> io::Result<(u64, u64)> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    let used = disk.blocks().saturating_sub(disk.blocks_free());
    Ok((used * disk.fragment_size(), (used + disk.blocks_available()) * disk.fragment_size()))
}

/// Opens for reading, and does not hang if the name has become a pipe's.
pub fn open_promptly(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

/// Where the hole at the start of a file ends, or `None` if it is all hole.
pub fn first_data(file: &File) -> io::Result<Option<u64>> {
    match lseek(file, 0, Whence::SeekData) {
        Err(Errno::ENXIO) => Ok(None),
        found => Ok(Some(found? as u64)),
    }
}
