//! A snapshot's files, and which rows of each are deleted.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use frazil_connector_api::{Error, Result};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{DataContentType, DataFileFormat, ManifestEntry, Snapshot};
use roaring::RoaringBitmap;

use super::{FileRef, Projection, Rows, read_file};
use crate::lake::{Storage, Table, live_entries, position_delete_schema};
use crate::resources::Workers;

#[derive(Default)]
pub(crate) struct SnapshotFiles {
    pub data: Vec<ManifestEntry>,
    pub deletes: Vec<ManifestEntry>,
}

#[derive(Clone)]
pub(crate) struct LiveFile {
    pub file: FileRef,
    pub deleted: RoaringBitmap,
}

impl SnapshotFiles {
    /// Refuses a snapshot with any file that we would misread.
    pub async fn load(storage: &Storage, table: &Table, snapshot: Option<&Snapshot>) -> Result<Self> {
        let mut files = Self::default();
        let Some(snapshot) = snapshot else { return Ok(files) };
        for entry in live_entries(storage, table.metadata(), snapshot).await? {
            let unsupported = |what: &str| {
                Err(Error::stop(format!(
                    "{} has {what}, which Frazil does not read: {}",
                    table.name(),
                    entry.file_path()
                ))
                .remedy("have the engine that wrote it rewrite the table as Parquet data files"))
            };
            match (entry.content_type(), entry.file_format()) {
                (DataContentType::EqualityDeletes, _) => return unsupported("equality deletes"),
                (_, DataFileFormat::Puffin) => return unsupported("deletion vectors"),
                (_, DataFileFormat::Avro | DataFileFormat::Orc) => return unsupported("Avro or ORC files"),
                _ if entry.record_count() > u64::from(u32::MAX) => return unsupported("a file of over 2^32 rows"),
                (DataContentType::Data, _) => files.data.push(entry),
                (DataContentType::PositionDeletes, _) => files.deletes.push(entry),
            }
        }
        Ok(files)
    }

    /// Reads the delete files. Returns each data file, in order, with the rows that they delete.
    pub async fn apply_deletes(self, storage: &Storage, workers: &Workers) -> Result<Vec<LiveFile>> {
        let places: HashMap<_, _> = self.data.iter().enumerate().map(|(at, entry)| (entry.file_path(), at)).collect();
        let mut deleted = vec![RoaringBitmap::new(); self.data.len()];
        let projection = Arc::new(Projection::new(position_delete_schema()?.as_struct().fields().to_vec())?);
        let mut reads = futures::stream::iter(self.deletes)
            .map(|entry| read_positions(storage, workers, entry, projection.clone()))
            .buffer_unordered(workers.cores() * 2);
        while let Some((sequence_number, positions)) = reads.try_next().await? {
            for (path, rows) in positions {
                // A position delete applies to data that is no newer than it.
                if let Some(&at) =
                    places.get(path.as_str()).filter(|&&at| self.data[at].sequence_number <= sequence_number)
                {
                    deleted[at] |= rows;
                }
            }
        }
        let live = self.data.iter().zip(deleted).map(|(entry, mut deleted)| {
            deleted.remove_range(entry.record_count() as u32..);
            LiveFile { file: entry.data_file().into(), deleted }
        });
        Ok(live.collect())
    }
}

async fn read_positions(
    storage: &Storage,
    workers: &Workers,
    entry: ManifestEntry,
    projection: Arc<Projection>,
) -> Result<(Option<i64>, HashMap<String, RoaringBitmap>)> {
    let mut positions = HashMap::<String, RoaringBitmap>::new();
    let mut batches = read_file(storage, workers, &entry.data_file().into(), &projection, Rows::All).await?;
    while let Some(batch) = batches.try_next().await? {
        let gather = move || {
            let (paths, rows) = (batch.column(0).as_string::<i32>(), batch.column(1).as_primitive::<Int64Type>());
            let mut start = 0;
            while start < batch.num_rows() {
                let path = paths.value(start);
                let end = (start..batch.num_rows()).find(|&at| paths.value(at) != path).unwrap_or(batch.num_rows());
                let run = rows.values()[start..end].iter().filter_map(|&row| u32::try_from(row).ok());
                positions.entry(path.to_owned()).or_default().extend(run);
                start = end;
            }
            Ok(positions)
        };
        positions = workers.run(gather).await?;
    }
    Ok((entry.sequence_number, positions))
}
