//! Aggregate functions.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use roundhouse_formats::Result;
use roundhouse_formats::definition::FieldType;

use crate::expr::{Expr, Scope};
use crate::limits::{Budget, check_value};
use crate::operators::checked;
use crate::value::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    Count,
    Sum,
    Total,
    Average,
    Min,
    Max,
    Concatenate,
}

impl Fold {
    /// Also returns how many arguments it takes and the type that the metadata declares.
    pub fn named(name: &str) -> Option<(Self, RangeInclusive<usize>, FieldType)> {
        Some(match name {
            "COUNT" => (Self::Count, 0..=1, FieldType::Integer),
            "SUM" => (Self::Sum, 1..=1, FieldType::Number),
            "TOTAL" => (Self::Total, 1..=1, FieldType::Number),
            "AVG" => (Self::Average, 1..=1, FieldType::Number),
            "MIN" => (Self::Min, 1..=1, FieldType::Scalar),
            "MAX" => (Self::Max, 1..=1, FieldType::Scalar),
            "GROUP_CONCAT" => (Self::Concatenate, 1..=2, FieldType::String),
            _ => return None,
        })
    }
}

pub struct Aggregate {
    pub fold: Fold,
    pub distinct: bool,
    pub arguments: Vec<Expr>,
}

#[derive(Clone, Default)]
pub struct Accumulator {
    pub count: u64,
    integers: i128,
    doubles: Option<f64>,
    best: Option<Value<'static>>,
    text: Vec<u8>,
    seen: BTreeSet<Value<'static>>,
}

impl Aggregate {
    pub fn is_extreme(&self) -> bool {
        matches!(self.fold, Fold::Min | Fold::Max)
    }

    /// Returns whether the row is the new minimum or maximum.
    pub fn add(&self, state: &mut Accumulator, scope: &Scope, budget: &mut Budget) -> Result<bool> {
        let value =
            self.arguments.first().map_or(Ok(Value::Int(1)), |first| first.evaluate(scope))?;
        if value.is_null() {
            return Ok(false);
        }
        if self.distinct {
            if !state.seen.insert(value.borrowed().comparable()?.into_owned()) {
                return Ok(false);
            }
            budget.charge(value.memory_bytes())?;
        }
        state.count += 1;
        match self.fold {
            Fold::Count => {}
            Fold::Sum | Fold::Total | Fold::Average => match value.number()? {
                Value::Int(integer) => state.integers += integer,
                double => *state.doubles.get_or_insert(0.0) += double.float()?,
            },
            Fold::Min | Fold::Max => {
                let value = value.comparable()?;
                let beats = |best: &Value| {
                    if self.fold == Fold::Min { value < *best } else { value > *best }
                };
                if state.best.as_ref().is_none_or(beats) {
                    budget.charge(value.memory_bytes())?;
                    let beaten = state.best.replace(value.into_owned());
                    budget.refund(beaten.map_or(0, |beaten| beaten.memory_bytes()));
                    return Ok(true);
                }
            }
            Fold::Concatenate => {
                let before = state.text.len();
                match self.arguments.get(1).map(|second| second.evaluate(scope)).transpose()? {
                    _ if state.count == 1 => {}
                    None => state.text.push(b','),
                    Some(Value::Null) => {}
                    Some(separator) => state.text.extend_from_slice(&separator.text()?),
                }
                state.text.extend_from_slice(&value.text()?);
                check_value(state.text.len())?;
                budget.charge(state.text.len() - before)?;
            }
        }
        Ok(false)
    }

    pub fn finish(&self, state: Accumulator) -> Result<Value<'static>> {
        let total = state.integers as f64 + state.doubles.unwrap_or(0.0);
        Ok(match self.fold {
            Fold::Count => Value::Int(state.count.into()),
            Fold::Total => Value::double(total),
            _ if state.count == 0 => Value::Null,
            Fold::Sum if state.doubles.is_none() => checked(Some(state.integers))?,
            Fold::Sum => Value::double(total),
            Fold::Average => Value::double(total / state.count as f64),
            Fold::Min | Fold::Max => state.best.unwrap_or(Value::Null),
            Fold::Concatenate => Value::string(state.text),
        })
    }
}
