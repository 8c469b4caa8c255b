//! A table as the catalog had it at one moment.

use std::sync::Arc;

use frazil_connector_api::TableName;
use iceberg::spec::{SnapshotRef, TableMetadata};

/// A table's metadata at one version. Cheap to clone.
#[derive(Debug, Clone)]
pub struct Table {
    name: TableName,
    metadata: Arc<TableMetadata>,
    metadata_location: String,
    /// Where new files go, if not into the table.
    elsewhere: Option<Arc<str>>,
}

impl Table {
    pub(super) fn new(name: TableName, metadata: TableMetadata, metadata_location: String) -> Self {
        Self { name, metadata: Arc::new(metadata), metadata_location, elsewhere: None }
    }

    /// The same table for a writer that will never commit, and leaves its files in that folder.
    pub(crate) fn writing_to(self, folder: &std::path::Path) -> Self {
        Self { elsewhere: Some(format!("file://{}", folder.display()).into()), ..self }
    }

    /// Its name in the catalog.
    pub fn name(&self) -> &TableName {
        &self.name
    }

    /// Its schemas, snapshots and properties.
    pub fn metadata(&self) -> &TableMetadata {
        &self.metadata
    }

    /// The `metadata.json` that this version was read from, which any engine can open.
    pub fn metadata_location(&self) -> &str {
        &self.metadata_location
    }

    /// The snapshot at the head of a branch.
    pub(crate) fn head(&self, branch: &str) -> Option<i64> {
        self.metadata.snapshot_for_ref(branch).map(|snapshot| snapshot.snapshot_id())
    }

    /// The ids of a branch's snapshots, newest first.
    pub(crate) fn lineage(&self, branch: &str) -> Vec<i64> {
        let parent = |snapshot: &&SnapshotRef| self.metadata.snapshot_by_id(snapshot.parent_snapshot_id()?);
        std::iter::successors(self.metadata.snapshot_for_ref(branch), parent)
            .map(|snapshot| snapshot.snapshot_id())
            .collect()
    }

    /// A location that no other file has or will have. Names sort by time.
    pub(crate) fn new_location(&self, folder: &str, suffix: &str) -> String {
        let root = self.elsewhere.as_deref().unwrap_or(self.metadata.location());
        format!("{}/{folder}/{}{suffix}", root.trim_end_matches('/'), uuid::Uuid::now_v7())
    }
}
