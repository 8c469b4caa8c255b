//! The pipeline's tables: opens them, routes changes to their writers, and shares the memory between them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use frazil_connector_api::{ChangeBatch, Error, Result, TableName, TableSchema};
use iceberg::spec::FormatVersion;

use super::{Pipeline, Status};
use crate::checkpoint::{Author, Member};
use crate::index::KeyIndex;
use crate::lake::Table;
use crate::lake::records::{Owner, Record, dead_letters_table, is_own_table, stamps};
use crate::mapping::{Mapping, dead_letters};
use crate::resources::Pool;
use crate::writer::{TableWriter, Target, WriteContext};

pub(super) struct Members<'a> {
    pipeline: &'a Pipeline,
    author: Author,
    context: WriteContext,
    cache: PathBuf,
    /// The pipeline's tables as they were at recovery.
    recovered: BTreeMap<TableName, Table>,
    writers: BTreeMap<TableName, TableWriter>,
    dead_letters: TableName,
    pool: Pool,
    /// No less than what the writers hold.
    buffered_bytes: usize,
}

impl<'a> Members<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        author: Author,
        context: WriteContext,
        pool: Pool,
        cache: PathBuf,
        recovered: BTreeMap<TableName, Table>,
    ) -> Self {
        let dead_letters = dead_letters_table(&author.pipeline.name);
        Self {
            pipeline,
            author,
            context,
            cache,
            recovered,
            writers: BTreeMap::new(),
            dead_letters,
            pool,
            buffered_bytes: 0,
        }
    }

    pub fn writer(&mut self, table: &TableName) -> Result<&mut TableWriter> {
        self.writers.get_mut(table).ok_or_else(|| Error::bug(format!("the connector gave no schema for {table}")))
    }

    /// Opens a table that goes on with the rows that it has.
    pub async fn resume(&mut self, table: Table, mapping: Mapping) -> Result<()> {
        let index = self.index(&table, &mapping, true).await?;
        let indexed = index.catch_up(&self.context.storage, &table).await?;
        if indexed > 0 {
            tracing::info!("{}: indexed the keys of {indexed} files", table.name());
        }
        self.status().update_table(table.name(), |report| report.rows = index.committed_rows());
        self.add(table, index, mapping);
        Ok(())
    }

    /// Opens or makes a table whose rows the next checkpoint replaces.
    pub async fn start_afresh(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        let name = &schema.name;
        if is_own_table(&self.author.pipeline.name, name) {
            return Err(Error::stop(format!("the source's table {name} has the name of one of the pipeline's own"))
                .remedy("give the pipeline another name with `--set name=NAME`"));
        }
        self.replace(schema).await
    }

    async fn replace(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        let table = match self.recovered.get(&schema.name) {
            Some(table) => table.clone(),
            None => self.create(&schema).await?,
        };
        let mapping = Mapping::fresh(schema, Some(&table))?;
        let index = self.index(&table, &mapping, false).await?;
        self.add(table, index, mapping).clear();
        Ok(())
    }

    async fn create(&self, schema: &Arc<TableSchema>) -> Result<Table> {
        let (name, catalog) = (&schema.name, self.author.lake.catalog());
        let ours = Owner { name: self.author.pipeline.name.clone(), pipeline: self.author.pipeline.uuid };
        let table = match catalog.load(name).await? {
            Some(table) => table,
            None => {
                catalog
                    .create(name, Mapping::fresh(schema.clone(), None)?.schema.as_ref().clone(), ours.to_properties()?)
                    .await?
            }
        };
        let taken = |by: String| Error::stop(format!("the lake already has a table {name}, which {by}"));
        let elsewhere = format!("leave it out with `--tables '!{name}'`, or use another lake");
        match Owner::read(&table)? {
            None => Err(taken("Frazil did not write".into()).remedy(elsewhere)),
            Some(owner) if owner != ours => Err(taken(format!("belongs to the pipeline {}", owner.name))
                .remedy(format!("if this is that pipeline, add `--set name={}`; if not, {elsewhere}", owner.name))),
            // It has been written since we recovered.
            Some(_) => stamps(&table)?
                .iter()
                .flatten()
                .map(|stamp| stamp.epoch)
                .max()
                .map_or(Ok(table), |epoch| Err(self.author.rival(epoch))),
        }
    }

    async fn index(&self, table: &Table, mapping: &Mapping, reuse: bool) -> Result<KeyIndex> {
        self.author.lake.check_owns(table)?;
        let metadata = table.metadata();
        if metadata.format_version() != FormatVersion::V2
            || metadata.partition_specs_iter().any(|spec| !spec.fields().is_empty())
        {
            return Err(Error::stop(format!(
                "another engine has partitioned {} or changed its format version",
                table.name()
            ))
            .remedy("drop it from the catalog, and it is copied again"));
        }
        let folder = self.cache.join(metadata.uuid().to_string());
        KeyIndex::open(folder, mapping.identity_fields(), reuse, &self.context.workers).await
    }

    fn add(&mut self, table: Table, index: KeyIndex, mapping: Mapping) -> &mut TableWriter {
        let name = table.name().clone();
        let writer = TableWriter::new(self.context.clone(), Arc::new(Target::new(table, index)), Arc::new(mapping));
        self.writers.entry(name).insert_entry(writer).into_mut()
    }

    /// Takes a table's next schema. Fails with the reason if its rows so far cannot stay.
    pub async fn announce(&mut self, schema: Arc<TableSchema>) -> Result<Result<(), String>> {
        match self.writers.get_mut(&schema.name).filter(|_| schema.name != self.dead_letters) {
            None => self.start_afresh(schema).await.map(Ok),
            Some(writer) if *writer.mapping().source() == schema => Ok(Ok(())),
            Some(writer) => Ok(writer.mapping().evolve(schema)?.map(|mapping| writer.evolve(Arc::new(mapping)))),
        }
    }

    /// Waits while the writers have no room, which in turn holds the source back.
    pub async fn route(&mut self, table: &TableName, batch: ChangeBatch) -> Result<()> {
        if !batch.bad_cells.is_empty() {
            let policy = self.pipeline.document.on_bad_value(table);
            if let Some(letters) = dead_letters::screen(self.writer(table)?.mapping(), &batch, policy)? {
                self.record(letters).await?;
            }
        }
        self.status().update(|report| report.pending_changes += batch.ops.len() as u64);
        self.push(table, batch).await
    }

    /// Adds dead letters. Their table is made when the first one comes.
    pub async fn record(&mut self, letters: ChangeBatch) -> Result<()> {
        let name = self.dead_letters.clone();
        if !self.writers.contains_key(&name) {
            self.replace(dead_letters::schema(name.clone())).await?;
        }
        if self.writer(&name)?.counts().inserts == 0 {
            tracing::warn!("some values do not fit their columns, and are stored as NULL; {name} has them");
        }
        self.push(&name, letters).await
    }

    async fn push(&mut self, table: &TableName, batch: ChangeBatch) -> Result<()> {
        let reservation = self.pool.reserve(TableWriter::cost(&batch)).await?;
        self.buffered_bytes += reservation.num_permits();
        self.writer(table)?.push(batch, reservation);
        // A third of the pool fills while the rest is being written. The largest buffer makes the best file.
        while self.buffered_bytes > self.pool.bytes() / 3 {
            self.buffered_bytes = self.writers.values().map(TableWriter::buffered_bytes).sum();
            let largest = self.writers.values_mut().max_by_key(|writer| writer.buffered_bytes());
            if let Some(writer) = largest.filter(|_| self.buffered_bytes > self.pool.bytes() / 3) {
                writer.flush();
            }
        }
        Ok(())
    }

    pub fn is_changed(&self) -> bool {
        self.writers.values().any(TableWriter::is_changed)
    }

    /// Dead letters come first, so that no table can be committed with a value gone and its letter not.
    pub fn cut(&mut self) -> Vec<Member> {
        self.buffered_bytes = 0;
        self.status().update(|report| report.pending_changes = 0);
        let mut writers: Vec<_> = self.writers.iter_mut().collect();
        writers.sort_by_key(|(name, _)| **name != self.dead_letters);
        writers
            .into_iter()
            .map(|(_, writer)| Member { target: writer.target().clone(), changes: writer.cut() })
            .collect()
    }

    fn status(&self) -> &Status {
        &self.pipeline.status
    }
}
