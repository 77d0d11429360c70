//! Receiving UDP datagrams, many to a system call.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, setsockopt, sockopt,
};

const DATAGRAM_BYTES_MAX: usize = 64 << 10;
const BATCH: usize = 64;
/// The kernel cuts this down to `net.core.rmem_max`, except for a privileged process.
const SOCKET_BYTES: usize = 16 << 20;

pub struct Receiver {
    socket: UdpSocket,
    buffers: Vec<u8>,
}

impl Receiver {
    pub fn bind(address: &str) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BYTES)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BYTES))?;
        setsockopt(&socket, sockopt::RxqOvfl, &1)?;
        Ok(Self { socket, buffers: vec![0; BATCH * DATAGRAM_BYTES_MAX] })
    }

    /// Waits for at least one. Returns how many the kernel has dropped so far, if it says.
    pub fn receive(&mut self, mut each: impl FnMut(IpAddr, &[u8])) -> io::Result<Option<u32>> {
        let mut headers =
            MultiHeaders::<SockaddrStorage>::preallocate(BATCH, Some(nix::cmsg_space!(u32)));
        let mut slices = Vec::from_iter(
            self.buffers.chunks_mut(DATAGRAM_BYTES_MAX).map(|it| [IoSliceMut::new(it)]),
        );
        let (socket, mut dropped) = (self.socket.as_raw_fd(), None);
        for datagram in recvmmsg(socket, &mut headers, &mut slices, MsgFlags::MSG_WAITFORONE, None)?
        {
            if let Some(ControlMessageOwned::RxqOvfl(count)) = datagram.cmsgs()?.next() {
                dropped = Some(count);
            }
            let peer = datagram.address.and_then(|peer| {
                let old = peer.as_sockaddr_in().map(|peer| IpAddr::from(peer.ip()));
                old.or(peer.as_sockaddr_in6().map(|peer| peer.ip().into()))
            });
            if let Some((peer, bytes)) = peer.zip(datagram.iovs().next()) {
                each(peer, bytes);
            }
        }
        Ok(dropped)
    }
}
