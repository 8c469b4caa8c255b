//! Which publications a pipeline reads, and keeping its own equal to the tables that it can follow.

use std::collections::BTreeSet;

use frazil_connector_api::{Error, ErrorKind, Finding, PipelineId, Result};
use postgres_protocol::escape::escape_identifier;

use crate::catalog::{self, Catalog, quoted};
use crate::config::{PostgresConfig, conventional_name, own_name};
use crate::server::Server;
use crate::survey::Survey;
use crate::table::{Entry, PgTable, Rules};
use crate::wire::{Connection, Refusal};

/// Ends the name of the publication for tables that have no replica identity.
const INSERTS: &str = "_inserts";

#[derive(Debug, Clone)]
pub(crate) struct Publications {
    /// The one for whole tables first.
    pub names: Vec<String>,
    /// We make and change them. Otherwise a DBA does.
    pub are_ours: bool,
}

impl Publications {
    /// A pair that is made before the slot. A server before release 18 cannot read log that is older than any
    /// publication that it is asked for, so the second cannot wait until it is needed.
    fn pair(name: String, are_ours: bool) -> Self {
        let inserts = format!("{name}{INSERTS}");
        Self { names: vec![name, inserts], are_ours }
    }

    pub fn own(pipeline: &PipelineId) -> Self {
        Self::pair(own_name(pipeline), true)
    }

    /// Those that `frazil check --sql` has a DBA make. Their names can be known before there is a lake.
    pub fn conventional(pipeline: &PipelineId) -> Self {
        Self::pair(conventional_name(pipeline), false)
    }

    /// Those that the document names, or else our own, unless only the conventional ones exist.
    pub fn choose(
        connection: &mut Connection,
        config: &PostgresConfig,
        server: &Server,
        pipeline: &PipelineId,
    ) -> Result<Self> {
        if !config.publications.is_empty() {
            return Ok(Self { names: config.publications.clone(), are_ours: false });
        }
        for publications in [Self::own(pipeline), Self::conventional(pipeline)] {
            let missing = publications.missing(connection, server)?;
            if !missing.contains(&publications.names[0]) {
                let names = publications.names.into_iter().filter(|name| !missing.contains(name)).collect();
                return Ok(Self { names, ..publications });
            }
        }
        Ok(Self::own(pipeline))
    }

    pub fn missing(&self, connection: &mut Connection, server: &Server) -> Result<Vec<String>> {
        let found = catalog::publications(connection, &self.names, server.version)?;
        Ok(self.names.iter().filter(|name| found.iter().all(|found| found.name != **name)).cloned().collect())
    }

    fn name_for(&self, only_inserts: bool) -> String {
        let inserts = self.names.iter().skip(1).find(|name| name.ends_with(INSERTS)).filter(|_| only_inserts);
        match inserts {
            Some(name) => name.clone(),
            None if only_inserts => format!("{}{INSERTS}", self.names[0]),
            None => self.names[0].clone(),
        }
    }

    /// Whether the table is published just as we would do it.
    pub fn has_exactly(&self, catalog: &Catalog, entries: &[Entry], only_inserts: bool) -> bool {
        let name = self.name_for(only_inserts);
        catalog.publications.iter().any(|publication| {
            let is_whole = |entry: &Entry| {
                publication.entries.get(&entry.oid).is_some_and(|entry| !entry.has_filter && entry.columns.is_none())
            };
            publication.name == name && entries.iter().all(is_whole)
        })
    }

    pub fn create_statement(&self, name: &str, server: &Server) -> String {
        format!("CREATE PUBLICATION {} WITH ({});", escape_identifier(name), self.options(name, server))
    }

    fn options(&self, name: &str, server: &Server) -> String {
        let publish = if name == self.name_for(true) { "insert, truncate" } else { "insert, update, delete, truncate" };
        let generated = if server.publishes_generated_columns() { ", publish_generated_columns = stored" } else { "" };
        format!("publish = '{publish}', publish_via_partition_root = false{generated}")
    }

