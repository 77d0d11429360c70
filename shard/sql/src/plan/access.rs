//! Chooses the index that a statement reads, and the part of it.

use std::sync::Arc;

use roundhouse_formats::definition::{FieldType, IndexDef, IndexKind, KeyPart, SpaceDef};

use crate::expr::{Expr, Op};
use crate::operators::Comparison;

pub struct Access {
    pub table: Arc<SpaceDef>,
    pub index: u32,
    /// What the first parts of the index equal. At most one has several values.
    pub prefix: Vec<Constraint>,
    /// The bounds on the part after those, in the order that the walk meets them.
    pub start: Option<Constraint>,
    pub end: Option<Constraint>,
    pub reverse: bool,
    pub hashed: bool,
    /// A key finds at most one row.
    pub single: bool,
    /// The rows come in the order that was asked for.
    pub ordered: bool,
    /// Absent if every row that the walk finds is wanted.
    pub filter: Option<Expr>,
}

pub struct Constraint {
    pub part: KeyPart,
    /// The type of the column, which may be wider than the part's.
    pub column: FieldType,
    /// For a prefix, no values means IS NULL.
    pub values: Vec<Expr>,
    pub inclusive: bool,
}

/// A condition on one column that an index can serve.
struct Term<'a> {
    column: usize,
    test: Comparison,
    values: &'a [Expr],
}

/// Returns how many conditions are joined by AND.
fn collect_terms<'a>(filter: &'a Expr, terms: &mut Vec<Term<'a>>) -> usize {
    let operands = &filter.operands[..];
    let mut add = |column: &Expr, test, values: &'a [Expr]| {
        if let Some(column) = column.column().filter(|_| values.iter().all(Expr::is_constant)) {
            terms.push(Term { column, test, values });
        }
    };
    match filter.op {
        Op::And => return operands.iter().map(|operand| collect_terms(operand, terms)).sum(),
        Op::Compare(test) => {
            add(&operands[0], test, &operands[1..]);
            add(&operands[1], test.mirrored(), &operands[..1]);
        }
        Op::In if operands.len() > 1 => add(&operands[0], Comparison::Equal, &operands[1..]),
        Op::IsNull => add(&operands[0], Comparison::Equal, &[]),
        Op::Between => {
            add(&operands[0], Comparison::GreaterOrEqual, &operands[1..2]);
            add(&operands[0], Comparison::LessOrEqual, &operands[2..]);
        }
        _ => {}
    }
    1
}

impl Access {
    /// `order` is of columns, each with whether it is descending.
    pub fn choose(table: Arc<SpaceDef>, filter: Option<Expr>, order: &[(usize, bool)]) -> Self {
        let mut terms = Vec::new();
        let conditions = filter.as_ref().map_or(0, |filter| collect_terms(filter, &mut terms));
        let candidates =
            table.indexes.iter().map(|index| Self::through(&table, index, &terms, order));
        // Reversed, so that the lowest index wins a tie.
        let best = candidates.rev().max_by_key(Self::merit).expect("a table has a primary index");
        Self { filter: filter.filter(|_| conditions > best.prefix.len()), ..best }
    }

    fn merit(&self) -> (bool, usize, usize, bool) {
        let bounds = self.start.iter().chain(&self.end).count();
        (self.single, self.prefix.len(), bounds, self.ordered)
    }

    fn through(
        table: &Arc<SpaceDef>,
        index: &IndexDef,
        terms: &[Term],
        order: &[(usize, bool)],
    ) -> Self {
        use Comparison::*;
        let find = |part: &KeyPart, tests: &[Comparison], values_max: usize| {
            let usable = terms.iter().filter(|term| {
                term.column == part.field as usize
                    && tests.contains(&term.test)
                    && (usize::from(!part.nullable)..=values_max).contains(&term.values.len())
            });
            usable.min_by_key(|term| term.values.len()).map(|term| Constraint {
                part: *part,
                column: table.fields[term.column].kind,
                values: term.values.to_vec(),
                inclusive: !matches!(term.test, Less | Greater),
            })
        };
        let mut prefix = Vec::<Constraint>::new();
        for part in &index.parts {
            let has_list = prefix.iter().any(|fixed| fixed.values.len() > 1);
            let Some(equal) = find(part, &[Equal], if has_list { 1 } else { usize::MAX }) else {
                break;
            };
            prefix.push(equal);
        }
        let (whole, hashed) = (prefix.len() == index.parts.len(), index.kind == IndexKind::Hash);
        if hashed && !whole {
            prefix.clear();
        }
        let next = index.parts.get(prefix.len()).filter(|_| !hashed);
        let low = next.and_then(|part| find(part, &[Greater, GreaterOrEqual], 1));
        let high = next.and_then(|part| find(part, &[Less, LessOrEqual], 1));
        let direction =
            (!hashed || whole).then(|| direction(table, index, &prefix, order)).flatten();
        let reverse = direction == Some(true);
        let (start, end) = if reverse { (high, low) } else { (low, high) };
        let single = whole && index.unique && prefix.iter().all(|fixed| !fixed.values.is_empty());
        let (table, ordered) = (table.clone(), direction.is_some() || order.is_empty());
        Self {
            table,
            index: index.id,
            prefix,
            start,
            end,
            reverse,
            hashed,
            single,
            ordered,
            filter: None,
        }
    }
}

/// Whether the index gives `order` backwards, or `None` if it does not give it at all.
fn direction(
    table: &SpaceDef,
    index: &IndexDef,
    prefix: &[Constraint],
    order: &[(usize, bool)],
) -> Option<bool> {
    let varies = |column: usize| {
        !prefix.iter().any(|fixed| fixed.part.field as usize == column && fixed.values.len() <= 1)
    };
    // The primary key breaks the ties of an index, and then there are none left.
    let own = |part: &&KeyPart| index.parts.iter().any(|own| own.field == part.field);
    let tie_breakers = table.indexes[0].parts.iter().filter(|part| !own(part));
    let walked = index.parts.iter().chain(tie_breakers).map(|part| part.field as usize);
    let mut reverse = None;
    let wanted = order.iter().filter(|(column, _)| varies(*column));
    for (&(column, descending), walked) in wanted.zip(walked.filter(|column| varies(*column))) {
        if column != walked || *reverse.get_or_insert(descending) != descending {
            return None;
        }
    }
    Some(reverse == Some(true))
}
