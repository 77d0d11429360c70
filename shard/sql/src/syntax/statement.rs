//! Queries, changes to rows and control of transactions.

use roundhouse_formats::Result;
use sqlparser::ast::Expr;
use sqlparser::tokenizer::Token;

use super::{Definition, Input};
use crate::unsupported;

pub enum Statement {
    Query(Query),
    Insert { table: String, columns: Option<Vec<String>>, source: Query, conflict: Conflict },
    Update { table: String, assignments: Vec<(String, Expr)>, filter: Option<Expr> },
    Delete { table: String, filter: Option<Expr> },
    Define(Definition),
    Control(Control),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conflict {
    Abort,
    Ignore,
    Replace,
}

pub enum Control {
    Start,
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

pub enum Query {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
}

pub struct Select {
    pub distinct: bool,
    pub items: Vec<Item>,
    /// The table and its alias.
    pub from: Option<(String, Option<String>)>,
    pub filter: Option<Expr>,
    pub group_by: Vec<Expr>,
    pub having: Option<Expr>,
    /// Each term, and whether it is descending.
    pub order_by: Vec<(Expr, bool)>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
}

pub enum Item {
    /// `*`, perhaps after a table's name.
    All(Option<String>),
    /// An expression and its alias.
    One(Box<Expr>, Option<String>),
}

impl Input {
    pub(super) fn statement(&mut self) -> Result<Statement> {
        if matches!(self.word(0), Some("SELECT" | "VALUES")) {
            self.query().map(Statement::Query)
        } else if self.eat("INSERT") {
            let conflict = self.conflict()?;
            self.insert(conflict)
        } else if self.eat("REPLACE") {
            self.insert(Conflict::Replace)
        } else if self.eat("UPDATE") {
            self.update()
        } else if self.eat("DELETE FROM") {
            Ok(Statement::Delete { table: self.name()?, filter: self.after("WHERE", Self::expr)? })
        } else if matches!(self.word(0), Some("CREATE" | "DROP" | "TRUNCATE")) {
            self.definition().map(Statement::Define)
        } else if self.eat("SET") {
            unsupported("SET SESSION")
        } else {
            self.control().map(Statement::Control)
        }
    }

    fn control(&mut self) -> Result<Control> {
        if self.eat("START TRANSACTION") {
            Ok(Control::Start)
        } else if self.eat("COMMIT") {
            Ok(Control::Commit)
        } else if self.eat("ROLLBACK TO SAVEPOINT") || self.eat("ROLLBACK TO") {
            self.name().map(Control::RollbackTo)
        } else if self.eat("ROLLBACK") {
            Ok(Control::Rollback)
        } else if self.eat("SAVEPOINT") {
            self.name().map(Control::Savepoint)
        } else if self.eat("RELEASE SAVEPOINT") || self.eat("RELEASE") {
            self.name().map(Control::Release)
        } else {
            Err(self.unexpected("a statement"))
        }
    }

    fn conflict(&mut self) -> Result<Conflict> {
        if self.eat("OR REPLACE") {
            Ok(Conflict::Replace)
        } else if self.eat("OR IGNORE") {
            Ok(Conflict::Ignore)
        } else if self.eat("OR FAIL") || self.eat("OR ROLLBACK") {
            unsupported("OR FAIL and OR ROLLBACK")
        } else {
            self.eat("OR ABORT");
            Ok(Conflict::Abort)
        }
    }

    fn insert(&mut self, conflict: Conflict) -> Result<Statement> {
        self.expect("INTO")?;
        let table = self.name()?;
        let listed = self.0.peek_token_ref().token == Token::LParen;
        let columns = listed.then(|| self.parenthesized(Self::name)).transpose()?;
        Ok(Statement::Insert { table, columns, source: self.query()?, conflict })
    }

    fn update(&mut self) -> Result<Statement> {
        if self.conflict()? != Conflict::Abort {
            return unsupported("UPDATE OR IGNORE and UPDATE OR REPLACE");
        }
        let table = self.name()?;
        self.expect("SET")?;
        let assignments = self.columns(|input| {
            if input.0.peek_token_ref().token == Token::LParen {
                return unsupported("row values");
            }
            let column = input.name()?;
            input.expect_token(Token::Eq)?;
            Ok((column, input.expr()?))
        })?;
        Ok(Statement::Update { table, assignments, filter: self.after("WHERE", Self::expr)? })
    }

    fn query(&mut self) -> Result<Query> {
        if self.eat("VALUES") {
            return self.list(|input| input.parenthesized(Self::expr)).map(Query::Values);
        }
        self.expect("SELECT")?;
        let order_term = |input: &mut Self| Ok((input.expr()?, input.descending()));
        let mut select = Select {
            distinct: !self.eat("ALL") && self.eat("DISTINCT"),
            items: self.columns(Self::item)?,
            from: self.after("FROM", Self::table)?,
            filter: self.after("WHERE", Self::expr)?,
            group_by: self
                .after("GROUP BY", |input| input.columns(Self::expr))?
                .unwrap_or_default(),
            having: self.after("HAVING", Self::expr)?,
            order_by: self
                .after("ORDER BY", |input| input.columns(order_term))?
                .unwrap_or_default(),
            limit: self.after("LIMIT", Self::expr)?,
            offset: None,
        };
        if select.limit.is_some() && self.0.consume_token(&Token::Comma) {
            select.offset = select.limit.replace(self.expr()?);
        } else if select.limit.is_some() {
            select.offset = self.after("OFFSET", Self::expr)?;
        }
        Ok(Query::Select(select.into()))
    }

    fn item(&mut self) -> Result<Item> {
        if self.0.consume_token(&Token::Mul) {
            return Ok(Item::All(None));
        }
        if let [_, Token::Period, Token::Mul] = self.0.peek_tokens_ref().map(|next| &next.token) {
            let table = self.name()?;
            self.expect_token(Token::Period)?;
            return self.expect_token(Token::Mul).map(|()| Item::All(Some(table)));
        }
        Ok(Item::One(self.expr()?.into(), self.alias()?))
    }

    fn alias(&mut self) -> Result<Option<String>> {
        (self.eat("AS") || self.at_name()).then(|| self.name()).transpose()
    }

    fn table(&mut self) -> Result<(String, Option<String>)> {
        let table = (self.name()?, self.alias()?);
        if self.0.consume_token(&Token::Comma) { unsupported("joins") } else { Ok(table) }
    }
}
