//! Values in the form of their type's output function, under the session settings that `wire` pins.

use frazil_connector_api::calendar::{MICROS_PER_DAY, days_since_epoch};
use frazil_connector_api::{BatchBuilder, Cell, decimal};

use super::types::{PgType, push_infinity, push_time, push_timestamp};

/// `None` if the bytes are not a value of that type.
pub(super) fn push(builder: &mut BatchBuilder, column: usize, pg_type: PgType, value: &[u8]) -> Option<()> {
    let text = || std::str::from_utf8(value).ok();
    match pg_type {
        PgType::Text | PgType::Jsonb | PgType::Other => builder.push(column, Cell::Bytes(value)),
        PgType::Bool => builder.push(column, Cell::Boolean(value == b"t")),
        PgType::Int2 | PgType::Int4 => builder.push(column, Cell::Int(text()?.parse().ok()?)),
        PgType::Int8 | PgType::Oid => builder.push(column, Cell::Long(text()?.parse().ok()?)),
        PgType::Float4 => builder.push(column, Cell::Float(text()?.parse().ok()?)),
        PgType::Float8 => builder.push(column, Cell::Double(text()?.parse().ok()?)),
        PgType::Numeric { precision, scale } => match text()? {
            special @ ("NaN" | "Infinity" | "-Infinity") => builder.push_unrepresentable(column, special),
            number => builder.push(column, Cell::Decimal(decimal::parse(number, precision, scale)?)),
        },
        PgType::Bytea => builder.push(column, Cell::Bytes(&hex::decode(value.strip_prefix(b"\\x")?).ok()?)),
        PgType::Uuid => builder.push(column, Cell::Uuid(uuid::Uuid::try_parse_ascii(value).ok()?.into_bytes())),
        PgType::Time => push_time(builder, column, micros_of_day(text()?)?),
        PgType::Date | PgType::Timestamp | PgType::Timestamptz => match text()? {
            infinite @ ("infinity" | "-infinity") => push_infinity(builder, column, pg_type, infinite.starts_with('-')),
            finite => {
                let (days, micros) = day_and_time(finite)?;
                if pg_type == PgType::Date {
                    builder.push(column, Cell::Int(days.try_into().ok()?));
                } else {
                    let micros = i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(micros);
                    push_timestamp(builder, column, pg_type, micros);
                }
            }
        },
    }
    Some(())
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
