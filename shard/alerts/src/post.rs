//! A queue and a thread for each way out, so that a slow one delays no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use crate::notice::Letter;

pub const TIMEOUT: Duration = Duration::from_secs(10);
const QUEUED_MAX: usize = 100;
const RETRY_FIRST: Duration = Duration::from_millis(500);
const RETRY_MAX: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct Failure {
    pub cause: String,
    pub is_final: bool,
}

pub trait Channel: Send + 'static {
    /// Holds no secret.
    fn name(&self) -> String;
    fn deliver(&self, letter: &Letter) -> Result<(), Failure>;
}

pub struct Post {
    name: String,
    queue: SyncSender<Arc<Letter>>,
    undelivered: Arc<AtomicUsize>,
}

impl Post {
    pub fn start(channel: impl Channel) -> std::io::Result<Self> {
        let (queue, letters) = sync_channel::<Arc<Letter>>(QUEUED_MAX);
        let post = Self { name: channel.name(), queue, undelivered: Arc::default() };
        let undelivered = post.undelivered.clone();
        std::thread::Builder::new().name("alert post".into()).spawn(move || {
            for letter in letters {
                deliver(&channel, &letter);
                undelivered.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(post)
    }

    pub fn push(&self, letter: Arc<Letter>) {
        self.undelivered.fetch_add(1, SeqCst);
        if self.queue.try_send(letter).is_err() {
            self.undelivered.fetch_sub(1, SeqCst);
            tracing::error!("dropped an alert: {QUEUED_MAX} already wait for {}", self.name);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.undelivered.load(SeqCst) > 0
    }
}

fn deliver(channel: &impl Channel, letter: &Letter) {
    let (start, mut pause) = (Instant::now(), RETRY_FIRST);
    while let Err(Failure { cause, is_final }) = channel.deliver(letter) {
        if is_final || start.elapsed() > GIVE_UP_AFTER {
            return tracing::error!("gave up sending an alert to {}: {cause}", channel.name());
        }
        if pause == RETRY_FIRST {
            tracing::warn!("cannot send an alert to {}, and will retry: {cause}", channel.name());
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(RETRY_MAX);
    }
}
