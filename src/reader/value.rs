//! Single values, in a form in which those of a filter, a manifest, a footer and a column compare with each other.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{
    Array, ArrayRef, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Float32Array, Float64Array, Int32Array,
    Int64Array, LargeBinaryArray, StringArray, make_array,
};
use arrow_buffer::{ArrowNativeType, ScalarBuffer};
use arrow_schema::{ArrowError, DataType};
use iceberg::spec::{Literal, PrimitiveLiteral};
use ordered_float::OrderedFloat;

/// A value stays the same when its column's type is promoted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Value<'a> {
    /// Also a boolean, a date or a time in its own unit, and a decimal without its point.
    Number(i128),
    /// As in SQL, both zeros are equal, and NaN equals itself and is above all else.
    Float(OrderedFloat<f64>),
    /// Also a string, whose bytes sort as its code points do, and a uuid.
    Bytes(Cow<'a, [u8]>),
}

pub(super) type Owned = Value<'static>;

pub(super) const NAN: Owned = Value::Float(OrderedFloat(f64::NAN));

impl Value<'_> {
    pub fn of(literal: &PrimitiveLiteral) -> Option<Owned> {
        Some(match literal {
            PrimitiveLiteral::Boolean(value) => Value::Number((*value).into()),
            PrimitiveLiteral::Int(value) => Value::Number((*value).into()),
            PrimitiveLiteral::Long(value) => Value::Number((*value).into()),
            PrimitiveLiteral::Int128(value) => Value::Number(*value),
            PrimitiveLiteral::Float(value) => Value::float(value.0.into()),
            PrimitiveLiteral::Double(value) => Value::float(value.0),
            PrimitiveLiteral::String(text) => Value::bytes(text.as_bytes()),
            PrimitiveLiteral::Binary(bytes) => Value::bytes(bytes),
            PrimitiveLiteral::UInt128(uuid) => Value::bytes(&uuid.to_be_bytes()),
            PrimitiveLiteral::AboveMax | PrimitiveLiteral::BelowMin => return None,
        })
    }

    /// `None` for NULL.
    pub fn of_literal(literal: Option<&Literal>) -> Option<Owned> {
        if let Literal::Primitive(literal) = literal? { Value::of(literal) } else { None }
    }

    pub fn float(value: f64) -> Owned {
        Value::Float(OrderedFloat(value))
    }

    pub fn bytes(bytes: &[u8]) -> Owned {
        Value::Bytes(Cow::Owned(bytes.to_vec()))
    }

    pub fn into_owned(self) -> Owned {
        match self {
            Self::Number(number) => Value::Number(number),
            Self::Float(float) => Value::Float(float),
            Self::Bytes(bytes) => Value::bytes(&bytes),
        }
    }

    /// As a column of one row.
    pub fn to_array(&self, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
        let unfit = || ArrowError::CastError(format!("a value does not fit the type {data_type}"));
        let plain: ArrayRef = match (self, data_type, data_type.primitive_width()) {
            (Self::Number(value), DataType::Boolean, _) => Arc::new(BooleanArray::from(vec![*value != 0])),
            (Self::Float(value), DataType::Float32, _) => Arc::new(Float32Array::from(vec![value.0 as f32])),
            (Self::Float(value), DataType::Float64, _) => Arc::new(Float64Array::from(vec![value.0])),
            (Self::Number(_), DataType::Float32 | DataType::Float64, _) => return Err(unfit()),
            (Self::Number(value), _, Some(4)) => {
                Arc::new(Int32Array::from(vec![i32::try_from(*value).map_err(|_| unfit())?]))
            }
            (Self::Number(value), _, Some(8)) => {
                Arc::new(Int64Array::from(vec![i64::try_from(*value).map_err(|_| unfit())?]))
            }
            (Self::Number(value), _, Some(16)) => Arc::new(Decimal128Array::from(vec![*value])),
            (Self::Bytes(bytes), DataType::Utf8, _) => Arc::new(StringArray::from(vec![std::str::from_utf8(bytes)?])),
            (Self::Bytes(bytes), DataType::LargeBinary, _) => Arc::new(LargeBinaryArray::from(vec![&**bytes])),
            (Self::Bytes(bytes), DataType::FixedSizeBinary(size), _) if *size as usize == bytes.len() => {
                Arc::new(FixedSizeBinaryArray::try_from_iter([bytes].into_iter())?)
            }
            _ => return Err(unfit()),
        };
        relabel(&plain, data_type)
    }
}

/// The same bytes as another type of the same layout.
pub(super) fn relabel(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    array.to_data().into_builder().data_type(data_type.clone()).build().map(make_array)
}

/// Gives the value in a row, which means nothing where that is NULL.
pub(super) type Cells<'a> = Box<dyn Fn(usize) -> Value<'a> + 'a>;

/// `None` for a nested column.
pub(super) fn cells(column: &ArrayRef) -> Option<Cells<'_>> {
    fn numbers<T: ArrowNativeType + Into<i128>>(column: &ArrayRef) -> Cells<'_> {
        let data = column.to_data();
        let values = ScalarBuffer::<T>::new(data.buffers()[0].clone(), data.offset(), data.len());
        Box::new(move |row| Value::Number(values[row].into()))
    }
    Some(match column.data_type() {
        DataType::Boolean => {
            let values = column.as_boolean();
            Box::new(|row| Value::Number(values.value(row).into()))
        }
        DataType::Float32 => {
            let values = column.as_primitive::<Float32Type>();
            Box::new(|row| Value::float(values.value(row).into()))
        }
        DataType::Float64 => {
            let values = column.as_primitive::<Float64Type>();
            Box::new(|row| Value::float(values.value(row)))
        }
        DataType::Utf8 => {
            let values = column.as_string::<i32>();
            Box::new(|row| Value::Bytes(values.value(row).as_bytes().into()))
        }
        DataType::LargeBinary => {
            let values = column.as_binary::<i64>();
            Box::new(|row| Value::Bytes(values.value(row).into()))
        }
        DataType::FixedSizeBinary(_) => {
            let values = column.as_fixed_size_binary();
            Box::new(|row| Value::Bytes(values.value(row).into()))
        }
        other => match other.primitive_width()? {
            4 => numbers::<i32>(column),
            8 => numbers::<i64>(column),
            16 => numbers::<i128>(column),
            _ => return None,
        },
    })
}
