//! The whole server as roots of a simulated machine, with channels in place of sockets.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::channel::oneshot;
use futures::{FutureExt, StreamExt};
use roundhouse_formats::iproto::greeting::GREETING_BYTES;
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::split_frame;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{At, Fault};
use roundhouse_lua::runtime::Runtime;
use roundhouse_server::{Front, Shard, Wire};
use roundhouse_store::{Core, Seat, Settings, Shared};

use crate::lua;
use crate::support::schema::ADMIN;

/// Shorter than the server's idle timers, so that they cannot make up for a lost wake-up.
const SILENCE_MAX: Duration = Duration::from_millis(450);

/// Something for a core to do in its next turn.
type Event = Box<dyn FnOnce(&mut Shard, &mut Pipes)>;

#[derive(Default)]
struct Pipes(BTreeMap<usize, UnboundedSender<Vec<u8>>>);

impl Wire for Pipes {
    fn send(&mut self, session: usize, bytes: Vec<u8>) {
        let _ = self.0[&session].unbounded_send(bytes);
    }

    /// The clients here have little under way, so no input piles up.
    fn set_paused(&mut self, _: usize, _: bool) {}

    fn close(&mut self, session: usize) {
        self.0.remove(&session);
    }
}

/// A core's tasks keep it alive, so they have to be dropped for it.
struct Running(Shard);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.core.abandon();
    }
}

async fn run_core(
    machine: &Machine,
    seat: Seat,
    lua: Option<&OnceCell<&'static Runtime>>,
    mut events: UnboundedReceiver<Event>,
) -> Result<(), Fault> {
    let (core, mut pipes) = (Core::new(seat, machine.io()), Pipes::default());
    let mut running = Running(match lua.filter(|_| core.id() == 0) {
        Some(slot) => {
            let (shard, lua) = lua::first_shard(core.clone());
            slot.get_or_init(|| lua);
            shard
        }
        None => Shard::new(core.clone()),
    });
    poll_fn(|context| {
        core.begin_turn(context)?;
        while let Poll::Ready(Some(event)) = events.poll_next_unpin(context) {
            event(&mut running.0, &mut pipes);
        }
        running.0.deliver(&mut pipes);
        core.end_turn(context)?;
        Poll::Pending
    })
    .await
}

pub struct Process<'a> {
    machine: &'a Machine,
    cores: Vec<UnboundedSender<Event>>,
    sessions: Cell<usize>,
}

impl Process<'_> {
    /// Starts a server and, once it has recovered, `clients`. The run ends when they do.
    pub fn run(
        machine: &Machine,
        plan: Plan,
        settings: Settings,
        clients: impl AsyncFnOnce(&Process<'_>),
    ) -> Stop<Fault> {
        Self::run_with(machine, plan, settings, None, clients)
    }

    /// As [`run`](Self::run), with Lua. Each such run leaks its state and a thread.
    pub fn run_with_lua(
        machine: &Machine,
        plan: Plan,
        settings: Settings,
        clients: impl AsyncFnOnce(&Process<'_>),
    ) -> Stop<Fault> {
        Self::run_with(machine, plan, settings, Some(&OnceCell::new()), clients)
    }

    fn run_with(
        machine: &Machine,
        plan: Plan,
        settings: Settings,
        lua: Option<&OnceCell<&'static Runtime>>,
        clients: impl AsyncFnOnce(&Process<'_>),
    ) -> Stop<Fault> {
        let (cores, inboxes): (_, Vec<_>) = (0..settings.cores).map(|_| unbounded()).unzip();
        let (ushers, seats): (Vec<_>, Vec<_>) = inboxes.iter().map(|_| oneshot::channel()).unzip();
        let process = Process { machine, cores, sessions: Cell::new(0) };
        let main = async {
            let io = machine.io();
            io.make_dir(&settings.data).await.at("create", &settings.data)?;
            let shared = Shared::open(&io, settings).await?;
            ushers.into_iter().zip(shared.seats()).for_each(|(usher, seat)| drop(usher.send(seat)));
            process
                .on_first_core(async |core| {
                    core.start(&Default::default(), || Ok("unused".into())).await
                })
                .await;
            if let Some(lua) = lua.and_then(OnceCell::get) {
                lua::configure(lua).await;
            }
            clients(&process).await;
            Ok(())
        };
        // A root that ends with `None` has ended the process in good order.
        let main = main.map(|result: Result<(), Fault>| Err(result.err())).boxed_local();
        let cores = seats.into_iter().zip(inboxes).map(|(seat, events)| {
            async move { run_core(machine, seat.await.unwrap(), lua, events).await.map_err(Some) }
                .boxed_local()
        });
        match machine.run(plan, cores.chain([main]).collect()) {
            Stop::Failed(None) | Stop::Finished => Stop::Finished,
            Stop::Failed(Some(fault)) => Stop::Failed(fault),
            Stop::Interrupted => Stop::Interrupted,
            Stop::Hung(roots) => Stop::Hung(roots),
        }
    }

    /// A fault ends the run.
    pub async fn on_first_core(
        &self,
        task: impl AsyncFnOnce(Rc<Core>) -> Result<(), Fault> + 'static,
    ) {
        let (done, finished) = oneshot::channel();
        post(&self.cores[0], |shard, _| {
            let core = shard.core.clone();
            shard.core.spawn(async { task(core).await.map(|()| done.send(()).unwrap()) });
        });
        finished.await.unwrap();
    }

    /// Connections are dealt to the cores in turn, and are logged in as `admin`.
    pub fn connect(&self) -> Connection<'_> {
        self.open(None)
    }

    pub fn connect_to(&self, front: Front) -> Connection<'_> {
        Connection { taken: 0, ..self.open(Some(front)) }
    }

    fn open(&self, front: Option<Front>) -> Connection<'_> {
        let session = self.sessions.replace(self.sessions.get() + 1);
        let (core, (pipe, output)) = (&self.cores[session % self.cores.len()], unbounded());
        post(core, move |shard, pipes| {
            pipes.0.insert(session, pipe);
            match &front {
                Some(front) => shard.open_front(session, front, pipes),
                None => shard.open(session, ADMIN, pipes),
            }
        });
        let (buffer, taken) = (Vec::new(), GREETING_BYTES);
        Connection { machine: self.machine, core, session, output, buffer, taken }
    }
}

