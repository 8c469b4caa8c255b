//! Fits one file's columns to the fields that a read wants.
//!
//! Fields go by id at every level, so that renamed, moved, added and widened ones read right. One that the file lacks
//! has its partition's value, or its initial default, or is NULL.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{
    Array, ArrayRef, Int64Array, ListArray, MapArray, RecordBatch, StructArray, UInt32Array, new_null_array,
};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields};
use frazil_connector_api::{Error, Result};
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_FILE, RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER, RESERVED_FIELD_ID_POS,
    RESERVED_FIELD_ID_ROW_ID,
};
use iceberg::spec::{Literal, MappedField, NestedField, NestedFieldRef, Transform, Type};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::convert::{Conversion, constant};
use super::{FileRef, Projection};

/// Where a field's values come from.
enum Source {
    Null,
    Constant(ArrayRef),
    /// The file's field at that place among its siblings.
    Stored(usize, Shape),
    /// The file's own column where that has a value, and otherwise a number, plus the row's position if it `counts`.
    Inherited {
        stored: Option<usize>,
        number: Option<i64>,
        counts: bool,
    },
}

enum Shape {
    Leaf(Conversion),
    Struct(Vec<Source>),
    List(Box<Shape>),
    Map(Box<[Shape; 2]>),
}

pub(super) struct Conform {
    sources: Vec<Source>,
    /// The file's top-level columns that are needed, in its order.
    pub roots: Vec<usize>,
    /// For each wanted field whose statistics in the file can be used, its place among the file's leaves.
    pub leaves: HashMap<i32, usize>,
}

struct Planner<'a> {
    file: &'a FileRef,
    insists: bool,
    leaves: HashMap<i32, usize>,
}

fn count_leaves(field: &FieldRef) -> usize {
    match field.data_type() {
        DataType::Struct(fields) => fields.iter().map(count_leaves).sum(),
        DataType::List(inner) | DataType::Map(inner, _) => count_leaves(inner),
        _ => 1,
    }
}

fn named<'a>(names: Option<&'a MappedField>, name: &str) -> Option<&'a MappedField> {
    names?.fields().iter().find(|field| field.names().iter().any(|known| known == name)).map(|field| &**field)
}

impl Planner<'_> {
    fn refusal(&self, why: String) -> Error {
        Error::stop(format!("{} {why}, so Frazil does not read it", self.file.location))
            .remedy("have the engine that added it rewrite the table's files")
    }

    /// For the fields of the table or of a struct, whose first leaf in the file is `first_leaf`.
    fn fields(
        &mut self,
        (fields, wanted): (&[NestedFieldRef], &Fields),
        stored: &Fields,
        names: Option<&MappedField>,
        first_leaf: usize,
    ) -> Result<Vec<Source>> {
        let mut ids: Vec<Option<i32>> =
            stored.iter().map(|field| field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok()).collect();
        if !ids.is_empty() && ids.iter().all(Option::is_none) {
            names.ok_or_else(|| self.refusal("has no field ids, and its table has no name mapping for it".into()))?;
            ids = stored.iter().map(|field| named(names, field.name())?.field_id()).collect();
        }
        let mut sources = Vec::new();
        for (field, wanted) in fields.iter().zip(wanted) {
            let place = ids.iter().position(|id| *id == Some(field.id));
            let (row_id, age) = (self.file.first_row_id, self.file.first_row_id.and(self.file.sequence_number));
            sources.push(match (field.id, place) {
                (RESERVED_FIELD_ID_POS, _) => Source::Inherited { stored: None, number: Some(0), counts: true },
                (RESERVED_FIELD_ID_ROW_ID, stored) => Source::Inherited { stored, number: row_id, counts: true },
                (RESERVED_FIELD_ID_LAST_UPDATED_SEQUENCE_NUMBER, stored) => {
                    Source::Inherited { stored, number: age, counts: false }
                }
                (_, Some(place)) => {
                    let leaf = first_leaf + stored[..place].iter().map(count_leaves).sum::<usize>();
                    let names = named(names, stored[place].name());
                    Source::Stored(place, self.shape(field, wanted, &stored[place], names, leaf)?)
                }
                (_, None) => self.absent(field, wanted)?,
            });
        }
        Ok(sources)
    }

    fn absent(&self, field: &NestedField, wanted: &Field) -> Result<Source> {
        let terms = self.file.spec.iter().flat_map(|spec| spec.fields()).zip(self.file.partition.iter());
        let mut own = terms.filter(|(term, _)| term.source_id == field.id && term.transform == Transform::Identity);
        let location = (field.id == RESERVED_FIELD_ID_FILE).then(|| Literal::string(&self.file.location));
        let value = match own.next() {
            Some((_, value)) => value,
            None if self.insists || (field.required && field.initial_default.is_none() && location.is_none()) => {
                return Err(self.refusal(format!("lacks the column {:?}, which it must have", field.name)));
            }
            None => location.as_ref().or(field.initial_default.as_ref()),
        };
        let Some(value) = value else { return Ok(Source::Null) };
        let row = constant(Some(value), &field.field_type, wanted.data_type());
        row.map(Source::Constant)
            .map_err(|error| self.refusal(format!("lacks the column {:?}, and {error}", field.name)))
    }

    fn shape(
        &mut self,
        field: &NestedField,
        wanted: &Field,
        stored: &Field,
        names: Option<&MappedField>,
        leaf: usize,
    ) -> Result<Shape> {
        Ok(match (&*field.field_type, wanted.data_type(), stored.data_type()) {
            (Type::Struct(inner), DataType::Struct(wanted), DataType::Struct(stored)) => {
                Shape::Struct(self.fields((inner.fields(), wanted), stored, names, leaf)?)
            }
            (Type::List(list), DataType::List(wanted), DataType::List(stored)) => {
                Shape::List(self.shape(&list.element_field, wanted, stored, named(names, "element"), leaf)?.into())
            }
            (Type::Map(map), DataType::Map(wanted, _), DataType::Map(stored, _))
                if let (DataType::Struct(wanted), DataType::Struct(stored)) =
                    (wanted.data_type(), stored.data_type())
                    && stored.len() == 2 =>
            {
                let key = self.shape(&map.key_field, &wanted[0], &stored[0], named(names, "key"), leaf)?;
                let leaf = leaf + count_leaves(&stored[0]);
                let value = self.shape(&map.value_field, &wanted[1], &stored[1], named(names, "value"), leaf)?;
                Shape::Map([key, value].into())
            }
            (kind, wanted, stored) => {
                let conversion = Conversion::between(stored, wanted).ok_or_else(|| {
                    self.refusal(format!("stores the column {:?} as {stored}, which is no {kind}", field.name))
                })?;
                if conversion.keeps_values() && kind.is_primitive() && !stored.is_unsigned_integer() {
                    self.leaves.insert(field.id, leaf);
                }
                Shape::Leaf(conversion)
            }
        })
    }
}

