//! Keeps the pipeline's publication equal to the tables that it can follow.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{Error, ErrorKind, Result, TableName};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tracing::warn;

use crate::catalog::{self, quoted};
use crate::table::{PgTable, Rules};
use crate::wire::{Connection, Refusal};

pub(crate) fn exists(connection: &mut Connection, name: &str) -> Result<bool> {
    let sql = format!("SELECT 1 FROM pg_publication WHERE pubname = {}", escape_literal(name));
    Ok(!connection.query(&sql)?.is_empty())
}

/// True if there was one to drop.
pub(crate) fn drop(connection: &mut Connection, name: &str) -> Result<bool> {
    let existed = exists(connection, name)?;
    if existed {
        alter(connection, &format!("DROP PUBLICATION IF EXISTS {}", escape_identifier(name)))?;
    }
    Ok(existed)
}

/// Publishes the selected tables that are safe to publish, and no others, and returns them.
pub(crate) fn synchronize(connection: &mut Connection, rules: &Rules) -> Result<BTreeMap<TableName, Arc<PgTable>>> {
    let tables = catalog::tables(connection, &rules.publication, None)?;
    for pattern in rules.selection.unmatched(tables.iter().map(|table| &table.name)) {
        warn!("the pattern {pattern:?} matches no table");
    }
    let (mut wanted, mut to_add, mut to_drop) = (Vec::new(), Vec::new(), Vec::new());
    for table in &tables {
        let described = rules.selection.includes(&table.name).then(|| rules.describe(table)).transpose()?;
        if let Some(Err(left_out)) = &described {
            warn!("{} is left out: {}; {}", table.name, left_out.reason, left_out.remedy);
        }
        let is_wanted = matches!(described, Some(Ok(_)));
        let is_whole = table.membership.as_ref().is_some_and(|membership| membership.is_whole);
        // Without ONLY, a table's inheriting children would be published with it.
        let target = format!("ONLY {}", quoted(&table.name));
        if table.membership.is_some() && !(is_wanted && is_whole) {
            to_drop.push(target.clone());
        }
        if is_wanted {
            wanted.push(table.oid);
            to_add.extend((!is_whole).then_some(target));
        }
    }

    let name = escape_identifier(&rules.publication);
    if !to_drop.is_empty() {
        alter(connection, &format!("ALTER PUBLICATION {name} DROP TABLE {}", to_drop.join(", ")))?;
    }
    if wanted.is_empty() {
        return Err(Error::stop("there is no table to follow")
            .remedy("check the database in the source URL, `--tables`, and any warnings above"));
    }

    // Adding a table locks out changes to its key, so what is read again before the commit still holds after it.
    connection.query("BEGIN; SET LOCAL lock_timeout = '10s'")?;
    if !to_add.is_empty() {
        let generated =
            if rules.server.publishes_generated_columns() { ", publish_generated_columns = stored" } else { "" };
        let options = format!("(publish = 'insert, update, delete, truncate'{generated})");
        let to_add = to_add.join(", ");
        let sql = if exists(connection, &rules.publication)? {
            format!("ALTER PUBLICATION {name} SET {options}; ALTER PUBLICATION {name} ADD TABLE {to_add}")
        } else {
            format!("CREATE PUBLICATION {name} FOR TABLE {to_add} WITH {options}")
        };
        alter(connection, &sql)?;
    }
    let published = rules.reread(connection, &wanted)?;
    if published.len() != wanted.len() {
        connection.query("ROLLBACK")?;
        return Err(Error::new(ErrorKind::Retry, "a table was altered while it was being published"));
    }
    connection.query("COMMIT")?;

    for (name, table) in published.iter().filter(|(_, table)| !table.omitted.is_empty()) {
        warn!("{name}: the generated columns {:?} are left out, because the server's log omits them", table.omitted);
    }
    Ok(published.into_iter().map(|(name, table)| (name, Arc::new(table))).collect())
}

fn alter(connection: &mut Connection, sql: &str) -> Result<()> {
    match connection.try_query(sql)? {
        Ok(_) => Ok(()),
        Err(refusal) if refusal.is(Refusal::INSUFFICIENT_PRIVILEGE) => Err(Error::stop(format!(
            "this role may not change the publication: {}",
            refusal.message
        ))
        .remedy(format!(
            "connect as a role that owns the tables and has CREATE on the database, or have such a role run `{sql};`"
        ))),
        Err(refusal) if refusal.is(Refusal::DUPLICATE_OBJECT) || refusal.is("23505") => {
            Err(Error::new(ErrorKind::Retry, "another process is changing the publication"))
        }
        Err(refusal) => Err(Error::from(refusal).within("cannot change the publication")),
    }
}
