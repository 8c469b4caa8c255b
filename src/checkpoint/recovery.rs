//! Reads from the lake who the pipeline is, and where each of its tables stands.

use std::collections::{BTreeMap, HashMap};

use frazil_connector_api::{Error, ErrorKind, PipelineId, Position, Result, Source, TableName};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use uuid::Uuid;

use super::{history, seal};
use crate::lake::records::{
    CopyPlan, Namespace, OWN_NAMESPACE, Origin, Owner, Progress, Record, Seal, Staging, Sweep, checkpoints_table,
    stamps,
};
use crate::lake::{Lake, Table, keep_ids_after};

pub(crate) struct Recovered {
    pub pipeline: PipelineId,
    pub seals: Table,
    pub seal: Option<Seal>,
    /// The pipeline's other tables, whether or not they are still selected.
    pub tables: BTreeMap<TableName, Table>,
    pub highest_epoch: u64,
    pub last_checkpoint: u64,
    /// The last that a sweep records. It is later than the seal if the checkpoints table was restored.
    pub last_swept: u64,
    listed: HashMap<Uuid, u64>,
}

pub(crate) enum Standing {
    /// The table is complete through this position, and goes on from it.
    At(Position),
    /// Nothing says what the table holds, so it starts with a copy.
    Unvouched,
    /// Someone has taken committed changes out of it. Holds the gap.
    RolledBack(Error),
}

/// The pipeline of that name and its checkpoints table, if the lake has it.
pub(crate) async fn find_pipeline(lake: &Lake, name: &str) -> Result<Option<(PipelineId, Table)>> {
    lake.catalog().load(&checkpoints_table(name)).await?.map(|seals| identify(name, seals)).transpose()
}

/// The tables of the pipeline of that name that can be read, followed or not, and with its own.
pub(crate) fn tables_of<'a>(lake: &'a Lake, name: &'a str) -> BoxStream<'a, Result<Table>> {
    let find = async move {
        let Some((pipeline, seals)) = find_pipeline(lake, name).await? else {
            return Ok::<_, Error>(futures::stream::empty().boxed());
        };
        let is_ours =
            move |table: &Table| Owner::read(table).ok().flatten().is_some_and(|owner| owner.pipeline == pipeline.uuid);
        let all = lake.load_all(lake.names_near(&seals).await?);
        Ok(all.try_filter_map(move |(_, table)| futures::future::ok(table.ok().filter(is_ours))).boxed())
    };
    futures::stream::once(find).try_flatten().boxed()
}

fn identify(name: &str, seals: Table) -> Result<(PipelineId, Table)> {
    let owner = Owner::read(&seals)?.filter(|owner| owner.name == name).ok_or_else(|| {
        Error::stop(format!("the lake has a table {} that is not this pipeline's", seals.name()))
            .remedy("give the pipeline another name with `--set name=NAME`")
    })?;
    Ok((PipelineId { name: owner.name, uuid: owner.pipeline }, seals))
}

