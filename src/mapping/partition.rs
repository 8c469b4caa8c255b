//! A table's partitioning: its fields, and the partition of each row.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use frazil_connector_api::{ColumnType, Error, Result, TableSchema};
use iceberg::spec::{Literal, Struct, Transform, UnboundPartitionSpec};

use super::Mapping;
use crate::config::PartitionTerm;
use crate::lake::records::PartitionField;
use crate::lake::transform;

pub(super) fn fields(table: &TableSchema, field_ids: &[i32], terms: &[PartitionTerm]) -> Result<Vec<PartitionField>> {
    let field = |PartitionTerm { column, transform }: &PartitionTerm| {
        let refuse = |why: String, remedy: &str| {
            Error::halt(&table.name, format!("{} cannot be partitioned by {transform}({column:?}): {why}", table.name))
                .remedy(remedy)
        };
        let index = table
            .column_index(column)
            .ok_or_else(|| refuse("it has no such column".into(), "correct `partition_by`"))?;
        let column_type = &table.columns[index].column_type;
        let lake_type = super::lake_type(column_type, 0);
        if *column_type == ColumnType::Uuid && *transform == Transform::Identity {
            let remedy = "use bucket(N, …) on it, or store it as a string with `types`";
            return Err(refuse("engines do not agree on how to store a uuid as a partition value".into(), remedy));
        }
        if !lake_type.is_primitive() || transform.result_type(&lake_type).is_err() {
            let remedy = "choose another transform, or store the column as another type with `types`";
            return Err(refuse(format!("that does not apply to a {column_type}"), remedy));
        }
        let suffix = match transform {
            Transform::Identity => String::new(),
            Transform::Bucket(count) => format!("_bucket_{count}"),
            Transform::Truncate(width) => format!("_trunc_{width}"),
            other => format!("_{other}"),
        };
        // The name becomes that of an Avro field in each manifest.
        let mut name: String = column.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        if name != *column || name.starts_with(|c: char| c.is_ascii_digit()) {
            name = format!("_{name}_{}", field_ids[index]);
        }
        name += &suffix;
        while name != *column && table.column_index(&name).is_some() {
            name.push('_');
        }
        Ok(PartitionField { name, source_id: field_ids[index], transform: *transform })
    };
    terms.iter().map(field).collect()
}

impl Mapping {
    pub fn is_partitioned(&self) -> bool {
        !self.origin.partitioning.is_empty()
    }

    pub fn spec(&self) -> Result<UnboundPartitionSpec> {
        let add = |spec: iceberg::spec::UnboundPartitionSpecBuilder, field: &PartitionField| {
            spec.add_partition_field(field.source_id, &field.name, field.transform)
        };
        let spec = self.origin.partitioning.iter().try_fold(UnboundPartitionSpec::builder(), add).map_err(|_| {
            Error::halt(self.name(), format!("{} is partitioned twice by one column in the same way", self.name()))
                .remedy("keep one of them in `partition_by`; a finer time includes the coarser ones")
        })?;
        Ok(spec.build())
    }

    /// The columns that partitions are computed from.
    pub fn partition_sources(&self) -> impl Iterator<Item = usize> {
        self.origin
            .partitioning
            .iter()
            .filter_map(|field| self.origin.field_ids.iter().position(|id| *id == field.source_id))
    }

    /// Takes one array for each of [`Self::partition_sources`], and returns one for each partition field.
    pub fn partition_values<'a>(&self, sources: impl Iterator<Item = &'a ArrayRef>) -> Result<Vec<ArrayRef>> {
        self.origin.partitioning.iter().zip(sources).map(|(field, column)| transform(field.transform, column)).collect()
    }
}

/// That row's partition, from what [`Mapping::partition_values`] returned.
pub(crate) fn partition_of(values: &[ArrayRef], row: usize) -> Result<Struct> {
    let literal = |column: &ArrayRef| {
        Ok(Some(match column.data_type() {
            _ if column.is_null(row) => return Ok(None),
            DataType::Boolean => Literal::bool(column.as_boolean().value(row)),
            DataType::Int32 => Literal::int(column.as_primitive::<Int32Type>().value(row)),
            DataType::Date32 => Literal::int(column.as_primitive::<Date32Type>().value(row)),
            DataType::Int64 => Literal::long(column.as_primitive::<Int64Type>().value(row)),
            DataType::Time64(_) => Literal::long(column.as_primitive::<Time64MicrosecondType>().value(row)),
            DataType::Timestamp(..) => Literal::long(column.as_primitive::<TimestampMicrosecondType>().value(row)),
            DataType::Float32 => Literal::float(column.as_primitive::<Float32Type>().value(row)),
            DataType::Float64 => Literal::double(column.as_primitive::<Float64Type>().value(row)),
            DataType::Decimal128(..) => Literal::decimal(column.as_primitive::<Decimal128Type>().value(row)),
            DataType::Utf8 => Literal::string(column.as_string::<i32>().value(row)),
            DataType::LargeBinary => Literal::binary(column.as_binary::<i64>().value(row).iter().copied()),
            other => return Err(Error::bug(format!("a partition value has the type {other}"))),
        }))
    };
    values.iter().map(literal).collect()
}
