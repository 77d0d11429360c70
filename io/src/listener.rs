//! Opening the sockets that clients connect to.

use std::io;
use std::net::ToSocketAddrs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use roundhouse_formats::config::Address;
use socket2::{Domain, SockAddr, Socket, Type};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 65535;

/// Listens, and also returns the address, with the port that was chosen if it was 0.
pub fn bind(address: &Address) -> io::Result<(OwnedFd, Address)> {
    match address {
        Address::Tcp(host_and_port) => patiently(|| bind_tcp(host_and_port)),
        Address::Unix(path) => Ok((patiently(|| bind_unix(path, None))?, address.clone())),
    }
}

/// Listens on a Unix socket that only this user can open.
pub fn bind_private(path: &Path) -> io::Result<OwnedFd> {
    patiently(|| bind_unix(path, Some(0o600)))
}

/// Frees a listener's address at once, whoever else holds the socket.
pub fn unbind(socket: &OwnedFd, address: &Address) {
    // Either fails only if it has been done already.
    let _ = socket2::SockRef::from(socket).shutdown(std::net::Shutdown::Read);
    if let Address::Unix(path) = address {
        let _ = std::fs::remove_file(path);
    }
}

/// `None` for a Unix socket. A peer that is gone already counts as one from nowhere.
pub fn peer_ip(socket: &OwnedFd) -> Option<std::net::IpAddr> {
    match socket2::SockRef::from(socket).peer_addr() {
        Ok(peer) => peer.as_socket().map(|peer| peer.ip()),
        Err(_) => Some(std::net::Ipv4Addr::UNSPECIFIED.into()),
    }
}

/// A ring can hold the listener of a dead process for a moment.
fn patiently<T>(bind: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..100 {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(5))
            }
            bound => return bound,
        }
    }
    bind()
}

fn bind_tcp(host_and_port: &str) -> io::Result<(OwnedFd, Address)> {
    let wanted = host_and_port.to_socket_addrs()?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(wanted), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these two.
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.bind(&wanted.into())?;
    socket.listen(BACKLOG)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(wanted);
    Ok((socket.into(), Address::Tcp(bound.to_string())))
}

fn bind_unix(path: &Path, mode: Option<u32>) -> io::Result<OwnedFd> {
    // An empty file is how `mktemp` reserves a name.
    let holds_nothing = path
        .symlink_metadata()
        .is_ok_and(|found| found.file_type().is_socket() || found.is_file() && found.len() == 0);
    if holds_nothing
        && connect_unix(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    by_short_path(path, |short| socket.bind(&SockAddr::unix(short)?))?;
    // No one can connect before `listen`.
    mode.map_or(Ok(()), |mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode)))?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    by_short_path(path, |short| UnixStream::connect(short))
}

/// A socket's address holds 107 bytes, which a data folder's path may exceed.
fn by_short_path<T>(path: &Path, using: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(dir), Some(name)) if path.as_os_str().len() > 107 => {
            let dir = std::fs::File::open(dir)?;
            using(&Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name))
        }
        _ => using(path),
    }
}
