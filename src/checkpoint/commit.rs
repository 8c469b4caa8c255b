//! Commits one checkpoint: a snapshot for each changed table, and then the seal.

use std::time::{Duration, Instant};

use frazil_connector_api::{Error, ErrorKind, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::sync::OwnedMutexGuard;

use super::plan::{MainPlan, copies, listing, plan};
use super::{Author, Cut, Gate, Member, Outcome, Recovered, Retries, Turns, Work, seal};
use crate::index;
use crate::lake::records::{Positions, Record, Seal, Stamp, Sweep, dead_letters_table};
use crate::lake::{CommitOutcome, Table};
use crate::writer::{Changes, Target, WriteContext};

/// The longest that a checkpoint waits for another process's turn.
const MAX_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Committer {
    author: Author,
    context: WriteContext,
    turns: Turns,
    seals: Table,
    last_checkpoint: u64,
    /// Sweeps up to this checkpoint came before any of our files.
    swept_before: u64,
    /// Tables that do not change are looked at this often, in case one was dropped or rolled back.
    review_interval: Duration,
    last_review: Instant,
    /// Is told of each attempt that another commit has got in before.
    on_conflict: Box<dyn Fn() + Send + Sync>,
}

impl Committer {
    pub fn new(
        author: Author,
        context: WriteContext,
        recovered: &Recovered,
        review_interval: Duration,
        gate: Gate,
    ) -> Self {
        let (seals, last_checkpoint) = (recovered.seals.clone(), recovered.last_checkpoint);
        let swept_before = recovered.last_swept;
        let turns = Turns::new(&author.lake, &author.pipeline.name, gate);
        let (last_review, on_conflict) = (Instant::now(), Box::new(|| {}));
        Self { author, context, turns, seals, last_checkpoint, swept_before, review_interval, last_review, on_conflict }
    }

    pub fn on_conflict(self, observe: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_conflict: Box::new(observe), ..self }
    }

    /// When this returns, the checkpoint is sealed. After an error nothing is known, and the pipeline must recover.
    pub async fn commit(&mut self, cut: &Cut) -> Result<Seal> {
        let seal = Seal {
            stamp: self.author.stamp(),
            checkpoint: self.last_checkpoint + 1,
            floor: Positions { source: cut.boundary.position.clone() },
            complete_through: cut.boundary.time,
            sealed_at: chrono::Utc::now(),
            files_after: cut.files_after,
            copies: copies(cut, self.last_checkpoint + 1)?,
            notes: cut.notes.clone(),
        };
        if self.last_review.elapsed() >= self.review_interval {
            self.review(cut, seal.stamp).await?;
        }
        let mut waiting: Vec<_> = cut.members.iter().filter(|member| !member.is_idle()).collect();
        // Maintenance need not wait while the files are being written.
        for changes in waiting.iter().filter_map(|member| member.changes()) {
            changes.files().await?;
        }
        let _entered = self.enter(seal.stamp).await?;
        self.each(waiting.iter().map(|member| self.refresh(&member.target, seal.stamp).boxed()).collect()).await?;
        // A lost table shows as a gap, and lost dead letters would not.
        if !self.author.lake.catalog().commits_atomically() {
            let letters = dead_letters_table(&self.author.pipeline.name);
            let first = waiting.extract_if(.., |member| *member.target.table().name() == letters).collect();
            self.land(&seal, first, None).await?;
        }
        if !self.author.lake.catalog().commits_several_tables() {
            self.land(&seal, std::mem::take(&mut waiting), None).await?;
        }
        self.land(&seal, waiting, Some(cut)).await?;
        self.turns.release().await;
        self.last_checkpoint = seal.checkpoint;
        cut.members.iter().filter_map(Member::changes).for_each(Changes::settle);
        Ok(seal)
    }

    /// The checkpoints table as of the last seal.
    pub fn seals(&self) -> &Table {
        &self.seals
    }

    /// Takes the gate, after any turn of another process. The checkpoints table is current then.
    async fn enter(&mut self, ours: Stamp) -> Result<OwnedMutexGuard<()>> {
        let mut entered = self.turns.enter().await;
        self.seals = self.current(&self.seals, ours).await?;
        if self.turns.anothers(&self.seals)?.is_some() {
            drop(entered);
            self.turns.wait(&self.seals, MAX_WAIT).await?;
            entered = self.turns.enter().await;
            self.seals = self.current(&self.seals, ours).await?;
        }
        Ok(entered)
    }

    /// Maintenance commits between checkpoints, and an attempt on the version before would be in vain.
    async fn current(&self, table: &Table, ours: Stamp) -> Result<Table> {
        match self.author.lake.catalog().is_current(table).await? {
            true => Ok(table.clone()),
            false => Ok(self.author.reload(table, ours).await?.0),
        }
    }

    async fn refresh(&self, target: &Target, ours: Stamp) -> Result<()> {
        self.current(&target.table(), ours).await.map(|table| target.set_table(table))
    }

    /// One job for each of some tables, side by side.
    async fn each<T>(&self, jobs: Vec<BoxFuture<'_, Result<T>>>) -> Result<Vec<T>> {
        futures::stream::iter(jobs).buffered(self.author.lake.tables_at_once()).try_collect().await
    }

    /// Looks at the idle tables. Their indexes follow, or they would name files that compaction has long replaced.
    async fn review(&mut self, cut: &Cut, ours: Stamp) -> Result<()> {
        let idle = || cut.members.iter().filter(|member| member.is_idle());
        self.each(idle().map(|member| self.refresh(&member.target, ours).boxed()).collect()).await?;
        for Member { target, .. } in idle().filter(|member| matches!(member.work, Work::Live(_))) {
            target.index.catch_up(&self.context.storage, &target.table()).await?;
        }
        self.last_review = Instant::now();
        Ok(())
    }

    /// Goes on until all these tables have landed: together with the seal of `sealing`, or else each on its own.
    async fn land(&mut self, seal: &Seal, mut waiting: Vec<&Member>, mut sealing: Option<&Cut>) -> Result<()> {
        let mut retries = Retries::default();
        while sealing.is_some() || !waiting.is_empty() {
            let started = Instant::now();
            let outcome = match sealing {
                Some(_) => self.attempt(seal, &waiting, sealing).await?,
                None => self.attempt_each(seal, &mut waiting).await?,
            };
            if matches!(outcome, CommitOutcome::Conflict) {
                (self.on_conflict)();
            }
            if let Some(mut tables) = retries.judge(outcome).await? {
                self.seals = tables.pop().unwrap_or_else(|| self.seals.clone());
                return Ok(());
            }

            self.turns.ask_if_starved(&retries, started.elapsed()).await;
            // The seal is read first. It lands last, so if it has, the tables are then seen to have landed too. Any that
            // a catalog has passed over follows it, before the source hears of this checkpoint.
            let (seals, sealed) = self.author.reload(&self.seals, seal.stamp).await?;
            (self.seals, sealing) = (seals, sealing.filter(|_| sealed == Outcome::NotLanded));
            let mut outcomes = self
                .each(waiting.iter().map(|member| self.look_again(member, seal).boxed()).collect())
                .await?
                .into_iter();
            waiting.retain(|_| outcomes.next() == Some(Outcome::NotLanded));
        }
        Ok(())
    }

    async fn attempt(&self, seal: &Seal, members: &[&Member], sealing: Option<&Cut>) -> Result<CommitOutcome> {
        members.iter().try_for_each(|member| self.check_unswept(&member.target.table(), seal))?;
        let plans = self.each(members.iter().map(|member| plan(&self.context, member, seal).boxed()).collect()).await?;
        let mut commits: Vec<_> = plans.iter().map(|plan| plan.commit.clone()).collect();
        if let Some(cut) = sealing {
            commits.push(seal::build(&self.context, &self.seals, seal, &listing(cut, &plans)?).await?);
        }
        let outcome = self.author.lake.catalog().commit(commits).await?;
        if let CommitOutcome::Committed(tables) = &outcome {
            for ((member, plan), table) in members.iter().zip(&plans).zip(tables) {
                member.target.set_table(table.clone());
                if let Some((changes, main)) = member.changes().zip(plan.main.as_ref()) {
                    self.update_index(&member.target, changes, main).await?;
                }
            }
        }
        Ok(outcome)
    }

    /// Our files may have been taken for orphans after another writer's seal, or after our own if the catalog has
    /// passed over the table. A sweep moves `main`, so none can come between this look and the commit.
    fn check_unswept(&self, table: &Table, ours: &Seal) -> Result<()> {
        let Some(sweep) = Sweep::read(table)?.filter(|sweep| sweep.checkpoint > self.swept_before) else {
            return Ok(());
        };
        let known = Seal::read(&self.seals)?.filter(|known| known.checkpoint >= sweep.checkpoint);
        if known.is_none() || sweep.checkpoint >= ours.checkpoint {
            let cause = format!("the files for {} may have been removed as orphans meanwhile", table.name());
            return Err(Error::new(ErrorKind::Retry, cause));
        }
        Ok(())
    }

    /// Leaves in `waiting` those that are not known to have landed, and returns the least certain outcome.
    async fn attempt_each(&self, seal: &Seal, waiting: &mut Vec<&Member>) -> Result<CommitOutcome> {
        let outcomes = self.each(waiting.chunks(1).map(|one| self.attempt(seal, one, None).boxed()).collect()).await?;
        let mut has_landed = outcomes.iter().map(|outcome| matches!(outcome, CommitOutcome::Committed(_)));
        waiting.retain(|_| has_landed.next() == Some(false));
        let unknown = outcomes.into_iter().find(|outcome| matches!(outcome, CommitOutcome::Unknown(_)));
        Ok(unknown.unwrap_or(if waiting.is_empty() {
            CommitOutcome::Committed(Vec::new())
        } else {
            CommitOutcome::Conflict
        }))
    }

    async fn look_again(&self, member: &Member, seal: &Seal) -> Result<Outcome> {
        let target = &member.target;
        let (table, outcome) = self.author.reload(&target.table(), seal.stamp).await?;
        target.set_table(table.clone());
        if let Some(changes) = member.changes().filter(|_| outcome == Outcome::Landed) {
            // Any of our attempts may be the one that landed, so its deletes are read from the table.
            target.index.catch_up(&self.context.storage, &table).await?;
            target.index.settle(changes.last_segment).await?;
        }
        Ok(outcome)
    }

    async fn update_index(&self, target: &Target, changes: &Changes, landed: &MainPlan) -> Result<()> {
        if landed.numbers_old_rows {
            target.index.catch_up(&self.context.storage, &target.table()).await?;
        } else {
            target.index.apply(&index::Commit {
                snapshot_id: landed.progress.snapshot_id,
                sequence_number: landed.progress.sequence_number,
                clears: changes.cleared_at.is_some(),
                segments: changes.cleared_at.unwrap_or(0)..=changes.last_segment,
                deletions: &landed.deletions,
                delete_files: landed.delete_files.as_deref(),
                first_row_ids: &landed.first_row_ids,
            });
        }
        target.index.settle(changes.last_segment).await
    }
}
