//! One attempt's way in: recover, attach to the source, decide for each table whether it resumes, and copy the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use frazil_connector_api::{
    Attachment, Boundary, Error, ErrorKind, Feed, FeedWriter, FollowRequest, Position, Result, Resume, TableName,
    TableSchema,
};
use tracing::{info, warn};

use super::cache::Cache;
use super::copying::copy_all;
use super::follow::{Follower, Schedule};
use super::members::Members;
use super::{Memo, Pipeline, RunOptions};
use crate::checkpoint::{Author, Committer, Recovered, Standing};
use crate::config::OnGap;
use crate::lake::Table;
use crate::lake::records::dead_letters_table;
use crate::mapping::Mapping;
use crate::resources::{Budget, Pool, Workers};
use crate::writer::WriteContext;

/// Runs until the pipeline is done or anything fails.
pub(super) async fn attempt(
    pipeline: &Pipeline,
    options: &RunOptions,
    memo: &mut Memo,
    workers: &Workers,
) -> Result<()> {
    let budget = Budget::new(pipeline.document.memory);
    let (events, mut feed) = frazil_connector_api::feed(budget.feed_bytes());
    let starting = start(pipeline, options, memo, workers, budget, events, &feed);
    let outcome = match options.stop.run_until_cancelled(Box::pin(starting)).await {
        Some(Ok(follower)) => follower.run(&mut feed, options, memo).await.map_err(look_again),
        Some(Err(error)) => Err(error),
        None => Ok(()),
    };
    pipeline.status.update(|report| (report.is_following, report.pending_changes) = (false, 0));
    if tokio::time::timeout(std::time::Duration::from_secs(10), feed.close()).await.is_err() {
        warn!("the source did not confirm the end of the connection");
    }
    outcome
}

/// A gap is declared only by a start, on a fresh reading of the lake.
fn look_again(error: Error) -> Error {
    if *error.kind() == ErrorKind::Gap { error.into_kind(ErrorKind::Retry) } else { error }
}

async fn start<'a>(
    pipeline: &'a Pipeline,
    options: &RunOptions,
    memo: &mut Memo,
    workers: &Workers,
    budget: Budget,
    events: FeedWriter,
    feed: &Feed,
) -> Result<Follower<'a>> {
    let Pipeline { document, source, lake, status, .. } = pipeline;
    let mut recovered = Recovered::load(lake, &pipeline.name).await?;
    let cache = match &memo.cache {
        Some(cache) => cache.folder.clone(),
        None => {
            let root = document.cache_dir.clone().unwrap_or_else(|| lake.default_cache_dir());
            let cache = memo.cache.insert(Cache::lock(&root, &recovered.pipeline).await?).folder.clone();
            // The process that had the lock may have committed while we waited.
            recovered = Recovered::load(lake, &pipeline.name).await?;
            cache
        }
    };
    let author = author(pipeline, &recovered, memo)?;
    let (attachment, is_after_gap) = attach(pipeline, &recovered, memo.gap.take()).await?;
    let seal = recovered.seal.clone().filter(|_| !is_after_gap);
    let floor = seal.as_ref().map(|seal| seal.floor.source.clone());
    memo.can_copy = attachment.tables.is_some();
    status.update(|report| {
        report.holds_log = attachment.holds_log;
        (report.checkpoint, report.complete_through) =
            seal.as_ref().map_or((None, None), |s| (Some(s.checkpoint), s.complete_through));
    });
    floor.iter().for_each(|floor| feed.acknowledge(floor.clone()));
    let head = source.head().await?;

    let context = WriteContext::new(lake.storage().clone(), workers.clone(), budget, document.source.copy.connections);
    let members = Members::new(
        pipeline,
        author.clone(),
        context.clone(),
        Pool::new(budget.changes_bytes()),
        cache,
        recovered.tables.clone(),
    );
    let mut opening = Opening { pipeline, recovered: &recovered, memo, is_after_gap, members, tables: BTreeMap::new() };
    opening.open_dead_letters().await?;
    let to_copy = match attachment.tables {
        Some(tables) => opening.open_from_source(tables).await?,
        None => opening.open_from_lake().await.map(|()| Vec::new())?,
    };
    let Opening { mut members, mut tables, .. } = opening;

    let copied = copy_all(pipeline, &author, &context, &mut members, to_copy).await.map_err(look_again)?;
    let copied_at = copied.first().map(|(_, boundary)| boundary.clone());
    for (schema, boundary) in copied {
        tables.insert(schema.name.clone(), Resume { schema, after: Some(boundary.position) });
    }
    let mut not_before: Vec<_> =
        tables.values().filter_map(|resume| resume.after.clone()).chain(floor.clone()).collect();
    // A log that is read again replaces each table's rows, which must not show until it has caught up.
    not_before.extend(is_after_gap.then(|| head.position.clone()));
    let from = floor.or_else(|| copied_at.as_ref().map(|boundary| boundary.position.clone()));
    let request = FollowRequest { from, tables, once: options.once };
    source.follow(&author.pipeline, request, events).await.map_err(look_again)?;
    memo.has_followed = true;

    info!("following the log");
    status.update(|report| report.is_following = true);
    let schedule =
        Schedule::new(seal, not_before, copied_at.and_then(|Boundary { time, .. }| time), head, memo.is_contended);
    let committer = Committer::new(author, context, &recovered, document.checkpoint.idle_interval);
    Ok(Follower::new(pipeline, members, committer, schedule, workers.clone()))
}

