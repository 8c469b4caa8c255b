//! The server's own forms of decimals, dates and times. A part out of its range is refused, not carried into the next.

use std::fmt::Write;

use frazil_connector_api::calendar::{MICROS_PER_DAY, days_since_epoch};

use crate::wire::big_endian;

/// The bytes that so many digits take. Nine take four.
const DIGIT_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

const POWERS: [u32; 10] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

pub(crate) fn decimal_bytes(precision: u8, scale: u8) -> usize {
    [precision.saturating_sub(scale), scale].map(usize::from).iter().map(|n| n / 9 * 4 + DIGIT_BYTES[n % 9]).sum()
}

/// Gives each group of digits with how many it has, and returns whether the number is negative.
#[inline]
fn decimal_groups(mut bytes: &[u8], precision: u8, scale: u8, mut group: impl FnMut(u32, usize)) -> Option<bool> {
    let (whole, scale) = (usize::from(precision.checked_sub(scale)?), usize::from(scale));
    // The first bit is inverted, and then all of them if it is negative.
    let (is_negative, mut first_bit) = (bytes.first()? & 0x80 == 0, 0x80);
    let full = std::iter::repeat_n(9, whole / 9 + scale / 9);
    for digits in [whole % 9].into_iter().chain(full).chain([scale % 9]).filter(|&digits| digits > 0) {
        let own = bytes.split_off(..DIGIT_BYTES[digits])?.iter();
        let mask = if is_negative { 0xff } else { 0 };
        let number = own.fold(0, |number, byte| number << 8 | u32::from(byte ^ mask ^ std::mem::take(&mut first_bit)));
        group((number < POWERS[digits]).then_some(number)?, digits);
    }
    Some(is_negative)
}

/// For at most 38 digits.
#[inline]
pub(super) fn unscaled(bytes: &[u8], precision: u8, scale: u8) -> Option<i128> {
    let mut number = 0_i128;
    let add =
        |group, digits: usize| number = number.wrapping_mul(POWERS[digits].into()).wrapping_add(i128::from(group));
    Some(if decimal_groups(bytes, precision, scale, add)? { number.wrapping_neg() } else { number })
}

pub(super) fn write_decimal(bytes: &[u8], precision: u8, scale: u8, out: &mut String) -> Option<()> {
    let mut all = String::new();
    let is_negative = decimal_groups(bytes, precision, scale, |group, digits| all += &format!("{group:0digits$}"))?;
    let (whole, fraction) = all.split_at_checked(usize::from(precision - scale))?;
    let (sign, point) = (if is_negative { "-" } else { "" }, if scale > 0 { "." } else { "" });
    write!(out, "{sign}{:0>1}{point}{fraction}", whole.trim_start_matches('0')).ok()
}

pub(crate) fn fraction_bytes(digits: u8) -> usize {
    usize::from(digits).div_ceil(2)
}

/// The microseconds in a fraction of that many bytes.
#[inline]
pub(super) fn fraction_micros(fraction: u64, bytes: usize) -> Option<u64> {
    fraction.checked_mul(POWERS[6_usize.checked_sub(2 * bytes)?].into()).filter(|micros| *micros < 1_000_000)
}

/// A TIME or DATETIME as JSON holds it: signed, with the microseconds in its last 24 bits.
#[inline]
pub(super) fn widened(bytes: &[u8], whole_bytes: usize) -> Option<i64> {
    let fraction_bytes = bytes.len().checked_sub(whole_bytes).filter(|_| bytes.len() <= 8)?;
    let (number, bits) = (big_endian(bytes).wrapping_sub(1 << (8 * bytes.len() - 1)) as i64, 8 * fraction_bytes);
    let (whole, fraction) = (number.unsigned_abs() >> bits, number.unsigned_abs() & ((1 << bits) - 1));
    Some(number.signum() * i64::try_from(whole << 24 | fraction_micros(fraction, fraction_bytes)?).ok()?)
}

fn write_clock([hour, minute, second, micros]: [u32; 4], digits: u8, out: &mut String) -> Option<()> {
    write!(out, "{hour:02}:{minute:02}:{second:02}.{micros:06}").ok()?;
    out.truncate(out.len() - if digits == 0 { 7 } else { 6 - usize::from(digits.min(6)) });
    Some(())
}

#[inline]
fn in_range(clock @ [hour, minute, second, micros]: [u32; 4], last_hour: u32) -> Option<[u32; 4]> {
    (hour <= last_hour && minute < 60 && second < 60 && micros < 1_000_000).then_some(clock)
}

