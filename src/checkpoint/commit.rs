//! Commits one checkpoint: a snapshot for each changed table, and then the seal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use frazil_connector_api::{Boundary, Error, Result};
use futures::{FutureExt, StreamExt, TryStreamExt};
use iceberg::TableUpdate;
use iceberg::spec::MAIN_BRANCH;

use super::{Author, Outcome, Recovered, Retries, seal};
use crate::index::{self, Deletions};
use crate::lake::records::{Origin, Positions, Progress, Record, STAGING_BRANCH, Seal, Staging};
use crate::lake::{Parent, SnapshotDraft, Table, TableCommit};
use crate::writer::{Changes, Target, WriteContext};

const CONCURRENT_TABLES: usize = 8;

/// Every member table at one boundary.
pub(crate) struct Cut {
    pub boundary: Boundary,
    /// Committed in this order where the catalog takes one table at a time.
    pub members: Vec<Member>,
}

pub(crate) struct Member {
    pub target: Arc<Target>,
    pub changes: Option<Changes>,
}

pub(crate) struct Committer {
    author: Author,
    context: WriteContext,
    seals: Table,
    last_checkpoint: u64,
    /// Tables that do not change are looked at this often, in case one was dropped or rolled back.
    review_interval: Duration,
    last_review: Instant,
}

/// A changed table that has not landed yet.
type Waiting<'a> = (&'a Target, &'a Changes);

/// One attempt at one table's snapshot.
struct Plan {
    commit: TableCommit,
    progress: Progress,
    deletions: Deletions,
    delete_file: Option<String>,
}

impl Committer {
    pub fn new(author: Author, context: WriteContext, recovered: &Recovered, review_interval: Duration) -> Self {
        let (seals, last_checkpoint) = (recovered.seals.clone(), recovered.last_checkpoint);
        Self { author, context, seals, last_checkpoint, review_interval, last_review: Instant::now() }
    }

    /// When this returns, the checkpoint is sealed. After an error nothing is known, and the pipeline must recover.
    pub async fn commit(&mut self, cut: &Cut) -> Result<Seal> {
        let seal = Seal {
            stamp: self.author.stamp(),
            checkpoint: self.last_checkpoint + 1,
            floor: Positions { source: cut.boundary.position.clone() },
            complete_through: cut.boundary.time,
            sealed_at: chrono::Utc::now(),
        };
        if self.last_review.elapsed() >= self.review_interval {
            for member in cut.members.iter().filter(|member| member.changes.is_none()) {
                member.target.set_table(self.author.reload(&member.target.table(), seal.stamp).await?.0);
            }
            self.last_review = Instant::now();
        }
        let mut waiting: Vec<Waiting<'_>> =
            cut.members.iter().filter_map(|m| Some((&*m.target, m.changes.as_ref()?))).collect();
        if !self.author.lake.catalog().commits_several_tables() {
            for table in std::mem::take(&mut waiting) {
                self.land(&seal, vec![table], None).await?;
            }
        }
        self.land(&seal, waiting, Some(cut)).await?;
        self.last_checkpoint = seal.checkpoint;
        Ok(seal)
    }

