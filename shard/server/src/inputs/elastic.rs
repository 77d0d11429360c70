//! As much of Elasticsearch's API as log shippers use: adding documents, and asking who is there.

use std::sync::Once;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use roundhouse_formats::inputs::{Rejection, bulk};
use serde_json::json;

use super::http::{Intake, Refusal};
use crate::logs::segment;

/// The version whose `_bulk` is spoken. Shippers choose their dialect by it.
const VERSION: &str = "8.17.0";
const JSON: &str = "application/json";
/// Elastic's own clients talk only to a server that says this.
const PRODUCT: [(&str, &str); 1] = [("x-elastic-product", "Elasticsearch")];

pub fn routes() -> Router<Intake> {
    let (many, one) = (post(add_many).put(add_many), post(add_one).put(add_one));
    let health = get(async || answer(StatusCode::OK, json!({ "status": "green" }).to_string()));
    Router::new()
        .route("/_bulk", many.clone())
        .route("/{index}/_bulk", many.clone())
        .route("/{index}/_doc", one.clone())
        .route("/{index}/_doc/{id}", one.clone())
        .route("/{index}/_create/{id}", one.clone())
        // rsyslog's default type, from the time when documents had one.
        .route("/{index}/events", one.clone())
        // Without these two, an index called `logs` would be taken for the lines input.
        .route("/logs/_bulk", many)
        .route("/logs/_doc", one)
        .route("/_cluster/health", health.clone())
        .route("/_cat/health", health)
}

/// `/` is the dashboard, except to a client that asks for JSON.
pub async fn answer_at_root(request: Request, next: Next) -> Response {
    let accepted = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
    let wants_json =
        accepted.is_some_and(|types| types.contains("json") && !types.contains("html"));
    if request.uri().path() != "/"
        || !wants_json
        || !matches!(*request.method(), Method::GET | Method::HEAD)
    {
        return next.run(request).await;
    }
    let version = json!({ "number": VERSION, "build_flavor": "default" });
    let info = json!({ "name": "roundhouse", "cluster_name": "roundhouse", "version": version });
    answer(StatusCode::OK, info.to_string())
}

fn answer(status: StatusCode, json: impl IntoResponse) -> Response {
    (status, PRODUCT, [(CONTENT_TYPE, JSON)], json).into_response()
}

fn refuse(refusal: Refusal) -> Response {
    let response = refusal.respond(StatusCode::TOO_MANY_REQUESTS, |status, reason| {
        let kind = match status.as_u16() {
            401 | 403 => "security_exception",
            429 | 503 => "es_rejected_execution_exception",
            _ => "illegal_argument_exception",
        };
        let cause = json!({ "type": kind, "reason": reason });
        let error = json!({ "root_cause": [cause], "type": kind, "reason": reason });
        (JSON, json!({ "error": error, "status": status.as_u16() }).to_string().into())
    });
    (PRODUCT, response).into_response()
}

fn name(request: &Request, at: usize) -> String {
    String::from_utf8_lossy(&segment(request.uri(), at)).into()
}

/// Refusing such documents would have shippers drop them.
fn report_pipeline(is_named: bool) {
    static REPORTED: Once = Once::new();
    if is_named {
        REPORTED.call_once(|| {
            tracing::warn!("a shipper names an ingest pipeline; documents are stored as sent");
        });
    }
}

fn names_pipeline(request: &Request) -> bool {
    request.uri().query().is_some_and(|query| query.contains("pipeline="))
}

async fn add_many(State(intake): State<Intake>, request: Request) -> Response {
    let index = if request.uri().path() == "/_bulk" { String::new() } else { name(&request, 0) };
    let (document_bytes, reply_bytes) =
        (intake.logs.message_bytes_max(), intake.logs.call_bytes_max());
    let limits = bulk::Limits { document_bytes, reply_bytes };
    report_pipeline(names_pipeline(&request));
    let taken = intake.take(request, |body, push| bulk::decode(body, &index, limits, push)).await;
    taken.map_or_else(refuse, |(outcome, _)| {
        report_pipeline(outcome.names_pipeline);
        answer(StatusCode::OK, outcome.reply)
    })
}

async fn add_one(State(intake): State<Intake>, request: Request) -> Response {
    let (index, id) = (name(&request, 0), name(&request, 2));
    report_pipeline(names_pipeline(&request));
    let taken = intake.take(request, |body, push| {
        let document = body.trim_ascii();
        let checked = bulk::check_index(&index).map_err(String::from);
        checked.and_then(|()| bulk::check_document(document)).map_err(Rejection::Malformed)?;
        push(index.as_bytes(), document)
    });
    let created = json!({ "_index": index, "_id": id, "_version": 1, "result": "created" });
    taken.await.map_or_else(refuse, |_| answer(StatusCode::CREATED, created.to_string()))
}
