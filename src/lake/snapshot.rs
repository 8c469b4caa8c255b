//! Builds one snapshot: its manifests, its manifest list, and the commit that would make it a branch's head.

use std::collections::HashMap;

use frazil_connector_api::{Context, Error, Result};
use iceberg::spec::{
    DataContentType, DataFile, MAIN_BRANCH, ManifestContentType, ManifestFile, ManifestListWriter, ManifestWriter,
    ManifestWriterBuilder, Operation, PartitionSpec, PartitionSpecRef, SchemaRef, Snapshot, SnapshotReference,
    SnapshotRetention, SnapshotSummaryCollector, Summary, UNASSIGNED_SEQUENCE_NUMBER, UnboundPartitionSpec,
};
use iceberg::{TableRequirement, TableUpdate};

use super::manifests::{entries_of, live_manifests};
use super::{Storage, Table, TableCommit, recovered};

/// Each total in a summary, with the keys of what a snapshot adds to it and removes from it.
const TOTALS: [(&str, &str, &str); 6] = [
    ("total-data-files", "added-data-files", "deleted-data-files"),
    ("total-delete-files", "added-delete-files", "removed-delete-files"),
    ("total-records", "added-records", "deleted-records"),
    ("total-files-size", "added-files-size", "removed-files-size"),
    ("total-position-deletes", "added-position-deletes", "removed-position-deletes"),
    ("total-equality-deletes", "added-equality-deletes", "removed-equality-deletes"),
];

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

pub(crate) struct SnapshotDraft {
    pub id: i64,
    pub branch: &'static str,
    pub parent: Parent,
    /// Data files and delete files.
    pub files: Vec<DataFile>,
    /// The schema that the files were written in, if that is not the table's current one.
    pub new_schema: Option<SchemaRef>,
    /// The same for their partitioning, on `main`. Any other branch lists its files as unpartitioned.
    pub new_spec: Option<UnboundPartitionSpec>,
    pub summary: HashMap<String, String>,
}

impl SnapshotDraft {
    pub fn new(branch: &'static str, parent: Parent, files: Vec<DataFile>) -> Self {
        Self {
            id: rand::random_range(1..i64::MAX),
            branch,
            parent,
            files,
            new_schema: None,
            new_spec: None,
            summary: HashMap::new(),
        }
    }

    /// Writes the metadata files. The commit asserts the branch's head, so it fences whatever properties go with it.
    pub async fn build(self, storage: &Storage, base: &Table) -> Result<TableCommit> {
        let metadata = base.metadata();
        let parent = metadata.snapshot_for_ref(self.branch).filter(|_| self.parent != Parent::Disown);
        let (schema, mut updates) = self.schema(base)?;
        let spec = self.spec(base, &mut updates)?;
        let mut builder = Manifests {
            storage,
            base,
            snapshot_id: self.id,
            schema,
            spec,
            summary: Default::default(),
            written: vec![],
        };

        let (data, deletes): (Vec<_>, Vec<_>) =
            self.files.into_iter().partition(|file| file.content_type() == DataContentType::Data);
        let adds_data = !data.is_empty();
        let mut removes_rows = !deletes.is_empty();
        builder.add(ManifestContentType::Data, data).await?;
        builder.add(ManifestContentType::Deletes, deletes).await?;
        if let Some(parent) = parent {
            for manifest in live_manifests(storage, metadata, parent).await? {
                if self.parent == Parent::Replace {
                    builder.remove(&manifest).await?;
                    removes_rows = true;
                } else {
                    builder.written.push(manifest);
                }
            }
        }

        let (parent_id, sequence_number) = (parent.map(|parent| parent.snapshot_id()), metadata.next_sequence_number());
        let list_location = base.new_location("metadata", &format!("-snap-{}.avro", self.id));
        let write_list = async {
            let file = storage.output(list_location.clone()).writer().await?;
            let mut list = ManifestListWriter::v2(file, self.id, parent_id, sequence_number);
            list.add_manifests(builder.written.into_iter())?;
            list.close().await
        };
        write_list.await.map_err(|error| recovered("cannot write a manifest list", &error))?;

        let mut summary = builder.summary.build();
        add_totals(&mut summary, parent.map(|parent| parent.summary()));
        summary.extend(self.summary);
        summary.extend([
            ("engine-name".into(), "frazil".into()),
            ("engine-version".into(), env!("CARGO_PKG_VERSION").into()),
        ]);
        let operation = match (adds_data, removes_rows) {
            (_, false) => Operation::Append,
            (true, true) => Operation::Overwrite,
            (false, true) => Operation::Delete,
        };
        let snapshot = Snapshot::builder()
            .with_snapshot_id(self.id)
            .with_parent_snapshot_id(parent_id)
            .with_sequence_number(sequence_number)
            // Iceberg refuses a snapshot that is older than the table's last change, so a slow clock must not show.
            .with_timestamp_ms(chrono::Utc::now().timestamp_millis().max(metadata.last_updated_ms()))
            .with_manifest_list(list_location)
            .with_summary(Summary { operation, additional_properties: summary })
            .with_schema_id(builder.schema.schema_id())
            .build();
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
            let plain = metadata.partition_specs_iter().find(|spec| spec.fields().is_empty()).cloned();
            return plain.ok_or_else(|| {
                Error::stop(format!("another engine has removed the first partition spec of {}", base.name()))
                    .remedy("drop it from the catalog, and it is copied again")
            });
        }
        let current = metadata.default_partition_spec();
        let Some(wanted) = self.new_spec.as_ref().filter(|wanted| !is_same_spec(current, wanted)) else {
            return Ok(current.clone());
        };
        // The numbers of the spec and its fields are the catalog's to give, by rules that the builder knows too.
        updates.extend([TableUpdate::AddSpec { spec: wanted.clone() }, TableUpdate::SetDefaultSpec { spec_id: -1 }]);
        let builder = metadata.clone().into_builder(None);
        let built = updates.iter().cloned().try_fold(builder, |builder, update| update.apply(builder));
        let built =
            built.and_then(|builder| builder.build()).context(format_args!("cannot partition {}", base.name()))?;
        Ok(built.metadata.default_partition_spec().clone())
    }
}

