//! Commits one step of a pass, building it anew on each version of the table until it lands or has lost its point.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use frazil_connector_api::Result;
use iceberg::spec::{DataContentType, DataFile, MAIN_BRANCH, Operation};
use iceberg::{TableRequirement, TableUpdate};

use super::compaction::manifests_to_merge;
use super::pass::{Pass, View};
use crate::checkpoint::Retries;
use crate::lake::records::{Progress, Record, Sweep};
use crate::lake::summary::{MAINTENANCE_KEY, SAME_ROWS_KEY};
use crate::lake::{CommitOutcome, FileId, Listed, NewFiles, Parent, SnapshotDraft, Table, TableCommit, file_id};
use crate::reader::Reach;
use crate::writer::DeleteFiles;

/// Iceberg's own name for it in a summary.
pub(super) const MERGED_MANIFESTS_KEY: &str = "manifests-replaced";
/// The longest wait for another process's turn.
const MAX_WAIT: Duration = Duration::from_secs(60);

#[async_trait]
pub(super) trait Step: Send {
    /// The commit on that version, whose `new_location` its files must have. `None` gives the step up.
    async fn build(&mut self, pass: &Pass<'_>, table: &Table) -> Result<Option<TableCommit>>;
}

/// A step that needs only the table's metadata. It asserts every ref, so its updates are never applied to another.
pub(super) struct Amend<F>(pub F);

#[async_trait]
impl<F: FnMut(&Table) -> Result<Vec<TableUpdate>> + Send> Step for Amend<F> {
    async fn build(&mut self, _: &Pass<'_>, table: &Table) -> Result<Option<TableCommit>> {
        let requirements = vec![TableRequirement::UuidMatch { uuid: table.metadata().uuid() }];
        let mut commit = TableCommit { base: table.clone(), requirements, updates: self.0(table)? };
        table.refs().keys().for_each(|name| commit.require_head(name));
        Ok(Some(commit).filter(|commit| !commit.updates.is_empty()))
    }
}

/// A step that is a snapshot, and depends on nothing but the version that it is built on.
pub(super) struct Simple<F>(pub F);

#[async_trait]
impl<F: FnMut(&Pass<'_>, &View) -> Result<Option<Edit>> + Send> Step for Simple<F> {
    async fn build(&mut self, pass: &Pass<'_>, table: &Table) -> Result<Option<TableCommit>> {
        let view = pass.view_of(table).await?;
        let Some(edit) = self.0(pass, &view)? else { return Ok(None) };
        pass.snapshot(&view, edit).await.map(Some)
    }
}

/// A snapshot of maintenance.
pub(super) struct Edit {
    /// Names the step in its summary.
    pub kind: &'static str,
    pub operation: Operation,
    /// Only the checkpoints table ever loses any.
    pub keeps_rows: bool,
    pub removed_data: HashSet<String>,
    pub removed_deletes: HashSet<FileId>,
    /// With the sequence number of the snapshot that their rows were read from.
    pub added_data: Vec<Arc<Listed>>,
    pub added_deletes: DeleteFiles,
    pub merged_manifests: HashSet<String>,
    /// It also drops the delete files that apply to nothing, and merges the manifests that are due.
    pub tidies: bool,
    pub updates: Vec<TableUpdate>,
}

impl Edit {
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            operation: Operation::Replace,
            keeps_rows: true,
            removed_data: HashSet::new(),
            removed_deletes: HashSet::new(),
            added_data: Vec::new(),
            added_deletes: Vec::new(),
            merged_manifests: HashSet::new(),
            tidies: true,
            updates: Vec::new(),
        }
    }

    /// The delete files that will apply to nothing after it. A later equality delete may apply to its own data files.
    pub fn dangling(&self, view: &View) -> Vec<FileId> {
        let kept = view.files.data.iter().filter(|data| !self.removed_data.contains(data.file.file_path()));
        let data: Vec<_> = kept.chain(&self.added_data).cloned().collect();
        let reach = Reach::new(&data);
        let dangling = view.files.deletes.iter().filter(|delete| reach.targets(delete).next().is_none());
        dangling.map(|delete| file_id(&delete.file)).collect()
    }
}

