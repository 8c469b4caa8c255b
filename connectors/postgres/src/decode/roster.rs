//! The tables of the stream: which there are, as the catalog changes, and to which of them each row goes.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{Error, ErrorKind, Event, Finding, FollowRequest, Result, TableName};
use tracing::warn;

use super::followed::Followed;
use super::rows::{Layout, malformed};
use super::{Form, Relation, UNDESCRIBED};
use crate::lineage::Lineage;
use crate::position::{Commit, LogPosition, Lsn};
use crate::table::PgTable;
use crate::watch::{Numbered, Watch};
use crate::wire::Fields;

#[derive(Clone, Copy)]
pub(super) struct Transaction {
    pub commit: Commit,
    pub id: u32,
}

/// The log's last description of a table, and what we have made of it.
struct Route {
    relation: Relation,
    /// The table that was described right after it. If this one is published by its root, that is the partition.
    next: Option<u32>,
    way: Way,
}

enum Way {
    Undecided,
    /// Nowhere, for the transactions that commit before this.
    Nowhere(Lsn),
    To(usize, Layout),
}

pub(super) struct Roster {
    pub events: Vec<Event>,
    watch: Arc<Watch>,
    is_binary: bool,
    /// A place is used again when its table has left.
    tables: Vec<Option<Followed>>,
    places: BTreeMap<TableName, usize>,
    routes: BTreeMap<u32, Route>,
    /// What was last said of each selected table that is not followed.
    left_out: BTreeMap<TableName, Box<Finding>>,
    /// Why a table that is not on the roster at the moment was taken off it.
    reasons: BTreeMap<TableName, String>,
    /// The number of the last survey of all tables that was taken up, and the highest of any survey.
    surveys: (u64, u64),
    /// The table that the last message described, if it was such a message.
    described: Option<u32>,
    /// No table settles or leaves before this.
    next_due: Lsn,
}

const NEVER: Lsn = Lsn(u64::MAX);

impl Roster {
    pub fn new(watch: Arc<Watch>, request: &FollowRequest, is_binary: bool) -> Result<Self> {
        let (tables, places, routes, left_out, reasons) = Default::default();
        let (events, surveys, next_due) = (Vec::new(), (0, 0), NEVER);
        let mut roster = Self {
            events,
            watch,
            is_binary,
            tables,
            places,
            routes,
            left_out,
            reasons,
            surveys,
            described: None,
            next_due,
        };
        for (name, resume) in &request.tables {
            let after = resume.after.as_ref().ok_or_else(|| Error::bug(format!("{name} has no position")))?;
            match Lineage::of(&resume.schema) {
                Some(lineage) => {
                    roster.insert(Followed::new(resume.schema.clone(), lineage, after.decode::<LogPosition>()?.lsn))
                }
                None => drop(roster.reasons.insert(name.clone(), UNDESCRIBED.into())),
            }
        }
        roster.take_up(&roster.watch.latest()?)?;
        Ok(roster)
    }

    pub fn describe(&mut self, relation: Relation) {
        if let Some(route) = self.described.replace(relation.oid).and_then(|oid| self.routes.get_mut(&oid)) {
            route.next = Some(relation.oid);
        }
        self.routes.insert(relation.oid, Route { relation, next: None, way: Way::Undecided });
    }

    #[inline]
    pub fn row(&mut self, transaction: Transaction, oid: u32, tag: u8, body: Fields<'_>) -> Result<()> {
        self.described = None;
        loop {
            match &self.routes.get(&oid).ok_or_else(malformed)?.way {
                Way::To(place, layout) => {
                    return self.tables[*place].as_mut().ok_or_else(malformed)?.push(
                        transaction.commit,
                        layout,
                        tag,
                        body,
                    );
                }
                Way::Nowhere(until) if transaction.commit.lsn < *until => return Ok(()),
                _ => self.decide(transaction, oid)?,
            }
        }
    }

