use roundhouse_formats::definition::{FieldDef, FieldType};
use roundhouse_formats::msgpack::{DEPTH_MAX, Pack, Value, decode, encode};
use roundhouse_formats::tuple;
use roundhouse_formats::update::{OPERATIONS_MAX, update};

use crate::generate::{datetime_of, decimal_of, for_seeds};

fn updated(tuple: &Value, ops: Value) -> Result<Value, u32> {
    let field = |name: &str, kind| FieldDef::new(name, kind, false);
    let fields = [field("id", FieldType::Any), field("a.b", FieldType::Double)];
    let mut out = Vec::new();
    update(&encode(tuple), &encode(&ops), 1, &fields, &mut out).map_err(|error| error.code().0)?;
    Ok(decode(&out).unwrap())
}

fn sum(old: impl Into<Value>, operator: &str, term: impl Into<Value>) -> Result<Value, u32> {
    Ok(updated(&tuple![old.into()], tuple![tuple![operator, "id", term.into()]])?[0].clone())
}

#[test]
fn failures_carry_tarantools_codes() {
    let tuple = tuple![1, 10, "hello", Value::Map(vec![("k".into(), tuple![1])])];
    for (ops, code) in [
        (tuple![1], 1),
        (tuple![tuple![]], 1),
        (tuple![tuple!["=", 1.5, 1]], 1),
        (tuple![tuple![":", 3, -9, 1, "x"]], 25),
        (tuple![tuple![":", 3, 0, 1, "x"]], 25),
        (tuple![tuple!["+", 3, 1]], 26),
        (tuple![tuple!["&", 2, -1]], 26),
        (tuple![tuple!["=", 1u64 << 31, 1]], 26),
        (tuple![tuple!["=", 9, 1], tuple!["?", 2, 1]], 28),
        (tuple![tuple!["=", 2]], 28),
        (tuple![tuple!["#", 2, 0]], 29),
        (tuple![tuple!["=", 2, 1], tuple!["+", 2, 1]], 29),
        (tuple![tuple!["!", "[4].k", 1]], 29),
        (tuple![tuple!["=", "[4].k[0]", 1]], 29),
        (tuple![tuple!["=", "[4][*]", 1]], 29),
        (tuple![tuple!["=", 0, 1]], 37),
        (tuple![tuple!["=", 6, 1]], 37),
        (tuple![tuple!["+", 2, u64::MAX]], 95),
        (tuple![tuple!["=", "nobody", 1]], 201),
        (tuple![tuple!["=", "[4].x.y", 1]], 201),
    ] {
        assert_eq!(updated(&tuple, ops.clone()), Err(code), "{ops}");
    }
}

#[test]
fn a_float_sum_shrinks_except_in_a_double_field() {
    let (first, second) = (tuple!["+", "id", 1], tuple!["+", "a.b", 1]);
    for ops in [tuple![first.clone(), second.clone()], tuple![second, first]] {
        assert_eq!(updated(&tuple![0.5, 0.5], ops), Ok(tuple![1.5f32, 1.5f64]));
    }
    assert_eq!(sum(0.1, "+", 1), Ok(1.1.into()));
}

#[test]
fn decimal_sums_round_to_38_digits() {
    let nines = "9".repeat(38);
    for (old, term, expected) in [
        ("1.50", "-1.5", Ok("0.00")),
        ("1e3", "2e5", Ok("201e3")),
        (&nines, "0.4", Ok(&nines[..])),
        (&nines, "0.5", Err(160)),
        (&format!("0.{nines}"), "9", Ok(&format!("10.{}", "0".repeat(36)))),
        ("-1", "1e-38", Ok(&format!("-0.{nines}"))),
    ] {
        assert_eq!(sum(decimal_of(old), "+", decimal_of(term)), expected.map(decimal_of));
    }
    assert_eq!(sum(0.1, "-", decimal_of("1")), Ok(decimal_of("-0.9")));
    assert_eq!(sum(decimal_of("1"), "+", f64::NAN), Err(26));
    for_seeds(3000, |rng| {
        let [a, b] = [(); 2].map(|()| i128::from(rng.i64(..) >> rng.u32(..64)));
        let (scale, extra) = (rng.i32(-15..20), rng.u32(..18));
        let at = |digits: i128, scale: i32| decimal_of(&format!("{digits}e{}", -scale));
        let finer = scale + extra as i32;
        assert_eq!(sum(at(a, scale), "-", at(b, finer)), Ok(at(a * 10i128.pow(extra) - b, finer)));
    });
}

fn interval(amounts: &[(u64, i64)]) -> Value {
    let mut payload = vec![amounts.len() as u8];
    for (unit, amount) in amounts {
        payload.pack_uint(*unit).pack_int(*amount);
    }
    Value::Ext(6, payload)
}

#[test]
fn intervals_move_datetimes() {
    // Days since 1970 of 2024-01-31, 2024-02-29, 2024-03-02, 2024-03-29 and 2024-03-31.
    let [jan_31, feb_29, mar_2, mar_29, mar_31] =
        [19_753, 19_782, 19_784, 19_811, 19_813].map(|day| day * 86_400 - 3600);
    let local = |seconds| datetime_of(seconds, 0, 120);
    for (from, month_end, to) in
        [(jan_31, 0, mar_2), (jan_31, 1, feb_29), (feb_29, 1, mar_29), (feb_29, 2, mar_31)]
    {
        assert_eq!(sum(local(from), "+", interval(&[(1, 1), (8, month_end)])), Ok(local(to)));
    }
    let epoch = || datetime_of(0, 0, 0);
    let mixed = interval(&[(2, 1), (4, 1), (7, 1)]);
    assert_eq!(sum(epoch(), "-", mixed.clone()), Ok(datetime_of(-608_401, 999_999_999, 0)));
    assert_eq!(sum(mixed, "-", interval(&[(2, 1), (4, 3)])), Ok(interval(&[(4, -2), (7, 1)])));
    assert_eq!(sum(epoch(), "+", interval(&[(0, i32::MAX.into())])), Err(29));
    assert_eq!(sum(epoch(), "+", 1), Err(26));
    for_seeds(2000, |rng| {
        let (start, cycles) = (rng.i64(-1 << 40..1 << 40), rng.i64(-99..99));
        let moved = sum(local(start), "+", interval(&[(0, cycles * 400)]));
        assert_eq!(moved, Ok(local(start + cycles * 146_097 * 86_400)));
    });
}

#[test]
fn a_result_cannot_nest_too_deep() {
    let nest = |depth| (0..depth).fold(Value::from(0), |inner, _| tuple![inner]);
    let set = |depth| updated(&nest(100), tuple![tuple!["=", "[1]".repeat(100), nest(depth)]]);
    assert_eq!(set(DEPTH_MAX - 100), Ok(nest(DEPTH_MAX)));
    assert_eq!(set(DEPTH_MAX - 99), Err(20));
}

#[test]
fn the_most_operations_apply_to_a_wide_tuple() {
    let (fields, most) = (200_000, u64::from(OPERATIONS_MAX));
    let tuple: Value = (0..fields).collect();
    let backwards = |count| (0..count).map(|at| tuple!["+", fields - at * 50, 1]).collect();
    let expected = (0..fields).map(|at| at + u64::from(at % 50 == 49)).collect();
    assert!(updated(&tuple, backwards(most)) == Ok(expected));
    assert_eq!(updated(&tuple, backwards(most + 1)), Err(1));
    let by_name = (0..most).map(|at| tuple!["=", "a.b", at]).collect();
    assert_eq!(updated(&tuple![0, 0], by_name), Ok(tuple![0, most - 1]));
}
