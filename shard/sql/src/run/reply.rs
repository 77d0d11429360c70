//! The bodies of replies.

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::iproto::sql;
use roundhouse_formats::msgpack::Pack;

use crate::expr::{Expr, Op};
use crate::plan::{Action, Plan};
use crate::value::Fields;

/// The names and types of a result's columns.
pub struct Metadata {
    names: Vec<String>,
    /// As it is before any parameter is bound.
    packed: Vec<u8>,
    /// A column is a parameter, and takes the type of its value.
    varies: bool,
}

impl Metadata {
    pub fn new(names: Vec<Option<String>>, outputs: &[Expr]) -> Self {
        let mut unnamed = 0;
        let mut numbered = || {
            unnamed += 1;
            format!("COLUMN_{unnamed}")
        };
        let names: Vec<_> =
            names.into_iter().map(|name| name.unwrap_or_else(&mut numbered)).collect();
        let mut packed = Vec::new();
        pack_fields(names.iter().zip(outputs.iter().map(|output| output.kind.name())), &mut packed);
        let varies = outputs.iter().any(|output| matches!(output.op, Op::Parameter(_)));
        Self { names, packed, varies }
    }

    pub fn memory_bytes(&self) -> usize {
        2 * self.packed.len()
    }

    #[inline]
    pub fn pack(&self, outputs: &[Expr], parameters: Fields, out: &mut Vec<u8>) {
        out.pack_uint(sql::METADATA);
        if !self.varies {
            return out.extend_from_slice(&self.packed);
        }
        let kinds = outputs.iter().map(|output| match output.op {
            Op::Parameter(at) => match parameters.value(at).kind() {
                FieldType::Scalar => "boolean",
                FieldType::String => "text",
                FieldType::Double => "numeric",
                kind => kind.name(),
            },
            _ => output.kind.name(),
        });
        pack_fields(self.names.iter().zip(kinds), out);
    }
}

fn pack_fields(
    fields: impl ExactSizeIterator<Item = (impl AsRef<[u8]>, &'static str)>,
    out: &mut Vec<u8>,
) {
    out.pack_array(fields.len() as u32);
    for (name, kind) in fields {
        out.pack_map(2).pack_uint(sql::FIELD_NAME).pack_str(name);
        out.pack_uint(sql::FIELD_TYPE).pack_str(kind);
    }
}

/// What a statement with no result did.
#[derive(Default)]
pub struct Changes {
    pub rows: u64,
    pub generated_ids: Vec<i64>,
}

impl Changes {
    pub fn of(rows: u64) -> Self {
        Self { rows, generated_ids: Vec::new() }
    }

    pub fn pack(&self, out: &mut Vec<u8>) {
        let ids = &self.generated_ids;
        out.pack_map(1).pack_uint(sql::INFO).pack_map(1 + u32::from(!ids.is_empty()));
        out.pack_uint(sql::ROW_COUNT).pack_uint(self.rows);
        if !ids.is_empty() {
            out.pack_uint(sql::AUTOINCREMENT_IDS).pack_array(ids.len() as u32);
            ids.iter().copied().fold(out, Pack::pack_int);
        }
    }
}

pub fn pack_prepared(id: u32, plan: &Plan, out: &mut Vec<u8>) {
    let mut names = vec![&b"?"[..]; plan.parameters.count];
    for (name, &at) in &plan.parameters.named {
        // `$n` may share a position with a name, which sorts after it.
        if names[at] == b"?" || names[at] < &name[..] {
            names[at] = name;
        }
    }
    out.pack_map(3 + u32::from(matches!(plan.action, Action::Query(..))));
    out.pack_uint(sql::STATEMENT_ID).pack_uint(id.into());
    out.pack_uint(sql::BIND_COUNT).pack_uint(names.len() as u64).pack_uint(sql::BIND_METADATA);
    pack_fields(names.into_iter().map(|name| (name, "ANY")), out);
    if let Action::Query(_, metadata) = &plan.action {
        out.pack_uint(sql::METADATA).pack_raw(&metadata.packed);
    }
}
