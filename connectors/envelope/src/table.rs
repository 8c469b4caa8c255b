//! What is known of one table from its messages so far. Columns are only ever added, and types only widen.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{Column, ColumnType, Result, TableName, TableSchema};
use serde_json::value::RawValue;

use crate::declared::{self, Declared};
use crate::value::Value;

pub(crate) struct Table {
    pub name: TableName,
    pub key: Vec<String>,
    pub columns: Vec<Column>,
    /// The schema that the pipeline has for this table.
    announced: Option<Arc<TableSchema>>,
    /// The last message's schema as text, which the next will nearly always repeat, and what it declares.
    declared: (String, BTreeMap<String, Declared>),
}

impl Table {
    pub fn new(name: TableName, key: Vec<String>, known: Option<Arc<TableSchema>>) -> Self {
        let columns = known.as_ref().map(|schema| schema.columns.clone()).unwrap_or_default();
        Self { name, key, columns, announced: known, declared: Default::default() }
    }

    /// Takes the schema of the message that is being read.
    pub fn declare(&mut self, schema: Option<&RawValue>) -> Result<()> {
        let text = schema.map_or("", RawValue::get);
        if text != self.declared.0 {
            self.declared = (text.to_owned(), schema.map(declared::columns).transpose()?.unwrap_or_default());
        }
        Ok(())
    }

    pub fn decode<'a>(&self, column: &str, raw: &'a RawValue) -> Result<Value<'a>> {
        self.declared.1.get(column).map_or_else(|| Value::from_json(raw), |declared| declared.decode(raw))
    }

    /// Makes room for a value of the message that is being read, and returns its column. `guess` is where it probably is.
    pub fn admit(&mut self, name: &str, guess: usize, value: &Value<'_>) -> usize {
        let found = (self.columns.get(guess).is_some_and(|column| column.name == name).then_some(guess))
            .or_else(|| self.columns.iter().position(|column| column.name == name));
        let index = found.unwrap_or_else(|| {
            self.columns.push(Column::new(name, ColumnType::Unknown));
            self.columns.len() - 1
        });
        if let Some(declared) = self.declared.1.get(name) {
            self.columns[index].column_type = join(&self.columns[index].column_type, &declared.column_type);
        }
        self.widen_for(index, value);
        index
    }

    /// True if the column had to be widened.
    pub fn widen_for(&mut self, column: usize, value: &Value<'_>) -> bool {
        let column_type = &mut self.columns[column].column_type;
        let is_narrow = !value.fits(column_type);
        if is_narrow {
            let joined = join(column_type, &value.natural_type());
            *column_type = if value.fits(&joined) { joined } else { ColumnType::String };
        }
        is_narrow
    }

    /// The schema as it is now, and whether the pipeline has yet to be told.
    pub fn schema(&mut self) -> (Arc<TableSchema>, bool) {
        let key = self.key.iter().filter_map(|name| self.columns.iter().position(|column| column.name == *name));
        let schema = TableSchema {
            name: self.name.clone(),
            columns: self.columns.clone(),
            key: key.collect(),
            lineage: String::new(),
        };
        let is_new = self.announced.as_deref() != Some(&schema);
        (self.announced.insert(Arc::new(schema)).clone(), is_new)
    }
}

/// A type for the values of both. Whether a double holds a given integer is for [`Value::fits`] to say.
fn join(a: &ColumnType, b: &ColumnType) -> ColumnType {
    use ColumnType::{Decimal, Double, Float, Int, Long, String, Unknown};
    match (a, b) {
        (Unknown, only) | (only, Unknown) => only.clone(),
        _ if a == b => a.clone(),
        (Int | Long, Int | Long) => Long,
        (Int | Long | Float | Double, Int | Long | Float | Double) => Double,
        (Decimal { precision: p, scale: s }, Decimal { precision: q, scale: t }) => {
            let (whole, scale) = (i64::from((p - s).max(q - t)), i64::from(*s.max(t)));
            ColumnType::decimal_or_string(whole + scale, scale)
        }
        _ => String,
    }
}
