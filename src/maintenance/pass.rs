//! One pass over one table: its steps in order, and what they share.

use chrono::{DateTime, Utc};
use frazil_connector_api::{Error, ErrorKind, Result};
use iceberg::spec::{ManifestFile, SnapshotRef};

use super::compaction::Effort;
use super::{Maintenance, Policy, Report};
use crate::checkpoint::{Turns, history};
use crate::lake::records::{Adoption, Origin, Record, STAGING_BRANCH, Sweep};
use crate::lake::{ManifestCache, Storage, Table, keep_ids_after, live_manifests};
use crate::reader::{Reader, SnapshotFiles};
use crate::writer::WriteContext;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Steps {
    pub compaction: Option<Effort>,
    /// With erasure, unless it is light.
    pub expiry: Option<Effort>,
    pub orphans: bool,
}

impl Steps {
    pub const ALL: Self = Self { compaction: Some(Effort::Thorough), expiry: Some(Effort::Thorough), orphans: true };
    pub const AS_NEEDED: Self = Self { compaction: Some(Effort::Needed), expiry: Some(Effort::Needed), orphans: false };
    pub const LIGHT: Self = Self { compaction: Some(Effort::Light), expiry: Some(Effort::Light), orphans: false };
}

/// A version of the table, with the files of its current snapshot.
pub(super) struct View {
    pub table: Table,
    pub manifests: Vec<ManifestFile>,
    pub files: SnapshotFiles,
}

impl View {
    pub fn sequence_number(&self) -> i64 {
        self.table.metadata().current_snapshot().map_or(0, |head| head.sequence_number())
    }
}

pub(super) struct Pass<'a> {
    pub maintenance: &'a Maintenance,
    pub policy: Policy,
    pub report: &'a mut Report,
    pub turns: Turns,
    pub cache: ManifestCache,
    /// The newest version that it has seen.
    pub table: Table,
    pub started: DateTime<Utc>,
    /// A snapshot that has whatever was committed by then.
    pub start: Option<SnapshotRef>,
    /// How hard it is compacting.
    pub effort: Effort,
}

impl<'a> Pass<'a> {
    pub async fn begin(maintenance: &'a Maintenance, table: Table, report: &'a mut Report) -> Result<Self> {
        let (owner, policy) = maintenance.policy(&table).await?;
        maintenance.lake.check_owns(&table)?;
        let mut pass = Self {
            maintenance,
            policy,
            report,
            turns: Turns::new(&maintenance.lake, &owner.name, maintenance.gate.clone()),
            cache: ManifestCache::default(),
            table,
            started: Utc::now(),
            start: None,
            effort: Effort::Needed,
        };
        pass.start = pass.load().await?.metadata().current_snapshot().cloned();
        Ok(pass)
    }

    /// History is seen to even if compaction fails, since that may be for want of the room that it frees.
    pub async fn run(&mut self, steps: Steps) -> Result<()> {
        let table = self.load().await?;
        let erases = steps.expiry.is_some_and(|effort| effort != Effort::Light);
        let purges = erases && self.policy.is_purge_due(&table, self.started)?;
        let compacted = self.tidy_files(steps, purges).await;
        let Some(effort) = steps.expiry else { return compacted };
        if !self.policy.collects_garbage {
            let name = table.name();
            self.report
                .warn(format!("{name} keeps all its snapshots and files, since its property gc.enabled is false"));
            return compacted;
        }
        let round = self.overdue_round(purges)?.filter(|_| erases);
        self.expire(effort, round.as_ref()).await?;
        if steps.orphans || round.is_some() {
            let is_whole = !self.removes_files() || self.remove_orphans(round.as_ref()).await?;
            if let Some(round) = round.filter(|_| is_whole) {
                self.close_rounds(&round).await?;
            }
        }
        compacted
    }

    async fn tidy_files(&mut self, steps: Steps, purges: bool) -> Result<()> {
        self.effort = steps.compaction.unwrap_or(Effort::Needed);
        // The comparison with its source goes by the files that it has, and would start over.
        if Adoption::read(&self.table)?.is_some() && Origin::read(&self.table)?.is_none() {
            self.report.warn(format!("{} is not compacted until its adoption is complete", self.table.name()));
            return Ok(());
        }
        // Its files are about to be replaced by a copy.
        let is_in_vain = self.effort <= Effort::Needed && self.table.head(STAGING_BRANCH).is_some();
        if steps.expiry.is_some() && self.policy.is_seals {
            self.trim_seals().await?;
        }
        if purges || (steps.compaction.is_some() && !is_in_vain) {
            self.compact(purges || self.effort == Effort::Full).await?;
        }
        if purges { self.open_round().await } else { Ok(()) }
    }

    pub fn storage(&self) -> &Storage {
        self.maintenance.lake.storage()
    }

    /// Unless the store removes for itself what no snapshot has, and lets nobody else.
    pub fn removes_files(&self) -> bool {
        !self.storage().is_managed(self.table.metadata().location())
    }

    pub fn is_dry_run(&self) -> bool {
        self.maintenance.is_dry_run
    }

    pub fn reader(&self, table: &Table) -> Reader {
        Reader::new(self.storage(), &self.maintenance.workers, table).within(self.maintenance.memory_bytes)
    }

    /// For that many files at once.
    pub fn write_context(&self, files: usize) -> WriteContext {
        WriteContext::within(
            self.storage().clone(),
            self.maintenance.workers.clone(),
            self.maintenance.memory_bytes,
            files,
        )
    }

    /// The table as it is now. One that was rolled back is left alone, since new snapshots and expiry would hide that
    /// from its pipeline.
    pub async fn load(&mut self) -> Result<Table> {
        let (catalog, name) = (self.maintenance.lake.catalog(), self.table.name().clone());
        if !catalog.is_current(&self.table).await? {
            let now = catalog.load(&name).await?.filter(|now| now.metadata().uuid() == self.table.metadata().uuid());
            self.table =
                now.ok_or_else(|| Error::stop(format!("{name} was dropped from the lake")).remedy("run this again"))?;
        }
        history::since_progress(&self.table).map_err(|gap| {
            gap.into_kind(ErrorKind::Stop).remedy("have its pipeline copy it again, with `--set source.on_gap=recopy`")
        })?;
        keep_ids_after(Sweep::read(&self.table)?.unwrap_or_default().through);
        Ok(self.table.clone())
    }

    pub async fn view_of(&self, table: &Table) -> Result<View> {
        let manifests = match table.metadata().current_snapshot() {
            Some(head) => live_manifests(self.storage(), table, head).await?,
            None => Vec::new(),
        };
        self.cache.keep_only(&manifests);
        let files = self.reader(table).cached_files(&self.cache, &manifests).await?;
        Ok(View { table: table.clone(), manifests, files })
    }

    pub async fn view(&mut self) -> Result<View> {
        let table = self.load().await?;
        self.view_of(&table).await
    }
}