impl Pass<'_> {
    pub async fn snapshot(&self, view: &View, mut edit: Edit) -> Result<TableCommit> {
        if edit.tidies {
            edit.removed_deletes.extend(edit.dangling(view));
            edit.merged_manifests.extend(manifests_to_merge(&view.manifests, &self.policy, self.effort));
        }
        let mut draft = SnapshotDraft::new(MAIN_BRANCH, Parent::Extend, Vec::new());
        if edit.keeps_rows {
            draft.summary.insert(MAINTENANCE_KEY.into(), edit.kind.into());
            let progress = Progress::read(&view.table)?;
            let same =
                progress.filter(|progress| Some(progress.newest_snapshot(&view.table)) == view.table.head(MAIN_BRANCH));
            draft.summary.extend(same.map(|progress| (SAME_ROWS_KEY.into(), progress.checkpoint.to_string())));
        }
        if !edit.merged_manifests.is_empty() {
            draft.summary.insert(MERGED_MANIFESTS_KEY.into(), edit.merged_manifests.len().to_string());
        }
        draft.data_sequence_number = edit.added_data.first().map(|data| data.sequence_number);
        let own_spec = view.table.metadata().default_partition_spec_id();
        let data = edit.added_data.iter().map(|data| (data.spec.spec_id(), data.file.clone()));
        let deletes = edit.added_deletes.into_iter().map(|(spec, file)| (spec.unwrap_or(own_spec), file));
        draft.files_of_specs = data.chain(deletes).collect();
        let removed = edit.removed_deletes;
        let is_removed =
            move |file: &DataFile| file.content_type() != DataContentType::Data && removed.contains(&file_id(file));
        draft.superseded = Some(Box::new(is_removed));
        draft.removed_data = edit.removed_data;
        (draft.operation, draft.merged_manifests, draft.cache) =
            (Some(edit.operation), edit.merged_manifests, self.cache.clone());

        let mut commit = draft.build(self.storage(), &self.maintenance.workers, &view.table).await?;
        commit.updates.extend(edit.updates);
        Ok(commit)
    }

    /// Commits a step that has written no file beforehand. Returns whether it is known to have landed.
    pub async fn land(&mut self, step: &mut impl Step) -> Result<bool> {
        self.land_with(step, &NewFiles::begin()).await
    }

    /// The same for one that has written `files`, which are removed if it is given up and cannot land late.
    pub async fn land_with(&mut self, step: &mut impl Step, files: &NewFiles) -> Result<bool> {
        let landed = self.attempt(step, files).await;
        self.turns.release().await;
        landed
    }

    async fn attempt(&mut self, step: &mut impl Step, files: &NewFiles) -> Result<bool> {
        let (mut retries, mut unknown) = (Retries::default(), Vec::<TableCommit>::new());
        // Something on the way may have sent it twice, and then the conflict is with itself.
        let mut refused = None::<(TableCommit, NewFiles)>;
        loop {
            if let Some(seals) = self.turns.seals().await? {
                self.turns.wait(&seals, MAX_WAIT).await?;
            }
            let entered = self.turns.enter().await;
            let (started, own_files) = (Instant::now(), NewFiles::begin());
            let table = self.load().await?;
            let has_landed = |commit: &&TableCommit| {
                snapshots(commit).any(|own| table.metadata().snapshot_by_id(own.snapshot_id()).is_some())
            };
            if let Some(commit) = unknown.iter().chain(refused.iter().map(|(commit, _)| commit)).find(has_landed) {
                snapshots(commit).for_each(|snapshot| self.report.count(snapshot));
                return Ok(true);
            }
            match refused.take() {
                Some((commit, _)) if may_have_expired(&commit, &table) => unknown.push(commit),
                Some((_, its_files)) => self.storage().discard(its_files.take()).await,
                None => {}
            }
            // A sweep moves `main`, so none can come between this look and the commit.
            let is_swept = !files.is_empty() && Sweep::read(&table)?.is_some_and(|sweep| sweep.through > files.began);
            let built = if is_swept { None } else { step.build(self, &table.noting(&own_files)).await? };
            let Some(commit) = built else {
                let written = if unknown.is_empty() { files.take() } else { Vec::new() };
                self.storage().discard([written, own_files.take()].concat()).await;
                return Ok(false);
            };

            tracing::debug!("{}: committing a step of maintenance", table.name());
            let outcome = self.maintenance.lake.catalog().commit(vec![commit.clone()]).await?;
            let took = started.elapsed();
            drop(entered);
            match outcome {
                CommitOutcome::Committed(_) => snapshots(&commit).for_each(|snapshot| self.report.count(snapshot)),
                CommitOutcome::Conflict => refused = Some((commit, own_files)),
                CommitOutcome::Unknown(_) => unknown.push(commit),
            }
            if let Some(table) = retries.judge(outcome).await?.and_then(|mut tables| tables.pop()) {
                self.table = table;
                return Ok(true);
            }
            self.turns.ask_if_starved(&retries, took).await;
        }
    }
}

/// Whether the table has used its sequence number, and no longer shows for which snapshot.
fn may_have_expired(commit: &TableCommit, table: &Table) -> bool {
    let metadata = table.metadata();
    snapshots(commit).map(|own| own.sequence_number()).any(|own| {
        own <= metadata.last_sequence_number() && metadata.snapshots().all(|other| other.sequence_number() != own)
    })
}

fn snapshots(commit: &TableCommit) -> impl Iterator<Item = &iceberg::spec::Snapshot> {
    commit
        .updates
        .iter()
        .filter_map(|update| if let TableUpdate::AddSnapshot { snapshot } = update { Some(snapshot) } else { None })
}
