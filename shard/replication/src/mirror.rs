//! A replica's copy of one lane: each batch is received, stored, acknowledged and then applied.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use futures::future::{Either, select, try_join3};
use roundhouse_formats::replication::{Kind, LaneId, Request};
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::Mark;
use roundhouse_io::folder::Setback;
use roundhouse_io::log::{Durability, Log, NoRoom};
use roundhouse_io::{Fault, yield_now};
use roundhouse_store::{Admitted, Core, Order};
use tokio::sync::watch;

use crate::Hub;
use crate::lane::{Lane, Lanes};
use crate::link::{Dialed, Link};
use crate::trouble::{Outcome, Trouble, refused, until};

/// Nothing more is received while this much waits to be applied, which slows the leader down.
const UNAPPLIED_BYTES_MAX: u64 = 32 << 20;
/// Applying yields to the core after this much.
const SLICE_BYTES: u64 = 64 << 10;

/// What the mirrors of one era share.
pub(crate) struct Task {
    pub hub: Arc<Hub>,
    pub source: String,
    pub lanes: Arc<Lanes>,
    pub order: Order,
    /// Set to have them all end.
    pub halt: watch::Sender<bool>,
}

enum Batch {
    Changes(Admitted),
    Messages(Vec<u8>),
}

impl Batch {
    fn payload(&self) -> &[u8] {
        match self {
            Self::Changes(batch) => &batch.payload,
            Self::Messages(payload) => payload,
        }
    }
}

struct Mirror<'a> {
    core: &'a Rc<Core>,
    task: &'a Task,
    id: LaneId,
    lane: &'a Lane,
    log: RefCell<Log>,
    received: Cell<u64>,
    /// Each with the offset at its end.
    unapplied: RefCell<VecDeque<(u64, Batch)>>,
    /// Where the log had synced which offsets, of those not applied yet.
    marks: RefCell<VecDeque<(u64, Mark)>>,
    has_stopped: Cell<bool>,
}

/// Copies a lane up to `end`, or until the task is halted. Whatever the outcome, all that was
/// stored is applied, and where its log ends is returned too.
pub(crate) async fn run(
    core: &Rc<Core>,
    task: &Task,
    id: LaneId,
    end: u64,
) -> Result<(Option<(LogId, Mark)>, Outcome), Fault> {
    let (folder, lane) = (task.hub.folder(id).clone(), &*task.lanes.by_id[&id]);
    let first_bytes = roundhouse_store::Settings::FIRST_SEGMENT_BYTES;
    let mut log = Log::new(core.io.clone(), folder, id.number, Durability::Synced, first_bytes);
    log.reopen(task.lanes.origin(id));
    let (unapplied, marks, has_stopped) = Default::default();
    let (log, received) = (log.into(), lane.synced().into());
    let mirror = Mirror { core, task, id, lane, log, received, unapplied, marks, has_stopped };
    let receiving = async {
        let mut halted = task.halt.subscribe();
        let outcome = match select(pin!(halted.wait_for(|it| *it)), pin!(mirror.receive(end))).await
        {
            Either::Left(_) => Ok(()),
            Either::Right((outcome, _)) => outcome,
        };
        if outcome.is_err() {
            task.halt.send_replace(true);
        }
        mirror.has_stopped.set(true);
        Ok(outcome)
    };
    let storing = poll_fn(|context| mirror.poll_store(context));
    let (outcome, (), ()) = try_join3(receiving, storing, mirror.apply()).await?;
    Ok((lane.end(), outcome))
}

