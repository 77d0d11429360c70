//! Reads statements. `sqlparser` tokenizes and parses expressions; the clauses around them are
//! asked of it one by one, so a clause that is not named here is an error, and is never dropped.

mod definition;
mod dialect;
mod statement;
mod tokens;

use roundhouse_formats::{Code, Error, Result, refuse};
use sqlparser::ast::{Expr, Ident};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

pub use self::definition::{Definition, Key, NewTable, column_type};
pub use self::statement::{Conflict, Control, Item, Query, Select, Statement};
pub use self::tokens::Parameters;
use crate::limits::{self, NESTING_MAX};

pub fn parse(text: &[u8]) -> Result<(Statement, Parameters)> {
    let (tokens, parameters) = tokens::tokenize(text)?;
    if tokens.iter().all(|token| token.token == Token::SemiColon) {
        refuse!(SQL_STATEMENT_EMPTY, "The SQL statement is empty");
    }
    let parser = Parser::new(&dialect::Tarantool).with_recursion_limit(NESTING_MAX);
    let mut input = Input(parser.with_tokens_with_locations(tokens));
    let statement = input.statement()?;
    while input.0.consume_token(&Token::SemiColon) {}
    input.expect_token(Token::EOF)?;
    Ok((statement, parameters))
}

/// Refuses a reserved word that is not quoted.
pub fn name_of(ident: &Ident) -> Result<&str> {
    if ident.quote_style.is_none() && dialect::is_reserved(&ident.value) {
        let place = ident.span.start;
        refuse!(SQL_KEYWORD_IS_RESERVED, "Unexpected {ident}{place}; as a name it needs quotes");
    }
    Ok(&ident.value)
}

struct Input(Parser<'static>);

impl Input {
    /// Takes the words, which are separated by spaces, if they all come next.
    fn eat(&mut self, words: &str) -> bool {
        let found = words.split(' ').enumerate().all(|(at, wanted)| self.word(at) == Some(wanted));
        if found {
            words.split(' ').for_each(|_| self.0.advance_token());
        }
        found
    }

    /// The unquoted word that is `ahead` tokens after the next one.
    fn word(&self, ahead: usize) -> Option<&str> {
        match &self.0.peek_nth_token_ref(ahead).token {
            Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
            _ => None,
        }
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let reserved = self.word(0).is_some_and(dialect::is_reserved);
        let code = if reserved { Code::SQL_KEYWORD_IS_RESERVED } else { Code::SQL_SYNTAX };
        let found = self.0.peek_token_ref();
        code.because(format!("Syntax error: expected {wanted}, found {found}{}", found.span.start))
    }

    fn expect(&mut self, words: &str) -> Result<()> {
        if self.eat(words) { Ok(()) } else { Err(self.unexpected(words)) }
    }

    fn expect_token(&mut self, token: Token) -> Result<()> {
        if self.0.consume_token(&token) { Ok(()) } else { Err(self.unexpected(&token.to_string())) }
    }

    fn at_name(&self) -> bool {
        matches!(self.0.peek_token_ref().token, Token::Word(_))
            && !self.word(0).is_some_and(dialect::is_reserved)
    }

    fn name(&mut self) -> Result<String> {
        if !self.at_name() {
            return Err(self.unexpected("a name"));
        }
        Ok(self.0.parse_identifier().map_err(syntax_error)?.value)
    }

    fn expr(&mut self) -> Result<Expr> {
        self.0.parse_expr().map_err(syntax_error)
    }

    /// What `read` reads after `words`, if they come next.
    fn after<T>(
        &mut self,
        words: &str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.eat(words).then(|| read(self)).transpose()
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.0.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// A list of something that there is one of for each column.
    fn columns<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.list(item)?;
        limits::check("number of columns", items.len(), limits::COLUMNS_MAX).map(|()| items)
    }

    fn parenthesized<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect_token(Token::LParen)?;
        let items = self.columns(item)?;
        self.expect_token(Token::RParen).map(|()| items)
    }

    fn descending(&mut self) -> bool {
        !self.eat("ASC") && self.eat("DESC")
    }
}

fn syntax_error(error: ParserError) -> Error {
    match error {
        ParserError::RecursionLimitExceeded => Code::SQL_PARSER_LIMIT
            .because(format!("The nesting of an expression is over the limit of {NESTING_MAX}")),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => {
            Code::SQL_SYNTAX.because(format!("Syntax error. {cause:.200}"))
        }
    }
}
