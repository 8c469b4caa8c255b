//! Values in the form of their type's send function.

use frazil_connector_api::{BatchBuilder, Cell, decimal, spell};

use super::types::{self, PgType};
use crate::position::EPOCH_MICROS;
use crate::wire::Fields;

const EPOCH_DAYS: i32 = 10_957;

/// `None` if the bytes are not a value of that type.
#[inline(always)]
pub(crate) fn push(builder: &mut BatchBuilder, column: usize, pg_type: PgType, value: &[u8]) -> Option<()> {
    let int = || value.try_into().ok().map(i32::from_be_bytes);
    let long = || value.try_into().ok().map(i64::from_be_bytes);
    match pg_type {
        PgType::Bool => builder.push(column, Cell::Boolean(*value.first()? != 0)),
        PgType::Int2 => builder.push(column, Cell::Int(i16::from_be_bytes(value.try_into().ok()?).into())),
        PgType::Int4 => builder.push(column, Cell::Int(int()?)),
        PgType::Int8 => builder.push(column, Cell::Long(long()?)),
        PgType::Oid => builder.push(column, Cell::Long((int()? as u32).into())),
        PgType::Float4 => builder.push(column, Cell::Float(f32::from_bits(int()? as u32))),
        PgType::Float8 => builder.push(column, Cell::Double(f64::from_bits(long()? as u64))),
        PgType::Numeric { precision, scale } => push_numeric(builder, column, value, precision, scale)?,
        PgType::Text | PgType::Bytea => builder.push(column, Cell::Bytes(value)),
        PgType::Other => return None,
        PgType::Jsonb => builder.push(column, Cell::Bytes(value.strip_prefix(&[1])?)),
        PgType::Uuid => builder.push(column, Cell::Uuid(value.try_into().ok()?)),
        PgType::Date => match int()? {
            days @ (i32::MIN | i32::MAX) => push_infinity(builder, column, pg_type, days < 0),
            days => builder.push(column, Cell::Int(days.checked_add(EPOCH_DAYS)?)),
        },
        PgType::Time => match types::time(long()?) {
            Some(cell) => builder.push(column, cell),
            None => builder.push_unrepresentable(column, "24:00:00"),
        },
        PgType::Timestamp | PgType::Timestamptz => match long()? {
            micros @ (i64::MIN | i64::MAX) => push_infinity(builder, column, pg_type, micros < 0),
            micros => {
                let micros = i128::from(micros) + i128::from(EPOCH_MICROS);
                match types::timestamp(micros) {
                    Some(cell) => builder.push(column, cell),
                    None => {
                        builder.push_unrepresentable(column, spell::timestamp(micros, pg_type == PgType::Timestamptz))
                    }
                }
            }
        },
    }
    Some(())
}

fn push_infinity(builder: &mut BatchBuilder, column: usize, pg_type: PgType, is_negative: bool) {
    builder.push_clamped(
        column,
        types::infinity(pg_type, is_negative),
        if is_negative { "-infinity" } else { "infinity" },
    );
}

/// A count of digits, the weight of the first, a sign, a display scale, and then the digits in base 10,000.
fn push_numeric(builder: &mut BatchBuilder, column: usize, value: &[u8], precision: u8, scale: u8) -> Option<()> {
    let mut fields = Fields(value);
    let (count, weight, sign, _) = (fields.u16()?, fields.u16()? as i16, fields.u16()?, fields.u16()?);
    let special = match sign {
        0 | 0x4000 => None,
        0xC000 => Some("NaN"),
        0xD000 => Some("Infinity"),
        0xF000 => Some("-Infinity"),
        _ => return None,
    };
    if let Some(text) = special {
        builder.push_unrepresentable(column, text);
        return Some(());
    }
    // Each digit is scaled on its own, since the last may carry zeros that would overflow a number of 38 digits.
    let mut unscaled = 0_i128;
    for place in 0..i64::from(count) {
        let exponent = 4 * (i64::from(weight) - place) + i64::from(scale);
        unscaled = unscaled.checked_add(decimal::shift(fields.u16()?.into(), exponent)?)?;
    }
    decimal::fits(unscaled, precision)
        .then(|| builder.push(column, Cell::Decimal(if sign == 0 { unscaled } else { -unscaled })))
}
