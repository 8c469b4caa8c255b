//! Turns pgoutput's messages into the events of the change model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use frazil_connector_api::{Event, FollowRequest, Result};

use super::pgoutput::{self, Message};
use super::roster::{Roster, Transaction};
use super::rows::malformed;
use super::{BATCH_BYTES, ROW_BYTES};
use crate::history::Review;
use crate::position::{EPOCH_MICROS, LogPosition, Lsn};
use crate::watch::Watch;

/// Transactions are gathered into batches for this long before a checkpoint gets a chance to be cut.
const BOUNDARY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Decoder {
    roster: Roster,
    transaction: Option<Transaction>,
    review: Option<Review>,
    position: LogPosition,
    time: Option<DateTime<Utc>>,
    last_boundary: Option<(Lsn, Instant)>,
    gathered_bytes: usize,
}

impl Decoder {
    pub fn new(
        watch: Arc<Watch>,
        request: &FollowRequest,
        from: LogPosition,
        review: Option<Review>,
        is_binary: bool,
    ) -> Result<Self> {
        let roster = Roster::new(watch, request, is_binary)?;
        Ok(Self {
            roster,
            transaction: None,
            position: from,
            review,
            time: None,
            last_boundary: None,
            gathered_bytes: 0,
        })
    }

    pub fn decode(&mut self, message: &[u8]) -> Result<()> {
        match pgoutput::parse(message).ok_or_else(malformed)? {
            Message::Row { tag, oid, body } => {
                self.roster.row(self.transaction.ok_or_else(malformed)?, oid, tag, body)?;
                self.gathered_bytes += message.len() + ROW_BYTES;
                if self.gathered_bytes >= BATCH_BYTES {
                    self.flush()?;
                }
            }
            Message::Begin { commit, id } => {
                if let Some(review) = &mut self.review {
                    review.meet(commit)?;
                }
                self.advance(commit.lsn)?;
                self.transaction = Some(Transaction { commit, id });
            }
            Message::Commit { end_lsn } => {
                let commit = self.transaction.take().ok_or_else(malformed)?.commit;
                self.advance(end_lsn)?;
                self.position.last_commit = Some(commit);
                self.time = self.time.max(DateTime::from_timestamp_micros(commit.time.saturating_add(EPOCH_MICROS)));
                self.mark_boundary_if_due()?;
            }
            Message::Relation(relation) => self.roster.describe(relation),
            Message::Truncate { oids } => self.roster.truncate(self.transaction.ok_or_else(malformed)?, &oids)?,
            Message::Aside => {}
        }
        Ok(())
    }

    /// The server has sent every transaction that commits before `sent`.
    pub fn advance(&mut self, sent: Lsn) -> Result<()> {
        if self.transaction.is_none() {
            self.position.lsn = self.position.lsn.max(sent);
            if self.review.as_mut().map_or(Ok(false), |review| review.is_passed_at(sent))? {
                self.review = None;
            }
            self.roster.settle(self.position.lsn)?;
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

    /// For when all that has arrived is decoded.
    pub fn idle(&mut self) -> Result<()> {
        // News of the catalog must be followed by a boundary, also when the log has not moved.
        if self.transaction.is_none() && self.roster.catch_up(self.position.lsn)? {
            self.last_boundary = None;
        }
        self.mark_boundary_if_due()
    }

    fn mark_boundary_if_due(&mut self) -> Result<()> {
        let is_due = |(lsn, at): (Lsn, Instant)| lsn < self.position.lsn && at.elapsed() >= BOUNDARY_INTERVAL;
        if self.transaction.is_none() && self.review.is_none() && self.last_boundary.is_none_or(is_due) {
            self.roster.catch_up(self.position.lsn)?;
            self.flush()?;
            self.roster.events.push(Event::Boundary(self.position.boundary(self.time)?));
            self.last_boundary = Some((self.position.lsn, Instant::now()));
        }
        Ok(())
    }

    pub fn has_events(&self) -> bool {
        !self.roster.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.roster.events)
    }

    fn flush(&mut self) -> Result<()> {
        self.gathered_bytes = 0;
        self.roster.flush()
    }
}
