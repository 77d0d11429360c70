//! Runs SELECT and VALUES: grouping, DISTINCT, sorting and LIMIT.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use roundhouse_formats::msgpack::Pack;
use roundhouse_formats::{Result, refuse};

use super::Run;
use super::scan::{Buffers, Visit};
use crate::aggregate::{Accumulator, Aggregate};
use crate::expr::{Expr, Scope, evaluate_all};
use crate::limits::Budget;
use crate::plan::{Grouping, Query, Rows, Select, Shortcut};
use crate::value::{Fields, Value};

type Key = Vec<Value<'static>>;

fn key_of(exprs: &[Expr], scope: &Scope) -> Result<Key> {
    evaluate_all(exprs, scope)?
        .into_iter()
        .map(|value| Ok(value.comparable()?.into_owned()))
        .collect()
}

fn key_bytes(key: &Key) -> usize {
    2 * size_of::<Key>() + key.iter().map(Value::memory_bytes).sum::<usize>()
}

#[inline]
fn pack_row(outputs: &[Expr], scope: &Scope, budget: &mut Budget, out: &mut Vec<u8>) -> Result<()> {
    out.pack_array(outputs.len() as u32);
    for output in outputs {
        let before = out.len();
        output.pack(scope, out)?;
        budget.charge(out.len() - before)?;
    }
    Ok(())
}

/// Turns the rows that a SELECT finds into its result.
struct Output<'a> {
    select: &'a Select,
    out: &'a mut Vec<u8>,
    budget: Budget,
    /// The rows from `offset` up to `end` are wanted.
    offset: usize,
    end: usize,
    passed: usize,
    seen: BTreeSet<Key>,
    unsorted: Vec<(Key, Vec<u8>)>,
}

