//! Values that their column cannot hold, as rows of the pipeline's dead-letter table.

use std::sync::Arc;

use arrow_cast::display::{ArrayFormatter, FormatOptions};
use frazil_connector_api::{
    BatchBuilder, Cell, ChangeBatch, Column, ColumnType, Context, Error, ErrorKind, Flaw, Op, Result, TableName,
    TableSchema,
};
use serde_json::{Map, Value};

use super::Mapping;
use crate::config::OnBadValue;

/// Everything but the time is the key, so a change that is read again after a crash is recorded once.
pub(crate) fn schema(name: TableName) -> Arc<TableSchema> {
    let column = |name: &str, column_type| Column { name: name.into(), column_type };
    let mut columns =
        ["source_table", "row_key", "column_name", "value"].map(|name| column(name, ColumnType::String)).to_vec();
    columns.push(column("recorded_at", ColumnType::Timestamptz));
    Arc::new(TableSchema { name, columns, key: vec![0, 1, 2, 3], lineage: String::new() })
}

/// The batch's dead letters, if it has any. Fails where a value may not be replaced.
pub(crate) fn screen(mapping: &Mapping, batch: &ChangeBatch, policy: OnBadValue) -> Result<Option<ChangeBatch>> {
    if batch.bad_cells.is_empty() {
        return Ok(None);
    }
    let (source, table) = (mapping.source(), mapping.name());
    let mut letters = BatchBuilder::new(&schema(table.clone()));
    for cell in &batch.bad_cells {
        let column = &source.columns[cell.column];
        let cause =
            format!("{table} has a value in column {:?} that is no {} in Iceberg", column.name, column.column_type);
        if source.key.contains(&cell.column) {
            // The log will always have that value, but the table may no longer.
            return Err(Error::new(ErrorKind::Recopy(table.clone()), format!("{cause}, and a key is never replaced"))
                .remedy("correct or delete that row in the source, or leave the table out, and run again"));
        }
        if cell.flaw == Flaw::Clamped || !batch.ops[cell.row].is_version() {
            continue;
        }
        if policy == OnBadValue::Fail {
            return Err(Error::stop(cause).remedy("set `on_bad_value: dead_letter` to store NULL and record the value"));
        }
        for (index, text) in
            [&table.to_string(), &row_key(mapping, batch, cell.row)?, &column.name, &cell.text].iter().enumerate()
        {
            letters.push(index, Cell::Bytes(text.as_bytes()));
        }
        letters.push(4, Cell::Long(chrono::Utc::now().timestamp_micros()));
        letters.end_row(Op::Insert);
    }
    (!letters.is_empty()).then(|| letters.finish()).transpose()
}

/// The row's key as a JSON object, or the whole row where the table has no key.
fn row_key(mapping: &Mapping, batch: &ChangeBatch, row: usize) -> Result<String> {
    let mut key = Map::new();
    for index in mapping.identity() {
        let (column, array) = (&mapping.source().columns[index], batch.rows.column(index));
        let text = ArrayFormatter::try_new(array, &FormatOptions::new()).or_bug()?.value(row).to_string();
        let value = match column.column_type {
            _ if array.is_null(row) => Value::Null,
            ColumnType::Boolean | ColumnType::Int | ColumnType::Long => text.parse().or_bug()?,
            ColumnType::Uuid => uuid::Uuid::parse_str(&text).or_bug()?.to_string().into(),
            _ => text.into(),
        };
        key.insert(column.name.clone(), value);
    }
    Ok(Value::Object(key).to_string())
}
