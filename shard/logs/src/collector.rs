//! One core of the collector: its journal, its categories, its tasks and its turn.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, UNIX_EPOCH};

use foldhash::HashMap;
use futures::channel::oneshot;
use futures::future::{LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use roundhouse_cores::Mailbox;
use roundhouse_formats::scribe::{Stores, Verdict};
use roundhouse_formats::stored::category::CategoryState;
use roundhouse_formats::stored::journal::Note;
use roundhouse_formats::stored::messages::Position;
use roundhouse_io::log::{Durability, Log, NoRoom};
use roundhouse_io::plain::PlainFiles;
use roundhouse_io::{Fault, Io, yield_now};
use tokio::sync::{Notify, mpsc};

use crate::category::Category;
use crate::checkpoint::Checkpoints;
use crate::follow::Following;
use crate::handle::{Logs, Seat};
use crate::intake::Intake;
use crate::room::Room;
use crate::segments::Segments;
use crate::settings::{Shared, weight};
use crate::status::Overall;
use crate::tail::Pool;

/// While every turn brings this much, a batch waits to grow, which saves syncs.
const BULK_TURN_BYTES: usize = 8 << 10;
const BULK_BATCH_BYTES: usize = 768 << 10;
/// A walk over all categories yields this often.
const CATEGORIES_PER_SLICE: usize = 64;

pub(crate) type Errand = Box<dyn FnOnce(&Rc<Collector>) + Send>;
type Task = LocalBoxFuture<'static, Result<(), Fault>>;

/// What happens once a journal batch is committed.
pub(crate) enum Sequel {
    /// Readers and stores may see the category up to here.
    Show(Rc<Category>, Position),
    /// With a category whose stores the answer may wait a little for.
    Answer(oneshot::Sender<Verdict>, Option<Rc<Category>>),
}

/// The collector's own waker, so that a turn with nothing for it costs one load.
struct Bell {
    is_rung: AtomicBool,
    core: OnceLock<Waker>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_rung.store(true, Ordering::SeqCst);
        self.core.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

pub struct Collector {
    pub(crate) io: Io,
    pub(crate) files: Rc<dyn PlainFiles>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) stores: RefCell<Arc<Stores>>,
    mailbox: Mailbox<Errand>,
    door: RefCell<mpsc::Receiver<Errand>>,
    tasks: RefCell<FuturesUnordered<Task>>,
    spawned: RefCell<Vec<Task>>,
    bell: Arc<Bell>,

    pub(crate) journal: RefCell<Log>,
    /// Rung when the journal has done anything, and so may have room.
    pub(crate) journal_moved: Notify,
    unflushed_bytes: Cell<usize>,
    sequels: RefCell<VecDeque<(u64, Sequel)>>,

    pub(crate) by_name: RefCell<HashMap<Box<[u8]>, Rc<Category>>>,
    /// In the order of their making. None is ever removed.
    pub(crate) categories: RefCell<Vec<Rc<Category>>>,
    pub(crate) category_made: Notify,
    pub(crate) pool: Rc<Pool>,

    pub(crate) intake: RefCell<Intake>,
    pub(crate) segments: Segments,
    pub(crate) following: Following,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) room: Room,
    pub(crate) overall: RefCell<Overall>,
}

