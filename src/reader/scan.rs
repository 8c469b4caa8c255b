//! The rows of one snapshot.

use arrow_array::RecordBatch;
use chrono::{DateTime, Utc};
use frazil_connector_api::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::SnapshotRef;

use super::request::{Request, Wish};
use super::{LiveFile, Reader, Reads, Rows, travel};
use crate::lake::{Lake, Storage, Table, own_bytes};

/// A read of one snapshot of one table.
#[derive(Clone)]
pub struct Scan {
    reader: Reader,
    snapshot: Option<SnapshotRef>,
    wish: Wish,
    keeps_order: bool,
}

/// What a snapshot holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// Rows that a scan returns.
    pub rows: u64,
    /// Rows that are still in data files, but deleted.
    pub deleted_rows: u64,
    /// The number of data files.
    pub data_files: u64,
    /// The number of delete files and deletion vectors.
    pub delete_files: u64,
    /// The size of both kinds together.
    pub bytes: u64,
}

impl Scan {
    /// Reads every column of the table as it is now.
    pub fn new(storage: &Storage, table: &Table) -> Self {
        let snapshot = table.metadata().current_snapshot().cloned();
        Self { reader: Reader::alone(storage, table), snapshot, wish: Wish::new(table), keeps_order: true }
    }

    /// Reads the snapshot that a checkpoint of the table's pipeline lists. Each of its tables then shows the same cut
    /// of the source. Fails if that checkpoint is not sealed, has expired, or does not include the table.
    pub async fn of_checkpoint(lake: &Lake, table: &Table, checkpoint: u64) -> Result<Self> {
        let (table, id) = travel::at_checkpoint(lake, table, checkpoint).await?;
        Self::new(lake.storage(), &table).snapshot(id)
    }

    /// Reads an earlier snapshot instead, in the schema of its time.
    pub fn snapshot(mut self, id: i64) -> Result<Self> {
        let snapshot = travel::by_id(&self.reader.table, id)?;
        self.wish.schema = travel::schema_of(&self.reader.table, &snapshot);
        self.snapshot = Some(snapshot);
        Ok(self)
    }

    /// Reads the snapshot that was current at that time, by the clock of whoever committed it.
    pub fn as_of(self, time: DateTime<Utc>) -> Result<Self> {
        let id = travel::at_time(&self.reader.table, time)?;
        self.snapshot(id)
    }

    /// Reads only these columns, in this order. Beside the table's own, there are `_row_id`,
    /// `_last_updated_sequence_number`, `_file` and `_pos`.
    #[must_use]
    pub fn columns(mut self, names: Vec<String>) -> Self {
        self.wish.columns = Some(names);
        self
    }

    /// Reads only the rows for which this SQL condition is true.
    #[must_use]
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.wish.filter = Some(condition.into());
        self
    }

    /// Yields batches as they are ready, which is faster where row groups are too large to decode ahead.
    #[must_use]
    pub fn in_any_order(mut self) -> Self {
        self.keeps_order = false;
        self
    }

    /// Uses about this much memory at most, in place of 512 MiB.
    #[must_use]
    pub fn memory(mut self, bytes: usize) -> Self {
        self.reader.memory_bytes = bytes;
        self
    }

    /// The schema of the batches. Fails if the columns or the filter do not fit the table.
    pub fn schema(&self) -> Result<arrow_schema::SchemaRef> {
        Ok(self.request()?.schema.clone())
    }

    /// What this scan and its clones have read so far.
    pub fn reads(&self) -> Reads {
        self.reader.count(|reads| *reads)
    }

    /// Counts the whole snapshot. Of its data files, only the keys that equality deletes need are read.
    pub async fn contents(&self) -> Result<Contents> {
        let files = self.reader.files(self.snapshot.as_deref()).await?;
        let delete_files = files.deletes.len() as u64;
        let bytes = files.data.iter().chain(&files.deletes).map(|listed| own_bytes(&listed.file)).sum();
        let live = self.reader.apply_deletes(files).await?;
        let deleted_rows = live.iter().map(|file| file.deleted.len()).sum();
        let rows = live.iter().map(|file| file.file.rows).sum::<u64>() - deleted_rows;
        Ok(Contents { rows, deleted_rows, data_files: live.len() as u64, delete_files, bytes })
    }

    /// The live rows, file by file from the oldest. It must be polled within a Tokio runtime.
    pub async fn stream(self) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (request, reader) = (self.request()?, &self.reader);
        let files = reader.matching_files(self.snapshot.as_deref(), request.filter.as_deref()).await?;
        let files = reader.live_files(files, request.filter.clone()).await?;
        let files = files.try_filter_map(async |LiveFile { file, deleted }| {
            Ok((deleted.len() < file.rows).then_some((file, Rows::Except(deleted))))
        });
        Ok(reader.read(files.boxed(), request, self.keeps_order))
    }

    fn request(&self) -> Result<std::sync::Arc<Request>> {
        let table = &self.reader.table;
        Request::new(table, self.wish.fields(table)?, self.wish.bind_filter(table)?)
    }
}
