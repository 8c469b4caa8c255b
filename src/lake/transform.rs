//! The transforms that make a partition value of a column's.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Int32Type, Int64Type, TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{ArrayRef, Int32Array, Int64Array};
use arrow_schema::{DataType, TimeUnit};
use frazil_connector_api::calendar::{MICROS_PER_DAY, date_of};
use frazil_connector_api::{Context, Result};
use iceberg::spec::Transform;

/// Times and integers are done here. The `iceberg` crate fails on years that Postgres has, puts some instants before
/// 1970 in the wrong day, and overflows on the least integers.
pub(crate) fn transform(transform: Transform, column: &ArrayRef) -> Result<ArrayRef> {
    let of_day = |days: i64| match (transform, date_of(days)) {
        (Transform::Year, (year, ..)) => (year - 1970) as i32,
        (_, (year, month, _)) => ((year - 1970) * 12 + i64::from(month) - 1) as i32,
    };
    let instants = || match column.data_type() {
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            column.as_primitive::<TimestampNanosecondType>().unary(|nanos| nanos.div_euclid(1000))
        }
        _ => column.as_primitive::<TimestampMicrosecondType>().clone(),
    };
    let numbers: Int32Array = match (transform, column.data_type()) {
        (Transform::Identity, _) | (Transform::Day, DataType::Date32) => return Ok(column.clone()),
        (Transform::Year | Transform::Month, DataType::Date32) => {
            column.as_primitive::<Date32Type>().unary(|days| of_day(days.into()))
        }
        (Transform::Year | Transform::Month, _) => instants().unary(|micros| of_day(micros.div_euclid(MICROS_PER_DAY))),
        (Transform::Day, _) => instants().unary(|micros| micros.div_euclid(MICROS_PER_DAY) as i32),
        (Transform::Hour, _) => instants().unary(|micros| micros.div_euclid(MICROS_PER_DAY / 24) as i32),
        (Transform::Truncate(width), DataType::Int32) => {
            column.as_primitive::<Int32Type>().unary(|value| value.wrapping_sub(value.rem_euclid(width as i32)))
        }
        (Transform::Truncate(width), DataType::Int64) => {
            let cut = |value: i64| value.wrapping_sub(value.rem_euclid(width.into()));
            return Ok(Arc::<Int64Array>::new(column.as_primitive::<Int64Type>().unary(cut)));
        }
        (Transform::Truncate(width), DataType::LargeBinary) => {
            let values = column.as_binary::<i64>().iter().map(|bytes| bytes.map(|b| &b[..b.len().min(width as usize)]));
            return Ok(Arc::new(values.collect::<arrow_array::LargeBinaryArray>()));
        }
        _ => {
            return iceberg::transform::create_transform_function(&transform)
                .and_then(|f| f.transform(column.clone()))
                .or_bug();
        }
    };
    Ok(Arc::new(numbers))
}

#[cfg(test)]
mod tests {
    use arrow_array::TimestampMicrosecondArray;

    use super::*;

    #[test]
    fn instants_before_1970_round_down() {
        let instants: ArrayRef = Arc::new(TimestampMicrosecondArray::from(vec![-MICROS_PER_DAY - 500_000, -1, 0]));
        let values =
            |transform| super::transform(transform, &instants).unwrap().as_primitive::<Int32Type>().values().to_vec();
        assert_eq!(values(Transform::Hour), [-25, -1, 0]);
        assert_eq!(values(Transform::Day), [-2, -1, 0]);
        assert_eq!(values(Transform::Month), [-1, -1, 0]);
        assert_eq!(values(Transform::Year), [-1, -1, 0]);
    }
}
