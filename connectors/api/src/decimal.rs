//! Exact decimal numbers, between text and unscaled integers.

/// Whether `unscaled` has at most `precision` digits.
#[inline]
pub fn fits(unscaled: i128, precision: u8) -> bool {
    const LIMITS: [u128; 39] = {
        let mut limits = [1; 39];
        let mut digits = 1;
        while digits < limits.len() {
            limits[digits] = limits[digits - 1] * 10;
            digits += 1;
        }
        limits
    };
    LIMITS.get(usize::from(precision)).is_some_and(|limit| unscaled.unsigned_abs() < *limit)
}

/// Multiplies by ten to the power of `shift`. `None` if that overflows or would drop a digit.
#[inline]
pub fn shift(unscaled: i128, shift: i64) -> Option<i128> {
    if unscaled == 0 || shift == 0 {
        return Some(unscaled);
    }
    let factor = 10_i128.checked_pow(u32::try_from(shift.unsigned_abs()).ok()?)?;
    if shift > 0 { unscaled.checked_mul(factor) } else { (unscaled % factor == 0).then(|| unscaled / factor) }
}

/// Reads text such as `-12.50` or `1E+3` at that scale. `None` unless the type holds the value exactly.
pub fn parse(text: &str, precision: u8, scale: u8) -> Option<i128> {
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, i64::from(exponent.parse::<i32>().ok()?)),
        None => (text, 0),
    };
    let digits = mantissa.strip_prefix('-').unwrap_or(mantissa);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let mut unscaled = 0_i128;
    for digit in whole.chars().chain(fraction.chars()) {
        unscaled = unscaled.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())?;
    }
    let unscaled = shift(unscaled, i64::from(scale) + exponent - fraction.len() as i64)?;
    fits(unscaled, precision).then_some(if digits.len() < mantissa.len() { -unscaled } else { unscaled })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_exactly_or_not_at_all() {
        assert_eq!(parse("-12.5", 5, 2), Some(-1250));
        assert_eq!(parse("1.5600", 3, 2), Some(156));
        assert_eq!(parse("1E+3", 4, 0), Some(1000));
        assert_eq!(parse("0.00", 1, 0), Some(0));
        assert_eq!(parse(&"9".repeat(38), 38, 0), Some(10_i128.pow(38) - 1));
        for text in ["1.234", "1000", "NaN", "", "-", "1e999999", "1 "] {
            assert_eq!(parse(text, 5, 2), None, "{text}");
        }
    }
}