impl Mirror<'_> {
    async fn receive(&self, end: u64) -> Outcome {
        let (hub, mut acknowledged) = (&self.task.hub, self.received.get());
        if acknowledged >= end {
            return Ok(());
        }
        let mut link = Link::dial(&self.core.io, &self.task.source, &hub.settings.login).await?;
        let (member, term) = (hub.own().id, self.task.lanes.term);
        link.send_record(&Request::Lane { member, term, lane: self.id, offset: acknowledged })
            .await?;
        while self.received.get() < end {
            let stored = until(|| Some(self.lane.synced()).filter(|&it| it > acknowledged));
            let next = match select(pin!(stored), pin!(self.next_payload(&mut link))).await {
                Either::Left((stored, _)) => Err(stored),
                Either::Right((payload, _)) => Ok(payload?),
            };
            match next {
                Ok(payload) => self.append(payload).await?,
                Err(stored) => {
                    link.send(Kind::Stored, &stored.to_le_bytes()).await?;
                    acknowledged = stored;
                }
            }
        }
        Ok(())
    }

    async fn next_payload(&self, link: &mut Link<Dialed>) -> Outcome<Vec<u8>> {
        let unapplied = || self.received.get() - self.lane.applied.load(Ordering::Relaxed);
        until(|| (unapplied() < UNAPPLIED_BYTES_MAX).then_some(())).await;
        Ok(link.receive(Kind::Bytes).await?.to_vec())
    }

    async fn append(&self, payload: Vec<u8>) -> Outcome {
        let (len, unfit) =
            (payload.len(), |it: roundhouse_formats::Error| Trouble::Refused(it.to_string()));
        let room = until(|| match self.log.borrow_mut().reserve(len) {
            Err(NoRoom::Busy) => None,
            Err(NoRoom::Full(cause)) => Some(refused(cause)),
            Ok(()) => Some(Ok(())),
        });
        let batch = if self.id.is_journal {
            room.await?;
            Batch::Messages(payload)
        } else {
            let mut batch = Admitted::parse(self.id.number, payload).map_err(unfit)?;
            poll_fn(|context| self.task.order.poll_admit(&mut batch, context))
                .await
                .map_err(unfit)?;
            room.await?;
            Batch::Changes(batch)
        };
        self.log.borrow_mut().append(len, |out| out.extend_from_slice(batch.payload()));
        self.received.update(|received| received + len as u64);
        self.unapplied.borrow_mut().push_back((self.received.get(), batch));
        Ok(())
    }

    fn poll_store(&self, context: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let log = &mut *self.log.borrow_mut();
        let is_at_rest = self.has_stopped.get() && log.shut(NoRoom::Busy);
        let written_bytes = log.written_bytes();
        if log.flush(context)?
            && let Some((id, mark)) = self.lane.end()
        {
            self.task.hub.folder(self.id).retention.mirrors().entry(id).or_default().synced =
                Some(mark);
            self.marks.borrow_mut().push_back((self.lane.synced(), mark));
        }
        if log.written_bytes() > written_bytes {
            self.count_towards_checkpoint(log.written_bytes() - written_bytes);
        }
        if is_at_rest { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn count_towards_checkpoint(&self, bytes: u64) {
        let (hub, io) = (self.task.hub.clone(), self.core.io.clone());
        if !self.id.is_journal {
            return self.core.spend_log_allowance(bytes);
        }
        let before = hub.mirrored_bytes.fetch_add(bytes, Ordering::Relaxed);
        if (before + 1..=before + bytes).contains(&hub.logs.mirrored_bytes_max()) {
            self.core.spawn(async move {
                match hub.logs.free_mirrors(&io).await {
                    Err(Setback::Fatal(fault)) => return Err(fault),
                    Err(fault) => tracing::warn!("the logs' checkpoint failed: {fault}"),
                    Ok(()) => {}
                }
                hub.mirrored_bytes.store(0, Ordering::Relaxed);
                Ok(())
            });
        }
    }

    async fn apply(&self) -> Result<(), Fault> {
        let (hub, mut yielded_at) = (&self.task.hub, self.received.get());
        loop {
            let next = until(|| {
                let mut unapplied = self.unapplied.borrow_mut();
                let next = unapplied.pop_front_if(|(end, _)| *end <= self.lane.synced());
                (next.is_some() || unapplied.is_empty() && self.has_stopped.get()).then_some(next)
            });
            let Some((end, batch)) = next.await else { return Ok(()) };
            let applied = match batch {
                Batch::Changes(batch) => {
                    self.core.apply(&self.task.order, batch).await.map_err(|it| it.to_string())
                }
                Batch::Messages(payload) => hub.logs.apply(payload).await,
            };
            applied.map_err(|cause| {
                Fault::Unusable(format!("cannot apply the leader's log: {cause}"))
            })?;
            self.lane.applied.store(end, Ordering::Relaxed);
            while let Some((_, mark)) = self.marks.borrow_mut().pop_front_if(|it| it.0 <= end) {
                let id = self.log.borrow().id();
                hub.folder(self.id).retention.mirrors().entry(id).or_default().applied = Some(mark);
            }
            if end - yielded_at >= SLICE_BYTES {
                yielded_at = end;
                yield_now().await;
            }
        }
    }
}
