//! Postgres types, and the rules for values that both of their wire forms share.

use frazil_connector_api::calendar::{FIRST_DAY, LAST_DAY, MICROS_PER_DAY, date_of};
use frazil_connector_api::{BatchBuilder, Cell, ColumnType};

use crate::catalog::CatalogColumn;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
    pub fn of(column: &CatalogColumn) -> Self {
        match column.base_oid {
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
            1700 if column.base_modifier >= 4 => {
                // The scale is the low eleven bits, signed.
                let modifier = column.base_modifier - 4;
                let (precision, scale) = (modifier >> 16, ((modifier & 0x7ff) ^ 0x400) - 0x400);
                match ColumnType::decimal_or_string(precision.into(), scale.into()) {
                    ColumnType::Decimal { precision, scale } => Self::Numeric { precision, scale },
                    _ => Self::Other,
                }
            }
            2950 => Self::Uuid,
            3802 => Self::Jsonb,
            _ if column.is_enum => Self::Text,
            _ => Self::Other,
        }
    }

    pub fn column_type(self) -> ColumnType {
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

pub(super) fn push_infinity(builder: &mut BatchBuilder, column: usize, pg_type: PgType, is_negative: bool) {
    let (day, text) = if is_negative { (FIRST_DAY, "-infinity") } else { (LAST_DAY, "infinity") };
    let cell = if pg_type == PgType::Date { Cell::Int(day) } else { Cell::Long(i64::from(day) * MICROS_PER_DAY) };
    builder.push_clamped(column, cell, text);
}

/// Postgres has a time of 24:00:00, and Iceberg has not.
#[inline]
pub(super) fn push_time(builder: &mut BatchBuilder, column: usize, micros: i64) {
    if micros < MICROS_PER_DAY {
        builder.push(column, Cell::Long(micros));
    } else {
        builder.push_unrepresentable(column, "24:00:00");
    }
}

/// Postgres counts from 2000, so its last thirty years lie past the end of Iceberg's range.
#[inline]
pub(super) fn push_timestamp(builder: &mut BatchBuilder, column: usize, pg_type: PgType, micros_since_1970: i128) {
    if let Ok(micros) = i64::try_from(micros_since_1970) {
        return builder.push(column, Cell::Long(micros));
    }
    let per_day = i128::from(MICROS_PER_DAY);
    let (year, month, day) = date_of(micros_since_1970.div_euclid(per_day) as i64);
    let micros = micros_since_1970.rem_euclid(per_day);
    let (seconds, fraction) = (micros / 1_000_000, format!(".{:06}", micros % 1_000_000));
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    let zone = if pg_type == PgType::Timestamptz { "+00" } else { "" };
    builder.push_unrepresentable(column, format!("{year}-{month:02}-{day:02} {clock}{fraction}{zone}"));
}
