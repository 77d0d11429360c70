//! Taking over the spool files that Scribe left behind. Their messages are numbered like any
//! producer's, so a crash in the middle repeats none.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::join_all;
use roundhouse_formats::scribe::files::{number_in, numbered_name, spool_record};
use roundhouse_formats::scribe::{Spool, Verdict, fingerprint};

use crate::Collector;

/// New messages wait this long, so that spools of a usual size come before them.
const HEAD_START: Duration = Duration::from_secs(5);
const READ_BYTES: u64 = 1 << 20;

impl Collector {
    /// Each folder has its own task, so that a hung one holds up no other.
    pub(crate) async fn replay_spools(self: &Rc<Self>) {
        if self.is_passive() {
            return;
        }
        let (known, roots) = self.stores.borrow().spools(&self.shared.settings.host_name);
        let places = known.into_iter().map(|spool| (spool.folder.join(&spool.base), Some(spool)));
        let start = |(place, spool): (PathBuf, Option<Spool>)| {
            let (this, (done, ended)) = (self.clone(), oneshot::channel::<()>());
            let running = &self.following.is_replaying_spools;
            if !running.borrow().contains(&place) {
                running.borrow_mut().push(place.clone());
                self.spawn(async move {
                    match spool {
                        Some(spool) => this.replay_spool(&spool).await,
                        None => this.replay_spools_in(&place).await,
                    }
                    this.following.is_replaying_spools.borrow_mut().retain(|it| *it != place);
                    drop(done);
                    Ok(())
                });
            }
            ended
        };
        let all = places.chain(roots.into_iter().map(|root| (root, None))).map(start);
        self.at_most(HEAD_START, join_all(all)).await;
    }

    async fn replay_spools_in(self: &Rc<Self>, root: &Path) {
        let names = self.files.list(root.into()).await;
        let names = names.inspect_err(|error| tracing::warn!("spools were not replayed: {error}"));
        for name in names.unwrap_or_default() {
            let spools =
                self.stores.borrow().spools_in(root, &name, &self.shared.settings.host_name);
            for spool in spools {
                self.replay_spool(&spool).await;
            }
        }
    }

    async fn replay_spool(self: &Rc<Self>, spool: &Spool) {
        // A root such as /tmp holds much else, which is no folder or not ours to read.
        let names = self.files.list(spool.folder.clone()).await.unwrap_or_default();
        let mut numbers: Vec<_> =
            names.iter().filter_map(|it| number_in(it, &spool.base)).collect();
        numbers.sort_unstable();
        for number in numbers {
            let path = spool.folder.join(numbered_name(&spool.base, number));
            match self.replay_file(spool, &path).await {
                Ok(count) => tracing::info!("replayed {count} messages from {}", path.display()),
                Err(cause) => {
                    tracing::warn!("the spool {} is left in place: {cause}", path.display())
                }
            }
        }
    }

    async fn replay_file(self: &Rc<Self>, spool: &Spool, path: &Path) -> Result<u64, String> {
        let (files, logs, text) =
            (&self.files, self.logs(), |error: std::io::Error| error.to_string());
        let version = files.version(path.into()).await.map_err(text)?;
        let producer = fingerprint(format!("{} {version}", path.display()).as_bytes());
        let (mut input, mut read_bytes, mut count) = (Vec::new(), 0, 0);
        loop {
            let more =
                files.read(path.into(), read_bytes..read_bytes + READ_BYTES).await.map_err(text)?;
            if more.is_empty() {
                break;
            }
            read_bytes += more.len() as u64;
            input.extend(more);
            let (mut call, mut used) = (logs.call(input.len()), 0);
            (call.producer, call.spool) = (Some(producer), spool.id);
            while let Some((category, message, len)) = next_message(spool, &input[used..]) {
                (count, used) = (count + 1, used + len);
                call.push_numbered(category, message, count);
            }
            match self.insist(&mut call).await {
                Ok(ticket) => drop(ticket.verdict().await),
                Err(Verdict::Refused(cause)) => return Err(cause),
                Err(_) => return Err("the server is stopping".into()),
            }
            input.drain(..used);
            let claimed = input.first_chunk().map_or(0, |head| u32::from_le_bytes(*head) as usize);
            if claimed.max(input.len() / 2) > logs.message_bytes_max() {
                let at = read_bytes - input.len() as u64;
                return Err(format!("its record at offset {at} is over logs.max_message_size"));
            }
        }
        if !input.is_empty() {
            tracing::warn!("{} ends in a cut record of {} bytes", path.display(), input.len());
            self.overall.borrow_mut().spool_bytes_lost += input.len() as u64;
        }
        if files.version(path.into()).await.map_err(text)? != version {
            return Err("something is still writing it".into());
        }
        files.remove(path.into()).await.map(|()| count).map_err(text)
    }
}

/// A message with its category, and the bytes that they take.
fn next_message<'a>(spool: &'a Spool, input: &'a [u8]) -> Option<(&'a [u8], &'a [u8], usize)> {
    let (first, len) = spool_record(input)?;
    if !spool.has_categories {
        return Some((&spool.category, first, len));
    }
    let (message, more) = spool_record(&input[len..])?;
    Some((first.strip_suffix(b"\n").unwrap_or(first), message, len + more))
}