impl Collector {
    pub fn new(seat: Seat, io: Io, files: Rc<dyn PlainFiles>) -> Rc<Self> {
        let Seat { shared, address, door, checkpoint_bytes } = seat;
        let (mailbox, settings) = (address.open(), &shared.settings);
        let number = crate::recovery::seat_number(mailbox.core(), settings.cores);
        // The largest segment is 128 times the first.
        let first_segment_bytes = (checkpoint_bytes / 2048).clamp(64 << 10, 512 << 10);
        let first_segment_bytes = first_segment_bytes.next_multiple_of(64 << 10);
        let folder = shared.folder.clone();
        let journal = Log::new(io.clone(), folder, number, Durability::Synced, first_segment_bytes);
        Rc::new(Self {
            io,
            files,
            stores: Arc::new(settings.config.stores.clone()).into(),
            mailbox,
            door: door.into(),
            tasks: RefCell::default(),
            spawned: RefCell::default(),
            bell: Arc::new(Bell { is_rung: true.into(), core: OnceLock::new() }),
            journal: journal.into(),
            journal_moved: Notify::new(),
            unflushed_bytes: Cell::new(0),
            sequels: RefCell::default(),
            by_name: RefCell::default(),
            categories: RefCell::default(),
            category_made: Notify::new(),
            pool: Pool::new(settings.block_bytes),
            intake: RefCell::default(),
            segments: Segments::new(settings),
            following: Following::default(),
            checkpoints: Checkpoints::new(checkpoint_bytes),
            room: Room::default(),
            overall: RefCell::default(),
            shared,
        })
    }

    pub fn id(&self) -> usize {
        self.mailbox.core()
    }

    pub fn logs(&self) -> Logs {
        Logs(self.shared.clone())
    }

