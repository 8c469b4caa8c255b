//! What the publications make the server send of a table, worked out as pgoutput does it.

use std::collections::BTreeSet;

use crate::catalog::{Catalog, CatalogEntry, CatalogPublication, CatalogTable};

/// How one table that holds rows is published.
#[derive(Debug, Clone)]
pub(crate) struct Coverage {
    /// The table whose name its changes come under.
    pub sent_as: u32,
    /// The entry of `pg_publication_rel` that has its row filter.
    pub filter: Option<u32>,
    pub columns: Option<BTreeSet<String>>,
    pub sends_generated: bool,
    pub inserts: bool,
    pub updates: bool,
    pub deletes: bool,
    pub truncates: bool,
    /// It was published from the moment that it existed, or became a partition, with no entry of its own.
    pub is_implied: bool,
    /// Several publications have it, and do not send the same of it.
    pub is_contested: bool,
    /// Differs after any time in which it may not have been published like this.
    pub identity: String,
}

impl Coverage {
    /// `None` if it is in no publication.
    pub fn of(catalog: &Catalog, leaf: &CatalogTable) -> Option<Self> {
        let each = catalog.publications.iter().filter_map(|publication| Self::by(publication, catalog, leaf));
        each.reduce(|a, b| Self {
            inserts: a.inserts || b.inserts,
            updates: a.updates || b.updates,
            deletes: a.deletes || b.deletes,
            truncates: a.truncates || b.truncates,
            is_contested: a.is_contested
                || (a.sent_as, a.filter, &a.columns, a.sends_generated)
                    != (b.sent_as, b.filter, &b.columns, b.sends_generated),
            identity: format!("{}+{}", a.identity, b.identity),
            ..a
        })
    }

    fn by(publication: &CatalogPublication, catalog: &Catalog, leaf: &CatalogTable) -> Option<Self> {
        let wholesale = |table: &CatalogTable| {
            publication.schemas.get(&table.namespace_oid).copied().or(publication.has_all_tables.then_some(0))
        };
        let entry = |table: &CatalogTable| publication.entries.get(&table.oid);
        let reason = |table: &CatalogTable| wholesale(table).or(entry(table).map(|entry| entry.oid));
        let topmost = catalog.ancestry(leaf).filter(|table| reason(table).is_some()).last()?;
        let sent_as = if publication.is_via_root { topmost } else { leaf };

        let own = entry(sent_as).filter(|_| wholesale(sent_as).is_none());
        let names = |entry: &CatalogEntry| {
            let numbers = entry.columns.as_ref()?;
            Some(sent_as.columns.iter().filter(|c| numbers.contains(&c.number)).map(|c| c.name.clone()).collect())
        };
        let placed = topmost.placed.filter(|_| publication.schemas.contains_key(&topmost.namespace_oid));
        Some(Self {
            sent_as: sent_as.oid,
            filter: own.filter(|entry| entry.has_filter).map(|entry| entry.oid),
            columns: own.and_then(names),
            sends_generated: publication.sends_generated,
            inserts: publication.inserts,
            updates: publication.updates,
            deletes: publication.deletes,
            // Under its root's name, a single partition's truncation is not sent at all.
            truncates: publication.truncates && sent_as.oid == leaf.oid,
            is_implied: topmost.oid != leaf.oid || wholesale(leaf).is_some(),
            is_contested: false,
            identity: format!(
                "{}.{}.{}",
                publication.version,
                reason(topmost)?,
                own.map(|entry| entry.oid).or(placed).unwrap_or(0)
            ),
        })
    }
}
