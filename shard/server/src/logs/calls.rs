//! The functions that `roundhouse log` calls.

use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, Error, Result, refuse, tuple};
use roundhouse_logs::text::time_text;
use roundhouse_logs::{
    Attach, CategoryStatus, Cost, Failure, Logs, Move, Query, Search, Start, Tier, TierCost,
    Verdict,
};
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
    let only_reads = [&b"read"[..], b"commit", b"list", b"names", b"search"].contains(&name);
    allows(if only_reads { Right::READ } else { Right::WRITE })?;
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
        b"search" => {
            let search = Search::from_value(arguments).ok_or_else(malformed)?;
            logs.search(search).await.map_err(as_error)?.into_value()
        }
        b"move" => {
            let names = arguments[0].as_array().ok_or_else(malformed)?.iter();
            let categories =
                names.map(|name| name.as_slice().map(Vec::from)).collect::<Option<_>>();
            let to = match (arguments[1].as_str(), arguments[2].as_u64().map(Duration::from_millis))
            {
                (None, _) => None,
                (Some("warm"), Some(age)) => Some((Tier::Warm, age)),
                (Some("cold"), Some(age)) => Some((Tier::Cold, age)),
                _ => return Err(malformed()),
            };
            let order = Move { categories: categories.ok_or_else(malformed)?, to };
            let moved = logs.move_now(order).await.map_err(as_error)?;
            tuple![moved.packed_messages, moved.uploaded_bytes, moved.deleted_messages]
        }
        b"attach" => {
            let (writer, takes_over) =
                (arguments[0].as_u64(), arguments[2].as_bool() == Some(true));
            allows(if takes_over { Right::DROP } else { Right::WRITE })?;
            let attach = Attach { writer, prefix: bytes(1)?, takes_over };
            let done = logs.attach(attach).await.map_err(as_error)?;
            tuple![done.packs, done.messages, Value::from_iter(done.problems)]
        }
        b"names" => logs.status().await.categories.into_iter().map(|it| it.name).collect(),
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
            ("warm_bytes", category.warm_bytes.into()),
            ("cold_bytes", category.cold_bytes.into()),
            ("backlog", category.backlog.into()),
            ("backlog_bytes", category.backlog_bytes.into()),
            ("consumers", Value::Map(consumers.collect())),
        ];
        Value::Map(fields.map(|(name, value)| (name.into(), value)).into())
    };
    logs.status().await.categories.iter().map(describe).collect()
}

/// A row for each tier, and one for all together.
pub fn cost_table(logs: &Logs) -> Value {
    let Cost { currency, tiers } = logs.cost();
    let add = |all: TierCost, tier: &TierCost| TierCost {
        name: "all",
        bytes: all.bytes + tier.bytes,
        puts: all.puts + tier.puts,
        gets: all.gets + tier.gets,
        price: all.price + tier.price,
        ssd_price: all.ssd_price + tier.ssd_price,
    };
    let money = |price: f64| Value::from((price * 100.0).round() / 100.0);
    let describe = |tier: TierCost| {
        let fields = [
            ("log_tier", tier.name.into()),
            ("stored_bytes", tier.bytes.into()),
            ("puts", tier.puts.into()),
            ("gets", tier.gets.into()),
            ("monthly_price", money(tier.price)),
            ("on_ssd", money(tier.ssd_price)),
            ("currency", currency.as_str().into()),
        ];
        Value::Map(fields.map(|(name, value)| (name.into(), value)).into())
    };
    tiers.into_iter().chain([tiers.iter().fold(TierCost::default(), add)]).map(describe).collect()
}
