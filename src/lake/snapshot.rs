//! Builds one snapshot: its manifests, its manifest list, and the commit that would make it a branch's head.

use std::collections::{BTreeMap, HashMap};

use frazil_connector_api::{Context, Error, Result};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, MAIN_BRANCH, ManifestContentType, ManifestFile, ManifestListWriter,
    PartitionSpec, PartitionSpecRef, SchemaRef, Snapshot, SnapshotReference, SnapshotRetention, Struct, TableMetadata,
    UnboundPartitionSpec,
};
use iceberg::{TableRequirement, TableUpdate};

use super::manifest_writer::{Entries, Manifests};
use super::manifests::{CONCURRENT_MANIFESTS, live_manifests, read_manifest};
use super::{Storage, Table, TableCommit, recovered, repartitioned};
use crate::resources::Workers;

/// What a snapshot makes of the branch's head.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parent {
    /// Keeps its files.
    Extend,
    /// Follows it in history, and removes all its files.
    Replace,
    /// Starts a new history.
    Disown,
}

/// Chooses the delete files of the parent that new ones take the place of.
pub(crate) type Superseded = Box<dyn Fn(&DataFile) -> bool + Send + Sync>;

pub(crate) struct SnapshotDraft {
    pub id: i64,
    pub branch: &'static str,
    pub parent: Parent,
    /// Data files and delete files of the table's partitioning. An equality delete file of no partition is for all.
    pub files: Vec<DataFile>,
    /// Delete files for the data of an earlier partitioning, with the id of its spec.
    pub files_of_specs: Vec<(i32, DataFile)>,
    pub superseded: Option<Superseded>,
    /// Its files only say in another way what those that they supersede did.
    pub keeps_rows: bool,
    /// The schema that the files were written in, if that is not the table's current one.
    pub new_schema: Option<SchemaRef>,
    /// The same for their partitioning, on `main`. Any other branch lists its files as unpartitioned.
    pub new_spec: Option<UnboundPartitionSpec>,
    /// A table of an earlier format is moved to this one.
    pub version: FormatVersion,
    pub summary: HashMap<String, String>,
}

impl SnapshotDraft {
    pub fn new(branch: &'static str, parent: Parent, files: Vec<DataFile>) -> Self {
        Self {
            id: rand::random_range(1..i64::MAX),
            branch,
            parent,
            files,
            files_of_specs: Vec::new(),
            superseded: None,
            keeps_rows: false,
            new_schema: None,
            new_spec: None,
            version: FormatVersion::V2,
            summary: HashMap::new(),
        }
    }

    /// The id that the first row of each of its data files will have in format 3. Their manifest is listed first.
    pub fn first_row_ids(&self, base: &Table) -> HashMap<String, i64> {
        let mut next = base.metadata().next_row_id();
        let data = self.files.iter().filter(|file| file.content_type() == DataContentType::Data);
        let numbered = data.map(|file| {
            next += file.record_count();
            (file.file_path().to_owned(), (next - file.record_count()) as i64)
        });
        numbered.filter(|_| self.version == FormatVersion::V3).collect()
    }

