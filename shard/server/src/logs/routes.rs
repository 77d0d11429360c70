//! `/logs`: what `roundhouse log` does, over HTTP.

use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Query as Parameters, Request, State};
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use futures::{StreamExt, TryStreamExt, stream};
use roundhouse_logs::text::{Format, Printer};
use roundhouse_logs::{Failure, Logs, Page, Query, Start};
use roundhouse_spaces::schema::Right;
use serde::Deserialize;

use super::login::Logins;

/// A follower's login is checked again this often.
const FOLLOW_WAIT: Duration = Duration::from_secs(10);

pub(super) type Answer = Result<Response, Response>;

#[derive(Clone)]
pub(super) struct Context {
    pub logs: Logs,
    pub logins: Logins,
}

pub fn routes(logs: Logs, logins: Logins) -> Router {
    let category = get(read).delete(trim);
    Router::new()
        .route("/logs", get(list))
        .route("/logs/", category.clone())
        .route("/logs/{category}", category)
        .route("/logs/{category}/consumers/{name}", put(commit).delete(forget))
        .route("/search", get(super::search::search))
        .route("/search/saved", get(super::search::saved))
        .with_state(Context { logs: logs.clone(), logins: logins.clone() })
        .merge(crate::inputs::routes(logs, logins))
}

/// A part of the path, as bytes, since a name need not be UTF-8.
pub fn segment(uri: &Uri, at: usize) -> Vec<u8> {
    percent_encoding::percent_decode_str(uri.path().split('/').nth(at + 1).unwrap_or("")).collect()
}

fn refuse(status: StatusCode, cause: impl std::fmt::Display) -> Response {
    (status, [(X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{cause}\n")).into_response()
}

pub(super) fn bad(cause: impl std::fmt::Display) -> Response {
    refuse(StatusCode::BAD_REQUEST, cause)
}

pub(super) fn failed(failure: Failure) -> Response {
    let status = match failure {
        Failure::NoCategory(_) => StatusCode::NOT_FOUND,
        Failure::Invalid(_) => StatusCode::BAD_REQUEST,
        Failure::Disk(_) => StatusCode::INTERNAL_SERVER_ERROR,
    };
    refuse(status, failure)
}

pub(super) fn json(value: impl serde::Serialize) -> Answer {
    let text = serde_json::to_string(&value).expect("the keys are strings") + "\n";
    Ok(([(CONTENT_TYPE, "application/json")], text).into_response())
}

pub(super) fn head_for(format: Format) -> [(HeaderName, &'static str); 2] {
    let kind =
        if format == Format::Json { "application/x-ndjson" } else { "text/plain; charset=utf-8" };
    [(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff")]
}

async fn list(State(context): State<Context>, headers: HeaderMap) -> Answer {
    context.logins.check(&headers, Right::READ).await?;
    json(super::calls::list(&context.logs).await)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reading {
    from: Option<String>,
    consumer: Option<String>,
    limit: Option<u64>,
    #[serde(default)]
    follow: bool,
    #[serde(default)]
    json: bool,
}

async fn read(
    State(context): State<Context>,
    Parameters(reading): Parameters<Reading>,
    (uri, headers): (Uri, HeaderMap),
) -> Answer {
    context.logins.check(&headers, Right::READ).await?;
    let start = match (reading.from, reading.consumer) {
        (Some(_), Some(_)) => return Err(bad("give `from` or `consumer`, not both")),
        (Some(from), _) => from.parse().map_err(bad)?,
        (_, Some(name)) => Start::Consumer(name.into()),
        _ => Start::Offset(0),
    };
    // The head of the reply must not wait for a message.
    let wait = if reading.follow { Duration::from_millis(1) } else { Duration::ZERO };
    let category = segment(&uri, 1);
    let first = context
        .logs
        .read(Query { category: category.clone(), start, wait })
        .await
        .map_err(failed)?;
    let end = if reading.follow { u64::MAX } else { first.end };
    let (from, end) =
        (first.from, end.min(first.from.saturating_add(reading.limit.unwrap_or(u64::MAX))));

    let later = stream::try_unfold(first.next, move |next| {
        let (context, headers, category) = (context.clone(), headers.clone(), category.clone());
        async move {
            if next >= end {
                return Ok(None);
            }
            let allowed = context.logins.check(&headers, Right::READ).await;
            allowed.map_err(|_| Failure::Invalid("the login no longer holds".into()))?;
            let query = Query { category, start: Start::Offset(next), wait: FOLLOW_WAIT };
            context.logs.read(query).await.map(|page| Some(page.next).map(|next| (page, next)))
        }
    });
    let format = if reading.json { Format::Json } else { Format::Lines };
    let render = move |page: Page| async move {
        let mut out = Vec::new();
        page.print(end, &mut Printer::new(format), &mut out)?;
        Ok::<_, Failure>(Bytes::from(out))
    };
    let body = Body::from_stream(stream::iter([Ok(first)]).chain(later).and_then(render));
    Ok((head_for(format), [("roundhouse-offset", from)], body).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Trimming {
    before: String,
}

async fn trim(
    State(context): State<Context>,
    Parameters(trimming): Parameters<Trimming>,
    (uri, headers): (Uri, HeaderMap),
) -> Answer {
    context.logins.check(&headers, Right::WRITE | Right::DROP).await?;
    let before = context.logs.trim(segment(&uri, 1), trimming.before.parse().map_err(bad)?).await;
    json(serde_json::json!({ "before": before.map_err(failed)? }))
}

async fn commit(State(context): State<Context>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, 64).await.unwrap_or_default();
    let offset = str::from_utf8(&body).ok().and_then(|text| text.trim().parse().ok());
    let offset = offset.ok_or_else(|| bad("the body is the offset to read next"))?;
    set_consumer(context, (head.uri, head.headers), Some(offset)).await
}

async fn forget(State(context): State<Context>, request: (Uri, HeaderMap)) -> Answer {
    set_consumer(context, request, None).await
}

async fn set_consumer(
    context: Context,
    (uri, headers): (Uri, HeaderMap),
    offset: Option<u64>,
) -> Answer {
    context.logins.check(&headers, Right::READ).await?;
    context.logs.commit(segment(&uri, 1), segment(&uri, 3), offset).await.map_err(failed)?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
