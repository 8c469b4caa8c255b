//! Prints MySQL's binary JSON exactly as the server does, since that text is what a copy gets.

use std::fmt::Write;

use base64::Engine;

use super::packed::{self, Moment};
use crate::wire::{Fields, little_endian};

/// The server allows 100.
pub(super) const MAX_DEPTH: usize = 128;
const LITERAL: u8 = 4;
/// No sound value has as much text for each of its bytes. One whose members overlap could have any amount.
const MAX_TEXT_PER_BYTE: usize = 8;

/// A type, and bytes that begin with a value of it.
#[derive(Clone, Copy)]
pub(super) struct Value<'a>(u8, &'a [u8]);

impl<'a> Value<'a> {
    pub fn of(document: &'a [u8]) -> Self {
        // A NOT NULL column that was given no value is empty, and reads as null.
        document.split_first().map_or(Self(LITERAL, &[0]), |(kind, rest)| Self(*kind, rest))
    }

    pub fn is_object(self) -> bool {
        self.0 < 2
    }

    /// The members of an object, or with empty keys those of an array.
    pub fn members(self) -> Option<impl Iterator<Item = Option<(&'a [u8], Self)>>> {
        let (Self(kind @ ..4, bytes), is_object) = (self, self.is_object()) else { return None };
        let size = if kind & 1 == 1 { 4 } else { 2 };
        let count = Fields(bytes).number(size)? as usize;
        let mut keys = Fields(bytes.get(2 * size..)?);
        let mut values = Fields(keys.0.get(if is_object { count * (size + 2) } else { 0 }..)?);
        Some((0..count).map(move |_| {
            let key = match is_object {
                true => bytes.get(keys.number(size)? as usize..)?.get(..keys.number(2)? as usize)?,
                false => &[],
            };
            let (kind, entry) = (values.u8()?, values.bytes(size)?);
            let is_inline = matches!((kind, size), (LITERAL..=6, _) | (7 | 8, 4));
            Some((key, Self(kind, if is_inline { entry } else { bytes.get(little_endian(entry) as usize..)? })))
        }))
    }
}

/// Bytes behind a length that has seven bits in each byte.
fn sized<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let digits = fields.bytes(fields.0.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1)?;
    fields.bytes(digits.iter().rev().fold(0, |len, byte| len << 7 | usize::from(byte & 0x7f)))
}

