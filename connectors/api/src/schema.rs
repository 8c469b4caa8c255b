//! What a source table looks like. These types are stored in the lake, so their serialized form is a format.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

/// A table's name, in the source or in the lake.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// The schema, or the database where the source has no schemas.
    pub namespace: String,
    /// The name inside the namespace.
    pub name: String,
}

impl TableName {
    /// The table `name` in `namespace`.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for TableName {
    /// Control characters are escaped, so that a name cannot forge a line in a log.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.namespace.chars().chain(['.']).chain(self.name.chars()) {
            if c.is_control() { write!(f, "{}", c.escape_default())? } else { write!(f, "{c}")? }
        }
        Ok(())
    }
}

/// The type of a column, after the connector has chosen how to carry the source's own type.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// True or false.
    Boolean,
    /// A 32-bit integer.
    Int,
    /// A 64-bit integer.
    Long,
    /// A 32-bit float.
    Float,
    /// A 64-bit float.
    Double,
    /// An exact number.
    Decimal {
        /// Digits in all, from 1 to 38.
        precision: u8,
        /// Digits after the point, at most `precision`.
        scale: u8,
    },
    /// Days since 1970-01-01.
    Date,
    /// Microseconds since midnight.
    Time,
    /// Microseconds since 1970-01-01 00:00 on a wall clock.
    Timestamp,
    /// Microseconds since 1970-01-01 00:00 UTC.
    Timestamptz,
    /// UTF-8 text.
    String,
    /// Sixteen bytes.
    Uuid,
    /// Any bytes.
    Bytes,
    /// Nothing but NULL has been seen, in messages that declare no types. Carried as text.
    Unknown,
}

impl ColumnType {
    /// The decimal type of this size, or text where no decimal type holds it.
    pub fn decimal_or_string(precision: i64, scale: i64) -> Self {
        // A negative scale rounds to tens, and a scale past the precision has zeros after the point.
        let (precision, scale) =
            if scale < 0 { (precision.saturating_sub(scale), 0) } else { (precision.max(scale), scale) };
        match (u8::try_from(precision), u8::try_from(scale)) {
            (Ok(precision @ 1..=38), Ok(scale)) => Self::Decimal { precision, scale },
            _ => Self::String,
        }
    }

    /// The Arrow type in which batches carry this type.
    pub fn arrow_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::String | Self::Unknown => DataType::Utf8,
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Bytes => DataType::LargeBinary,
        }
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// One column of a source table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// Its name in the source.
    pub name: String,
    /// How its values are carried.
    #[serde(rename = "type")]
    pub column_type: ColumnType,
}

/// A source table at one point of the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSchema {
    /// Its name in the source.
    pub name: TableName,
    /// Its columns, in the order of a batch's columns.
    pub columns: Vec<Column>,
    /// Indexes of the columns that are unique after every single change. Without any, the table is a bag of rows:
    /// each delete and update then carries the whole old row.
    pub key: Vec<usize>,
    /// The connector's own description of what the table is made from. When it differs from the stored one, rows may
    /// have changed with no events, and the table is copied again.
    pub lineage: String,
}

impl TableSchema {
    /// The schema of this table's batches. Every field is nullable, since a delete may carry only its key.
    pub fn arrow_schema(&self) -> SchemaRef {
        let fields = self.columns.iter().map(|column| Field::new(&column.name, column.column_type.arrow_type(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// The index of the column of that name.
    pub fn column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// The names of the key columns.
    pub fn key_names(&self) -> Vec<&str> {
        self.key.iter().map(|&index| self.columns[index].name.as_str()).collect()
    }
}
