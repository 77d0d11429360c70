//! The sockets that all cores accept on. A program may change IPROTO's at any time.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, ensure};
use roundhouse_cores::Mailbox;
use roundhouse_formats::config::{Address, Networks};
use roundhouse_io::listener;
use roundhouse_io::tls::ServerTls;
use roundhouse_spaces::schema::ids;

use crate::inputs::Datagrams;
use crate::network::{Control, Entrance, Guests};
use crate::{FrontPort, LogPort};

pub struct Bound {
    /// As it was asked for. One that programs cannot change has none.
    wanted: Option<Address>,
    actual: Address,
    socket: OwnedFd,
    entrance: Entrance,
    /// The number that the cores know it by, once they accept on it.
    pub number: Option<usize>,
}

impl Bound {
    fn new((socket, actual): (OwnedFd, Address)) -> Self {
        Self {
            wanted: None,
            actual,
            socket,
            entrance: Entrance { guests: Guests::Iproto(ids::GUEST), tls: None },
            number: None,
        }
    }

    /// Frees the address, even while a core still holds a copy of the socket.
    pub fn close(self) {
        listener::unbind(&self.socket, &self.actual);
    }
}

#[derive(Default)]
pub struct Listeners {
    bound: Vec<Bound>,
    numbered: usize,
}

pub fn bind(address: &Address) -> anyhow::Result<(OwnedFd, Address)> {
    listener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

/// `bound` is the address that the socket of a protocol with no login has.
fn check_reach(name: &str, allow: &Networks, bound: &Address) -> anyhow::Result<()> {
    let ip = bound.to_string().parse().map(|it: std::net::SocketAddr| it.ip());
    ensure!(
        !allow.is_empty() || ip.ok().is_none_or(|ip| ip.is_loopback()),
        "{name} has no login, so it listens on {bound} only with --allow and the senders' networks"
    );
    if allow.is_empty() {
        tracing::info!(
            "remote senders cannot connect to {name}: give --allow their networks, and listen beyond loopback"
        );
    }
    Ok(())
}

impl Listeners {
    /// Binds those that are not bound yet.
    pub fn add(&mut self, addresses: &[Address]) -> anyhow::Result<()> {
        let mut kept = Vec::from_iter(self.bound.iter().filter_map(|bound| bound.wanted.clone()));
        for address in addresses {
            // Port 0 may be asked for more than once.
            if let Some(at) = kept.iter().position(|wanted| wanted == address) {
                kept.remove(at);
                continue;
            }
            self.bound.push(Bound { wanted: Some(address.clone()), ..Bound::new(bind(address)?) });
        }
        Ok(())
    }

    pub fn add_secure(&mut self, address: &Address, tls: &ServerTls) -> anyhow::Result<()> {
        let entrance = Entrance { guests: Guests::Iproto(ids::GUEST), tls: Some(tls.clone()) };
        self.bound.push(Bound { entrance, ..Bound::new(bind(address)?) });
        Ok(())
    }

    /// Returns its UDP side, if it has one.
    pub fn add_log_port(&mut self, port: &LogPort) -> anyhow::Result<Option<Datagrams>> {
        let bound = Bound::new(bind(&port.address)?);
        check_reach(port.name, &port.allow, &bound.actual)?;
        let datagrams = match (&port.datagrams, &bound.actual) {
            (Some(input), Address::Tcp(address)) => Some(
                Datagrams::bind(address, input.clone(), port.allow.clone())
                    .with_context(|| format!("cannot listen on {address} for UDP"))?,
            ),
            _ => None,
        };
        let entrance =
            Entrance { guests: Guests::Logs(port.clone().into()), tls: port.tls.clone() };
        self.bound.push(Bound { entrance, ..bound });
        Ok(datagrams)
    }

    pub fn add_front(&mut self, port: &FrontPort) -> anyhow::Result<()> {
        let bound = Bound::new(bind(&port.address)?);
        check_reach(port.front.name(), &port.allow, &bound.actual)?;
        let entrance = Entrance { guests: Guests::Front(port.clone().into()), tls: None };
        self.bound.push(Bound { entrance, ..bound });
        Ok(())
    }

    pub fn add_owners(&mut self, path: &Path) -> anyhow::Result<()> {
        let socket = listener::bind_private(path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        let bound = Bound::new((socket, Address::Unix(path.into())));
        self.bound.push(Bound {
            entrance: Entrance { guests: Guests::Iproto(ids::ADMIN), tls: None },
            ..bound
        });
        Ok(())
    }

    /// Takes out those that are not among `addresses`.
    pub fn take_others(&mut self, addresses: &[Address]) -> Vec<Bound> {
        let is_other = |bound: &mut Bound| {
            bound.wanted.as_ref().is_some_and(|wanted| !addresses.contains(wanted))
        };
        self.bound.extract_if(.., is_other).collect()
    }

    /// Has every core accept on the sockets that are new.
    pub fn hand_out(&mut self, control: &Mailbox<Control>) -> std::io::Result<()> {
        for bound in self.bound.iter_mut().filter(|bound| bound.number.is_none()) {
            let copies = (0..control.cores()).map(|_| bound.socket.try_clone());
            for (core, socket) in copies.collect::<Result<Vec<_>, _>>()?.into_iter().enumerate() {
                control.send(core, Control::Listen(socket, bound.entrance.clone()));
            }
            bound.number = Some(self.numbered);
            self.numbered += 1;
        }
        Ok(())
    }

    /// Each with the name of its protocol.
    pub fn without_login(&self) -> impl Iterator<Item = (&'static str, &Address)> {
        let bound = self.bound.iter();
        bound.filter_map(|bound| Some((bound.entrance.guests.without_login()?.0, &bound.actual)))
    }

    /// Those that anyone may connect to, with TLS or without.
    pub fn addresses(&self, is_secure: bool) -> Vec<Address> {
        let public = self.bound.iter().filter(|bound| {
            matches!(bound.entrance.guests, Guests::Iproto(ids::GUEST))
                && bound.entrance.tls.is_some() == is_secure
        });
        public.map(|bound| bound.actual.clone()).collect()
    }
}