    /// Writes the metadata files. The commit asserts the branch's head, so it fences whatever properties go with it.
    pub async fn build(mut self, storage: &Storage, workers: &Workers, base: &Table) -> Result<TableCommit> {
        let metadata = base.metadata();
        let parent = metadata.snapshot_for_ref(self.branch).filter(|_| self.parent != Parent::Disown);
        let (schema, mut updates) = self.schema(base)?;
        let spec = self.spec(base, &mut updates)?;
        let version = self.version.max(metadata.format_version());
        if version != metadata.format_version() {
            updates.push(TableUpdate::UpgradeFormatVersion { format_version: version });
        }
        let inherited = match parent {
            Some(parent) => live_manifests(storage, base, parent).await?,
            None => Vec::new(),
        };
        let mut manifests =
            Manifests { storage, base, snapshot_id: self.id, version, counts: Default::default(), written: Vec::new() };
        self.add_files(&mut manifests, (&schema, &spec), &inherited, &mut updates).await?;
        self.carry_over(&mut manifests, workers, inherited).await?;

        let (parent_id, sequence_number) = (parent.map(|parent| parent.snapshot_id()), metadata.next_sequence_number());
        let (list_location, first_row_id) =
            (base.new_location("metadata", &format!("-snap-{}.avro", self.id)), metadata.next_row_id());
        let write_list = async {
            let file = storage.output(list_location.clone()).writer().await?;
            let mut list = match version {
                FormatVersion::V3 => {
                    ManifestListWriter::v3(file, self.id, parent_id, sequence_number, Some(first_row_id))
                }
                _ => ManifestListWriter::v2(file, self.id, parent_id, sequence_number),
            };
            list.add_manifests(manifests.written.into_iter())?;
            let next_row_id = list.next_row_id();
            list.close().await.map(|_| next_row_id)
        };
        let next_row_id = write_list.await.map_err(|error| recovered("cannot write a manifest list", &error))?;

        let snapshot = Snapshot::builder()
            .with_snapshot_id(self.id)
            .with_parent_snapshot_id(parent_id)
            .with_sequence_number(sequence_number)
            // Iceberg refuses a snapshot that is older than the table's last change, so a slow clock must not show.
            .with_timestamp_ms(chrono::Utc::now().timestamp_millis().max(metadata.last_updated_ms()))
            .with_manifest_list(list_location)
            .with_summary(manifests.counts.summary(
                parent.map(|parent| parent.summary()),
                self.summary,
                self.keeps_rows,
            ))
            .with_schema_id(schema.schema_id());
        let snapshot = match next_row_id {
            Some(next_row_id) => snapshot.with_row_range(first_row_id, next_row_id - first_row_id).build(),
            None => snapshot.build(),
        };
        let reference = SnapshotReference::new(self.id, SnapshotRetention::branch(None, None, None));
        updates.push(TableUpdate::AddSnapshot { snapshot });
        updates.push(TableUpdate::SetSnapshotRef { ref_name: self.branch.into(), reference });
        let requirements = vec![
            TableRequirement::UuidMatch { uuid: metadata.uuid() },
            TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
            TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() },
            TableRequirement::DefaultSpecIdMatch { default_spec_id: metadata.default_partition_spec_id() },
        ];
        let mut commit = TableCommit { base: base.clone(), requirements, updates };
        commit.require_head(self.branch);
        Ok(commit)
    }

    async fn add_files(
        &mut self,
        manifests: &mut Manifests<'_>,
        (schema, spec): (&SchemaRef, &PartitionSpecRef),
        inherited: &[ManifestFile],
        updates: &mut Vec<TableUpdate>,
    ) -> Result<()> {
        // An equality delete of one partition would miss the rows that another engine has listed under another spec.
        let has_other_specs = inherited.iter().any(|manifest| {
            manifest.content == ManifestContentType::Data && manifest.partition_spec_id != spec.spec_id()
        });
        let (mut data, mut deletes) = (Entries::default(), BTreeMap::<_, Entries>::new());
        let mut global = Entries::default();
        let mut add_delete = |spec_id, file| deletes.entry(spec_id).or_default().added.push(file);
        for file in std::mem::take(&mut self.files) {
            match file.content_type() {
                DataContentType::Data => data.added.push(file),
                DataContentType::EqualityDeletes if has_other_specs || file.partition().fields().is_empty() => {
                    global.added.push(repartitioned(&file, Struct::empty())?);
                }
                _ => add_delete(spec.spec_id(), file),
            }
        }
        std::mem::take(&mut self.files_of_specs).into_iter().for_each(|(spec_id, file)| add_delete(spec_id, file));

        manifests.write(ManifestContentType::Data, schema, spec, data).await?;
        if !global.added.is_empty() {
            let plain = if spec.fields().is_empty() { spec.clone() } else { unpartitioned(manifests.base, updates)? };
            manifests.write(ManifestContentType::Deletes, schema, &plain, global).await?;
        }
        for (spec_id, entries) in deletes {
            let base = manifests.base;
            let own_spec = base.metadata().partition_spec_by_id(spec_id).unwrap_or(spec);
            let mut schemas = [schema].into_iter().chain(base.metadata().schemas_iter());
            let own_schema = schemas.find(|schema| own_spec.partition_type(schema).is_ok()).unwrap_or(schema);
            manifests.write(ManifestContentType::Deletes, own_schema, own_spec, entries).await?;
        }
        Ok(())
    }

    /// Lists the parent's manifests, and writes anew those that lose a file.
    async fn carry_over(
        &self,
        manifests: &mut Manifests<'_>,
        workers: &Workers,
        inherited: Vec<ManifestFile>,
    ) -> Result<()> {
        let (storage, base, clears) = (manifests.storage, manifests.base, self.parent == Parent::Replace);
        let reads = futures::stream::iter(inherited).map(|listed| async move {
            let may_lose = clears || (self.superseded.is_some() && listed.content == ManifestContentType::Deletes);
            let manifest =
                if may_lose { Some(read_manifest(storage, workers, base, listed.clone()).await?) } else { None };
            Ok::<_, Error>((listed, manifest))
        });
        let mut reads = reads.buffered(CONCURRENT_MANIFESTS);
        // Those of one kind are merged, or each checkpoint would write as many as there have been.
        let mut edited = HashMap::<_, (SchemaRef, PartitionSpecRef, Entries)>::new();
        while let Some((listed, manifest)) = reads.try_next().await? {
            let goes = |file: &DataFile| clears || self.superseded.as_ref().is_some_and(|superseded| superseded(file));
            let Some(manifest) = manifest.filter(|manifest| manifest.files.iter().any(|old| goes(&old.file))) else {
                manifests.written.push(listed);
                continue;
            };
            for old in manifest.files {
                let kind = (
                    listed.content == ManifestContentType::Data,
                    listed.partition_spec_id,
                    manifest.schema.schema_id(),
                );
                let new = || (manifest.schema.clone(), old.spec.clone(), Entries::default());
                let (.., entries) = edited.entry(kind).or_insert_with(new);
                if goes(&old.file) { entries.removed.push(old) } else { entries.kept.push(old) }
            }
        }
        for ((is_data, ..), (schema, spec, entries)) in edited {
            let content = if is_data { ManifestContentType::Data } else { ManifestContentType::Deletes };
            manifests.write(content, &schema, &spec, entries).await?;
        }
        Ok(())
    }

    /// The snapshot's schema with its id, and the updates that register it. Only `main` changes what readers see.
    fn schema(&self, base: &Table) -> Result<(SchemaRef, Vec<TableUpdate>)> {
        let metadata = base.metadata();
        let Some(wanted) = &self.new_schema else { return Ok((metadata.current_schema().clone(), Vec::new())) };
        let identifiers = |schema: &SchemaRef| schema.identifier_field_ids().collect::<std::collections::BTreeSet<_>>();
        let is_same =
            |known: &&SchemaRef| known.as_struct() == wanted.as_struct() && identifiers(known) == identifiers(wanted);
        let mut updates = Vec::new();
        let schema = match metadata.schemas_iter().find(is_same) {
            Some(known) => known.clone(),
            None => {
                let id = metadata.schemas_iter().map(|schema| schema.schema_id()).max().unwrap_or(0) + 1;
                let schema = wanted.as_ref().clone().into_builder().with_schema_id(id).build().or_bug()?;
                updates.push(TableUpdate::AddSchema { schema: schema.clone() });
                schema.into()
            }
        };
        if self.branch == MAIN_BRANCH && schema.schema_id() != metadata.current_schema_id() {
            updates.push(TableUpdate::SetCurrentSchema { schema_id: schema.schema_id() });
        }
        Ok((schema, updates))
    }

    /// The spec of the snapshot's files. Adds to `updates` what it takes to make it the table's.
    fn spec(&self, base: &Table, updates: &mut Vec<TableUpdate>) -> Result<PartitionSpecRef> {
        let metadata = base.metadata();
        if self.branch != MAIN_BRANCH {
            return unpartitioned(base, updates);
        }
        let current = metadata.default_partition_spec();
        let Some(wanted) = self.new_spec.as_ref().filter(|wanted| !is_same_spec(current, wanted)) else {
            return Ok(current.clone());
        };
        updates.extend([TableUpdate::AddSpec { spec: wanted.clone() }, TableUpdate::SetDefaultSpec { spec_id: -1 }]);
        Ok(updated(base, updates)?.default_partition_spec().clone())
    }
}

