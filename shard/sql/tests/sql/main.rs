//! Statements against spaces in memory. tests/clients compares their answers with Tarantool's.

mod limits;
mod memory;
mod statements;

use roundhouse_formats::iproto::{key, sql};
use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::{Result, tuple};
use roundhouse_sql::{Source, Statements};

struct Database {
    data: memory::InMemory,
    statements: Statements,
}

fn field(map: &Value, wanted: u64) -> Option<&Value> {
    map.as_map()?.iter().find(|(key, _)| key.as_u64() == Some(wanted)).map(|(_, value)| value)
}

impl Database {
    fn new() -> Self {
        Self { data: memory::InMemory::new(), statements: Statements::default() }
    }

    /// The rows, the row count, or the error's code.
    fn execute(&self, session: u64, statement: Source, binds: Value) -> String {
        let mut out = Vec::new();
        if let Err(error) =
            self.statements.execute(&self.data, session, statement, &encode(&binds), &mut out)
        {
            assert!(out.is_empty());
            return format!("error {}", error.code().0);
        }
        let body = decode(&out).unwrap();
        let row_count = || field(field(&body, sql::INFO)?, sql::ROW_COUNT);
        field(&body, key::DATA).or_else(row_count).unwrap().to_string()
    }

    fn run(&self, text: &str) -> String {
        self.execute(1, Source::Text(text.as_bytes()), tuple![])
    }

    /// Each line is a statement, ` => ` and its outcome.
    fn check(&self, script: &str) {
        for line in script.trim().lines() {
            let (text, expected) = line.split_once(" => ").unwrap();
            assert_eq!(self.run(text.trim()), expected, "{text}");
        }
    }

    fn prepare(&self, session: u64, text: &str) -> Result<u32> {
        let mut out = Vec::new();
        self.statements.prepare(&self.data, session, text.as_bytes(), &mut out)?;
        Ok(field(&decode(&out)?, sql::STATEMENT_ID).unwrap().as_u64().unwrap() as u32)
    }
}
