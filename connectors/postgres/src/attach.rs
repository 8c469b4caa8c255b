//! Makes or finds what a pipeline keeps on the server, and checks that its log leads on from the lake.

use std::sync::Arc;

use frazil_connector_api::{Error, ErrorKind, PipelineId, Result};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::config::PostgresConfig;
use crate::position::LogPosition;
use crate::publication::Publications;
use crate::server::{Head, Server};
use crate::slot::{self, Slot};
use crate::survey::Survey;
use crate::table::Rules;
use crate::watch::Watch;
use crate::wire::{Connection, Mode};

/// Fails with a gap unless the server can yield everything after `floor`.
pub(crate) fn check_floor(
    connection: &mut Connection,
    rules: &Rules,
    (name, slot): (&str, Option<&Slot>),
    floor: &LogPosition,
) -> Result<()> {
    if floor.system_id != rules.server.system_id {
        let gap = Error::gap(format!(
            "this is another server (system identifier {}) than the one that the lake follows ({})",
            rules.server.system_id, floor.system_id
        ));
        let remedy = format!(
            "if it is the same database after an upgrade or a move, see `frazil position --help`; if not, {}",
            gap.advice().unwrap_or_default()
        );
        return Err(gap.remedy(remedy));
    }
    Slot::check_leads_on(slot, name, floor.lsn)?;
    if Head::read(connection)?.lsn < floor.lsn {
        return Err(Error::gap(format!("the server's log ends before {}: it was restored from a backup", floor.lsn)));
    }
    let missing = rules.publications.as_ref().map(|p| p.missing(connection, &rules.server)).transpose()?;
    let missing = missing.into_iter().flatten().next();
    missing.map_or(Ok(()), |name| Err(Error::gap(format!("the publication {name} no longer exists"))))
}

pub(crate) fn to_follow(
    connection: &mut Connection,
    config: Arc<PostgresConfig>,
    pipeline: &PipelineId,
    floor: Option<LogPosition>,
) -> Result<Watch> {
    let server = Server::read(connection)?;
    server.check(&config.endpoint)?;
    let mut publications = Publications::choose(connection, &config, &server, pipeline)?;
    if publications.are_ours && floor.is_none() {
        publications = Publications::own(pipeline);
    }
    let rules = Rules { server, selection: config.selection.clone(), publications: Some(publications.clone()) };
    let name = config.slot_name(pipeline);
    // Nothing is changed while another process of this pipeline may be at work.
    let mut slot = Slot::read_idle(connection, &name)?;
    if let Some(gap) = slot::excess(connection, &name, config.max_retained_log)? {
        slot::drop(connection, &name)?;
        slot = floor.as_ref().map_or(Ok(None), |_| Err(gap))?;
    }
    if let Some(floor) = &floor {
        check_floor(connection, &rules, (&name, slot.as_ref()), floor)?;
    }

    let missing = publications.missing(connection, &rules.server)?;
    if let Some(name) = missing.first().filter(|_| !publications.are_ours) {
        return Err(Error::stop(format!("there is no publication {name:?} in this database"))
            .remedy("correct source.publication, or have a DBA run what `frazil check --sql` prints"));
    }
    let mut survey = Survey::take(connection, &rules, None)?;
    // Later on, the table may have changed under a document that was right, and must not stop the others.
    floor.is_none().then(|| check_usage(&survey)).transpose()?;
    // A mistyped pattern must not cost every table a new copy.
    let has_published = survey.catalog.publications.iter().any(|publication| !publication.entries.is_empty());
    (survey.tables.is_empty() && has_published).then(|| report(&survey, &rules, true)).transpose()?;
    if !missing.is_empty() && survey.followable().next().is_some() {
        publications.create(connection, &rules, pipeline, &survey)?;
    }
    if publications.is_out_of_step(&survey, &rules.server) {
        publications.synchronize(connection, &rules)?;
        survey = Survey::take(connection, &rules, None)?;
    }
    // Once there is a floor, the other tables must not wait for it.
    if let Some(table) =
        survey.followable().find(|table| floor.is_none() && !table.is_published && publications.may_add(table))
    {
        let cause = format!("{} is locked or being altered, so it cannot be published", table.schema.name);
        return Err(Error::new(ErrorKind::Retry, cause));
    }
    report(&survey, &rules, floor.is_none())?;
    if let Some(fault) = rules.server.known_fault() {
        warn!("{}; {}", fault.cause, fault.remedy);
    }
    if !publications.are_ours {
        info!("reading the publication {}, which Frazil does not change", publications.names[0].escape_debug());
    }

    // A slot that is older than a publication has log that cannot be read with it.
    if slot.take_if(|slot| slot.is_lost() || !missing.is_empty()).is_some() {
        slot::drop(connection, &name)?;
    }
    match slot {
        None => slot::create(connection, &name, &rules.server)?,
        Some(slot) if rules.server.has_failover_slots() && !slot.is_failover => {
            let mut replication = Connection::open(&config.endpoint, Mode::Replication, &CancellationToken::new())?;
            replication.query(&format!("ALTER_REPLICATION_SLOT \"{name}\" (FAILOVER true)"))?;
        }
        Some(_) => {}
    }
    Ok(Watch::new(config, rules, name, true, survey))
}

pub(crate) fn to_copy(connection: &mut Connection, config: Arc<PostgresConfig>) -> Result<Watch> {
    let rules = Rules { server: Server::read(connection)?, selection: config.selection.clone(), publications: None };
    let survey = Survey::take(connection, &rules, None)?;
    check_usage(&survey)?;
    report(&survey, &rules, true)?;
    Ok(Watch::new(config, rules, String::new(), false, survey))
}

/// `connection` must be one for replication. It gets a temporary copy of the pipeline's slot, which goes with it.
pub(crate) fn to_observe(
    connection: &mut Connection,
    config: Arc<PostgresConfig>,
    pipeline: &PipelineId,
) -> Result<Watch> {
    let server = Server::read(connection)?;
    server.check(&config.endpoint)?;
    let publications = Some(Publications::choose(connection, &config, &server, pipeline)?);
    let rules = Rules { server, selection: config.selection.clone(), publications };
    let name = slot::copy(connection, &config.slot_name(pipeline))?;
    let survey = Survey::take(connection, &rules, None)?;
    Ok(Watch::new(config, rules, name, false, survey))
}

fn check_usage(survey: &Survey) -> Result<()> {
    let misused =
        survey.tables.iter().find_map(|(name, table)| Some((name, table.as_ref().err().filter(|why| why.is_usage)?)));
    misused.map_or(Ok(()), |(name, why)| Err(why.finding.to_error().within(name).into_kind(ErrorKind::Usage)))
}

/// The tables that are left out are reported through the feed, unless there will be none.
fn report(survey: &Survey, rules: &Rules, needs_a_table: bool) -> Result<()> {
    for pattern in &survey.unmatched {
        warn!("the pattern {pattern:?} matches no table");
    }
    let has_none = needs_a_table && !survey.followable().any(|table| table.is_published);
    for name in survey.tables.keys().filter(|_| has_none || rules.publications.is_none()) {
        if let Some(Err(finding)) = survey.followed(name, rules) {
            let error = finding.to_error();
            warn!("{name} is left out: {error}; {}", error.advice().unwrap_or_default());
        }
    }
    if has_none {
        return Err(Error::stop("there is no table to follow")
            .remedy("check the database in the source URL, `--tables`, and any warnings above"));
    }
    Ok(())
}
