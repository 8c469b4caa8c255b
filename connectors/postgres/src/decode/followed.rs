//! One table of the stream: its schema, the rows gathered for it, and how it takes a new reading of the catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use frazil_connector_api::{BatchBuilder, Event, Flaw, Mark, Op, Place, Result, TableSchema};

use super::rows::{Layout, Rows};
use super::{Form, Relation, array};
use crate::lineage::Lineage;
use crate::position::{Commit, EPOCH_MICROS, Lsn};
use crate::table::PgTable;
use crate::wire::Fields;

/// A snapshot at a transaction's commit record has the two places before this one.
const FIRST_PLACE: u64 = 2;

pub(super) struct Followed {
    pub schema: Arc<TableSchema>,
    pub lineage: Lineage,
    /// The last reading of it, and that survey's number. Absent if it was gone before we started.
    pub table: Option<Arc<PgTable>>,
    pub survey: u64,
    /// Transactions whose commit record starts before this are of no use.
    pub after: Lsn,
    /// From here on, the log has no older shape of it.
    pub settles_at: Option<Lsn>,
    /// It has been dropped or renamed by here.
    pub leaves_at: Option<Lsn>,
    /// The log has had a label that its enum no longer has: one that was added and renamed between two surveys.
    pub has_lost_label: bool,
    pub builder: BatchBuilder,
    pub next: Place,
}

impl Followed {
    pub fn new(schema: Arc<TableSchema>, lineage: Lineage, after: Lsn) -> Self {
        let (builder, next) = (BatchBuilder::new(&schema), Place::default());
        Self {
            schema,
            lineage,
            table: None,
            survey: 0,
            after,
            settles_at: None,
            leaves_at: None,
            has_lost_label: false,
            builder,
            next,
        }
    }

    /// Every table under whose name its changes may come.
    pub fn oids(&self) -> impl Iterator<Item = u32> {
        self.lineage.now.parts.iter().map(|part| part.oid).chain([self.lineage.now.oid])
    }

    /// The mark of its next row.
    #[inline]
    pub fn mark(&mut self, commit: Commit) -> Mark {
        if self.next.0 != commit.lsn.0 {
            self.next = Place(commit.lsn.0, FIRST_PLACE);
        }
        Mark { place: self.next, time: Some(commit.time.saturating_add(EPOCH_MICROS)) }
    }

    #[inline]
    pub fn push(&mut self, commit: Commit, layout: &Layout, tag: u8, body: Fields<'_>) -> Result<()> {
        let mark = self.mark(commit);
        self.builder.mark(mark);
        let rows = Rows { schema: &self.schema, layout, builder: &mut self.builder }.push(tag, body);
        self.next = self.next.plus(rows.map_err(|error| error.within(&self.schema.name))?);
        Ok(())
    }

    pub fn truncate(&mut self, commit: Commit, events: &mut Vec<Event>) -> Result<()> {
        self.flush(events)?;
        events.push(Event::Truncate(self.schema.name.clone(), self.mark(commit)));
        self.next = self.next.plus(1);
        Ok(())
    }

    pub fn flush(&mut self, events: &mut Vec<Event>) -> Result<()> {
        if !self.builder.is_empty() {
            let batch = self.builder.finish().map_err(|error| error.within(&self.schema.name))?;
            // A new label is a new shape, so there is no need to look once that has settled.
            let enums = self.table.iter().filter(|_| self.lineage.since.is_some()).flat_map(|table| &table.labels);
            for (column, labels) in enums {
                let column = batch.rows.column(*column);
                let values = column.as_list_opt::<i32>().map_or(column, |lists| lists.values());
                let mut values = values.as_string_opt::<i32>().into_iter().flatten().flatten();
                self.has_lost_label |= values.any(|value| !labels.contains(value));
            }
            events.push(Event::Changes(self.schema.name.clone(), batch));
        }
        Ok(())
    }

