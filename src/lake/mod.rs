//! Iceberg mechanics: storage, the catalog, writing files, building a snapshot, and the records that we store.
//!
//! What those records mean is left to `checkpoint`. The `iceberg` crate supplies the formats; it has no action that
//! commits delete files, so snapshots are put together here.

mod avro;
mod carry;
mod catalog;
pub(crate) mod database;
mod file_writer;
mod manifest_cache;
mod manifest_writer;
mod manifests;
mod metadata;
mod names;
mod open;
mod probe;
pub(crate) mod records;
mod search;
mod snapshot;
mod statistics;
mod storage;
pub(crate) mod summary;
mod table;
mod transform;
mod vectors;

use std::path::PathBuf;
use std::sync::Arc;

use frazil_connector_api::{Error, Result, TableName};

pub use self::catalog::{Catalog, CommitOutcome, TableCommit};
pub(crate) use self::file_writer::{FileWriter, lineage_fields, position_delete_schema, repartitioned};
pub(crate) use self::manifest_cache::ManifestCache;
pub(crate) use self::manifests::{
    CONCURRENT_MANIFESTS, FileId, Listed, all_manifests, file_id, live_files, live_manifests, read_manifest,
    result_type,
};
pub(crate) use self::metadata::version as metadata_version;
pub(crate) use self::names::{Maker, NewFiles, keep_ids_after, maker_of, new_id};
pub(crate) use self::open::check_confined;
pub(crate) use self::snapshot::{Parent, SnapshotDraft, Superseded, is_same_spec};
pub(crate) use self::storage::recovered;
pub use self::storage::{Storage, Stored};
pub(crate) use self::summary::own_bytes;
pub use self::table::Table;
pub(crate) use self::transform::transform;
#[cfg(fuzzing)]
pub(crate) use self::vectors::fuzz;
pub(crate) use self::vectors::{Vector, decode_vector, write_vectors};

/// A catalog, and the storage that its tables are in.
#[derive(Clone)]
pub struct Lake {
    catalog: Arc<dyn Catalog>,
    storage: Storage,
    /// Absent for a catalog that others share.
    folder: Option<PathBuf>,
}

impl Lake {
    /// A lake of those parts.
    #[cfg(feature = "simulation")]
    pub fn simulated(catalog: Arc<dyn Catalog>, storage: Storage) -> Self {
        Self { catalog, storage, folder: None }
    }

    /// The same lake, reached through a wrapper around its catalog.
    #[must_use]
    pub fn wrap_catalog(self, wrap: impl FnOnce(Arc<dyn Catalog>) -> Arc<dyn Catalog>) -> Self {
        Self { catalog: wrap(self.catalog), ..self }
    }

    /// Its catalog.
    pub fn catalog(&self) -> &dyn Catalog {
        &*self.catalog
    }

    /// Its storage.
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The table that a user has named.
    pub(crate) async fn require(&self, name: &TableName) -> Result<Table> {
        let missing = || Error::stop(format!("the lake has no table {name}")).remedy("`frazil tables` lists them");
        self.catalog().load(name).await?.ok_or_else(missing)
    }

    /// Whether it is a folder with a catalog of its own, which has few tables but ours.
    pub(crate) fn is_embedded(&self) -> bool {
        self.folder.is_some()
    }

    /// How many tables to work on at once. Requests to a server mostly wait, while each file of a folder takes a thread.
    pub(crate) fn tables_at_once(&self) -> usize {
        if self.is_embedded() { 8 } else { 32 }
    }

    /// Where a pipeline keeps its cache when its document names no folder.
    pub(crate) fn default_cache_dir(&self) -> PathBuf {
        let named = || std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let users =
            || named().or_else(|| Some(std::env::home_dir()?.join(".cache"))).unwrap_or_else(std::env::temp_dir);
        self.folder.as_ref().map_or_else(|| users().join("frazil"), |folder| folder.join(".cache"))
    }

    /// Iceberg's metadata holds absolute paths, so a writer in a copied folder would write into the original.
    pub(crate) fn check_owns(&self, table: &Table) -> Result<()> {
        let location = table.metadata().location();
        let Some(folder) = self.folder.as_ref().filter(|own| !self.storage.is_within(&own.to_string_lossy(), location))
        else {
            return Ok(());
        };
        Err(Error::stop(format!(
            "the lake at {folder:?} has been moved or copied: {} lies at {location}",
            table.name()
        ))
        .remedy("run from the lake's original folder, or start a new lake"))
    }
}
