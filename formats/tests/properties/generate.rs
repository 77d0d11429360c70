//! Random values, and random ways to encode them.

use fastrand::Rng;
use roundhouse_formats::msgpack::{Pack, Reader, Token, Value};

/// Runs `case` once per seed, and names the seed that fails.
pub fn for_seeds(seeds: u64, case: impl Fn(&mut Rng)) {
    struct Running(u64);
    impl Drop for Running {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("failed with seed {}", self.0);
            }
        }
    }
    for seed in 0..seeds {
        let running = Running(seed);
        case(&mut Rng::with_seed(running.0));
    }
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

pub fn token(bytes: &[u8]) -> Token<'_> {
    Reader::new(bytes).token().unwrap()
}

/// Small, or beside a power of two.
pub fn integer(rng: &mut Rng) -> Value {
    let base = if rng.bool() { 0 } else { pick(rng, &[1i128, -1]) << rng.u32(0..=64) };
    let value = (base + rng.i128(-2..=2)).clamp(i64::MIN.into(), u64::MAX.into());
    u64::try_from(value).map_or(Value::from(value as i64), Value::from)
}

pub fn float(rng: &mut Rng) -> Value {
    let value = match rng.u8(..5) {
        0 => pick(rng, &[f64::NAN, f64::INFINITY, -f64::INFINITY, -0.0, 5e-324, 1e38, 1e39, 2e39]),
        1 => f64::from(rng.i8(-20..20)) / 10.0,
        2 => integer(rng).as_f64().unwrap(),
        3 => f64::from(rng.i8(-9..9)) * 2f64.powi(rng.i32(-135..135)),
        _ => (rng.f64() - 0.5) * 10f64.powi(rng.i32(-40..40)),
    };
    if rng.u8(..4) == 0 { Value::F32(value as f32) } else { Value::F64(value) }
}