pub(crate) fn is_same_spec(spec: &PartitionSpec, other: &UnboundPartitionSpec) -> bool {
    let theirs = other.fields().iter().map(|field| (field.source_id, field.transform));
    spec.fields().iter().map(|field| (field.source_id, field.transform)).eq(theirs)
}

/// The table as those updates will leave it. The numbers of a spec and its fields are the catalog's to give, by rules
/// that the builder knows too.
fn updated(table: &Table, updates: &[TableUpdate]) -> Result<TableMetadata> {
    let builder = table.metadata().clone().into_builder(None);
    let built = updates.iter().cloned().try_fold(builder, |builder, update| update.apply(builder));
    Ok(built.and_then(|builder| builder.build()).context(format_args!("cannot partition {}", table.name()))?.metadata)
}

/// The spec without fields. Another engine may have removed it while no file had it, and then it is added again.
fn unpartitioned(table: &Table, updates: &mut Vec<TableUpdate>) -> Result<PartitionSpecRef> {
    let find =
        |metadata: &TableMetadata| metadata.partition_specs_iter().find(|spec| spec.fields().is_empty()).cloned();
    if let Some(spec) = find(table.metadata()) {
        return Ok(spec);
    }
    updates.push(TableUpdate::AddSpec { spec: UnboundPartitionSpec::builder().build() });
    find(&updated(table, updates)?).ok_or_else(|| Error::bug("a spec that was added is not there"))
}
