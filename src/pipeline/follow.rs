//! Follows the log: applies events, and cuts checkpoints, which commit in the background one at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use frazil_connector_api::{Boundary, Error, ErrorKind, Event, Feed, Position, Result, Source, TableName};
use tokio::time::{Instant, MissedTickBehavior};
use tracing::{info, warn};

use super::members::Members;
use super::{Memo, Pipeline, RunOptions};
use crate::checkpoint::{Committer, Cut};
use crate::lake::records::Seal;
use crate::resources::{Task, Workers};

/// When asked to stop, we read on for this long to reach what the source had at that moment.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// And for this long to reach any boundary at all.
const STOP_TIME: Duration = Duration::from_secs(20);

/// Decides where a checkpoint may be cut, and whether one is worth it.
pub(super) struct Schedule {
    sealed: Option<Seal>,
    /// The last event, if that was a boundary.
    boundary: Option<Position>,
    /// Some table is already at each of these, so no cut may be before them.
    not_before: Vec<Position>,
    /// The source's time through which everything has been read.
    time: Option<DateTime<Utc>>,
    /// An end of the log, as the source gave it. Reaching it shows that we have everything up to its time.
    goal: Option<Boundary>,
    is_due: bool,
    must_seal: bool,
}

impl Schedule {
    pub fn new(
        sealed: Option<Seal>,
        not_before: Vec<Position>,
        copied_at: Option<DateTime<Utc>>,
        head: Boundary,
        must_seal: bool,
    ) -> Self {
        let time = sealed.as_ref().and_then(|seal| seal.complete_through).max(copied_at);
        Self {
            is_due: must_seal || copied_at.is_some(),
            sealed,
            boundary: None,
            not_before,
            time,
            goal: Some(head),
            must_seal,
        }
    }

    fn reach(&mut self, boundary: Boundary, source: &dyn Source) {
        self.not_before.retain(|position| !source.covers(&boundary.position, position));
        self.time = self.time.max(boundary.time);
        self.boundary = Some(boundary.position);
    }

    fn place(&self) -> Option<&Position> {
        self.boundary.as_ref().filter(|_| self.not_before.is_empty())
    }

    /// True at the moment that the goal is found to be reached.
    fn take_goal(&mut self, source: &dyn Source) -> bool {
        let is_reached =
            self.place().zip(self.goal.as_ref()).is_some_and(|(place, goal)| source.covers(place, &goal.position));
        if is_reached {
            self.time = self.time.max(self.goal.take().and_then(|goal| goal.time));
            self.is_due = true;
        }
        is_reached
    }

    fn has_been_idle_for(&self, time: Duration) -> bool {
        // A seal from the future, by a clock that was wrong, counts as old.
        self.sealed
            .as_ref()
            .is_none_or(|seal| (Utc::now() - seal.sealed_at).to_std().ok().is_none_or(|age| age >= time))
    }

    fn has_floor_moved(&self) -> bool {
        self.sealed.as_ref().map(|seal| &seal.floor.source) != self.place()
    }

    fn has_time_moved(&self) -> bool {
        self.sealed.as_ref().and_then(|seal| seal.complete_through) < self.time
    }
}

enum Committing {
    No(Box<Committer>),
    Yes(Task<(Box<Committer>, Cut, Seal)>),
    Failed,
}

impl Committing {
    /// Never ends while no commit is under way. Safe to cancel.
    async fn sealed(&mut self) -> Result<(Cut, Seal)> {
        let Self::Yes(task) = self else { return std::future::pending().await };
        let outcome = task.await;
        *self = Self::Failed;
        let (committer, cut, seal) = outcome?;
        *self = Self::No(committer);
        Ok((cut, seal))
    }
}

pub(super) struct Follower<'a> {
    pipeline: &'a Pipeline,
    members: Members<'a>,
    committing: Committing,
    schedule: Schedule,
    workers: Workers,
    stopping_since: Option<Instant>,
    /// The tables that this attempt has started afresh because an earlier one asked for it.
    afresh: BTreeSet<TableName>,
}

