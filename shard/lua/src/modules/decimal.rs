//! `decimal`. Sums are those of an UPDATE; the other operations are decNumber's.

use std::cmp::Ordering;
use std::ffi::c_int;

use dec::{Context, Rounding};
use roundhouse_formats::decimal::Decimal;

use crate::cdata::Cdata;
use crate::state::Module;
use crate::{Options, Outcome, Stack, value};

/// Three digits to a unit.
type Wide = dec::Decimal<13>;

const DIGITS: usize = 38;

pub const MODULE: Module = Module {
    name: c"decimal",
    source: "local decimal = ...
        require('ffi').metatype('decimal_t', decimal.metatable)
        decimal.metatable = nil
        return decimal",
    exports: |stack| {
        stack.set_natives(&[
            (c"new", |stack| give(stack, Some(operand(stack, 1)?))),
            (c"is_decimal", |stack| answer(stack, Decimal::read(stack, 1).is_some())),
            (c"abs", |stack| unary(stack, Context::<Wide>::abs)),
            (c"exp", |stack| unary(stack, Context::<Wide>::exp)),
            (c"ln", |stack| unary(stack, Context::<Wide>::ln)),
            (c"log10", |stack| unary(stack, Context::<Wide>::log10)),
            (c"sqrt", |stack| unary(stack, Context::<Wide>::sqrt)),
            (c"trim", |stack| unary(stack, |_, value| value.trim())),
            (c"scale", |stack| stack.return_number(scale(stack)?)),
            (c"precision", precision),
            (c"round", |stack| rescale(stack, scale(stack)?)),
            (c"rescale", |stack| rescale(stack, i32::MAX)),
        ]);
        stack.push_table(0, 0);
        stack.set_natives(&[
            (c"__tostring", |stack| stack.return_bytes(operand(stack, 1)?.to_string())),
            (c"__unm", |stack| unary(stack, Context::<Wide>::minus)),
            (c"__add", |stack| give(stack, operand(stack, 1)?.checked_add(operand(stack, 2)?))),
            (c"__sub", |stack| {
                give(stack, operand(stack, 1)?.checked_add(operand(stack, 2)?.negated()))
            }),
            (c"__mul", |stack| binary(stack, Context::<Wide>::mul)),
            (c"__div", |stack| binary(stack, Context::<Wide>::div)),
            (c"__mod", |stack| binary(stack, Context::<Wide>::rem)),
            (c"__pow", |stack| binary(stack, Context::<Wide>::pow)),
            (c"__eq", |stack| answer(stack, compare(stack).is_ok_and(Ordering::is_eq))),
            (c"__lt", |stack| answer(stack, compare(stack)?.is_lt())),
            (c"__le", |stack| answer(stack, compare(stack)?.is_le())),
        ]);
        stack.set_field(-2, c"metatable");
    },
};

/// With these limits a result has 38 digits, none finer than 10^-38.
fn context() -> Context<Wide> {
    let mut context = Context::<Wide>::default();
    context.set_precision(DIGITS).expect("13 units hold 39 digits");
    context.set_max_exponent(DIGITS as isize - 1).expect("it is in range");
    context.set_min_exponent(-1).expect("it is in range");
    context.set_rounding(Rounding::HalfUp);
    context
}

fn widen(value: Decimal) -> Wide {
    let (negative, coefficient, scale) = value.parts();
    let units = std::array::from_fn(|at| (coefficient / 1000u128.pow(at as u32) % 1000) as u16);
    let digits = coefficient.checked_ilog10().unwrap_or(0) + 1;
    Wide::from_raw_parts(digits, -scale, if negative { 0x80 } else { 0 }, units)
}

fn narrow(value: Wide) -> Option<Decimal> {
    let units = value.is_finite().then(|| value.coefficient_units())?;
    let coefficient = units.iter().rfold(0, |sum, unit| sum * 1000 + u128::from(*unit));
    Decimal::new(value.is_negative(), coefficient, -value.exponent())
}

fn operand(stack: Stack, at: c_int) -> Outcome<Decimal> {
    let converted = || match stack.bytes(at) {
        Some(text) => narrow(context().parse(text).ok()?),
        None => Decimal::from_token(value::scalar(stack, at, &Options::DEFAULT)?),
    };
    Decimal::read(stack, at)
        .or_else(converted)
        .ok_or_else(|| format!("argument {at} cannot be converted to a decimal").into())
}

fn give(stack: Stack, result: Option<Decimal>) -> Outcome {
    result.ok_or("the result is undefined or too large for a decimal")?.push(stack);
    Ok(1)
}

fn answer(stack: Stack, value: bool) -> Outcome {
    stack.push_bool(value);
    Ok(1)
}

fn unary(stack: Stack, apply: impl FnOnce(&mut Context<Wide>, &mut Wide)) -> Outcome {
    let mut value = widen(operand(stack, 1)?);
    apply(&mut context(), &mut value);
    give(stack, narrow(value))
}

fn binary(stack: Stack, apply: fn(&mut Context<Wide>, &mut Wide, &Wide)) -> Outcome {
    let right = widen(operand(stack, 2)?);
    unary(stack, |context, left| apply(context, left, &right))
}

fn compare(stack: Stack) -> Outcome<Ordering> {
    let (left, right) = (widen(operand(stack, 1)?), widen(operand(stack, 2)?));
    Ok(left.partial_cmp(&right).expect("decimals are finite"))
}

fn scale(stack: Stack) -> Outcome<i32> {
    Ok(operand(stack, 1)?.parts().2.max(0))
}

fn precision(stack: Stack) -> Outcome {
    let value = widen(operand(stack, 1)?);
    let digits = value.digits() as i32;
    stack.return_number((digits + value.exponent().max(0)).max(-value.exponent()))
}

fn rescale(stack: Stack, scale_max: i32) -> Outcome {
    let scale = stack.number_argument(2)? as i32;
    if !(0..=DIGITS as i32).contains(&scale) {
        return Err(format!("the scale must be from 0 to {DIGITS}").into());
    }
    let exponent = Wide::from(-scale.min(scale_max));
    unary(stack, |context, value| context.rescale(value, &exponent))
}
