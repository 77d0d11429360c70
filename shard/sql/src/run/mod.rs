//! Carries out a plan.

mod change;
mod define;
mod query;
pub mod reply;
mod scan;
mod transaction;

use roundhouse_formats::iproto::key;
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::Data;

use self::reply::Changes;
use self::scan::Buffers;
pub use self::transaction::Savepoints;
use crate::expr::Scope;
use crate::plan::{Action, Plan};
use crate::syntax::Parameters;
use crate::value::{Fields, Span};

/// Memory that one execution after another reuses.
#[derive(Default)]
pub struct Scratch {
    parameters: Vec<Span>,
    buffers: Buffers,
}

impl Scratch {
    pub fn is_worth_keeping(&self) -> bool {
        self.buffers.capacity() <= 1 << 20
    }
}

/// One execution of a statement.
struct Run<'a> {
    data: &'a dyn Data,
    /// Holds only the parameters.
    scope: Scope<'a>,
}

#[inline]
pub fn execute(
    plan: &Plan,
    data: &dyn Data,
    (savepoints, session): (&Savepoints, u64),
    binds: &[u8],
    scratch: &mut Scratch,
    out: &mut Vec<u8>,
) -> Result<()> {
    let parameters = bind(&plan.parameters, binds, &mut scratch.parameters)?;
    let run = Run { data, scope: Scope { parameters, ..Scope::default() } };
    let buffers = &mut scratch.buffers;
    let changes = match &plan.action {
        Action::Query(query, metadata) => {
            metadata.pack(query.outputs(), parameters, out.pack_map(2));
            let head_end = out.pack_uint(key::DATA).pack_raw(&[0xdd, 0, 0, 0, 0]).len();
            let count = run.query(query, buffers, out)?;
            out[head_end - 4..head_end].copy_from_slice(&count.to_be_bytes());
            return Ok(());
        }
        Action::Insert(insert) => run.insert(insert, buffers)?,
        Action::Update(access, values) => run.update(access, values, buffers)?,
        Action::Delete(access) => run.delete(access, buffers)?,
        Action::Define(definition) => Changes::of(define::run(data, definition)?),
        Action::Control(control) => {
            savepoints.run(data, session, control).map(|()| Changes::of(0))?
        }
    };
    changes.pack(out);
    Ok(())
}

/// Finds each parameter's value in `binds`. One that is not given is NULL.
#[inline]
fn bind<'a>(
    parameters: &Parameters,
    binds: &'a [u8],
    spans: &'a mut Vec<Span>,
) -> Result<Fields<'a>> {
    let mut reader = Reader::new(binds);
    let Ok(given) = reader.array() else {
        refuse!(INVALID_MSGPACK, "SQL parameters must be an array")
    };
    spans.clear();
    spans.resize(parameters.count, (0, 0));
    for mut position in 0..given as usize {
        if let Token::Map(pairs) = reader.clone().token()? {
            let (1, Ok(_), Ok(name)) = (pairs, reader.map(), reader.str()) else {
                refuse!(INVALID_MSGPACK, "A named SQL parameter is a map of one name to its value")
            };
            let Some(&named) = parameters.named.get(name) else {
                let name = String::from_utf8_lossy(name);
                refuse!(SQL_BIND_NOT_FOUND, "The statement has no parameter '{name:.80}'")
            };
            position = named;
        }
        let start = binds.len() - reader.rest().len();
        if matches!(reader.clone().token()?, Token::Array(_) | Token::Map(_)) {
            refuse!(SQL_BIND_TYPE, "Parameter {} cannot be an array or a map", position + 1);
        }
        let Some(span) = spans.get_mut(position) else {
            refuse!(SQL_EXECUTE, "{given} values were given for {} parameters", parameters.count)
        };
        *span = (start, start + reader.value()?.len());
    }
    Ok(Fields { bytes: binds, spans })
}
