//! `POST /v1/logs`: OTLP over HTTP, as protobuf or as JSON.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use roundhouse_formats::inputs::otlp;

use super::http::{Intake, Refusal, media_type};

const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";

pub async fn export(State(intake): State<Intake>, request: Request) -> Response {
    let kind = media_type(request.headers());
    let taken = match &*kind {
        PROTOBUF => intake.take(request, |body, push| otlp::decode(body, push)).await,
        JSON => {
            intake.take(request, |body, push| otlp::decode(&otlp::to_protobuf(body)?, push)).await
        }
        _ => {
            let cause = format!("the Content-Type must be {PROTOBUF} or {JSON}");
            Err(Refusal::Request(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause))
        }
    };
    match (taken, kind == PROTOBUF) {
        (Ok(_), true) => [(CONTENT_TYPE, PROTOBUF)].into_response(),
        (Ok(_), false) => ([(CONTENT_TYPE, JSON)], "{}").into_response(),
        // The protocol allows 429 too, but not every exporter retries after it.
        (Err(refusal), is_protobuf) => {
            refusal.respond(StatusCode::SERVICE_UNAVAILABLE, |_, cause| match is_protobuf {
                true => (PROTOBUF, otlp::encode_status(cause)),
                false => (JSON, serde_json::json!({ "message": cause }).to_string().into()),
            })
        }
    }
}
