//! The operations of UPDATE and UPSERT.
//!
//! Most requests change a few top-level fields from left to right, and are applied in one pass
//! with no allocation. All others, and all that fail, go through a [`draft::Draft`].

mod compute;
mod draft;
mod operation;
pub mod path;

use crate::Result;
use crate::definition::{FieldDef, FieldType};
use crate::msgpack::{Pack, Reader};
use draft::Draft;
use operation::{Action, Operations};

pub const OPERATIONS_MAX: u32 = 4000;

/// Appends the updated tuple to `out`, or on an error appends nothing.
///
/// `fields` resolves names, and keeps a sum in a `Double` field from shrinking to 32 bits. So it
/// should also list, with empty names, fields that only an index gives a type.
#[inline]
pub fn update(
    tuple: &[u8],
    ops: &[u8],
    index_base: u32,
    fields: &[FieldDef],
    out: &mut Vec<u8>,
) -> Result<()> {
    apply(tuple, Operations::new(ops, index_base, fields)?, Misfit::Fails, out)
}

/// As [`update`], but a well-formed operation that does not fit this tuple is skipped.
#[inline]
pub fn upsert(
    tuple: &[u8],
    ops: &[u8],
    index_base: u32,
    fields: &[FieldDef],
    out: &mut Vec<u8>,
) -> Result<()> {
    apply(tuple, Operations::new(ops, index_base, fields)?, Misfit::IsSkipped, out)
}

/// Finds the errors that do not depend on a tuple.
pub fn check(ops: &[u8], index_base: u32, fields: &[FieldDef]) -> Result<()> {
    Operations::new(ops, index_base, fields)?.iter().try_for_each(|operation| operation.map(drop))
}

#[derive(Clone, Copy, PartialEq)]
enum Misfit {
    Fails,
    IsSkipped,
}

fn apply(tuple: &[u8], operations: Operations, misfit: Misfit, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    if apply_in_one_pass(tuple, &operations, out).is_some() {
        return Ok(());
    }
    out.truncate(start);
    apply_to_draft(tuple, &operations, misfit, out)
}

#[inline(always)]
fn apply_in_one_pass(tuple: &[u8], operations: &Operations, out: &mut Vec<u8>) -> Option<()> {
    let mut reader = Reader::new(tuple);
    let count = i64::from(reader.array().ok()?);
    // A head longer than it need be is rewritten, as Tarantool does.
    let mut uncopied = tuple;
    if tuple.len() - reader.rest().len() > 1 {
        out.pack_array(count as u32);
        uncopied = reader.rest();
    }
    let mut next_field = 0;
    for operation in operations.iter() {
        let operation = operation.ok()?;
        let field = operation.field + if operation.field < 0 { count } else { 0 };
        if field < next_field || field >= count || !operation.path.is_finished() {
            return None;
        }
        for _ in next_field..field {
            reader.step().ok()?;
        }
        out.pack_raw(&uncopied[..uncopied.len() - reader.rest().len()]);
        let old = reader.step().ok()?;
        match operation.action {
            Action::Set(value) => _ = out.pack_raw(value),
            Action::Compute(computation) => {
                let wide = is_double(operations.fields, field as usize);
                computation.apply(old).ok()?.pack(wide, out);
            }
            Action::Insert(_) | Action::Delete(_) => return None,
        }
        (uncopied, next_field) = (reader.rest(), field + 1);
    }
    out.pack_raw(uncopied);
    Some(())
}

#[inline(never)]
fn apply_to_draft(
    tuple: &[u8],
    operations: &Operations,
    misfit: Misfit,
    out: &mut Vec<u8>,
) -> Result<()> {
    // A malformed operation is reported before one that does not fit, wherever it stands.
    let decoded = operations.iter().collect::<Result<Vec<_>>>()?;
    let mut draft = Draft::new(tuple)?;
    for operation in decoded {
        if let (Err(fault), Misfit::Fails) = (draft.apply(&operation), misfit) {
            return Err(fault.at(operation.target));
        }
    }
    draft.pack(operations.fields, out);
    Ok(())
}

#[inline(always)]
fn is_double(fields: &[FieldDef], field: usize) -> bool {
    fields.get(field).is_some_and(|field| field.kind == FieldType::Double)
}