/// The extension for text such as `-1.50` or `12e3`.
pub fn decimal_of(text: &str) -> Value {
    let (number, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let fraction_digits = number.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let mut nibbles: Vec<u8> = number
        .bytes()
        .filter(u8::is_ascii_digit)
        .map(|c| c - b'0')
        .skip_while(|d| *d == 0)
        .collect();
    nibbles.push(if text.starts_with('-') { 0xd } else { 0xc });
    if nibbles.len() % 2 == 1 {
        nibbles.insert(0, 0);
    }
    let mut payload = Vec::new();
    payload.pack_int(fraction_digits as i64 - exponent.parse::<i64>().unwrap());
    payload.extend(nibbles.chunks(2).map(|pair| pair[0] << 4 | pair[1]));
    Value::Ext(1, payload)
}

/// Often equal, or nearly, to something that [`integer`] or [`float`] makes.
pub fn decimal_text(rng: &mut Rng) -> String {
    let near = float(rng).as_f64().filter(|value| value.abs() < 1e37).unwrap_or(1.0);
    let whole_digits = format!("{:.0}", near.abs()).len();
    match rng.u8(..4) {
        0 => format!("{}.{}", integer(rng), "0".repeat(rng.usize(..4))),
        1 => format!("{}e{}", rng.i8(-9..9), rng.i32(-38..38)),
        2 => format!("{near:.*}", 38 - whole_digits),
        _ => format!("{near:.*}", rng.usize(..=38 - whole_digits)),
    }
}

pub fn datetime_of(seconds: i64, nanos: u32, offset_minutes: i16) -> Value {
    let mut payload = seconds.to_le_bytes().to_vec();
    if (nanos, offset_minutes) != (0, 0) {
        payload.pack_raw(&nanos.to_le_bytes()).pack_raw(&offset_minutes.to_le_bytes());
        payload.pack_raw(&[0, 0]);
    }
    Value::Ext(4, payload)
}

pub fn scalar(rng: &mut Rng) -> Value {
    let len = pick(rng, &[0, 1, 2, 7, 8, 9, 10, 40]);
    let mut bytes = |len: usize| (0..len).map(|_| pick(rng, b"\0aaaab")).collect::<Vec<_>>();
    let (text, uuid) = (bytes(len), bytes(16));
    match rng.u8(..13) {
        0 => pick(rng, &[Value::Nil, true.into(), false.into()]),
        1 | 2 => String::from_utf8(text).unwrap().into(),
        3 => Value::Binary(text),
        4 => Value::Ext(2, uuid),
        5 => datetime_of(
            rng.i64(-1..2) << pick(rng, &[0, 47]),
            pick(rng, &[0, 1, 999_999_999]),
            pick(rng, &[0, 180]),
        ),
        6 | 7 => float(rng),
        8 | 9 => decimal_of(&decimal_text(rng)),
        _ => integer(rng),
    }
}

/// Arrays and maps of what `leaf` makes. Maps have some of the keys `a`, `b` and `c`.
pub fn nested(rng: &mut Rng, depth: u32, leaf: fn(&mut Rng) -> Value) -> Value {
    match rng.u8(..4) {
        0 if depth > 0 => array(rng, depth - 1, leaf),
        1 if depth > 0 => {
            let keys = &["a", "b", "c"][rng.usize(..=3)..];
            Value::Map(
                keys.iter().map(|key| ((*key).into(), nested(rng, depth - 1, leaf))).collect(),
            )
        }
        _ => leaf(rng),
    }
}

pub fn array(rng: &mut Rng, depth: u32, leaf: fn(&mut Rng) -> Value) -> Value {
    (0..pick(rng, &[0, 1, 2, 3, 4, 5, 15, 16])).map(|_| nested(rng, depth, leaf)).collect()
}

/// Encodes with heads of any width that fits.
fn pack_oddly(rng: &mut Rng, value: &Value, out: &mut Vec<u8>) {
    let mut head = |forms: &[(u8, usize)], number: u64| {
        let fits = |(_, bytes): &&(u8, usize)| u128::from(number) >> (bytes * 8) == 0;
        let (marker, bytes) = *pick(rng, &forms.iter().filter(fits).collect::<Vec<_>>());
        out.pack_raw(&[marker]).pack_raw(&number.to_be_bytes()[8 - bytes..]);
    };
    match value {
        Value::Integer(number) => match (number.as_u64(), number.as_i64()) {
            (Some(small @ ..128), _) => head(&[(0xcc, 1), (0xd0, 1), (0xd1, 2), (0xd2, 4)], small),
            (Some(large), _) => head(&[(0xcc, 1), (0xcd, 2), (0xce, 4), (0xcf, 8)], large),
            (_, negative) => head(&[(0xd3, 8)], negative.unwrap() as u64),
        },
        Value::String(text) => {
            head(&[(0xd9, 1), (0xda, 2), (0xdb, 4)], text.as_bytes().len() as u64);
            out.pack_raw(text.as_bytes());
        }
        Value::Binary(bytes) => {
            head(&[(0xc4, 1), (0xc5, 2), (0xc6, 4)], bytes.len() as u64);
            out.pack_raw(bytes);
        }
        Value::Ext(kind, payload) => {
            head(&[(0xc7, 1), (0xc8, 2), (0xc9, 4)], payload.len() as u64);
            out.pack_raw(&[*kind as u8]).pack_raw(payload);
        }
        Value::Array(items) => {
            head(&[(0xdc, 2), (0xdd, 4)], items.len() as u64);
            items.iter().for_each(|item| out.extend(any_encoding(rng, item)));
        }
        Value::Map(pairs) => {
            head(&[(0xde, 2), (0xdf, 4)], pairs.len() as u64);
            let items = pairs.iter().flat_map(|(key, value)| [key, value]);
            items.for_each(|item| out.extend(any_encoding(rng, item)));
        }
        _ => _ = out.pack_value(value),
    }
}

pub fn any_encoding(rng: &mut Rng, value: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    if rng.bool() {
        pack_oddly(rng, value, &mut out);
    } else {
        out.pack_value(value);
    }
    out
}

/// Overwrites a few bytes.
pub fn damage(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.u8(1..4) {
        bytes[rng.usize(..bytes.len())] = rng.u8(..);
    }
}
