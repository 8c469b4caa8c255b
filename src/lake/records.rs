//! What we store in table properties. These are formats: each has a version, and docs/architecture.md describes it.
//!
//! They are properties, not snapshot summaries, because snapshot expiry removes summaries.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use frazil_connector_api::{Context, Error, Position, Result, TableName, TableSchema};
use iceberg::TableUpdate;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Table;

/// The namespace of a pipeline's own tables.
pub(crate) const OWN_NAMESPACE: &str = "frazil";

/// The branch that holds a copy until it is whole.
pub(crate) const STAGING_BRANCH: &str = "frazil_staging";

pub(crate) fn checkpoints_table(pipeline: &str) -> TableName {
    TableName::new(OWN_NAMESPACE, format!("{pipeline}_checkpoints"))
}

pub(crate) fn dead_letters_table(pipeline: &str) -> TableName {
    TableName::new(OWN_NAMESPACE, format!("{pipeline}_dead_letters"))
}

pub(crate) fn is_own_table(pipeline: &str, table: &TableName) -> bool {
    *table == checkpoints_table(pipeline) || *table == dead_letters_table(pipeline)
}

pub(crate) trait Record: Serialize + DeserializeOwned {
    const PROPERTY: &'static str;
    const VERSION: u32;

    fn read(table: &Table) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let Some(json) = table.metadata().properties().get(Self::PROPERTY) else { return Ok(None) };
        let damaged = |error| {
            Error::stop(format!("the property {} of {} is damaged: {error}", Self::PROPERTY, table.name()))
                .remedy("restore it from an earlier metadata file, or start a new lake")
        };
        let Header { version } = serde_json::from_str(json).map_err(damaged)?;
        if version > Self::VERSION {
            return Err(Error::stop(format!(
                "{} was written by a later Frazil ({} has version {version})",
                table.name(),
                Self::PROPERTY
            ))
            .remedy("upgrade Frazil"));
        }
        serde_json::from_str(json).map(Some).map_err(damaged)
    }

    fn to_properties(&self) -> Result<HashMap<String, String>> {
        #[derive(Serialize)]
        struct Versioned<'a, T> {
            version: u32,
            #[serde(flatten)]
            record: &'a T,
        }
        let json = serde_json::to_string(&Versioned { version: Self::VERSION, record: self }).or_bug()?;
        Ok(HashMap::from([(Self::PROPERTY.to_owned(), json)]))
    }

    fn to_update(&self) -> Result<TableUpdate> {
        Ok(TableUpdate::SetProperties { updates: self.to_properties()? })
    }
}

macro_rules! record {
    ($name:ident, $property:literal, $version:literal) => {
        impl Record for $name {
            const PROPERTY: &'static str = $property;
            const VERSION: u32 = $version;
        }
    };
}

record!(Owner, "frazil.owner", 1);
record!(Origin, "frazil.origin", 1);
record!(Progress, "frazil.progress", 1);
record!(Staging, "frazil.staging", 1);
record!(Seal, "frazil.seal", 1);

/// Which pipeline made a table. Set when it is created, and never changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub name: String,
    pub pipeline: Uuid,
}

/// The source table that `main` mirrors, and the field that holds each of its columns.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub table: Arc<TableSchema>,
    pub field_ids: Vec<i32>,
}

/// Who wrote a record, and in which commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub pipeline: Uuid,
    /// Of two writers, the one with the lower epoch yields.
    pub epoch: u64,
    /// Random, and the same in each retry, so that a writer can tell whether its commit landed.
    pub commit_id: Uuid,
}

/// Positions by the name of their source. A pipeline's only source is called `source`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Positions {
    pub source: Position,
}

/// How far a table's `main` branch has come.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub checkpoint: u64,
    /// The table holds every change up to here, and none after.
    pub position: Positions,
    pub snapshot_id: i64,
    /// Lets a rollback be recognized after that snapshot has expired.
    pub sequence_number: i64,
}

/// A copy that is under way on the staging branch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Staging {
    #[serde(flatten)]
    pub stamp: Stamp,
    /// Where the copy's snapshot of the source was taken.
    pub position: Positions,
}

/// The head of the last seal. Its members are the rows of that checkpoint in the checkpoints table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seal {
    #[serde(flatten)]
    pub stamp: Stamp,
    pub checkpoint: u64,
    /// Every member is complete through here.
    pub floor: Positions,
    pub complete_through: Option<DateTime<Utc>>,
    pub sealed_at: DateTime<Utc>,
}

/// The stamps on a table's records, in a fixed order.
pub(crate) fn stamps(table: &Table) -> Result<[Option<Stamp>; 3]> {
    Ok([
        Progress::read(table)?.map(|record| record.stamp),
        Staging::read(table)?.map(|record| record.stamp),
        Seal::read(table)?.map(|record| record.stamp),
    ])
}
