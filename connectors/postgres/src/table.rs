//! Decides whether a table can be followed, and by which columns and key.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{Column, Error, Result, Selection, TableName, TableSchema};
use postgres_protocol::escape::escape_identifier;

use crate::catalog::{self, CatalogColumn, CatalogIndex, CatalogTable, quoted};
use crate::check::Server;
use crate::decode::PgType;
use crate::wire::Connection;

/// A table that we follow.
#[derive(Debug)]
pub(crate) struct PgTable {
    pub oid: u32,
    pub file_node: Option<u32>,
    pub schema: Arc<TableSchema>,
    /// One for each column of `schema`.
    pub columns: Vec<PgColumn>,
    /// Generated columns that the log omits, and so the copy too.
    pub omitted: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct PgColumn {
    pub type_oid: u32,
    pub type_modifier: i32,
    pub pg_type: PgType,
    pub is_identity: bool,
}

/// Why a table is not followed.
#[derive(Debug)]
pub(crate) struct LeftOut {
    pub reason: &'static str,
    pub remedy: String,
}

/// Everything that, beside the catalog, decides how tables are followed.
#[derive(Debug)]
pub(crate) struct Rules {
    pub server: Server,
    pub selection: Selection,
    pub publication: String,
}

impl Rules {
    /// The tables with these oids, as they are now. One that is gone or can no longer be followed is missing.
    pub fn reread(&self, connection: &mut Connection, oids: &[u32]) -> Result<BTreeMap<TableName, PgTable>> {
        let tables = catalog::tables(connection, &self.publication, Some(oids))?;
        Ok(tables.iter().filter_map(|table| Some((table.name.clone(), self.describe(table).ok()?.ok()?))).collect())
    }

    /// Fails if the user asked for a key that would be wrong.
    pub fn describe(&self, table: &CatalogTable) -> Result<Result<PgTable, LeftOut>> {
        let is_sent = |column: &&CatalogColumn| {
            column.generated.is_empty() || (column.generated == "s" && self.server.publishes_generated_columns())
        };
        let (sent, omitted): (Vec<_>, Vec<_>) = table.columns.iter().partition(is_sent);
        let identity = match self.identity(table, &sent) {
            Ok(identity) => identity,
            Err(left_out) => return Ok(Err(left_out)),
        };
        let key = match self.selection.key(&table.name) {
            Some(names) => chosen_key(table, &sent, &identity, names)?,
            // The values of a deferrable key may collide inside a transaction, so it does not count.
            None if table.replica_identity == 'f' => {
                let primary = table.unique_indexes.iter().find(|index| index.is_primary && index.is_immediate);
                primary.and_then(|index| positions(&sent, index)).unwrap_or_default()
            }
            None => identity.clone(),
        };

        let columns: Vec<_> = (sent.iter().enumerate())
            .map(|(index, column)| PgColumn {
                type_oid: column.type_oid,
                type_modifier: column.type_modifier,
                pg_type: PgType::of(column),
                is_identity: identity.contains(&index),
            })
            .collect();
        let schema = TableSchema {
            name: table.name.clone(),
            columns: (sent.iter().zip(&columns))
                .map(|(sent, column)| Column { name: sent.name.clone(), column_type: column.pg_type.column_type() })
                .collect(),
            lineage: lineage(table, &sent, &key),
            key,
        };
        let omitted = omitted.into_iter().map(|column| column.name.clone()).collect();
        Ok(Ok(PgTable { oid: table.oid, file_node: table.file_node, schema: Arc::new(schema), columns, omitted }))
    }

