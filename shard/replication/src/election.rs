//! What a set keeps in etcd: its leader, under a lease, and its term with its in-sync members. Both
//! change only by compare-and-swap on the revision of the second.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use roundhouse_formats::replication::{Id, Member};
use roundhouse_io::etcd::{Etcd, Put};
use roundhouse_io::process::uptime;
use roundhouse_io::side;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lane::locked;
use crate::trouble::Outcome;
use crate::{Hub, Settings};

const RENEW_EVERY: Duration = Duration::from_millis(400);
/// A leader whose first core has not been seen for this long lets its lease run out. Lua may hold
/// that core for 10 s by default.
const STUCK_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Set {
    pub id: Id,
    pub term: u32,
    pub in_sync: Vec<Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct View {
    pub leader: Option<Member>,
    pub set: Option<Set>,
    /// That of `set`, or 0.
    pub revision: i64,
}

#[derive(Clone)]
pub(crate) struct Ballot {
    etcd: Etcd,
    prefix: String,
    lease_time: Duration,
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, String> {
    serde_json::from_slice(value).map_err(|cause| format!("{key} in etcd is not ours: {cause}"))
}

impl Ballot {
    pub fn new(settings: &Settings) -> Option<Self> {
        let prefix = format!("/roundhouse/{}/", settings.name);
        Some(Self { etcd: settings.etcd.clone()?, prefix, lease_time: settings.lease })
    }

    fn put(&self, name: &str, value: &impl Serialize, lease: Option<i64>) -> Put {
        let value = serde_json::to_vec(value).expect("writing to a Vec cannot fail");
        Put { key: self.prefix.clone() + name, value, lease }
    }

    pub async fn read(&self) -> Outcome<View> {
        let mut view = View::default();
        for entry in self.etcd.read(&self.prefix).await? {
            match entry.key.strip_prefix(&self.prefix) {
                Some("leader") => view.leader = Some(decode(&entry.key, &entry.value)?),
                Some("set") => {
                    (view.set, view.revision) =
                        (Some(decode(&entry.key, &entry.value)?), entry.revision);
                }
                _ => {}
            }
        }
        Ok(view)
    }

    /// Returns whether the set was still at `revision`.
    async fn swap(&self, revision: i64, set: &Set, also: Option<Put>) -> Outcome<bool> {
        let puts = [self.put("set", set, None)].into_iter().chain(also).collect();
        Ok(self.etcd.swap(&(self.prefix.clone() + "set"), revision, puts).await?)
    }

    pub async fn found(&self, id: Id, term: u32, in_sync: Vec<Member>) -> Outcome<bool> {
        self.swap(0, &Set { id, term, in_sync }, None).await
    }

    /// Makes `set` the next term, led by this server. The caller knows that no one leads the term
    /// of `view`, and whoever was elected since has changed its revision.
    pub async fn claim(&self, hub: &Arc<Hub>, view: &View, set: &Set) -> Outcome<Option<Lease>> {
        let asked = uptime();
        let (id, time) = self.etcd.grant(self.lease_time).await?;
        let leader = self.put("leader", &hub.own(), Some(id));
        if !self.swap(view.revision, set, Some(leader)).await? {
            return Ok(None);
        }
        let lease =
            Lease { etcd: self.etcd.clone(), id, seen: Arc::new(Mutex::new(Some(uptime()))) };
        hub.set_lease(Some(asked + trusted(time)));
        drop(side::run(renew(hub.clone(), self.etcd.clone(), id, lease.seen.clone())));
        Ok(Some(lease))
    }

    /// Returns `false` if another term has begun.
    pub async fn set_in_sync(&self, term: u32, in_sync: Vec<Member>) -> Outcome<bool> {
        loop {
            let view = self.read().await?;
            let Some(set) = view.set.filter(|set| set.term == term) else { return Ok(false) };
            // This fails only if an earlier attempt, which was given up, has arrived meanwhile.
            if self.swap(view.revision, &Set { in_sync: in_sync.clone(), ..set }, None).await? {
                return Ok(true);
            }
        }
    }
}

/// A tenth is left for clocks that run at different rates.
fn trusted(time: Duration) -> Duration {
    time - time / 10
}

/// It is renewed until it is dropped.
pub(crate) struct Lease {
    etcd: Etcd,
    id: i64,
    /// When its holder last showed life.
    seen: Arc<Mutex<Option<Duration>>>,
}

impl Lease {
    pub fn keep(&self) {
        *locked(&self.seen) = Some(uptime());
    }

    /// Lets another lead at once.
    pub async fn resign(self, hub: &Hub) {
        let (etcd, id) = (self.etcd.clone(), self.id);
        drop(self);
        hub.set_lease(Some(Duration::ZERO));
        if let Err(cause) = etcd.revoke(id).await {
            tracing::warn!("the lease will have to run out: {cause}");
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *locked(&self.seen) = None;
    }
}

async fn renew(hub: Arc<Hub>, etcd: Etcd, id: i64, seen: Arc<Mutex<Option<Duration>>>) {
    loop {
        // etcd starts counting no earlier than this.
        let sent = uptime();
        let renewed = etcd.renew(id).await;
        match (&*locked(&seen), &renewed) {
            (None, _) => return,
            (Some(seen), _) if sent > *seen + STUCK_AFTER => return,
            (_, Ok(time)) => hub.set_lease(Some(sent + trusted(*time))),
            (_, Err(_)) => {}
        }
        tokio::time::sleep(if renewed.is_ok() { RENEW_EVERY } else { RENEW_EVERY / 8 }).await;
    }
}
