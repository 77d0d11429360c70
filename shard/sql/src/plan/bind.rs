//! Resolves the names in a parsed expression. Whatever is not matched here is refused.

use std::ops::RangeInclusive;
use std::sync::Arc;

use roundhouse_formats::definition::{FieldType, SpaceDef};
use roundhouse_formats::{Code, Result, refuse};
use sqlparser::ast::{self, BinaryOperator, FunctionArg, FunctionArgExpr, UnaryOperator};

use super::column_of;
use crate::aggregate::{Aggregate, Fold};
use crate::expr::{Expr, Op};
use crate::functions::{self, ARGUMENTS_MAX, Body};
use crate::limits::{self, DEPTH_MAX, NODES_MAX};
use crate::operators::{Arithmetic, Comparison};
use crate::syntax::{column_type, name_of};
use crate::unsupported;
use crate::value::{INTEGERS, Value};

#[derive(Default)]
pub struct Binder<'a> {
    /// The table in scope, and the name that it goes by.
    pub table: Option<(Arc<SpaceDef>, &'a str)>,
    /// Result columns that later clauses may name.
    pub aliases: Vec<(&'a str, &'a ast::Expr)>,
    pub allows_aggregates: bool,
    pub aggregates: Vec<Aggregate>,
    /// The size of the plan so far, in expressions.
    pub nodes: usize,
    pub depth: usize,
}

fn node(op: Op, operands: Vec<Expr>, kind: FieldType) -> Expr {
    Expr { op, operands, kind }
}

fn negate_if(negated: bool, test: Expr) -> Expr {
    if negated { node(Op::Not, vec![test], FieldType::Boolean) } else { test }
}