    /// `None` if the publication names them all.
    pub fn add_statement(&self, catalog: &Catalog, entries: &[Entry], only_inserts: bool) -> Option<String> {
        let name = self.name_for(only_inserts);
        let has = |oid| catalog.publications.iter().any(|p| p.name == name && p.entries.contains_key(oid));
        // Without ONLY, a table's inheriting children would be published with it.
        let targets: Vec<_> = entries
            .iter()
            .filter(|entry| !has(&entry.oid))
            .map(|entry| format!("ONLY {}", quoted(&entry.name)))
            .collect();
        let name = escape_identifier(&name);
        (!targets.is_empty()).then(|| format!("ALTER PUBLICATION {name} ADD TABLE {};", targets.join(", ")))
    }

    /// Whether we can add the table ourselves, given the publications.
    pub fn may_add(&self, table: &PgTable) -> bool {
        self.are_ours
            && self.names.contains(&self.name_for(table.facts.only_inserts))
            && table.entries.iter().all(|entry| entry.is_owned)
    }

    /// What to say of a table that could be followed, but is not published.
    pub fn unpublished(&self, catalog: &Catalog, table: &PgTable) -> Finding {
        let name = self.name_for(table.facts.only_inserts);
        if !self.names.contains(&name) {
            return Finding::problem(
                "it has no replica identity, and the pipeline reads no publication of inserts alone",
                "give it a primary key, or list a publication with `publish = 'insert, truncate'` in source.publication",
            );
        }
        let finding = if self.may_add(table) {
            Finding::problem("it is locked, so it could not be published yet", "wait, or run")
        } else if self.are_ours {
            Finding::problem("this role does not own it, and so may not publish it", "as a superuser, run")
        } else {
            Finding::problem(format!("it is not in the publication {name:?}"), "leave it out, or as its owner, run")
        };
        finding.sql(self.add_statement(catalog, &table.entries, table.facts.only_inserts).unwrap_or_default())
    }

    /// Makes our own, empty. Fails with a script for the DBA if we could publish none of the survey's tables.
    pub fn create(
        &self,
        connection: &mut Connection,
        rules: &Rules,
        pipeline: &PipelineId,
        survey: &Survey,
    ) -> Result<()> {
        if !rules.server.may_create || !survey.followable().any(|table| self.may_add(table)) {
            let theirs = Self::conventional(pipeline);
            let created = theirs.names.iter().map(|name| theirs.create_statement(name, &rules.server));
            let added =
                survey.followable().map(|t| theirs.add_statement(&survey.catalog, &t.entries, t.facts.only_inserts));
            let script = created.chain(added.flatten()).collect::<Vec<_>>().join(" ");
            let why =
                if rules.server.may_create { "it owns none of the tables" } else { "it lacks CREATE on the database" };
            let remedy = "connect as the tables' owner, or have a DBA run what `frazil check --sql` prints, or";
            return Err(Finding::problem(format!("this role may not make a publication: {why}"), remedy)
                .sql(script)
                .to_error());
        }
        let missing = self.missing(connection, &rules.server)?;
        alter(connection, &missing.iter().map(|name| self.create_statement(name, &rules.server)).collect::<String>())
    }

    /// Names each one that there was to drop.
    pub fn drop(&self, connection: &mut Connection, server: &Server) -> Result<Vec<String>> {
        let found = catalog::publications(connection, &self.names, server.version)?;
        for publication in &found {
            alter(connection, &format!("DROP PUBLICATION IF EXISTS {}", escape_identifier(&publication.name)))?;
        }
        Ok(found.into_iter().map(|publication| publication.name).collect())
    }