impl Output<'_> {
    /// Returns whether more rows are wanted.
    #[inline]
    fn add(&mut self, scope: &Scope) -> Result<bool> {
        let Select { outputs, distinct, sort_keys, .. } = self.select;
        if *distinct {
            let key = key_of(outputs, scope)?;
            let bytes = key_bytes(&key);
            if !self.seen.insert(key) {
                return Ok(true);
            }
            self.budget.charge(bytes)?;
        }
        if sort_keys.is_empty() {
            self.passed += 1;
            if self.passed > self.offset {
                pack_row(outputs, scope, &mut self.budget, self.out)?;
            }
            return Ok(self.passed < self.end);
        }
        let (key, mut row) = (key_of(sort_keys, scope)?, Vec::new());
        self.budget.charge(key_bytes(&key))?;
        pack_row(outputs, scope, &mut self.budget, &mut row)?;
        self.unsorted.push((key, row));
        if self.unsorted.len() / 2 > self.end {
            self.keep_first_sorted();
        }
        Ok(true)
    }

    fn keep_first_sorted(&mut self) {
        self.unsorted.sort_by(|(a, _), (b, _)| {
            let terms = a.iter().zip(b).zip(&self.select.descending);
            let mut orders =
                terms.map(|((a, b), descending)| if *descending { b.cmp(a) } else { a.cmp(b) });
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
        for (key, row) in self.unsorted.drain(self.end.min(self.unsorted.len())..) {
            self.budget.refund(key_bytes(&key) + row.len().saturating_sub(3));
        }
    }

    #[inline]
    fn finish(mut self) -> u32 {
        if !self.unsorted.is_empty() {
            self.keep_first_sorted();
            self.passed = self.unsorted.len();
            self.unsorted.iter().skip(self.offset).for_each(|(_, row)| self.out.extend(row));
        }
        self.passed.saturating_sub(self.offset) as u32
    }
}

#[derive(Clone)]
struct Group {
    /// Gives the columns that are neither grouped nor aggregated.
    row: Vec<u8>,
    states: Vec<Accumulator>,
}

impl Group {
    fn add(&mut self, aggregates: &[Aggregate], scope: &Scope, budget: &mut Budget) -> Result<()> {
        let mut represents = true;
        for (aggregate, state) in aggregates.iter().zip(&mut self.states) {
            let is_best = aggregate.add(state, scope, budget)?;
            if aggregate.is_extreme() {
                represents = is_best || state.count == 0;
            }
        }
        if represents {
            budget.refund(self.row.len());
            scope.row.bytes.clone_into(&mut self.row);
            budget.charge(self.row.len())?;
        }
        Ok(())
    }
}

impl Run<'_> {
    /// Appends the rows of the result, and returns how many there are.
    #[inline]
    pub(super) fn query(
        &self,
        query: &Query,
        buffers: &mut Buffers,
        out: &mut Vec<u8>,
    ) -> Result<u32> {
        let mut budget = Budget::default();
        let select = match query {
            Query::Select(select) => select,
            Query::Values(rows) => {
                rows.iter().try_for_each(|row| pack_row(row, &self.scope, &mut budget, out))?;
                return Ok(rows.len() as u32);
            }
        };
        let limit =
            select.limit.as_ref().map_or(Ok(usize::MAX), |limit| self.count("LIMIT", limit))?;
        let offset = select.offset.as_ref().map_or(Ok(0), |offset| self.count("OFFSET", offset))?;
        if limit == 0 {
            return Ok(0);
        }
        let (end, seen, unsorted) = (offset.saturating_add(limit), BTreeSet::new(), Vec::new());
        let mut output = Output { select, out, budget, offset, end, passed: 0, seen, unsorted };
        match &select.grouping {
            Some(grouping) => self.group(grouping, buffers, &mut output)?,
            None => self.rows(&select.source, end, buffers, &mut |scope| output.add(scope))?,
        }
        Ok(output.finish())
    }

    fn count(&self, clause: &str, expr: &Expr) -> Result<usize> {
        let number = expr.evaluate(&self.scope)?.number().ok();
        match number.map(|number| number.fit(roundhouse_formats::definition::FieldType::Unsigned)) {
            Some(Ok(Value::Int(count))) => Ok(count as usize),
            _ => refuse!(SQL_EXECUTE, "{clause} takes an integer that is not negative"),
        }
    }

    #[inline]
    fn rows(
        &self,
        source: &Rows,
        expected: usize,
        buffers: &mut Buffers,
        visit: Visit,
    ) -> Result<()> {
        match source {
            Rows::Table(access) => self.scan(access, expected, buffers, visit),
            Rows::One(Some(filter)) if !filter.holds(&self.scope)? => Ok(()),
            Rows::One(_) => visit(&self.scope).map(drop),
        }
    }

    #[inline(never)]
    fn group(&self, grouping: &Grouping, buffers: &mut Buffers, output: &mut Output) -> Result<()> {
        let Grouping { keys, aggregates, having, shortcut } = grouping;
        let empty =
            Group { row: Vec::new(), states: vec![Accumulator::default(); aggregates.len()] };
        let mut groups = BTreeMap::new();
        if keys.is_empty() {
            let only = groups.entry(Key::new()).or_insert(empty.clone());
            if let Shortcut::Count(space) = shortcut {
                only.states[0].count = self.data.count(*space)?;
            }
        }
        if !matches!(shortcut, Shortcut::Count(_)) {
            let (first_only, budget) = (*shortcut == Shortcut::First, &mut output.budget);
            let expected = if first_only { 1 } else { usize::MAX };
            self.rows(&output.select.source, expected, buffers, &mut |scope| {
                let mut added_bytes = 0;
                let group = groups.entry(key_of(keys, scope)?).or_insert_with_key(|key| {
                    added_bytes =
                        key_bytes(key) + size_of::<Group>() + size_of_val(&empty.states[..]);
                    empty.clone()
                });
                budget.charge(added_bytes)?;
                group.add(aggregates, scope, budget)?;
                Ok(!first_only || group.states[0].count == 0)
            })?;
        }
        let mut spans = Vec::new();
        for Group { row, states } in groups.into_values() {
            let values =
                aggregates.iter().zip(states).map(|(aggregate, state)| aggregate.finish(state));
            let values = values.collect::<Result<Vec<_>>>()?;
            let row =
                if row.is_empty() { Fields::default() } else { Fields::split(&row, &mut spans)? };
            let scope = Scope { row, aggregates: &values, ..self.scope };
            if having.as_ref().map_or(Ok(true), |having| having.holds(&scope))?
                && !output.add(&scope)?
            {
                break;
            }
        }
        Ok(())
    }
}
