//! Syslog and plain lines over UDP. Nothing can slow the sender, so what does not fit is dropped.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use roundhouse_formats::config::Networks;
use roundhouse_formats::inputs::frames::split_datagram;
use roundhouse_io::datagram::Receiver;
use roundhouse_logs::{Logs, Verdict};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::LineInput;

const QUEUED_BYTES_MAX: usize = 16 << 20;
const QUEUED_MAX: usize = 16384;
const CALL_BYTES_MAX: usize = 1 << 20;
const RETRY_AFTER: Duration = Duration::from_millis(50);
const WARN_EVERY: Duration = Duration::from_secs(10);
const TOO_FAST: &str = "they arrive faster than they are stored";
const OVERFLOW: &str = "they overflow the socket's buffer, which net.core.rmem_max limits";

static DROPPED: AtomicU64 = AtomicU64::new(0);

pub fn dropped_datagrams() -> u64 {
    DROPPED.load(Relaxed)
}

pub struct Datagrams {
    socket: Receiver,
    input: Arc<LineInput>,
    allow: Networks,
}

/// Messages, end to end.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

#[derive(Default)]
struct Warnings(Option<Instant>);

impl Warnings {
    fn dropped(&mut self, count: u64, what: impl Display) {
        DROPPED.fetch_add(count, Relaxed);
        if self.0.is_none_or(|last| last.elapsed() > WARN_EVERY) {
            self.0 = Some(Instant::now());
            tracing::warn!("dropping log datagrams: {what}");
        }
    }
}

impl Datagrams {
    pub fn bind(address: &str, input: Arc<LineInput>, allow: Networks) -> std::io::Result<Self> {
        Ok(Self { socket: Receiver::bind(address)?, input, allow })
    }

    /// One thread receives while a task waits for the journal, until the process ends.
    pub fn start(self, logs: Logs) {
        let (queue, queued) = mpsc::channel(QUEUED_MAX);
        let runtime = roundhouse_io::side::runtime();
        runtime.spawn(store(queued, self.input.clone(), logs.clone()));
        runtime.spawn_blocking(move || self.receive(&queue, &logs));
    }

    fn receive(mut self, queue: &mpsc::Sender<(Batch, OwnedSemaphorePermit)>, logs: &Logs) {
        let (bytes_max, mut warnings) = (self.input.bytes_max(logs), Warnings::default());
        let (room, mut kernel_drops) = (Arc::new(Semaphore::new(QUEUED_BYTES_MAX)), 0);
        loop {
            let (mut batch, mut kept) = (Batch::default(), 0);
            let received = self.socket.receive(|peer, datagram| {
                if !self.allow.allows(peer) {
                    return warnings.dropped(1, format_args!("{peer} is not in --allow"));
                } else if batch.bytes.len() + 8 * batch.ends.len() > QUEUED_BYTES_MAX {
                    return warnings.dropped(1, TOO_FAST);
                }
                let mut keep = |message: &[u8]| {
                    batch.bytes.extend_from_slice(message);
                    batch.ends.push(batch.bytes.len());
                };
                match split_datagram(self.input.framing, datagram, bytes_max, &mut keep) {
                    Ok(()) => kept += 1,
                    Err(cause) => warnings.dropped(1, format_args!("from {peer}: {cause}")),
                }
            });
            match received {
                Ok(None) => {}
                Ok(Some(drops)) => {
                    let count = drops.wrapping_sub(std::mem::replace(&mut kernel_drops, drops));
                    if count > 0 {
                        warnings.dropped(count.into(), OVERFLOW);
                    }
                }
                Err(error) => warnings.dropped(0, error),
            }
            let weight = batch.bytes.len() + 8 * batch.ends.len();
            let share = room.clone().try_acquire_many_owned(weight as u32).ok();
            if weight > 0 && share.is_none_or(|share| queue.try_send((batch, share)).is_err()) {
                warnings.dropped(kept, TOO_FAST);
            }
        }
    }
}

impl Batch {
    fn messages(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.bytes[start..end])
    }
}

async fn store(
    mut queued: mpsc::Receiver<(Batch, OwnedSemaphorePermit)>,
    input: Arc<LineInput>,
    logs: Logs,
) {
    let mut warnings = Warnings::default();
    while let Some(first) = queued.recv().await {
        let (mut bytes, mut batches) = (first.0.bytes.len(), vec![first]);
        while bytes < CALL_BYTES_MAX
            && let Ok(next) = queued.try_recv()
        {
            bytes += next.0.bytes.len();
            batches.push(next);
        }
        let messages = Vec::from_iter(batches.iter().flat_map(|(batch, _)| batch.messages()));
        // What one category is refused for must not cost the others their messages.
        let mut parts = vec![&messages[..]];
        while let Some(part) = parts.pop() {
            let (mut call, mut name) =
                (logs.call(part.iter().map(|it| it.len() + 4).sum()), Vec::new());
            part.iter().for_each(|message| {
                call.push(input.category.category(message, &mut name), message)
            });
            match logs.append(call).await {
                Verdict::Ok => {}
                Verdict::TryLater => {
                    parts.push(part);
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                Verdict::Refused(cause) if part.len() == 1 => warnings.dropped(1, cause),
                Verdict::Refused(_) => parts.extend(part.chunks(part.len().div_ceil(2)).rev()),
            }
        }
    }
}
