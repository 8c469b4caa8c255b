//! Postgres types, and the rules for values that both of their wire forms share.

use std::collections::BTreeSet;

use frazil_connector_api::calendar::{FIRST_DAY, LAST_DAY, MICROS_PER_DAY};
use frazil_connector_api::{Cell, ColumnType, Wishes};
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, CatalogColumn};

/// How a column's values are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Form {
    #[serde(rename = "type")]
    pub pg_type: PgType,
    /// Set for an array of that type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<u8>,
}

/// The type under any domains, and its modifier.
fn under_domains(catalog: &Catalog, oid: u32, modifier: i32) -> (u32, i32) {
    match catalog.types.get(&oid).and_then(|domain| Some((domain.base?, domain.modifier))) {
        Some((base, own)) => under_domains(catalog, base, modifier.max(own)),
        None => (oid, modifier),
    }
}

/// The spellings of a type and of all that it is made of, in order.
pub(crate) fn spellings(catalog: &Catalog, oid: u32) -> Vec<i32> {
    let Some(found) = catalog.types.get(&oid) else { return Vec::new() };
    let inner = found.parts.iter().flat_map(|part| spellings(catalog, *part));
    inner.chain(found.spellings.iter().copied()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The labels of an enum, also under domains and arrays.
pub(crate) fn enum_labels(catalog: &Catalog, oid: u32) -> Option<BTreeSet<String>> {
    let found = catalog.types.get(&oid)?;
    if found.is_enum { Some(found.labels.clone()) } else { enum_labels(catalog, found.base.or(found.element)?) }
}

impl Form {
    /// With the oid of the column's type under any domains.
    pub fn of(catalog: &Catalog, column: &CatalogColumn, wishes: &Wishes) -> (u32, Self) {
        let (base, modifier) = under_domains(catalog, column.type_oid, column.type_modifier);
        let scalar = |(oid, modifier)| PgType::of(oid, modifier, catalog.types.get(&oid).is_some_and(|t| t.is_enum));
        let natural = match catalog.types.get(&base).and_then(|array| catalog.types.get(&array.element?)) {
            Some(element) => Self {
                pg_type: scalar(under_domains(catalog, element.oid, modifier)),
                delimiter: u8::try_from(element.delimiter).ok(),
            },
            None => Self { pg_type: scalar((base, modifier)), delimiter: None },
        };
        // What is to be a string anyway is best spelt by the server, but for its `t` and `f`.
        let form = match wishes.type_of(&column.name, &natural.column_type()) {
            wanted
                if wanted == natural.column_type() || natural == (Self { pg_type: PgType::Bool, delimiter: None }) =>
            {
                natural
            }
            ColumnType::String => Self { pg_type: PgType::Other, delimiter: None },
            ColumnType::List(element) if *element == ColumnType::String && natural.pg_type != PgType::Bool => {
                Self { pg_type: PgType::Other, ..natural }
            }
            _ => natural,
        };
        (base, form)
    }

    /// Whether it can be read only from its text. For an array, that text is what a dead letter needs.
    pub fn needs_text(self) -> bool {
        self.pg_type == PgType::Other || self.delimiter.is_some()
    }

    pub fn column_type(self) -> ColumnType {
        let scalar = self.pg_type.column_type();
        if self.delimiter.is_some() { ColumnType::List(Box::new(scalar)) } else { scalar }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PgType {
    Bool,
    Int2,
    Int4,
    Int8,
    Oid,
    Float4,
    Float8,
    Numeric {
        precision: u8,
        scale: u8,
    },
    /// Any type whose binary form is its text form.
    Text,
    Jsonb,
    Bytea,
    Uuid,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    /// Stored in its text form, which only the server can produce.
    Other,
}

impl PgType {
    /// The numbers are the fixed oids of `pg_type.dat`.
    fn of(oid: u32, modifier: i32, is_enum: bool) -> Self {
        match oid {
            16 => Self::Bool,
            17 => Self::Bytea,
            // name, text, json, char(n), varchar
            19 | 25 | 114 | 1042 | 1043 => Self::Text,
            20 => Self::Int8,
            21 => Self::Int2,
            23 => Self::Int4,
            26 => Self::Oid,
            700 => Self::Float4,
            701 => Self::Float8,
            1082 => Self::Date,
            1083 => Self::Time,
            1114 => Self::Timestamp,
            1184 => Self::Timestamptz,
            1700 if modifier >= 4 => {
                // The scale is the low eleven bits, signed.
                let modifier = modifier - 4;
                let (precision, scale) = (modifier >> 16, ((modifier & 0x7ff) ^ 0x400) - 0x400);
                match ColumnType::decimal_or_string(precision.into(), scale.into()) {
                    ColumnType::Decimal { precision, scale } => Self::Numeric { precision, scale },
                    _ => Self::Other,
                }
            }
            2950 => Self::Uuid,
            3802 => Self::Jsonb,
            _ if is_enum => Self::Text,
            _ => Self::Other,
        }
    }

    fn column_type(self) -> ColumnType {
        match self {
            Self::Bool => ColumnType::Boolean,
            Self::Int2 | Self::Int4 => ColumnType::Int,
            Self::Int8 | Self::Oid => ColumnType::Long,
            Self::Float4 => ColumnType::Float,
            Self::Float8 => ColumnType::Double,
            Self::Numeric { precision, scale } => ColumnType::Decimal { precision, scale },
            Self::Text | Self::Jsonb | Self::Other => ColumnType::String,
            Self::Bytea => ColumnType::Bytes,
            Self::Uuid => ColumnType::Uuid,
            Self::Date => ColumnType::Date,
            Self::Time => ColumnType::Time,
            Self::Timestamp => ColumnType::Timestamp,
            Self::Timestamptz => ColumnType::Timestamptz,
        }
    }
}

/// What stands for an infinite date or timestamp.
pub(super) fn infinity(pg_type: PgType, is_negative: bool) -> Cell<'static> {
    let day = if is_negative { FIRST_DAY } else { LAST_DAY };
    if pg_type == PgType::Date { Cell::Int(day) } else { Cell::Long(i64::from(day) * MICROS_PER_DAY) }
}

/// Postgres has a time of 24:00:00, and Iceberg has not.
#[inline]
pub(super) fn time(micros: i64) -> Option<Cell<'static>> {
    (micros < MICROS_PER_DAY).then_some(Cell::Long(micros))
}

/// Postgres counts from 2000, so its last thirty years lie past the end of Iceberg's range.
#[inline]
pub(super) fn timestamp(micros_since_1970: i128) -> Option<Cell<'static>> {
    i64::try_from(micros_since_1970).ok().map(Cell::Long)
}
