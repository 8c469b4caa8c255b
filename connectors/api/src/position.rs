//! Places in a source's log.

use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Result};

/// A place in a source's log, with the source's identity. Only the connector that made it can read or compare it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(serde_json::Value);

impl Position {
    /// Wraps a connector's own value.
    pub fn encode(value: &impl Serialize) -> Result<Self> {
        serde_json::to_value(value).map(Self).or_bug()
    }

    /// Reads a connector's own value back.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.0).map_err(|_| {
            Error::stop(format!("the lake holds the position {}, which is of another kind of source", self.0))
                .remedy("give this pipeline a name of its own with `--set name=NAME`, or use another lake")
        })
    }
}

impl std::fmt::Display for Position {
    /// As JSON.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// A point between transactions. Everything committed up to it has been yielded, and nothing after it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Boundary {
    /// Where it is.
    pub position: Position,
    /// The source's clock at that point, where the source tells.
    pub time: Option<DateTime<Utc>>,
}

/// Orders a table's changes among themselves and against its snapshots. Unlike a [`Position`], anyone may compare it.
/// The first number is usually the transaction's place in the log, and the second the row's within that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place(pub u64, pub u64);

impl Place {
    /// The place that many rows further on.
    #[must_use]
    pub fn plus(self, rows: usize) -> Self {
        Self(self.0, self.1 + rows as u64)
    }
}