    /// How to read the tuples that follow that description. `None` unless that is certain.
    pub fn layout(&self, relation: &Relation) -> Option<Layout> {
        let Lineage { now, since } = &self.lineage;
        let since = since.as_ref().unwrap_or(&now.shape);
        let part = now.part(relation.oid);
        let numbers = now.shape.resolve(since, relation, part.is_some_and(|part| part.is_reordered))?;

        // Under its root's name, a partition's rows have the partition's identity, which the log does not describe.
        let identity: BTreeSet<_> =
            numbers.iter().zip(&relation.columns).filter(|(_, c)| c.is_identity).map(|(n, _)| n).collect();
        let is_identity = |numbers: &Vec<i16>| identity == numbers.iter().collect();
        let has_key = !now.key.is_empty() && now.key.iter().all(|number| identity.contains(number));
        let names_old_rows = relation.replica_identity == b'f'
            || (has_key && relation.oid != now.oid)
            || (has_key && [&now.key, &now.shape.identity, &since.identity].into_iter().any(is_identity));
        if !(names_old_rows || now.only_inserts || part.is_none()) {
            return None;
        }

        let stored: Vec<_> = stored(&self.lineage).collect();
        let target =
            |number: &i16| stored.iter().find(|(own, ..)| own == number).map(|&(_, column, form)| (column, form));
        let absent = stored.iter().filter(|(number, ..)| !numbers.contains(number));
        let absent = absent.map(|&(number, column, form)| Some((column, form, default(self.table.as_ref()?, number)?)));
        Some(Layout { targets: numbers.iter().map(target).collect(), absent: absent.collect::<Option<_>>()? })
    }

    /// Takes a reading of the catalog at `lsn`, from which [`PgTable::break_since`] found no break. Returns the reason
    /// if it needs a copy all the same.
    pub fn evolve(&mut self, table: &PgTable, lsn: Lsn, events: &mut Vec<Event>) -> Result<Option<String>> {
        self.flush(events)?;
        let before = std::mem::replace(&mut self.lineage.now, table.facts.clone()).shape;
        let mut absent = Vec::new();
        for (number, column, form) in stored(&self.lineage) {
            let is_added = number > before.slots;
            let Some(text) = (if is_added { default(table, number) } else { Some(None) }) else {
                return Ok(Some("its partitions have different defaults for a new column".into()));
            };
            absent.push((column, form, text));
        }
        let has_defaults = absent.iter().any(|(.., text)| text.is_some());
        self.builder = BatchBuilder::new(&table.schema);
        let layout = Layout { targets: Vec::new(), absent };
        Rows { schema: &table.schema, layout: &layout, builder: &mut self.builder }.end_row(Op::Insert)?;
        let defaults = self.builder.finish()?;
        if defaults.bad_cells.iter().any(|cell| cell.flaw == Flaw::Unrepresentable) {
            return Ok(Some("a new column has a default that its type in the lake cannot hold".into()));
        }

        if before != table.facts.shape {
            self.lineage.since.get_or_insert(before);
            self.settles_at = Some(lsn);
        }
        self.schema = Arc::new(TableSchema { lineage: self.lineage.to_text()?, ..TableSchema::clone(&table.schema) });
        events.push(Event::Schema { schema: self.schema.clone(), defaults: has_defaults.then_some(defaults.rows) });
        Ok(None)
    }

    /// Forgets the older shapes.
    pub fn settle(&mut self, events: &mut Vec<Event>) -> Result<()> {
        self.flush(events)?;
        (self.lineage.since, self.settles_at) = (None, None);
        self.schema = Arc::new(TableSchema { lineage: self.lineage.to_text()?, ..TableSchema::clone(&self.schema) });
        events.push(Event::Schema { schema: self.schema.clone(), defaults: None });
        Ok(())
    }
}

/// Each column of the schema: its number, its index and its form.
fn stored(lineage: &Lineage) -> impl Iterator<Item = (i16, usize, Form)> {
    let stored = lineage.now.shape.columns.iter().filter_map(|column| Some((column.number, column.form?)));
    stored.enumerate().map(|(index, (number, form))| (number, index, form))
}

/// The text of what the rows from before that column show in it, or `Some(None)` for NULL. `None` if they differ.
fn default(table: &PgTable, number: i16) -> Option<Option<Vec<u8>>> {
    let Some(texts) = table.defaults.get(&number) else { return Some(None) };
    let text = texts.first().filter(|_| texts.len() == 1)?;
    // There is one element, so nothing is a delimiter.
    Some(array::elements(text.as_bytes(), 0)?.pop()?.map(|text| text.into_owned()))
}
