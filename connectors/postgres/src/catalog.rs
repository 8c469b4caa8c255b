//! Reads the system catalogs. `table` decides what the facts mean.
//!
//! Nothing here locks a table, or calls a function that does: the stream waits for these queries, and must not wait
//! for an `ALTER TABLE`.

use std::collections::{BTreeMap, BTreeSet};

use frazil_connector_api::{Result, TableName};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use crate::wire::Connection;

/// Some tables with all their partitions, and what they refer to.
#[derive(Debug)]
pub(crate) struct Catalog {
    pub tables: BTreeMap<u32, CatalogTable>,
    pub types: BTreeMap<u32, CatalogType>,
    pub publications: Vec<CatalogPublication>,
}

/// What it takes to decide whether a table is of interest.
#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Listed {
    pub oid: u32,
    #[serde(flatten)]
    pub name: TableName,
    /// The table that it is a partition of.
    pub parent: Option<u32>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogTable {
    pub oid: u32,
    #[serde(flatten)]
    pub name: TableName,
    pub namespace_oid: u32,
    /// Differs each time that it is moved into that schema.
    pub placed: Option<u32>,
    pub parent: Option<u32>,
    /// Differs each time that it is attached to its parent.
    pub link: Option<u32>,
    /// It was made as a partition, so it never had a row outside its parent.
    pub is_born_attached: bool,
    /// `r` for a plain table, `p` for a partitioned one, `f` for a foreign one.
    pub kind: char,
    pub is_logged: bool,
    /// `d` for the primary key, `i` for an index, `f` for the whole row, `n` for nothing.
    pub replica_identity: char,
    /// Changes when the table is rewritten or truncated.
    pub file_node: u32,
    /// How many columns it has ever had.
    pub slots: i16,
    pub is_owned: bool,
    pub may_use_schema: bool,
    pub has_row_security: bool,
    pub columns: Vec<CatalogColumn>,
    pub unique_indexes: Vec<CatalogIndex>,
    #[serde(skip)]
    pub partitions: Vec<u32>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogColumn {
    pub name: String,
    pub number: i16,
    /// The transaction that last altered it.
    pub version: u32,
    pub type_oid: u32,
    pub type_modifier: i32,
    pub not_null: bool,
    /// `s` for stored, `v` for virtual, and empty for a plain column.
    pub generated: String,
    /// What rows from before `ADD COLUMN` show, as an array of one element.
    pub missing: Option<String>,
    pub may_select: bool,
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

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogType {
    pub oid: u32,
    /// What a domain is over, with the modifier.
    pub base: Option<u32>,
    pub modifier: i32,
    /// What an array is of.
    pub element: Option<u32>,
    pub delimiter: char,
    pub is_enum: bool,
    pub labels: BTreeSet<String>,
    /// The types that its values are made of.
    pub parts: Vec<u32>,
    /// A hash of each thing that its text form depends on: an enum's labels, or a composite's list of attributes.
    pub spellings: Vec<i32>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogPublication {
    pub name: String,
    /// Differs whenever its options are set.
    pub version: String,
    pub has_all_tables: bool,
    pub inserts: bool,
    pub updates: bool,
    pub deletes: bool,
    pub truncates: bool,
    /// A partition's changes are sent as its topmost published ancestor's.
    pub is_via_root: bool,
    pub sends_generated: bool,
    /// By the table's oid.
    pub entries: BTreeMap<u32, CatalogEntry>,
    /// Each entry's oid, by its schema's.
    pub schemas: BTreeMap<u32, u32>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct CatalogEntry {
    /// Differs each time that the table is added, or its filter or columns are changed.
    pub oid: u32,
    pub has_filter: bool,
    pub columns: Option<Vec<i16>>,
}

fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!("'{{{}}}'::oid[]", oids.into_iter().map(|oid| oid.to_string()).collect::<Vec<_>>().join(","))
}

const PARENT: &str = "LEFT JOIN pg_inherits i ON c.relispartition AND i.inhrelid = c.oid AND NOT i.inhdetachpending";

/// The user's tables: all of them, or the family of partitions that one belongs to.
pub(crate) fn list(connection: &mut Connection, family_of: Option<u32>) -> Result<Vec<Listed>> {
    let only = family_of.map_or_else(String::new, |oid| {
        format!(
            "AND c.oid IN (WITH RECURSIVE family (oid) AS (
                SELECT coalesce(pg_partition_root({oid}::oid)::oid, {oid}::oid)
                UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid
            ) TABLE family)"
        )
    });
    connection.select(&format!(
        "SELECT c.oid::int8, n.nspname AS namespace, c.relname AS name, i.inhparent::int8 AS parent
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace {PARENT}
        WHERE (c.relkind IN ('r', 'p') OR (c.relkind = 'f' AND c.relispartition)) AND c.relpersistence <> 't'
            AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_' {only}"
    ))
}

/// Those of the publications that exist, in the order given.
pub(crate) fn publications(
    connection: &mut Connection,
    names: &[String],
    version: u32,
) -> Result<Vec<CatalogPublication>> {
    let names = names.iter().map(|name| escape_literal(name)).collect::<Vec<_>>().join(", ");
    // Row filters, column lists and whole schemas came with release 15.
    let (filter, columns, schemas) = if version >= 150_000 {
        let schemas =
            "SELECT json_object_agg(pnnspid::int8, oid::int8) FROM pg_publication_namespace WHERE pnpubid = p.oid";
        ("prqual IS NOT NULL", "prattrs::int2[]", schemas)
    } else {
        ("false", "NULL", "SELECT NULL::json")
    };
    connection.select(&format!(
        "SELECT pubname AS name, format('%s.%s', p.oid, p.xmin) AS version, puballtables AS has_all_tables,
            pubinsert AS inserts, pubupdate AS updates, pubdelete AS deletes, pubtruncate AS truncates,
            pubviaroot AS is_via_root, coalesce(to_json(p) ->> 'pubgencols' = 's', false) AS sends_generated,
            coalesce((SELECT json_object_agg(prrelid::int8,
                    json_build_object('oid', oid::int8, 'has_filter', {filter}, 'columns', {columns}))
                FROM pg_publication_rel WHERE prpubid = p.oid), '{{}}') AS entries,
            coalesce(({schemas}), '{{}}') AS schemas
        FROM unnest(ARRAY[{names}]::name[]) WITH ORDINALITY wanted (name, place)
        JOIN pg_publication p ON pubname = wanted.name ORDER BY place"
    ))
}

impl Catalog {
    /// `oids` must hold whole families of partitions.
    pub fn read(connection: &mut Connection, oids: Vec<u32>, publications: Vec<CatalogPublication>) -> Result<Self> {
        let mut tables: BTreeMap<_, _> =
            tables(connection, oids)?.into_iter().map(|table| (table.oid, table)).collect();
        let links: Vec<_> = tables.values().filter_map(|table| Some((table.parent?, table.oid))).collect();
        for (parent, partition) in links {
            tables.entry(parent).and_modify(|parent| parent.partitions.push(partition));
        }
        let mut wanted: BTreeSet<_> = tables.values().flat_map(|table| &table.columns).map(|c| c.type_oid).collect();
        let mut known = BTreeMap::new();
        while !wanted.is_empty() {
            let found = types(connection, std::mem::take(&mut wanted))?;
            wanted.extend(found.iter().flat_map(|found| &found.parts));
            known.extend(found.into_iter().map(|found| (found.oid, found)));
            wanted.retain(|oid| !known.contains_key(oid));
        }
        Ok(Self { tables, types: known, publications })
    }

    /// The table, its parent, and so on.
    pub fn ancestry<'a>(&'a self, table: &'a CatalogTable) -> impl Iterator<Item = &'a CatalogTable> {
        std::iter::successors(Some(table), |table| self.tables.get(&table.parent?))
    }

    /// The tables that hold its rows: itself, unless it is partitioned.
    pub fn leaves<'a>(&'a self, table: &'a CatalogTable) -> Vec<&'a CatalogTable> {
        if table.kind != 'p' {
            return vec![table];
        }
        table.partitions.iter().filter_map(|oid| self.tables.get(oid)).flat_map(|table| self.leaves(table)).collect()
    }
}

fn tables(connection: &mut Connection, oids: Vec<u32>) -> Result<Vec<CatalogTable>> {
    // `CREATE TABLE … PARTITION OF` writes a column's row already marked as inherited, in the same command as the
    // system columns' rows. `ATTACH PARTITION` updates the row of every column.
    connection.select(&format!(
        "SELECT c.oid::int8, n.nspname AS namespace, c.relname AS name, n.oid::int8 AS namespace_oid,
            i.inhparent::int8 AS parent, i.xmin::text::int8 AS link, c.relkind AS kind,
            (SELECT max(xmin::text::int8) FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid
                AND refclassid = 'pg_namespace'::regclass) AS placed,
            c.relispartition AND EXISTS (SELECT FROM pg_attribute a, pg_attribute s
                WHERE a.attrelid = c.oid AND a.attnum > 0 AND a.attinhcount > 0 AND s.attrelid = c.oid
                    AND s.attnum = -1 AND a.xmin = s.xmin AND a.cmin = s.cmin) AS is_born_attached,
            c.relpersistence = 'p' AS is_logged, c.relreplident AS replica_identity,
            c.relfilenode::int8 AS file_node, c.relnatts AS slots,
            coalesce(pg_has_role(c.relowner, 'USAGE'), false) AS is_owned,
            coalesce(has_schema_privilege(n.oid, 'USAGE'), true) AS may_use_schema,
            c.relrowsecurity AND row_security_active(c.oid) AS has_row_security,
            (SELECT coalesce(json_agg(a ORDER BY a.number), '[]') FROM (
                SELECT attname AS name, attnum AS number, xmin::text::int8 AS version, atttypid::int8 AS type_oid,
                    atttypmod AS type_modifier, attnotnull AS not_null, attgenerated AS generated,
                    CASE WHEN atthasmissing THEN attmissingval::text END AS missing,
                    coalesce(has_column_privilege(attrelid, attnum, 'SELECT'), true) AS may_select
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a) AS columns,
            (SELECT coalesce(json_agg(u ORDER BY u.oid), '[]') FROM (
                SELECT indexrelid::int8 AS oid,
                    (SELECT min(oid::int8) FROM pg_constraint
                        WHERE conrelid = c.oid AND conindid = indexrelid AND contype IN ('p', 'u')) AS constraint_oid,
                    (indkey::int2[])[0:indnkeyatts - 1] AS columns, indisprimary AS is_primary,
                    indisreplident AS is_replica_identity, indimmediate AS is_immediate
                FROM pg_index
                WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
            ) u) AS unique_indexes
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace {PARENT}
        WHERE c.oid = ANY ({})",
        oid_array(oids)
    ))
}

fn types(connection: &mut Connection, oids: BTreeSet<u32>) -> Result<Vec<CatalogType>> {
    // `int2vector` and `point` have an element type too, but are not spelt as arrays.
    connection.select(&format!(
        "SELECT t.oid::int8, nullif(t.typbasetype, 0)::int8 AS base, t.typtypmod AS modifier, e.oid::int8 AS element,
            t.typdelim AS delimiter, t.typtype = 'e' AS is_enum,
            ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid) AS labels,
            ARRAY(SELECT part::int8 FROM (
                SELECT t.typbasetype UNION SELECT e.oid
                UNION SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                UNION SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
            ) parts (part) WHERE part <> 0) AS parts,
            ARRAY(SELECT hashtext(format('%s %s', oid, enumlabel)) FROM pg_enum WHERE enumtypid = t.oid
                UNION SELECT hashtext(format('%s %s', t.oid, array_agg(attnum ORDER BY attnum))) FROM pg_attribute
                WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped HAVING count(*) > 0) AS spellings
        FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem AND e.typarray = t.oid
        WHERE t.oid = ANY ({})",
        oid_array(oids)
    ))
}

/// A table's name as SQL.
pub(crate) fn quoted(table: &TableName) -> String {
    format!("{}.{}", escape_identifier(&table.namespace), escape_identifier(&table.name))
}
