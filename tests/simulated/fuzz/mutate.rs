//! Small changes to values, text and bytes, which leave most of an input's structure standing.

use fastrand::Rng;
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::tuple;

const WORDS: &str = "tree hash unsigned string number double integer boolean varbinary scalar \
    decimal uuid datetime array map any unique is_nullable temporary core field type name id doc \
    space universe role user sequence function memtx max_id = + - & | ^ : ! # [1] [2].a .a [*] \
    [\"a\"] ( ) [ ] { } , ' \" ? * / % || < NULL NOT AND OR IN SELECT FROM WHERE DISTINCT DESC t u \
    0 -1 1.5 1e999 4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 \
    99999999999GiB 0-99999999999 true é \u{feff} \0 \r";

pub fn pick<'a, T>(random: &mut Rng, items: &'a [T]) -> &'a T {
    &items[random.usize(..items.len())]
}

fn word(random: &mut Rng) -> &'static str {
    let count = WORDS.split(' ').count();
    WORDS.split(' ').nth(random.usize(..count)).unwrap()
}

/// A neighbour of `old`, a small number, or one at the edge of some width.
pub fn number(random: &mut Rng, old: u64) -> u64 {
    match random.u8(..8) {
        0..3 => old.wrapping_add_signed(random.i64(-2..=2)),
        3..5 => random.u64(..16),
        5 => *pick(random, &[272, 280, 281, 284, 285, 288, 296, 304, 312, 330, 340, 512, 4096]),
        _ => (u64::MAX >> pick(random, &[0, 1, 7, 32, 33, 48, 56]))
            .wrapping_add_signed(random.i64(-1..=1)),
    }
}

fn fresh(random: &mut Rng) -> Value {
    match random.u8(..12) {
        0 => Value::Nil,
        1 => random.bool().into(),
        2 => number(random, 0).into(),
        3 => (number(random, 0) as i64).wrapping_neg().into(),
        4 => (*pick(random, &[f64::NAN, f64::INFINITY, -0.0, 1.0, 1e19, -1e300, 5e-324])).into(),
        5 => (*pick(random, &[f32::NAN, f32::MAX, 0.5])).into(),
        6 => word(random).into(),
        7 => Value::Binary(vec![random.u8(..); *pick(random, &[0, 1, 20, 130, 5000])]),
        8 => {
            let len = *pick(random, &[0, 1, 2, 3, 8, 16, 21]);
            let byte = |_| *pick(random, &[0, 1, 0x1c, 0x1d, 0x7f, 0x99, 0xd2, 0xff]);
            let data = (0..len).map(byte).collect();
            Value::Ext(random.i8(0..7), data)
        }
        9 => (0..random.u8(..3)).map(|_| fresh(random)).collect(),
        10 => Value::Map((0..random.u8(..3)).map(|_| (fresh(random), fresh(random))).collect()),
        _ => (0..*pick(random, &[1, 126, 300])).fold(tuple![], |inner, _| tuple![inner]),
    }
}

/// Drops, repeats or swaps an item.
pub fn list<T: Clone>(random: &mut Rng, items: &mut Vec<T>) {
    if items.is_empty() {
        return;
    }
    let [from, to] = [(); 2].map(|()| random.usize(..items.len()));
    match random.u8(..3) {
        0 => drop(items.remove(from)),
        1 => items.insert(to, items[from].clone()),
        _ => items.swap(from, to),
    }
}

pub fn value(random: &mut Rng, target: &mut Value) {
    let (choice, at) = (random.u8(..16), random.usize(..1 << 16));
    match target {
        Value::Array(items) if choice < 12 && !items.is_empty() => {
            let at = at % items.len();
            value(random, &mut items[at]);
        }
        Value::Array(items) if choice < 14 => list(random, items),
        Value::Array(items) if choice < 15 => items.push(fresh(random)),
        Value::Map(pairs) if choice < 13 && !pairs.is_empty() => {
            let at = at % pairs.len();
            let (key, item) = &mut pairs[at];
            value(random, if choice == 0 { key } else { item });
        }
        Value::Map(pairs) if choice < 14 => list(random, pairs),
        Value::Map(pairs) if choice < 15 => pairs.push((word(random).into(), fresh(random))),
        Value::Integer(old) if choice < 12 => {
            *target = number(random, old.as_u64().unwrap_or(0)).into();
        }
        Value::String(old) if choice < 13 => {
            *target = text(random, old.as_str().unwrap_or_default()).into();
        }
        Value::Boolean(old) if choice < 12 => *old ^= true,
        Value::Ext(_, data) if choice < 12 => bytes(random, data),
        _ => *target = fresh(random),
    }
}

/// Changes whole words and signs.
pub fn text(random: &mut Rng, old: &str) -> String {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || *byte > 127;
    let mut tokens: Vec<_> = old.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)).collect();
    for _ in 0..random.u8(1..3) {
        let at = random.usize(..=tokens.len());
        match random.u8(..6) {
            0 => list(random, &mut tokens),
            1 => tokens.insert(at, word(random).as_bytes()),
            2 => {
                let run = tokens[at..tokens.len().min(at + random.usize(1..9))].to_vec();
                tokens.splice(at..at, run.repeat(*pick(random, &[1, 1, 2, 300])));
            }
            _ => {
                let next = tokens[at..].iter_mut().find(|token| token.iter().all(is_word));
                next.into_iter().for_each(|token| *token = word(random).as_bytes());
            }
        }
        tokens.truncate(4000);
    }
    String::from_utf8(tokens.concat()).unwrap()
}

pub fn bytes(random: &mut Rng, target: &mut Vec<u8>) {
    let at = random.usize(..target.len().max(1));
    match (random.u8(..8), target.get_mut(at..).unwrap_or_default()) {
        (0, _) => list(random, target),
        (1, _) => target.truncate(at),
        (2 | 3, [byte, ..]) => *byte ^= 1 << random.u8(..8),
        (4 | 5, [byte, ..]) => *byte = random.u8(0xc0..0xe0),
        (_, rest) => {
            let (new, width) = (number(random, 0).to_le_bytes(), 1 << random.u8(..4));
            rest.iter_mut().zip(&new[..width]).for_each(|(byte, new)| *byte = *new);
        }
    }
}

/// Encodes a mutant of `original`, which is now and then not MessagePack at all.
pub fn packed(random: &mut Rng, original: &Value) -> Vec<u8> {
    let mut mutant = original.clone();
    (0..*pick(random, &[0, 1, 1, 1, 2, 4])).for_each(|_| value(random, &mut mutant));
    let mut packed = encode(&mutant);
    if random.u8(..8) == 0 {
        bytes(random, &mut packed);
    }
    packed
}
