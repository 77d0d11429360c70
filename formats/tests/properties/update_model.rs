//! Random updates against a model that edits decoded values one operation at a time.

use fastrand::Rng;
use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::tuple;
use roundhouse_formats::update::{check, update, upsert};

use crate::generate::{self, any_encoding, for_seeds, pick};

#[derive(Clone)]
enum Model {
    Leaf(Value),
    Changed(Value),
    Array(Vec<Model>),
    Map(Vec<(Value, Model)>),
}

impl Model {
    fn new(value: &Value) -> Self {
        match value {
            Value::Array(items) => Self::Array(items.iter().map(Self::new).collect()),
            Value::Map(pairs) => Self::Map(
                pairs.iter().map(|(key, value)| (key.clone(), Self::new(value))).collect(),
            ),
            leaf => Self::Leaf(leaf.clone()),
        }
    }

    fn value(&self) -> Value {
        match self {
            Self::Leaf(value) | Self::Changed(value) => value.clone(),
            Self::Array(items) => items.iter().map(Self::value).collect(),
            Self::Map(pairs) => {
                Value::Map(pairs.iter().map(|(key, value)| (key.clone(), value.value())).collect())
            }
        }
    }

    /// `None` if the operation does not fit.
    fn apply(&mut self, steps: &[Value], operator: &str, arguments: &[Value]) -> Option<()> {
        let Some((step, rest)) = steps.split_first() else {
            *self = Self::Changed(match (operator, &*self) {
                ("=", _) => arguments[0].clone(),
                (_, Self::Leaf(old)) => compute(old, operator, arguments)?,
                _ => return None,
            });
            return Some(());
        };
        let last = if rest.is_empty() { operator } else { "" };
        match self {
            Self::Array(items) => {
                let (at, len) = (step.as_i64()?, items.len());
                let at = if at < 0 { at + len as i64 + i64::from(last == "!") } else { at };
                match (last, usize::try_from(at).ok()?) {
                    ("!", at) if at <= len => items.insert(at, Self::new(&arguments[0])),
                    ("=", at) if at == len => items.push(Self::new(&arguments[0])),
                    ("#", at) if at < len => {
                        items.drain(at..len.min(at + arguments[0].as_u64()? as usize));
                    }
                    (_, at) => items.get_mut(at)?.apply(rest, operator, arguments)?,
                }
            }
            Self::Map(pairs) => match (last, pairs.iter().position(|(key, _)| key == step)) {
                ("!" | "=", None) if step.is_str() => {
                    pairs.push((step.clone(), Self::new(&arguments[0])))
                }
                ("#", Some(at)) if arguments[0] == 1.into() => _ = pairs.remove(at),
                (_, at) => pairs[at?].1.apply(rest, operator, arguments)?,
            },
            _ => return None,
        }
        Some(())
    }
}

fn compute(old: &Value, operator: &str, arguments: &[Value]) -> Option<Value> {
    let number = arguments[0].as_i64()?;
    Some(match operator {
        "+" => (old.as_i64()? + number).into(),
        "-" => (old.as_i64()? - number).into(),
        "&" => (old.as_u64()? & number as u64).into(),
        "|" => (old.as_u64()? | number as u64).into(),
        "^" => (old.as_u64()? ^ number as u64).into(),
        ":" => {
            let (mut text, cut) = (old.as_str()?.to_owned(), arguments[1].as_i64()?);
            let len = text.len() as i64;
            let start = if number < 0 { len + 1 + number } else { number.min(len) };
            let end = if cut < 0 { len + cut } else { start + cut }.clamp(start, len);
            text.replace_range(usize::try_from(start).ok()?..end as usize, arguments[2].as_str()?);
            text.into()
        }
        _ => return None,
    })
}

fn with_sorted_maps(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(with_sorted_maps).collect(),
        Value::Map(mut pairs) => {
            pairs.sort_by_key(|(key, _)| encode(key));
            Value::Map(
                pairs.into_iter().map(|(key, value)| (key, with_sorted_maps(value))).collect(),
            )
        }
        leaf => leaf,
    }
}