impl Recovered {
    /// Makes the checkpoints table, and with it the pipeline's identity, if this is its first start.
    pub async fn load(lake: &Lake, name: &str) -> Result<Self> {
        let (pipeline, seals) = match find_pipeline(lake, name).await? {
            Some(found) => found,
            None => {
                let table = checkpoints_table(name);
                let schema = seal::mapping(table.clone())?.schema.as_ref().clone();
                let owner = Owner { name: name.to_owned(), pipeline: Uuid::new_v4() };
                let mut records = owner.to_properties()?;
                records.extend(Namespace::to_properties(OWN_NAMESPACE).into_iter().filter(|_| !lake.is_embedded()));
                identify(name, lake.catalog().create(&table, schema, records).await?)?
            }
        };
        lake.check_owns(&seals)?;
        // The seal is read before the tables, so that no table seems to be behind it merely because it was read first.
        let seal = Seal::read(&seals)?;
        let mut listed = HashMap::new();
        if let Some(seal) = &seal {
            keep_ids_after(seal.files_after);
            listed = seal::members(lake.storage(), &seals, seal).await?.unwrap_or_else(|| {
                tracing::warn!("the rows of the last seal are gone from {}, so it vouches for no table", seals.name());
                HashMap::new()
            });
        }

        let mut highest_epoch = seal.as_ref().map_or(0, |seal| seal.stamp.epoch);
        let mut last_checkpoint = seal.as_ref().map_or(0, |seal| seal.checkpoint);
        let (mut tables, mut last_swept) = (BTreeMap::new(), 0);
        let names = lake.names_near(&seals).await?.into_iter().filter(|table| table != seals.name());
        let mut loads = lake.load_all(names.collect());
        while let Some((_, table)) = loads.try_next().await? {
            // Another's table that we cannot read is no concern of ours. One of ours fails again when it is opened.
            let Ok(table) = table else { continue };
            if Owner::read(&table).ok().flatten().is_some_and(|owner| owner.pipeline == pipeline.uuid) {
                highest_epoch =
                    stamps(&table)?.iter().flatten().fold(highest_epoch, |most, stamp| most.max(stamp.epoch));
                let checkpoints =
                    [Progress::read(&table)?.map(|r| r.checkpoint), Staging::read(&table)?.map(|r| r.checkpoint)];
                last_checkpoint = checkpoints.into_iter().flatten().fold(last_checkpoint, u64::max);
                last_swept = last_swept.max(Sweep::read(&table)?.unwrap_or_default().checkpoint);
                tables.insert(table.name().clone(), table);
            }
        }
        let last_checkpoint = last_checkpoint.max(last_swept);
        Ok(Self { pipeline, seals, seal, tables, highest_epoch, last_checkpoint, last_swept, listed })
    }

    /// Where the source has promised to keep its log from.
    pub fn floor(&self) -> Option<&Position> {
        self.seal.as_ref().filter(|seal| !seal.notes.is_detached).map(|seal| &seal.floor.source)
    }

    /// The table's staged copy, if it can go on, and from where.
    pub fn staged(&self, table: &Table, source: &dyn Source) -> Result<Option<(Origin, CopyPlan, Position)>> {
        let (Some(seal), Some(Staging { checkpoint, position, copy: Some((origin, plan)), .. })) =
            (&self.seal, Staging::read(table)?)
        else {
            return Ok(None);
        };
        Ok(if checkpoint > seal.checkpoint && source.covers(&position.source, &seal.floor.source) {
            Some((origin, plan, position.source))
        } else {
            (seal.copies.get(&table.metadata().uuid()) == Some(&Some(checkpoint)))
                .then(|| (origin, plan, seal.floor.source.clone()))
        })
    }

    pub fn standing(&self, table: &Table, source: &dyn Source) -> Result<Standing> {
        let Some(progress) = Progress::read(table)? else { return Ok(Standing::Unvouched) };
        let listed = self.listed.get(&table.metadata().uuid());
        // It came after the seal, or landed so late that the seal has an earlier record.
        let is_newer = |seal: &Seal| progress.checkpoint > listed.copied().unwrap_or(seal.checkpoint);
        // A catalog whose transactions are not atomic can take a table from one writer, and the seal from another.
        let is_anothers = self
            .seal
            .as_ref()
            .is_some_and(|seal| seal.checkpoint == progress.checkpoint && seal.floor != progress.position);
        if listed.is_some_and(|&listed| progress.checkpoint < listed || (progress.checkpoint == listed && is_anothers))
        {
            let cause = format!("{} was set back to checkpoint {}, behind its seal", table.name(), progress.checkpoint);
            return Ok(Standing::RolledBack(Error::gap(cause)));
        }
        let own = progress.position.source.clone();
        // An older record that the seal passed over may be of a log that has since been given up, so its position
        // proves nothing, however far on it seems.
        let position = match &self.seal {
            None => own,
            Some(seal) if is_newer(seal) && source.covers(&own, &seal.floor.source) => own,
            Some(seal) if listed.is_some() => seal.floor.source.clone(),
            Some(_) => return Ok(Standing::Unvouched),
        };
        match history::check(table) {
            Err(gap) if *gap.kind() == ErrorKind::Gap => Ok(Standing::RolledBack(gap)),
            checked => checked.map(|()| Standing::At(position)),
        }
    }

    /// Whether another process has sealed since this was read, which would explain what looks like a gap.
    pub async fn is_stale(&self, lake: &Lake) -> Result<bool> {
        let now = find_pipeline(lake, &self.pipeline.name).await?;
        Ok(now.map(|(_, seals)| Seal::read(&seals)).transpose()?.flatten() != self.seal)
    }
}
