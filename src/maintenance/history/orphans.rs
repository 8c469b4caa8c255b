//! Removes the files in a table's folder that its metadata does not lead to.
//!
//! # Why none of them can still be committed
//!
//! An age proves nothing of a process that has been frozen, or of a copy that takes days. So it is only the last guard,
//! and for another engine's files the only one.
//!
//! - **A pipeline's file** is spared if its name is later than the last seal's cut, or its table is being copied. Any
//!   other was committed by that seal, or is a sleeping writer's. The seal is read before the table, and a sweep that
//!   records it makes that writer give up.
//! - **A file of maintenance** is removed only after a *sweep*: a snapshot that records its name. Every commit of
//!   maintenance asserts the snapshot in which it has looked for that record, and gives up files that a sweep covers.
//! - **A metadata file** is spared if its version is later than the current one. Any other has lost its swap.

use std::collections::HashMap;

use chrono::Utc;
use frazil_connector_api::{Error, Result, TableName};
use uuid::Uuid;

use crate::lake::records::{Record, Round, Seal, Sweep};
use crate::lake::{Maker, Stored, Table, maker_of, metadata_version};
use crate::maintenance::commit::{Edit, Simple};
use crate::maintenance::pass::{Pass, View};
use crate::maintenance::policy::is_older;

fn file_name(location: &str) -> &str {
    location.rsplit('/').next().unwrap_or(location)
}

fn of_maintenance(file: &Stored) -> Option<Uuid> {
    maker_of(&file.location).filter(|(maker, _)| *maker == Maker::Maintenance).map(|(_, id)| id)
}

