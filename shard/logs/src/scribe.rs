//! Scribe's port: `Log`, and fb303.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use futures::FutureExt;
use futures::future::ready;
use roundhouse_formats::scribe::fb303::{self, Answer, Query};
use roundhouse_formats::scribe::{LOG, Verdict, decode_entries, encode_reply};
use roundhouse_formats::thrift::{
    self, Exception, FRAME_HEAD_BYTES, Header, Malformed, Purpose, Reader, kind,
};

use crate::settings::{locked, shown};
use crate::{Logs, Protocol, Request, Status};

const OPTIONS_MAX: usize = 1024;
const OPTION_BYTES_MAX: usize = 4096;

/// What `setOption` remembers.
pub(crate) type Options = Mutex<BTreeMap<Vec<u8>, Vec<u8>>>;

pub struct Scribe {
    logs: Logs,
    /// What is still to come of a frame that is too large.
    skipped_bytes: usize,
    has_warned: bool,
}

fn reply(bytes: Vec<u8>) -> Request {
    Request::Ask(ready(bytes).boxed_local())
}

impl Scribe {
    pub fn new(logs: Logs) -> Self {
        Self { logs, skipped_bytes: 0, has_warned: false }
    }

    fn log(&self, header: Header<'_>, arguments: Reader<'_>) -> Result<Request, Malformed> {
        let mut call = self.logs.call(arguments.0.len());
        let origin =
            decode_entries(arguments, |it| call.push_numbered(it.category, it.message, it.number))?;
        call.producer = origin.producer;
        let Header { purpose, sequence, is_strict, .. } = header;
        let respond = move |verdict: &Verdict| match purpose {
            Purpose::Oneway => Vec::new(),
            _ => {
                encode_reply(Header { method: LOG, purpose, sequence, is_strict }, origin, verdict)
            }
        };
        Ok(Request::Append { call, follows: origin.follows, respond: Box::new(respond) })
    }

    fn ask(&mut self, header: Header<'_>, arguments: Reader<'_>) -> Result<Request, Malformed> {
        let (logs, name) = (self.logs.clone(), shown(header.method));
        let query = match Query::decode(header.method, arguments)? {
            None if header.purpose == Purpose::Oneway => return Ok(Request::Nothing),
            None => {
                let text = format!("there is no method {name}");
                return Ok(reply(header.exception(Exception::UnknownMethod, &text)));
            }
            // These two have no reply, so the refusal can only be logged.
            Some(Query::Reinitialize | Query::Shutdown)
                if !logs.0.settings.config.fb303_control =>
            {
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!("refused fb303's {name}, since logs.fb303_control is not set");
                }
                return Ok(Request::Nothing);
            }
            Some(query) => query,
        };
        let (method, Header { purpose, sequence, is_strict, .. }) =
            (header.method.to_vec(), header);
        Ok(Request::Ask(Box::pin(async move {
            let header = Header { method: &method, purpose, sequence, is_strict };
            match answer(&logs, query).await.filter(|_| purpose != Purpose::Oneway) {
                Some(Ok(answer)) => answer.encode(header),
                Some(Err(cause)) => header.exception(Exception::Other, &cause),
                None => Vec::new(),
            }
        })))
    }
}

