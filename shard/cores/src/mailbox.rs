//! Batched messages between cores.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Waker};

use crossbeam_queue::ArrayQueue;

/// How many turns' batches from each sender a core's ring has room for.
const BATCHES_PER_SENDER: usize = 16;

struct Inbox<M> {
    batches: ArrayQueue<Vec<M>>,
    waker: OnceLock<Waker>,
}

/// One core's place among the others, to be moved to its thread and opened there.
pub struct Address<M> {
    core: usize,
    inboxes: Arc<[Inbox<M>]>,
}

impl<M> Address<M> {
    pub fn for_cores(count: usize) -> Vec<Self> {
        let inbox = |_| Inbox {
            batches: ArrayQueue::new(count * BATCHES_PER_SENDER),
            waker: OnceLock::new(),
        };
        let inboxes: Arc<[_]> = (0..count).map(inbox).collect();
        (0..count).map(|core| Self { core, inboxes: inboxes.clone() }).collect()
    }

    pub fn open(self) -> Mailbox<M> {
        let outgoing = RefCell::new(self.inboxes.iter().map(|_| Vec::new()).collect());
        Mailbox { address: self, outgoing, any_outgoing: Cell::new(false) }
    }
}

/// Messages from one core to another arrive in the order sent.
///
/// A send never fails, so that a reply or a hand-over always has room: while a ring is full, the
/// batch for it waits here. Senders bound what they have under way, and a receiver empties its
/// ring on every turn.
pub struct Mailbox<M> {
    address: Address<M>,
    outgoing: RefCell<Vec<Vec<M>>>,
    any_outgoing: Cell<bool>,
}

impl<M> Mailbox<M> {
    pub fn core(&self) -> usize {
        self.address.core
    }

    pub fn cores(&self) -> usize {
        self.address.inboxes.len()
    }

    /// The message leaves with the next [`flush`](Self::flush).
    pub fn send(&self, core: usize, message: M) {
        self.outgoing.borrow_mut()[core].push(message);
        self.any_outgoing.set(true);
    }

    /// Handles the messages that have arrived. Later ones wake `context`, which must be the same on
    /// every turn.
    pub fn receive(&self, context: &Context<'_>, mut handle: impl FnMut(M)) {
        let inbox = &self.address.inboxes[self.core()];
        inbox.waker.get_or_init(|| context.waker().clone());
        // With the fence in `flush`: either the sender sees the waker, or this sees its batch.
        fence(Ordering::SeqCst);
        for _ in 0..inbox.batches.len() {
            inbox.batches.pop().into_iter().flatten().for_each(&mut handle);
        }
    }

    /// Ends a turn: sends each core its batch and wakes it.
    pub fn flush(&self, context: &Context<'_>) {
        if !self.any_outgoing.take() {
            return;
        }
        for (batch, inbox) in self.outgoing.borrow_mut().iter_mut().zip(&*self.address.inboxes) {
            if batch.is_empty() {
                continue;
            }
            if let Err(refused) = inbox.batches.push(std::mem::take(batch)) {
                *batch = refused;
                self.any_outgoing.set(true);
                context.waker().wake_by_ref();
            }
            fence(Ordering::SeqCst);
            inbox.waker.get().into_iter().for_each(Waker::wake_by_ref);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_senders_messages_arrive_once_and_in_order_even_through_full_rings() {
        let mut random = fastrand::Rng::with_seed(7);
        let mailboxes: Vec<Mailbox<(usize, u32)>> =
            Address::for_cores(3).into_iter().map(Address::open).collect();
        let context = Context::from_waker(Waker::noop());
        let (mut sent, mut received) = ([[0; 3]; 3], [[0; 3]; 3]);
        let mut receive = |to: usize| {
            mailboxes[to].receive(&context, |(from, number)| {
                assert_eq!(number, received[from][to]);
                received[from][to] += 1;
            });
        };
        for _ in 0..20_000 {
            let (from, to) = (random.usize(..3), random.usize(..3));
            mailboxes[from].send(to, (from, sent[from][to]));
            sent[from][to] += 1;
            mailboxes[from].flush(&context);
            if random.u32(..100) == 0 {
                receive(to);
            }
        }
        for _ in 0..2 {
            mailboxes.iter().for_each(|mailbox| mailbox.flush(&context));
            (0..3).for_each(&mut receive);
        }
        assert_eq!(sent, received);
    }
}
