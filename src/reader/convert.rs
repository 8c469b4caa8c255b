//! Columns of a field's present type: from a file that stores an earlier or a foreign one, or from a constant.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, ListArray, MapArray, StructArray, new_empty_array, new_null_array};
use arrow_buffer::OffsetBuffer;
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{ArrowError, DataType, TimeUnit};
use iceberg::spec::{Literal, Type};

use super::value::{Value, relabel};

/// How stored values become those of the wanted type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Conversion {
    /// Each stays the same number, or the same bytes.
    Cast,
    /// Times in another unit: each is multiplied by the first number and divided by the second.
    Scale(i64, i64),
}

const NANOS_PER_DAY: i64 = 86_400_000_000_000;

impl Conversion {
    /// `None` where the file's type is no earlier form of the wanted one.
    pub fn between(stored: &DataType, wanted: &DataType) -> Option<Self> {
        use DataType::{
            Binary, Date32, Decimal128, FixedSizeBinary, Float32, Float64, Int8, Int16, Int32, Int64, LargeBinary,
            Null, Time32, Time64, Timestamp, UInt8, UInt16, UInt32, Utf8,
        };
        let nanos = |unit: &TimeUnit| match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1000,
            TimeUnit::Nanosecond => 1,
        };
        let scale = |from: i64, to: i64| Self::Scale((from / to).max(1), (to / from).max(1));
        Some(match (stored, wanted) {
            _ if stored == wanted => Self::Cast,
            (Null, _)
            | (Int8 | Int16 | UInt8 | UInt16, Int32 | Int64)
            | (Int32 | UInt32, Int64)
            | (Float32, Float64)
            | (Binary, Utf8)
            | (Binary | Utf8 | FixedSizeBinary(_), LargeBinary)
            | (Binary, FixedSizeBinary(_)) => Self::Cast,
            (Decimal128(_, from), Decimal128(_, to)) if from == to => Self::Cast,
            (Timestamp(from, _), Timestamp(to, _)) | (Time32(from) | Time64(from), Time64(to)) => {
                scale(nanos(from), nanos(to))
            }
            (Date32, Timestamp(to, None)) => scale(NANOS_PER_DAY, nanos(to)),
            _ => return None,
        })
    }

    /// Whether the file's statistics are true of the converted values.
    pub fn keeps_values(self) -> bool {
        matches!(self, Self::Cast | Self::Scale(1, 1))
    }

    pub fn apply(self, column: &ArrayRef, wanted: &DataType) -> Result<ArrayRef, ArrowError> {
        let strict = CastOptions { safe: false, ..Default::default() };
        let Self::Scale(times, over) = self else { return cast_with_options(column, wanted, &strict) };
        if self.keeps_values() {
            return relabel(column, wanted);
        }
        let is_narrow = column.data_type().primitive_width() == Some(4);
        let numbers = relabel(column, if is_narrow { &DataType::Int32 } else { &DataType::Int64 })?;
        let scaled = arrow_cast::cast(&numbers, &DataType::Int64)?
            .as_primitive::<Int64Type>()
            .try_unary::<_, Int64Type, _>(|time| {
                let beyond = || ArrowError::CastError(format!("a time lies beyond the range of {wanted}"));
                time.checked_mul(times).map(|time| time.div_euclid(over)).ok_or_else(beyond)
            })?;
        relabel(&(Arc::new(scaled) as ArrayRef), wanted)
    }
}

/// A default or a partition value, as a column of one row.
pub(super) fn constant(literal: Option<&Literal>, kind: &Type, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    let all = |literals: &mut dyn Iterator<Item = Option<&Literal>>, kind: &Type, data_type: &DataType| {
        let rows = literals.map(|literal| constant(literal, kind, data_type)).collect::<Result<Vec<_>, _>>()?;
        let rows: Vec<&dyn Array> = rows.iter().map(AsRef::as_ref).collect();
        if rows.is_empty() { Ok(new_empty_array(data_type)) } else { arrow_select::concat::concat(&rows) }
    };
    let unfit = || ArrowError::CastError(format!("a default does not fit the type {kind}"));
    Ok(match (literal, kind, data_type) {
        (None, ..) => new_null_array(data_type, 1),
        // A struct's default leaves each of its fields to its own.
        (Some(Literal::Struct(values)), Type::Struct(inner), DataType::Struct(fields)) => {
            let columns = itertools::izip!(values.iter(), inner.fields(), fields).map(|(value, field, arrow)| {
                constant(value.or(field.initial_default.as_ref()), &field.field_type, arrow.data_type())
            });
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns.collect::<Result<_, _>>()?, None, 1)?)
        }
        (Some(Literal::List(items)), Type::List(list), DataType::List(element)) => {
            let values =
                all(&mut items.iter().map(Option::as_ref), &list.element_field.field_type, element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), OffsetBuffer::from_lengths([items.len()]), values, None)?)
        }
        (Some(Literal::Map(pairs)), Type::Map(map), DataType::Map(entry, _)) => {
            let DataType::Struct(pair) = entry.data_type() else { return Err(unfit()) };
            let pairs: Vec<_> = pairs.clone().into_iter().collect();
            let keys =
                all(&mut pairs.iter().map(|(key, _)| Some(key)), &map.key_field.field_type, pair[0].data_type())?;
            let mut values = pairs.iter().map(|(_, value)| value.as_ref());
            let values = all(&mut values, &map.value_field.field_type, pair[1].data_type())?;
            let entries = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(entry.clone(), OffsetBuffer::from_lengths([pairs.len()]), entries, None, false)?)
        }
        (literal, ..) => Value::of_literal(literal).ok_or_else(unfit)?.to_array(data_type)?,
    })
}