impl Protocol for Scribe {
    fn decode(&mut self, input: &[u8], _: bool) -> Option<(Request, usize)> {
        if self.skipped_bytes > 0 {
            let len = self.skipped_bytes.min(input.len());
            self.skipped_bytes -= len;
            return Some((Request::Nothing, len));
        }
        let (len, bytes_max) = (thrift::frame_bytes(input)?, self.logs.call_bytes_max());
        let mut frame = Reader(&input[FRAME_HEAD_BYTES..len.min(input.len())]);
        let header = match frame.header() {
            Err(Malformed::CutShort) if input.len() < len => return None,
            Ok(header) if matches!(header.purpose, Purpose::Call | Purpose::Oneway) => header,
            _ => return Some((Request::Fail(Malformed::Foreign.to_string()), 0)),
        };
        if len - FRAME_HEAD_BYTES > bytes_max {
            self.skipped_bytes = len;
            let text =
                format!("a call of {len} bytes is over logs.max_call_size, {bytes_max} bytes");
            return Some((reply(header.exception(Exception::Other, &text)), 0));
        }
        if input.len() < len {
            return None;
        }
        let request =
            if header.method == LOG { self.log(header, frame) } else { self.ask(header, frame) };
        let malformed =
            |cause: Malformed| reply(header.exception(Exception::Protocol, &cause.to_string()));
        Some((request.unwrap_or_else(malformed), len))
    }
}

/// `None` for a method that has no reply.
async fn answer(logs: &Logs, query: Query) -> Option<Result<Answer, String>> {
    let (shared, text) = (&logs.0, |text: &str| Answer::Text(text.into()));
    Some(Ok(match query {
        Query::Name => text("Scribe"),
        Query::Version => text("2.2"),
        Query::CpuProfile => text(""),
        Query::AliveSince => Answer::Number(
            shared.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64,
        ),
        Query::Status if shared.is_stopping.load(Ordering::Relaxed) => {
            Answer::Status(fb303::STOPPING)
        }
        Query::Status => {
            Answer::Status(logs.status().await.problem().map_or(fb303::ALIVE, |_| fb303::WARNING))
        }
        Query::StatusDetails => text(logs.status().await.problem().unwrap_or_default()),
        Query::Counters => {
            let counters = counters(&logs.status().await).into_iter();
            Answer::Map(
                kind::I64,
                counters.map(|(name, it)| (name, Answer::Number(it as i64))).collect(),
            )
        }
        Query::Counter(name) => {
            Answer::Number(counters(&logs.status().await).remove(&name).unwrap_or(0) as i64)
        }
        Query::SetOption(name, value) => {
            let mut options = locked(&shared.options);
            if name.len() + value.len() > OPTION_BYTES_MAX
                || options.len() == OPTIONS_MAX && !options.contains_key(&name)
            {
                return Some(Err(format!(
                    "{OPTIONS_MAX} options of {OPTION_BYTES_MAX} bytes can be set"
                )));
            }
            options.insert(name, value);
            Answer::Nothing
        }
        Query::Option(name) => {
            Answer::Text(locked(&shared.options).get(&name).cloned().unwrap_or_default())
        }
        Query::Options => {
            let options = locked(&shared.options).clone().into_iter();
            Answer::Map(kind::STRING, options.map(|(name, it)| (name, Answer::Text(it))).collect())
        }
        Query::Reinitialize => {
            // A failure is logged, and shows in the status.
            drop(logs.reload().await);
            return None;
        }
        Query::Shutdown => {
            shared.settings.host.stop();
            return None;
        }
    }))
}

/// Scribe's counters that are not 0.
fn counters(status: &Status) -> BTreeMap<Vec<u8>, u64> {
    let mut all = BTreeMap::new();
    let mut add = |scope: &[u8], name: &str, count: u64| {
        if count > 0 {
            *all.entry([scope, b":", name.as_bytes()].concat()).or_default() += count;
        }
    };
    let overall = b"scribe_overall";
    for category in &status.categories {
        let counters = category.counters;
        add(overall, "sent", counters.sent);
        if category.name.is_empty() {
            add(overall, "received blank category", counters.received);
            continue;
        }
        for scope in [&category.name[..], overall] {
            add(scope, "received good", counters.received);
            add(scope, "denied for queue size", counters.denied);
            add(scope, "retries", counters.retries);
            add(scope, "ignored", counters.ignored);
        }
    }
    add(overall, "denied for rate", status.denied_for_rate);
    add(overall, "bytes lost", status.spool_bytes_lost);
    all
}
