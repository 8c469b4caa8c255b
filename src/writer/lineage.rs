//! Finds the ids that updated rows keep in format 3.
//!
//! A row's id is in its file, or follows from the file's first id and its position. A row that was never committed has
//! none yet, and gets one with its commit. No compaction changes an id, so unlike a position it can be looked up early.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use frazil_connector_api::Result;
use futures::{StreamExt, TryStreamExt};

use super::fold::Row;
use super::{Segment, WriteContext};
use crate::index::{Resolver, SegmentNumber};
use crate::lake::lineage_fields;
use crate::reader::{FileRef, KeyHash, Projection, Rows, read_file};

/// `heirs` are rows of `segment` with the hashes of the keys that they had, ascending. `earlier` has the segments of
/// its checkpoint before it. Returns those whose stored row has an id.
pub(super) async fn find(
    context: &WriteContext,
    resolver: Resolver,
    (earlier, segment): (Vec<Arc<Segment>>, SegmentNumber),
    heirs: Vec<(KeyHash, Row)>,
) -> Result<Vec<(Row, i64)>> {
    let locate = move || {
        // The index still has a row that this checkpoint has deleted, or whose id has gone with it to another key.
        let mut keys: Vec<_> = heirs.iter().map(|(hash, _)| (*hash, None)).collect();
        for earlier in &earlier {
            for at in
                earlier.vacated.hashes().iter().filter_map(|hash| heirs.binary_search_by_key(hash, |heir| heir.0).ok())
            {
                keys[at].1 = Some(earlier.number);
            }
        }
        let mut needs = BTreeMap::<Arc<str>, (FileRef, Vec<(u32, Row)>)>::new();
        for (place, (_, heir)) in resolver.locate_since(segment, keys.into_iter()).into_iter().zip(&heirs) {
            if let Some((file, row)) = place {
                needs.entry(file.location.clone()).or_insert_with(|| (file.clone(), Vec::new())).1.push((row, *heir));
            }
        }
        needs.values_mut().for_each(|(_, rows)| rows.sort_unstable());
        Ok(needs)
    };
    let needs = context.workers.run(locate).await?.into_values();
    let reads = futures::stream::iter(needs).map(|(file, rows)| read(context, file, rows));
    reads.buffer_unordered(context.workers.cores() * 2).try_concat().await
}

async fn read(context: &WriteContext, file: FileRef, rows: Vec<(u32, Row)>) -> Result<Vec<(Row, i64)>> {
    let [row_id, _] = lineage_fields();
    let (projection, wanted) = (Arc::new(Projection::new(vec![row_id])?), rows.iter().map(|(row, _)| *row).collect());
    let mut batches = read_file(&context.storage, &context.workers, &file, &projection, Rows::Only(wanted)).await?;
    let (mut heirs, mut found) = (rows.into_iter().map(|(_, heir)| heir), Vec::new());
    while let Some(batch) = batches.try_next().await? {
        let ids = batch.column(0).as_primitive::<Int64Type>().iter().zip(heirs.by_ref());
        found.extend(ids.filter_map(|(id, heir)| Some((heir, id?))));
    }
    Ok(found)
}