    /// Commits these tables together, with the seal of `sealing` if given, and goes on until all have landed.
    async fn land(&mut self, seal: &Seal, mut waiting: Vec<Waiting<'_>>, sealing: Option<&Cut>) -> Result<()> {
        let mut retries = Retries::default();
        loop {
            let plans: Vec<_> =
                waiting.iter().map(|&(target, changes)| self.plan(target, changes, seal).boxed()).collect();
            let plans: Vec<Plan> = futures::stream::iter(plans).buffered(CONCURRENT_TABLES).try_collect().await?;
            let mut commits: Vec<_> = plans.iter().map(|plan| plan.commit.clone()).collect();
            if let Some(cut) = sealing {
                commits.push(seal::build(&self.context, &self.seals, seal, &listing(cut, &plans)?).await?);
            }

            if let Some(tables) = retries.judge(self.author.lake.catalog().commit(commits).await?).await? {
                let mut tables = tables.into_iter();
                for (((target, changes), plan), table) in waiting.into_iter().zip(&plans).zip(tables.by_ref()) {
                    target.set_table(table);
                    target.index.apply(&index::Commit {
                        snapshot_id: plan.progress.snapshot_id,
                        sequence_number: plan.progress.sequence_number,
                        clears: changes.cleared_at.is_some(),
                        segments: changes.cleared_at.unwrap_or(0)..=changes.last_segment,
                        deletions: &plan.deletions,
                        delete_file: plan.delete_file.as_deref(),
                    });
                    target.index.settle(changes.last_segment).await?;
                }
                self.seals = tables.next().unwrap_or_else(|| self.seals.clone());
                return Ok(());
            }

            // The seal is read first. It lands last, so if it has, the tables are then seen to have landed too.
            let (seals, sealed) = self.author.reload(&self.seals, seal.stamp).await?;
            self.seals = seals;
            for (target, changes) in std::mem::take(&mut waiting) {
                let (table, outcome) = self.author.reload(&target.table(), seal.stamp).await?;
                target.set_table(table.clone());
                if outcome == Outcome::NotLanded {
                    waiting.push((target, changes));
                    continue;
                }
                // Any of our attempts may be the one that landed, so its deletes are read from the table.
                target.index.catch_up(&self.context.storage, &table).await?;
                target.index.settle(changes.last_segment).await?;
            }
            match (sealed, waiting.is_empty()) {
                (Outcome::Landed, false) => {
                    return Err(Error::stop("the catalog has applied a seal without its tables"));
                }
                (Outcome::Landed, true) => return Ok(()),
                (Outcome::NotLanded, true) if sealing.is_none() => return Ok(()),
                (Outcome::NotLanded, _) => {}
            }
        }
    }

    async fn plan(&self, target: &Target, changes: &Changes, seal: &Seal) -> Result<Plan> {
        let mut files = changes.data_files().await?;
        let (deletions, delete_file) = changes.resolve(&self.context, target).await?;
        files.extend(delete_file.clone());

        let base = target.table();
        let parent = if changes.cleared_at.is_some() { Parent::Replace } else { Parent::Extend };
        let mut draft = SnapshotDraft::new(MAIN_BRANCH, parent, files);
        draft.summary = seal::summary(seal.checkpoint, &seal.floor)?;
        let origin = &changes.mapping.origin;
        let is_redefined = parent == Parent::Replace || Origin::read(&base)?.as_ref() != Some(origin);
        draft.new_schema = is_redefined.then(|| changes.mapping.schema.clone());
        let progress = Progress {
            stamp: seal.stamp,
            checkpoint: seal.checkpoint,
            position: seal.floor.clone(),
            snapshot_id: draft.id,
            sequence_number: base.metadata().next_sequence_number(),
        };

        let mut commit = draft.build(&self.context.storage, &base).await?;
        commit.updates.push(progress.to_update()?);
        commit.updates.extend(is_redefined.then(|| origin.to_update()).transpose()?);
        end_staging(&mut commit);
        Ok(Plan { commit, progress, deletions, delete_file: delete_file.map(|file| file.file_path().to_owned()) })
    }
}

/// Whatever was staged is either published by this commit or abandoned. Its snapshots go with the branch: left for
/// expiry, they could take the published files with them.
fn end_staging(commit: &mut TableCommit) {
    if commit.base.metadata().properties().contains_key(Staging::PROPERTY) {
        commit.require_head(STAGING_BRANCH);
        commit.updates.push(TableUpdate::RemoveSnapshotRef { ref_name: STAGING_BRANCH.into() });
        commit.updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: commit.base.lineage(STAGING_BRANCH) });
        commit.updates.push(TableUpdate::RemoveProperties { removals: vec![Staging::PROPERTY.into()] });
    }
}

/// Each member with the record that it has, or will have once the plans land.
fn listing(cut: &Cut, plans: &[Plan]) -> Result<Vec<(Table, Progress)>> {
    let planned: std::collections::HashMap<_, _> =
        plans.iter().map(|plan| (plan.commit.base.name(), &plan.progress)).collect();
    let list = |member: &Member| {
        let table = member.target.table();
        let progress = match planned.get(table.name()) {
            Some(&progress) => progress.clone(),
            None => {
                Progress::read(&table)?.ok_or_else(|| Error::bug(format!("{} has no progress record", table.name())))?
            }
        };
        Ok((table, progress))
    };
    cut.members.iter().map(list).collect()
}
