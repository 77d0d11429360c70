//! What the HTTP inputs share, and the one for lines and NDJSON.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{HttpBody, to_bytes};
use axum::extract::{Query, Request, State};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use roundhouse_formats::inputs::Rejection;
use roundhouse_formats::inputs::http::{decode_lines, decode_ndjson, gunzip};
use roundhouse_logs::{Logs, Verdict};
use roundhouse_spaces::schema::Right;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{elastic, otlp};
use crate::logs::login::Logins;
use crate::logs::segment;

/// The bodies in memory are together at most this many times the largest.
const BODIES_MAX: usize = 8;
const BODY_TIME_MAX: Duration = Duration::from_secs(60);
const GZIP_RATIO_MAX: usize = 1032;
/// A body that may be larger is decoded on a thread of its own, so that other requests go on.
const INLINE_BYTES_MAX: usize = 4 << 20;

#[derive(Clone)]
pub struct Intake {
    pub logs: Logs,
    logins: Logins,
    room: Arc<Semaphore>,
}

/// Why nothing of a request was stored. Each protocol has its own way to say it.
pub enum Refusal {
    Login(Response),
    Request(StatusCode, String),
    TryLater,
}

pub type Push<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<(), Rejection>;

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        let status = match rejection {
            Rejection::Malformed(_) => StatusCode::BAD_REQUEST,
            Rejection::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
        };
        Self::Request(status, rejection.to_string())
    }
}

impl Refusal {
    /// `later` is the protocol's status for back-pressure, and `body` gives a type and a body.
    pub fn respond(
        self,
        later: StatusCode,
        body: impl FnOnce(StatusCode, &str) -> (&'static str, Vec<u8>),
    ) -> Response {
        let (status, cause, mut headers) = match self {
            Self::Login(answer) => {
                let cause = match answer.status() {
                    StatusCode::UNAUTHORIZED => "give a user and its password",
                    StatusCode::FORBIDDEN => "the user lacks the right to write on the universe",
                    _ => "the server is starting",
                };
                (answer.status(), cause.into(), answer.into_parts().0.headers)
            }
            Self::Request(status, cause) => (status, cause, HeaderMap::new()),
            Self::TryLater => {
                let headers = HeaderMap::from_iter([(RETRY_AFTER, 1.into())]);
                (later, "nothing was stored; try later".into(), headers)
            }
        };
        let (kind, body) = body(status, &cause);
        headers.remove(CONTENT_TYPE);
        (status, headers, [(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
            .into_response()
    }
}

pub fn routes(logs: Logs, logins: Logins) -> Router {
    let room = Arc::new(Semaphore::new(BODIES_MAX * logs.call_bytes_max()));
    let lines = Router::new().route("/logs/", post(send)).route("/logs/{category}", post(send));
    let routes = lines.route("/v1/logs", post(otlp::export)).merge(elastic::routes());
    routes.with_state(Intake { logs, logins, room })
}

/// In lower case, and without parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let text = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    text.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

impl Intake {
    /// Stores all that `decode` finds in the body or none of it, and returns after the sync.
    pub async fn take<T>(
        &self,
        request: Request,
        decode: impl FnOnce(&[u8], Push) -> Result<T, Rejection>,
    ) -> Result<(T, u64), Refusal> {
        let ((head, body), limit) = (request.into_parts(), self.logs.call_bytes_max());
        self.logins.check(&head.headers, Right::WRITE).await.map_err(Refusal::Login)?;
        let is_packed = match head
            .headers
            .get(CONTENT_ENCODING)
            .map(|it| it.as_bytes().to_ascii_lowercase())
            .as_deref()
        {
            None | Some(b"identity") => false,
            Some(b"gzip" | b"x-gzip") => true,
            Some(_) => {
                let cause = "send the body as it is, or with gzip".into();
                return Err(Refusal::Request(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
            }
        };
        let too_large = |what| Rejection::TooLarge { what, limit };
        let len = body.size_hint().exact().unwrap_or(limit as u64);
        if len > limit as u64 {
            return Err(too_large("the body").into());
        }
        let bytes_max = limit.min(len as usize * if is_packed { GZIP_RATIO_MAX } else { 1 });
        let _share = self.room.acquire_many(bytes_max as u32).await;
        let body = tokio::time::timeout(BODY_TIME_MAX, to_bytes(body, limit)).await;
        let too_slow =
            |_| Refusal::Request(StatusCode::REQUEST_TIMEOUT, "the body came too slowly".into());
        let body =
            body.map_err(too_slow)?.map_err(|_| too_large("the body is cut short, or it"))?;

        let work = move || {
            let body = if is_packed { gunzip(&body, limit)?.into() } else { body };
            let mut call = self.logs.call(body.len() + body.len() / 32);
            let decoded = decode(&body, &mut |category, message| {
                call.push(category, message);
                if call.bytes() > limit {
                    Err(too_large("what the body stands for"))
                } else {
                    Ok(())
                }
            });
            decoded.map(|decoded| (decoded, call))
        };
        let (decoded, call) =
            if bytes_max > INLINE_BYTES_MAX { tokio::task::block_in_place(work) } else { work() }?;
        let count = call.count();
        match self.logs.append(call).await {
            Verdict::Ok => Ok((decoded, count)),
            Verdict::TryLater => Err(Refusal::TryLater),
            Verdict::Refused(cause) => Err(Refusal::Request(StatusCode::PAYLOAD_TOO_LARGE, cause)),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sending {
    /// The body is one message, not one a line.
    #[serde(default)]
    whole: bool,
}

async fn send(
    State(intake): State<Intake>,
    Query(sending): Query<Sending>,
    request: Request,
) -> Response {
    let (category, kind) = (segment(request.uri(), 1), media_type(request.headers()));
    let is_json = kind.contains("json");
    let taken = intake.take(request, |body, push| match (sending.whole, is_json) {
        (true, _) => push(&category, body),
        (false, true) => decode_ndjson(body, &category, push),
        (false, false) => decode_lines(body, &category, push),
    });
    match taken.await {
        Ok(((), count)) => {
            ([(CONTENT_TYPE, "application/json")], format!("{{\"stored\":{count}}}\n"))
                .into_response()
        }
        Err(refusal) => refusal.respond(StatusCode::TOO_MANY_REQUESTS, |_, cause| {
            ("text/plain; charset=utf-8", format!("{cause}\n").into())
        }),
    }
}