/// Writes an object or an array, each of whose values `write` writes.
pub(super) fn write_members<'a, T>(
    is_object: bool,
    members: impl Iterator<Item = Option<(&'a [u8], T)>>,
    out: &mut String,
    write: impl Fn(T, &mut String) -> Option<()>,
) -> Option<()> {
    out.push(if is_object { '{' } else { '[' });
    for (at, member) in members.enumerate() {
        let (key, value) = member?;
        out.push_str(if at > 0 { ", " } else { "" });
        if is_object {
            write_string(key, out)?;
            out.push_str(": ");
        }
        write(value, out)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Some(())
}

pub(super) fn write(value: Value<'_>, out: &mut String) -> Option<()> {
    write_within(value, out, MAX_DEPTH, out.len() + MAX_TEXT_PER_BYTE * value.1.len())
}

fn write_within(value: Value<'_>, out: &mut String, depth: usize, max_len: usize) -> Option<()> {
    let mut fields = Fields(value.1);
    match value.0 {
        _ if out.len() > max_len => return None,
        ..4 if depth > 0 => {
            let member = |value, out: &mut String| write_within(value, out, depth - 1, max_len);
            return write_members(value.is_object(), value.members()?, out, member);
        }
        LITERAL => out.write_str(["null", "true", "false"].get(usize::from(fields.u8()?))?),
        5 => write!(out, "{}", fields.number(2)? as i16),
        7 => write!(out, "{}", fields.number(4)? as i32),
        9 => write!(out, "{}", fields.number(8)? as i64),
        kind @ (6 | 8 | 10) => write!(out, "{}", fields.number(2 << ((kind - 6) / 2))?),
        11 => return write_double(f64::from_bits(fields.number(8)?), out),
        12 => return write_string(sized(&mut fields)?, out),
        15 => return write_opaque(fields.u8()?, sized(&mut fields)?, out),
        _ => return None,
    }
    .ok()
}

fn write_string(bytes: &[u8], out: &mut String) -> Option<()> {
    let mut rest = std::str::from_utf8(bytes).ok()?;
    out.push('"');
    while let Some(at) = rest.bytes().position(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
        let byte = rest.as_bytes()[at];
        match b"\"\\\x08\x0c\n\r\t".iter().position(|&special| special == byte) {
            Some(special) => write!(out, "{}\\{}", &rest[..at], char::from(b"\"\\bfnrt"[special])).ok()?,
            None => write!(out, "{}\\u{byte:04x}", &rest[..at]).ok()?,
        }
        rest = &rest[at + 1..];
    }
    out.push_str(rest);
    out.push('"');
    Some(())
}

/// The shortest digits that read back the same, with an exponent only where there would be more than 15 zeros or so.
fn write_double(number: f64, out: &mut String) -> Option<()> {
    let shortest = format!("{number:e}");
    let (mantissa, exponent) = shortest.split_once('e')?;
    let (digits, exponent) =
        (mantissa.bytes().filter(u8::is_ascii_digit).count() as i32, exponent.parse::<i32>().ok()?);
    // Halfway between two such spellings, the server takes the even one. So does Rust only when it is given a precision.
    let (usual, even) = match digits - exponent - 1 {
        decimals if exponent < -15 || (exponent >= 15 && decimals <= 0) => {
            (shortest, format!("{number:.*e}", digits as usize - 1))
        }
        decimals @ 1.. => (number.to_string(), format!("{number:.*}", decimals as usize)),
        _ => return write!(out, "{number}.0").ok(),
    };
    out.write_str(if even.parse() == Ok(number) { &even } else { &usual }).ok()
}

/// A value of one of the server's column types.
fn write_opaque(column_type: u8, bytes: &[u8], out: &mut String) -> Option<()> {
    let widened = || Some(Fields(bytes).number(8)? as i64);
    if let (246, [precision, scale, digits @ ..]) = (column_type, bytes) {
        return packed::write_decimal(digits, *precision, *scale, out);
    }
    out.push('"');
    match column_type {
        11 => packed::write_time(widened()?, 6, out)?,
        7 | 10 | 12 => out.push_str(&Moment::of_widened(widened()?)?.text((column_type != 10).then_some(6))),
        _ => {
            let lines: Vec<_> =
                bytes.chunks(57).map(|line| base64::engine::general_purpose::STANDARD.encode(line)).collect();
            write!(out, "base64:type{column_type}:{}", lines.join("\n")).ok()?;
        }
    }
    out.push('"');
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(document: &[u8]) -> Option<String> {
        let mut out = String::new();
        write(Value::of(document), &mut out).map(|()| out)
    }

    #[test]
    fn members_that_overlap_are_refused_before_their_text_fills_the_memory() {
        // Each array has the next as both of its members.
        let nested = |depth| [&[2][..], &[2, 0, 0, 0, 2, 10, 0, 2, 10, 0].repeat(depth), &[0, 0, 4, 0]].concat();
        assert_eq!(text(&nested(2)).unwrap(), "[[[], []], [[], []]]");
        assert_eq!(text(&nested(100)), None);
    }

    #[test]
    fn the_values_with_the_most_text_for_their_bytes_are_taken() {
        let array = [&[2, 2, 0, 0, 0, 12, 10, 0, LITERAL, 2, 0, 100][..], &[1; 100]].concat();
        assert_eq!(text(&array).unwrap(), format!(r#"["{}", false]"#, r"\u0001".repeat(100)));
    }
}
