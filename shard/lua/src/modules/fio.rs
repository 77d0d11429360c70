//! `fio`. A failed call returns nil and a `SystemError`, and sets `errno`.

use std::ffi::{CStr, OsStr, c_int};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::{Group, User};
use roundhouse_formats::Code;
use roundhouse_formats::error::Details;

use super::system::describe;
use crate::state::Module;
use crate::{Native, Outcome, Stack, error};

pub const MODULE: Module = Module {
    name: c"fio",
    source: include_str!("fio.lua"),
    exports: |stack| {
        stack.set_natives(ON_PATHS);
        stack.set_natives(ON_FILES);
        let flags = OFlag::all().iter_names().map(|(name, flag)| (name, flag.bits() as u32));
        let aliases = [
            ("O_RDONLY", 0),
            ("O_RDWR", 2),
            ("O_WRONLY", 1),
            ("O_SYNC", OFlag::O_SYNC.bits() as u32),
        ];
        set_constants(stack, c"flag", flags.chain(aliases));
        let bits = [
            "S_IXOTH", "S_IWOTH", "S_IROTH", "S_IXGRP", "S_IWGRP", "S_IRGRP", "S_IXUSR", "S_IWUSR",
            "S_IRUSR",
        ];
        let groups = [("S_IRWXO", 0o7), ("S_IRWXG", 0o70), ("S_IRWXU", 0o700)];
        set_constants(
            stack,
            c"mode",
            bits.into_iter().zip((0..).map(|bit| 1 << bit)).chain(groups),
        );
    },
};

const ON_PATHS: &[(&CStr, Native)] = &[
    (c"open", |s| {
        let flags = OFlag::from_bits_retain(s.number_argument(2)? as c_int) | OFlag::O_CLOEXEC;
        let opened = nix::fcntl::open(path(s, 1)?, flags, mode(s, 3)?);
        finish(s, opened, |fd| s.push_number(fd.into_raw_fd().into()))
    }),
    (c"stat", |s| finish(s, fs::metadata(path(s, 1)?), |stat| push_stat(s, &stat))),
    (c"lstat", |s| finish(s, fs::symlink_metadata(path(s, 1)?), |stat| push_stat(s, &stat))),
    (c"mkdir", |s| done(s, nix::unistd::mkdir(path(s, 1)?, mode(s, 2)?))),
    (c"rmdir", |s| done(s, fs::remove_dir(path(s, 1)?))),
    (c"rmtree", |s| done(s, fs::remove_dir_all(path(s, 1)?))),
    (c"unlink", |s| done(s, fs::remove_file(path(s, 1)?))),
    (c"rename", |s| done(s, fs::rename(path(s, 1)?, path(s, 2)?))),
    (c"link", |s| done(s, fs::hard_link(path(s, 1)?, path(s, 2)?))),
    (c"symlink", |s| done(s, std::os::unix::fs::symlink(path(s, 1)?, path(s, 2)?))),
    (c"copyfile", |s| done(s, fs::copy(path(s, 1)?, path(s, 2)?))),
    (c"chdir", |s| done(s, std::env::set_current_dir(path(s, 1)?))),
    (c"truncate", |s| {
        done(s, nix::unistd::truncate(path(s, 1)?, s.number(2).unwrap_or(0.0) as i64))
    }),
    (c"chmod", |s| {
        done(s, fs::set_permissions(path(s, 1)?, Permissions::from_mode(mode(s, 2)?.bits())))
    }),
    (c"chown", change_owner),
    (c"utime", set_times),
    (c"umask", |s| s.return_number(nix::sys::stat::umask(mode(s, 1)?).bits())),
    (c"readlink", |s| finish(s, fs::read_link(path(s, 1)?), |target| push_path(s, target))),
    (c"cwd", |s| finish(s, std::env::current_dir(), |folder| push_path(s, folder))),
    (c"tempdir", |s| finish(s, tempfile::tempdir(), |folder| push_path(s, folder.keep()))),
    (c"listdir", |s| {
        let names = fs::read_dir(path(s, 1)?)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        finish(s, names, |names: Vec<_>| push_paths(s, names))
    }),
    (c"glob", |s| {
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let found = glob::glob_with(&path(s, 1)?.to_string_lossy(), options);
        push_paths(s, found.map_err(|error| error.to_string())?.flatten());
        Ok(1)
    }),
];

/// These take a descriptor first.
const ON_FILES: &[(&CStr, Native)] = &[
    (c"close", |s| done(s, nix::unistd::close(ManuallyDrop::into_inner(file(s)?)))),
    (c"fstat", |s| finish(s, file(s)?.metadata(), |stat| push_stat(s, &stat))),
    (c"fsync", |s| done(s, file(s)?.sync_all())),
    (c"fdatasync", |s| done(s, file(s)?.sync_data())),
    (c"ftruncate", |s| done(s, file(s)?.set_len(s.number(2).unwrap_or(0.0) as u64))),
    (c"write", |s| done(s, file(s)?.write_all(s.bytes_argument(2)?))),
    (c"pwrite", |s| {
        done(s, file(s)?.write_all_at(s.bytes_argument(2)?, s.number_argument(3)? as u64))
    }),
    (c"read", |s| {
        let (file, mut bytes) = (file(s)?, Vec::new());
        let read =
            (&*file).take(s.number(2).map_or(u64::MAX, |len| len as u64)).read_to_end(&mut bytes);
        finish(s, read, |_| s.push_bytes(bytes))
    }),
    (c"seek", |s| {
        let offset = s.number_argument(2)? as i64;
        let target = match s.number_argument(3)? as u8 {
            0 => SeekFrom::Start(offset as u64),
            1 => SeekFrom::Current(offset),
            _ => SeekFrom::End(offset),
        };
        finish(s, file(s)?.seek(target), |position| s.push_number(position as f64))
    }),
];

