//! One decoded value, the type that it calls for, and how it is stored in a column of a wider type.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate, SecondsFormat};
use frazil_connector_api::{BatchBuilder, Cell, ColumnType, Result, decimal};
use serde_json::value::RawValue;

use crate::debezium::{Text, invalid};

/// What Debezium sends for a value that the source's log left out.
const PLACEHOLDER: &str = "__debezium_unavailable_value";
const PLACEHOLDER_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Unchanged,
    Boolean(bool),
    /// As it was spelt, so that no digit is lost before its column's type is known.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
    Uuid(uuid::Uuid),
    Date(i32),
    Time(i64),
    Timestamp(i64),
    Timestamptz(i64),
    /// Not a value of its declared type.
    Bad(&'a str),
}

impl<'a> Value<'a> {
    /// Takes JSON at face value. Arrays and objects stay JSON text.
    pub fn from_json(raw: &'a RawValue) -> Result<Self> {
        let json = raw.get();
        Ok(match json.as_bytes().first() {
            Some(b'n') => Self::Null,
            Some(b't' | b'f') => Self::Boolean(json == "true"),
            Some(b'"') => match serde_json::from_str::<Text<'a>>(json) {
                Ok(Text(text)) if text == PLACEHOLDER || text == PLACEHOLDER_BASE64 => Self::Unchanged,
                Ok(Text(text)) => Self::Text(text),
                Err(_) => return Err(invalid("a string has an escape that is not Unicode")),
            },
            Some(b'[' | b'{') if is_nested_placeholder(json) => Self::Unchanged,
            Some(b'[' | b'{') => Self::Text(json.into()),
            _ => Self::Number(json.into()),
        })
    }

    /// The narrowest type for a value that has no declared one.
    pub fn natural_type(&self) -> ColumnType {
        match self {
            Self::Null | Self::Unchanged => ColumnType::Unknown,
            Self::Boolean(_) => ColumnType::Boolean,
            Self::Number(text) if text.parse::<i64>().is_ok() => ColumnType::Long,
            Self::Number(text) if exact_double(text).is_some() => ColumnType::Double,
            _ => ColumnType::String,
        }
    }

    /// The cell for a column of that type, if it holds this value exactly and without conversion to text.
    fn cell(&self, column_type: &ColumnType) -> Option<Cell<'_>> {
        Some(match (self, column_type) {
            (Self::Null, _) => Cell::Null,
            (Self::Unchanged, _) => Cell::Unchanged,
            (Self::Boolean(value), ColumnType::Boolean) => Cell::Boolean(*value),
            (Self::Number(text), ColumnType::Int) => Cell::Int(text.parse().ok()?),
            (Self::Number(text), ColumnType::Long) => Cell::Long(text.parse().ok()?),
            // Only a schema makes a column `float`, and then its values are floats however they were printed.
            (Self::Number(text), ColumnType::Float) => Cell::Float(text.parse().ok()?),
            (Self::Number(text), ColumnType::Double) => Cell::Double(exact_double(text)?),
            (Self::Number(text), ColumnType::Decimal { precision, scale }) => {
                Cell::Decimal(decimal::parse(text, *precision, *scale)?)
            }
            // JSON has no numbers for these three, so they come as strings.
            (Self::Text(text), ColumnType::Float) => Cell::Float(not_finite(text)? as f32),
            (Self::Text(text), ColumnType::Double) => Cell::Double(not_finite(text)?),
            (Self::Text(text) | Self::Number(text), ColumnType::String) => Cell::Bytes(text.as_bytes()),
            (Self::Bytes(bytes), ColumnType::Bytes) => Cell::Bytes(bytes),
            (Self::Uuid(uuid), ColumnType::Uuid) => Cell::Uuid(uuid.into_bytes()),
            (Self::Date(days), ColumnType::Date) => Cell::Int(*days),
            (Self::Time(micros), ColumnType::Time)
            | (Self::Timestamp(micros), ColumnType::Timestamp)
            | (Self::Timestamptz(micros), ColumnType::Timestamptz) => Cell::Long(*micros),
            _ => return None,
        })
    }

    /// Whether a column of that type needs no widening for this value. Text holds anything.
    pub fn fits(&self, column_type: &ColumnType) -> bool {
        *column_type == ColumnType::String || matches!(self, Self::Bad(_)) || self.cell(column_type).is_some()
    }

    pub fn push(&self, builder: &mut BatchBuilder, column: usize, column_type: &ColumnType) {
        match self.cell(column_type) {
            Some(cell) => builder.push(column, cell),
            None if *column_type == ColumnType::String => builder.push(column, Cell::Bytes(self.to_text().as_bytes())),
            None => builder.push_unrepresentable(column, self.to_text()),
        }
    }

    fn to_text(&self) -> String {
        let instant = |micros: &i64| DateTime::from_timestamp_micros(*micros);
        match self {
            Self::Null | Self::Unchanged => String::new(),
            Self::Boolean(value) => value.to_string(),
            Self::Number(text) | Self::Text(text) => text.to_string(),
            Self::Bad(text) => (*text).to_owned(),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Uuid(uuid) => uuid.to_string(),
            Self::Date(days) => NaiveDate::from_epoch_days(*days).map_or(days.to_string(), |date| date.to_string()),
            Self::Time(micros) => instant(micros).map_or(micros.to_string(), |at| at.time().to_string()),
            Self::Timestamp(micros) => instant(micros).map_or(micros.to_string(), |at| format!("{:?}", at.naive_utc())),
            Self::Timestamptz(micros) => {
                instant(micros).map_or(micros.to_string(), |at| at.to_rfc3339_opts(SecondsFormat::AutoSi, true))
            }
        }
    }
}

