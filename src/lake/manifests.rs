//! Reads which files a snapshot has.

use std::sync::Arc;

use frazil_connector_api::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{Manifest, ManifestEntry, ManifestFile, ManifestList, ManifestMetadata, Snapshot, TableMetadata};

use super::Storage;

const CONCURRENT_FILES: usize = 16;

/// The snapshot's manifests that list any live file.
pub(super) async fn live_manifests(
    storage: &Storage,
    metadata: &TableMetadata,
    snapshot: &Snapshot,
) -> Result<Vec<ManifestFile>> {
    let location = snapshot.manifest_list();
    let list = ManifestList::parse_with_version(&storage.get(location).await?, metadata.format_version());
    let manifests = list.context(format_args!("{location} is not a manifest list"))?.consume_entries().into_iter();
    Ok(manifests.filter(|manifest| manifest.has_added_files() || manifest.has_existing_files()).collect())
}

/// A manifest's live entries, with the snapshot id and sequence numbers that they inherit from it.
pub(super) async fn entries_of(
    storage: &Storage,
    manifest: &ManifestFile,
) -> Result<(Vec<ManifestEntry>, ManifestMetadata)> {
    let location = &manifest.manifest_path;
    let parsed =
        Manifest::parse_avro(&storage.get(location).await?).context(format_args!("{location} is not a manifest"))?;
    let (entries, written_with) = parsed.into_parts();
    let live = entries.into_iter().filter(|entry| entry.is_alive()).map(Arc::unwrap_or_clone);
    let inherit = |mut entry: ManifestEntry| {
        entry.snapshot_id.get_or_insert(manifest.added_snapshot_id);
        entry.sequence_number.get_or_insert(manifest.sequence_number);
        entry.file_sequence_number.get_or_insert(manifest.sequence_number);
        entry
    };
    Ok((live.map(inherit).collect(), written_with))
}

/// Every data file and delete file of a snapshot, oldest first.
pub(crate) async fn live_entries(
    storage: &Storage,
    metadata: &TableMetadata,
    snapshot: &Snapshot,
) -> Result<Vec<ManifestEntry>> {
    let manifests = futures::stream::iter(live_manifests(storage, metadata, snapshot).await?);
    let reads =
        manifests.map(|manifest| async move { entries_of(storage, &manifest).await.map(|(entries, _)| entries) });
    let mut entries: Vec<_> = reads.buffered(CONCURRENT_FILES).try_concat().await?;
    entries.sort_by_key(|entry| entry.sequence_number);
    Ok(entries)
}
