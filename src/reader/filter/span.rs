//! What statistics say of a column's values in a manifest, a file or a row group.

use iceberg::spec::{DataFile, Datum, FieldSummary, PrimitiveType};
use parquet::data_type::AsBytes;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;

use crate::reader::value::{NAN, Owned, Value};

/// Every value lies within it. Its bounds need not be values themselves.
#[derive(Debug, Clone)]
pub(in crate::reader) struct Span {
    /// Of the values other than NULL and NaN. Absent where unknown.
    pub(super) least: Option<Owned>,
    pub(super) most: Option<Owned>,
    pub(super) may_be_null: bool,
    pub(super) may_be_nan: bool,
    pub(super) may_have_value: bool,
}

/// Writers do not agree on the order of uuids, and some have given NaN as a bound.
fn bound(datum: Option<&Datum>) -> Option<Owned> {
    Value::of(datum.filter(|datum| *datum.data_type() != PrimitiveType::Uuid && !datum.is_nan())?.literal())
}

impl Span {
    pub(super) const ANY: Self =
        Self { least: None, most: None, may_be_null: true, may_be_nan: true, may_have_value: true };

    pub(super) fn exactly(value: Option<Owned>) -> Self {
        let (may_be_null, may_have_value) = (value.is_none(), value.is_some());
        Self { least: value.clone(), most: value, may_be_null, may_be_nan: false, may_have_value }
    }

    /// Some writers do not count a field as NULL where a struct around it is, so one that `may_be_nested` may be NULL.
    pub fn of_file(file: &DataFile, id: i32, may_be_nested: bool) -> Self {
        let (nulls, (least, most)) =
            (file.null_value_counts().get(&id), (file.lower_bounds().get(&id), file.upper_bounds().get(&id)));
        let is_whole = !may_be_nested || file.value_counts().get(&id) == Some(&file.record_count());
        let is_float = |datum: &Datum| matches!(datum.data_type(), PrimitiveType::Float | PrimitiveType::Double);
        let (may_be_nan, is_spoilt) = (
            least.is_none_or(is_float) && file.nan_value_counts().get(&id) != Some(&0),
            least.into_iter().chain(most).any(Datum::is_nan),
        );
        Self {
            least: bound(least.filter(|_| !is_spoilt)),
            most: bound(most.filter(|_| !is_spoilt)),
            may_be_null: !is_whole || nulls != Some(&0),
            may_be_nan,
            may_have_value: nulls.is_none() || nulls != file.value_counts().get(&id),
        }
    }

    /// Of one field of the partitions in a manifest.
    pub(super) fn of_summary(summary: &FieldSummary, kind: &PrimitiveType) -> Self {
        let [least, most] = [&summary.lower_bound, &summary.upper_bound]
            .map(|bytes| bound(Datum::try_from_bytes(bytes.as_ref()?, kind.clone()).ok().as_ref()));
        let may_be_nan =
            matches!(kind, PrimitiveType::Float | PrimitiveType::Double) && summary.contains_nan != Some(false);
        let may_have_value = !summary.contains_null || summary.lower_bound.is_some() || may_be_nan;
        Self { least, most, may_be_null: summary.contains_null, may_be_nan, may_have_value }
    }

    pub(super) fn of_chunk(chunk: &ColumnChunkMetaData, kind: &PrimitiveType) -> Self {
        let Some(statistics) = chunk.statistics() else { return Self::ANY };
        let number = |number: Option<i128>| number.map(Value::Number);
        let float = |float: Option<f64>| float.map(Value::float);
        // The older kind of statistics orders bytes as signed.
        let bytes = |bytes: Option<&[u8]>| match (bytes.filter(|_| !statistics.is_min_max_deprecated())?, kind) {
            ([], PrimitiveType::Decimal { .. }) | (_, PrimitiveType::Uuid) => None,
            (bytes, PrimitiveType::Decimal { .. }) => bound(Datum::try_from_bytes(bytes, kind.clone()).ok().as_ref()),
            (bytes, _) => Some(Value::bytes(bytes)),
        };
        let bounds = match statistics {
            Statistics::Boolean(own) => [own.min_opt(), own.max_opt()].map(|value| number(value.map(|v| (*v).into()))),
            Statistics::Int32(own) => [own.min_opt(), own.max_opt()].map(|value| number(value.map(|v| (*v).into()))),
            Statistics::Int64(own) => [own.min_opt(), own.max_opt()].map(|value| number(value.map(|v| (*v).into()))),
            Statistics::Float(own) => [own.min_opt(), own.max_opt()].map(|value| float(value.map(|v| (*v).into()))),
            Statistics::Double(own) => [own.min_opt(), own.max_opt()].map(|value| float(value.copied())),
            Statistics::ByteArray(own) => {
                [own.min_opt(), own.max_opt()].map(|value| bytes(value.map(AsBytes::as_bytes)))
            }
            Statistics::FixedLenByteArray(own) => {
                [own.min_opt(), own.max_opt()].map(|value| bytes(value.map(AsBytes::as_bytes)))
            }
            Statistics::Int96(_) => [None, None],
        };
        let [least, most] = if bounds.contains(&Some(NAN)) { [None, None] } else { bounds };
        let nulls = statistics.null_count_opt();
        Self {
            least,
            most,
            may_be_null: nulls != Some(0),
            may_be_nan: matches!(kind, PrimitiveType::Float | PrimitiveType::Double),
            may_have_value: nulls != Some(chunk.num_values() as u64),
        }
    }

    /// Whether a value, or NULL, may be in both.
    pub fn meets(&self, other: &Self) -> bool {
        let reaches = |low: &Self, high: &Self| low.most.as_ref().zip(high.least.as_ref()).is_none_or(|(a, b)| a >= b);
        let overlap = (self.may_be_nan && other.may_be_nan) || (reaches(self, other) && reaches(other, self));
        (self.may_be_null && other.may_be_null) || (self.may_have_value && other.may_have_value && overlap)
    }
}
