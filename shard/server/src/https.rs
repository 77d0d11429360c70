//! A listener that hands the HTTP server connections whose TLS handshake is over.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::serve::Listener;
use roundhouse_io::tls::ServerTls;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
const HANDSHAKES_MAX: usize = 1024;

type Connection = (TlsStream<TcpStream>, SocketAddr);

pub struct Secure {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    handshakes: JoinSet<Option<Connection>>,
}

impl Secure {
    pub fn new(listener: TcpListener, tls: ServerTls) -> Self {
        Self { listener, acceptor: tls.into(), handshakes: JoinSet::new() }
    }
}

impl Listener for Secure {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> Connection {
        loop {
            let has_room = self.handshakes.len() < HANDSHAKES_MAX;
            tokio::select! {
                Some(ended) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = ended {
                        return connection;
                    }
                }
                (socket, peer) = Listener::accept(&mut self.listener), if has_room => {
                    let handshake = tokio::time::timeout(HANDSHAKE_TIME_MAX, self.acceptor.accept(socket));
                    self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, peer)) });
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
