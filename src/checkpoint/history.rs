//! What other engines have done to a table since our last commit.

use frazil_connector_api::{Error, Result};
use iceberg::spec::Operation;

use crate::lake::Table;
use crate::lake::records::{Progress, Record};

/// Fails with a gap if `main` no longer descends from the snapshot that the progress record names.
pub(super) fn check(table: &Table) -> Result<()> {
    let Some(progress) = Progress::read(table)? else { return Ok(()) };
    let metadata = table.metadata();
    let (mut next, mut has_foreign_rows, mut is_head) = (metadata.current_snapshot_id(), false, true);
    let descends = loop {
        match next.filter(|&id| id != progress.snapshot_id).map(|id| metadata.snapshot_by_id(id)) {
            None => break next.is_some(),
            Some(Some(snapshot)) if snapshot.sequence_number() < progress.sequence_number => break false,
            Some(Some(snapshot)) => {
                has_foreign_rows |= snapshot.summary().operation != Operation::Replace;
                (next, is_head) = (snapshot.parent_snapshot_id(), false);
            }
            // The rest has expired, and all that is left is newer than ours.
            Some(None) => break !is_head,
        }
    };
    if !descends {
        return Err(Error::gap(format!(
            "{} was rolled back to before checkpoint {}",
            table.name(),
            progress.checkpoint
        )));
    }
    if has_foreign_rows {
        tracing::warn!("another engine has written rows to {}, so it may differ from its source", table.name());
    }
    Ok(())
}
