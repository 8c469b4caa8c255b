//! Builds a [`ChangeBatch`] cell by cell, with no allocation per row or cell.

use std::mem::take;

use arrow_array::{RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{BooleanBufferBuilder, Buffer, NullBufferBuilder};
use arrow_data::ArrayData;
use arrow_schema::{DataType, SchemaRef};

use crate::{BadCell, ChangeBatch, ColumnType, Context, Error, Flaw, Op, Result, TableSchema};

/// One decoded value. Which variant a column takes follows from its [`ColumnType`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    /// NULL, in any column.
    Null,
    /// The value of the row's previous version, in any column but a key.
    Unchanged,
    /// For `Boolean`.
    Boolean(bool),
    /// For `Int` and `Date`.
    Int(i32),
    /// For `Long`, `Time`, `Timestamp` and `Timestamptz`.
    Long(i64),
    /// For `Float`.
    Float(f32),
    /// For `Double`.
    Double(f64),
    /// For `Decimal`: the digits without the point, at the column's scale.
    Decimal(i128),
    /// For `Uuid`.
    Uuid([u8; 16]),
    /// For `String` and `Bytes`. Text is checked to be UTF-8 once for each batch.
    Bytes(&'a [u8]),
}

enum Values {
    Boolean(BooleanBufferBuilder),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Uuid(Vec<u8>),
    String { offsets: Vec<i32>, data: Vec<u8> },
    Bytes { offsets: Vec<i64>, data: Vec<u8> },
}

impl Values {
    fn new(column_type: &ColumnType) -> Self {
        match column_type {
            ColumnType::Boolean => Self::Boolean(BooleanBufferBuilder::new(0)),
            ColumnType::Int | ColumnType::Date => Self::Int(Vec::new()),
            ColumnType::Long | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz => {
                Self::Long(Vec::new())
            }
            ColumnType::Float => Self::Float(Vec::new()),
            ColumnType::Double => Self::Double(Vec::new()),
            ColumnType::Decimal { .. } => Self::Decimal(Vec::new()),
            ColumnType::Uuid => Self::Uuid(Vec::new()),
            ColumnType::String | ColumnType::Unknown => Self::String { offsets: vec![0], data: Vec::new() },
            ColumnType::Bytes => Self::Bytes { offsets: vec![0], data: Vec::new() },
        }
    }

    /// Returns false, and adds nothing, when the cell is of another type.
    #[inline(always)]
    fn push(&mut self, cell: Cell<'_>) -> bool {
        match (self, cell) {
            (Self::Boolean(values), Cell::Boolean(value)) => values.append(value),
            (Self::Int(values), Cell::Int(value)) => values.push(value),
            (Self::Long(values), Cell::Long(value)) => values.push(value),
            (Self::Float(values), Cell::Float(value)) => values.push(value),
            (Self::Double(values), Cell::Double(value)) => values.push(value),
            (Self::Decimal(values), Cell::Decimal(value)) => values.push(value),
            (Self::Uuid(values), Cell::Uuid(value)) => values.extend_from_slice(&value),
            (Self::String { offsets, data }, Cell::Bytes(value)) => {
                let Ok(end) = i32::try_from(data.len() + value.len()) else { return false };
                data.extend_from_slice(value);
                offsets.push(end);
            }
            (Self::Bytes { offsets, data }, Cell::Bytes(value)) => {
                data.extend_from_slice(value);
                offsets.push(data.len() as i64);
            }
            _ => return false,
        }
        true
    }

    /// What stands in the value buffer under a NULL.
    fn filler(&self) -> Cell<'static> {
        match self {
            Self::Boolean(_) => Cell::Boolean(false),
            Self::Int(_) => Cell::Int(0),
            Self::Long(_) => Cell::Long(0),
            Self::Float(_) => Cell::Float(0.0),
            Self::Double(_) => Cell::Double(0.0),
            Self::Decimal(_) => Cell::Decimal(0),
            Self::Uuid(_) => Cell::Uuid([0; 16]),
            Self::String { .. } | Self::Bytes { .. } => Cell::Bytes(&[]),
        }
    }

    /// Takes the Arrow buffers. They are copied out at their exact size, because a batch may wait in the writer for
    /// long, and the room here is reused unless an outsized value made it large.
    fn take(&mut self) -> Vec<Buffer> {
        fn drain<T: arrow_buffer::ArrowNativeType>(values: &mut Vec<T>, keep: usize) -> Buffer {
            const MAX_KEPT_BYTES: usize = 64 << 10;
            let buffer = Buffer::from_slice_ref(&values[..]);
            values.truncate(keep);
            values.shrink_to(MAX_KEPT_BYTES / size_of::<T>());
            buffer
        }
        match self {
            Self::Boolean(values) => vec![values.finish().into_inner()],
            Self::Int(values) => vec![drain(values, 0)],
            Self::Long(values) => vec![drain(values, 0)],
            Self::Float(values) => vec![drain(values, 0)],
            Self::Double(values) => vec![drain(values, 0)],
            Self::Decimal(values) => vec![drain(values, 0)],
            Self::Uuid(values) => vec![drain(values, 0)],
            Self::String { offsets, data } => vec![drain(offsets, 1), drain(data, 0)],
            Self::Bytes { offsets, data } => vec![drain(offsets, 1), drain(data, 0)],
        }
    }
}

struct ColumnBuilder {
    values: Values,
    nulls: NullBufferBuilder,
    unchanged: Option<BooleanBufferBuilder>,
}

