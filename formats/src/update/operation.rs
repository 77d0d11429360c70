//! Decodes operations, and words the ways in which one fails.

use super::OPERATIONS_MAX;
use super::compute::Computation;
use super::path::{Path, Step};
use crate::definition::FieldDef;
use crate::msgpack::{Malformed, Reader, Token};
use crate::scalar::describe;
use crate::{Code, Error, Result, refuse};

/// Why an operation failed. It has no message yet, since an upsert throws it away.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Missing,
    Refused(Code, &'static str),
}

impl Fault {
    pub const BAD_PATH: Self = Self::field("the path is malformed");

    pub const fn field(reason: &'static str) -> Self {
        Self::Refused(Code::UPDATE_FIELD, reason)
    }

    pub const fn argument(reason: &'static str) -> Self {
        Self::Refused(Code::UPDATE_ARG_TYPE, reason)
    }

    /// `target` starts with the field number or path as the request gave it.
    #[cold]
    pub fn at(self, target: &[u8]) -> Error {
        let (code, reason) = match (self, Reader::new(target).str()) {
            (Self::Refused(code, reason), _) => (code, reason),
            (Self::Missing, Ok(_)) => (Code::NO_SUCH_FIELD_NAME, "the tuple has no such field"),
            (Self::Missing, Err(_)) => (Code::NO_SUCH_FIELD_NO, "the tuple has no such field"),
        };
        code.because(format!("Cannot update field {}: {reason}", describe(target)))
    }
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Self {
        Self::Refused(Code::INVALID_MSGPACK, "the MessagePack is malformed or nests too deep")
    }
}

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Set(&'a [u8]),
    Insert(&'a [u8]),
    Delete(u64),
    Compute(Computation<'a>),
}

#[derive(Clone, Copy)]
pub struct Operation<'a> {
    /// For [`Fault::at`].
    pub target: &'a [u8],
    /// Counted from 0, or from the end if negative.
    pub field: i64,
    /// Leads on from `field`.
    pub path: Path<'a>,
    pub action: Action<'a>,
}

/// With more operations than this, field names are worth a table.
const NAME_SCANS_MAX: u32 = 16;

pub struct Operations<'a> {
    items: Reader<'a>,
    count: u32,
    index_base: i64,
    pub fields: &'a [FieldDef],
    by_name: std::cell::OnceCell<Box<Names<'a>>>,
}

struct Names<'a>(foldhash::HashMap<&'a [u8], usize>);

impl<'a> Operations<'a> {
    #[inline(always)]
    pub fn new(ops: &'a [u8], index_base: u32, fields: &'a [FieldDef]) -> Result<Self> {
        let mut items = Reader::new(ops);
        let count = items.array()?;
        if count > OPERATIONS_MAX {
            refuse!(
                ILLEGAL_PARAMS,
                "An update takes up to {OPERATIONS_MAX} operations, not {count}"
            );
        }
        Ok(Self { items, count, index_base: index_base.into(), fields, by_name: <_>::default() })
    }

