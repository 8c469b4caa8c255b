//! Writes a segment's rows to data files, and enters each file in the key index.

use std::sync::Arc;

use arrow_array::ArrayRef;
use frazil_connector_api::{ChangeBatch, Context, Result};
use iceberg::spec::{DataContentType, DataFile};

use super::fold::fold;
use super::{Segment, Target, WriteContext, unchanged};
use crate::index::{Entry, KeyHasher, Replaced, SegmentNumber};
use crate::lake::FileWriter;
use crate::mapping::Mapping;

const MAX_FILE_BYTES: u64 = 512 << 20;
const MAX_FILE_ROWS: usize = 16 << 20;
const SMALL_FILE_ROWS: usize = 32_768;

/// The data files of one segment. A file is closed when it is large, or when its index entries are many.
pub(crate) struct DataFiles {
    pub(super) context: WriteContext,
    pub(super) target: Arc<Target>,
    pub(super) mapping: Arc<Mapping>,
    pub(super) segment: SegmentNumber,
    hasher: KeyHasher,
    open: Option<(FileWriter, Vec<Entry>)>,
    closed: Vec<DataFile>,
}

impl DataFiles {
    pub fn new(context: &WriteContext, target: &Arc<Target>, mapping: &Arc<Mapping>, segment: SegmentNumber) -> Self {
        let hasher = target.index.hasher(mapping.identity_fields());
        Self {
            context: context.clone(),
            target: target.clone(),
            mapping: mapping.clone(),
            segment,
            hasher,
            open: None,
            closed: vec![],
        }
    }

    /// Appends the rows whose columns `make` returns. It is called on a worker thread.
    pub async fn write(&mut self, make: impl FnOnce() -> Result<Vec<ArrayRef>> + Send + 'static) -> Result<()> {
        let WriteContext { storage, workers, .. } = &self.context;
        let (mut file, mut entries) = match self.open.take() {
            Some(open) => open,
            None => {
                let (table, schema) = (self.target.table(), self.mapping.schema.clone());
                let bytes = self.context.row_group_bytes();
                (FileWriter::new(storage, workers, &table, DataContentType::Data, schema, bytes)?, Vec::new())
            }
        };
        let (mapping, hasher) = (self.mapping.clone(), self.hasher.clone());
        let max_entries = (self.context.bytes_per_file / 2 / size_of::<Entry>()).min(MAX_FILE_ROWS);
        let prepare = move || {
            let batch = mapping.lake_batch(make()?)?;
            // A file that is past small will probably be full, and pages that are never touched cost nothing.
            if entries.len() + batch.num_rows() > entries.capacity().max(SMALL_FILE_ROWS) {
                entries.reserve_exact(max_entries.saturating_sub(entries.len()) + 2 * batch.num_rows());
            }
            hasher.hash_rows(&mapping.identity_columns(&batch), |hash| {
                entries.push(Entry::new(hash, entries.len() as u32))
            })?;
            Ok((batch, entries))
        };
        let (batch, entries) = workers.run(prepare).await?;
        file.write(batch).await?;
        let is_full = file.written_bytes() >= MAX_FILE_BYTES || entries.len() >= max_entries;
        self.open = Some((file, entries));
        if is_full { self.close().await } else { Ok(()) }
    }

    pub async fn finish(mut self) -> Result<Vec<DataFile>> {
        self.close().await.map(|()| self.closed)
    }

    async fn close(&mut self) -> Result<()> {
        let Some((file, entries)) = self.open.take() else { return Ok(()) };
        if let Some(file) = file.finish().await? {
            self.target.index.add_file((&file).into(), self.segment, entries).await?;
            self.closed.push(file);
        }
        Ok(())
    }
}

/// `earlier` ends when the table's earlier segments are in the index. Only unchanged cells make us wait for that.
pub(super) async fn write(
    mut files: DataFiles,
    batches: Vec<ChangeBatch>,
    earlier: impl Future<Output = Result<()>>,
) -> Result<Segment> {
    let (mapping, hasher, target) = (files.mapping.clone(), files.hasher.clone(), files.target.clone());
    let fold = move || {
        let mut folded = fold(&mapping, &hasher, batches)?;
        let replaced = Replaced::new(target.index.folder(), std::mem::take(&mut folded.replaced))?;
        Ok((Arc::new(folded), replaced))
    };
    let (folded, replaced) = files.context.workers.run(fold).await?;
    if !folded.incomplete.is_empty() {
        earlier.await?;
    }
    // Taken only now, or segments that wait for an earlier one could keep it from its turn.
    let _turn = files.context.open_files.clone().acquire_owned().await.or_bug()?;

    let step = folded.rows_per_batch();
    for start in (0..folded.whole.len()).step_by(step) {
        let folded = folded.clone();
        files.write(move || folded.gather(&folded.whole[start..folded.whole.len().min(start + step)], None)).await?;
    }
    unchanged::complete(&mut files, &folded).await?;
    let number = files.segment;
    Ok(Segment { number, files: files.finish().await?, replaced })
}