fn post(core: &UnboundedSender<Event>, event: impl FnOnce(&mut Shard, &mut Pipes) + 'static) {
    assert!(core.unbounded_send(Box::new(event)).is_ok(), "cores outlive their clients");
}

pub struct Connection<'a> {
    machine: &'a Machine,
    core: &'a UnboundedSender<Event>,
    session: usize,
    output: UnboundedReceiver<Vec<u8>>,
    buffer: Vec<u8>,
    /// How much of `buffer` has been read.
    taken: usize,
}

impl Connection<'_> {
    /// The bytes arrive in two pieces, split anywhere.
    pub fn send(&self, frames: &[u8]) {
        let (first, second) =
            frames.split_at(self.machine.io().random() as usize % (frames.len() + 1));
        for piece in [first, second].into_iter().filter(|piece| !piece.is_empty()) {
            let (session, piece) = (self.session, piece.to_vec());
            post(self.core, move |shard, pipes| shard.received(session, &piece, pipes));
        }
    }

    pub async fn receive(&mut self) -> Reply<'_> {
        let start = self.machine.now();
        while self.buffer.get(self.taken..).is_none_or(|rest| split_frame(rest).unwrap().is_none())
        {
            assert!(self.read().await, "the server closed session {}", self.session);
        }
        assert!(self.machine.now() - start < SILENCE_MAX, "a reply waited for a timer");
        let (frame, rest) = split_frame(&self.buffer[self.taken..]).unwrap().unwrap();
        self.taken = self.buffer.len() - rest.len();
        Reply::decode(frame).unwrap()
    }

    pub async fn take(&mut self, count: usize) -> Vec<u8> {
        let start = self.machine.now();
        while self.buffer.len() < self.taken + count {
            assert!(self.read().await, "the server closed session {}", self.session);
        }
        assert!(self.machine.now() - start < SILENCE_MAX, "a reply waited for a timer");
        self.taken += count;
        self.buffer[self.taken - count..self.taken].into()
    }

    /// Ends the input, and returns all that the server sends until it closes the connection.
    pub async fn finish(mut self) -> Vec<u8> {
        let session = self.session;
        post(self.core, move |shard, pipes| shard.end(session, pipes));
        while self.read().await {}
        self.buffer.split_off(self.taken)
    }

    /// Returns false once the server has closed the connection.
    async fn read(&mut self) -> bool {
        let Some(bytes) = self.output.next().await else { return false };
        let (session, len) = (self.session, bytes.len());
        post(self.core, move |shard, pipes| shard.sent(session, len, pipes));
        self.buffer.extend(bytes);
        true
    }

    pub async fn exchange(&mut self, frame: &[u8]) -> Reply<'_> {
        self.send(frame);
        self.receive().await
    }
}
