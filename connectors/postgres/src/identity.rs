//! By which columns the log names a table's old rows, and so which key the lake table can have.

use frazil_connector_api::{Error, Finding, Result};
use postgres_protocol::escape::escape_identifier;

use crate::catalog::{CatalogIndex, CatalogTable, quoted};

/// A table's replica identity, in the names of its columns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Identity<'a> {
    Full,
    Columns(Vec<&'a str>),
    /// Once such a table is published, the server refuses the application's own updates and deletes.
    Nothing,
}

fn names<'a>(table: &'a CatalogTable, index: &CatalogIndex) -> Vec<&'a str> {
    let name = |number: &i16| table.columns.iter().find(|column| column.number == *number);
    index.columns.iter().filter_map(name).map(|column| column.name.as_str()).collect()
}

/// The values of a deferrable key may collide inside a transaction, so it does not count.
pub(crate) fn primary_key(table: &CatalogTable) -> Option<Vec<&str>> {
    table.unique_indexes.iter().find(|index| index.is_primary && index.is_immediate).map(|index| names(table, index))
}

impl<'a> Identity<'a> {
    pub fn of(table: &'a CatalogTable) -> Self {
        let columns = match table.replica_identity {
            'f' => return Self::Full,
            'd' => primary_key(table),
            'i' => table.unique_indexes.iter().find(|index| index.is_replica_identity).map(|index| names(table, index)),
            _ => None,
        };
        columns.map_or(Self::Nothing, Self::Columns)
    }

    /// Whether a deleted row can be found by that key. Without a key, it takes the whole row.
    pub fn carries(&self, key: &[&str]) -> bool {
        match self {
            Self::Full => true,
            Self::Columns(columns) => !key.is_empty() && key.iter().all(|column| columns.contains(column)),
            Self::Nothing => false,
        }
    }
}

/// The table's own key, which may be none.
pub(crate) fn natural_key(table: &CatalogTable) -> Vec<&str> {
    match Identity::of(table) {
        Identity::Columns(columns) => columns,
        _ => primary_key(table).unwrap_or_default(),
    }
}

/// The indexes that keep `key` unique after every single change.
fn guards<'a>(table: &'a CatalogTable, key: &[&str]) -> impl Iterator<Item = &'a CatalogIndex> {
    let is_within_key = |index| names(table, index).iter().all(|column| key.contains(column));
    table.unique_indexes.iter().filter(move |index| index.is_immediate && is_within_key(index))
}

/// Differs for a key that was dropped and added again. For a bare index, the log shows that too, unless the replica
/// identity is FULL.
pub(crate) fn guard(table: &CatalogTable, key: &[&str]) -> u32 {
    let lasting = |index: &CatalogIndex| index.constraint_oid.or((table.replica_identity == 'f').then_some(index.oid));
    guards(table, key).filter_map(lasting).min().unwrap_or(0)
}

/// A key that the user chose must be unique, or rows would be merged, and must be in the log, or deletes would be lost.
pub(crate) fn check_chosen(table: &CatalogTable, logged_in: &[&CatalogTable], key: &[&str]) -> Result<()> {
    let refuse = |why: &str| Error::usage(format!("the key {key:?} cannot be used: {why}"));
    let columns: Option<Vec<_>> = key.iter().map(|name| table.columns.iter().find(|c| c.name == *name)).collect();
    let columns = columns.ok_or_else(|| {
        refuse("the table has no such column").remedy("give each table its own key, under `tables` in the document")
    })?;
    let is_lacking =
        |leaf: &&&CatalogTable| Identity::of(leaf) != Identity::Nothing && !Identity::of(leaf).carries(key);
    if let Some(leaf) = logged_in.iter().find(is_lacking) {
        return Err(refuse("the log does not carry it for deleted rows")
            .remedy(format!("leave the key out, or run `ALTER TABLE {} REPLICA IDENTITY FULL;`", quoted(&leaf.name))));
    }
    if !key.is_empty() && (guards(table, key).next().is_none() || columns.iter().any(|column| !column.not_null)) {
        let columns = key.iter().map(|name| escape_identifier(name)).collect::<Vec<_>>().join(", ");
        return Err(refuse("nothing keeps it unique and not NULL").remedy(format!(
            "leave the key out, or make it NOT NULL and run `CREATE UNIQUE INDEX CONCURRENTLY ON {} ({columns});`",
            quoted(&table.name)
        )));
    }
    Ok(())
}

/// What is wrong, if some of the table's leaves cannot name their old rows by that key.
pub(crate) fn lack(leaves: &[&CatalogTable], key: &[&str]) -> Option<Finding> {
    let lacking: Vec<_> = leaves.iter().filter(|leaf| !Identity::of(leaf).carries(key)).collect();
    let cause = if Identity::of(lacking.first()?) == Identity::Nothing {
        "it has no replica identity, and publishing it would make the application's UPDATEs and DELETEs fail"
    } else {
        "the replica identity of its partitions is not a key of the whole table"
    };
    let statements = lacking.iter().map(|leaf| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", quoted(&leaf.name)));
    let remedy = "give it a primary key that is not deferrable, follow its inserts with `mode: log`, or run";
    Some(Finding::problem(cause, remedy).sql(statements.collect::<Vec<_>>().join("\n")))
}
