//! The columns and rows that a user asks for, bound to a schema.

use std::sync::Arc;

use frazil_connector_api::{Context, Error, Result};
use iceberg::metadata_columns::{file_field, pos_field};
use iceberg::spec::{NestedFieldRef, SchemaRef};

use super::Projection;
use super::filter::Filter;
use super::projection::optional;
use crate::lake::{Table, lineage_fields};

/// As it was asked for.
#[derive(Clone)]
pub(super) struct Wish {
    pub schema: SchemaRef,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
}

pub(super) struct Request {
    /// The columns of the result, and then those of the filter.
    pub projection: Arc<Projection>,
    /// That of the result.
    pub schema: arrow_schema::SchemaRef,
    pub filter: Option<Arc<Filter>>,
}

/// The columns that every table has without listing them.
pub(super) fn metadata_fields() -> [NestedFieldRef; 4] {
    let [row_id, age] = lineage_fields();
    [row_id, age, optional(file_field()), optional(pos_field())]
}

pub(super) fn no_such_column(table: &Table, name: &str, known: &[NestedFieldRef]) -> Error {
    let known: Vec<_> = known.iter().map(|field| field.name.escape_debug().to_string()).collect();
    Error::usage(format!("{} has no column {name:?}", table.name())).remedy(format!("choose from {}", known.join(", ")))
}

impl Wish {
    /// All of the table as it is now.
    pub fn new(table: &Table) -> Self {
        Self { schema: table.metadata().current_schema().clone(), columns: None, filter: None }
    }

    pub fn fields(&self, table: &Table) -> Result<Vec<NestedFieldRef>> {
        let (all, more) = (self.schema.as_struct().fields(), metadata_fields());
        let Some(names) = &self.columns else { return Ok(all.to_vec()) };
        let find = |name: &String| {
            let found = all.iter().chain(&more).find(|field| field.name == *name);
            found.cloned().ok_or_else(|| no_such_column(table, name, all))
        };
        names.iter().map(find).collect()
    }

    pub fn bind_filter(&self, table: &Table) -> Result<Option<Arc<Filter>>> {
        self.filter.as_ref().map(|text| Filter::parse(text, table, &self.schema).map(Arc::new)).transpose()
    }
}

impl Request {
    pub fn new(table: &Table, mut fields: Vec<NestedFieldRef>, filter: Option<Arc<Filter>>) -> Result<Arc<Self>> {
        let result: Vec<_> = (0..fields.len()).collect();
        fields.extend(filter.iter().flat_map(|filter| &filter.columns).map(|path| path.root.clone()));
        let projection = Arc::new(Projection::of_table(table, fields)?);
        Ok(Arc::new(Self { schema: Arc::new(projection.schema.project(&result).or_bug()?), projection, filter }))
    }

    pub fn plain(projection: Arc<Projection>) -> Self {
        Self { schema: projection.schema.clone(), projection, filter: None }
    }
}