    /// The columns by which the log names an old row. Once a table without them is published, the server refuses the
    /// application's own updates and deletes.
    fn identity(&self, table: &CatalogTable, sent: &[&CatalogColumn]) -> Result<Vec<usize>, LeftOut> {
        let name = quoted(&table.name);
        let left_out = |reason, remedy: String| Err(LeftOut { reason, remedy });
        if table.kind == 'p' {
            return left_out("it is partitioned", "its partitions are followed as tables of their own".into());
        }
        if !table.is_logged {
            return left_out("it is unlogged", format!("to follow it, run `ALTER TABLE {name} SET LOGGED;`"));
        }
        if sent.is_empty() {
            return left_out("it has no columns to store", "add a column to follow it".into());
        }
        let index = table.unique_indexes.iter().find(|index| match table.replica_identity {
            'd' => index.is_primary && index.is_immediate,
            'i' => index.is_replica_identity,
            _ => false,
        });
        match (table.replica_identity, index.map(|index| positions(sent, index))) {
            (_, Some(Some(columns))) => Ok(columns),
            ('f', _) if sent.len() == table.columns.len() || !self.server.publishes_generated_columns() => {
                Ok((0..sent.len()).collect())
            }
            ('f', _) | (_, Some(None)) => left_out(
                "its replica identity has a generated column that the server cannot publish",
                format!("give it a key on other columns, and run `ALTER TABLE {name} REPLICA IDENTITY DEFAULT;`"),
            ),
            _ => left_out(
                "it has no replica identity, and publishing it would make the application's UPDATEs and DELETEs fail",
                format!(
                    "give it a primary key that is not deferrable, or run `ALTER TABLE {name} REPLICA IDENTITY FULL;`"
                ),
            ),
        }
    }
}

fn positions(sent: &[&CatalogColumn], index: &CatalogIndex) -> Option<Vec<usize>> {
    index.columns.iter().map(|&number| sent.iter().position(|column| column.number == number)).collect()
}

/// The indexes that keep `key` unique after every single change.
fn guards<'a>(
    table: &'a CatalogTable,
    sent: &[&CatalogColumn],
    key: &[usize],
) -> impl Iterator<Item = &'a CatalogIndex> {
    let is_within_key = |index| positions(sent, index).is_some_and(|columns| columns.iter().all(|c| key.contains(c)));
    table.unique_indexes.iter().filter(move |index| index.is_immediate && is_within_key(index))
}

/// A key that the user chose must be unique, or rows would be merged, and must be in the log, or deletes would be lost.
fn chosen_key(
    table: &CatalogTable,
    sent: &[&CatalogColumn],
    identity: &[usize],
    names: &[String],
) -> Result<Vec<usize>> {
    let refuse = |why: &str| Error::usage(format!("{}: the key {names:?} cannot be used: {why}", table.name));
    let name = quoted(&table.name);
    let key: Option<Vec<_>> = names.iter().map(|name| sent.iter().position(|column| column.name == *name)).collect();
    let key = key.ok_or_else(|| {
        refuse("the table has no such column").remedy("give each table its own key, under `tables` in the document")
    })?;
    let is_logged = table.replica_identity == 'f' || (!key.is_empty() && key.iter().all(|c| identity.contains(c)));
    if !is_logged {
        return Err(refuse("the log does not carry it for deleted rows")
            .remedy(format!("leave the key out, or run `ALTER TABLE {name} REPLICA IDENTITY FULL;`")));
    }
    let is_unique = guards(table, sent, &key).next().is_some();
    let is_sound = key.is_empty() || (is_unique && key.iter().all(|&column| sent[column].not_null));
    if !is_sound {
        let columns = names.iter().map(|name| escape_identifier(name)).collect::<Vec<_>>().join(", ");
        return Err(refuse("nothing keeps it unique and not NULL").remedy(format!(
            "leave the key out, or make it NOT NULL and run `CREATE UNIQUE INDEX CONCURRENTLY ON {name} ({columns});`"
        )));
    }
    Ok(key)
}

/// Differs for a table that was dropped and made again, was out of the publication for a while, or has a column that
/// was dropped and added again or changed its type. Also for a key that was dropped and added again, in between which
/// two rows may have shared it. Under any replica identity but FULL, the log shows that too.
fn lineage(table: &CatalogTable, sent: &[&CatalogColumn], key: &[usize]) -> String {
    let guard = |index: &CatalogIndex| index.constraint_oid.or((table.replica_identity == 'f').then_some(index.oid));
    let guard = guards(table, sent, key).filter_map(guard).min().unwrap_or(0);
    let membership = table.membership.as_ref().filter(|membership| membership.is_whole).map_or(0, |m| m.oid);
    let columns = sent.iter().map(|column| format!("{}:{}:{}", column.number, column.type_oid, column.type_modifier));
    format!("{}/{membership}/{guard}/{}", table.oid, columns.collect::<Vec<_>>().join(","))
}
