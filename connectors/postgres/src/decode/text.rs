//! Values in the form of their type's output function, under the session settings that `wire` pins.

use frazil_connector_api::calendar::{MICROS_PER_DAY, days_since_epoch};
use frazil_connector_api::{BatchBuilder, Cell, decimal, escaped};

use super::array;
use super::types::{self, Form, PgType};

enum Parsed<'a> {
    Exact(Cell<'a>),
    Bytes(Vec<u8>),
    Clamped(Cell<'static>),
    Unrepresentable,
}

impl Parsed<'_> {
    fn cell(&self) -> Cell<'_> {
        match self {
            Self::Exact(cell) | Self::Clamped(cell) => *cell,
            Self::Bytes(bytes) => Cell::Bytes(bytes),
            Self::Unrepresentable => Cell::Null,
        }
    }
}

/// `None` if the bytes are not a value of that type.
#[inline]
pub(crate) fn push(builder: &mut BatchBuilder, column: usize, form: Form, value: &[u8]) -> Option<()> {
    if let Some(delimiter) = form.delimiter {
        return push_array(builder, column, form.pg_type, delimiter, value);
    }
    match parse(form.pg_type, value)? {
        Parsed::Exact(cell) => builder.push(column, cell),
        Parsed::Bytes(bytes) => builder.push(column, Cell::Bytes(&bytes)),
        Parsed::Clamped(cell) => builder.push_clamped(column, cell, escaped(value)),
        Parsed::Unrepresentable => builder.push_unrepresentable(column, escaped(value)),
    }
    Some(())
}

/// An array is kept whole or not at all.
fn push_array(builder: &mut BatchBuilder, column: usize, pg_type: PgType, delimiter: u8, value: &[u8]) -> Option<()> {
    if !array::is_list(value) || std::str::from_utf8(value).is_err() {
        builder.push_unrepresentable(column, escaped(value));
        return Some(());
    }
    let texts = array::elements(value, delimiter)?;
    let parsed =
        texts.iter().map(|text| text.as_ref().map_or(Some(Parsed::Exact(Cell::Null)), |text| parse(pg_type, text)));
    let parsed: Vec<_> = parsed.collect::<Option<_>>()?;
    if parsed.iter().any(|element| matches!(element, Parsed::Unrepresentable)) {
        builder.push_unrepresentable(column, escaped(value));
        return Some(());
    }
    builder.push_list(column, parsed.iter().map(Parsed::cell));
    if parsed.iter().any(|element| matches!(element, Parsed::Clamped(_))) {
        builder.note_clamped(column, escaped(value));
    }
    Some(())
}

#[inline(always)]
fn parse(pg_type: PgType, value: &[u8]) -> Option<Parsed<'_>> {
    let text = || std::str::from_utf8(value).ok();
    let cell = match pg_type {
        PgType::Text | PgType::Jsonb | PgType::Other => Some(Cell::Bytes(value)),
        PgType::Bool => Some(Cell::Boolean(value == b"t")),
        PgType::Int2 | PgType::Int4 => Some(Cell::Int(text()?.parse().ok()?)),
        PgType::Int8 | PgType::Oid => Some(Cell::Long(text()?.parse().ok()?)),
        PgType::Float4 => Some(Cell::Float(text()?.parse().ok()?)),
        PgType::Float8 => Some(Cell::Double(text()?.parse().ok()?)),
        PgType::Numeric { precision, scale } => match text()? {
            "NaN" | "Infinity" | "-Infinity" => None,
            number => Some(Cell::Decimal(decimal::parse(number, precision, scale)?)),
        },
        PgType::Bytea => return hex::decode(value.strip_prefix(b"\\x")?).ok().map(Parsed::Bytes),
        PgType::Uuid => Some(Cell::Uuid(uuid::Uuid::try_parse_ascii(value).ok()?.into_bytes())),
        PgType::Time => types::time(micros_of_day(text()?)?),
        PgType::Date | PgType::Timestamp | PgType::Timestamptz => match text()? {
            infinite @ ("infinity" | "-infinity") => {
                return Some(Parsed::Clamped(types::infinity(pg_type, infinite.starts_with('-'))));
            }
            date if pg_type == PgType::Date => Some(Cell::Int(day_and_time(date)?.0.try_into().ok()?)),
            finite => {
                let (days, micros) = day_and_time(finite)?;
                types::timestamp(i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(micros))
            }
        },
    };
    Some(cell.map_or(Parsed::Unrepresentable, Parsed::Exact))
}

/// Reads `2024-02-29`, `2024-02-29 12:00:00.5+00` and `0044-03-15 12:00:00 BC`.
fn day_and_time(text: &str) -> Option<(i64, i64)> {
    let common_era = text.strip_suffix(" BC").unwrap_or(text);
    let (date, time) = common_era.split_once(' ').unwrap_or((common_era, "00:00:00"));
    let mut parts = date.splitn(3, '-');
    let year = i64::from(parts.next()?.parse::<u32>().ok()?);
    let year = if common_era.len() < text.len() { 1 - year } else { year };
    let days = days_since_epoch(year, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?)?;
    Some((days, micros_of_day(time.strip_suffix("+00").unwrap_or(time))?))
}

fn micros_of_day(text: &str) -> Option<i64> {
    let (clock, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let mut parts = clock.splitn(3, ':').map(|part| part.parse::<u8>().ok().map(i64::from));
    let seconds = (parts.next()?? * 60 + parts.next()??) * 60 + parts.next()??;
    let padding = 6_u32.checked_sub(fraction.len().try_into().ok()?)?;
    Some(seconds * 1_000_000 + i64::from(fraction.parse::<u32>().ok()?) * 10_i64.pow(padding))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eras_fractions_and_zones_are_read() {
        assert_eq!(day_and_time("1970-01-02"), Some((1, 0)));
        assert_eq!(day_and_time("1969-12-31 23:59:59.05+00"), Some((-1, 86_399_050_000)));
        assert_eq!(day_and_time("0001-12-31 00:00:01+00 BC"), Some((-719_163, 1_000_000)));
        assert_eq!(day_and_time("1970-01-01 00:00:00+02"), None);
    }
}