impl Conform {
    pub fn new(projection: &Projection, file: &FileRef, stored: &Fields) -> Result<Self> {
        let mut planner = Planner { file, insists: projection.insists, leaves: HashMap::new() };
        let wanted = (&projection.fields[..], projection.schema.fields());
        let mut sources = planner.fields(wanted, stored, projection.names.as_ref(), 0)?;

        // Only the needed columns are decoded, so a place becomes one among those.
        let places = sources.iter_mut().filter_map(|source| match source {
            Source::Stored(place, _) | Source::Inherited { stored: Some(place), .. } => Some(place),
            _ => None,
        });
        let mut places: Vec<_> = places.collect();
        let roots: Vec<_> = (0..stored.len()).filter(|root| places.iter().any(|place| **place == *root)).collect();
        places.iter_mut().for_each(|place| **place = roots.partition_point(|root| *root < **place));
        Ok(Self { sources, roots, leaves: planner.leaves })
    }

    pub fn needs_positions(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Inherited { .. }))
    }

    /// Takes decoded rows, and if it needs them, their positions.
    pub fn apply(&self, wanted: &Fields, stored: &RecordBatch, positions: &[u32]) -> Result<Vec<ArrayRef>, ArrowError> {
        columns(&self.sources, wanted, stored.columns(), stored.num_rows(), positions)
    }
}

fn columns(
    sources: &[Source],
    wanted: &Fields,
    stored: &[ArrayRef],
    rows: usize,
    positions: &[u32],
) -> Result<Vec<ArrayRef>, ArrowError> {
    let column = |(source, wanted): (&Source, &FieldRef)| match source {
        Source::Null => Ok(new_null_array(wanted.data_type(), rows)),
        Source::Constant(row) => arrow_select::take::take(row, &UInt32Array::from_value(0, rows), None),
        Source::Stored(place, shape) => reshape(shape, wanted.data_type(), &stored[*place]),
        Source::Inherited { stored: place, number, counts } => {
            let own = place.and_then(|place| stored[place].as_primitive_opt::<Int64Type>());
            let value = |(row, position): (usize, &u32)| match own {
                Some(own) if own.is_valid(row) => Some(own.value(row)),
                _ => number.map(|number| number.saturating_add(if *counts { (*position).into() } else { 0 })),
            };
            Ok(Arc::new(positions.iter().enumerate().map(value).collect::<Int64Array>()) as ArrayRef)
        }
    };
    sources.iter().zip(wanted).map(column).collect()
}

fn reshape(shape: &Shape, wanted: &DataType, stored: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let nulls = stored.nulls().cloned();
    Ok(match (shape, wanted) {
        (Shape::Leaf(conversion), _) => conversion.apply(stored, wanted)?,
        (Shape::Struct(sources), DataType::Struct(fields)) => {
            let inner = columns(sources, fields, stored.as_struct().columns(), stored.len(), &[])?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), inner, nulls, stored.len())?)
        }
        (Shape::List(shape), DataType::List(element)) => {
            let lists = stored.as_list::<i32>();
            let values = reshape(shape, element.data_type(), lists.values())?;
            Arc::new(ListArray::try_new(element.clone(), lists.offsets().clone(), values, nulls)?)
        }
        (Shape::Map(shapes), DataType::Map(entry, _)) if let DataType::Struct(pair) = entry.data_type() => {
            let maps = stored.as_map();
            let keys = reshape(&shapes[0], pair[0].data_type(), maps.keys())?;
            let values = reshape(&shapes[1], pair[1].data_type(), maps.values())?;
            let entries = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(entry.clone(), maps.offsets().clone(), entries, nulls, false)?)
        }
        _ => return Err(ArrowError::SchemaError(format!("a column cannot be read as {wanted}"))),
    })
}
