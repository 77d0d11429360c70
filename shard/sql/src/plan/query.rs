//! Plans SELECT and VALUES.

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::schema::Schema;
use sqlparser::ast;

use super::bind::{Binder, without_parentheses};
use super::{Access, readable_table};
use crate::aggregate::{Aggregate, Fold};
use crate::expr::{Expr, Op};
use crate::limits::{self, COLUMNS_MAX};
use crate::syntax::{self, Item};
use crate::value::Value;

pub enum Query {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
}

pub struct Select {
    pub source: Rows,
    pub outputs: Vec<Expr>,
    pub grouping: Option<Grouping>,
    pub distinct: bool,
    /// Empty if the rows come in order by themselves.
    pub sort_keys: Vec<Expr>,
    pub descending: Vec<bool>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
}

pub enum Rows {
    Table(Box<Access>),
    /// With no FROM there is one empty row, if it passes this filter.
    One(Option<Expr>),
}

pub struct Grouping {
    pub keys: Vec<Expr>,
    pub aggregates: Vec<Aggregate>,
    pub having: Option<Expr>,
    pub shortcut: Shortcut,
}

#[derive(PartialEq)]
pub enum Shortcut {
    None,
    /// The one aggregate is the size of this space.
    Count(u32),
    /// The one aggregate is the first value that is not NULL.
    First,
}

/// The name of each result column, unless it is to be given a number.
pub type Names = Vec<Option<String>>;

impl Query {
    /// The expressions that describe the result's columns.
    pub fn outputs(&self) -> &[Expr] {
        match self {
            Self::Select(select) => &select.outputs,
            Self::Values(rows) => &rows[0],
        }
    }
}

impl<'a> Binder<'a> {
    pub fn query(&mut self, query: &'a syntax::Query, schema: &Schema) -> Result<(Query, Names)> {
        match query {
            syntax::Query::Select(select) => self.select(select, schema),
            syntax::Query::Values(rows) => {
                if rows.iter().any(|row| row.len() != rows[0].len()) {
                    refuse!(SQL_INVALID, "The rows of VALUES differ in length");
                }
                let bound = rows.iter().map(|row| self.bind_all(row)).collect::<Result<_>>()?;
                Ok((Query::Values(bound), vec![None; rows[0].len()]))
            }
        }
    }

    fn select(&mut self, select: &'a syntax::Select, schema: &Schema) -> Result<(Query, Names)> {
        let limit = self.bind_optional(select.limit.as_ref())?;
        let offset = self.bind_optional(select.offset.as_ref())?;
        if let Some((name, alias)) = &select.from {
            self.table = Some((readable_table(schema, name)?, alias.as_ref().unwrap_or(name)));
        }
        self.allows_aggregates = true;
        let (outputs, names) = self.outputs(&select.items)?;
        self.aliases.extend(select.items.iter().filter_map(|item| match item {
            Item::One(expr, Some(alias)) => Some((alias.as_str(), &**expr)),
            _ => None,
        }));
        let having = self.bind_optional(select.having.as_ref())?;
        let grouped = !self.aggregates.is_empty() || !select.group_by.is_empty();
        if having.is_some() && !grouped {
            refuse!(SQL_EXECUTE, "HAVING needs GROUP BY or an aggregate");
        }

        self.allows_aggregates = false;
        let filter = self.bind_optional(select.filter.as_ref())?;
        let keys = select.group_by.iter().map(|term| self.term(term, &outputs, &[]));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        if keys.iter().any(|key| key.contains(|op| matches!(op, Op::Aggregate(_)))) {
            refuse!(SQL_INVALID, "An aggregate is not allowed in GROUP BY");
        }
        self.allows_aggregates = grouped;
        let sort_keys = select.order_by.iter().map(|(term, _)| self.term(term, &outputs, &names));
        let mut sort_keys = sort_keys.collect::<Result<Vec<_>>>()?;
        let descending: Vec<_> =
            select.order_by.iter().map(|(_, descending)| *descending).collect();

        let aggregates = std::mem::take(&mut self.aggregates);
        let mut grouping =
            grouped.then_some(Grouping { keys, aggregates, having, shortcut: Shortcut::None });
        let source = match (self.table.take(), &mut grouping) {
            (None, _) => Rows::One(filter),
            (Some((table, _)), Some(grouping)) => {
                let access = Access::choose(table, filter, grouping.extreme().as_slice());
                grouping.shortcut = grouping.shortcut_over(&access, &outputs);
                Rows::Table(access.into())
            }
            (Some((table, _)), None) => {
                let terms = sort_keys.iter().zip(&descending);
                let order: Option<Vec<_>> =
                    terms.map(|(key, down)| Some((key.column()?, *down))).collect();
                let access = Access::choose(table, filter, order.as_deref().unwrap_or_default());
                if order.is_some() && access.ordered {
                    sort_keys.clear();
                }
                Rows::Table(access.into())
            }
        };
        let distinct = select.distinct;
        let select =
            Select { source, outputs, grouping, distinct, sort_keys, descending, limit, offset };
        Ok((Query::Select(select.into()), names))
    }