impl ColumnBuilder {
    fn finish(&mut self, data_type: &DataType) -> Result<arrow_array::ArrayRef, arrow_schema::ArrowError> {
        let data = ArrayData::builder(data_type.clone()).len(self.nulls.len()).nulls(self.nulls.finish());
        data.buffers(self.values.take()).build().map(make_array)
    }
}

/// Collects rows of one table. For each row, push one cell to every column and then call [`Self::end_row`].
pub struct BatchBuilder {
    schema: SchemaRef,
    columns: Vec<ColumnBuilder>,
    ops: Vec<Op>,
    bad_cells: Vec<BadCell>,
}

impl BatchBuilder {
    /// An empty builder, which holds almost no memory.
    pub fn new(table: &TableSchema) -> Self {
        let columns = table.columns.iter().map(|column| ColumnBuilder {
            values: Values::new(&column.column_type),
            nulls: NullBufferBuilder::new(0),
            unchanged: None,
        });
        Self { schema: table.arrow_schema(), columns: columns.collect(), ops: Vec::new(), bad_cells: Vec::new() }
    }

    /// Adds the current row's cell of that column. A cell of the wrong type makes [`Self::finish`] fail.
    #[inline(always)]
    pub fn push(&mut self, column: usize, cell: Cell<'_>) {
        match cell {
            Cell::Null => self.push_null(column),
            Cell::Unchanged => self.push_unchanged(column),
            value => {
                let column = &mut self.columns[column];
                if column.values.push(value) {
                    column.nulls.append_non_null();
                }
            }
        }
    }

    fn push_null(&mut self, column: usize) {
        let column = &mut self.columns[column];
        column.values.push(column.values.filler());
        column.nulls.append_null();
    }

    fn push_unchanged(&mut self, column: usize) {
        let rows = self.columns[column].unchanged.get_or_insert_with(|| BooleanBufferBuilder::new(0));
        rows.resize(self.ops.len());
        rows.append(true);
        self.push_null(column);
    }

    /// Adds NULL in place of a value that the column cannot hold, and records the value.
    #[cold]
    pub fn push_unrepresentable(&mut self, column: usize, text: impl Into<String>) {
        self.push_null(column);
        self.bad_cells.push(BadCell { row: self.ops.len(), column, flaw: Flaw::Unrepresentable, text: text.into() });
    }

    /// Adds `cell` in place of an infinite date or time, and records the value.
    #[cold]
    pub fn push_clamped(&mut self, column: usize, cell: Cell<'_>, text: impl Into<String>) {
        self.push(column, cell);
        self.bad_cells.push(BadCell { row: self.ops.len(), column, flaw: Flaw::Clamped, text: text.into() });
    }

    /// Ends the current row.
    #[inline]
    pub fn end_row(&mut self, op: Op) {
        self.ops.push(op);
    }

    /// Whether no row has been ended since the last batch.
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// Takes the rows, and leaves the builder empty.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        let ops = take(&mut self.ops);
        let mut arrays = Vec::with_capacity(self.columns.len());
        let mut unchanged = Vec::with_capacity(self.columns.len());
        for (column, field) in self.columns.iter_mut().zip(self.schema.fields()) {
            arrays.push(column.finish(field.data_type()).map_err(|_| {
                Error::stop(format!("column {:?} holds text that is not UTF-8", field.name()))
                    .remedy("correct the value in the source, or store the column as bytes")
            })?);
            unchanged.push(column.unchanged.take().map(|mut rows| {
                rows.resize(ops.len());
                rows.finish()
            }));
        }
        let options = RecordBatchOptions::new().with_row_count(Some(ops.len()));
        let rows = RecordBatch::try_new_with_options(self.schema.clone(), arrays, &options).or_bug()?;
        Ok(ChangeBatch { rows, ops, unchanged, bad_cells: take(&mut self.bad_cells) })
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::Array;
    use arrow_array::cast::AsArray;

    use super::*;
    use crate::{Column, TableName};

    fn builder() -> BatchBuilder {
        let columns = vec![Column { name: "note".into(), column_type: ColumnType::String }];
        BatchBuilder::new(&TableSchema { name: TableName::new("s", "t"), columns, key: vec![], lineage: String::new() })
    }

    #[test]
    fn unchanged_is_distinct_from_null_and_does_not_leak_into_the_next_batch() {
        let mut builder = builder();
        for cell in [Cell::Null, Cell::Unchanged, Cell::Bytes(b"x")] {
            builder.push(0, cell);
            builder.end_row(Op::Update);
        }
        let batch = builder.finish().unwrap();
        assert_eq!((0..3).map(|row| batch.is_unchanged(row, 0)).collect::<Vec<_>>(), [false, true, false]);
        assert_eq!(batch.rows.column(0).null_count(), 2);

        builder.push(0, Cell::Bytes(b"yz"));
        builder.end_row(Op::Insert);
        let batch = builder.finish().unwrap();
        assert!(batch.unchanged[0].is_none());
        assert_eq!(batch.rows.column(0).as_string::<i32>().value(0), "yz");
    }

    #[test]
    fn a_cell_of_the_wrong_type_or_broken_text_fails_the_batch() {
        for cell in [Cell::Long(1), Cell::Bytes(b"\xff")] {
            let mut builder = builder();
            builder.push(0, cell);
            builder.end_row(Op::Insert);
            assert!(builder.finish().is_err());
        }
    }
}
