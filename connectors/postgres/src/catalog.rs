//! Reads the system catalogs. `table` decides what the facts mean.

use frazil_connector_api::{Result, TableName};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use crate::wire::Connection;

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogTable {
    pub oid: u32,
    #[serde(flatten)]
    pub name: TableName,
    /// `r` for a plain table, `p` for a partitioned one.
    pub kind: char,
    pub is_logged: bool,
    /// `d` for the primary key, `i` for an index, `f` for the whole row, `n` for nothing.
    pub replica_identity: char,
    /// Changes when the table is rewritten or truncated.
    pub file_node: Option<u32>,
    pub columns: Vec<CatalogColumn>,
    pub unique_indexes: Vec<CatalogIndex>,
    /// Its entry in our publication.
    pub membership: Option<Membership>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Membership {
    /// Differs each time that the table is added.
    pub oid: u32,
    /// Whether all operations, rows and columns are published.
    pub is_whole: bool,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogColumn {
    pub name: String,
    pub number: i16,
    pub type_oid: u32,
    pub type_modifier: i32,
    /// The type under any domains, and its modifier.
    pub base_oid: u32,
    pub base_modifier: i32,
    pub is_enum: bool,
    pub not_null: bool,
    /// `s` for stored, `v` for virtual, and empty for a plain column.
    pub generated: String,
}

/// A valid unique index on plain columns of all rows.
#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogIndex {
    pub oid: u32,
    /// Unlike the index's own oid, this survives `REINDEX CONCURRENTLY`.
    pub constraint_oid: Option<u32>,
    pub columns: Vec<i16>,
    pub is_primary: bool,
    pub is_replica_identity: bool,
    /// False for a deferrable constraint.
    pub is_immediate: bool,
}

/// The user's tables in name order: all of them, or those with these oids.
pub(crate) fn tables(
    connection: &mut Connection,
    publication: &str,
    only: Option<&[u32]>,
) -> Result<Vec<CatalogTable>> {
    let publication = escape_literal(publication);
    let only = only.map_or_else(String::new, |oids| {
        format!("AND c.oid = ANY ('{{{}}}'::oid[])", oids.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    });
    // Row filters and column lists came with release 15, so their columns are read by way of JSON.
    connection.select(&format!(
        "WITH RECURSIVE domain (oid, base, modifier) AS (
            SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype = 'd'
            UNION ALL
            SELECT d.oid, t.typbasetype, greatest(d.modifier, t.typtypmod)
            FROM domain d JOIN pg_type t ON t.oid = d.base AND t.typtype = 'd'
        ), bottom AS (SELECT d.* FROM domain d JOIN pg_type t ON t.oid = d.base AND t.typtype <> 'd')
        SELECT c.oid::int8, n.nspname AS namespace, c.relname AS name, c.relkind AS kind,
            c.relpersistence = 'p' AS is_logged,
            c.relreplident AS replica_identity, nullif(c.relfilenode, 0)::int8 AS file_node,
            (SELECT coalesce(json_agg(a ORDER BY a.number), '[]') FROM (
                SELECT a.attname AS name, a.attnum AS number, a.atttypid::int8 AS type_oid,
                    a.atttypmod AS type_modifier, t.oid::int8 AS base_oid,
                    coalesce(b.modifier, a.atttypmod) AS base_modifier, t.typtype = 'e' AS is_enum,
                    a.attnotnull AS not_null, a.attgenerated AS generated
                FROM pg_attribute a
                LEFT JOIN bottom b ON b.oid = a.atttypid
                JOIN pg_type t ON t.oid = coalesce(b.base, a.atttypid)
                WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) a) AS columns,
            (SELECT coalesce(json_agg(i), '[]') FROM (
                SELECT indexrelid::int8 AS oid,
                    (SELECT min(oid::int8) FROM pg_constraint
                        WHERE conrelid = c.oid AND conindid = indexrelid AND contype IN ('p', 'u')) AS constraint_oid,
                    (indkey::int2[])[0:indnkeyatts - 1] AS columns, indisprimary AS is_primary,
                    indisreplident AS is_replica_identity, indimmediate AS is_immediate
                FROM pg_index
                WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
            ) i) AS unique_indexes,
            (SELECT json_build_object('oid', r.oid::int8, 'is_whole',
                    p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate
                    AND to_json(r) ->> 'prqual' IS NULL AND to_json(r) ->> 'prattrs' IS NULL)
                FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                WHERE r.prrelid = c.oid AND p.pubname = {publication}) AS membership
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
            AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_' {only}
        ORDER BY n.nspname, c.relname"
    ))
}

/// A table's name as SQL.
pub(crate) fn quoted(table: &TableName) -> String {
    format!("{}.{}", escape_identifier(&table.namespace), escape_identifier(&table.name))
}
