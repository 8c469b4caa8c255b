//! The counts and bounds that a manifest gives for a file. Readers skip files by them, so a wrong bound loses rows.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_schema::DataType;
use iceberg::spec::{DataFileBuilder, Datum, PrimitiveType, SchemaRef};
use parquet::basic::Type as PhysicalType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};

pub(super) struct Statistics {
    schema: SchemaRef,
    nan_counts: HashMap<i32, u64>,
}

impl Statistics {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, nan_counts: HashMap::new() }
    }

    /// Counts NaNs, which Parquet's footer does not.
    pub fn observe(&mut self, batch: &RecordBatch) {
        for (field, column) in self.schema.as_struct().fields().iter().zip(batch.columns()) {
            let nans = match column.data_type() {
                DataType::Float32 => {
                    column.as_primitive::<Float32Type>().iter().flatten().filter(|v| v.is_nan()).count()
                }
                DataType::Float64 => {
                    column.as_primitive::<Float64Type>().iter().flatten().filter(|v| v.is_nan()).count()
                }
                _ => continue,
            };
            *self.nan_counts.entry(field.id).or_default() += nans as u64;
        }
    }

    pub fn describe(&self, footer: &ParquetMetaData, file: &mut DataFileBuilder) {
        let (mut sizes, mut values, mut nulls) = (HashMap::new(), HashMap::new(), HashMap::new());
        let (mut lower, mut upper) = (HashMap::new(), HashMap::new());
        for (index, column) in footer.file_metadata().schema_descr().columns().iter().enumerate() {
            let id = column.self_type().get_basic_info().id();
            let chunks = || footer.row_groups().iter().map(|group| group.column(index));
            sizes.insert(id, chunks().map(|chunk| chunk.compressed_size() as u64).sum());
            // Inside a list, the footer's NULLs also count absent and empty lists.
            let Some(field) = self.schema.as_struct().field_by_id(id) else { continue };
            values.insert(id, chunks().map(|chunk| chunk.num_values() as u64).sum());
            nulls.extend(chunks().map(null_count).sum::<Option<u64>>().map(|count| (id, count)));
            if let Some((least, most)) = field.field_type.as_primitive_type().and_then(|kind| bounds(chunks(), kind)) {
                lower.insert(id, least);
                upper.insert(id, most);
            }
        }
        let starts = footer.row_groups().iter().map(|group| group.column(0).byte_range().0 as i64);
        file.record_count(footer.file_metadata().num_rows() as u64).split_offsets(Some(starts.collect()));
        file.column_sizes(sizes)
            .value_counts(values)
            .null_value_counts(nulls)
            .nan_value_counts(self.nan_counts.clone());
        file.lower_bounds(lower).upper_bounds(upper);
    }
}

fn null_count(chunk: &ColumnChunkMetaData) -> Option<u64> {
    chunk.statistics()?.null_count_opt()
}

/// `None` unless every row group with a value has bounds.
fn bounds<'a>(chunks: impl Iterator<Item = &'a ColumnChunkMetaData>, kind: &PrimitiveType) -> Option<(Datum, Datum)> {
    // Iceberg's Java library orders uuids as signed numbers and the others as bytes, so no bound suits them all.
    if *kind == PrimitiveType::Uuid {
        return None;
    }
    let mut bounds: Option<(Datum, Datum)> = None;
    for chunk in chunks.filter(|chunk| null_count(chunk) != Some(chunk.num_values() as u64)) {
        let datum = |plain: &[u8]| {
            let mut bytes = plain.to_vec();
            // Iceberg's decimals are big-endian, also where Parquet stores them as integers.
            if matches!(kind, PrimitiveType::Decimal { .. })
                && chunk.column_type() != PhysicalType::FIXED_LEN_BYTE_ARRAY
            {
                bytes.reverse();
            }
            Datum::try_from_bytes(&bytes, kind.clone()).ok().filter(|datum| !datum.is_nan())
        };
        let statistics = chunk.statistics()?;
        let (least, most) = (datum(statistics.min_bytes_opt()?)?, datum(statistics.max_bytes_opt()?)?);
        bounds = Some(match bounds {
            Some((low, high)) => (if low < least { low } else { least }, if high > most { high } else { most }),
            None => (least, most),
        });
    }
    bounds
}
