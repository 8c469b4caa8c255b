//! What other engines have done to a table since our last commit.

use frazil_connector_api::{Error, Result};
use iceberg::spec::{MAIN_BRANCH, Operation};

use crate::lake::Table;
use crate::lake::records::{Progress, Record};

/// Fails with a gap if `main` no longer descends from the snapshot that the progress record names.
pub(super) fn check(table: &Table) -> Result<()> {
    let Some(progress) = Progress::read(table)? else { return Ok(()) };
    let metadata = table.metadata();
    let history = table.lineage(MAIN_BRANCH).into_iter().filter_map(|id| metadata.snapshot_by_id(id));
    let (newer, rest): (Vec<_>, Vec<_>) = history.partition(|s| s.sequence_number() > progress.sequence_number);
    let descends = match (rest.first(), newer.last()) {
        (Some(snapshot), _) => snapshot.snapshot_id() == progress.snapshot_id,
        // All that is left is newer than ours. Expiry leaves a parent's id dangling, or in PyIceberg removes it.
        (None, Some(oldest)) => {
            oldest.parent_snapshot_id().is_some() || metadata.snapshot_by_id(progress.snapshot_id).is_none()
        }
        (None, None) => false,
    };
    if !descends {
        return Err(Error::gap(format!(
            "{} was rolled back to before checkpoint {}",
            table.name(),
            progress.checkpoint
        )));
    }
    if newer.iter().any(|snapshot| snapshot.summary().operation != Operation::Replace) {
        tracing::warn!(
            "another engine has written rows to {}, so it may differ from its source; `frazil verify` will tell",
            table.name()
        );
    }
    Ok(())
}
