//! Which columns a lake table has, given the source's tables and their options.

use frazil_connector_api::{Column, ColumnType, Error, Result, TableName, TableSchema};

use crate::config::Mode;
use crate::lake::records::Input;

pub(crate) const SOURCE_TABLE: &str = "_source_table";
pub(crate) const CHANGE_TYPE: &str = "_change_type";
pub(crate) const DELETED_AT: &str = "_deleted_at";
pub(crate) const COMMIT_TIME: &str = "_commit_time";
pub(crate) const POSITION: &str = "_position";

/// Whether Iceberg lets a field go from one type to the other and keep its files.
pub(super) fn promotes(from: &ColumnType, to: &ColumnType) -> bool {
    use ColumnType::{Decimal, Double, Float, Int, List, Long, String, Unknown};
    match (from, to) {
        (Int, Long) | (Float, Double) | (Unknown | String, Unknown | String) => true,
        (Decimal { precision: p, scale: s }, Decimal { precision: q, scale: t }) => p <= q && s == t,
        (List(from), List(to)) => promotes(from, to),
        _ => from == to,
    }
}

/// The columns that we add, which come after the source's.
pub(super) fn added(input: &Input, is_merged: bool) -> Vec<Column> {
    let layout = &input.layout;
    let all = [
        (SOURCE_TABLE, ColumnType::String, is_merged),
        (CHANGE_TYPE, ColumnType::String, layout.mode == Mode::Log),
        (DELETED_AT, ColumnType::Timestamptz, layout.mode == Mode::SoftDelete),
        (COMMIT_TIME, ColumnType::Timestamptz, layout.metadata_columns),
        (POSITION, ColumnType::String, layout.metadata_columns),
    ];
    all.into_iter()
        .filter(|(.., is_wanted)| *is_wanted)
        .map(|(name, column_type, _)| Column::new(name, column_type))
        .collect()
}

/// The lake table in the terms of the change model. Fails if these tables cannot make one.
pub(super) fn combine(name: &TableName, inputs: &[Input], is_merged: bool) -> Result<TableSchema> {
    let refuse = |why: String, remedy: &str| Err(Error::halt(name, why).remedy(remedy));
    let first = inputs.first().ok_or_else(|| Error::bug(format!("{name} is made from nothing")))?;
    let mut columns: Vec<Column> = Vec::new();
    for Input { schema, layout } in inputs {
        let (table, other) = (&schema.name, &first.schema.name);
        if (layout.mode, &layout.partition_by, layout.metadata_columns)
            != (first.layout.mode, &first.layout.partition_by, first.layout.metadata_columns)
        {
            let why = format!("{other} and {table} both go to {name}, but with different options");
            return refuse(why, "give them the same `mode`, `partition_by` and `metadata_columns`");
        }
        if schema.key_names() != first.schema.key_names() {
            let why = format!("{other} and {table} both go to {name}, but have different keys");
            return refuse(why, "give them the same `key`, or different names");
        }
        if let Some(column) = schema.key_names().into_iter().find(|column| !layout.columns.stores(column)) {
            let why = format!("the column {column:?} of {table} is left out, but is part of its key");
            return refuse(why, "store that column, or give the table another `key`");
        }
        for column in schema.columns.iter().filter(|column| layout.columns.stores(&column.name)) {
            let column_type = layout.columns.type_of(&column.name, &column.column_type);
            let is_key = schema.key_names().contains(&column.name.as_str());
            if !super::convert::is_possible(&column.column_type, &column_type, is_key) {
                let why = format!(
                    "the column {:?} of {table} is a {}, and cannot be stored as {column_type}",
                    column.name, column.column_type
                );
                return refuse(why, "choose another type in `types` or `type_map`; any column can be a string");
            }
            match columns.iter_mut().find(|known| is_merged && known.name == column.name) {
                None => columns.push(Column {
                    name: column.name.clone(),
                    column_type,
                    number: column.number.filter(|_| !is_merged),
                }),
                Some(known)
                    if column_type == ColumnType::Unknown
                        || promotes(&column_type, &known.column_type) && known.column_type != ColumnType::Unknown => {}
                Some(known)
                    if known.column_type == ColumnType::Unknown || promotes(&known.column_type, &column_type) =>
                {
                    known.column_type = column_type
                }
                Some(known) => {
                    let why = format!(
                        "the column {:?} is a {column_type} in {table}, and a {} in another table of {name}",
                        known.name, known.column_type
                    );
                    return refuse(why, "give it one type with `types`");
                }
            }
        }
    }
    if columns.is_empty() {
        return refuse(format!("every column of {name} is left out"), "correct `include_columns` or `exclude_columns`");
    }
    if first.layout.mode == Mode::SoftDelete && first.schema.key.is_empty() {
        return refuse(
            format!("{name} has no key, which `mode: soft_delete` needs"),
            "give it a key, or use `mode: log`",
        );
    }

    for column in added(first, is_merged) {
        if columns.iter().any(|own| own.name == column.name) {
            let why = format!("{name} has a column {} of its own, and its options would add another", column.name);
            return refuse(why, "leave that column out with `exclude_columns`");
        }
        columns.push(column);
    }
    let mut key = first.schema.key_names();
    key.extend((is_merged && !key.is_empty()).then_some(SOURCE_TABLE));
    let key = key.into_iter().filter_map(|name| columns.iter().position(|column| column.name == name)).collect();
    Ok(TableSchema { name: name.clone(), columns, key, lineage: String::new() })
}
