//! The kernel's end of a FUSE mount. `fusermount3` makes it, so that any user can.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use crate::socket::{Interest, Socket, off_core};
use crate::{Io, Op};

const HELPER: &str = "fusermount3";

pub enum Arrival {
    Request(usize),
    Nothing,
    Unmounted,
}

pub struct Device {
    file: std::fs::File,
    /// The same descriptor, in the form that the ring waits on.
    watched: Rc<Socket>,
}

fn run_helper(command: &mut Command) -> io::Result<()> {
    let output = command.output().map_err(|error| {
        io::Error::other(format!("cannot run {HELPER}, which is in the package fuse3: {error}"))
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ");
    if output.status.success() { Ok(()) } else { Err(io::Error::other(complaint)) }
}

/// Takes the mount out of sight. The kernel ends it once no file in it is open.
pub fn unmount(point: &Path) -> io::Result<()> {
    run_helper(Command::new(HELPER).args(["-u", "-z", "--"]).arg(point))
}

/// Clears what a killed process left mounted at `point`.
pub fn unmount_dead(point: &Path) -> io::Result<()> {
    // The second is the answer if the process is still dying.
    while let Err(Errno::ENOTCONN | Errno::ECONNABORTED) = nix::sys::statvfs::statvfs(point) {
        unmount(point)?;
    }
    Ok(())
}

/// Has the kernel write out the mapped pages that it holds for the mount.
pub fn write_out(point: &Path) -> io::Result<()> {
    Ok(nix::unistd::syncfs(std::fs::File::open(point)?)?)
}

/// A fatal signal of any kind shows as a pending SIGKILL on each of a process's threads.
pub fn is_being_killed(thread: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let pending = status.lines().find_map(|line| line.strip_prefix("SigPnd:"));
    pending
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 << (nix::libc::SIGKILL - 1) != 0)
}

impl Device {
    #[allow(unsafe_code)]
    pub fn mount(point: &Path, options: &str) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        run_helper(
            Command::new(HELPER)
                .args(["-o", options, "--"])
                .arg(point)
                .env("_FUSE_COMMFD", "0")
                .stdin(Stdio::from(OwnedFd::from(theirs))),
        )?;
        let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
        let mut parts = [IoSliceMut::new(&mut byte)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(ours.as_raw_fd(), &mut parts, Some(&mut space), flags)?;
        let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
            return Err(io::Error::other(format!("{HELPER} did not hand over the device")));
        };
        // SAFETY: the descriptor has just been received, so nothing else owns it.
        let device = unsafe { OwnedFd::from_raw_fd(descriptors[0]) };
        fcntl(&device, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { watched: Rc::new(device.try_clone()?.into()), file: device.into() })
    }

    pub fn readable(&self, io: &Io) -> Op<()> {
        io.ready(self.watched.clone(), Interest::Read)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Arrival> {
        match (&self.file).read(buffer) {
            Ok(len) => Ok(Arrival::Request(len)),
            Err(error) => match error.raw_os_error().map(Errno::from_raw) {
                Some(Errno::EAGAIN | Errno::EINTR | Errno::ENOENT) => Ok(Arrival::Nothing),
                Some(Errno::ENODEV | Errno::ECONNABORTED) => Ok(Arrival::Unmounted),
                _ => Err(error),
            },
        }
    }

    /// Sends one message. It fails if no one waits for it any more.
    pub fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        (&self.file).write_vectored(parts).map(drop)
    }

    /// Sends messages from another thread, since the kernel may first need a request answered.
    pub async fn notify(&self, messages: Vec<Vec<u8>>) -> io::Result<()> {
        let mut file = self.file.try_clone()?;
        // One about an inode that the kernel does not hold fails, which is as good.
        let send = move || {
            messages.iter().for_each(|message| drop(file.write(message)));
            Ok(())
        };
        off_core(send).await
    }
}