    /// Nothing that follows an error is meaningful.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Result<Operation<'a>>> {
        Decoder { operations: self, reader: self.items, left: self.count }
    }

    #[inline(always)]
    fn decode(&self, reader: &mut Reader<'a>) -> Result<Operation<'a>> {
        let whole = reader.rest();
        let (Ok(len @ 1..), Ok(Token::Str(name))) = (reader.array(), reader.token()) else {
            return Err(malformed(
                Code::ILLEGAL_PARAMS,
                whole,
                "be an array that starts with a string",
            ));
        };
        let operator = match (name, len) {
            (&[operator @ (b'=' | b'+' | b'-' | b'&' | b'|' | b'^' | b'!' | b'#')], 3) => operator,
            (b":", 5) => b':',
            _ => {
                let form = "be one of = + - & | ^ ! # with two arguments, or : with four";
                return Err(malformed(Code::UNKNOWN_UPDATE_OP, whole, form));
            }
        };
        let target = reader.rest();
        let (field, path) = match reader.token()? {
            Token::Str(text) => self.resolve(text),
            number @ (Token::Uint(_) | Token::Negative(_)) => small_integer(number)
                .and_then(|number| self.rebased(number).ok_or(Fault::Missing))
                .map(|field| (field, Path::default())),
            _ => {
                let form = "name its field by a number or a string";
                return Err(malformed(Code::ILLEGAL_PARAMS, whole, form));
            }
        }
        .map_err(|fault| fault.at(target))?;
        let action = self.action(operator, reader).map_err(|fault| fault.at(target))?;
        Ok(Operation { target, field, path, action })
    }

    #[inline(always)]
    fn action(&self, operator: u8, reader: &mut Reader<'a>) -> Result<Action<'a>, Fault> {
        let start = reader.rest();
        let argument = reader.step()?;
        let value = &start[..start.len() - reader.rest().len()];
        Ok(match (operator, argument) {
            (b'=', _) => Action::Set(value),
            (b'!', _) => Action::Insert(value),
            (b'+' | b'-', _) => Action::Compute(Computation::sum(operator == b'-', argument)?),
            (b':', _) => {
                let offset =
                    self.rebased(small_integer(argument)?).ok_or(Computation::BAD_OFFSET)?;
                let cut = small_integer(reader.token()?)?;
                let paste =
                    reader.str().map_err(|_| Fault::argument("a splice pastes a string"))?;
                Action::Compute(Computation::Splice { offset: offset as i32, cut, paste })
            }
            (b'#', Token::Uint(0)) => return Err(Fault::field("the count to delete is 0")),
            (b'#', Token::Uint(count)) => Action::Delete(count),
            (_, Token::Uint(mask)) => Action::Compute(Computation::Bits { operator, mask }),
            _ => return Err(Fault::argument("the argument must be an unsigned integer")),
        })
    }

    /// A negative position counts from the end, whatever the base.
    #[inline(always)]
    fn rebased(&self, position: i32) -> Option<i64> {
        match i64::from(position) {
            from_end @ ..0 => Some(from_end),
            position => (position >= self.index_base).then(|| position - self.index_base),
        }
    }

    /// A field whose name looks like a path wins over that path.
    fn resolve(&self, text: &'a [u8]) -> Result<(i64, Path<'a>), Fault> {
        if let Some(field) = self.field_named(text) {
            return Ok((field as i64, Path::default()));
        }
        match Path::start(text)? {
            (Step::Index(field), rest) => Ok((field as i64, rest)),
            (Step::Key(name), rest) => {
                Ok((self.field_named(name).ok_or(Fault::Missing)? as i64, rest))
            }
            (Step::Every, _) => Err(Fault::Missing),
        }
    }

    fn field_named(&self, name: &[u8]) -> Option<usize> {
        let mut names = self.fields.iter().map(|field| field.name.as_bytes());
        match self.count {
            _ if name.is_empty() => None,
            ..=NAME_SCANS_MAX => names.position(|known| known == name),
            _ => {
                let table = self.by_name.get_or_init(|| Box::new(Names(names.zip(0..).collect())));
                table.0.get(name).copied()
            }
        }
    }
}

/// Not a closure over `map`, which would leave the decoding out of line.
struct Decoder<'a, 'o> {
    operations: &'o Operations<'a>,
    reader: Reader<'a>,
    left: u32,
}

impl<'a> Iterator for Decoder<'a, '_> {
    type Item = Result<Operation<'a>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        Some(self.operations.decode(&mut self.reader))
    }
}

#[inline(always)]
fn small_integer(token: Token) -> Result<i32, Fault> {
    let small = token.integer().and_then(|value| value.try_into().ok());
    small.ok_or(Fault::argument("a position or length must be a 32-bit integer"))
}

#[cold]
fn malformed(code: Code, operation: &[u8], form: &str) -> Error {
    code.because(format!("Update operation {} must {form}", describe(operation)))
}
