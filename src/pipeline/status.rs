//! What a pipeline tells of itself while it runs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use chrono::{DateTime, Utc};
use frazil_connector_api::{Error, TableName};

use super::Counts;

/// A live view of one run. Cheap to clone.
#[derive(Debug, Clone, Default)]
pub struct Status(Arc<Mutex<Report>>);

/// One run at one moment.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// The tables that are being followed, by their names in the lake.
    pub tables: BTreeMap<TableName, TableReport>,
    /// The number of the last sealed checkpoint.
    pub checkpoint: Option<u64>,
    /// How many checkpoints this run has sealed.
    pub checkpoints_sealed: u64,
    /// The source's time through which the lake is complete.
    pub complete_through: Option<DateTime<Utc>>,
    /// Changes read from the log since the last cut.
    pub pending_changes: u64,
    /// Whether the log is being read.
    pub is_following: bool,
    /// What makes the source keep its log for this pipeline, in words.
    pub holds_log: Option<String>,
}

/// One table in a [`Report`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TableReport {
    /// Its rows at the last checkpoint. With equality deletes, only a read of the table may tell.
    pub rows: Option<u64>,
    /// What this run has committed.
    pub committed: Counts,
    /// Set from the start of a copy until it is published.
    pub copy: Option<CopyProgress>,
    /// Why it has stopped, if it has. It is copied again at the next start, or on request.
    pub stopped: Option<Error>,
}

/// How far a copy is.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct CopyProgress {
    /// Rows read.
    pub rows: u64,
    /// The source's guess at the rows in all.
    pub estimated_rows: u64,
}

impl Status {
    /// The run as it is now.
    pub fn report(&self) -> Report {
        self.update(|report| report.clone())
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn update_table(&self, table: &TableName, change: impl FnOnce(&mut TableReport)) {
        self.update(|report| change(report.tables.entry(table.clone()).or_default()));
    }
}
