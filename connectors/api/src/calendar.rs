//! Day and microsecond counts in the proleptic Gregorian calendar, over a wider range of years than chrono has.

use chrono::Datelike;

/// Microseconds in a day.
pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 0001-01-01, which stands for a date of minus infinity.
pub const FIRST_DAY: i32 = -719_162;
/// 9999-12-31, which stands for a date of infinity.
pub const LAST_DAY: i32 = 2_932_896;

/// The calendar repeats every 400 years, so chrono need only know one such cycle.
const DAYS_PER_CYCLE: i64 = 146_097;

/// The year, month and day that lie `days` after 1970-01-01.
pub fn date_of(days: i64) -> (i64, u32, u32) {
    let date = chrono::NaiveDate::from_epoch_days(days.rem_euclid(DAYS_PER_CYCLE) as i32).unwrap_or_default();
    (i64::from(date.year()) + 400 * days.div_euclid(DAYS_PER_CYCLE), date.month(), date.day())
}

/// Days from 1970-01-01 to that date. Year 0 is 1 BC. `None` if there is no such date.
pub fn days_since_epoch(year: i64, month: u32, day: u32) -> Option<i64> {
    let date = chrono::NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month, day)?;
    year.div_euclid(400).checked_mul(DAYS_PER_CYCLE)?.checked_add(i64::from(date.to_epoch_days()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_dates_give_known_days() {
        assert_eq!(days_since_epoch(1970, 1, 1), Some(0));
        assert_eq!(days_since_epoch(2000, 1, 1), Some(10_957));
        assert_eq!(days_since_epoch(1, 1, 1), Some(FIRST_DAY.into()));
        assert_eq!(days_since_epoch(9999, 12, 31), Some(LAST_DAY.into()));
        // Julian day 0.
        assert_eq!(days_since_epoch(-4713, 11, 24), Some(-2_440_588));
        assert_eq!(date_of(-2_440_588), (-4713, 11, 24));
        assert_eq!(days_since_epoch(1900, 2, 29), None);
    }
}
