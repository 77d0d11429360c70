//! Alerts by email and webhook, for the server and the agent. Callers say what is wrong at present,
//! as often as they like, and never wait for the network.

mod email;
mod notice;
mod post;
mod tracker;
mod webhook;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use roundhouse_formats::config;
use roundhouse_io::plain::host_name;

pub use notice::{Kind, Problem};
use notice::{Letter, Sender};
use post::Post;
use tracker::Tracker;

const TICK: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Alerts(Arc<Desk>);

struct Desk {
    tracker: Mutex<Tracker>,
    sender: Sender,
    posts: Vec<Post>,
    full_percent: u8,
    /// Lists the alerts that await their recovery notice, so that a restart repeats none.
    memory: Mutex<Option<PathBuf>>,
}

impl Alerts {
    /// `role` names the program. With no address and no webhook, alerts are only logged.
    pub fn start(settings: &config::Alerts, role: &'static str) -> Result<Self> {
        let sender = Sender { role, host: host_name() };
        let read_ca = |path: &PathBuf| {
            std::fs::read(path).with_context(|| format!("cannot read the CA {}", path.display()))
        };
        let ca = settings.ca.as_ref().map(read_ca).transpose()?;
        let mut posts = Vec::new();
        if let Some(email) = email::Email::new(settings, &sender.host, ca.as_deref())? {
            posts.push(Post::start(email)?);
        }
        for url in &settings.webhook.0 {
            posts.push(Post::start(webhook::Webhook::new(url, ca.as_deref())?)?);
        }
        let tracker = Tracker::new(settings.delay.0).into();
        let full_percent = settings.full_percent;
        let desk = Arc::new(Desk { tracker, sender, posts, full_percent, memory: None.into() });
        let weak = Arc::downgrade(&desk);
        std::thread::Builder::new().name("alerts".into()).spawn(move || {
            while let Some(desk) = weak.upgrade() {
                desk.announce(false);
                drop(desk);
                std::thread::sleep(TICK);
            }
        })?;
        Ok(Self(desk))
    }

    /// Takes up the alerts that an earlier process left open in this file, and keeps it current.
    pub fn remember_in(&self, path: PathBuf) {
        let open = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        lock(&self.0.tracker).resume(open.unwrap_or_default(), Instant::now());
        *lock(&self.0.memory) = Some(path);
    }

    /// States every problem of this kind that exists now.
    pub fn set(&self, kind: Kind, problems: Vec<Problem>) {
        lock(&self.0.tracker).set(kind, problems, Instant::now());
    }

    /// Reports something that happened, and that has no recovery.
    pub fn report(&self, kind: Kind, problem: Problem) {
        tracing::warn!("{}: {problem}", kind.headline());
        lock(&self.0.tracker).report(kind, problem);
    }

    /// A problem, if so much is used. One that was raised lasts until a little more is free again.
    pub fn nearly_full(&self, kind: Kind, name: &str, used: u64, total: u64) -> Option<Problem> {
        let percent = (u128::from(used) * 100).checked_div(total.into())?;
        let slack = if lock(&self.0.tracker).is_wrong(kind, name) { 2 } else { 0 };
        (percent + slack >= self.0.full_percent.into()).then(|| {
            let free_mib = total.saturating_sub(used) >> 20;
            Problem::new(name, format!("{percent}% is used, and {free_mib} MiB is free"))
        })
    }

    /// Before the process ends: sends what is due, waiting at most `patience`.
    pub fn flush(&self, patience: Duration) {
        self.0.announce(true);
        let deadline = Instant::now() + patience;
        while self.0.posts.iter().any(Post::is_busy) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Desk {
    fn announce(&self, is_last: bool) {
        // Held throughout, so that notices are posted and remembered in order.
        let memory = lock(&self.memory);
        let mut tracker = lock(&self.tracker);
        let notices = tracker.due(Instant::now(), is_last);
        if notices.is_empty() {
            return;
        }
        let open = serde_json::to_vec(&tracker.open()).expect("strings are always JSON");
        drop(tracker);
        for notice in notices {
            notice.log();
            let letter = Arc::new(Letter::new(notice, self.sender.clone()));
            self.posts.iter().for_each(|post| post.push(letter.clone()));
        }
        if let Some(path) = &*memory
            && let Err(error) = std::fs::write(path, open)
        {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
