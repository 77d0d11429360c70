//! One core of the store: its state, its turn, and how its tasks reach other cores.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use foldhash::HashMap;
use futures::channel::oneshot;
use futures::future::join_all;
use futures::lock::Mutex as AsyncMutex;
use roundhouse_cores::{Mailbox, Tasks};
use roundhouse_io::{Fault, Io};

use crate::client::{Client, Replies, Requests};
use crate::fronts::ItemCounts;
use crate::journal::SpaceLog;
use crate::lease::Lease;
use crate::meters::Meters;
use crate::placement::Place;
use crate::stalled::Stalled;
use crate::upkeep::Upkeep;
use crate::{Catalog, Seat, Shared, Summons};

/// The core that owns the schema, and the only one that borrows spaces.
pub(crate) const FIRST: usize = 0;

pub(crate) enum Message {
    Requests(Requests),
    Replies(Arc<Client>, Replies),
    Summons(Summons),
    Run(Box<dyn FnOnce(&Rc<Core>) + Send>),
    /// Something that the receiver may be waiting for has happened.
    Nudge,
}

/// Never borrowed across an await.
pub(crate) struct State {
    pub catalog: Arc<Catalog>,
    pub places: HashMap<u32, Place>,
    pub log: SpaceLog,
    pub stalled: Stalled,
    /// The spaces that the first core has borrowed.
    pub leases: HashMap<u32, Lease>,
    /// The spaces that a fiber has touched and may have changed, while it waits without yielding.
    pub reserved: Vec<u32>,
    /// Replies that saw a change not yet committed, with its position.
    pub held: VecDeque<(u64, Arc<Client>, Replies)>,
    pub upkeep: Upkeep,
    pub scratch: Vec<u8>,
    /// Where other protocols put a key or a tuple together.
    pub draft: Vec<u8>,
    pub requests_served: u64,
}

pub struct Core {
    pub io: Io,
    pub shared: Arc<Shared>,
    pub(crate) state: RefCell<State>,
    pub(crate) mailbox: Mailbox<Message>,
    /// Replies for this core's own sessions.
    arrived: RefCell<Vec<(usize, Replies)>>,
    pub(crate) summoned: RefCell<VecDeque<Summons>>,
    tasks: Tasks<Fault>,
    waker: OnceCell<Waker>,
    turn_began: Cell<Duration>,
    pub(crate) meters: RefCell<Meters>,
    pub(crate) item_counts: ItemCounts<Cell<u64>>,
    pub(crate) slice_max: Cell<Duration>,
    pub(crate) snapshot_interval: Cell<Option<Duration>>,
    /// Both are used on the first core only. Take `checkpoint_lock` first.
    pub(crate) checkpoint_lock: AsyncMutex<()>,
    pub(crate) schema_lock: AsyncMutex<()>,
}

impl Core {
    pub fn new(seat: Seat, io: Io) -> Rc<Self> {
        let (shared, mailbox) = (seat.shared, seat.address.open());
        let state = State {
            catalog: Arc::new(Catalog::builtin(&shared)),
            places: HashMap::default(),
            log: SpaceLog::new(&io, &shared, mailbox.core()),
            stalled: Stalled::default(),
            leases: HashMap::default(),
            reserved: Vec::new(),
            held: VecDeque::new(),
            upkeep: Upkeep::default(),
            scratch: Vec::new(),
            draft: Vec::new(),
            requests_served: 0,
        };
        let core = Rc::new(Self {
            io,
            snapshot_interval: shared.settings.snapshot_interval.into(),
            shared,
            state: RefCell::new(state),
            mailbox,
            arrived: RefCell::default(),
            summoned: RefCell::default(),
            tasks: Tasks::default(),
            waker: OnceCell::new(),
            turn_began: Cell::default(),
            meters: RefCell::default(),
            item_counts: Default::default(),
            slice_max: Cell::default(),
            checkpoint_lock: AsyncMutex::new(()),
            schema_lock: AsyncMutex::new(()),
        });
        core.spawn(core.clone().remove_tuples());
        core
    }

    #[inline]
    pub fn id(&self) -> usize {
        self.mailbox.core()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.state.borrow().catalog.clone()
    }

    #[inline]
    pub fn schema_version(&self) -> u32 {
        self.state.borrow().catalog.version
    }

    #[inline]
    pub fn turn_began(&self) -> Duration {
        self.turn_began.get()
    }

    /// Starts a turn: takes in what the disk and the other cores have done. After an error here or
    /// in [`end_turn`](Self::end_turn) the process must stop.
    pub fn begin_turn(self: &Rc<Self>, context: &mut Context<'_>) -> Result<(), Fault> {
        self.waker.get_or_init(|| context.waker().clone());
        self.turn_began.set(self.io.now());
        self.shared.limits.clock.set(self.io.wall_time());
        if self.state.borrow_mut().log.writer.poll(context)? {
            self.release_held();
        }
        self.retry_stalled();
        self.mailbox.receive(context, |message| match message {
            Message::Requests(requests) => self.serve_parcel(requests),
            Message::Replies(client, replies) => {
                self.arrived.borrow_mut().push((client.session, replies))
            }
            Message::Summons(summons) => self.summon(summons),
            Message::Run(run) => {
                run(self);
                self.wake();
            }
            Message::Nudge => self.wake(),
        });
        Ok(())
    }