pub(crate) fn is_same_spec(spec: &PartitionSpec, other: &UnboundPartitionSpec) -> bool {
    let theirs = other.fields().iter().map(|field| (field.source_id, field.transform));
    spec.fields().iter().map(|field| (field.source_id, field.transform)).eq(theirs)
}

struct Manifests<'a> {
    storage: &'a Storage,
    base: &'a Table,
    snapshot_id: i64,
    schema: SchemaRef,
    spec: PartitionSpecRef,
    /// It is told of no partitions, since it would spell out each, and cannot spell every value.
    summary: SnapshotSummaryCollector,
    written: Vec<ManifestFile>,
}

impl Manifests<'_> {
    async fn add(&mut self, content: ManifestContentType, files: Vec<DataFile>) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let mut writer = self.writer(content, self.schema.clone(), PartitionSpec::clone(&self.spec));
        for file in files {
            self.summary.add_file(&file, self.schema.clone(), PartitionSpec::unpartition_spec().into());
            writer.add_file(file, UNASSIGNED_SEQUENCE_NUMBER).or_bug()?;
        }
        self.write(writer).await
    }

    /// Lists the manifest's files as removed, which is how snapshot expiry learns that it may delete them.
    async fn remove(&mut self, manifest: &ManifestFile) -> Result<()> {
        let (entries, written_with) = entries_of(self.storage, manifest).await?;
        let mut writer = self.writer(manifest.content, written_with.schema, written_with.partition_spec);
        for entry in entries {
            self.summary.remove_file(&entry.data_file, self.schema.clone(), PartitionSpec::unpartition_spec().into());
            // Despite its name, this marks an entry as removed.
            let sequence_number = entry.sequence_number.unwrap_or(0);
            writer.add_delete_file(entry.data_file, sequence_number, entry.file_sequence_number).or_bug()?;
        }
        self.write(writer).await
    }

    fn writer(&self, content: ManifestContentType, schema: SchemaRef, spec: PartitionSpec) -> ManifestWriter {
        let file = self.storage.output(self.base.new_location("metadata", "-m.avro"));
        let builder = ManifestWriterBuilder::new(file, Some(self.snapshot_id), schema, spec);
        if content == ManifestContentType::Data { builder.build_v2_data() } else { builder.build_v2_deletes() }
    }

    async fn write(&mut self, writer: ManifestWriter) -> Result<()> {
        let manifest =
            writer.write_manifest_file().await.map_err(|error| recovered("cannot write a manifest", &error))?;
        self.written.push(manifest);
        Ok(())
    }
}

/// A total that the parent lacks is left out rather than guessed.
fn add_totals(summary: &mut HashMap<String, String>, parent: Option<&Summary>) {
    let number = |summary: &HashMap<String, String>, key: &str| summary.get(key)?.parse::<u64>().ok();
    for (total, added, removed) in TOTALS {
        let before = parent.map_or(Some(0), |parent| number(&parent.additional_properties, total));
        let (added, removed) = (number(summary, added).unwrap_or(0), number(summary, removed).unwrap_or(0));
        if let Some(after) = before.and_then(|before| (before + added).checked_sub(removed)) {
            summary.insert(total.into(), after.to_string());
        }
    }
}
