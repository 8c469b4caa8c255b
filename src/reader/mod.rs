//! Reads a table by merging its data files with its position deletes.

mod deletes;
mod file;

use std::sync::Arc;

use arrow_array::RecordBatch;
use frazil_connector_api::{Error, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{DataFile, SchemaRef, SnapshotRef};

pub(crate) use self::deletes::{LiveFile, SnapshotFiles};
pub(crate) use self::file::{FileRef, Projection, Rows, read_file};
use crate::lake::{Storage, Table};
use crate::resources::Workers;

/// A read of one snapshot of one table.
#[derive(Clone)]
pub struct Scan {
    storage: Storage,
    table: Table,
    workers: Workers,
    snapshot: Option<SnapshotRef>,
    schema: SchemaRef,
    columns: Option<Vec<String>>,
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
    /// The number of delete files.
    pub delete_files: u64,
    /// The size of both kinds together.
    pub bytes: u64,
}

/// The rows of these files that are not deleted, in order.
pub(crate) fn read_live(
    storage: &Storage,
    workers: &Workers,
    files: Vec<LiveFile>,
    projection: Arc<Projection>,
) -> BoxStream<'static, Result<RecordBatch>> {
    let (storage, workers) = (storage.clone(), workers.clone());
    let files = files.into_iter().filter(|live| live.deleted.len() < live.file.rows);
    let batches = futures::stream::iter(files).then(move |LiveFile { file, deleted }| {
        let (storage, workers, projection) = (storage.clone(), workers.clone(), projection.clone());
        async move { read_file(&storage, &workers, &file, &projection, Rows::Except(&deleted)).await }
    });
    batches.try_flatten().boxed()
}

impl Scan {
    /// Reads every column of the table as it is now.
    pub fn new(storage: &Storage, table: &Table) -> Self {
        let metadata = table.metadata();
        Self {
            storage: storage.clone(),
            table: table.clone(),
            workers: Workers::new(),
            snapshot: metadata.current_snapshot().cloned(),
            schema: metadata.current_schema().clone(),
            columns: None,
        }
    }

    /// Reads an earlier snapshot instead, in the schema of its time.
    pub fn snapshot(mut self, id: i64) -> Result<Self> {
        let metadata = self.table.metadata();
        let snapshot = metadata.snapshot_by_id(id).ok_or_else(|| {
            Error::stop(format!("{} has no snapshot {id}", self.table.name()))
                .remedy("`frazil tables LAKE TABLE` lists them")
        })?;
        self.schema = snapshot.schema(metadata).unwrap_or(self.schema);
        self.snapshot = Some(snapshot.clone());
        Ok(self)
    }

    /// Reads only these columns, in this order.
    #[must_use]
    pub fn columns(mut self, names: Vec<String>) -> Self {
        self.columns = Some(names);
        self
    }

    /// The schema of the batches.
    pub fn schema(&self) -> Result<arrow_schema::SchemaRef> {
        Ok(self.projection()?.arrow_schema())
    }

    /// Counts without reading any data file.
    pub async fn contents(&self) -> Result<Contents> {
        let files = self.files().await?;
        let delete_files = files.deletes.len() as u64;
        let bytes = files.data.iter().chain(&files.deletes).map(|entry| entry.file_size_in_bytes()).sum();
        let live = files.apply_deletes(&self.storage, &self.workers).await?;
        let deleted_rows = live.iter().map(|file| file.deleted.len()).sum();
        let rows = live.iter().map(|file| file.file.rows).sum::<u64>() - deleted_rows;
        Ok(Contents { rows, deleted_rows, data_files: live.len() as u64, delete_files, bytes })
    }

    /// The live rows, file by file from the oldest.
    pub async fn stream(self) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        self.stream_files(|_| true).await
    }

    /// The live rows of the data files that `wanted` accepts.
    pub(crate) async fn stream_files(
        self,
        wanted: impl Fn(&DataFile) -> bool,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let projection = Arc::new(self.projection()?);
        let mut files = self.files().await?;
        files.data.retain(|entry| wanted(entry.data_file()));
        let live = files.apply_deletes(&self.storage, &self.workers).await?;
        Ok(read_live(&self.storage, &self.workers, live, projection))
    }

    async fn files(&self) -> Result<SnapshotFiles> {
        SnapshotFiles::load(&self.storage, &self.table, self.snapshot.as_deref()).await
    }

    fn projection(&self) -> Result<Projection> {
        let all = self.schema.as_struct().fields();
        let Some(names) = &self.columns else { return Projection::new(all.to_vec()) };
        let find = |name: &String| {
            all.iter().find(|field| field.name == *name).cloned().ok_or_else(|| {
                let known: Vec<_> = all.iter().map(|field| field.name.escape_debug().to_string()).collect();
                Error::usage(format!("{} has no column {name:?}", self.table.name()))
                    .remedy(format!("choose from {}", known.join(", ")))
            })
        };
        Projection::new(names.iter().map(find).collect::<Result<_>>()?)
    }
}
