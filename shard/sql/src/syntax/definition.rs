//! CREATE, DROP and TRUNCATE.

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::{Result, refuse};
use sqlparser::ast::DataType;

use super::{Input, syntax_error};
use crate::unsupported;

/// `optional` stands for IF EXISTS or IF NOT EXISTS.
pub enum Definition {
    CreateTable { table: NewTable, optional: bool },
    CreateIndex { table: String, name: String, columns: Vec<String>, unique: bool, optional: bool },
    DropTable { table: String, optional: bool },
    DropIndex { table: String, name: String, optional: bool },
    Truncate { table: String },
}

#[derive(Default)]
pub struct NewTable {
    pub name: String,
    /// Each name and type, and whether it was declared NULL or NOT NULL.
    pub columns: Vec<(String, FieldType, Option<bool>)>,
    pub keys: Vec<Key>,
    pub auto_increment: Option<String>,
}

/// A PRIMARY KEY or UNIQUE constraint.
pub struct Key {
    pub name: Option<String>,
    pub primary: bool,
    pub columns: Vec<String>,
}

pub fn column_type(written: &DataType) -> Result<FieldType> {
    let DataType::Custom(name, sizes) = written else {
        return unsupported(format!("the type {written}"));
    };
    Ok(match (name.to_string().as_str(), sizes.len()) {
        ("INT" | "INTEGER", 0) => FieldType::Integer,
        ("UNSIGNED", 0) => FieldType::Unsigned,
        ("TEXT" | "STRING", 0) | ("VARCHAR", 1) => FieldType::String,
        ("BOOL" | "BOOLEAN", 0) => FieldType::Boolean,
        ("DOUBLE", 0) => FieldType::Double,
        ("NUMBER", 0) => FieldType::Number,
        ("SCALAR", 0) => FieldType::Scalar,
        ("VARBINARY", 0) => FieldType::Varbinary,
        _ => refuse!(SQL_SYNTAX, "There is no SQL type {written}"),
    })
}

impl NewTable {
    fn increment(&mut self, column: &str) -> Result<()> {
        if self.auto_increment.replace(column.to_owned()).is_some() {
            refuse!(SQL_INVALID, "Table '{}' can have only one AUTOINCREMENT column", self.name);
        }
        Ok(())
    }
}

impl Input {
    pub(super) fn definition(&mut self) -> Result<Definition> {
        if self.eat("CREATE TABLE") {
            let optional = self.eat("IF NOT EXISTS");
            let mut table = NewTable { name: self.name()?, ..NewTable::default() };
            self.parenthesized(|input| input.table_element(&mut table))?;
            Ok(Definition::CreateTable { table, optional })
        } else if self.eat("CREATE") {
            let unique = self.eat("UNIQUE");
            self.expect("INDEX")?;
            let (optional, name) = (self.eat("IF NOT EXISTS"), self.name()?);
            self.expect("ON")?;
            let (table, columns) = (self.name()?, self.parenthesized(Self::key_column)?);
            Ok(Definition::CreateIndex { table, name, columns, unique, optional })
        } else if self.eat("DROP TABLE") {
            Ok(Definition::DropTable { optional: self.eat("IF EXISTS"), table: self.name()? })
        } else if self.eat("DROP") {
            self.expect("INDEX")?;
            let (optional, name) = (self.eat("IF EXISTS"), self.name()?);
            self.expect("ON")?;
            Ok(Definition::DropIndex { table: self.name()?, name, optional })
        } else {
            self.expect("TRUNCATE TABLE")?;
            Ok(Definition::Truncate { table: self.name()? })
        }
    }

    /// An index is read in either direction, so the one that is declared changes no result.
    fn key_column(&mut self) -> Result<String> {
        let name = self.name()?;
        self.descending();
        Ok(name)
    }

    /// The head of a constraint, if one comes next.
    fn key(&mut self) -> Result<Option<Key>> {
        let name = self.after("CONSTRAINT", Self::name)?;
        let primary = self.eat("PRIMARY KEY");
        match primary || self.eat("UNIQUE") {
            true => Ok(Some(Key { name, primary, columns: Vec::new() })),
            false if name.is_some() => Err(self.unexpected("PRIMARY KEY or UNIQUE")),
            false => Ok(None),
        }
    }

    fn table_element(&mut self, table: &mut NewTable) -> Result<()> {
        let Some(key) = self.key()? else { return self.column(table) };
        let columns = self.parenthesized(|input| {
            let column = input.key_column()?;
            if key.primary && input.eat("AUTOINCREMENT") {
                table.increment(&column)?;
            }
            Ok(column)
        })?;
        table.keys.push(Key { columns, ..key });
        Ok(())
    }

    fn column(&mut self, table: &mut NewTable) -> Result<()> {
        let name = self.name()?;
        let kind = column_type(&self.0.parse_data_type().map_err(syntax_error)?)?;
        let mut nullable = None;
        loop {
            let required = self.eat("NOT NULL");
            if required || self.eat("NULL") {
                if nullable.replace(!required) == Some(required) {
                    refuse!(SQL_EXECUTE, "Column '{name}' cannot be both NULL and NOT NULL");
                }
            } else if self.eat("AUTOINCREMENT") {
                table.increment(&name)?;
            } else if self.eat("ON CONFLICT") {
                return unsupported("ON CONFLICT");
            } else if let Some(key) = self.key()? {
                self.descending();
                table.keys.push(Key { columns: vec![name.clone()], ..key });
            } else {
                table.columns.push((name, kind, nullable));
                return Ok(());
            }
        }
    }
}
