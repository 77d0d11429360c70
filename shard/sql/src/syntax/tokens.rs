//! Turns text into the tokens that the parser sees: names in upper case and parameters numbered.

use foldhash::HashMap;
use roundhouse_formats::{Code, Result, refuse};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::dialect::{Tarantool, is_expression_keyword, missing_feature};
use crate::limits::{self, PARAMETERS_MAX, PATH_TOKENS_MAX, TEXT_BYTES_MAX};
use crate::unsupported;

#[derive(Default)]
pub struct Parameters {
    pub count: usize,
    /// The position of each `:name`, `@name` and `$n`.
    pub named: HashMap<Vec<u8>, usize>,
}

impl Parameters {
    /// Returns a token that holds the parameter's position.
    fn add(&mut self, name: &str) -> Result<Token> {
        let position = match (name, name.strip_prefix('$').map(str::parse::<usize>)) {
            ("?", _) => self.count,
            (_, Some(Ok(0))) => refuse!(SQL_INVALID, "Parameters are numbered from $1"),
            (_, Some(Ok(number))) => *self.named.entry(name.into()).or_insert(number - 1),
            _ if name.starts_with([':', '@']) => {
                *self.named.entry(name.into()).or_insert(self.count)
            }
            _ => refuse!(SQL_SYNTAX, "'{name}' is not a parameter: use ?, :name or $1"),
        };
        if position >= PARAMETERS_MAX {
            refuse!(
                SQL_BIND_PARAMETER_MAX,
                "A statement takes at most {PARAMETERS_MAX} parameters"
            );
        }
        self.count = self.count.max(position + 1);
        Ok(Token::Placeholder(position.to_string()))
    }
}

pub fn tokenize(text: &[u8]) -> Result<(Vec<TokenWithSpan>, Parameters)> {
    limits::check("length of the statement in bytes", text.len(), TEXT_BYTES_MAX)?;
    let unreadable =
        |cause: String| Code::SQL_UNKNOWN_TOKEN.because(format!("Unreadable SQL: {cause}"));
    let text = str::from_utf8(text).map_err(|error| unreadable(error.to_string()))?;
    let mut tokenizer = Tokenizer::new(&Tarantool, text.trim_start_matches('\u{feff}'));
    let raw = tokenizer.tokenize_with_location().map_err(|error| unreadable(error.to_string()))?;

    let (mut raw, mut tokens) = (raw.into_iter().peekable(), Vec::<TokenWithSpan>::new());
    let mut parameters = Parameters::default();
    while let Some(TokenWithSpan { token, span }) = raw.next() {
        let token = match token {
            Token::Whitespace(_) => continue,
            Token::Word(mut word) if word.quote_style.is_none() => {
                word.value = word.value.to_uppercase();
                if let Some(feature) = missing_feature(&word.value) {
                    return unsupported(feature);
                }
                // It allows a scan of the whole table, which is always allowed here.
                let is_from = |last: &TokenWithSpan| last.token.to_string() == "FROM";
                if word.value == "SEQSCAN" && tokens.last().is_some_and(is_from) {
                    continue;
                }
                let nested = tokens.last().is_some_and(|last| last.token == Token::LParen);
                if nested && matches!(word.keyword, Keyword::SELECT | Keyword::VALUES) {
                    return unsupported("subqueries");
                }
                if !is_expression_keyword(word.keyword) {
                    word.keyword = Keyword::NoKeyword;
                }
                Token::Word(word)
            }
            Token::Placeholder(name) => parameters.add(&name)?,
            Token::Colon | Token::AtSign => {
                match raw.next_if(|next| matches!(next.token, Token::Word(_) | Token::Number(..))) {
                    Some(name) => parameters.add(&format!("{token}{name}"))?,
                    None => refuse!(SQL_SYNTAX, "'{token}' needs a parameter's name{}", span.start),
                }
            }
            // The tokenizer gives 0x1F and X'1F' alike, and only their widths differ.
            Token::HexStringLiteral(digits)
                if span.end.column.checked_sub(span.start.column)
                    == Some(digits.len() as u64 + 2) =>
            {
                match u64::from_str_radix(&digits, 16) {
                    Ok(number) => Token::Number(number.to_string(), false),
                    Err(_) => refuse!(INT_LITERAL_MAX, "0x{digits} is not a 64-bit integer"),
                }
            }
            Token::Number(..)
                if raw.peek().is_some_and(|next| matches!(next.token, Token::Word(_))) =>
            {
                return Err(unreadable(format!(
                    "a name runs into the number {token}{}",
                    span.start
                )));
            }
            Token::LBracket | Token::LBrace => return unsupported("array and map syntax"),
            other => other,
        };
        tokens.push(TokenWithSpan { token, span });
    }
    check_paths(&tokens)?;
    Ok((tokens, parameters))
}

/// Bounds the height of any tree over `tokens`, before one is built.
fn check_paths(tokens: &[TokenWithSpan]) -> Result<()> {
    /// A list in parentheses.
    #[derive(Default)]
    struct List {
        tallest_item: usize,
        /// These two are of the current item.
        tokens: usize,
        tallest_inner: usize,
    }
    let (mut list, mut outer) = (List::default(), Vec::<List>::new());
    for token in tokens {
        match token.token {
            Token::LParen => outer.push(std::mem::take(&mut list)),
            Token::Comma => (list.tokens, list.tallest_inner) = (0, 0),
            Token::RParen => {
                let inner = list.tallest_item;
                list = outer.pop().unwrap_or_default();
                list.tallest_inner = list.tallest_inner.max(inner);
            }
            _ => {}
        }
        list.tokens += 1;
        list.tallest_item = list.tallest_item.max(list.tokens + list.tallest_inner);
        limits::check("number of tokens in one expression", list.tallest_item, PATH_TOKENS_MAX)?;
        limits::check("nesting of an expression", outer.len(), limits::NESTING_MAX)?;
    }
    Ok(())
}
