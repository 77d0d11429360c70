//! Forwarding to other servers. A core's categories share one connection for each list of servers,
//! and each has at most one call under way on it.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use futures::channel::oneshot;
use roundhouse_formats::scribe::{Entry, LogCall, NetworkStore, Origin, Verdict};
use roundhouse_io::scribe::Client;
use roundhouse_io::{Fault, Io};
use tokio::sync::mpsc;

use super::{Job, LANE_BYTES, Lane};
use crate::Collector;

const CALL_BYTES_MAX: usize = 2 << 20;
/// What a call counts for at least, which bounds their number.
const CALL_BYTES_MIN: usize = 64 << 10;
const CALLS_MAX: usize = LANE_BYTES / CALL_BYTES_MIN;

/// With no call, it only asks for a connection.
type Order = (Option<Vec<u8>>, oneshot::Sender<Result<(), String>>);

pub(super) struct Servers {
    pub lane: Lane,
    pub is_quiet: bool,
    pub detour: Rc<RefCell<Option<String>>>,
    orders: mpsc::Sender<Order>,
    is_up: Cell<bool>,
}

impl Servers {
    async fn order(&self, call: Option<Vec<u8>>) -> Result<(), String> {
        let (answer, answered) = oneshot::channel();
        drop(self.orders.send((call, answer)).await);
        let done = answered.await.expect("the connection's task outlives its users");
        self.is_up.set(done.is_ok());
        done
    }
}

impl Collector {
    pub(super) fn servers(&self, store: &NetworkStore) -> Rc<Servers> {
        let known: &RefCell<Vec<_>> = &self.following.servers;
        if let Some((_, servers)) = known.borrow().iter().find(|(other, _)| other == store) {
            return servers.clone();
        }
        let mut addresses = store.servers.clone();
        let name = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(", ");
        if store.is_shuffled {
            fastrand::Rng::with_seed(self.shared.life as u64).shuffle(&mut addresses);
        }
        let (orders, ordered) = mpsc::channel(CALLS_MAX);
        let (client, detour) =
            (Client::new(self.io.clone(), addresses, store.timeout), Rc::default());
        self.spawn(serve_orders(client, ordered, Rc::clone(&detour)));
        let (lane, is_quiet) = (Lane::new(name), store.is_quiet);
        let servers = Rc::new(Servers { lane, is_quiet, detour, orders, is_up: false.into() });
        known.borrow_mut().push((store.clone(), servers.clone()));
        servers
    }
}

/// Sends all the calls that are waiting, then takes all their replies.
async fn serve_orders(
    mut client: Client<Io>,
    mut ordered: mpsc::Receiver<Order>,
    detour: Rc<RefCell<Option<String>>>,
) -> Result<(), Fault> {
    let mut round = Vec::new();
    while ordered.recv_many(&mut round, CALLS_MAX).await > 0 {
        let mut verdicts = Vec::new();
        let exchanged: io::Result<()> = async {
            client.connect().await?;
            let calls = || round.iter().filter_map(|(call, _)| call.as_ref());
            for call in calls() {
                client.send(call).await?;
            }
            for _ in calls() {
                verdicts.push(client.receive().await?);
            }
            Ok(())
        }
        .await;
        let (server, mut verdicts) = (client.server(), verdicts.into_iter());
        detour
            .replace(client.avoided().map(|it| format!("{it} fails, and messages go to {server}")));
        for (call, answer) in round.drain(..) {
            drop(answer.send(match call.and_then(|_| verdicts.next()) {
                Some(Verdict::Ok) => Ok(()),
                Some(Verdict::TryLater) => Err(format!("{server} answers TRY_LATER")),
                Some(Verdict::Refused(cause)) => Err(format!("{server} refuses a call: {cause}")),
                None => exchanged.as_ref().map_err(ToString::to_string).copied(),
            }));
        }
    }
    Ok(())
}

impl Job<'_> {
    pub(super) async fn forward(&mut self, servers: &Servers) -> Result<(), String> {
        let bytes = self.backlog_bytes().clamp(CALL_BYTES_MIN, CALL_BYTES_MAX);
        let _turn = servers.lane.enter(bytes).await;
        // A batch is not worth reading while no server answers.
        if !servers.is_up.get() {
            servers.order(None).await?;
        }
        let (life, life_end) = {
            let lives = &self.category.state.borrow().standing.lives;
            let later = lives.partition_point(|life| life.first <= self.cursor.position.offset);
            let id = later.checked_sub(1).map_or(self.collector.shared.life, |at| lives[at].id);
            (id, lives.get(later).map_or(u64::MAX, |next| next.first))
        };
        // Two stores of a category may lead to one server, which must take both.
        let origin = Origin { producer: Some(life ^ u128::from(self.cursor.key)), follows: false };
        let mut call =
            LogCall::reusing(Vec::with_capacity(self.backlog_bytes().min(bytes) / 8 * 9), origin);
        let end = self.gather(life_end, bytes, |offset, message| {
            call.push(Entry { category: &self.category.name, message, number: offset + 1 });
            call.bytes() < bytes
        });
        let (end, count) = (end.await?, call.count());
        if count > 0 {
            servers.order(Some(call.finish())).await?;
        }
        self.category.state.borrow_mut().counters.sent += count as u64;
        self.record(end, None).await
    }
}
