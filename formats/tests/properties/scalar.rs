use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hasher};

use roundhouse_formats::decimal::Decimal;
use roundhouse_formats::definition::FieldType::{self, *};
use roundhouse_formats::msgpack::{Token, Value, encode};
use roundhouse_formats::scalar::{compare, describe, hash, hint, hint_is_exact};
use roundhouse_formats::tuple;

use crate::generate::{self, any_encoding, decimal_of, for_seeds, token};

const INDEXABLE: [FieldType; 11] = [
    Unsigned,
    String,
    Number,
    Double,
    Integer,
    Boolean,
    Varbinary,
    Scalar,
    FieldType::Decimal,
    Uuid,
    Datetime,
];

/// Bytes that sort as the value should. A number is spelled out in full.
fn sort_key(value: &Value) -> (u8, Vec<u8>) {
    let text = match value {
        Value::Nil => return (0, vec![]),
        Value::Boolean(value) => return (1, vec![u8::from(*value)]),
        Value::String(text) => return (5, text.as_bytes().into()),
        Value::Binary(bytes) => return (6, bytes.clone()),
        Value::Ext(2, bytes) => return (7, bytes.clone()),
        Value::Ext(4, bytes) => {
            let mut key = [&bytes[..], &[0; 4]].concat()[..12].to_vec();
            key[7] ^= 0x80;
            key[..8].reverse();
            key[8..].reverse();
            return (8, key);
        }
        Value::Ext(_, payload) => Decimal::decode(payload).unwrap().to_string(),
        Value::Integer(number) => number.to_string(),
        _ => format!("{:.1100}", value.as_f64().unwrap()).replace("inf", &"9".repeat(320)),
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let digits = format!("{:0>320}{fraction:0<1100}", whole.trim_start_matches('-')).into_bytes();
    match text.as_bytes()[0] {
        b'N' => (2, vec![]),
        b'-' if digits.iter().any(|digit| *digit != b'0') => {
            (3, digits.iter().map(|d| !d).collect())
        }
        _ => (4, digits),
    }
}

fn hashed(token: Token) -> u64 {
    let mut hasher = DefaultHasher::new();
    hash(token, &mut hasher);
    hasher.finish()
}

fn check_pair(a: Token, b: Token, expected: Ordering) {
    assert_eq!((compare(a, b), compare(b, a)), (expected, expected.reverse()), "{a:?} {b:?}");
    if expected.is_eq() {
        assert_eq!(hashed(a), hashed(b), "{a:?} {b:?}");
    }
    let nullable = a == Token::Nil || b == Token::Nil;
    for kind in INDEXABLE {
        if [a, b].iter().all(|token| *token == Token::Nil || kind.accepts(*token)) {
            let by_hint = hint(kind, a).cmp(&hint(kind, b));
            let undecided = by_hint.is_eq() && !hint_is_exact(kind, nullable, hint(kind, a));
            assert!(by_hint == expected || undecided, "{kind:?} {a:?} {b:?}");
        }
    }
}

#[test]
fn order_hashes_and_hints_agree_with_values_spelled_out() {
    for_seeds(8, |rng| {
        let mut values: Vec<_> = (0..2000)
            .map(|_| {
                let value = generate::scalar(rng);
                (sort_key(&value), any_encoding(rng, &value))
            })
            .collect();
        values.sort();
        for (at, (a_key, a)) in values.iter().enumerate() {
            for (b_key, b) in values[at..].iter().take(6).chain([&values[rng.usize(..2000)]]) {
                check_pair(token(a), token(b), a_key.cmp(b_key));
            }
        }
    });
}

#[test]
fn a_float_is_told_from_the_decimals_just_beside_it() {
    for_seeds(5000, |rng| {
        let float = Value::F64(rng.f64() * 10f64.powi(rng.i32(-38..1)));
        let decimal = decimal_of(&format!("{:.38}", float.as_f64().unwrap()));
        let expected = sort_key(&float).cmp(&sort_key(&decimal));
        check_pair(token(&encode(&float)), token(&encode(&decimal)), expected);
    });
}

#[test]
fn decimals_keep_their_digits() {
    for_seeds(3000, |rng| {
        let text = generate::decimal_text(rng);
        let bytes = encode(&decimal_of(&text));
        let (decimal, mut packed) = (Decimal::from_token(token(&bytes)).unwrap(), Vec::new());
        decimal.pack(&mut packed);
        assert_eq!(packed, bytes);
        assert_eq!(decimal.to_float(), text.parse::<f64>().unwrap());
        assert!(text.contains('e') || decimal.to_string() == text.trim_end_matches('.'));
    });
}

#[test]
fn hints_spend_their_bits_on_the_value() {
    assert_eq!(hint(Unsigned, Token::Uint(u64::MAX - 1)), u64::MAX - 1);
    assert_eq!(hint(String, Token::Str(b"abcdefghi")), u64::from_be_bytes(*b"abcdefgh"));
    for kind in [Unsigned, Integer, Number, Scalar] {
        assert!(hint_is_exact(kind, true, hint(kind, Token::Uint(123_456_789_012))));
    }
    assert!(INDEXABLE.iter().all(|kind| kind.is_indexable() && hint(*kind, Token::Nil) == 0));
}

#[test]
fn each_value_is_accepted_by_exactly_its_types() {
    let cases: [(Value, &[FieldType]); 12] = [
        (Value::Nil, &[]),
        (1.into(), &[Unsigned, Number, Integer, Scalar]),
        ((-1).into(), &[Number, Integer, Scalar]),
        (1f32.into(), &[Number, Scalar]),
        (1f64.into(), &[Number, Double, Scalar]),
        ("a".into(), &[String, Scalar]),
        (decimal_of("1"), &[Number, Scalar, FieldType::Decimal]),
        (Value::Ext(2, vec![0; 16]), &[Scalar, Uuid]),
        (generate::datetime_of(0, 1, 60), &[Scalar, Datetime]),
        (Value::Ext(6, vec![1, 3, 5]), &[Interval]),
        (Value::Ext(99, vec![1]), &[]),
        (tuple![], &[Array]),
    ];
    for (value, expected) in cases {
        let bytes = encode(&value);
        let kinds = INDEXABLE.into_iter().chain([Interval, Array, Map]);
        let accepting: Vec<_> = kinds.filter(|kind| kind.accepts(token(&bytes))).collect();
        assert_eq!(accepting, expected, "{value}");
        assert!(Any.accepts(token(&bytes)));
    }
}

#[test]
fn malformed_extensions_are_refused() {
    for value in [
        Value::Ext(1, vec![]),
        Value::Ext(1, vec![0]),
        Value::Ext(1, vec![0, 0x11]),
        Value::Ext(1, vec![0, 0xac]),
        decimal_of(&"9".repeat(39)),
        decimal_of("10e37"),
        decimal_of("1e-39"),
        Value::Ext(2, vec![0; 15]),
        Value::Ext(4, vec![0; 12]),
        generate::datetime_of(i64::MAX, 0, 0),
        generate::datetime_of(0, 1_000_000_000, 0),
        Value::Ext(6, vec![1, 9, 1]),
        Value::Ext(6, vec![1, 8, 3]),
        Value::Ext(6, vec![2, 0, 1]),
    ] {
        assert!(!Any.accepts(token(&encode(&value))), "{value}");
    }
}

#[test]
fn descriptions_are_readable_and_short() {
    let map = Value::Map(vec![("k".into(), Value::Nil), (2.into(), true.into())]);
    let value = tuple![1, -2.0, "a\n", decimal_of("-0.050"), map, &b"\x01\xff"[..]];
    assert_eq!(
        describe(&encode(&value)),
        r#"[1, -2.0, "a\n", -0.050, {"k": null, 2: true}, 0x01ff]"#
    );
    assert!(describe(&[0x91; 100_000]).len() < 130);
    assert!(describe(&encode(&"é".repeat(100_000).into())).ends_with("é..."));
    for_seeds(2000, |rng| {
        let mut bytes = encode(&generate::nested(rng, 2, generate::scalar));
        generate::damage(rng, &mut bytes);
        let text = describe(&bytes);
        assert!(text.len() < 130 && !text.contains('\n'), "{text}");
    });
}
