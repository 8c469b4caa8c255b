//! Turns pgoutput's messages into the events of the change model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use frazil_connector_api::{BatchBuilder, Cell, Error, ErrorKind, Event, FollowRequest, Op, Result};

use super::pgoutput::{self, Message, Relation, Value};
use super::{BATCH_BYTES, ROW_BYTES, binary, text, undecodable};
use crate::history::Review;
use crate::position::{Commit, EPOCH_MICROS, LogPosition, Lsn};
use crate::source::Attached;
use crate::table::PgTable;
use crate::wire::Fields;

/// Transactions are gathered into batches for this long before a checkpoint gets a chance to be cut.
const BOUNDARY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Decoder {
    tables: BTreeMap<u32, Followed>,
    transaction: Option<Commit>,
    review: Option<Review>,
    position: LogPosition,
    time: Option<DateTime<Utc>>,
    last_boundary: Option<(Lsn, Instant)>,
    gathered_bytes: usize,
    events: Vec<Event>,
}

struct Followed {
    table: Arc<PgTable>,
    /// The lake has the transactions whose commit record starts before this.
    after: Lsn,
    /// Whether the server's last description of the table agrees with ours. The log may describe an older shape for
    /// as long as its rows are being dropped.
    agrees: bool,
    builder: BatchBuilder,
}

fn malformed() -> Error {
    Error::bug("the server sent a pgoutput message that cannot be read")
}

impl Decoder {
    pub fn new(
        attached: &Attached,
        request: &FollowRequest,
        from: &LogPosition,
        review: Option<Review>,
    ) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for (name, resume) in &request.tables {
            let table = attached.table(name)?.clone();
            let after = resume.after.as_ref().ok_or_else(|| Error::bug(format!("{name} has no position")))?;
            let after = after.decode::<LogPosition>()?.lsn;
            tables
                .insert(table.oid, Followed { builder: BatchBuilder::new(&table.schema), table, after, agrees: false });
        }
        Ok(Self {
            tables,
            transaction: None,
            position: from.clone(),
            review,
            time: None,
            last_boundary: None,
            gathered_bytes: 0,
            events: vec![],
        })
    }

    pub fn decode(&mut self, message: &[u8]) -> Result<()> {
        match pgoutput::parse(message).ok_or_else(malformed)? {
            Message::Row { tag, oid, body } => {
                if let Some(followed) = self.wanted(oid)? {
                    followed.push(tag, body).map_err(|error| error.within(&followed.table.schema.name))?;
                    self.gathered_bytes += message.len() + ROW_BYTES;
                    if self.gathered_bytes >= BATCH_BYTES {
                        self.flush()?;
                    }
                }
            }
            Message::Begin(commit) => {
                if let Some(review) = &mut self.review {
                    review.meet(commit)?;
                }
                self.advance(commit.lsn)?;
                self.transaction = Some(commit);
            }
            Message::Commit { end_lsn } => {
                let commit = self.transaction.take().ok_or_else(malformed)?;
                self.advance(end_lsn)?;
                self.position.last_commit = Some(commit);
                self.time = self.time.max(DateTime::from_timestamp_micros(commit.time.saturating_add(EPOCH_MICROS)));
                self.mark_boundary_if_due()?;
            }
            Message::Relation(relation) => {
                if let Some(followed) = self.tables.get_mut(&relation.oid) {
                    followed.agrees = agrees(&relation, &followed.table);
                }
            }
            Message::Truncate { oids } => {
                self.flush()?;
                for oid in oids {
                    let name = self.wanted(oid)?.map(|followed| followed.table.schema.name.clone());
                    self.events.extend(name.map(Event::Truncate));
                }
            }
            Message::Aside => {}
        }
        Ok(())
    }

    /// The table, unless it is not followed or already has the open transaction.
    #[inline]
    fn wanted(&mut self, oid: u32) -> Result<Option<&mut Followed>> {
        let commit_lsn = self.transaction.ok_or_else(malformed)?.lsn;
        match self.tables.get_mut(&oid).filter(|followed| commit_lsn >= followed.after) {
            Some(Followed { agrees: false, table, .. }) => {
                let name = &table.schema.name;
                Err(Error::new(ErrorKind::Recopy(name.clone()), format!("{name} was altered in the source")))
            }
            followed => Ok(followed),
        }
    }

    /// The server has sent every transaction that commits before `sent`.
    pub fn advance(&mut self, sent: Lsn) -> Result<()> {
        if self.transaction.is_none() {
            self.position.lsn = self.position.lsn.max(sent);
            if self.review.as_mut().map_or(Ok(false), |review| review.is_passed_at(sent))? {
                self.review = None;
            }
        }
        Ok(())
    }

    pub fn received(&self) -> Lsn {
        self.review.as_ref().map_or(self.position.lsn, |review| review.sent)
    }

    /// Until then, there are no boundaries, and an acknowledgement would destroy the evidence.
    pub fn is_history_confirmed(&self) -> bool {
        self.review.is_none()
    }

    pub fn mark_boundary_if_due(&mut self) -> Result<()> {
        let is_due = |(lsn, at): (Lsn, Instant)| lsn < self.position.lsn && at.elapsed() >= BOUNDARY_INTERVAL;
        if self.transaction.is_none() && self.review.is_none() && self.last_boundary.is_none_or(is_due) {
            self.flush()?;
            self.events.push(Event::Boundary(self.position.boundary(self.time)?));
            self.last_boundary = Some((self.position.lsn, Instant::now()));
        }
        Ok(())
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn flush(&mut self) -> Result<()> {
        self.gathered_bytes = 0;
        for followed in self.tables.values_mut().filter(|followed| !followed.builder.is_empty()) {
            let name = &followed.table.schema.name;
            let batch = followed.builder.finish().map_err(|error| error.within(name))?;
            self.events.push(Event::Changes(name.clone(), batch));
        }
        Ok(())
    }
}