fn leaf(rng: &mut Rng) -> Value {
    if rng.u8(..4) == 0 { "hello"[rng.usize(..5)..].into() } else { rng.i64(-50..300).into() }
}

/// Steps that mostly follow the shape of `tuple`, and how a request spells them.
fn target(rng: &mut Rng, tuple: &Value) -> (Vec<Value>, Value) {
    if rng.bool() {
        let field = Value::from(rng.i64(-4..6));
        return (vec![field.clone()], field);
    }
    let (mut steps, mut text, mut reached) = (Vec::new(), String::new(), tuple);
    loop {
        if steps.is_empty() || reached.is_array() != (rng.u8(..10) == 0) {
            let at = rng.usize(..4);
            text += &format!("[{}]", at + 1);
            reached = &reached[at];
            steps.push(at.into());
        } else {
            let key = pick(rng, &["a", "b", "c", "d"]);
            text += &pick(rng, &[".k", "['k']", "[\"k\"]"]).replace('k', key);
            reached = &reached[key];
            steps.push(key.into());
        }
        if rng.u8(..10) >= if reached.is_array() || reached.is_map() { 8 } else { 1 } {
            return (steps, text.into());
        }
    }
}

#[test]
fn updates_and_upserts_match_the_model() {
    for_seeds(20_000, |rng| {
        let tuple = generate::array(rng, 2, leaf);
        let (mut model, mut ops, mut all_fit) = (Model::new(&tuple), Vec::new(), true);
        for _ in 0..pick(rng, &[0, 1, 1, 2, 2, 3, 8, 20]) {
            let operator = pick(rng, &["=", "=", "+", "-", "&", "|", "^", ":", "!", "#"]);
            let arguments = match operator {
                "=" | "!" => vec![generate::nested(rng, 1, leaf)],
                ":" => vec![rng.i64(-7..7).into(), rng.i64(-6..6).into(), "XY".into()],
                _ => vec![pick(rng, &[1, 1, 2, 200]).into()],
            };
            let (steps, target) = target(rng, &model.value());
            all_fit &= model.apply(&steps, operator, &arguments).is_some();
            ops.push(Value::Array([vec![operator.into(), target], arguments].concat()));
        }
        let (ops, expected) = (Value::Array(ops), with_sorted_maps(model.value()));
        let (old, encoded) = (any_encoding(rng, &tuple), any_encoding(rng, &ops));
        assert_eq!(check(&encoded, 0, &[]), Ok(()));

        let (mut upserted, mut updated) = (vec![0x92, 7], vec![0x92, 7]);
        upsert(&old, &encoded, 0, &[], &mut upserted).unwrap();
        assert_eq!(
            with_sorted_maps(decode(&upserted).unwrap()),
            tuple![7, expected],
            "{tuple} {ops}"
        );
        assert_eq!(update(&old, &encoded, 0, &[], &mut updated).is_ok(), all_fit, "{tuple} {ops}");
        assert_eq!(updated, if all_fit { upserted } else { vec![0x92, 7] });
    });
}

#[test]
fn damaged_operations_give_an_error_or_a_whole_tuple() {
    for_seeds(20_000, |rng| {
        let tuple = generate::array(rng, 2, generate::scalar);
        let (target, term) = (target(rng, &tuple).1, generate::scalar(rng));
        let mut ops = encode(&tuple![tuple![pick(rng, &["+", "-", "=", "#"]), target, term]]);
        if rng.bool() {
            generate::damage(rng, &mut ops[3..]);
        }
        let mut out = Vec::new();
        let outcome = upsert(&encode(&tuple), &ops, 0, &[], &mut out);
        assert_eq!(outcome, check(&ops, 0, &[]));
        assert_eq!(outcome.is_ok(), decode(&out).is_ok());
    });
}