fn set_constants<'a>(stack: Stack, name: &CStr, constants: impl Iterator<Item = (&'a str, u32)>) {
    stack.push_table(0, 0);
    for (name, value) in constants {
        stack.push_bytes(name);
        stack.push_number(value.into());
        stack.raw_set(-3);
    }
    stack.set_field(-2, name);
}

fn path<'a>(stack: Stack, at: c_int) -> Outcome<&'a Path> {
    stack.bytes_argument(at).map(|bytes| Path::new(OsStr::from_bytes(bytes)))
}

fn mode(stack: Stack, at: c_int) -> Outcome<Mode> {
    Ok(Mode::from_bits_truncate(stack.number_argument(at)? as u32))
}

fn file(stack: Stack) -> Outcome<ManuallyDrop<File>> {
    let descriptor = stack.number(1).filter(|number| *number >= 0.0).ok_or("the file is closed")?;
    // SAFETY: the shim passes only a descriptor that its handle owns and has not closed.
    Ok(ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor as c_int) }))
}

fn finish<T>(
    stack: Stack,
    result: Result<T, impl Into<io::Error>>,
    push: impl FnOnce(T),
) -> Outcome {
    let Err(failure) = result.map(push).map_err(Into::<io::Error>::into) else { return Ok(1) };
    let errno = failure.raw_os_error().unwrap_or(Errno::EINVAL as i32);
    let details = Details {
        code: Code(0),
        message: format!("fio: {}", describe(&failure)),
        class: Some("SystemError".into()),
        errno: errno as u32,
        ..Details::default()
    };
    stack.push_nil();
    error::push(stack, &details.into());
    Errno::set_raw(errno);
    Ok(2)
}

fn done<T>(stack: Stack, result: Result<T, impl Into<io::Error>>) -> Outcome {
    finish(stack, result, |_| stack.push_bool(true))
}

fn push_path(stack: Stack, path: impl AsRef<OsStr>) {
    stack.push_bytes(path.as_ref().as_bytes());
}

fn push_paths(stack: Stack, paths: impl IntoIterator<Item: AsRef<OsStr>>) {
    stack.push_table(0, 0);
    for (item, path) in (1..).zip(paths) {
        push_path(stack, path);
        stack.set_item(-2, item);
    }
}

fn push_stat(stack: Stack, stat: &Metadata) {
    let time = |seconds, nanos| seconds as f64 + nanos as f64 / 1e9;
    stack.push_table(0, 13);
    stack.set_number(c"dev", stat.dev() as f64);
    stack.set_number(c"inode", stat.ino() as f64);
    stack.set_number(c"mode", stat.mode());
    stack.set_number(c"nlink", stat.nlink() as f64);
    stack.set_number(c"uid", stat.uid());
    stack.set_number(c"gid", stat.gid());
    stack.set_number(c"rdev", stat.rdev() as f64);
    stack.set_number(c"size", stat.size() as f64);
    stack.set_number(c"blksize", stat.blksize() as f64);
    stack.set_number(c"blocks", stat.blocks() as f64);
    stack.set_number(c"atime", time(stat.atime(), stat.atime_nsec()));
    stack.set_number(c"mtime", time(stat.mtime(), stat.mtime_nsec()));
    stack.set_number(c"ctime", time(stat.ctime(), stat.ctime_nsec()));
}

/// The owner and the group are each a number, a name or nil.
fn change_owner(stack: Stack) -> Outcome {
    let id = |at, look_up: fn(&str) -> Option<u32>| match stack.text(at) {
        Some(name) => look_up(&name).map(Some).ok_or(format!("there is no user or group '{name}'")),
        None => Ok(stack.number(at).map(|id| id as i64 as u32)),
    };
    let user = id(2, |name| Some(User::from_name(name).ok()??.uid.as_raw()))?;
    let group = id(3, |name| Some(Group::from_name(name).ok()??.gid.as_raw()))?;
    done(stack, std::os::unix::fs::chown(path(stack, 1)?, user, group))
}

fn set_times(stack: Stack) -> Outcome {
    let time = |at| {
        let elapsed = Duration::try_from_secs_f64(stack.number(at)?).ok()?;
        SystemTime::UNIX_EPOCH.checked_add(elapsed)
    };
    let accessed = time(2).unwrap_or_else(SystemTime::now);
    let times =
        fs::FileTimes::new().set_accessed(accessed).set_modified(time(3).unwrap_or(accessed));
    done(stack, File::open(path(stack, 1)?).and_then(|file| file.set_times(times)))
}
