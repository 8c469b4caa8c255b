//! Turns a column into another type, without ever changing a value unnoticed.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Decimal128Array, FixedSizeBinaryArray, ListArray, StringArray, new_null_array};
use arrow_schema::DataType;
use frazil_connector_api::spell::spell;
use frazil_connector_api::{ColumnType, Context, Result, decimal};

use super::columns::promotes;

/// Whether values of the one type can be stored as the other. Different keys must stay different, and be found again.
pub(super) fn is_possible(from: &ColumnType, to: &ColumnType, is_key: bool) -> bool {
    use ColumnType::{Date, Decimal, Double, Float, Int, List, Long, String, Timestamp, Timestamptz, Unknown};
    match (from, to) {
        (Unknown, _) | (_, String) => true,
        (List(from), List(to)) => is_possible(from, to, is_key),
        (Int | Long | Decimal { .. }, Int | Long | Decimal { .. }) | (String, Decimal { .. }) => true,
        (Timestamp | Timestamptz, Timestamp | Timestamptz) => true,
        _ if is_key => promotes(from, to),
        (Int | Long | Float | Double | Decimal { .. }, Int | Long | Float | Double | Decimal { .. }) => true,
        (Date | Timestamp | Timestamptz, Date | Timestamp | Timestamptz) => true,
        (String, _) => !matches!(to, List(_)),
        _ => from == to,
    }
}

/// Returns the column with NULL for each value that the type does not hold, and those rows.
pub(crate) fn convert(column: &ArrayRef, to: &DataType) -> Result<(ArrayRef, Vec<usize>)> {
    if column.data_type() == to {
        return Ok((column.clone(), Vec::new()));
    }
    let converted =
        if column.null_count() == column.len() { new_null_array(to, column.len()) } else { cast(column, to)? };
    let is_lost = |row: &usize| column.is_valid(*row) && converted.is_null(*row);
    let lost =
        if converted.null_count() > column.null_count() { (0..column.len()).filter(is_lost).collect() } else { vec![] };
    Ok((converted, lost))
}

fn cast(column: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = || column.as_string::<i32>().iter();
    Ok(match (column.data_type(), to) {
        (_, DataType::Utf8) => Arc::new((0..column.len()).map(|row| spell(column, row)).collect::<StringArray>()),
        (DataType::List(_), DataType::List(element)) => {
            let lists = column.as_list::<i32>();
            let (values, lost) = convert(lists.values(), element.data_type())?;
            let offsets = lists.value_offsets();
            let is_whole = |row: usize| {
                let next_lost = lost.get(lost.partition_point(|&at| at < offsets[row] as usize));
                lists.is_valid(row) && next_lost.is_none_or(|&at| at >= offsets[row + 1] as usize)
            };
            let nulls = (0..lists.len()).map(is_whole).collect();
            Arc::new(ListArray::try_new(element.clone(), lists.offsets().clone(), values, Some(nulls)).or_bug()?)
        }
        (DataType::Utf8, DataType::Decimal128(precision, scale)) => {
            let numbers: Decimal128Array =
                texts().map(|text| decimal::parse(text?, *precision, *scale as u8)).collect();
            Arc::new(numbers.with_data_type(to.clone()))
        }
        (DataType::Utf8, DataType::FixedSizeBinary(width)) => {
            let uuids = texts().map(|text| uuid::Uuid::try_parse(text?).ok().map(uuid::Uuid::into_bytes));
            Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids, *width).or_bug()?)
        }
        // Text has many spellings of one value, so only what cannot be read at all is lost.
        (DataType::Utf8, _) => arrow_cast::cast(column, to).unwrap_or_else(|_| new_null_array(to, column.len())),
        // Arrow rounds and truncates without a word. A value that was changed does not come back the same.
        (from, _) => {
            let there_and_back =
                arrow_cast::cast(column, to).and_then(|there| Ok((arrow_cast::cast(&there, from)?, there)));
            let Ok((back, there)) = there_and_back else { return Ok(new_null_array(to, column.len())) };
            if *back == **column {
                return Ok(there);
            }
            let is_changed = (0..column.len()).map(|row| Some(*back.slice(row, 1) != *column.slice(row, 1)));
            arrow_select::nullif::nullif(&there, &is_changed.collect()).or_bug()?
        }
    })
}

#[cfg(test)]
mod tests {
    use arrow_array::{Float64Array, Int64Array};

    use super::*;

    fn converted(column: impl Array + 'static, to: &str) -> (Vec<Option<String>>, Vec<usize>) {
        let to = to.parse::<ColumnType>().unwrap().arrow_type();
        let (column, lost) = convert(&(Arc::new(column) as ArrayRef), &to).unwrap();
        ((0..column.len()).map(|row| spell(&column, row)).collect(), lost)
    }

    #[test]
    fn a_value_that_would_be_rounded_or_cut_is_lost_instead() {
        let some = |text: &str| Some(text.to_owned());
        assert_eq!(
            converted(Float64Array::from(vec![Some(2.0), Some(2.5), None]), "int"),
            (vec![some("2"), None, None], vec![1])
        );
        assert_eq!(converted(Int64Array::from(vec![1, (1 << 53) + 1]), "double"), (vec![some("1"), None], vec![1]));
        let texts = StringArray::from(vec!["1.50", "1.505", "NaN"]);
        assert_eq!(converted(texts, "decimal(5,2)"), (vec![some("1.50"), None, None], vec![1, 2]));
    }
}
