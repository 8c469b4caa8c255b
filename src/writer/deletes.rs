//! Resolves a checkpoint's replaced keys to positions, and writes them as a position delete file for each partition.

use std::sync::Arc;

use arrow_array::{Int64Array, RecordBatch, StringArray};
use frazil_connector_api::{Context, Error, Result};
use futures::{FutureExt, StreamExt, TryStreamExt};
use iceberg::spec::{DataContentType, DataFile, Struct};
use roaring::RoaringBitmap;

use super::{Changes, Target, WriteContext};
use crate::index::Deletions;
use crate::lake::{FileWriter, position_delete_schema};

const BATCH_ROWS: usize = 8192;
const CONCURRENT_FILES: usize = 4;

impl Changes {
    /// Good for a commit on the target's present version only. After a conflict, this step alone is repeated.
    pub async fn resolve(&self, context: &WriteContext, target: &Target) -> Result<(Deletions, Vec<DataFile>)> {
        let deletions = self.deletions(context, target).await?;
        let writes: Vec<_> = deletions
            .by_partition()
            .into_iter()
            .map(|(partition, files)| write(context, target, partition, files).boxed())
            .collect();
        let files: Vec<_> = futures::stream::iter(writes).buffer_unordered(CONCURRENT_FILES).try_collect().await?;
        Ok((deletions, files.into_iter().flatten().collect()))
    }

    pub(super) async fn deletions(&self, context: &WriteContext, target: &Target) -> Result<Deletions> {
        let segments = self.segments().await?;
        if self.cleared_at.is_none() {
            target.index.catch_up(&context.storage, &target.table()).await?;
        }
        let (resolver, workers) = (target.index.resolver(self.cleared_at), &context.workers);
        let mut deletions = Deletions::default();
        if self.mapping.has_key() {
            let searches = futures::stream::iter(segments).map(|segment| {
                let resolver = resolver.clone();
                workers.run(move || Ok(resolver.delete_all(segment.number, &segment.replaced)))
            });
            let mut searches = searches.buffer_unordered(workers.cores());
            while let Some(found) = searches.try_next().await? {
                deletions.extend(found);
            }
        } else {
            // Each delete must take a row that no other has taken, so the segments go one after another.
            let search = move || {
                let found_all = segments.iter().all(|s| resolver.delete_each(s.number, &s.replaced, &mut deletions));
                Ok(found_all.then_some(deletions))
            };
            deletions = workers.run(search).await?.ok_or_else(|| {
                let table = self.mapping.name();
                Error::recopy(table, format!("a change to {table} names a row that the lake lacks"))
                    .remedy("a table without a key needs all its messages, each with the whole old row; give it a key")
            })?;
        }
        Ok(deletions)
    }
}

async fn write(
    context: &WriteContext,
    target: &Target,
    partition: &Struct,
    files: Vec<(&str, &RoaringBitmap)>,
) -> Result<Option<DataFile>> {
    let schema = position_delete_schema()?;
    let arrow_schema = Arc::new(iceberg::arrow::schema_to_arrow_schema(&schema).or_bug()?);
    let (content, bytes) = (DataContentType::PositionDeletes, context.row_group_bytes());
    let mut file = FileWriter::new(&context.storage, &context.workers, &target.table(), content, schema, bytes)?
        .in_partition(partition.clone());
    for (location, rows) in files {
        let locations = StringArray::new_repeated(location, BATCH_ROWS.min(rows.len() as usize));
        let mut rows = rows.iter();
        while rows.len() > 0 {
            let positions =
                Int64Array::from_iter_values(rows.by_ref().take(BATCH_ROWS).map(i64::from).collect::<Vec<_>>());
            let columns: Vec<arrow_array::ArrayRef> =
                vec![Arc::new(locations.slice(0, positions.len())), Arc::new(positions)];
            file.write(RecordBatch::try_new(arrow_schema.clone(), columns).or_bug()?).await?;
        }
    }
    file.finish().await
}
