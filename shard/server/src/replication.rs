//! A replica set's place in the server: what runs on a leader alone, and what operators are told.

use std::cell::Cell;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use futures::FutureExt;
use futures::future::{LocalBoxFuture, select};
use futures::lock::Mutex as AsyncMutex;
use roundhouse_formats::config::{Address, Declarations, Mount};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, Result, refuse};
use roundhouse_io::log::Durability;
use roundhouse_io::process::Beginning;
use roundhouse_lua::runtime::Runtime;
use roundhouse_replication::{Host, Hub, ReplicaStatus, Status, Supervisor};
use roundhouse_store::{Core, Settings, Shared};

use crate::listeners::Listeners;
use crate::mounts;
use crate::serve::fail;

/// A start waits this long to learn its role, so that a program on a leader can write at once.
const ROLE_TIME_MAX: Duration = Duration::from_secs(5);
const UNMOUNT_TIME_MAX: Duration = Duration::from_secs(5);

pub struct ReplicationOptions {
    pub settings: roundhouse_replication::Settings,
    pub beginning: Beginning,
}

/// Why a server with these settings cannot be in a set.
pub(crate) fn obstacle(store: &Settings, mounts: &[Mount]) -> Option<String> {
    if store.durability != Some(Durability::Synced) {
        return Some("it does not sync every write (wal_mode, wal_fsync_delay)".into());
    }
    mounts.iter().find_map(|mount| Mount { is_replicated: true, ..mount.clone() }.check().err())
}

/// How others can reach what listens on `address`.
fn reachable(address: &Address) -> String {
    match address.to_string().parse::<SocketAddr>() {
        Ok(any) if any.ip().is_unspecified() => {
            format!("{}:{}", roundhouse_io::plain::host_name(), any.port())
        }
        _ => address.to_string(),
    }
}

pub(crate) struct Member {
    pub hub: Arc<Hub>,
    core: Rc<Core>,
    lua: &'static Runtime,
    beginning: Beginning,
    declarations: Declarations,
    mounts: Vec<Mount>,
    is_mounted: AsyncMutex<bool>,
    /// It leads, and has started all that a leader runs.
    is_ready: Cell<bool>,
}

impl Member {
    pub fn new(
        hub: Arc<Hub>,
        core: Rc<Core>,
        lua: &'static Runtime,
        options: &crate::Options,
    ) -> Self {
        let beginning = options.replication.as_ref().expect("a hub has options").beginning.clone();
        let (declarations, mounts) = (options.declarations.clone(), options.mounts.clone());
        let (is_mounted, is_ready) = Default::default();
        Self { hub, core, lua, beginning, declarations, mounts, is_mounted, is_ready }
    }

    /// Call it once recovery is over.
    pub async fn start(self: Rc<Self>) {
        Supervisor::start(self.core.clone(), self.hub.clone(), self.clone()).await;
        self.mount().await;
    }

    /// Call it once IPROTO listens. A member that calls the others over TLS is called so itself.
    pub fn note_addresses(&self, listeners: &Listeners) {
        let mut all = [self.hub.calls_over_tls(), !self.hub.calls_over_tls()]
            .map(|it| listeners.addresses(it))
            .concat();
        all.push(Address::Unix(self.core.shared.settings.data.join(crate::ADMIN_SOCKET)));
        let tcp = all.iter().find(|address| matches!(address, Address::Tcp(_)));
        self.hub.set_address(reachable(tcp.unwrap_or(&all[0])));
    }

    pub async fn learn_role(&self) {
        let deadline = self.core.io.now() + ROLE_TIME_MAX;
        while self.hub.is_member()
            && !(self.is_ready.get() || self.hub.knows_it_does_not_lead())
            && self.core.io.now() < deadline
        {
            self.core.io.sleep(Duration::from_millis(10)).await;
        }
    }

    async fn mount(&self) {
        let mut is_mounted = self.is_mounted.lock().await;
        let is_replicated = self.hub.is_member();
        if self.hub.is_leader() && !std::mem::replace(&mut *is_mounted, true) {
            let all = self.mounts.iter().map(|mount| Mount { is_replicated, ..mount.clone() });
            mounts::start(self.core.shared.settings.data.clone(), all.collect()).await;
        }
    }