#[inline]
fn clock(number: u64, last_hour: u32) -> Option<[u32; 4]> {
    let parts = [number >> 36, number >> 30 & 63, number >> 24 & 63, number & 0xff_ffff];
    in_range(parts.map(|part| part as u32), last_hour)
}

pub(super) fn write_time(widened: i64, digits: u8, out: &mut String) -> Option<()> {
    out.extend((widened < 0).then_some('-'));
    write_clock(clock(widened.unsigned_abs(), 838)?, digits, out)
}

#[derive(Clone, Copy, Default)]
pub(super) struct Moment {
    /// Year, month and day.
    pub date: [u32; 3],
    /// Hour, minute, second and microsecond.
    pub clock: [u32; 4],
}

impl Moment {
    #[inline]
    pub fn of_date(number: u32) -> Self {
        Self { date: [number >> 9, number >> 5 & 15, number & 31], clock: [0; 4] }
    }

    #[inline]
    pub fn of_widened(widened: i64) -> Option<Self> {
        let number = u64::try_from(widened).ok()?;
        let (months, day) = ((number >> 46) as u32, (number >> 41 & 31) as u32);
        Some(Self { date: [months / 13, months % 13, day], clock: clock(number % (1 << 41), 23)? })
    }

    /// Reads `2024-02-29`, with or without ` 12:00:00` and `.5`.
    #[inline]
    pub fn parse(text: &[u8]) -> Option<Self> {
        let number =
            |digits: &[u8]| digits.iter().try_fold(0, |n, &digit| Some(n * 10 + char::from(digit).to_digit(10)?));
        let part = |at: usize| number(text.get(at..at + 2)?);
        let date = [number(text.get(..4)?)?, part(5)?, part(8)?];
        if text.len() == 10 {
            return Some(Self { date, clock: [0; 4] });
        }
        let fraction = Some(text.get(20..).unwrap_or_default()).filter(|digits| digits.len() <= 6)?;
        let micros = number(fraction)? * 10_u32.pow(6 - fraction.len() as u32);
        Some(Self { date, clock: in_range([part(11)?, part(14)?, part(17)?, micros], 23)? })
    }

    #[inline]
    pub fn days(self) -> Option<i64> {
        days_since_epoch(self.date[0].into(), self.date[1], self.date[2])
    }

    #[inline]
    pub fn micros_after(self, days: i64) -> i64 {
        let [hour, minute, second, micros] = self.clock.map(i64::from);
        days * MICROS_PER_DAY + ((hour * 60 + minute) * 60 + second) * 1_000_000 + micros
    }

    /// As the server prints it. `digits` is `None` for a date.
    pub fn text(self, digits: Option<u8>) -> String {
        let mut text = format!("{:04}-{:02}-{:02}", self.date[0], self.date[1], self.date[2]);
        if let Some(digits) = digits {
            text.push(' ');
            write_clock(self.clock, digits, &mut text);
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn datetime(bytes: &[u8]) -> Option<String> {
        Some(Moment::of_widened(widened(bytes, 5)?)?.text(Some(6)))
    }

    fn time(bytes: &[u8]) -> Option<String> {
        let mut out = String::new();
        write_time(widened(bytes, 3)?, 2, &mut out).map(|()| out)
    }

    #[test]
    fn the_last_value_of_each_part_is_taken_and_the_next_is_refused() {
        assert_eq!(datetime(&[0xfe, 0xf3, 0xff, 0x7e, 0xfb, 0x0f, 0x42, 0x3f]).unwrap(), "9999-12-31 23:59:59.999999");
        let too_many = [[0x80, 0x00, 0, 0, 0], [0x7f, 0x00, 0, 0, 0], [0x7e, 0xfc, 0, 0, 0], [0, 0, 0x0f, 0x42, 0x40]];
        for clock in too_many {
            assert_eq!(datetime(&[&[0xfe, 0xf3, 0xff][..], &clock].concat()), None, "{clock:x?}");
        }
        assert_eq!(time(&[0x4b, 0x91, 0x05, 0]).unwrap(), "-838:59:59.00");
        assert_eq!([time(&[0xb4, 0x70, 0, 0]), time(&[0x80, 0, 0, 100])], [None, None]);
        assert_eq!([unscaled(&[0x89, 99], 3, 2), unscaled(&[0x89, 100], 3, 2)], [Some(999), None]);
        assert!(Moment::parse(b"2024-02-29 23:59:59").is_some() && Moment::parse(b"2024-02-29 24:00:00").is_none());
    }

    #[test]
    fn a_datetime_has_no_sign() {
        assert_eq!([datetime(&[0; 8]), datetime(&[0x7f, 0xff, 0xff, 0xff, 0xff])], [None, None]);
    }
}