pub fn without_parentheses(mut expr: &ast::Expr) -> &ast::Expr {
    while let ast::Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

impl Binder<'_> {
    pub fn grow(&mut self, nodes: usize) -> Result<()> {
        self.nodes += nodes;
        limits::check("number of terms in the statement", self.nodes, NODES_MAX)
    }

    pub fn bind(&mut self, expr: &ast::Expr) -> Result<Expr> {
        self.grow(1)?;
        self.depth += 1;
        limits::check("depth of an expression", self.depth, DEPTH_MAX)?;
        let bound = self.translate(without_parentheses(expr));
        self.depth -= 1;
        bound
    }

    pub fn bind_optional(&mut self, expr: Option<&ast::Expr>) -> Result<Option<Expr>> {
        expr.map(|expr| self.bind(expr)).transpose()
    }

    pub fn bind_all<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e ast::Expr>,
    ) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.bind(expr)).collect()
    }

    fn test(&mut self, op: Op, operands: &[&ast::Expr], negated: bool) -> Result<Expr> {
        Ok(negate_if(
            negated,
            node(op, self.bind_all(operands.iter().copied())?, FieldType::Boolean),
        ))
    }

    fn translate(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::Expr::*;
        match expr {
            Identifier(name) => self.identifier(name),
            CompoundIdentifier(path) if path.len() == 2 => self.qualified(&path[0], &path[1]),
            Value(value) => self.literal(&value.value),
            UnaryOp { op, expr } => self.unary(op, expr),
            BinaryOp { left, op, right } => self.binary(left, op, right),
            IsNull(operand) => self.test(Op::IsNull, &[operand], false),
            IsNotNull(operand) => self.test(Op::IsNull, &[operand], true),
            Between { expr, negated, low, high } => {
                self.test(Op::Between, &[expr, low, high], *negated)
            }
            In { expr, target: ast::InTarget::List(list), negated, global: false } => {
                let operands: Vec<_> = std::iter::once(&**expr).chain(list).collect();
                self.test(Op::In, &operands, *negated)
            }
            Like { negated, any: false, expr, pattern, escape_char } => {
                let operands: Vec<_> = [expr, pattern]
                    .into_iter()
                    .chain(escape_char)
                    .map(|operand| &**operand)
                    .collect();
                Ok(negate_if(*negated, self.call("LIKE", &operands, false)?))
            }
            Case { operand, conditions, else_result, case_token: _, end_token: _ } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Cast { kind: ast::CastKind::Cast, expr, data_type, format: None } => {
                Ok(node(Op::Cast, vec![self.bind(expr)?], column_type(data_type)?))
            }
            Trim { trim_where, trim_what, expr, trim_characters: None } => {
                let body: Body = match trim_where {
                    Some(ast::TrimWhereField::Leading) => functions::trim::<true, false>,
                    Some(ast::TrimWhereField::Trailing) => functions::trim::<false, true>,
                    _ => functions::trim::<true, true>,
                };
                let operands =
                    self.bind_all(std::iter::once(&**expr).chain(trim_what.as_deref()))?;
                Ok(node(Op::Call { body, strict: true }, operands, FieldType::String))
            }
            Function(function) => self.function(function),
            Tuple(_) => unsupported("row values"),
            IsTrue(_)
            | IsFalse(_)
            | IsNotTrue(_)
            | IsNotFalse(_)
            | IsDistinctFrom(..)
            | IsNotDistinctFrom(..) => unsupported("IS with anything but NULL"),
            _ => unsupported("this form of expression; docs/sql.md lists those that it has"),
        }
    }

    fn identifier(&mut self, ident: &ast::Ident) -> Result<Expr> {
        let name = name_of(ident)?;
        if let Some((table, _)) = &self.table
            && let Some(at) = table.fields.iter().position(|field| field.name == name)
        {
            return Ok(Expr::leaf(Op::Column(at), table.fields[at].kind));
        }
        match self.aliases.iter().find(|(alias, _)| *alias == name) {
            Some(&(_, aliased)) => self.bind(aliased),
            None if name == "UNKNOWN" && ident.quote_style.is_none() => {
                Ok(Expr::leaf(Op::Literal(Value::Null), FieldType::Boolean))
            }
            None => refuse!(SQL_CANT_RESOLVE_FIELD, "There is no column '{name}'"),
        }
    }

    fn qualified(&self, table: &ast::Ident, column: &ast::Ident) -> Result<Expr> {
        let (wanted, column) = (name_of(table)?, name_of(column)?);
        let Some((table, _)) = self.table.as_ref().filter(|(_, name)| *name == wanted) else {
            refuse!(NO_SUCH_COLUMN, "No table '{wanted}' is in scope for column '{column}'")
        };
        let at = column_of(table, column, Code::NO_SUCH_COLUMN)?;
        Ok(Expr::leaf(Op::Column(at), table.fields[at].kind))
    }

    fn literal(&mut self, literal: &ast::Value) -> Result<Expr> {
        let value = match literal {
            ast::Value::Null => Value::Null,
            ast::Value::Boolean(value) => Value::Bool(*value),
            ast::Value::Number(digits, false) => number(digits)?,
            ast::Value::SingleQuotedString(text) => Value::string(text.as_str()),
            ast::Value::HexStringLiteral(digits) => binary(digits)?,
            ast::Value::Placeholder(position) => {
                let position = position.parse().expect("parameters are numbered as they are read");
                return Ok(Expr::leaf(Op::Parameter(position), FieldType::Boolean));
            }
            other => {
                refuse!(SQL_SYNTAX, "Syntax error: {:.80} is not a literal", other.to_string())
            }
        };
        // An alias can repeat a long string many times over.
        self.grow(value.memory_bytes() / size_of::<Expr>())?;
        Ok(Expr::literal(value))
    }

    fn unary(&mut self, op: &UnaryOperator, operand: &ast::Expr) -> Result<Expr> {
        let operand = self.bind(operand)?;
        let kind = operand.kind;
        let minuend = match (op, &operand.op) {
            (UnaryOperator::Not, _) => return Ok(negate_if(true, operand)),
            (UnaryOperator::Plus, _) => return Ok(node(Op::Coalesce, vec![operand], kind)),
            (UnaryOperator::Minus, Op::Literal(Value::Int(value))) => {
                return number(&(-value).to_string()).map(Expr::literal);
            }
            (UnaryOperator::Minus, _) => 0,
            (UnaryOperator::BitwiseNot, _) => -1,
            _ => return unsupported(format!("the operator {op}")),
        };
        let operand =
            if minuend == 0 { operand } else { node(Op::Cast, vec![operand], FieldType::Integer) };
        let operands = vec![Expr::literal(Value::Int(minuend)), operand];
        Ok(node(Op::Arithmetic(Arithmetic::Subtract), operands, kind))
    }

    fn binary(&mut self, left: &ast::Expr, op: &BinaryOperator, right: &ast::Expr) -> Result<Expr> {
        let op = operator(op)?;
        let (left, right) = (self.bind(left)?, self.bind(right)?);
        let kind = match op {
            Op::Arithmetic(_) => Arithmetic::kind(left.kind, right.kind),
            Op::Concatenate => FieldType::String,
            _ => FieldType::Boolean,
        };
        Ok(node(op, vec![left, right], kind))
    }

    fn case(
        &mut self,
        subject: Option<&ast::Expr>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Expr> {
        let pairs = branches.iter().flat_map(|branch| [&branch.condition, &branch.result]);
        let mut operands = self.bind_all(subject.into_iter().chain(pairs))?;
        let otherwise = self.bind_optional(otherwise)?;
        let results = operands.iter().skip(1 + usize::from(subject.is_some())).step_by(2);
        let kinds = results.chain(&otherwise).map(|result| result.kind);
        let kind = kinds.reduce(|a, b| if a == b { a } else { FieldType::Scalar });
        operands.push(otherwise.unwrap_or(Expr::literal(Value::Null)));
        Ok(node(Op::Case, operands, kind.unwrap_or(FieldType::Scalar)))
    }

    fn function(&mut self, function: &ast::Function) -> Result<Expr> {
        let ast::Function {
            name,
            uses_odbc_syntax: false,
            parameters: ast::FunctionArguments::None,
            args:
                ast::FunctionArguments::List(ast::FunctionArgumentList {
                    duplicate_treatment,
                    args,
                    clauses,
                }),
            within_group,
            filter: None,
            null_treatment: None,
            over: None,
        } = function
        else {
            return unsupported(format!("this form of a call of {}", function.name));
        };
        let ([ast::ObjectNamePart::Identifier(ident)], [], []) =
            (&name.0[..], &clauses[..], &within_group[..])
        else {
            return unsupported(format!("this form of a call of {name}"));
        };
        let mut arguments = Vec::new();
        for argument in args {
            match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => arguments.push(expr),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if args.len() == 1 => {}
                _ => refuse!(SQL_SYNTAX, "Syntax error in the arguments of {name}"),
            }
        }
        // The function takes its pattern first, unlike the operator.
        if ident.value == "LIKE" && arguments.len() > 1 {
            arguments.swap(0, 1);
        }
        let distinct = *duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        self.call(&ident.value, &arguments, distinct)
    }

    fn call(&mut self, name: &str, arguments: &[&ast::Expr], distinct: bool) -> Result<Expr> {
        if let Some((fold, counts, kind)) = Fold::named(name) {
            check_count(name, if distinct { 1..=1 } else { counts }, arguments.len())?;
            if !std::mem::take(&mut self.allows_aggregates) {
                refuse!(SQL_INVALID, "The aggregate {name} is not allowed here");
            }
            let arguments = self.bind_all(arguments.iter().copied())?;
            self.allows_aggregates = true;
            self.aggregates.push(Aggregate { fold, distinct, arguments });
            return Ok(Expr::leaf(Op::Aggregate(self.aggregates.len() - 1), kind));
        }
        let (op, counts, kind) = match (name, functions::named(name)) {
            ("COALESCE", _) => (Op::Coalesce, 2..=ARGUMENTS_MAX, FieldType::Scalar),
            ("IFNULL", _) => (Op::Coalesce, 2..=2, FieldType::Integer),
            (_, Some(functions::Function { arguments, kind, strict, body })) => {
                (Op::Call { body, strict }, arguments, kind)
            }
            _ => refuse!(NO_SUCH_FUNCTION, "There is no SQL function '{name}'"),
        };
        if distinct {
            refuse!(SQL_INVALID, "{name} is not an aggregate, so it cannot take DISTINCT");
        }
        check_count(name, counts, arguments.len())?;
        let operands = self.bind_all(arguments.iter().copied())?;
        if name == "TYPEOF" && operands[0].column().is_some() && !operands[0].is_mixed() {
            return Ok(Expr::literal(Value::string(operands[0].kind.name())));
        }
        Ok(node(op, operands, kind))
    }
}

