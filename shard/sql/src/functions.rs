//! The scalar functions that take all their arguments evaluated.

use std::ops::{Range, RangeInclusive};

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::{Result, refuse};

use crate::limits::check_value;
use crate::operators::{characters, like};
use crate::value::Value;

type Outcome = Result<Value<'static>>;
pub type Body = fn(&[Value]) -> Outcome;

pub const ARGUMENTS_MAX: usize = 127;

pub struct Function {
    pub arguments: RangeInclusive<usize>,
    /// The type that the metadata declares, which is Tarantool's even where the value has another.
    pub kind: FieldType,
    /// A NULL argument makes the result NULL.
    pub strict: bool,
    pub body: Body,
}

pub fn named(name: &str) -> Option<Function> {
    use FieldType::*;
    let (arguments, kind, body): (_, _, Body) = match name {
        "ABS" => (1..=1, Number, abs),
        "CHAR" => (0..=ARGUMENTS_MAX, String, from_code_points),
        "GREATEST" => (2..=ARGUMENTS_MAX, Scalar, |values| pick(values, Ord::max)),
        "HEX" => (1..=1, String, |values| hex(&values[0]).map(Value::string)),
        "LEAST" => (2..=ARGUMENTS_MAX, Scalar, |values| pick(values, Ord::min)),
        "LENGTH" | "CHAR_LENGTH" | "CHARACTER_LENGTH" => (1..=1, Integer, length),
        "LIKE" => (2..=3, Integer, like),
        "LOWER" => (1..=1, String, |values| recase(&values[0], str::to_lowercase)),
        "NULLIF" => (2..=2, Scalar, null_if),
        "POSITION" => (2..=2, Integer, position),
        "QUOTE" => (1..=1, String, quote),
        "REPLACE" => (3..=3, String, replace),
        "ROUND" => (1..=2, Integer, round),
        "SUBSTR" => (2..=3, String, substring),
        "TRIM" => (1..=2, String, trim::<true, true>),
        "TYPEOF" => (1..=1, String, type_of),
        "UNICODE" => (1..=1, String, first_code_point),
        "UPPER" => (1..=1, String, |values| recase(&values[0], str::to_uppercase)),
        "ZEROBLOB" => (1..=1, Varbinary, zeroes),
        _ => return None,
    };
    let strict = !matches!(name, "CHAR" | "HEX" | "NULLIF" | "QUOTE" | "TYPEOF" | "ZEROBLOB");
    Some(Function { arguments, kind, strict, body })
}

fn abs(values: &[Value]) -> Outcome {
    match values[0] {
        Value::Int(value) => Ok(Value::Int(value.abs())),
        Value::Double(_) | Value::Text(_) => Ok(Value::Double(values[0].float()?.abs())),
        _ => Err(values[0].inconsistent("a number")),
    }
}

fn round(values: &[Value]) -> Outcome {
    let digits = values.get(1).map_or(Ok(0), Value::integer)?.clamp(0, 30);
    let (value, scale) = (values[0].float()?, 10f64.powi(digits as i32));
    let has_fraction = (value * scale).abs() < 2f64.powi(52);
    Ok(Value::Double(if has_fraction { (value * scale).round() / scale } else { value }))
}

fn pick<'a>(values: &'a [Value], better: fn(Value<'a>, Value<'a>) -> Value<'a>) -> Outcome {
    let mut rest = values[1..].iter().map(|value| value.borrowed().comparable());
    let first = values[0].borrowed().comparable()?;
    rest.try_fold(first, |best, next| Ok(better(best, next?))).map(Value::into_owned)
}

fn null_if(values: &[Value]) -> Outcome {
    let first = values[0].borrowed().comparable()?;
    Ok(if first == values[1] { Value::Null } else { first.into_owned() })
}

fn type_of(values: &[Value]) -> Outcome {
    let kind = if values[0].is_null() { FieldType::Boolean } else { values[0].kind() };
    Ok(Value::string(kind.name()))
}

fn from_code_points(values: &[Value]) -> Outcome {
    let character = |value: &Value| {
        let code = if value.is_null() { 0 } else { value.integer()? };
        Ok(code.try_into().ok().and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER))
    };
    values.iter().map(character).collect::<Result<String>>().map(Value::string)
}

fn first_code_point(values: &[Value]) -> Outcome {
    let first = String::from_utf8_lossy(&values[0].text()?).chars().next();
    Ok(first.map_or(Value::Null, |first| Value::Int(u32::from(first).into())))
}

fn hex(value: &Value) -> Result<String> {
    let bytes = if value.is_null() { Default::default() } else { value.text()? };
    check_value(bytes.len() * 2)?;
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    Ok(nibbles.map(|nibble| char::from(b"0123456789ABCDEF"[usize::from(nibble)])).collect())
}

