//! The HTTP routes, on the side runtime.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use roundhouse_formats::config::Address;
use roundhouse_io::tls::ServerTls;
use roundhouse_store::Shared;

use crate::https::Secure;
use crate::monitor::{Guard, Monitor};

fn routes(shared: Arc<Shared>) -> Router {
    let ready = async |State(shared): State<Arc<Shared>>| match shared.progress() {
        Some(progress) => (StatusCode::SERVICE_UNAVAILABLE, format!("{progress}\n")),
        None => (StatusCode::OK, "ready\n".into()),
    };
    Router::new().route("/ready", get(ready)).with_state(shared)
}

/// Serves until the process ends.
pub fn start(
    listeners: Vec<((OwnedFd, Address), Option<ServerTls>)>,
    shared: &Arc<Shared>,
    monitor: Arc<Monitor>,
    guard: &Guard,
    log_routes: Router,
) -> io::Result<()> {
    if listeners.is_empty() {
        return Ok(());
    }
    let runtime = roundhouse_io::side::runtime();
    let _entered = runtime.enter();
    let routes = routes(shared.clone()).merge(monitor.routes(guard)).merge(log_routes);
    let routes = routes.layer(from_fn(crate::inputs::answer_at_root));
    let routes = routes.layer(from_fn_with_state(guard.clone(), Guard::check_origin));
    runtime.spawn(monitor.keep_history());
    listeners.into_iter().try_for_each(|(listener, tls)| serve(listener, tls, routes.clone()))
}

/// Serves the metrics of this process's volumes, and returns the address that it listens on.
pub fn serve_volume_metrics(address: &Address) -> io::Result<Address> {
    let (socket, address) = roundhouse_io::listener::bind(address)?;
    serve((socket, address.clone()), None, crate::monitor::volume_routes()).map(|()| address)
}

fn serve(
    (socket, address): (OwnedFd, Address),
    tls: Option<ServerTls>,
    routes: Router,
) -> io::Result<()> {
    let runtime = roundhouse_io::side::runtime();
    let _entered = runtime.enter();
    if let Address::Tcp(_) = address {
        let listener = std::net::TcpListener::from(socket);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        match tls {
            Some(tls) => {
                runtime.spawn(axum::serve(Secure::new(listener, tls), routes).into_future())
            }
            None => runtime.spawn(axum::serve(listener, routes).into_future()),
        };
    } else {
        let listener = std::os::unix::net::UnixListener::from(socket);
        listener.set_nonblocking(true)?;
        runtime.spawn(
            axum::serve(tokio::net::UnixListener::from_std(listener)?, routes).into_future(),
        );
    }
    Ok(())
}