    /// Ends a turn: gives background work its slice, commits the turn's writes as one batch, and
    /// posts its messages.
    pub fn end_turn(self: &Rc<Self>, context: &mut Context<'_>) -> Result<(), Fault> {
        self.tasks.poll(context)?;
        self.keep_up();
        if self.state.borrow_mut().log.writer.flush(context)? {
            self.release_held();
            self.wake();
        }
        self.fail_held_if_stalled();
        self.report_log_growth();
        self.mailbox.flush(context);
        if self.tasks.has_new() || !self.arrived.borrow().is_empty() {
            self.wake();
        }
        self.meters.borrow_mut().note_turn(self.io.now() - self.turn_began());
        Ok(())
    }

    /// Asks for another turn.
    pub fn wake(&self) {
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
    }

    /// Swaps out the replies for this core's sessions, by session number. They count as answered.
    pub fn take_replies(&self, empty: &mut Vec<(usize, Replies)>) {
        std::mem::swap(&mut *self.arrived.borrow_mut(), empty);
        if !empty.is_empty() {
            let (now, meters) = (self.io.now(), &mut *self.meters.borrow_mut());
            empty.iter().for_each(|(_, replies)| meters.note_answered(&replies.tally, now));
        }
    }

    /// Notes that `bytes` of a client's replies have left, which may let its requests go on.
    pub fn replies_sent(&self, client: &Client, bytes: usize) {
        if client.remove_backlog(bytes) {
            self.nudge_all();
        }
    }

    /// Notes that `bytes` of a client's replies cannot leave before the one with this `number`.
    /// They count as its backlog, which must not keep that one from being made.
    #[inline]
    pub fn replies_parked(&self, client: &Client, bytes: usize, number: u32) {
        if client.set_awaited(bytes, number) {
            self.nudge_all();
        }
    }

    fn nudge_all(&self) {
        (0..self.mailbox.cores()).for_each(|core| self.mailbox.send(core, Message::Nudge));
    }

    /// Sends a client replies that saw nothing uncommitted.
    pub fn reply(&self, client: &Arc<Client>, replies: Replies) {
        client.add_backlog(replies.bytes());
        self.deliver(client, replies);
    }

    pub(crate) fn deliver(&self, client: &Arc<Client>, replies: Replies) {
        if client.core == self.id() {
            self.arrived.borrow_mut().push((client.session, replies));
        } else {
            self.mailbox.send(client.core, Message::Replies(client.clone(), replies));
        }
    }

    /// Sends a client replies once the log has committed `position`.
    pub(crate) fn hold(
        &self,
        state: &mut State,
        position: u64,
        client: &Arc<Client>,
        replies: Replies,
    ) {
        if state.log.writer.committed().covers(position) {
            return self.reply(client, replies);
        }
        client.add_backlog(replies.bytes());
        let at = state.held.partition_point(|(earlier, ..)| *earlier <= position);
        state.held.insert(at, (position, client.clone(), replies));
    }

    fn release_held(&self) {
        let state = &mut *self.state.borrow_mut();
        let committed = state.log.writer.committed();
        while let Some((_, client, replies)) =
            state.held.pop_front_if(|(position, ..)| committed.covers(*position))
        {
            self.deliver(&client, replies);
        }
    }

    /// Runs a background task. Its error stops the process.
    pub fn spawn(&self, task: impl Future<Output = Result<(), Fault>> + 'static) {
        self.tasks.spawn(task);
    }

    /// Drops the tasks, which hold the core alive.
    pub fn abandon(&self) {
        self.tasks.clear();
    }

    /// Runs `run` on a core, after the messages sent to it before.
    pub fn run_on(&self, core: usize, run: impl FnOnce(&Rc<Self>) + Send + 'static) {
        self.mailbox.send(core, Message::Run(Box::new(run)));
    }

    /// Runs `task` on a core. Its result comes back after the messages that it sent here.
    pub async fn call<T: Send + 'static>(
        &self,
        core: usize,
        task: impl AsyncFnOnce(Rc<Self>) -> T + Send + 'static,
    ) -> T {
        let (caller, (sender, receiver)) = (self.id(), oneshot::channel());
        self.run_on(core, move |core| {
            let there = core.clone();
            core.spawn(async move {
                let result = task(there.clone()).await;
                there.run_on(caller, move |_| drop(sender.send(result)));
                Ok(())
            });
        });
        match receiver.await {
            Ok(result) => result,
            // That core has failed, and the process is ending.
            Err(oneshot::Canceled) => std::future::pending().await,
        }
    }

    /// Runs `task` on every core at once.
    pub async fn call_all<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(Rc<Self>) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        join_all((0..self.mailbox.cores()).map(|core| self.call(core, task.clone()))).await
    }

    /// Waits, in a task, for something in this core's state. It is checked on every turn.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_fn(|_| check(&mut self.state.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Waits until the log has room for `bytes`, or is known to be full.
    pub(crate) async fn log_room(&self, bytes: usize) -> roundhouse_formats::Result<()> {
        self.until(|state| state.log.try_reserve(bytes)).await
    }

    /// Waits until the log is synced through `position`, whatever the durability setting.
    pub(crate) async fn durable(&self, position: u64) {
        self.until(|state| state.log.writer.make_durable(position).then_some(())).await;
    }

    /// Runs one slice of background work, and keeps track of the longest.
    pub fn slice<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = self.io.cpu_time();
        let result = work();
        self.slice_max.set(self.slice_max.get().max(self.io.cpu_time().saturating_sub(start)));
        result
    }
}