    fn outputs(&mut self, items: &[Item]) -> Result<(Vec<Expr>, Names)> {
        let (mut outputs, mut names) = (Vec::new(), Names::new());
        for item in items {
            match (item, self.table.clone()) {
                (Item::One(expr, alias), table) => {
                    let output = self.bind(expr)?;
                    let column = output.column().zip(table);
                    names.push(
                        alias
                            .clone()
                            .or(column.map(|(at, (table, _))| table.fields[at].name.clone())),
                    );
                    outputs.push(output);
                }
                (Item::All(wanted), Some((table, name)))
                    if wanted.as_ref().is_none_or(|wanted| wanted == name) =>
                {
                    self.grow(table.fields.len())?;
                    for (at, field) in table.fields.iter().enumerate() {
                        outputs.push(Expr::leaf(Op::Column(at), field.kind));
                        names.push(Some(field.name.clone()));
                    }
                }
                (Item::All(Some(wanted)), _) => {
                    refuse!(NO_SUCH_SPACE, "No table '{wanted}' is in scope")
                }
                (Item::All(None), _) => refuse!(SQL_SELECT_WILDCARD, "SELECT * needs FROM"),
            }
            limits::check("number of columns", outputs.len(), COLUMNS_MAX)?;
        }
        Ok((outputs, names))
    }

    /// A term of ORDER BY or GROUP BY: one of `names`, the number of an output, or an expression.
    fn term(
        &mut self,
        term: &ast::Expr,
        outputs: &[Expr],
        names: &[Option<String>],
    ) -> Result<Expr> {
        let named = match without_parentheses(term) {
            ast::Expr::Identifier(ident) => {
                names.iter().position(|name| name.as_ref() == Some(&ident.value))
            }
            _ => None,
        };
        let at = match named {
            Some(at) => at,
            None => match self.bind(term)? {
                Expr { op: Op::Literal(Value::Int(number)), kind: FieldType::Integer, .. } => {
                    if !(1..=outputs.len() as i128).contains(&number) {
                        refuse!(SQL_INVALID, "Column {number} is not from 1 to {}", outputs.len());
                    }
                    number as usize - 1
                }
                other => return Ok(other),
            },
        };
        self.grow(size_in_nodes(&outputs[at]))?;
        Ok(outputs[at].clone())
    }
}

fn size_in_nodes(expr: &Expr) -> usize {
    let bytes = if let Op::Literal(value) = &expr.op { value.memory_bytes() } else { 0 };
    1 + bytes / size_of::<Expr>() + expr.operands.iter().map(size_in_nodes).sum::<usize>()
}

impl Grouping {
    fn only(&self) -> Option<&Aggregate> {
        self.aggregates.first().filter(|_| self.keys.is_empty() && self.aggregates.len() == 1)
    }

    /// The order that puts the answer first, if that is one column's minimum or maximum.
    fn extreme(&self) -> Option<(usize, bool)> {
        let only = self.only().filter(|only| only.is_extreme())?;
        Some((only.arguments[0].column()?, only.fold == Fold::Max))
    }

    fn shortcut_over(&self, access: &Access, outputs: &[Expr]) -> Shortcut {
        let counts_rows = self.only().is_some_and(|only| only.arguments.is_empty());
        let needs_row = outputs
            .iter()
            .chain(&self.having)
            .any(|expr| expr.contains(|op| matches!(op, Op::Column(_))));
        if self.extreme().is_some() && access.ordered {
            Shortcut::First
        } else if counts_rows && !needs_row && access.filter.is_none() && access.prefix.is_empty() {
            // The size of a system view depends on who looks.
            let is_view = roundhouse_spaces::schema::view_source(access.table.id).is_some();
            if is_view { Shortcut::None } else { Shortcut::Count(access.table.id) }
        } else {
            Shortcut::None
        }
    }
}