fn agrees(relation: &Relation, table: &PgTable) -> bool {
    let schema = &table.schema;
    let columns = || relation.columns.iter().zip(&table.columns).enumerate();
    let same_shape = (&relation.namespace, &relation.name) == (&schema.name.namespace, &schema.name.name)
        && relation.columns.len() == table.columns.len()
        && columns().all(|(index, (theirs, ours))| {
            theirs.name == schema.columns[index].name
                && (theirs.type_oid, theirs.type_modifier) == (ours.type_oid, ours.type_modifier)
        });
    let is_our_identity = columns().all(|(_, (theirs, ours))| theirs.is_identity == ours.is_identity);
    let is_our_key = columns().all(|(index, (theirs, _))| theirs.is_identity == schema.key.contains(&index));
    same_shape && (relation.replica_identity == b'f' || (!schema.key.is_empty() && (is_our_identity || is_our_key)))
}

impl Followed {
    fn push(&mut self, tag: u8, mut body: Fields<'_>) -> Result<()> {
        match (tag, body.u8().ok_or_else(malformed)?) {
            (b'I', b'N') => self.push_tuple(Op::Insert, &mut body),
            (b'D', b'K' | b'O') => self.push_tuple(Op::Delete, &mut body),
            (b'U', b'N') if !self.table.schema.key.is_empty() => self.push_tuple(Op::Update, &mut body),
            (b'U', b'K' | b'O') => self.push_update_with_old_row(body),
            _ => Err(malformed()),
        }
    }

    #[inline]
    fn push_tuple(&mut self, op: Op, fields: &mut Fields<'_>) -> Result<()> {
        pgoutput::tuple(fields, self.table.columns.len()).ok_or_else(malformed)?;
        for column in 0..self.table.columns.len() {
            self.push_value(column, pgoutput::value(fields).ok_or_else(malformed)?)?;
        }
        self.builder.end_row(op);
        Ok(())
    }

    /// The old row has the key when that changed or is stored out of line, and all values under REPLICA IDENTITY FULL.
    /// Where it has the value of an unchanged cell, the writer need not look for it.
    fn push_update_with_old_row(&mut self, mut body: Fields<'_>) -> Result<()> {
        let mut old = body;
        self.push_tuple(Op::UpdateFrom, &mut body)?;
        let columns = self.table.columns.len();
        let starts = body.u8() == Some(b'N') && pgoutput::tuple(&mut body, columns).is_some();
        pgoutput::tuple(&mut old, columns).filter(|()| starts).ok_or_else(malformed)?;
        for column in 0..columns {
            let value = match pgoutput::value(&mut body).zip(pgoutput::value(&mut old)).ok_or_else(malformed)? {
                (Value::Unchanged, old @ (Value::Text(_) | Value::Binary(_))) => old,
                (new, _) => new,
            };
            self.push_value(column, value)?;
        }
        self.builder.end_row(Op::Update);
        Ok(())
    }

    #[inline(always)]
    fn push_value(&mut self, column: usize, value: Value<'_>) -> Result<()> {
        let pg_type = self.table.columns[column].pg_type;
        let pushed = match value {
            Value::Binary(bytes) => binary::push(&mut self.builder, column, pg_type, bytes),
            Value::Text(bytes) => text::push(&mut self.builder, column, pg_type, bytes),
            Value::Null | Value::Unchanged => {
                self.builder.push(column, if value == Value::Null { Cell::Null } else { Cell::Unchanged });
                Some(())
            }
        };
        pushed.ok_or_else(|| undecodable(&self.table, column))
    }
}
