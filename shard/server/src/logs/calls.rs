//! The functions that `roundhouse log` calls.

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_logs::text::time_text;
use roundhouse_logs::{CategoryStatus, Failure, Logs, Query, Start, Verdict};
use roundhouse_spaces::schema::Right;

/// `allows` checks a right of the caller.
pub async fn call(
    logs: &Logs,
    name: &[u8],
    arguments: &Value,
    allows: impl Fn(Right) -> Result<()>,
) -> Result<Value> {
    let malformed = || Code::ILLEGAL_PARAMS.because("The arguments do not fit this log function");
    let bytes = |at: usize| arguments[at].as_slice().map(Vec::from).ok_or_else(malformed);
    allows(if [&b"send"[..], b"trim"].contains(&name) { Right::WRITE } else { Right::READ })?;
    Ok(match name {
        b"send" => {
            let (category, mut call) = (bytes(0)?, logs.call(0));
            for message in arguments[1].as_array().ok_or_else(malformed)? {
                call.push(&category, message.as_slice().ok_or_else(malformed)?);
            }
            match logs.append(call).await {
                Verdict::Refused(cause) => refuse!(ILLEGAL_PARAMS, "{cause}"),
                verdict => (verdict == Verdict::Ok).into(),
            }
        }
        b"read" => {
            let query = Query::from_value(arguments).ok_or_else(malformed)?;
            logs.read(query).await.map_err(as_error)?.into_value()
        }
        b"commit" => {
            let offset =
                (!arguments[2].is_nil()).then(|| arguments[2].as_u64().ok_or_else(malformed));
            logs.commit(bytes(0)?, bytes(1)?, offset.transpose()?).await.map_err(as_error)?;
            true.into()
        }
        b"trim" => {
            allows(Right::DROP)?;
            let before = Start::from_value(&arguments[1]).ok_or_else(malformed)?;
            logs.trim(bytes(0)?, before).await.map_err(as_error)?.into()
        }
        b"list" => list(logs).await,
        _ => refuse!(NO_SUCH_PROC, "There is no such log function"),
    })
}

fn as_error(failure: Failure) -> Error {
    let code = if let Failure::Disk(_) = failure { Code::WAL_IO } else { Code::ILLEGAL_PARAMS };
    code.because(failure.to_string())
}

pub(super) async fn list(logs: &Logs) -> Value {
    let text = |name: &[u8]| Value::from(String::from_utf8_lossy(name));
    let describe = |category: &CategoryStatus| {
        let consumers =
            category.consumers.iter().map(|(name, offset)| (text(name), (*offset).into()));
        let fields = [
            ("category", text(&category.name)),
            ("core", category.core.into()),
            ("first", category.first.into()),
            ("end", category.end.into()),
            (
                "last_time",
                if category.end > 0 { time_text(category.last_time).into() } else { Value::Nil },
            ),
            ("kept", category.is_kept.into()),
            ("segment_bytes", category.segment_bytes.into()),
            ("backlog", category.backlog.into()),
            ("backlog_bytes", category.backlog_bytes.into()),
            ("consumers", Value::Map(consumers.collect())),
        ];
        Value::Map(fields.map(|(name, value)| (name.into(), value)).into())
    };
    logs.status().await.categories.iter().map(describe).collect()
}
