//! Commits a copy's chunks to the staging branch, where readers of the table do not look and orphan removal does.

use std::sync::Arc;

use frazil_connector_api::{Position, Result};
use iceberg::TableUpdate;
use iceberg::spec::{DataFile, MAIN_BRANCH};
use tokio::sync::Mutex;

use super::Order;
use crate::checkpoint::{Author, Outcome, Retries};
use crate::lake::records::{Positions, Record, STAGING_BRANCH, Staging};
use crate::lake::{Parent, SnapshotDraft};
use crate::mapping::Mapping;
use crate::writer::Target;

pub(super) struct Stage {
    target: Arc<Target>,
    mapping: Arc<Mapping>,
    position: Position,
    /// The files on the branch. Its lock makes the table's chunks commit one at a time.
    staged: Mutex<Vec<DataFile>>,
}

impl Stage {
    pub fn new(order: &Order, position: Position) -> Self {
        Self { target: order.target.clone(), mapping: order.mapping.clone(), position, staged: Mutex::default() }
    }

    pub async fn commit(&self, author: &Author, files: Vec<DataFile>) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let mut staged = self.staged.lock().await;
        // The first chunk replaces whatever an interrupted copy has left.
        let parent = if staged.is_empty() { Parent::Disown } else { Parent::Extend };
        let record = Staging { stamp: author.stamp(), position: Positions { source: self.position.clone() } };
        let mut retries = Retries::default();
        let table = loop {
            let base = self.target.table();
            let mut draft = SnapshotDraft::new(STAGING_BRANCH, parent, files.clone());
            draft.new_schema = Some(self.mapping.schema.clone());
            let mut commit = draft.build(author.lake.storage(), &base).await?;
            commit.require_head(MAIN_BRANCH);
            commit.updates.push(record.to_update()?);
            if parent == Parent::Disown && base.head(STAGING_BRANCH).is_some() {
                commit.updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: base.lineage(STAGING_BRANCH) });
            }
            let outcome = author.lake.catalog().commit(vec![commit]).await?;
            if let Some(table) = retries.judge(outcome).await?.and_then(|mut tables| tables.pop()) {
                break table;
            }
            match author.reload(&base, record.stamp).await? {
                (table, Outcome::Landed) => break table,
                (table, Outcome::NotLanded) => self.target.set_table(table),
            }
        };
        self.target.set_table(table);
        staged.extend(files);
        Ok(())
    }

    pub fn into_files(self) -> Vec<DataFile> {
        self.staged.into_inner()
    }
}
