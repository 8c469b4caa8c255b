//! A condition on rows, in SQL's syntax and with SQL's meaning.
//!
//! `parse` binds the text to a schema, with `operand` and `literal` for the columns and constants in it. `prune` says
//! from a `span` of values where no row can match.

mod literal;
mod operand;
mod parse;
mod prune;
mod span;

use std::cmp::Ordering;
use std::collections::HashMap;

use arrow_array::{Array, ArrayRef, StringArray};
use arrow_buffer::BooleanBuffer;
use frazil_connector_api::{Context, Error, Result};
use iceberg::spec::PrimitiveType;

pub(super) use self::literal::instant;
pub(super) use self::span::Span;
use super::projection::{Path, values_of};
use super::value::{Owned, cells};

pub(super) struct Filter {
    pub columns: Vec<Path>,
    condition: Condition,
    /// For each spec, what the condition says of a row's partition, and the types of its fields.
    partitions: HashMap<i32, (Condition, Vec<Option<PrimitiveType>>)>,
}

/// Two are equal if they choose the same rows, by the same tests of the same fields.
impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.condition == other.condition
            && self.columns.iter().map(|path| &path.field).eq(other.columns.iter().map(|path| &path.field))
    }
}

/// Negation is inside the tests, so a test of NULL is simply false, and there is no third truth value.
#[derive(Debug, Clone, PartialEq)]
enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    /// Of the column at that place.
    Test(usize, Test),
    Columns(usize, Order, usize),
    /// All other rows, also those for which SQL would not know.
    Unless(Box<Condition>),
}

const TRUE: Condition = Condition::All(Vec::new());
const FALSE: Condition = Condition::Any(Vec::new());

#[derive(Debug, Clone, PartialEq)]
enum Test {
    Null,
    NotNull,
    Compare(Order, Owned),
    /// The values are sorted.
    In {
        values: Vec<Owned>,
        is_negated: bool,
    },
    Like {
        pattern: String,
        is_negated: bool,
        ignores_case: bool,
    },
}

/// The outcomes of a comparison that count as a match.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Order {
    less: bool,
    equal: bool,
    greater: bool,
}

impl Order {
    const EQUAL: Self = Self { less: false, equal: true, greater: false };
    const LESS: Self = Self { less: true, equal: false, greater: false };
    const GREATER: Self = Self::LESS.flipped();
    const AT_LEAST: Self = Self::LESS.negated();
    const AT_MOST: Self = Self::GREATER.negated();

    const fn negated(self) -> Self {
        Self { less: !self.less, equal: !self.equal, greater: !self.greater }
    }

    /// With the two sides exchanged.
    const fn flipped(self) -> Self {
        Self { less: self.greater, greater: self.less, ..self }
    }

    #[inline]
    fn admits(self, ordering: Ordering) -> bool {
        match ordering {
            Ordering::Less => self.less,
            Ordering::Equal => self.equal,
            Ordering::Greater => self.greater,
        }
    }
}

impl Filter {
    /// Takes a column for the root of each of [`Self::columns`], and returns the rows that match.
    pub fn evaluate(&self, roots: &[ArrayRef], rows: usize) -> Result<BooleanBuffer> {
        self.condition.evaluate(&values_of(&self.columns, roots)?, rows)
    }
}

impl Condition {
    fn evaluate(&self, columns: &[ArrayRef], rows: usize) -> Result<BooleanBuffer> {
        let values = |at: usize| cells(&columns[at]).ok_or_else(|| Error::bug("a nested column is being compared"));
        let valid = |at: usize| columns[at].logical_nulls().map_or(BooleanBuffer::new_set(rows), |n| n.into_inner());
        let (at, matches) = match self {
            Self::All(all) => {
                return all
                    .iter()
                    .try_fold(BooleanBuffer::new_set(rows), |so, one| Ok(&so & &one.evaluate(columns, rows)?));
            }
            Self::Any(any) => {
                return any
                    .iter()
                    .try_fold(BooleanBuffer::new_unset(rows), |so, one| Ok(&so | &one.evaluate(columns, rows)?));
            }
            Self::Unless(other) => return Ok(!&other.evaluate(columns, rows)?),
            Self::Test(at, Test::Null) => return Ok(!&valid(*at)),
            Self::Test(at, Test::NotNull) => return Ok(valid(*at)),
            Self::Test(at, Test::Compare(order, other)) => {
                let value = values(*at)?;
                (at, BooleanBuffer::collect_bool(rows, |row| order.admits(value(row).cmp(other))))
            }
            Self::Test(at, Test::In { values: listed, is_negated }) => {
                let value = values(*at)?;
                (at, BooleanBuffer::collect_bool(rows, |row| listed.binary_search(&value(row)).is_ok() != *is_negated))
            }
            Self::Test(at, Test::Like { pattern, is_negated, ignores_case }) => {
                let like = if *ignores_case { arrow_string::like::ilike } else { arrow_string::like::like };
                let (matches, _) = like(&columns[*at], &StringArray::new_scalar(pattern))
                    .context("cannot use that pattern")?
                    .into_parts();
                (at, if *is_negated { !&matches } else { matches })
            }
            Self::Columns(at, order, other) => {
                let (left, right) = (values(*at)?, values(*other)?);
                (
                    at,
                    &BooleanBuffer::collect_bool(rows, |row| order.admits(left(row).cmp(&right(row)))) & &valid(*other),
                )
            }
        };
        Ok(&matches & &valid(*at))
    }
}
