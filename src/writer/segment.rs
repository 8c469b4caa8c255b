//! Makes a segment of a run of changes.

use std::sync::Arc;

use frazil_connector_api::{ChangeBatch, Result};

use super::fold::fold;
use super::{DataFiles, Segment, unchanged};
use crate::index::Replaced;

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
    let _turn = files.context.turn().await?;

    let step = folded.rows_per_batch();
    for start in (0..folded.whole.len()).step_by(step) {
        let folded = folded.clone();
        files.write(move || folded.gather(&folded.whole[start..folded.whole.len().min(start + step)], None)).await?;
    }
    unchanged::complete(&mut files, &folded).await?;
    let number = files.segment;
    Ok(Segment { number, files: files.finish().await?, replaced })
}
