//! Makes a segment of a run of changes.

use std::mem::take;
use std::sync::Arc;

use frazil_connector_api::{ChangeBatch, Result};
use tokio_util::sync::CancellationToken;

use super::fold::fold;
use super::{DataFiles, Segment, SegmentJob, equality, lineage, unchanged};
use crate::index::Replaced;

/// What comes before a segment. It waits for that only if it needs something of stored rows.
pub(super) struct Earlier {
    /// Ends when the table's earlier segments are in the index.
    pub segments: Option<SegmentJob>,
    /// Cancelled when the last cut is no longer being committed.
    pub cut: Option<CancellationToken>,
    /// The segment's checkpoint removes all committed rows.
    pub is_cleared: bool,
}

impl Earlier {
    pub async fn written(&self) -> Result<()> {
        if let Some(segments) = self.segments.clone() { segments.await.map(drop) } else { Ok(()) }
    }

    async fn committed(&self) {
        if let Some(cut) = &self.cut {
            cut.cancelled().await;
        }
    }
}

pub(super) async fn write(mut files: DataFiles, batches: Vec<ChangeBatch>, earlier: &Earlier) -> Result<Segment> {
    let (mapping, hasher, target) = (files.mapping.clone(), files.hasher.clone(), files.target.clone());
    let fold = move || {
        let mut folded = fold(&mapping, &hasher, batches)?;
        let replaced = Replaced::new(target.index.folder(), take(&mut folded.replaced))?;
        Ok((folded, replaced))
    };
    let (mut folded, replaced) = files.context.workers.run(fold).await?;
    if !folded.incomplete.is_empty() || !folded.heirs.is_empty() {
        earlier.written().await?;
    }
    if !folded.incomplete.is_empty() && !files.target.index.has_committed() {
        earlier.committed().await;
        files.target.index.keep_committed();
        if !earlier.is_cleared {
            tracing::info!("{}: a change needs its old row, so its keys are indexed after all", files.mapping.name());
            files.target.index.catch_up(&files.context.storage, &files.target.table()).await?;
        }
    }
    if !folded.heirs.is_empty() {
        earlier.committed().await;
        let ids = lineage::find(&files.context, &files.target, files.segment, take(&mut folded.heirs)).await?;
        if !ids.is_empty() {
            folded.set_row_ids(ids);
            files.store_lineage()?;
        }
    }
    // Taken only now, or segments that wait for an earlier one could keep it from its turn.
    let _turn = files.context.turn().await?;

    let (step, folded) = (folded.rows_per_batch(), Arc::new(folded));
    let has_keys = !folded.key_rows.is_empty() && !earlier.is_cleared;
    let key_deletes = if has_keys {
        equality::write(&files.context, &files.target, &files.mapping, &folded).await?
    } else {
        Vec::new()
    };
    for start in (0..folded.whole.len()).step_by(step) {
        let folded = folded.clone();
        files.write(move || folded.gather(&folded.whole[start..folded.whole.len().min(start + step)], None)).await?;
    }
    unchanged::complete(&mut files, &folded).await?;
    let number = files.segment;
    Ok(Segment { number, files: files.finish().await?, key_deletes, replaced })
}