fn check_count(name: &str, counts: RangeInclusive<usize>, given: usize) -> Result<()> {
    if !counts.contains(&given) {
        let (min, max) = counts.into_inner();
        let wanted = if min == max { min.to_string() } else { format!("{min} to {max}") };
        refuse!(FUNC_WRONG_ARG_COUNT, "{name} was given {given} arguments, but takes {wanted}");
    }
    Ok(())
}

fn operator(op: &BinaryOperator) -> Result<Op> {
    use BinaryOperator::*;
    Ok(match op {
        Plus => Op::Arithmetic(Arithmetic::Add),
        Minus => Op::Arithmetic(Arithmetic::Subtract),
        Multiply => Op::Arithmetic(Arithmetic::Multiply),
        Divide => Op::Arithmetic(Arithmetic::Divide),
        Modulo => Op::Arithmetic(Arithmetic::Remainder),
        BitwiseAnd => Op::Arithmetic(Arithmetic::BitAnd),
        BitwiseOr => Op::Arithmetic(Arithmetic::BitOr),
        PGBitwiseShiftLeft => Op::Arithmetic(Arithmetic::ShiftLeft),
        PGBitwiseShiftRight => Op::Arithmetic(Arithmetic::ShiftRight),
        Eq => Op::Compare(Comparison::Equal),
        NotEq => Op::Compare(Comparison::NotEqual),
        Lt => Op::Compare(Comparison::Less),
        LtEq => Op::Compare(Comparison::LessOrEqual),
        Gt => Op::Compare(Comparison::Greater),
        GtEq => Op::Compare(Comparison::GreaterOrEqual),
        StringConcat => Op::Concatenate,
        And => Op::And,
        Or => Op::Or,
        other => return unsupported(format!("the operator {other}")),
    })
}

fn number(digits: &str) -> Result<Value<'static>> {
    match (digits.parse(), digits.parse()) {
        (_, Ok(double)) if digits.contains(['.', 'e', 'E']) => Ok(Value::Double(double)),
        (Ok(integer), _) if INTEGERS.contains(&integer) => Ok(Value::Int(integer)),
        _ => refuse!(INT_LITERAL_MAX, "The integer {digits:.80} is outside -2^63 to 2^64-1"),
    }
}

fn binary(digits: &str) -> Result<Value<'static>> {
    let nibble = |digit: u8| char::from(digit).to_digit(16);
    let byte = |pair: &[u8]| Some((nibble(pair[0])? << 4 | nibble(*pair.get(1)?)?) as u8);
    match digits.as_bytes().chunks(2).map(byte).collect::<Option<Vec<u8>>>() {
        Some(bytes) => Ok(Value::Binary(bytes.into())),
        None => refuse!(SQL_UNKNOWN_TOKEN, "X'{digits:.80}' needs pairs of hexadecimal digits"),
    }
}