    /// Whether a turn is due. When that changes, the context of the first turn is woken.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.bell.is_rung.load(Ordering::SeqCst)
    }

    /// Journals about `budget_bytes` of waiting messages, and gives each task that is ready a
    /// slice. After an error the process must stop.
    pub fn turn(
        self: &Rc<Self>,
        context: &mut Context<'_>,
        budget_bytes: usize,
    ) -> Result<(), Fault> {
        self.bell.core.get_or_init(|| context.waker().clone());
        self.bell.is_rung.swap(false, Ordering::SeqCst);
        let waker = self.bell.clone().into();
        let context = &mut Context::from_waker(&waker);
        if self.journal.borrow_mut().poll(context)? {
            self.run_sequels();
        }
        self.mailbox.receive(context, |errand| errand(self));
        while let Poll::Ready(Some(errand)) = { self.door.borrow_mut().poll_recv(context) } {
            errand(self);
        }
        {
            let mut tasks = self.tasks.borrow_mut();
            tasks.extend(self.spawned.borrow_mut().drain(..));
            while let Poll::Ready(Some(ended)) = tasks.poll_next_unpin(context) {
                ended?;
            }
        }
        let admitted = self.admit(budget_bytes);
        let unflushed = self.unflushed_bytes.get() + admitted;
        if admitted >= BULK_TURN_BYTES && unflushed < BULK_BATCH_BYTES {
            self.unflushed_bytes.set(unflushed);
            self.wake();
        } else {
            self.unflushed_bytes.set(0);
            if self.journal.borrow_mut().flush(context)? {
                self.run_sequels();
            }
        }
        self.mailbox.flush(context);
        Ok(())
    }

    pub(crate) fn wake(&self) {
        self.bell.wake_by_ref();
    }

    /// An error from the task stops the process.
    pub(crate) fn spawn(&self, task: impl Future<Output = Result<(), Fault>> + 'static) {
        self.spawned.borrow_mut().push(task.boxed_local());
        self.wake();
    }

    /// Drops the tasks, which hold the collector alive.
    pub fn abandon(&self) {
        drop((self.tasks.take(), self.spawned.take()));
    }

    /// Errands for one core run in the order given. Those for this one run at once.
    pub(crate) fn run_on(
        self: &Rc<Self>,
        core: usize,
        errand: impl FnOnce(&Rc<Self>) + Send + 'static,
    ) {
        if core == self.id() { errand(self) } else { self.mailbox.send(core, Box::new(errand)) }
    }

    /// In milliseconds since 1970.
    pub(crate) fn time(&self) -> u64 {
        self.files.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }

    /// Waits for `event`, but no longer than `time`.
    pub(crate) async fn at_most(&self, time: Duration, event: impl Future) {
        select(std::pin::pin!(event), self.io.sleep(time)).await;
    }

    pub(crate) fn find(&self, name: &[u8]) -> Option<Rc<Category>> {
        self.by_name.borrow().get(name).cloned()
    }

    pub(crate) fn add_category(&self, stored: CategoryState) -> Rc<Category> {
        self.shared.category_weight.fetch_add(weight(&stored.name), Ordering::Relaxed);
        let category = Category::new(stored, self.pool.clone());
        self.by_name.borrow_mut().insert(category.name.clone(), category.clone());
        self.categories.borrow_mut().push(category.clone());
        self.category_made.notify_waiters();
        category
    }

    /// Visits every category, in slices, those that are made meanwhile included.
    pub(crate) async fn each_category(&self, mut visit: impl AsyncFnMut(&Rc<Category>)) {
        for at in 0.. {
            let Some(category) = self.categories.borrow().get(at).cloned() else { return };
            visit(&category).await;
            if at % CATEGORIES_PER_SLICE == CATEGORIES_PER_SLICE - 1 {
                yield_now().await;
            }
        }
    }

    /// Runs `sequel` once all that has been journaled so far is committed.
    pub(crate) fn after_commit(self: &Rc<Self>, sequel: Sequel) {
        let journal = self.journal.borrow();
        let (position, committed) = (journal.last_position(), journal.committed());
        drop(journal);
        match committed.covers(position) {
            true => self.run_sequel(sequel),
            false => self.sequels.borrow_mut().push_back((position, sequel)),
        }
    }

    pub(crate) async fn committed(self: &Rc<Self>) {
        let (answer, answered) = oneshot::channel();
        self.after_commit(Sequel::Answer(answer, None));
        answered.await.expect("a sequel outlives its tasks");
    }

    fn run_sequels(self: &Rc<Self>) {
        let journal = self.journal.borrow();
        let (committed, written_bytes) = (journal.committed(), journal.written_bytes());
        drop(journal);
        let next = || self.sequels.borrow_mut().pop_front_if(|(at, _)| committed.covers(*at));
        while let Some((_, sequel)) = next() {
            self.run_sequel(sequel);
        }
        self.checkpoints.note_journaled(written_bytes);
        self.journal_moved.notify_waiters();
    }

    fn run_sequel(self: &Rc<Self>, sequel: Sequel) {
        match sequel {
            Sequel::Show(category, end) => {
                category.state.borrow_mut().committed = end;
                category.grown.notify_waiters();
                self.start_followers(&category);
            }
            Sequel::Answer(answer, Some(category)) => self.answer_in_step(answer, category),
            Sequel::Answer(answer, None) => drop(answer.send(Verdict::Ok)),
        }
    }

    /// Journals a note and applies it.
    pub(crate) fn try_note(&self, category: &Category, note: &Note) -> Result<(), NoRoom> {
        let (record, mut journal) = (note.encode(&category.name), self.journal.borrow_mut());
        journal.reserve(record.len())?;
        journal.append(record.len(), |out| out.extend_from_slice(&record));
        category.state.borrow_mut().apply(note.clone());
        Ok(())
    }

    /// Repeats `attempt` until the journal has room for it, or cannot grow.
    pub(crate) async fn with_room(
        &self,
        mut attempt: impl FnMut() -> Result<(), NoRoom>,
    ) -> Result<(), String> {
        loop {
            match attempt() {
                Ok(()) => return Ok(()),
                Err(NoRoom::Busy) => self.journal_moved.notified().await,
                Err(NoRoom::Full(cause)) => return Err(cause),
            }
        }
    }

    /// Ends once the note is committed.
    pub(crate) async fn note(
        self: &Rc<Self>,
        category: &Category,
        note: Note,
    ) -> Result<(), String> {
        self.with_room(|| self.try_note(category, &note)).await?;
        self.committed().await;
        Ok(())
    }
}
