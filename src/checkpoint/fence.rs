//! Tells our commits from another writer's. Safety comes from the catalog; epochs only decide who yields.

use std::time::Duration;

use frazil_connector_api::{Error, ErrorKind, PipelineId, Result};
use iceberg::spec::MAIN_BRANCH;
use uuid::Uuid;

use super::{find_pipeline, history};
use crate::lake::records::{Record, Seal, Stamp, stamps};
use crate::lake::{CommitOutcome, Lake, Parent, SnapshotDraft, Table, keep_ids_after};
use crate::resources::Workers;

/// One process's hold on one pipeline.
#[derive(Clone)]
pub(crate) struct Author {
    pub lake: Lake,
    pub pipeline: PipelineId,
    pub epoch: u64,
}

/// What a reload says of a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Landed,
    /// The records are those that it was built on, though another engine may have committed.
    NotLanded,
}

impl Author {
    /// For a new commit, and all of its retries.
    pub fn stamp(&self) -> Stamp {
        Stamp { pipeline: self.pipeline.uuid, epoch: self.epoch, commit_id: Uuid::new_v4() }
    }

    /// The error for having met a record that another process wrote at that epoch.
    pub fn rival(&self, epoch: u64) -> Error {
        let name = &self.pipeline.name;
        if epoch <= self.epoch {
            return Error::new(ErrorKind::Contended, format!("another process has committed to the pipeline {name}"))
                .remedy("run one process for each pipeline");
        }
        let cause = format!("another process has taken over the pipeline {name} in this lake, so this one stops");
        Error::new(ErrorKind::Superseded, cause).remedy("nothing is lost or doubled; run one process for each pipeline")
    }

    /// Puts our stamp on the last seal, which the other writer's next commit then meets. A whole checkpoint could take
    /// longer than the time between two of its own, again and again.
    pub async fn claim(&self) -> Result<()> {
        let mut retries = Retries::default();
        loop {
            let Some((_, seals)) = find_pipeline(&self.lake, &self.pipeline.name).await? else { return Ok(()) };
            let Some(seal) = Seal::read(&seals)? else { return Ok(()) };
            if seal.stamp.epoch > self.epoch {
                return Err(self.rival(seal.stamp.epoch));
            }
            keep_ids_after(seal.files_after);
            let draft = SnapshotDraft::new(MAIN_BRANCH, Parent::Extend, Vec::new());
            let mut commit = draft.build(self.lake.storage(), &Workers::new(), &seals).await?;
            commit.updates.push(Seal { stamp: self.stamp(), ..seal }.to_update()?);
            if retries.judge(self.lake.catalog().commit(vec![commit]).await?).await?.is_some() {
                return Ok(());
            }
        }
    }

    /// Reads a table again. Every version that a checkpoint builds on must pass these checks.
    pub async fn reload(&self, base: &Table, ours: Stamp) -> Result<(Table, Outcome)> {
        let name = base.name();
        let table =
            self.lake.catalog().load(name).await?.filter(|table| table.metadata().uuid() == base.metadata().uuid());
        let table = table.ok_or_else(|| Error::new(ErrorKind::Retry, format!("{name} was dropped from the lake")))?;

        let (before, now) = (stamps(base)?, stamps(&table)?);
        let mut new =
            now.iter().zip(before).filter(|(now, before)| *now != before).filter_map(|(now, _)| *now).peekable();
        let outcome = match new.peek() {
            Some(_) => match new.filter(|stamp| *stamp != ours).map(|stamp| stamp.epoch).max() {
                Some(epoch) => return Err(self.rival(epoch)),
                None => Outcome::Landed,
            },
            None if now != before => {
                return Err(Error::new(ErrorKind::Retry, format!("a record was removed from {name}")));
            }
            None => Outcome::NotLanded,
        };
        let layout = |table: &Table| {
            let metadata = table.metadata();
            (
                metadata.current_schema_id(),
                metadata.last_column_id(),
                metadata.default_partition_spec_id(),
                metadata.format_version(),
            )
        };
        if outcome == Outcome::NotLanded && layout(&table) != layout(base) {
            return Err(Error::new(ErrorKind::Retry, format!("another engine has altered {name}")));
        }
        if table.head(MAIN_BRANCH) != base.head(MAIN_BRANCH) {
            history::check(&table)?;
        }
        Ok((table, outcome))
    }
}

/// Paces the attempts at one commit, and ends them.
#[derive(Default)]
pub(crate) struct Retries {
    attempts: u32,
    pub(super) conflicts: u32,
}

impl Retries {
    const MAX_CONFLICTS: u32 = 30;
    const MAX_UNKNOWN: u32 = 8;

    /// The new versions if the commit landed. Otherwise waits, after which the caller must reload.
    pub async fn judge(&mut self, outcome: CommitOutcome) -> Result<Option<Vec<Table>>> {
        self.attempts += 1;
        match outcome {
            CommitOutcome::Committed(tables) => return Ok(Some(tables)),
            CommitOutcome::Unknown(error) if self.attempts > Self::MAX_UNKNOWN + self.conflicts => return Err(error),
            CommitOutcome::Unknown(error) => tracing::warn!("a commit may or may not have landed: {error}"),
            CommitOutcome::Conflict if self.conflicts >= Self::MAX_CONFLICTS => {
                return Err(Error::new(ErrorKind::Retry, "other engines keep committing to the tables before we can")
                    .remedy("have them commit less often"));
            }
            CommitOutcome::Conflict => self.conflicts += 1,
        }
        let longest = Duration::from_millis(5 << self.attempts.min(8));
        tokio::time::sleep(longest.mul_f64(rand::random())).await;
        Ok(None)
    }
}