fn quote(values: &[Value]) -> Outcome {
    Ok(match &values[0] {
        Value::Null => Value::string("NULL"),
        Value::Binary(_) => Value::string(format!("X'{}'", hex(&values[0])?)),
        Value::Text(text) => {
            Value::string([b"'", &replaced(text, b"'", b"''")?[..], b"'"].concat())
        }
        Value::Int(value) => Value::Int(*value),
        other => Value::string(other.text()?),
    })
}

fn zeroes(values: &[Value]) -> Outcome {
    let len = if values[0].is_null() { 0 } else { values[0].integer()?.max(0) as usize };
    check_value(len)?;
    Ok(Value::Binary(vec![0; len].into()))
}

fn recase(value: &Value, convert: fn(&str) -> String) -> Outcome {
    match value {
        Value::Binary(_) => Err(value.inconsistent("a string")),
        _ => Ok(Value::string(convert(&String::from_utf8_lossy(&value.text()?)))),
    }
}

/// The bytes of a binary value, or the characters of any other. `bytes` come from `value`.
fn units<'a>(
    value: &Value,
    bytes: &'a [u8],
) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
    let binary = matches!(value, Value::Binary(_));
    let (single, text) = if binary { (bytes, &[][..]) } else { (&[][..], bytes) };
    single.chunks(1).chain(characters(text))
}

fn part_of(value: &Value, bytes: &[u8], range: Range<usize>) -> Outcome {
    let part = bytes[range].to_vec().into();
    Ok(if matches!(value, Value::Binary(_)) { Value::Binary(part) } else { Value::Text(part) })
}

fn length(values: &[Value]) -> Outcome {
    Ok(Value::Int(units(&values[0], &values[0].text()?).count() as i128))
}

/// Bytes as text with a character for each, so that `str`'s linear-time search serves any bytes.
fn widened(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

fn position(values: &[Value]) -> Outcome {
    let (needle, haystack) = match (&values[0], &values[1]) {
        (Value::Text(a), Value::Text(b)) | (Value::Binary(a), Value::Binary(b)) => (a, b),
        (Value::Text(_) | Value::Binary(_), other) => {
            return Err(other.inconsistent(values[0].kind().name()));
        }
        (other, _) => return Err(other.inconsistent("a string")),
    };
    let wide = widened(haystack);
    let before = wide.find(&widened(needle)).map(|at| &haystack[..wide[..at].chars().count()]);
    Ok(Value::Int(before.map_or(0, |before| units(&values[1], before).count() as i128 + 1)))
}

fn replaced(text: &[u8], from: &[u8], to: &[u8]) -> Result<Vec<u8>> {
    if from.is_empty() {
        return Ok(text.to_vec());
    }
    let (wide, wide_from) = (widened(text), widened(from));
    let count = wide.matches(&wide_from).count();
    check_value(text.len() - count * from.len() + count * to.len())?;
    Ok(wide.replace(&wide_from, &widened(to)).chars().map(|byte| byte as u8).collect())
}

fn replace(values: &[Value]) -> Outcome {
    replaced(&values[0].text()?, &values[1].text()?, &values[2].text()?).map(Value::string)
}

/// Counts from 1, or from the end if negative. A negative length takes what is before the start.
fn substring(values: &[Value]) -> Outcome {
    let (value, bytes) = (&values[0], values[0].text()?);
    let count = units(value, &bytes).count() as i128;
    let start = match values[1].integer()? {
        start @ 0.. => start - 1,
        start => count + start,
    };
    let end =
        values.get(2).map_or(Ok(count.max(start)), |len| len.integer().map(|len| start + len))?;
    let offset =
        |at: i128| units(value, &bytes).take(at.clamp(0, count) as usize).map(<[u8]>::len).sum();
    part_of(value, &bytes, offset(start.min(end))..offset(start.max(end)))
}

pub fn trim<const LEADING: bool, const TRAILING: bool>(values: &[Value]) -> Outcome {
    let (value, bytes) = (&values[0], values[0].text()?);
    let unwanted = match (values.get(1), value) {
        (Some(unwanted), _) => unwanted.text()?,
        (None, Value::Binary(_)) => b"\0".into(),
        (None, Value::Bool(_)) => refuse!(INCONSISTENT_TYPES, "TRIM cannot take a boolean"),
        (None, _) => b" ".into(),
    };
    let unwanted: foldhash::HashSet<_> = units(value, &unwanted).collect();
    let leading = units(value, &bytes).take_while(|unit| LEADING && unwanted.contains(unit));
    let start = leading.map(<[u8]>::len).sum();
    let backwards = units(value, &bytes[start..]).rev();
    let trailing = backwards.take_while(|unit| TRAILING && unwanted.contains(unit));
    part_of(value, &bytes, start..bytes.len() - trailing.map(<[u8]>::len).sum::<usize>())
}
