//! Tarantool's words and operator precedence, as `sqlparser` needs them.

use sqlparser::ast::{Expr, UnaryOperator};
use sqlparser::dialect::{Dialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

/// The only words that `sqlparser` sees as keywords, so no other dialect's syntax gets through.
pub fn is_expression_keyword(keyword: Keyword) -> bool {
    use Keyword::*;
    const WORDS: [Keyword; 25] = [
        ALL, AND, AS, BETWEEN, BOTH, CASE, CAST, DISTINCT, ELSE, END, ESCAPE, FALSE, FROM, IN, IS,
        LEADING, LIKE, NOT, NULL, OR, THEN, TRAILING, TRIM, TRUE, WHEN,
    ];
    WORDS.contains(&keyword)
}

/// Whether a word must be quoted to be a name.
pub fn is_reserved(word: &str) -> bool {
    const WORDS: &str = "ALL AND AS ASC AUTOINCREMENT BETWEEN BOTH BY CASE CAST COMMIT CONSTRAINT \
        CREATE DELETE DESC DISTINCT DROP ELSE END ESCAPE EXISTS FALSE FROM GROUP HAVING IF IN INDEX \
        INSERT INTO IS LEADING LIKE LIMIT NOT NULL ON OR ORDER PRIMARY RELEASE REPLACE ROLLBACK \
        SAVEPOINT SELECT SET START TABLE THEN TO TRAILING TRANSACTION TRIM TRUE TRUNCATE UNIQUE \
        UPDATE VALUES WHEN WHERE";
    static SET: std::sync::LazyLock<foldhash::HashSet<&str>> =
        std::sync::LazyLock::new(|| WORDS.split(' ').collect());
    SET.contains(word)
}

/// The missing feature that a reserved word always belongs to.
pub fn missing_feature(word: &str) -> Option<&str> {
    Some(match word {
        "JOIN" | "CROSS" | "INNER" | "NATURAL" | "OUTER" => "joins",
        "VIEW" => "views",
        "TRIGGER" => "triggers",
        "FOREIGN" | "REFERENCES" => "foreign keys",
        "OVER" => "window functions",
        "UNION" | "INTERSECT" | "EXCEPT" | "WITH" | "CHECK" | "DEFAULT" | "COLLATE" | "ALTER"
        | "PRAGMA" | "EXPLAIN" | "ANALYZE" | "INDEXED" | "MATCH" | "REGEXP" => word,
        _ => return None,
    })
}

#[derive(Debug)]
pub struct Tarantool;

const UNARY: u8 = 50;

impl Dialect for Tarantool {
    fn is_identifier_start(&self, character: char) -> bool {
        character.is_ascii_alphabetic() || character == '_' || !character.is_ascii()
    }

    fn is_identifier_part(&self, character: char) -> bool {
        self.is_identifier_start(character) || character.is_ascii_digit() || character == '$'
    }

    fn is_delimited_identifier_start(&self, character: char) -> bool {
        character == '"'
    }

    /// Otherwise a keyword that fails to parse is tried again as a name, at each level of nesting.
    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        keyword != Keyword::NoKeyword
    }

    fn supports_in_empty_list(&self) -> bool {
        true
    }

    fn supports_bitwise_shift_operators(&self) -> bool {
        true
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let op = match parser.peek_token_ref().token {
            Token::Minus => UnaryOperator::Minus,
            Token::Plus => UnaryOperator::Plus,
            Token::Tilde => UnaryOperator::BitwiseNot,
            _ => return None,
        };
        parser.advance_token();
        Some(parser.parse_subexpr(UNARY).map(|expr| Expr::UnaryOp { op, expr: expr.into() }))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let equality = self.prec_value(Precedence::Eq);
        Some(Ok(match &parser.peek_token_ref().token {
            Token::StringConcat => UNARY - 1,
            Token::Ampersand | Token::Pipe | Token::ShiftLeft | Token::ShiftRight => equality + 2,
            Token::Lt | Token::LtEq | Token::Gt | Token::GtEq => equality + 1,
            _ => return None,
        }))
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::Or => 5,
            Precedence::And => 10,
            Precedence::UnaryNot => 15,
            Precedence::Eq | Precedence::Is | Precedence::Like | Precedence::Between => 20,
            Precedence::PlusMinus => 30,
            Precedence::MulDivModOp => 40,
            _ => 100,
        }
    }
}