    /// Statements that take out of our publications what should not be there, and put their options right.
    fn tidying(&self, survey: &Survey, server: &Server) -> Vec<String> {
        let mut statements = Vec::new();
        for publication in survey.catalog.publications.iter().filter(|_| self.are_ours) {
            let name = escape_identifier(&publication.name);
            let is_whole = publication.name == self.name_for(false);
            let is_right = (publication.inserts && publication.truncates && !publication.is_via_root)
                && (publication.updates, publication.deletes) == (is_whole, is_whole)
                && publication.sends_generated == server.publishes_generated_columns();
            if !is_right {
                // Until then, the survey finds fault with every table.
                statements.push(format!("ALTER PUBLICATION {name} SET ({})", self.options(&publication.name, server)));
                continue;
            }
            let belongs =
                |table: &&std::sync::Arc<PgTable>| self.name_for(table.facts.only_inserts) == publication.name;
            let wanted: BTreeSet<_> =
                survey.followable().filter(belongs).flat_map(|t| &t.entries).map(|e| e.oid).collect();
            for (oid, entry) in &publication.entries {
                let stays = wanted.contains(oid) && !entry.has_filter && entry.columns.is_none();
                // One in a schema that we may not use cannot even be named.
                if let Some(table) = survey.catalog.tables.get(oid).filter(|table| !stays && table.may_use_schema) {
                    statements.push(format!("ALTER PUBLICATION {name} DROP TABLE ONLY {}", quoted(&table.name)));
                }
            }
        }
        statements
    }

    /// Whether [`Self::synchronize`] has anything to do.
    pub fn is_out_of_step(&self, survey: &Survey, server: &Server) -> bool {
        survey.followable().any(|table| !table.is_published && self.may_add(table))
            || !self.tidying(survey, server).is_empty()
    }

    /// Publishes the selected tables that are safe to publish, and no others. One that is locked, or is altered
    /// meanwhile, is left for the next time.
    pub fn synchronize(&self, connection: &mut Connection, rules: &Rules) -> Result<()> {
        connection.query("SET lock_timeout = '2s'")?;
        let mut survey = Survey::take(connection, rules, None)?;
        for _ in 0..2 {
            let statements = self.tidying(&survey, &rules.server);
            if !statements.is_empty() {
                statements.iter().try_for_each(|sql| unless_passing(alter(connection, sql)).map(drop))?;
                survey = Survey::take(connection, rules, None)?;
            }
        }
        let new: Vec<_> = survey.followable().filter(|t| !t.is_published && self.may_add(t)).map(|t| &**t).collect();
        // Each table takes a lock until the commit, and the server has room for only so many.
        for tables in new.chunks(500) {
            if !self.add(connection, rules, &survey, tables)? && tables.len() > 1 {
                tables.chunks(1).try_for_each(|table| self.add(connection, rules, &survey, table).map(drop))?;
            }
        }
        connection.query("SET lock_timeout = 0").map(drop)
    }

    fn add(&self, connection: &mut Connection, rules: &Rules, survey: &Survey, tables: &[&PgTable]) -> Result<bool> {
        let statements = tables.iter().map(|t| self.add_statement(&survey.catalog, &t.entries, t.facts.only_inserts));
        // Adding a table locks out changes to its key, so what is read again before the commit still holds after it.
        let is_safe =
            unless_passing(alter(connection, &format!("BEGIN; {}", statements.flatten().collect::<String>())))? && {
                let now = Survey::read(connection, rules, Some(tables[0].facts.oid).filter(|_| tables.len() == 1))?;
                tables
                    .iter()
                    .all(|table| matches!(now.tables.get(&table.schema.name), Some(Ok(now)) if now.is_published))
            };
        connection.query(if is_safe { "COMMIT" } else { "ROLLBACK" }).map(|_| is_safe)
    }
}

/// False for a failure that will pass.
fn unless_passing(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if *error.kind() == ErrorKind::Retry => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn alter(connection: &mut Connection, sql: &str) -> Result<()> {
    let Err(refusal) = connection.try_query(sql)? else { return Ok(()) };
    // Someone else was first, or the table has been renamed, dropped, or made unlogged.
    let races = [Refusal::DUPLICATE_OBJECT, Refusal::UNDEFINED_OBJECT, "23505", "3F000", "22023"];
    Err(if refusal.is(Refusal::INSUFFICIENT_PRIVILEGE) {
        Error::stop(format!("this role may not change the publication: {}", refusal.message))
            .remedy("connect as the role that made it, or make this role its owner")
    } else if races.iter().any(|code| refusal.is(code)) {
        Error::new(ErrorKind::Retry, format!("cannot change the publication now: {}", refusal.message))
    } else {
        Error::from(refusal).within("cannot change the publication")
    })
}