/// A process takes the highest epoch that it finds at its start, plus one, and yields to any higher one after that.
fn author(pipeline: &Pipeline, recovered: &Recovered, memo: &mut Memo) -> Result<Author> {
    let found = recovered.highest_epoch;
    let epoch = match memo.epoch {
        Some(epoch) if !(memo.is_contended && epoch == found) => epoch,
        _ => found + 1,
    };
    memo.epoch = Some(epoch);
    let author = Author { lake: pipeline.lake.clone(), pipeline: recovered.pipeline.clone(), epoch };
    if found > epoch { Err(author.rival(found)) } else { Ok(author) }
}

/// Also says whether the floor had to be given up. `met` is a gap that the last attempt met in the log itself.
async fn attach(pipeline: &Pipeline, recovered: &Recovered, met: Option<Error>) -> Result<(Attachment, bool)> {
    let attached = pipeline.source.attach(&recovered.pipeline, recovered.floor()).await;
    match attached.and_then(|attachment| met.map_or(Ok(attachment), Err)) {
        Err(gap) if *gap.kind() == ErrorKind::Gap => {
            if recovered.is_stale(&pipeline.lake).await? {
                return Err(Error::new(ErrorKind::Retry, "another process has sealed a checkpoint meanwhile"));
            }
            accept_gap(pipeline, gap)?;
            Ok((pipeline.source.attach(&recovered.pipeline, None).await?, true))
        }
        attached => Ok((attached?, false)),
    }
}

fn accept_gap(pipeline: &Pipeline, gap: Error) -> Result<()> {
    match pipeline.document.source.on_gap {
        OnGap::Fail => return Err(gap),
        OnGap::Recopy => warn!("{gap}; copying again"),
    }
    Ok(())
}

struct Opening<'a, 'r> {
    pipeline: &'a Pipeline,
    recovered: &'r Recovered,
    memo: &'r Memo,
    is_after_gap: bool,
    members: Members<'a>,
    tables: BTreeMap<TableName, Resume>,
}

impl Opening<'_, '_> {
    /// The table with its mapping and position, if it can go on from there.
    fn resumable(&self, name: &TableName) -> Result<Option<(Table, Mapping, Position)>> {
        let table =
            self.recovered.tables.get(name).filter(|_| !self.is_after_gap && !self.memo.recopy.contains_key(name));
        let Some(table) = table else { return Ok(None) };
        match self.recovered.standing(table, &*self.pipeline.source)? {
            Standing::Unvouched => Ok(None),
            Standing::RolledBack(gap) => accept_gap(self.pipeline, gap).map(|()| None),
            Standing::At(position) => {
                let mapping = Mapping::stored(table)?;
                if mapping.is_none() {
                    warn!("another engine has altered the columns of {name}; copying it again");
                }
                Ok(mapping.map(|mapping| (table.clone(), mapping, position)))
            }
        }
    }

    async fn resume(&mut self, (table, mapping, position): (Table, Mapping, Position)) -> Result<()> {
        self.tables.insert(table.name().clone(), Resume { schema: mapping.source().clone(), after: Some(position) });
        self.members.resume(table, mapping).await
    }

    /// They are a record and not a mirror, so no gap or copy clears them.
    async fn open_dead_letters(&mut self) -> Result<()> {
        let Some(table) = self.recovered.tables.get(&dead_letters_table(&self.pipeline.name)) else { return Ok(()) };
        let Some(mapping) = Mapping::stored(table)? else { return Ok(()) };
        self.members.resume(table.clone(), mapping).await?;
        if !matches!(self.recovered.standing(table, &*self.pipeline.source)?, Standing::At(_)) {
            // Committing to it makes its record and its history agree again.
            self.members.writer(table.name())?.touch();
        }
        Ok(())
    }

    /// For a source that lists its tables. Returns those that need a copy.
    async fn open_from_source(&mut self, schemas: Vec<Arc<TableSchema>>) -> Result<Vec<Arc<TableSchema>>> {
        let mut to_copy = Vec::new();
        for schema in schemas {
            let name = &schema.name;
            // Without a floor, the source has promised to keep nothing.
            match self.resumable(name)?.filter(|_| self.recovered.seal.is_some()) {
                Some(found) if *found.1.source() == schema => self.resume(found).await?,
                found => {
                    if found.is_some() {
                        warn!("{name} has another definition in the source than in the lake; copying it again");
                    }
                    self.members.start_afresh(schema.clone()).await?;
                    to_copy.push(schema);
                }
            }
        }
        Ok(to_copy)
    }

    /// For a source that has only a log. It reads a table that we do not name from the beginning.
    async fn open_from_lake(&mut self) -> Result<()> {
        let (selection, own) = (self.pipeline.document.selection()?, dead_letters_table(&self.pipeline.name));
        for name in self.recovered.tables.keys().filter(|name| selection.includes(name) && **name != own) {
            let has_same_key =
                |mapping: &Mapping| selection.key(name).is_none_or(|key| key == mapping.source().key_names());
            match self.resumable(name)? {
                Some(found) if has_same_key(&found.1) => self.resume(found).await?,
                Some(_) => warn!("{name} has been given another key; reading it again from the beginning"),
                None if self.is_after_gap => warn!("{name} keeps its old rows unless the messages still name it"),
                None => {}
            }
        }
        for schema in self.memo.recopy.values().flatten() {
            self.members.start_afresh(schema.clone()).await?;
            self.tables.insert(schema.name.clone(), Resume { schema: schema.clone(), after: None });
        }
        Ok(())
    }
}
