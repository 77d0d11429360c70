//! Expressions with their names resolved, and their evaluation.

use std::cmp::Ordering;

use roundhouse_formats::Result;
use roundhouse_formats::definition::FieldType;

use crate::functions::Body;
use crate::limits::Budget;
use crate::operators::{self, Arithmetic, Comparison};
use crate::value::{Fields, Value};

#[derive(Clone, Debug)]
pub struct Expr {
    pub op: Op,
    pub operands: Vec<Expr>,
    /// The type that the metadata declares.
    pub kind: FieldType,
}

#[derive(Clone, Debug)]
pub enum Op {
    Literal(Value<'static>),
    Column(usize),
    Parameter(usize),
    Aggregate(usize),
    Arithmetic(Arithmetic),
    Compare(Comparison),
    Concatenate,
    And,
    Or,
    Not,
    IsNull,
    /// The operand, then the two bounds.
    Between,
    /// The operand, then the list.
    In,
    /// The operand if there is one, pairs of WHEN and THEN, then ELSE.
    Case,
    Coalesce,
    Cast,
    Call {
        body: Body,
        strict: bool,
    },
}

/// What an expression can refer to.
#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub row: Fields<'a>,
    pub parameters: Fields<'a>,
    pub aggregates: &'a [Value<'static>],
}

impl Expr {
    pub fn leaf(op: Op, kind: FieldType) -> Self {
        Self { op, operands: Vec::new(), kind }
    }

    pub fn literal(value: Value<'static>) -> Self {
        let kind = value.kind();
        Self::leaf(Op::Literal(value), kind)
    }

    pub fn column(&self) -> Option<usize> {
        if let Op::Column(at) = self.op { Some(at) } else { None }
    }

    /// Whether this is a column that may hold values of several types.
    pub fn is_mixed(&self) -> bool {
        self.column().is_some() && self.kind.contains(FieldType::Scalar)
    }

    pub fn contains(&self, wanted: fn(&Op) -> bool) -> bool {
        wanted(&self.op) || self.operands.iter().any(|operand| operand.contains(wanted))
    }

    /// Whether it has one value throughout an execution.
    pub fn is_constant(&self) -> bool {
        !self.contains(|op| matches!(op, Op::Column(_) | Op::Aggregate(_)))
    }

    #[inline]
    pub fn holds(&self, scope: &Scope) -> Result<bool> {
        Ok(self.truth(scope)? == Some(true))
    }

    #[inline]
    pub fn pack(&self, scope: &Scope, out: &mut Vec<u8>) -> Result<()> {
        match self.op {
            Op::Column(at) => out.extend_from_slice(scope.row.packed(at)),
            _ => self.evaluate(scope)?.pack(out),
        }
        Ok(())
    }

    #[inline]
    pub fn evaluate<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>> {
        match &self.op {
            Op::Column(at) => Ok(scope.row.value(*at)),
            Op::Parameter(at) => Ok(scope.parameters.value(*at)),
            Op::Literal(value) => Ok(value.borrowed()),
            _ => self.compute(scope),
        }
    }

    fn compute<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>> {
        let operand = |at: usize| self.operands[at].evaluate(scope);
        match self.op {
            Op::Literal(_) | Op::Column(_) | Op::Parameter(_) => self.evaluate(scope),
            Op::Aggregate(at) => Ok(scope.aggregates[at].borrowed()),
            Op::Arithmetic(arithmetic) => arithmetic.apply(&operand(0)?, &operand(1)?),
            Op::Concatenate => operators::concatenate(operand(0)?, &operand(1)?),
            Op::Cast => operand(0)?.cast(self.kind),
            Op::Case => self.choose(scope)?.evaluate(scope),
            Op::Coalesce => {
                let mut values = self.operands.iter().map(|operand| operand.evaluate(scope));
                values.find(|value| !matches!(value, Ok(Value::Null))).unwrap_or(Ok(Value::Null))
            }
            Op::Call { body, strict } => {
                let values = evaluate_all(&self.operands, scope)?;
                if strict && values.iter().any(Value::is_null) {
                    Ok(Value::Null)
                } else {
                    body(&values)
                }
            }
            Op::Compare(_) | Op::And | Op::Or | Op::Not | Op::IsNull | Op::Between | Op::In => {
                self.truth(scope).map(Value::from)
            }
        }
    }

    fn truth(&self, scope: &Scope) -> Result<Option<bool>> {
        let first = || self.operands[0].evaluate(scope);
        let each = self.operands.iter().map(|operand| operand.truth(scope));
        match self.op {
            Op::And => settle(false, each),
            Op::Or => settle(true, each),
            Op::Not => Ok(self.operands[0].truth(scope)?.map(|truth| !truth)),
            Op::IsNull => Ok(Some(first()?.is_null())),
            Op::Compare(test) => {
                Ok(self.order(&first()?, 1, scope)?.map(|order| test.holds(order)))
            }
            Op::Between => {
                let value = first()?;
                let above = self.order(&value, 1, scope)?.map(Ordering::is_ge);
                let below = self.order(&value, 2, scope)?.map(Ordering::is_le);
                settle(false, [Ok(above), Ok(below)].into_iter())
            }
            Op::In => {
                let value = first()?;
                let equal = |at| Ok(self.order(&value, at, scope)?.map(Ordering::is_eq));
                settle(true, (1..self.operands.len()).map(equal))
            }
            _ => self.evaluate(scope)?.truth(),
        }
    }

    /// How `first`, the value of the first operand, compares with the operand at `other`.
    fn order(&self, first: &Value, other: usize, scope: &Scope) -> Result<Option<Ordering>> {
        let other = &self.operands[other];
        let mixed = self.operands[0].is_mixed() || other.is_mixed();
        operators::compare(first, &other.evaluate(scope)?, mixed)
    }

    fn choose(&self, scope: &Scope) -> Result<&Expr> {
        let last = self.operands.len() - 1;
        let subject = (last % 2 == 1).then(|| self.operands[0].evaluate(scope)).transpose()?;
        for at in (last % 2..last).step_by(2) {
            let chosen = match &subject {
                Some(subject) => self.order(subject, at, scope)? == Some(Ordering::Equal),
                None => self.operands[at].holds(scope)?,
            };
            if chosen {
                return Ok(&self.operands[at + 1]);
            }
        }
        Ok(&self.operands[last])
    }
}

/// AND or OR in three-valued logic: the first `decisive` operand ends it.
fn settle(
    decisive: bool,
    truths: impl Iterator<Item = Result<Option<bool>>>,
) -> Result<Option<bool>> {
    let mut outcome = Some(!decisive);
    for truth in truths {
        match truth? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => outcome = None,
        }
    }
    Ok(outcome)
}

pub fn evaluate_all<'a>(exprs: &'a [Expr], scope: &Scope<'a>) -> Result<Vec<Value<'a>>> {
    let mut budget = Budget::default();
    let values = exprs.iter().map(|expr| {
        let value = expr.evaluate(scope)?;
        budget.charge(value.memory_bytes()).map(|()| value)
    });
    values.collect()
}
