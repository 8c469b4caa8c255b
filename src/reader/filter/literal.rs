//! Reads a constant as a value of the column that it is compared with.

use std::cmp::Ordering;

use frazil_connector_api::calendar::days_since_epoch;
use iceberg::spec::PrimitiveType;

use crate::reader::value::{Owned, Value};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

#[derive(Debug, Clone)]
pub(super) enum Constant {
    Null,
    Boolean(bool),
    Number(String),
    Text(String),
    Bytes(Vec<u8>),
}

/// Where a constant lies among the values of a type.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Fit {
    At(Owned),
    /// Between this value and the next, as 1.5 is for integers.
    After(Owned),
    /// Every value of the type compares with it in this way.
    Beyond(Ordering),
}

/// Fails with how such a value is written.
pub(super) fn fit(constant: &Constant, kind: &PrimitiveType) -> Result<Fit, &'static str> {
    use PrimitiveType as Kind;
    let (int, long) = (i128::from(i32::MAX), i128::from(i64::MAX));
    let text = if let Constant::Text(text) = constant { Some(text.as_str()) } else { None };
    let number = if let Constant::Number(number) = constant { Some(number.as_str()) } else { text.map(str::trim) };
    let exact =
        |scale: u32, most: i128| number.and_then(|n| scaled(n, scale)).map(|n| within(n, most)).ok_or("a number");
    let time = |unit: i128, most: i128, takes_zone: bool| {
        let (nanos, _) =
            text.and_then(instant).filter(|(_, has_zone)| takes_zone || !has_zone).ok_or(match takes_zone {
                true => "a time such as '2026-01-31 12:00:00+01:00', which is UTC without its offset",
                false => "a date or time such as '2026-01-31' or '2026-01-31 12:00:00', without an offset",
            })?;
        Ok(within((nanos.div_euclid(unit), nanos % unit == 0), most))
    };
    let at = |value: Option<Owned>, form| value.map(Fit::At).ok_or(form);
    let bytes = match constant {
        Constant::Bytes(bytes) => Some(bytes.clone()),
        _ => text.and_then(|text| hex::decode(text.strip_prefix("\\x").unwrap_or(text)).ok()),
    };
    match kind {
        Kind::Boolean => {
            let value =
                if let Constant::Boolean(value) = constant { Some(*value) } else { text.and_then(|t| t.parse().ok()) };
            at(value.map(|value| Value::Number(value.into())), "TRUE or FALSE")
        }
        Kind::Int => exact(0, int),
        Kind::Long => exact(0, long),
        Kind::Decimal { precision, scale } => exact(*scale, 10_i128.saturating_pow(*precision)),
        // The digits that a scan prints for a float find that float.
        Kind::Float => at(number.and_then(|n| n.parse::<f32>().ok()).map(|n| Value::float(n.into())), "a number"),
        Kind::Double => at(number.and_then(|n| n.parse().ok()).map(Value::float), "a number"),
        Kind::Date => time(NANOS_PER_DAY, int, false),
        Kind::Timestamp => time(1000, long, false),
        Kind::Timestamptz => time(1000, long, true),
        Kind::TimestampNs => time(1, long, false),
        Kind::TimestamptzNs => time(1, long, true),
        Kind::Time => {
            let nanos = text.and_then(|text| clock(text.trim())).ok_or("a time of day such as '12:00:00'")?;
            Ok(within((nanos / 1000, nanos % 1000 == 0), long))
        }
        Kind::String => at(text.map(|text| Value::bytes(text.as_bytes())), "a string in single quotes"),
        Kind::Uuid => {
            let uuid = text.and_then(|text| uuid::Uuid::try_parse(text.trim()).ok());
            at(uuid.map(|uuid| Value::bytes(uuid.as_bytes())), "a uuid in single quotes")
        }
        Kind::Binary | Kind::Fixed(_) => at(bytes.as_deref().map(Value::bytes), "bytes in hex, such as X'00ff'"),
    }
}

fn within((floor, is_exact): (i128, bool), most: i128) -> Fit {
    match floor {
        _ if floor > most => Fit::Beyond(Ordering::Less),
        _ if floor < -most - 1 => Fit::Beyond(Ordering::Greater),
        _ if is_exact => Fit::At(Value::Number(floor)),
        _ => Fit::After(Value::Number(floor)),
    }
}

