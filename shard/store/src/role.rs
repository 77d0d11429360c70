//! Whether this server may write, as its replica set decides, and what that does to its logs.

use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

use futures::future::{Either, select};
use roundhouse_formats::iproto::reply::ReplyTo;
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::Mark;
use roundhouse_formats::{Error, Result};
use roundhouse_io::log::{NoRoom, Origin};

use crate::recovery::replay::locked;
use crate::{Core, Protocol, Replies};

const WRITING: u8 = 0;
const REFUSING: u8 = 1;
const STALLED: u8 = 2;

/// A server with no replicas always writes.
#[derive(Default)]
pub struct Role {
    state: AtomicU8,
    why: Mutex<Option<Error>>,
}

impl Role {
    fn set(&self, state: u8, why: Option<Error>) {
        let mut current = locked(&self.why);
        *current = why;
        self.state.store(state, Ordering::SeqCst);
    }

    pub fn allow(&self) {
        self.set(WRITING, None);
    }

    pub fn refuse(&self, why: Error) {
        self.set(REFUSING, Some(why));
    }

    /// Also gives `why` to all who wait for a commit, in each core's next turn.
    pub fn stall(&self, why: Error) {
        self.set(STALLED, Some(why));
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.state.load(Ordering::Relaxed) == WRITING { Ok(()) } else { self.refusal() }
    }

    #[inline]
    pub(crate) fn check_not_stalled(&self) -> Result<()> {
        if self.state.load(Ordering::Relaxed) == STALLED { self.refusal() } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self) -> Result<()> {
        locked(&self.why).clone().map_or(Ok(()), Err)
    }
}

impl Core {
    /// Brings this core's log to rest, and returns where it ends. Writes get `refusal` until
    /// [`reopen_log`](Self::reopen_log).
    pub async fn shut_log(&self, refusal: NoRoom) -> Option<(LogId, Mark)> {
        self.until(|state| {
            let writer = &mut state.log.writer;
            writer.shut(refusal.clone()).then(|| Some((writer.id(), writer.durable_end()?)))
        })
        .await
    }

    pub fn reopen_log(&self, origin: Origin) {
        self.state.borrow_mut().log.writer.reopen(origin);
        self.wake();
    }

    /// Ends when commits have stalled.
    pub async fn stalled(&self) -> Error {
        self.until(|_| self.shared.role.check_not_stalled().err()).await
    }

    /// Gives up on `work` if commits stall.
    pub(crate) async fn unless_stalled<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match select(pin!(work), pin!(self.stalled())).await {
            Either::Left((result, _)) => result,
            Either::Right((error, _)) => Err(error),
        }
    }

    /// Answers with an error what waits for a commit that has stalled.
    #[inline]
    pub(crate) fn fail_held_if_stalled(&self) {
        if let Err(error) = self.shared.role.check_not_stalled() {
            self.fail_held(&error);
        }
    }

    #[cold]
    fn fail_held(&self, error: &Error) {
        for (_, client, mut replies) in std::mem::take(&mut self.state.borrow_mut().held) {
            // The other protocols have no error for a write whose fate is open.
            if client.protocol != Protocol::Iproto {
                self.deliver(&client, Replies { severs: true, ..replies });
                continue;
            }
            replies.pieces.push(std::mem::take(&mut replies.tail));
            let withheld = replies.pieces.split_off(0).concat();
            let mut rest = &withheld[..];
            while let Ok(Some((content, after))) = split_frame(rest)
                && let Ok((header, _)) = Header::decode(content)
            {
                let to =
                    ReplyTo { sync: header.sync, schema_version: header.schema_version as u32 };
                match header.kind {
                    kind::PUSH | kind::EVENT => {}
                    _ => to.error(error, &mut replies.tail),
                }
                // A watcher that has missed its event would never get another.
                replies.severs |= header.kind == kind::EVENT;
                rest = after;
            }
            self.reply(&client, replies);
            self.replies_sent(&client, withheld.len());
        }
    }
}
