//! The types that a message's Kafka Connect schema declares, and how each spells its values.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::DateTime;
use frazil_connector_api::calendar::MICROS_PER_DAY;
use frazil_connector_api::{ColumnType, Result};
use num_bigint::{BigInt, Sign};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::debezium::invalid;
use crate::value::Value;

/// Postgres allows no more, and it bounds the zeros that a scale can make us write.
const MAX_SCALE: i32 = 16_383;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Declared {
    pub column_type: ColumnType,
    form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    Json,
    Base64,
    /// Big-endian two's complement in base64, or a JSON number.
    Decimal {
        scale: i32,
    },
    /// `{"scale": …, "value": …}`
    VariableDecimal,
    Uuid,
    Days,
    Ticks {
        nanos: i64,
    },
    Iso8601,
}

#[derive(Deserialize)]
struct Field {
    #[serde(rename = "type", default)]
    kind: String,
    field: Option<String>,
    name: Option<String>,
    parameters: Option<BTreeMap<String, String>>,
    fields: Option<Vec<Field>>,
}

/// The columns of the row in an envelope's schema.
pub(crate) fn columns(schema: &RawValue) -> Result<BTreeMap<String, Declared>> {
    let envelope: Field =
        serde_json::from_str(schema.get()).map_err(|_| invalid("its `schema` is not a Connect schema"))?;
    let row =
        envelope.fields.into_iter().flatten().find(|field| matches!(field.field.as_deref(), Some("before" | "after")));
    let fields = row.and_then(|row| row.fields).unwrap_or_default();
    Ok(fields.into_iter().filter_map(|field| Some((field.field.clone()?, Declared::of(&field)?))).collect())
}

impl Declared {
    /// `None` for a type that we do not know, whose values are then taken at face value.
    fn of(field: &Field) -> Option<Self> {
        let name = field.name.as_deref().unwrap_or_default();
        let parameter = |key: &str| field.parameters.as_ref()?.get(key)?.parse::<i32>().ok();
        let ticks = |nanos| Form::Ticks { nanos };
        let (column_type, form) = match name {
            "org.apache.kafka.connect.data.Decimal" => {
                let scale = parameter("scale").unwrap_or(0);
                let precision = parameter("connect.decimal.precision").unwrap_or(38);
                (ColumnType::decimal_or_string(precision.into(), scale.into()), Form::Decimal { scale })
            }
            "io.debezium.data.VariableScaleDecimal" => (ColumnType::String, Form::VariableDecimal),
            "io.debezium.data.Uuid" => (ColumnType::Uuid, Form::Uuid),
            "io.debezium.time.Date" | "org.apache.kafka.connect.data.Date" => (ColumnType::Date, Form::Days),
            "io.debezium.time.Time" | "org.apache.kafka.connect.data.Time" => (ColumnType::Time, ticks(1_000_000)),
            "io.debezium.time.MicroTime" => (ColumnType::Time, ticks(1_000)),
            "io.debezium.time.NanoTime" => (ColumnType::Time, ticks(1)),
            "io.debezium.time.Timestamp" | "org.apache.kafka.connect.data.Timestamp" => {
                (ColumnType::Timestamp, ticks(1_000_000))
            }
            "io.debezium.time.MicroTimestamp" => (ColumnType::Timestamp, ticks(1_000)),
            "io.debezium.time.NanoTimestamp" => (ColumnType::Timestamp, ticks(1)),
            "io.debezium.time.ZonedTimestamp" => (ColumnType::Timestamptz, Form::Iso8601),
            _ => match field.kind.as_str() {
                "boolean" => (ColumnType::Boolean, Form::Json),
                "int8" | "int16" | "int32" => (ColumnType::Int, Form::Json),
                "int64" => (ColumnType::Long, Form::Json),
                "float" | "float32" => (ColumnType::Float, Form::Json),
                "double" | "float64" => (ColumnType::Double, Form::Json),
                "bytes" => (ColumnType::Bytes, Form::Base64),
                "string" | "array" | "map" | "struct" => (ColumnType::String, Form::Json),
                _ => return None,
            },
        };
        Some(Self { column_type, form })
    }

    pub fn decode<'a>(&self, raw: &'a RawValue) -> Result<Value<'a>> {
        Ok(match Value::from_json(raw)? {
            absent @ (Value::Null | Value::Unchanged) => absent,
            value => self.interpret(value).unwrap_or(Value::Bad(raw.get())),
        })
    }

    fn interpret<'a>(&self, value: Value<'a>) -> Option<Value<'a>> {
        Some(match (self.form, value) {
            (Form::Json, value) | (Form::Decimal { .. }, value @ Value::Number(_)) => value,
            (Form::Base64, Value::Text(text)) => Value::Bytes(BASE64_STANDARD.decode(&*text).ok()?),
            (Form::Decimal { scale }, Value::Text(text)) => Value::Number(decimal_text(&text, scale)?.into()),
            (Form::VariableDecimal, Value::Text(json)) => {
                #[derive(Deserialize)]
                struct Scaled {
                    scale: i32,
                    value: String,
                }
                let scaled: Scaled = serde_json::from_str(&json).ok()?;
                Value::Number(decimal_text(&scaled.value, scaled.scale)?.into())
            }
            (Form::Uuid, Value::Text(text)) => Value::Uuid(text.parse().ok()?),
            (Form::Days, Value::Number(text)) => Value::Date(text.parse().ok()?),
            (Form::Ticks { nanos }, Value::Number(text)) => {
                let nanos = i128::from(text.parse::<i64>().ok()?) * i128::from(nanos);
                let micros = i64::try_from(nanos / 1000).ok().filter(|_| nanos % 1000 == 0)?;
                match self.column_type {
                    ColumnType::Time => (0..MICROS_PER_DAY).contains(&micros).then_some(Value::Time(micros))?,
                    _ => Value::Timestamp(micros),
                }
            }
            (Form::Iso8601, Value::Text(text)) => {
                let instant = DateTime::parse_from_rfc3339(&text).ok()?;
                (instant.timestamp_subsec_nanos() % 1000 == 0)
                    .then(|| Value::Timestamptz(instant.timestamp_micros()))?
            }
            _ => return None,
        })
    }
}

fn decimal_text(base64: &str, scale: i32) -> Option<String> {
    const MAX_BYTES: usize = 1 << 17;
    if base64.len() > MAX_BYTES || !(-MAX_SCALE..=MAX_SCALE).contains(&scale) {
        return None;
    }
    let number = BigInt::from_signed_bytes_be(&BASE64_STANDARD.decode(base64).ok()?);
    let sign = if number.sign() == Sign::Minus { "-" } else { "" };
    let places = scale.unsigned_abs() as usize;
    if scale <= 0 {
        return Some(format!("{sign}{}{}", number.magnitude(), "0".repeat(places)));
    }
    let digits = format!("{:0>1$}", number.magnitude().to_string(), places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    Some(format!("{sign}{whole}.{fraction}"))
}
