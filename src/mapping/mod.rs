//! From a source table's schema to its lake table's: types, field ids, and which changes can be made in place.

pub(crate) mod dead_letters;

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use frazil_connector_api::{ColumnType, Context, Error, Result, TableName, TableSchema};
use iceberg::spec::{NestedField, PrimitiveType, Schema, SchemaRef, Type};

use crate::lake::Table;
use crate::lake::records::{Origin, Record};

/// A source table and its lake schema. Their columns are in the same order.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub origin: Origin,
    pub schema: SchemaRef,
    arrow_schema: arrow_schema::SchemaRef,
    /// The highest field id that the table has ever used.
    last_field_id: i32,
}

fn lake_type(column_type: &ColumnType) -> Type {
    Type::Primitive(match *column_type {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int => PrimitiveType::Int,
        ColumnType::Long => PrimitiveType::Long,
        ColumnType::Float => PrimitiveType::Float,
        ColumnType::Double => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: precision.into(), scale: scale.into() }
        }
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::Timestamptz => PrimitiveType::Timestamptz,
        ColumnType::String | ColumnType::Unknown => PrimitiveType::String,
        ColumnType::Uuid => PrimitiveType::Uuid,
        ColumnType::Bytes => PrimitiveType::Binary,
    })
}

/// Whether Iceberg lets a field go from one type to the other and keep its files.
fn promotes(from: &Type, to: &Type) -> bool {
    use PrimitiveType::{Decimal, Double, Float, Int, Long};
    match (from.as_primitive_type(), to.as_primitive_type()) {
        (Some(Int), Some(Long)) | (Some(Float), Some(Double)) => true,
        (Some(Decimal { precision: p, scale: s }), Some(Decimal { precision: q, scale: t })) => p <= q && s == t,
        _ => from == to,
    }
}

impl Mapping {
    fn new(origin: Origin, last_field_id: i32) -> Result<Self> {
        let table = &origin.table;
        if origin.field_ids.len() != table.columns.len() || table.key.iter().any(|&key| key >= table.columns.len()) {
            return Err(Error::stop(format!("the stored description of {} is damaged", table.name)));
        }
        let fields = table.columns.iter().zip(&origin.field_ids).enumerate().map(|(index, (column, id))| {
            Arc::new(NestedField::new(*id, &column.name, lake_type(&column.column_type), table.key.contains(&index)))
        });
        // Iceberg allows no float among the identifier fields, and part of a key would identify nothing.
        let is_float = |&key: &usize| matches!(table.columns[key].column_type, ColumnType::Float | ColumnType::Double);
        let identifiers =
            table.key.iter().map(|&key| origin.field_ids[key]).filter(|_| !table.key.iter().any(is_float));
        let schema = Schema::builder().with_fields(fields).with_identifier_field_ids(identifiers).build();
        let schema = schema.context(format_args!("{} has no Iceberg schema", table.name))?;
        let arrow_schema = Arc::new(iceberg::arrow::schema_to_arrow_schema(&schema).or_bug()?);
        Ok(Self {
            last_field_id: last_field_id.max(schema.highest_field_id()),
            origin,
            schema: Arc::new(schema),
            arrow_schema,
        })
    }

    /// A column keeps the field of its name if the type allows, and otherwise gets a new one.
    fn after(source: Arc<TableSchema>, previous: Option<&Schema>, mut last_field_id: i32) -> Result<Self> {
        let field_ids = source.columns.iter().map(|column| {
            let field = previous.and_then(|schema| schema.as_struct().field_by_name(&column.name));
            field
                .filter(|field| promotes(&field.field_type, &lake_type(&column.column_type)))
                .map(|field| field.id)
                .unwrap_or_else(|| {
                    last_field_id += 1;
                    last_field_id
                })
        });
        let field_ids = field_ids.collect();
        Self::new(Origin { table: source, field_ids }, last_field_id)
    }

    /// For a table that is about to be created, or whose rows are all about to be replaced.
    pub fn fresh(source: Arc<TableSchema>, table: Option<&Table>) -> Result<Self> {
        let metadata = table.map(Table::metadata);
        Self::after(source, metadata.map(|m| &**m.current_schema()), metadata.map_or(0, |m| m.last_column_id()))
    }

    /// The mapping that a table's rows were written by. `None` if it has none, or someone has altered its fields.
    pub fn stored(table: &Table) -> Result<Option<Self>> {
        let Some(origin) = Origin::read(table)? else { return Ok(None) };
        let mapping = Self::new(origin, table.metadata().last_column_id())?;
        let current = table.metadata().current_schema();
        let is_intact =
            |ours: &Arc<NestedField>| current.field_by_id(ours.id).is_some_and(|f| f.field_type == ours.field_type);
        Ok(mapping.schema.as_struct().fields().iter().all(is_intact).then_some(mapping))
    }

    /// The mapping for the table's next schema. Fails with the reason if the rows so far cannot stay as they are.
    pub fn evolve(&self, next: Arc<TableSchema>) -> Result<Result<Self, String>> {
        let source = self.source();
        if source.lineage != next.lineage || source.key_names() != next.key_names() {
            return Ok(Err("its key or its origin has changed".into()));
        }
        for column in source.columns.iter().filter(|column| column.column_type != ColumnType::Unknown) {
            let (name, old) = (&column.name, &column.column_type);
            match next.column_index(name).map(|index| &next.columns[index].column_type) {
                Some(new) if promotes(&lake_type(old), &lake_type(new)) => {}
                Some(new) => return Ok(Err(format!("column {name:?} has gone from {old} to {new}"))),
                None => return Ok(Err(format!("column {name:?} is gone"))),
            }
        }
        Self::after(next, Some(&self.schema), self.last_field_id).map(Ok)
    }

    pub fn source(&self) -> &Arc<TableSchema> {
        &self.origin.table
    }

    pub fn name(&self) -> &TableName {
        &self.source().name
    }

    pub fn has_key(&self) -> bool {
        !self.source().key.is_empty()
    }

    /// The columns that identify a row: its key, or all of them.
    fn identity(&self) -> Vec<usize> {
        if self.has_key() { self.source().key.clone() } else { (0..self.source().columns.len()).collect() }
    }

    pub fn identity_fields(&self) -> Vec<i32> {
        self.identity().into_iter().map(|column| self.origin.field_ids[column]).collect()
    }

    pub fn identity_columns(&self, rows: &RecordBatch) -> Vec<ArrayRef> {
        self.identity().into_iter().map(|column| rows.column(column).clone()).collect()
    }

    /// The columns as a batch with the lake's field ids.
    pub fn lake_batch(&self, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        RecordBatch::try_new(self.arrow_schema.clone(), columns).or_bug()
    }
}
