//! Resolves a checkpoint's replaced keys to positions, and writes them: in format 2 as a delete file for each
//! partition, and in format 3 as a new deletion vector for each data file.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow_array::{Int64Array, RecordBatch, StringArray};
use frazil_connector_api::{Context, Error, Result};
use futures::{FutureExt, StreamExt, TryStreamExt};
use iceberg::spec::{DataContentType, DataFile, FormatVersion, Struct};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Changes, Target, WriteContext};
use crate::index::{Deleted, Deletions};
use crate::lake::{FileWriter, Superseded, Table, Vector, position_delete_schema, write_vectors};
use crate::reader::{FileRef, LiveFile, Reader};

const BATCH_ROWS: usize = 8192;
const CONCURRENT_FILES: usize = 4;

/// The position deletes of one attempt at a commit.
pub(crate) struct Resolved {
    /// Also those that equality deletes stand for, as far as the index has their rows.
    pub deletions: Deletions,
    /// Each with the id of its spec, if that is not the table's.
    pub files: Vec<(Option<i32>, DataFile)>,
    pub superseded: Option<Superseded>,
}

fn other_spec(table: &Table, file: &FileRef) -> Option<i32> {
    file.spec.as_ref().map(|spec| spec.spec_id()).filter(|id| *id != table.metadata().default_partition_spec_id())
}

impl Changes {
    /// Good for a commit on the target's present version only. After a conflict, this step alone is repeated.
    pub async fn resolve(&self, context: &WriteContext, target: &Target) -> Result<Resolved> {
        let (deletions, table) = (self.deletions(context, target).await?, target.table());
        let by_position = deletions.files().filter(|deleted| !(deleted.is_committed && self.mapping.deletes_by_key()));
        let by_position: Vec<_> = by_position.collect();
        let (files, superseded) =
            match self.mapping.origin.encoding.format_version.max(table.metadata().format_version()) {
                FormatVersion::V3 => self.write_vectors(context, &table, by_position).await?,
                _ => (write_files(context, &table, by_position).await?, None),
            };
        Ok(Resolved { deletions, files, superseded })
    }

    /// A data file may have one vector, which has all of its deletes. So each takes the place of the one before.
    async fn write_vectors(
        &self,
        context: &WriteContext,
        table: &Table,
        deletions: Vec<Deleted<'_>>,
    ) -> Result<(Vec<(Option<i32>, DataFile)>, Option<Superseded>)> {
        let (mut vectors, mut superseded) = (BTreeMap::new(), None::<Superseded>);
        let is_position = |file: &DataFile| file.content_type() == DataContentType::PositionDeletes;
        let renewed: HashSet<_> =
            deletions.iter().filter(|d| d.is_committed).map(|d| d.file.location.to_string()).collect();
        if table.metadata().format_version() < FormatVersion::V3 && self.cleared_at.is_none() {
            // The move to format 3 leaves no position delete file, so that no reader has to weigh one against a vector.
            let reader = Reader::new(&context.storage, &context.workers, table);
            let mut files = reader.files(table.metadata().current_snapshot().map(AsRef::as_ref)).await?;
            files.deletes.retain(|delete| is_position(&delete.file));
            let live = reader.apply_deletes(files).await?.into_iter().filter(|live| !live.deleted.is_empty());
            vectors.extend(live.map(|live| (live.file.location.clone(), live)));
            superseded = Some(Box::new(is_position));
        } else if !renewed.is_empty() {
            let is_renewed =
                move |file: &DataFile| file.referenced_data_file().is_some_and(|data| renewed.contains(&data));
            superseded = Some(Box::new(move |file| is_position(file) && is_renewed(file)));
        }
        for Deleted { file, rows, earlier, .. } in deletions {
            vectors.insert(file.location.clone(), LiveFile { file: file.clone(), deleted: rows | earlier });
        }

        let specs: Vec<_> = vectors.values().map(|live| other_spec(table, &live.file)).collect();
        let vectors = vectors.into_values().map(|LiveFile { file, deleted }| Vector {
            data_file: file.location.to_string(),
            partition: Arc::unwrap_or_clone(file.partition),
            rows: deleted,
        });
        let files = write_vectors(&context.storage, table, vectors.collect()).await?;
        Ok((specs.into_iter().zip(files).collect(), superseded))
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

async fn write_files(
    context: &WriteContext,
    table: &Table,
    deletions: Vec<Deleted<'_>>,
) -> Result<Vec<(Option<i32>, DataFile)>> {
    let in_order = deletions.into_iter().sorted_by_key(|deleted| &deleted.file.location);
    let by_partition = in_order
        .map(|d| ((other_spec(table, d.file), &*d.file.partition), (&*d.file.location, d.rows)))
        .into_group_map();
    let writes = by_partition.into_iter().map(|((spec, partition), files)| {
        write_file(context, table, partition, files).map(move |file| Ok(file?.map(|file| (spec, file)))).boxed()
    });
    let writes = futures::stream::iter(writes.collect::<Vec<_>>()).buffer_unordered(CONCURRENT_FILES);
    writes.try_filter_map(futures::future::ok).try_collect().await
}

async fn write_file(
    context: &WriteContext,
    table: &Table,
    partition: &Struct,
    files: Vec<(&str, &RoaringBitmap)>,
) -> Result<Option<DataFile>> {
    let schema = position_delete_schema()?;
    let arrow_schema = Arc::new(iceberg::arrow::schema_to_arrow_schema(&schema).or_bug()?);
    let (content, bytes) = (DataContentType::PositionDeletes, context.row_group_bytes());
    let mut file = FileWriter::new(&context.storage, &context.workers, table, content, schema, bytes)?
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
