//! `/metrics`, and the dashboard's files and data.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use roundhouse_perf::monitor::{Range, Readings};
use roundhouse_perf::web::DASHBOARD_FILES;
use serde_json::json;

use super::{Guard, Monitor};

const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

impl Monitor {
    pub fn routes(self: &Arc<Self>, guard: &Guard) -> Router {
        let mut dashboard = Router::new().route("/dashboard/{page}/{range}", get(page));
        for (path, kind, text) in DASHBOARD_FILES {
            dashboard = dashboard.route(path, get(async move || respond(kind, text)));
        }
        dashboard
            .route_layer(from_fn_with_state(guard.clone(), Guard::check_host))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

fn respond(kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, body).into_response()
}

async fn metrics(State(monitor): State<Arc<Monitor>>) -> Response {
    exposition(&*monitor.read().await)
}

pub(super) fn exposition(readings: &Readings) -> Response {
    respond("text/plain; version=0.0.4; charset=utf-8", readings.to_string())
}

async fn page(
    State(monitor): State<Arc<Monitor>>,
    Path((title, range)): Path<(String, Range)>,
) -> Response {
    let now = monitor.uptime_seconds();
    let server = json!({
        "version": env!("CARGO_PKG_VERSION"), "uptime": now,
        "cores": monitor.shared.settings.cores, "starting": monitor.shared.progress(),
    });
    match monitor.history().page_json(&title, range, now, server) {
        Some(json) => respond("application/json", json),
        None => (StatusCode::NOT_FOUND, "The dashboard has no such page.\n").into_response(),
    }
}