    async fn unmount(&self) {
        let mut is_mounted = self.is_mounted.lock().await;
        mounts::stop().await;
        *is_mounted = false;
    }
}

impl Host for Member {
    fn role_changed(&self) {
        self.is_ready.set(self.hub.is_leader());
        self.lua.publish_role();
    }

    fn set_leading(&self, is_leading: bool) -> LocalBoxFuture<'_, ()> {
        let set = async move {
            if !is_leading {
                let unmounting = pin!(self.unmount());
                let unmounted = select(unmounting, self.core.io.sleep(UNMOUNT_TIME_MAX)).await;
                if matches!(unmounted, futures::future::Either::Right(_)) {
                    tracing::warn!("starting over: its volumes cannot be unmounted");
                    self.start_over();
                }
                return;
            }
            if self.hub.is_member()
                && let Err(error) = self.core.apply_declarations(&self.declarations).await
            {
                tracing::error!("cannot apply the configured spaces and grants: {error}");
            }
            self.mount().await;
        };
        set.boxed_local()
    }

    fn start_over(&self) -> ! {
        fail(&format_args!("cannot start over: {}", self.beginning.start_over()))
    }
}

/// `GET /leader`, for balancers.
pub(crate) fn routes(hub: Arc<Hub>, store: Arc<Shared>) -> Router {
    let leader = async move || match hub.status().and_then(|status| status.leader) {
        _ if hub.is_leader() && store.progress().is_none() => (StatusCode::OK, "leader\n".into()),
        Some(leader) => (StatusCode::SERVICE_UNAVAILABLE, format!("not the leader; {leader} is\n")),
        None => (StatusCode::SERVICE_UNAVAILABLE, "not the leader\n".to_owned()),
    };
    Router::new().route("/leader", get(leader))
}

fn micros(time: Duration) -> Value {
    (time.as_micros() as u64).into()
}

/// For `roundhouse status` and `box.info`. A server that is in no set has nothing to say.
pub(crate) fn describe(hub: &Hub) -> Vec<(&'static str, Value)> {
    let Some(status) = hub.status() else { return Vec::new() };
    let Status { id, set, address, role, term, position, leader, problem, .. } = status;
    let replica = |it: &ReplicaStatus| {
        let fields = [
            ("replica", it.address.as_str().into()),
            ("member", it.id.to_string().into()),
            ("state", it.state.into()),
            ("connected", it.is_connected.into()),
            ("lag_bytes", it.lag_bytes.into()),
            ("lag_us", micros(it.lag)),
        ];
        Value::Map(fields.map(|(name, value)| (name.into(), value)).into())
    };
    let mut fields = vec![
        ("role", role.into()),
        ("member", id.to_string().into()),
        ("replica_set", set.to_string().into()),
        ("address", address.into()),
        ("term", term.into()),
        ("position", position.into()),
        ("in_sync", status.in_sync.into()),
        ("replicas", status.replicas.iter().map(replica).collect()),
    ];
    fields.extend(leader.map(|leader| ("leader", leader.into())));
    if role == "replica" {
        fields.push(("connected", status.is_working.into()));
        fields.extend([("lag_bytes", status.lag_bytes.into()), ("lag_us", micros(status.lag))]);
    }
    fields.extend(problem.map(|problem| ("problem", problem.into())));
    fields
}

/// `roundhouse.replication.NAME`. It returns the server's new status.
pub(crate) async fn call(hub: &Hub, name: &[u8], arguments: &Value) -> Result<Value> {
    let done = match (name, &arguments[0]) {
        (b"promote", Value::Nil) => hub.promote(false).await,
        (b"promote", Value::Boolean(is_forced)) => hub.promote(*is_forced).await,
        (b"remove", Value::String(name)) => {
            hub.remove(name.as_str().unwrap_or_default().into()).await
        }
        _ => refuse!(
            ILLEGAL_PARAMS,
            "roundhouse.replication has promote([force]) and remove(address or id)"
        ),
    };
    done.map_err(|cause| Code::CFG.because(cause))?;
    Ok(Value::Map(describe(hub).into_iter().map(|(name, value)| (name.into(), value)).collect()))
}
