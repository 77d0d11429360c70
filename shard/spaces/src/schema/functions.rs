//! Rows of `_func`, which name a function so that it can be granted.

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, Result, refuse};

use super::decode::{Row, settings, unsupported};
use super::spaces::check_unused;
use super::{Change, Effect, Object, ObjectKind, Right, Schema};

const FUNCTION_ID_MAX: u32 = 32000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    pub id: u32,
    pub owner: u32,
    pub name: String,
    /// It runs with its owner's rights.
    pub setuid: bool,
    /// A Lua expression for the function. Without one, the name is looked up among the globals.
    pub body: String,
    /// The body sees only a few harmless globals.
    pub is_sandboxed: bool,
}

impl Schema {
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.functions.iter()
    }

    pub fn function_named(&self, name: &str) -> Option<&Function> {
        self.functions.named(name)
    }

    pub(super) fn existing_function(&self, id: u32) -> Result<&Function> {
        (self.functions.get(id))
            .ok_or_else(|| Code::NO_SUCH_FUNCTION.because(format!("There is no function {id}")))
    }

    pub(super) fn load_function(&mut self, row: &Row) -> Result<()> {
        self.functions.put(decode_function(row)?)
    }

    pub(super) fn write_function(&mut self, change: &Change) -> Result<Effect> {
        let id = change.row.u32(0)?;
        if change.deletes {
            let old = self.existing_function(id)?;
            self.check_change(change.user, ObjectKind::Function, old, Right::DROP)?;
            let granted = self.grants.any_on(Object::one(ObjectKind::Function, id));
            check_unused(Code::DROP_FUNCTION, &old.name, &[(granted, "grants")])?;
            self.functions.remove(id);
            return Ok(Effect::None);
        }
        let new = decode_function(&change.row)?;
        match self.functions.get(id) {
            Some(old) if *old == new => return Ok(Effect::None),
            Some(_) => return unsupported("altering a function: drop it and create it again"),
            None => self.check_change(change.user, ObjectKind::Function, &new, Right::CREATE)?,
        }
        if new.setuid && new.owner != change.user {
            // Whoever may create functions could otherwise act as admin.
            self.check_universe(change.user, Right::GRANT)?;
        }
        self.functions.put(new)?;
        Ok(Effect::None)
    }
}

fn decode_function(row: &Row) -> Result<Function> {
    let code = Code::CREATE_FUNCTION;
    let (id, name) = (row.u32(0)?, row.name(2, code)?);
    let is_type = |name: Option<&str>| name.and_then(FieldType::from_name).is_some();
    let is_caller = |name: &Value| {
        name.as_str().is_some_and(|name| matches!(&*name.to_ascii_uppercase(), "LUA" | "SQL"))
    };
    for (valid, field) in [
        (id <= FUNCTION_ID_MAX, "id"),
        (row.str(6)? == "function", "routine_type"),
        (row.array(7)?.iter().all(|parameter| is_type(parameter.as_str())), "param_list"),
        (is_type(Some(row.str(8)?)), "returns"),
        (row.str(9)?.eq_ignore_ascii_case("none"), "aggregate"),
        (row.str(10)? == "none", "sql_data_access"),
        (row.bool(13)?, "is_null_call"),
        (row.array(14)?.iter().all(is_caller), "exports"),
    ] {
        if !valid {
            refuse!(CREATE_FUNCTION, "Function '{name}' cannot have that {field}");
        }
    }
    match row.str(4)?.to_ascii_uppercase().as_str() {
        "LUA" => {}
        language @ ("C" | "SQL_EXPR") => return unsupported(format!("functions in {language}")),
        language => refuse!(FUNCTION_LANGUAGE, "'{language}' is not a language for functions"),
    }
    let (body, is_sandboxed) = (row.str(5)?.to_owned(), row.bool(12)?);
    if is_sandboxed && body.is_empty() {
        refuse!(CREATE_FUNCTION, "Function '{name}' needs a body to be sandboxed");
    }
    for option in settings(row.map(15)?, Code::WRONG_SPACE_OPTIONS)? {
        match option.key {
            "is_multikey" | "takes_raw_args" => option.require(!option.bool()?)?,
            _ => return Err(option.unknown()),
        }
    }
    Ok(Function { id, owner: row.u32(1)?, name, setuid: row.u32(3)? != 0, body, is_sandboxed })
}