    pub fn truncate(&mut self, transaction: Transaction, oids: &[u32]) -> Result<()> {
        self.described = None;
        for oid in oids {
            self.routes.entry(*oid).and_modify(|route| route.next = None);
            self.decide(transaction, *oid)?;
        }
        let mut places: Vec<_> = oids.iter().filter_map(|oid| self.owner(*oid, transaction).ok()).collect();
        places.sort_unstable();
        places.dedup();
        for place in places {
            let Some(followed) = &mut self.tables[place] else { continue };
            let facts = &followed.lineage.now;
            if oids.contains(&facts.oid) || facts.parts.iter().all(|part| oids.contains(&part.oid)) {
                followed.truncate(transaction.commit, &mut self.events)?;
            } else {
                self.start_over(place, "a partition was truncated")?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        for place in 0..self.tables.len() {
            let Some(followed) = &mut self.tables[place] else { continue };
            followed.flush(&mut self.events)?;
            if followed.has_lost_label {
                self.start_over(place, "a label of one of its enums was renamed")?;
            }
        }
        Ok(())
    }

    /// Takes up what the watch has found. True if there was anything to tell.
    pub fn catch_up(&mut self, position: Lsn) -> Result<bool> {
        let (latest, told) = (self.watch.latest()?, self.events.len());
        if latest.0 > self.surveys.0 {
            self.take_up(&latest)?;
        }
        self.settle(position).map(|()| self.events.len() > told)
    }

    /// Every transaction before `position` has been read.
    #[inline]
    pub fn settle(&mut self, position: Lsn) -> Result<()> {
        if position < self.next_due {
            return Ok(());
        }
        for place in 0..self.tables.len() {
            match &mut self.tables[place] {
                Some(followed) if followed.leaves_at.is_some_and(|lsn| lsn <= position) => self.see_off(place)?,
                Some(followed) if followed.settles_at.is_some_and(|lsn| lsn <= position) => {
                    followed.settle(&mut self.events)?
                }
                _ => {}
            }
        }
        let due = self.tables.iter().flatten().flat_map(|followed| [followed.leaves_at, followed.settles_at]);
        self.next_due = due.flatten().min().unwrap_or(NEVER);
        Ok(())
    }

    /// The table that takes that transaction's rows of `oid`, or else from where one will. After a rename there are two.
    fn owner(&self, oid: u32, transaction: Transaction) -> Result<usize, Lsn> {
        let tables = self.tables.iter().enumerate().filter_map(|(place, followed)| Some((place, followed.as_ref()?)));
        let owners = tables.filter(|(_, followed)| followed.oids().any(|own| own == oid));
        match owners.min_by_key(|(_, followed)| followed.after) {
            Some((place, followed)) if followed.after <= transaction.commit.lsn => Ok(place),
            later => Err(later.map_or(NEVER, |(_, followed)| followed.after)),
        }
    }

    /// The log describes a table anew after any DDL, so this is the moment to look at the catalog.
    #[cold]
    fn decide(&mut self, transaction: Transaction, oid: u32) -> Result<()> {
        let owner = self.owner(oid, transaction);
        if owner.is_ok() || owner == Err(NEVER) {
            let root =
                owner.ok().and_then(|place| self.tables[place].as_ref()).map_or(oid, |owner| owner.lineage.now.oid);
            let survey = self.watch.seeing(transaction.id, root)?;
            if survey.0 > self.surveys.0 {
                self.take_up(&survey)?;
            }
        }
        let way = loop {
            let place = match self.owner(oid, transaction) {
                Ok(place) => place,
                Err(until) => break Way::Nowhere(until),
            };
            let Route { relation, next, .. } = self.routes.get(&oid).ok_or_else(malformed)?;
            let followed = self.tables[place].as_ref().ok_or_else(malformed)?;
            let name = &followed.schema.name;
            let is_renamed = oid == followed.lineage.now.oid
                && (&relation.namespace, &relation.name) != (&name.namespace, &name.name);
            let is_part = |oid| followed.lineage.now.part(oid).is_some();
            let is_of_lost_partition = !is_part(oid) && next.is_some_and(|leaf| !is_part(leaf));
            match (followed.layout(relation), followed.leaves_at.is_some()) {
                (_, true) if is_renamed => self.see_off(place)?,
                (_, false) if is_of_lost_partition => self.start_over(place, "a partition was detached or dropped")?,
                (Some(layout), _) => break Way::To(place, layout),
                (None, true) => {
                    warn!("{name} was altered before it was dropped or renamed; the lake has it as it was before that");
                    self.see_off(place)?;
                }
                (None, false) => self.start_over(place, "the log does not show for certain how it was altered")?,
            }
        };
        self.routes.entry(oid).and_modify(|route| (route.way, route.next) = (way, None));
        Ok(())
    }

    fn take_up(&mut self, (number, survey): &Numbered) -> Result<()> {
        let is_covered = |followed: &&Followed| survey.family_of.is_none_or(|oid| oid == followed.lineage.now.oid);
        let known = self.tables.iter().flatten().filter(is_covered).map(|followed| &followed.schema.name);
        let unfollowed = self.left_out.keys().chain(self.reasons.keys()).filter(|_| survey.family_of.is_none());
        let names: std::collections::BTreeSet<_> =
            known.chain(unfollowed).chain(survey.tables.keys()).cloned().collect();
        // What a later survey has said of a table that is not on the roster would be undone by this one.
        let is_newest = *number >= self.surveys.1;
        for name in names {
            let place = self.places.get(&name).copied();
            let followed = place.and_then(|place| self.tables[place].as_mut());
            if followed.as_ref().map_or(!is_newest, |followed| followed.survey > *number) {
                continue;
            }
            match (survey.followed(&name, &self.watch.rules), followed) {
                (Some(Ok(table)), _) => self.adopt(place, table, *number, survey.lsn)?,
                (Some(Err(finding)), _) => {
                    place.inspect(|place| drop(self.remove(*place)));
                    if self.left_out.get(&name) != Some(&finding) {
                        self.events.push(Event::LeftOut(name.clone(), finding.to_error()));
                        self.left_out.insert(name, finding);
                    }
                }
                (None, Some(followed)) => {
                    followed.survey = *number;
                    self.next_due = self.next_due.min(*followed.leaves_at.get_or_insert(survey.lsn));
                }
                (None, None) => {
                    self.left_out.remove(&name);
                    self.reasons.remove(&name);
                    self.events.push(Event::Gone(name));
                }
            }
        }
        self.surveys = (if survey.family_of.is_none() { *number } else { self.surveys.0 }, self.surveys.1.max(*number));
        Ok(())
    }

    fn adopt(&mut self, place: Option<usize>, table: &Arc<PgTable>, survey: u64, lsn: Lsn) -> Result<()> {
        let name = &table.schema.name;
        if self.is_binary && table.facts.shape.forms().any(Form::needs_text) {
            let cause = format!("{name} has a column that can be read only as text, so the log is opened anew");
            return Err(Error::new(ErrorKind::Retry, cause));
        }
        // Once in each run, and when there is something new to say.
        let said = place.and_then(|place| self.tables[place].as_ref()?.table.as_ref()).map(|known| known.warnings());
        for warning in table.warnings().iter().filter(|warning| !said.iter().flatten().any(|said| said == *warning)) {
            warn!("{name}: {}", warning.cause);
        }
        let mut reason = self.reasons.remove(name);
        if let Some(mut followed) = place.and_then(|place| self.tables[place].take()) {
            let is_changed = followed.lineage.now != table.facts;
            if is_changed {
                self.reroute(followed.oids());
                reason = match table.break_since(&followed.lineage.now, |oid| self.watch.is_empty(oid)) {
                    None => followed.evolve(table, lsn, &mut self.events)?,
                    reason => reason,
                };
            }
            if reason.is_none() {
                (followed.table, followed.survey, followed.leaves_at) = (Some(table.clone()), survey, None);
                if followed.lineage.since.is_some() {
                    self.next_due = self.next_due.min(*followed.settles_at.get_or_insert(lsn));
                }
                self.reroute(followed.oids().filter(|_| is_changed));
                self.tables[self.places[name]] = Some(followed);
                return Ok(());
            }
        }
        self.left_out.remove(name);
        self.events.push(Event::Copy { schema: table.schema.clone(), reason });
        let followed = Followed::new(table.schema.clone(), Lineage { now: table.facts.clone(), since: None }, lsn);
        self.insert(Followed { table: Some(table.clone()), survey, ..followed });
        Ok(())
    }

    /// Has the table copied again, as it is now.
    fn start_over(&mut self, place: usize, reason: &str) -> Result<()> {
        let Some(followed) = self.remove(place) else { return Ok(()) };
        self.reasons.insert(followed.schema.name.clone(), reason.into());
        self.take_up(&self.watch.survey(None)?)
    }

    fn see_off(&mut self, place: usize) -> Result<()> {
        let Some(mut followed) = self.remove(place) else { return Ok(()) };
        followed.flush(&mut self.events)?;
        self.events.push(Event::Gone(followed.schema.name.clone()));
        Ok(())
    }

    fn insert(&mut self, followed: Followed) {
        self.reroute(followed.oids());
        let place = self.tables.iter().position(Option::is_none).unwrap_or(self.tables.len());
        self.tables.resize_with(self.tables.len().max(place + 1), || None);
        self.places.insert(followed.schema.name.clone(), place);
        self.tables[place] = Some(followed);
    }

    fn remove(&mut self, place: usize) -> Option<Followed> {
        let followed = self.tables[place].take()?;
        self.places.remove(&followed.schema.name);
        self.reroute(followed.oids());
        Some(followed)
    }

    fn reroute(&mut self, oids: impl Iterator<Item = u32>) {
        for oid in oids {
            self.routes.entry(oid).and_modify(|route| route.way = Way::Undecided);
        }
    }
}
