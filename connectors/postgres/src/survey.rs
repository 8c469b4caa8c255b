//! One reading of the catalog: which tables are selected, and how each can be followed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use frazil_connector_api::{Finding, Result, TableName};
use serde::Deserialize;

use crate::catalog::{self, Catalog, CatalogTable};
use crate::position::Lsn;
use crate::table::{LeftOut, PgTable, Rules};
use crate::wire::{Connection, garbled};

pub(crate) type Verdict = Result<Arc<PgTable>, Box<LeftOut>>;

pub(crate) struct Survey {
    pub catalog: Catalog,
    pub tables: BTreeMap<TableName, Verdict>,
    /// If set, it covers only the family of partitions that this table belongs to.
    pub family_of: Option<u32>,
    /// Every transaction that it sees has committed before this. So any that commits later, and touches a table, does
    /// so in the shape that the table has here, or in a later one.
    pub lsn: Lsn,
    /// The patterns that match no table.
    pub unmatched: Vec<String>,
    /// The first transaction that had not ended, and the earlier ones that had not, each by the low half of its id.
    horizon: (u32, Vec<u32>),
}

impl Survey {
    /// The connection must be in a transaction with one snapshot, or hold locks that do as well.
    pub fn read(connection: &mut Connection, rules: &Rules, family_of: Option<u32>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Moment {
            snapshot: String,
            lsn: Lsn,
        }
        let moment: Moment = connection.select_one(
            "SELECT pg_current_snapshot()::text AS snapshot,
                CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END AS lsn",
        )?;
        let mut ids = moment.snapshot.split([':', ',']).skip(1).filter_map(|id| Some(id.parse::<u64>().ok()? as u32));
        let horizon = (ids.next().ok_or_else(garbled)?, ids.collect());

        let publications = match &rules.publications {
            Some(publications) => catalog::publications(connection, &publications.names, rules.server.version)?,
            None => Vec::new(),
        };
        let listed = catalog::list(connection, family_of)?;
        let parents: BTreeMap<_, _> = listed.iter().filter_map(|table| Some((table.oid, table.parent?))).collect();
        let root = |oid: u32| std::iter::successors(Some(oid), |oid| parents.get(oid).copied()).last();
        let is_ours = rules.publications.as_ref().is_some_and(|publications| publications.are_ours);
        let is_of_interest = |table: &&catalog::Listed| {
            rules.selection.includes(&table.name)
                || (is_ours && publications.iter().any(|publication| publication.entries.contains_key(&table.oid)))
        };
        let roots: BTreeSet<_> = listed.iter().filter(is_of_interest).map(|table| root(table.oid)).collect();
        let oids = listed.iter().map(|table| table.oid).filter(|oid| roots.contains(&root(*oid))).collect();
        let unmatched = rules.selection.unmatched(listed.iter().map(|table| &table.name));

        let catalog = Catalog::read(connection, oids, publications)?;
        let describe = |table: &CatalogTable| (table.name.clone(), rules.describe(&catalog, table).map(Arc::new));
        let tables = selected(&catalog, rules).map(describe).collect();
        let unmatched = unmatched.into_iter().map(String::from).collect();
        Ok(Self { catalog, tables, family_of, lsn: moment.lsn, unmatched, horizon })
    }

    /// The same in a transaction of its own.
    pub fn take(connection: &mut Connection, rules: &Rules, family_of: Option<u32>) -> Result<Self> {
        connection.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
        let survey = Self::read(connection, rules, family_of)?;
        connection.query("COMMIT").map(|_| survey)
    }

    /// Whether it shows what that committed transaction did. The log can be a little ahead of what others see.
    pub fn sees(&self, transaction: u32) -> bool {
        let (first_open, open) = &self.horizon;
        (transaction.wrapping_sub(*first_open) as i32) < 0 && !open.contains(&transaction)
    }

    /// The table if it can be followed and is published, or else why not. `None` if no selected table has that name.
    pub fn followed(&self, name: &TableName, rules: &Rules) -> Option<Result<&Arc<PgTable>, Box<Finding>>> {
        Some(match (self.tables.get(name)?, &rules.publications) {
            (Ok(table), Some(publications)) if !table.is_published => {
                Err(Box::new(publications.unpublished(&self.catalog, table)))
            }
            (Ok(table), _) => Ok(table),
            (Err(left_out), _) => Err(Box::new(left_out.finding.clone())),
        })
    }

    /// The tables that can be followed, whether or not they are published yet.
    pub fn followable(&self) -> impl Iterator<Item = &Arc<PgTable>> {
        self.tables.values().flatten()
    }
}

/// A partition is part of the topmost selected table above it, and is followed on its own only if there is none.
pub(crate) fn selected<'a>(catalog: &'a Catalog, rules: &'a Rules) -> impl Iterator<Item = &'a CatalogTable> {
    catalog.tables.values().filter(|table| {
        let topmost = catalog.ancestry(table).filter(|table| rules.selection.includes(&table.name)).last();
        table.kind != 'f' && topmost.is_some_and(|topmost| topmost.oid == table.oid)
    })
}