impl<'a> Follower<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        members: Members<'a>,
        committer: Committer,
        schedule: Schedule,
        workers: Workers,
    ) -> Self {
        Self {
            pipeline,
            members,
            committing: Committing::No(Box::new(committer)),
            schedule,
            workers,
            stopping_since: None,
            afresh: BTreeSet::new(),
        }
    }

    /// Also when reading fails, what came before the failure is committed if it ends at a boundary.
    pub async fn run(mut self, feed: &mut Feed, options: &RunOptions, memo: &mut Memo) -> Result<()> {
        self.afresh = memo.recopy.keys().cloned().collect();
        let read = self.read(feed, options, memo).await;
        match (read, self.commit_last(feed, memo).await) {
            // A source that has failed can seldom confirm a checkpoint either, and the first error says more.
            (Err(first), Err(last)) if matches!(last.kind(), ErrorKind::Unavailable | ErrorKind::Recopy(_)) => {
                Err(first)
            }
            (read, committed) => committed.and(read),
        }
    }

    async fn read(&mut self, feed: &mut Feed, options: &RunOptions, memo: &mut Memo) -> Result<()> {
        let (source, interval) = (&*self.pipeline.source, self.pipeline.document.checkpoint.interval);
        let mut ticks = tokio::time::interval_at(Instant::now() + interval, interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let stopping_for = self.stopping_since.map(|since| since.elapsed());
            let is_done = self.schedule.take_goal(source) && (options.once || stopping_for.is_some());
            if is_done || (self.schedule.place().is_some() && stopping_for >= Some(DRAIN_TIME)) {
                return Ok(());
            }
            if stopping_for >= Some(STOP_TIME) {
                warn!("stopping in the middle of a large transaction; the next run goes on from the last checkpoint");
                return Ok(());
            }
            if self.schedule.is_due {
                self.cut();
            }
            tokio::select! {
                biased;
                sealed = self.committing.sealed() => self.on_sealed(sealed?, feed, memo),
                () = options.stop.cancelled(), if stopping_for.is_none() => {
                    self.stopping_since = Some(Instant::now());
                    ticks = tokio::time::interval(Duration::from_millis(100));
                    if let Ok(head) = tokio::time::timeout(DRAIN_TIME, source.head()).await {
                        self.schedule.goal = Some(head?);
                    }
                }
                _ = ticks.tick() => self.on_tick().await?,
                event = feed.next() => {
                    memo.gap = event.as_ref().err().filter(|error| *error.kind() == ErrorKind::Gap).cloned();
                    self.apply(event?, memo).await?;
                }
            }
        }
    }

    async fn on_tick(&mut self) -> Result<()> {
        if self.stopping_since.is_some() {
            return Ok(());
        }
        if self.members.is_changed() || self.schedule.goal.is_some() {
            self.schedule.is_due = true;
        } else if self.is_idle_seal_due() {
            self.schedule.goal = Some(self.pipeline.source.head().await?);
        }
        Ok(())
    }

    async fn apply(&mut self, event: Event, memo: &mut Memo) -> Result<()> {
        self.schedule.boundary = None;
        match event {
            Event::Boundary(boundary) => self.schedule.reach(boundary, &*self.pipeline.source),
            Event::Changes(table, batch) => self.members.route(&table, batch).await?,
            Event::Truncate(table) => self.members.writer(&table)?.truncate(),
            Event::Schema(schema) => {
                if let Err(reason) = self.members.announce(schema.clone()).await? {
                    self.afresh.remove(&schema.name);
                    let cause = format!("{} must be written again, since {reason}", schema.name);
                    memo.has_advanced |=
                        memo.recopy.insert(schema.name.clone(), Some(schema.clone())) != Some(Some(schema));
                    return Err(Error::new(ErrorKind::Retry, cause));
                }
            }
        }
        Ok(())
    }

    /// Up to half an interval early, or it would often slip to the tick after.
    fn is_idle_seal_due(&self) -> bool {
        let checkpoint = &self.pipeline.document.checkpoint;
        self.schedule
            .has_been_idle_for(checkpoint.idle_interval - checkpoint.interval.min(checkpoint.idle_interval) / 2)
    }

    /// Starts a checkpoint, if we are at a boundary, none is under way, and it would record anything.
    fn cut(&mut self) {
        let (Some(position), Committing::No(_)) = (self.schedule.place().cloned(), &self.committing) else { return };
        self.schedule.is_due = false;
        let schedule = &self.schedule;
        let is_worthwhile = self.members.is_changed()
            || schedule.must_seal
            || (self.stopping_since.is_some() && schedule.has_floor_moved())
            || (self.is_idle_seal_due() && (schedule.has_floor_moved() || schedule.has_time_moved()));
        if !is_worthwhile {
            return;
        }
        let Committing::No(mut committer) = std::mem::replace(&mut self.committing, Committing::Failed) else { return };
        let cut = Cut { boundary: Boundary { position, time: schedule.time }, members: self.members.cut() };
        let source = self.pipeline.source.clone();
        self.committing = Committing::Yes(self.workers.spawn(async move {
            source.confirm().await?;
            let seal = committer.commit(&cut).await?;
            Ok((committer, cut, seal))
        }));
    }

    async fn commit_last(&mut self, feed: &Feed, memo: &mut Memo) -> Result<()> {
        self.await_commit(feed, memo).await?;
        self.cut();
        self.await_commit(feed, memo).await
    }

    async fn await_commit(&mut self, feed: &Feed, memo: &mut Memo) -> Result<()> {
        if matches!(self.committing, Committing::Yes(_)) {
            let sealed = self.committing.sealed().await?;
            self.on_sealed(sealed, feed, memo);
        }
        Ok(())
    }

    fn on_sealed(&mut self, (cut, seal): (Cut, Seal), feed: &Feed, memo: &mut Memo) {
        // The only place where the source is let off its log.
        feed.acknowledge(seal.floor.source.clone());
        (memo.has_advanced, memo.is_contended, self.schedule.must_seal) = (true, false, false);

        let (status, mut changed) = (&self.pipeline.status, 0);
        for (target, changes) in
            cut.members.iter().filter_map(|member| Some((&member.target, member.changes.as_ref()?)))
        {
            if changes.cleared_at.is_some() && self.afresh.remove(changes.mapping.name()) {
                memo.recopy.remove(changes.mapping.name());
            }
            status.update_table(changes.mapping.name(), |report| {
                (report.rows, report.copy) = (target.index.committed_rows(), None);
                report.committed += changes.counts;
            });
            changed += 1;
        }
        status.update(|report| {
            (report.checkpoint, report.complete_through) = (Some(seal.checkpoint), seal.complete_through);
            report.checkpoints_sealed += 1;
        });
        info!(tables_changed = changed, "sealed checkpoint {}", seal.checkpoint);
        self.schedule.sealed = Some(seal);
    }
}
