//! Walks the part of an index that a plan names, a page at a time.

use roundhouse_formats::Result;
use roundhouse_formats::definition::{FieldType, iterator};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::Pack;
use roundhouse_formats::scalar;

use super::Run;
use crate::expr::{Scope, evaluate_all};
use crate::plan::{Access, Constraint};
use crate::value::{Fields, Span, Value};

const FIRST_PAGE_ROWS: usize = 16;
const PAGE_ROWS_MAX: u32 = 512;
/// Pages stop growing once they are this large.
const PAGE_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Buffers {
    key: Vec<u8>,
    page: Vec<u8>,
    last: Vec<u8>,
    spans: Vec<Span>,
    key_spans: Vec<Span>,
}

impl Buffers {
    pub fn capacity(&self) -> usize {
        self.key.capacity() + self.page.capacity() + self.last.capacity()
    }
}

/// Takes a row, and returns whether it wants more.
pub type Visit<'v> = &'v mut dyn FnMut(&Scope) -> Result<bool>;

impl Constraint {
    /// Makes `value` comparable with the column, as a comparison would.
    #[inline]
    fn convert<'a>(&self, value: Value<'a>) -> Result<Value<'a>> {
        let token = value.token();
        if self.column.accepts(token) || value.is_null() || self.column.contains(FieldType::Scalar)
        {
            Ok(value)
        } else if !FieldType::Number.contains(self.column) {
            Err(value.mismatch(self.column.name()))
        } else if FieldType::Number.accepts(token) {
            Ok(value)
        } else {
            value.number()
        }
    }

    #[inline]
    fn value<'a>(&'a self, scope: &Scope<'a>) -> Result<Value<'a>> {
        self.convert(self.values[0].evaluate(scope)?)
    }

    /// `value` as a part of a key, unless nothing in the index can equal it.
    #[inline]
    fn key<'a>(&self, value: Value<'a>) -> Option<Value<'a>> {
        value.fit(self.part.kind).ok()
    }

    /// Where a walk from `bound` starts, and whether that is included. It may start early.
    fn start<'a>(&self, bound: Value<'a>, reverse: bool) -> Option<(Value<'a>, bool)> {
        match bound.fit(self.part.kind) {
            Ok(exact) => Some((exact, self.inclusive)),
            Err(Value::Double(bound)) => {
                let whole = if reverse { bound.floor() } else { bound.ceil() };
                self.key(Value::Double(whole)).map(|key| (key, true))
            }
            Err(_) => None,
        }
    }
}

impl Run<'_> {
    /// Visits the rows that pass the filter. `expected` is how many `visit` is likely to want.
    #[inline]
    pub(super) fn scan(
        &self,
        access: &Access,
        expected: usize,
        buffers: &mut Buffers,
        visit: Visit,
    ) -> Result<()> {
        let Some(list) = access.prefix.iter().find(|fixed| fixed.values.len() > 1) else {
            return self.walk(access, &Value::Null, expected, buffers, visit).map(drop);
        };
        let values = evaluate_all(&list.values, &self.scope)?.into_iter();
        let mut values = values.map(|value| list.convert(value)).collect::<Result<Vec<_>>>()?;
        values.sort();
        values.dedup();
        if access.reverse {
            values.reverse();
        }
        for value in &values {
            if !self.walk(access, value, expected, buffers, visit)? {
                break;
            }
        }
        Ok(())
    }

    /// `listed` is the value for the part that has a list. Returns whether `visit` wants more.
    fn walk(
        &self,
        access: &Access,
        listed: &Value,
        expected: usize,
        buffers: &mut Buffers,
        visit: Visit,
    ) -> Result<bool> {
        let Buffers { key, page, last, spans, key_spans } = buffers;
        let start = access.start.as_ref().map(|start| start.value(&self.scope)).transpose()?;
        let end = access.end.as_ref().map(|end| end.value(&self.scope)).transpose()?;
        if start.iter().chain(&end).any(Value::is_null) {
            return Ok(true);
        }
        let start = access.start.as_ref().zip(start);
        let start = start.and_then(|(start, bound)| start.start(bound, access.reverse));

        key.clear();
        key.pack_array(access.prefix.len() as u32 + u32::from(start.is_some()));
        for fixed in &access.prefix {
            let part = match fixed.values.len() {
                0 => Some(Value::Null),
                1 => fixed.key(fixed.value(&self.scope)?),
                _ => fixed.key(listed.borrowed()),
            };
            let Some(part) = part else { return Ok(true) };
            part.pack(key);
        }
        let iterator = match (&start, access.reverse) {
            _ if access.hashed && access.prefix.is_empty() => iterator::ALL,
            (None, true) if !access.single => iterator::REQ,
            (None, _) => iterator::EQ,
            (Some((_, true)), false) => iterator::GE,
            (Some((_, false)), false) => iterator::GT,
            (Some((_, true)), true) => iterator::LE,
            (Some((_, false)), true) => iterator::LT,
        };
        // An iterator that starts at a bound runs on past the prefix.
        let prefix = match &start {
            Some((bound, _)) => {
                bound.pack(key);
                Some(Fields::split(key, key_spans)?)
            }
            None => None,
        };
        let is_past_end = |row: &Fields| {
            let field = |constraint: &Constraint| row.value(constraint.part.field as usize);
            let left_prefix = prefix.is_some_and(|key| {
                access.prefix.iter().enumerate().any(|(at, fixed)| field(fixed) != key.value(at))
            });
            left_prefix
                || access.end.as_ref().zip(end.as_ref()).is_some_and(|(end, bound)| {
                    let order = scalar::compare(field(end).token(), bound.token());
                    let order = if access.reverse { order.reverse() } else { order };
                    order.is_gt() || order.is_eq() && !end.inclusive
                })
        };

        let mut limit = if access.single { 1 } else { expected.clamp(1, FIRST_PAGE_ROWS) as u32 };
        let (space, index) = (access.table.id, access.index);
        last.clear();
        loop {
            page.clear();
            let request = SpaceRequest {
                space,
                index,
                iterator,
                limit,
                key,
                after_tuple: last,
                ..Default::default()
            };
            let count = self.data.select(&request, page)?.count;
            let (mut rest, mut tuple) = (&page[..], &page[..0]);
            for _ in 0..count {
                let scope = Scope { row: Fields::split(rest, spans)?, ..self.scope };
                (tuple, rest) = rest.split_at(scope.row.bytes.len());
                if !access.single && is_past_end(&scope.row) {
                    return Ok(true);
                }
                if access.filter.as_ref().map_or(Ok(true), |filter| filter.holds(&scope))?
                    && !visit(&scope)?
                {
                    return Ok(false);
                }
            }
            if access.single || count < limit {
                return Ok(true);
            }
            tuple.clone_into(last);
            if page.len() < PAGE_BYTES {
                limit = (limit * 4).min(PAGE_ROWS_MAX);
            }
        }
    }
}
