//! `/search`: what `roundhouse log search` does, over HTTP.

use axum::body::Body;
use axum::extract::{Query as Parameters, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use roundhouse_formats::config::Time;
use roundhouse_formats::search::Conditions;
use roundhouse_logs::text::{Format, parse_time};
use roundhouse_logs::{Failure, SavedStatus, Search, Searching, Show};
use roundhouse_spaces::schema::Right;
use serde_json::json;

use super::routes::{Answer, Context, bad, failed, head_for, json};

/// When the counts are sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Summaries {
    None,
    AtEnd,
    EachPage,
}

fn parse(parameters: Vec<(String, String)>) -> Result<(Search, Summaries), String> {
    let (mut search, mut summaries) =
        (Search::new(Vec::new(), Conditions::default()), Summaries::None);
    let mut counts = false;
    for (name, value) in parameters {
        let count = || value.parse().map_err(|_| format!("`{name}` takes a whole number"));
        let flag = || value.parse::<bool>().map_err(|_| format!("`{name}` takes true or false"));
        match name.as_str() {
            "category" => search.categories.push(value.into()),
            "word" => search.conditions.words.push(value),
            "regex" => search.conditions.regexes.push(value),
            "field" => search.conditions.fields.push(value),
            "since" => search.times.start = parse_time(&value)?,
            "until" => search.times.end = parse_time(&value)?,
            "every" => search.every = Some(value.parse::<Time>()?.0.as_millis() as u64),
            "limit" | "last" if search.show != Show::All => {
                return Err("give one `limit` or `last`".into());
            }
            "limit" => search.show = Show::First(count()?),
            "last" => search.show = Show::Last(count()?),
            "count" => counts = flag()?,
            "progress" if flag()? => summaries = Summaries::EachPage,
            "json" if flag()? => search.format = Format::Json,
            "progress" | "json" => {}
            _ => return Err(format!("there is no parameter `{name}`")),
        }
    }
    if counts || search.every.is_some() {
        search.only_count()?;
        summaries = if summaries == Summaries::None { Summaries::AtEnd } else { summaries };
    }
    if summaries == Summaries::EachPage && search.format != Format::Json {
        return Err("`progress` needs `json=true`".into());
    }
    Ok((search, summaries))
}

/// The text of the next page.
async fn advance(
    context: &Context,
    searching: &mut Searching,
    summaries: Summaries,
) -> Result<Vec<u8>, Failure> {
    let search = searching.search.clone().expect("the search is not over");
    let (format, every) = (search.format, search.every);
    let mut text = searching.advance(context.logs.search(search).await?)?;
    if summaries == Summaries::EachPage
        || summaries == Summaries::AtEnd && searching.search.is_none()
    {
        text.extend(searching.total.summary(format, every).bytes());
    }
    Ok(text)
}

pub(super) async fn search(
    State(context): State<Context>,
    Parameters(parameters): Parameters<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Answer {
    context.logins.check(&headers, Right::READ).await?;
    let (search, summaries) = parse(parameters).map_err(bad)?;
    let (head, mut searching) = (head_for(search.format), Searching::new(search));
    let first = advance(&context, &mut searching, summaries).await.map_err(failed)?;
    // A later failure breaks the connection, so that a part is never taken for the whole.
    let later = stream::try_unfold(searching, move |mut searching| {
        let (context, headers) = (context.clone(), headers.clone());
        async move {
            if searching.search.is_none() {
                return Ok(None);
            }
            let allowed = context.logins.check(&headers, Right::READ).await;
            allowed.map_err(|_| Failure::Invalid("the login no longer holds".into()))?;
            let text = advance(&context, &mut searching, summaries).await;
            let text =
                text.inspect_err(|failure| tracing::warn!("a search has failed: {failure}"))?;
            Ok::<_, Failure>(Some((text, searching)))
        }
    });
    Ok((head, Body::from_stream(stream::iter([Ok(first)]).chain(later))).into_response())
}

pub(super) async fn saved(State(context): State<Context>, headers: HeaderMap) -> Answer {
    context.logins.check(&headers, Right::READ).await?;
    let describe = |saved: &SavedStatus| {
        let (search, Conditions { words, regexes, fields }) =
            (&saved.search, saved.search.conditions());
        json!({
            "name": search.name, "category": search.category.0,
            "word": words, "regex": regexes, "field": fields,
            "period_seconds": search.period.0.as_secs(), "above": search.above,
            "matches": saved.matches.as_ref().ok(), "problem": saved.problem(),
        })
    };
    json(Vec::from_iter(context.logs.saved_searches().iter().map(describe)))
}
