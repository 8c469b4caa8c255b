//! The fields that a read wants, and their Arrow types.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_schema::extension::Uuid;
use arrow_schema::{DataType, Field, FieldRef};
use frazil_connector_api::{Context, Error, Result};
use iceberg::spec::{MappedField, NameMapping, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::lake::Table;

const NAME_MAPPING_PROPERTY: &str = "schema.name-mapping.default";

/// The top-level fields to read, in order.
pub(crate) struct Projection {
    pub(super) fields: Vec<NestedFieldRef>,
    pub(super) schema: arrow_schema::SchemaRef,
    /// Gives ids to the columns of files that have none.
    pub(super) names: Option<MappedField>,
    /// Whether a file must have every field.
    pub(super) insists: bool,
}

impl Projection {
    /// For files of our own.
    pub fn new(fields: Vec<NestedFieldRef>) -> Result<Self> {
        let converted = fields.iter().map(|field| arrow_field(field)).collect::<Result<Vec<_>>>()?;
        Ok(Self { fields, schema: Arc::new(arrow_schema::Schema::new(converted)), names: None, insists: false })
    }

    /// For any file of that table.
    pub fn of_table(table: &Table, fields: Vec<NestedFieldRef>) -> Result<Self> {
        let names = table.metadata().properties().get(NAME_MAPPING_PROPERTY).map(|json| json.parse::<NameMapping>());
        let names = names.transpose().context(format_args!("the name mapping of {} is damaged", table.name()))?;
        let names = names.map(|names| MappedField::new(None, Vec::new(), names.fields().to_vec()));
        Ok(Self { names, ..Self::new(fields)? })
    }
}

fn arrow_field(field: &NestedField) -> Result<FieldRef> {
    let data_type = match &*field.field_type {
        Type::Primitive(_) => {
            iceberg::arrow::type_to_arrow_type(&field.field_type).context("cannot read this schema")?
        }
        Type::Struct(inner) => DataType::Struct(inner.fields().iter().map(|f| arrow_field(f)).collect::<Result<_>>()?),
        Type::List(list) => DataType::List(arrow_field(&list.element_field)?),
        Type::Map(map) => {
            let pair = vec![arrow_field(&map.key_field)?, arrow_field(&map.value_field)?];
            DataType::Map(Field::new_struct(iceberg::arrow::DEFAULT_MAP_FIELD_NAME, pair, false).into(), false)
        }
        Type::Variant(_) => {
            return Err(Error::stop(format!("the column {:?} is a variant, which Frazil does not read", field.name))
                .remedy("name the other columns with `--columns`"));
        }
    };
    let id = [(PARQUET_FIELD_ID_META_KEY.to_owned(), field.id.to_string())];
    let converted = Field::new(&field.name, data_type, !field.required).with_metadata(id.into());
    let is_uuid = *field.field_type == Type::Primitive(PrimitiveType::Uuid);
    Ok(Arc::new(if is_uuid { converted.with_extension_type(Uuid) } else { converted }))
}

/// A field that is at the top, or inside structs alone, so that it has one value in each row.
#[derive(Debug, Clone)]
pub(super) struct Path {
    /// Its top-level field, with nothing in it but the way to this one.
    pub root: NestedFieldRef,
    pub field: NestedFieldRef,
    pub depth: usize,
}

impl Path {
    pub fn top(field: &NestedFieldRef) -> Self {
        Self { root: optional(field), field: field.clone(), depth: 0 }
    }

    pub fn find(schema: &Schema, id: i32) -> Option<Self> {
        Self::find_in(schema.as_struct(), id)
    }

    fn find_in(fields: &StructType, id: i32) -> Option<Self> {
        fields.fields().iter().find_map(|field| match &*field.field_type {
            _ if field.id == id => Some(Self::top(field)),
            Type::Struct(inner) => {
                let Self { root, field: leaf, depth } = Self::find_in(inner, id)?;
                let field_type = Box::new(Type::Struct(StructType::new(vec![root])));
                let root = NestedField { field_type, required: false, ..NestedField::clone(field) };
                Some(Self { root: Arc::new(root), field: leaf, depth: depth + 1 })
            }
            _ => None,
        })
    }

    /// Its values in a column of [`Self::root`]. They are NULL where a struct around them is.
    pub fn values(&self, root: &ArrayRef) -> Result<ArrayRef> {
        (0..self.depth).try_fold(root.clone(), |outer, _| {
            let inner = outer.as_struct().column(0);
            let nulls = NullBuffer::union(outer.nulls(), inner.nulls());
            inner.to_data().into_builder().nulls(nulls).build().map(make_array).or_bug()
        })
    }
}

/// The values of each path, from columns that begin with their roots.
pub(super) fn values_of(paths: &[Path], roots: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    paths.iter().zip(roots).map(|(path, root)| path.values(root)).collect()
}

pub(super) fn optional(field: &NestedFieldRef) -> NestedFieldRef {
    Arc::new(NestedField { required: false, ..NestedField::clone(field) })
}
