//! Values as row events have them.

use std::borrow::Cow;
use std::fmt::Write;
use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use flate2::read::{DeflateDecoder, ZlibDecoder};
use frazil_connector_api::{Cell, ColumnType};

use super::packed::{self, Moment};
use super::{Target, json};
use crate::charset::Charset;
use crate::definition::SqlType;
use crate::wire::{Fields, big_endian, little_endian};

/// How to read one column of a row event.
pub(crate) struct Decoding {
    pub from: SqlType,
    pub to: ColumnType,
    pub charset: Option<Arc<Charset>>,
    /// Those of an ENUM or a SET, in UTF-8.
    pub labels: Vec<Vec<u8>>,
    pub is_compressed: bool,
}

/// Undoes MariaDB's compression of a value or an event.
pub(crate) fn inflate(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut fields = Fields(bytes);
    let header = match fields.u8() {
        None | Some(0) => return Some(fields.0.into()),
        Some(header) => Some(header).filter(|header| header >> 4 == 8)?,
    };
    let (len, mut out) = (big_endian(fields.bytes(usize::from(header & 7))?), Vec::new());
    match header & 8 {
        0 => ZlibDecoder::new(fields.0).take(len).read_to_end(&mut out).ok()?,
        _ => DeflateDecoder::new(fields.0).take(len).read_to_end(&mut out).ok()?,
    };
    (out.len() as u64 == len).then_some(out.into())
}

/// The log leaves out the zeros at the end of a value of fixed size.
fn padded<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut all = [0; N];
    all.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(all)
}

impl Target<'_> {
    /// `None` if that is no value of the type.
    #[inline(always)]
    pub fn push_logged(&mut self, bytes: &[u8], decoding: &Decoding) -> Option<()> {
        match (&decoding.from, &decoding.to) {
            (SqlType::Int(size), to) => {
                let spare_bits = 64 - 8 * size;
                self.push_integer(((little_endian(bytes) as i64) << spare_bits >> spare_bits).into(), to);
            }
            (SqlType::Unsigned(_), to) => self.push_integer(little_endian(bytes).into(), to),
            (SqlType::Char(_) | SqlType::Varchar(_) | SqlType::Text(_), _) if !decoding.is_compressed => {
                self.push_text(bytes, decoding.charset.as_deref());
            }
            (SqlType::Decimal(precision, scale), ColumnType::Decimal { .. }) => {
                self.push(Cell::Decimal(packed::unscaled(bytes, *precision, *scale)?));
            }
            (SqlType::Datetime(digits), _) => {
                self.push_moment(Moment::of_widened(packed::widened(bytes, 5)?)?, Some(*digits));
            }
            (SqlType::Timestamp(digits), _) => {
                let (seconds, fraction) = bytes.split_at_checked(4)?;
                match big_endian(seconds) * 1_000_000 + packed::fraction_micros(big_endian(fraction), fraction.len())? {
                    0 => self.push_moment(Moment::default(), Some(*digits)),
                    micros => self.push(Cell::Long(micros as i64)),
                }
            }
            _ => self.push_rarer(bytes, decoding)?,
        }
        Some(())
    }

    fn push_rarer(&mut self, bytes: &[u8], decoding: &Decoding) -> Option<()> {
        match &decoding.from {
            SqlType::Year => self.push(Cell::Int(
                Some(*bytes.first()?).filter(|&year| year > 0).map_or(0, |year| 1900 + i32::from(year)),
            )),
            SqlType::Bit(_) => self.push_integer(big_endian(bytes).into(), &decoding.to),
            SqlType::Float(_) => self.push(Cell::Float(f32::from_le_bytes(bytes.try_into().ok()?))),
            SqlType::Double(_) => self.push(Cell::Double(f64::from_le_bytes(bytes.try_into().ok()?))),
            SqlType::Decimal(precision, scale) => {
                self.push_written(|out| packed::write_decimal(bytes, *precision, *scale, out))?;
            }
            SqlType::Date => self.push_moment(Moment::of_date(little_endian(bytes) as u32), None),
            SqlType::Time(digits) => {
                self.push_written(|out| packed::write_time(packed::widened(bytes, 3)?, *digits, out))?
            }
            SqlType::Enum(_) => self.push(Cell::Bytes(match little_endian(bytes).checked_sub(1) {
                Some(at) => decoding.labels.get(at as usize)?,
                // What a lenient session makes of a value that is no label.
                None => b"",
            })),
            SqlType::Set(_) => {
                let labels = decoding.labels.iter().take(64).enumerate();
                let members = labels.filter(|(bit, _)| little_endian(bytes) >> bit & 1 == 1);
                // The server puts no comma after an empty label that comes first.
                let members = members.map(|(_, label)| &label[..]).skip_while(|label| label.is_empty());
                self.push(Cell::Bytes(&members.collect::<Vec<_>>().join(&b',')));
            }
            SqlType::Json => self.push_written(|out| json::write(json::Value::of(bytes), out))?,
            SqlType::Binary(len) if bytes.len() < *len as usize => {
                self.push(Cell::Bytes(padded::<255>(bytes)?.get(..*len as usize)?));
            }
            SqlType::Vector => self.push_vector(bytes)?,
            SqlType::Uuid => self.push(Cell::Uuid(padded(bytes)?)),
            SqlType::Inet4 => self.push_written(|out| write!(out, "{}", Ipv4Addr::from(padded::<4>(bytes)?)).ok())?,
            SqlType::Inet6 => self.push_written(|out| write!(out, "{}", Ipv6Addr::from(padded::<16>(bytes)?)).ok())?,
            _ if decoding.is_compressed => self.push_text(&inflate(bytes)?, decoding.charset.as_deref()),
            _ => self.push(Cell::Bytes(bytes)),
        }
        Some(())
    }
}
