//! Hashes the key of each row.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hash, Hasher};

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int32Type};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use bytemuck::{Pod, Zeroable};
use frazil_connector_api::{Error, Result};
use siphasher::sip128::SipHasher13;

/// 128 bits, so that two keys of one table are taken never to collide. Two words keep an entry at 24 bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct KeyHash {
    pub high: u64,
    low: u64,
}

impl KeyHash {
    #[inline]
    pub fn to_number(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }
}

impl Ord for KeyHash {
    #[inline]
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.to_number().cmp(&other.to_number())
    }
}

impl PartialOrd for KeyHash {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for KeyHash {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.low);
    }
}

/// Its keys are random already, and are not hashed again.
pub(super) type KeyMap<V> = HashMap<KeyHash, V, BuildHasherDefault<AsItIs>>;

#[derive(Default)]
pub(super) struct AsItIs(u64);

impl Hasher for AsItIs {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, byte| hash.rotate_left(8) ^ u64::from(*byte));
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}

/// Users choose key values, so the hash is keyed at random for each index.
#[derive(Clone)]
pub(crate) struct KeyHasher {
    sip: SipHasher13,
    fields: Vec<i32>,
}

type Encode<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

impl KeyHasher {
    pub fn new(seed: &[u8; 16], fields: Vec<i32>) -> Self {
        Self { sip: SipHasher13::new_with_key(seed), fields }
    }

    pub fn hashes(&self, columns: &[ArrayRef]) -> Result<Vec<KeyHash>> {
        let mut hashes = Vec::with_capacity(columns.first().map_or(0, Array::len));
        self.hash_rows(columns, |hash| hashes.push(hash)).map(|()| hashes)
    }

    /// Calls `each` with the hash of every row, in order. `columns` has one array for each of the hasher's fields.
    ///
    /// A value goes in behind its field's id and a NULL does not go in at all, so adding a column changes no hash.
    /// Nor does widening one.
    pub fn hash_rows(&self, columns: &[ArrayRef], mut each: impl FnMut(KeyHash)) -> Result<()> {
        let mut parts = Vec::with_capacity(columns.len());
        for (id, column) in self.fields.iter().zip(columns) {
            parts.push((*id, column.nulls(), encoder(&**column)?));
        }
        parts.sort_by_key(|(id, ..)| *id);
        let mut bytes = Vec::new();
        for row in 0..columns.first().map_or(0, Array::len) {
            bytes.clear();
            for (id, _, encode) in parts.iter().filter(|(_, nulls, _)| nulls.is_none_or(|nulls| nulls.is_valid(row))) {
                bytes.extend_from_slice(&(*id as u32).to_le_bytes());
                encode(row, &mut bytes);
            }
            let (high, low) = self.sip.hash(&bytes).as_u64();
            each(KeyHash { high, low });
        }
        Ok(())
    }
}

fn encoder(column: &dyn Array) -> Result<Encode<'_>> {
    // The log's text form does not tell one NaN from another.
    fn float(value: f64, out: &mut Vec<u8>) {
        out.extend_from_slice(&if value.is_nan() { f64::NAN } else { value }.to_le_bytes());
    }
    fn sized(value: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(&(value.len() as u32).to_le_bytes());
        out.extend_from_slice(value);
    }
    fn listed<'a>(offsets: &'a [i32], items: &'a dyn Array) -> Result<Encode<'a>> {
        let item = encoder(items)?;
        Ok(Box::new(move |row, out| {
            for at in offsets[row] as usize..offsets[row + 1] as usize {
                let is_valid = items.is_valid(at);
                out.push(1 + u8::from(is_valid));
                is_valid.then(|| item(at, out));
            }
            out.push(0);
        }))
    }
    Ok(match column.data_type() {
        DataType::Boolean => {
            let values = column.as_boolean();
            Box::new(|row, out| out.push(values.value(row).into()))
        }
        DataType::Int32 => {
            let values = column.as_primitive::<Int32Type>();
            Box::new(|row, out| out.extend_from_slice(&i64::from(values.value(row)).to_ne_bytes()))
        }
        DataType::Float32 => {
            let values = column.as_primitive::<Float32Type>();
            Box::new(|row, out| float(values.value(row).into(), out))
        }
        DataType::Float64 => {
            let values = column.as_primitive::<Float64Type>();
            Box::new(|row, out| float(values.value(row), out))
        }
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            Box::new(|row, out| sized(values.value(row).as_bytes(), out))
        }
        DataType::LargeBinary => {
            let values = column.as_binary::<i64>();
            Box::new(|row, out| sized(values.value(row), out))
        }
        DataType::List(_) => listed(column.as_list::<i32>().value_offsets(), &**column.as_list::<i32>().values())?,
        DataType::Map(..) => listed(column.as_map().value_offsets(), column.as_map().entries())?,
        DataType::Struct(_) => {
            let fields = column.as_struct().columns().iter().map(|field| Ok((field, encoder(&**field)?)));
            let fields = fields.collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| {
                for (field, encode) in &fields {
                    out.push(field.is_valid(row).into());
                    field.is_valid(row).then(|| encode(row, out));
                }
            })
        }
        DataType::FixedSizeBinary(_) => {
            let values = column.as_fixed_size_binary();
            Box::new(|row, out| out.extend_from_slice(values.value(row)))
        }
        other => {
            let width =
                other.primitive_width().ok_or_else(|| Error::bug(format!("cannot hash a key of type {other}")))?;
            let data = column.to_data();
            let values = data.buffers()[0].slice(data.offset() * width);
            Box::new(move |row, out| out.extend_from_slice(&values[row * width..][..width]))
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Int32Array, Int64Array, StringArray};

    use super::*;

    fn hashes(fields: &[i32], columns: &[ArrayRef]) -> Vec<KeyHash> {
        let mut hashes = Vec::new();
        KeyHasher::new(&[7; 16], fields.to_vec()).hash_rows(columns, |hash| hashes.push(hash)).unwrap();
        hashes
    }

    #[test]
    fn a_hash_survives_widening_slicing_and_an_added_column() {
        let narrow = hashes(&[1], &[Arc::new(Int32Array::from(vec![-1, 2]))]);
        let wide: ArrayRef = Arc::new(Int64Array::from(vec![9, -1, 2]).slice(1, 2));
        assert_eq!(narrow, hashes(&[2, 1], &[Arc::new(StringArray::new_null(2)), wide]));
    }

    #[test]
    fn null_empty_and_moved_text_are_different_keys() {
        let left = StringArray::from(vec![Some("ab"), Some("a"), Some("ab"), None]);
        let right = StringArray::from(vec![Some(""), Some("b"), None, Some("ab")]);
        let hashes = hashes(&[1, 2], &[Arc::new(left), Arc::new(right)]);
        assert_eq!(hashes.iter().collect::<std::collections::BTreeSet<_>>().len(), 4);
    }
}