fn not_finite(text: &str) -> Option<f64> {
    matches!(text, "NaN" | "Infinity" | "-Infinity").then(|| text.parse().ok()).flatten()
}

/// The double, if printing it to as many digits gives these digits back.
fn exact_double(text: &str) -> Option<f64> {
    const ALWAYS_EXACT_DIGITS: usize = 15;
    const MAX_DIGITS: usize = 17;
    let value = text.parse::<f64>().ok()?;
    if text.len() <= ALWAYS_EXACT_DIGITS && value.is_normal() {
        return Some(value);
    }
    let digits = |text: &str| {
        let mantissa = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
        mantissa.filter(char::is_ascii_digit).collect::<String>().trim_matches('0').to_owned()
    };
    let given = digits(text);
    let is_exact = given.len() <= MAX_DIGITS
        && (digits(&format!("{value:e}")) == given
            || digits(&format!("{value:.*e}", given.len().saturating_sub(1))) == given);
    (is_exact && value.is_finite()).then_some(value)
}

/// The placeholder in an array of text or bytes, in a map, or spelt as an array of its own bytes.
fn is_nested_placeholder(json: &str) -> bool {
    use serde_json::json;
    const MAX_BYTES: usize = 256;
    let looks_like = json.len() <= MAX_BYTES && ["__debezium", "X19kZWJl", "95"].iter().any(|part| json.contains(part));
    looks_like
        && serde_json::from_str::<serde_json::Value>(json).is_ok_and(|value| {
            let forms = [json!([PLACEHOLDER]), json!([PLACEHOLDER_BASE64]), json!({ PLACEHOLDER: PLACEHOLDER })];
            forms.contains(&value) || value == json!(PLACEHOLDER.as_bytes())
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_a_double_only_if_no_digit_is_lost() {
        for text in ["0", "-0.0", "0.1", "3.140000104904175", "0.30000000000000004", "1.0E10", "9007199254740992"] {
            assert_eq!(exact_double(text), text.parse().ok(), "{text}");
        }
        for text in ["9007199254740993", "0.12345678901234567890", "1e999", "1e-999"] {
            assert_eq!(exact_double(text), None, "{text}");
        }
    }

    #[test]
    fn the_placeholder_in_base64_is_the_placeholder() {
        assert_eq!(BASE64_STANDARD.encode(PLACEHOLDER), PLACEHOLDER_BASE64);
    }
}