impl Pass<'_> {
    /// With `round`, our own files from before it are removed whatever their age, since they may hold erased rows.
    /// False if a copy or another table has kept it from looking at all of them.
    pub async fn remove_orphans(&mut self, round: Option<&Round>) -> Result<bool> {
        let seal = self.turns.seals().await?.map(|seals| Seal::read(&seals)).transpose()?.flatten();
        let is_copying = seal.as_ref().is_some_and(|seal| seal.copies.contains_key(&self.table.metadata().uuid()));
        let seal = seal.filter(|_| !is_copying);
        let folder = self.table.metadata().location().trim_end_matches('/').to_owned();
        let (mut files, now) = (self.storage().list(&folder).await?, Utc::now());
        let version = metadata_version(self.load().await?.metadata_location());
        let lists = super::expired::folder(&self.table) + "/";
        files.retain(|file| {
            let is_old = is_older(file.modified, self.policy.orphan_age, now);
            // One may also hold a row that came and went without ever being committed.
            let is_erased = round.is_some_and(|round| file.modified <= round.rewritten_at)
                || self.policy.purge_after.is_some_and(|time| is_older(file.modified, time / 2, now));
            // Iceberg's own removal passes over hidden files, in which other tools keep their notes.
            let is_hidden = file.location[folder.len()..]
                .split('/')
                .any(|part| part.starts_with(['.', '_']) && !part.contains('='));
            match maker_of(&file.location) {
                _ if is_hidden
                    || file.location.starts_with(&lists)
                    || file.location.ends_with("/version-hint.text") =>
                {
                    false
                }
                Some((Maker::Pipeline, id)) => {
                    (is_old || is_erased) && seal.as_ref().is_some_and(|seal| id < seal.files_after)
                }
                Some((Maker::Maintenance, _)) => is_old || is_erased,
                None => is_old && metadata_version(&file.location) <= version,
            }
        });

        let mut orphans = self.unreferenced(files).await?;
        if orphans.is_empty() {
            return Ok(!is_copying);
        }
        if let Some(other) = self.neighbour().await? {
            let name = self.table.name();
            self.report.warn(format!("no orphan of {name} was removed, since {other} shares its folder {folder}"));
            return Ok(false);
        }
        // Whoever commits to the checkpoints table asserts its last seal.
        let is_open = Seal::read(&self.table)?.is_none();
        let is_unfenced = |file: &Stored| is_open && matches!(maker_of(&file.location), Some((Maker::Pipeline, _)));
        let needed = Sweep {
            through: orphans.iter().filter_map(of_maintenance).max().unwrap_or_default(),
            checkpoint: seal.filter(|_| orphans.iter().any(is_unfenced)).map_or(0, |seal| seal.checkpoint),
        };
        if needed != Sweep::default() && !self.is_dry_run() {
            let is_swept = self.sweep(needed).await?;
            orphans.retain(|file| is_swept || (of_maintenance(file).is_none() && !is_unfenced(file)));
            orphans = self.unreferenced(orphans).await?;
        }
        self.report.orphans_deleted += orphans.len() as u64;
        self.report.bytes_deleted += orphans.iter().map(|file| file.bytes).sum::<u64>();
        orphans.iter().for_each(|file| tracing::debug!("{:?} is an orphan", file.location));
        if !self.is_dry_run() {
            self.storage().remove(orphans.into_iter().map(|file| file.location).collect()).await?;
        }
        Ok(!is_copying)
    }

    /// Those that neither the table nor a list of expired files has. Fails if the table has one under another prefix.
    async fn unreferenced(&self, files: Vec<Stored>) -> Result<Vec<Stored>> {
        if files.is_empty() {
            return Ok(files);
        }
        let (storage, table) = (self.storage(), &self.table);
        let mut files: HashMap<_, _> = files.into_iter().map(|file| (storage.identity(&file.location), file)).collect();
        let mut elsewhere = HashMap::new();
        let note = |location: &str| {
            if files.remove(&storage.identity(location)).is_none()
                && !storage.is_within(table.metadata().location(), location)
            {
                elsewhere.insert(file_name(location).to_owned(), location.to_owned());
            }
        };
        self.each_reference(table, note).await?;
        if let Some((file, known)) =
            files.values().find_map(|file| Some((file, elsewhere.get(file_name(&file.location))?)))
        {
            return Err(Error::stop(format!(
                "no orphan of {} was removed: its folder has {:?}, but its metadata calls that file {:?}",
                table.name(),
                file.location,
                crate::config::redact(known),
            ))
            .remedy("have every engine reach the table under one prefix, and run `frazil compact --full` to rewrite such files"));
        }
        for (list, _) in self.waiting_lists().await? {
            self.waiting_files(&list)
                .await?
                .iter()
                .for_each(|(location, _)| drop(files.remove(&storage.identity(location))));
        }
        Ok(files.into_values().collect())
    }

    /// Another table whose files may lie among this one's, as after a rename in the catalog.
    async fn neighbour(&self) -> Result<Option<TableName>> {
        let (own, storage) = (self.table.metadata().location(), self.storage());
        let mut folders = self.maintenance.lake.catalog().folders().await?.into_iter();
        let overlaps = |other: &str| storage.is_within(own, other) || storage.is_within(other, own);
        Ok(folders.find(|(name, other)| name != self.table.name() && overlaps(other)).map(|(name, _)| name))
    }

    /// Whether the table has a sweep that covers that one. One without a snapshot cannot be given one.
    async fn sweep(&mut self, needed: Sweep) -> Result<bool> {
        let widened = move |had: Sweep| Sweep {
            through: had.through.max(needed.through),
            checkpoint: had.checkpoint.max(needed.checkpoint),
        };
        let is_covered = move |table: &Table| Sweep::read(table).map(|had| had.is_some_and(|had| widened(had) == had));
        let sweep = |_: &Pass<'_>, view: &View| {
            let is_needed = !is_covered(&view.table)? && view.table.metadata().current_snapshot().is_some();
            let updates = vec![widened(Sweep::read(&view.table)?.unwrap_or_default()).to_update()?];
            Ok(is_needed.then(|| Edit { updates, tidies: false, ..Edit::new("sweep") }))
        };
        self.land(&mut Simple(sweep)).await?;
        is_covered(&self.table)
    }
}
