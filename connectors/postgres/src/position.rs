//! Log sequence numbers, and the position that the lake stores.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use frazil_connector_api::{Boundary, Error, Position, Result};
use serde::{Deserialize, Serialize};

use crate::server::Server;

/// Microseconds from 1970-01-01 to 2000-01-01, where Postgres starts to count.
pub(crate) const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// A byte offset in the write-ahead log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let value = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        value.map(Self).ok_or_else(|| Error::stop(format!("{text:?} is not a log sequence number")))
    }
}

impl TryFrom<String> for Lsn {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

/// Holds every transaction whose commit record starts before `lsn`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    /// The cluster's system identifier, as text because JSON readers round 64-bit numbers.
    pub system_id: String,
    pub lsn: Lsn,
    /// The last transaction before `lsn` that the slot has sent. Absent until the log has been read after a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<Commit>,
}

/// Tells one history of a server from another. A server that is restored from a disk snapshot keeps its identifier and
/// its slots, and writes other transactions at the same positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Commit {
    /// Where its commit record starts.
    pub lsn: Lsn,
    /// Microseconds since 2000.
    pub time: i64,
}

impl LogPosition {
    pub fn at(server: &Server, lsn: Lsn) -> Self {
        Self { system_id: server.system_id.clone(), lsn, last_commit: None }
    }

    pub fn boundary(&self, time: Option<DateTime<Utc>>) -> Result<Boundary> {
        Ok(Boundary { position: Position::encode(self)?, time })
    }
}