fn digits(text: &str) -> Option<i128> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// The number times ten to the `scale`, rounded down, and whether that lost nothing. It saturates.
fn scaled(number: &str, scale: u32) -> Option<(i128, bool)> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = whole.chars().chain(fraction.chars()).map(|digit| digit.to_digit(10).map(i128::from));
    let digits = digits.collect::<Option<Vec<_>>>().filter(|digits| !digits.is_empty())?;
    let point = whole.len() as i64 + i64::from(exponent.parse::<i32>().ok()?) + i64::from(scale);
    let (kept, lost) = digits.split_at(point.clamp(0, digits.len() as i64) as usize);
    let zeros = std::iter::repeat_n(&0, (point - digits.len() as i64).clamp(0, 40) as usize);
    let size = kept.iter().chain(zeros).fold(0_i128, |size, digit| size.saturating_mul(10).saturating_add(*digit));
    let is_exact = lost.iter().all(|digit| *digit == 0);
    Some((if mantissa.starts_with('-') { -size - i128::from(!is_exact) } else { size }, is_exact))
}

/// `12:00`, `12:00:00` or `12:00:00.5`, in nanoseconds.
fn clock(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let parts = whole.split(':').map(digits).collect::<Option<Vec<_>>>()?;
    let nanos = digits(fraction)?.checked_mul(10_i128.pow(9_usize.checked_sub(fraction.len())? as u32))?;
    let seconds = match parts[..] {
        [hours @ 0..24, minutes @ 0..60] if whole == text => hours * 3600 + minutes * 60,
        [hours @ 0..24, minutes @ 0..60, seconds @ 0..60] => hours * 3600 + minutes * 60 + seconds,
        _ => return None,
    };
    Some(seconds * NANOS_PER_SECOND + nanos)
}

/// A date with an optional time and offset, as nanoseconds since 1970, and whether it has an offset.
pub(in crate::reader) fn instant(text: &str) -> Option<(i128, bool)> {
    let (date, time) = text.trim().split_once(['T', 't', ' ']).unwrap_or((text.trim(), "00:00"));
    let mut parts = date.rsplitn(3, '-');
    let (day, month, year) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?);
    let days = days_since_epoch(year.parse().ok().filter(|_| year.len() >= 4)?, month, day)?;
    let (time, zone) = time.split_at(time.find(['Z', 'z', 'U', '+', '-']).unwrap_or(time.len()));
    let offset = match zone.split_at_checked(1) {
        _ if ["", "Z", "z", "UTC"].contains(&zone) => 0,
        Some((sign @ ("+" | "-"), amount)) => {
            let (hours, minutes) = amount.split_at_checked(2)?;
            let minutes = if minutes.is_empty() { "00" } else { minutes.strip_prefix(':').unwrap_or(minutes) };
            clock(&format!("{hours}:{minutes}"))? * if sign == "-" { -1 } else { 1 }
        }
        _ => return None,
    };
    Some((i128::from(days) * NANOS_PER_DAY + clock(time.trim())? - offset, !zone.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_finds_its_place_among_the_values_of_a_type() {
        let cents = PrimitiveType::Decimal { precision: 9, scale: 2 };
        let cases = [
            ("12", PrimitiveType::Int, Fit::At(Value::Number(12))),
            ("-1.5", PrimitiveType::Int, Fit::After(Value::Number(-2))),
            ("1.20e1", PrimitiveType::Long, Fit::At(Value::Number(12))),
            ("-2147483648", PrimitiveType::Int, Fit::At(Value::Number(i32::MIN.into()))),
            ("2147483648", PrimitiveType::Int, Fit::Beyond(Ordering::Less)),
            ("-1e999", PrimitiveType::Long, Fit::Beyond(Ordering::Greater)),
            ("1e-999", PrimitiveType::Long, Fit::After(Value::Number(0))),
            (".505", cents.clone(), Fit::After(Value::Number(50))),
            ("7", cents, Fit::At(Value::Number(700))),
        ];
        for (number, kind, expected) in cases {
            assert_eq!(fit(&Constant::Number(number.into()), &kind), Ok(expected), "{number}");
        }
    }

    #[test]
    fn instants_are_read_as_chrono_reads_them() {
        let cases = [
            ("2024-02-29", "2024-02-29T00:00:00Z", false),
            ("1969-12-31 23:59:59.5", "1969-12-31T23:59:59.5Z", false),
            ("2024-02-29T12:00+01", "2024-02-29T12:00:00+01:00", true),
            ("2024-02-29 12:00:00.000000001 -0330", "2024-02-29T12:00:00.000000001-03:30", true),
            ("2024-02-29 12:00:00 UTC", "2024-02-29T12:00:00Z", true),
        ];
        for (text, strict, has_zone) in cases {
            let nanos = chrono::DateTime::parse_from_rfc3339(strict).unwrap().timestamp_nanos_opt().unwrap();
            assert_eq!(instant(text), Some((nanos.into(), has_zone)), "{text}");
        }
        for wrong in
            ["", "2023-02-29", "24-02-28", "2024-02-28 25:00", "2024-02-28 12:00+é", "2024-02-28 12:00.5", "now"]
        {
            assert_eq!(instant(wrong), None, "{wrong}");
        }
    }
}
