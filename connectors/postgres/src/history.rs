//! Checks that the log that lies between the slot and the lake is the one that the lake was built from.
//!
//! The slot is behind the lake after a crash of either side, which is harmless. But it is also behind after the server
//! was restored from a disk snapshot, and then the lake has rows that the server never had and lacks some that it has.
//! So that stretch is read again, from the last transaction that the lake knows: it must be there, and no other.

use frazil_connector_api::{Error, Result};

use crate::position::{Commit, LogPosition, Lsn};

pub(crate) struct Review {
    /// The transaction that has yet to be met again.
    expected: Option<Commit>,
    floor: Lsn,
    /// How far the server has come.
    pub sent: Lsn,
}

fn diverged() -> Error {
    Error::gap("the server's log is not the one that the lake was built from: it was restored from a backup")
}

impl Review {
    /// `None` if there is nothing to read again.
    pub fn of(floor: &LogPosition, confirmed: Lsn) -> Option<Self> {
        let last = floor.last_commit.filter(|_| confirmed < floor.lsn)?;
        Some(Self { expected: (confirmed <= last.lsn).then_some(last), floor: floor.lsn, sent: confirmed })
    }

    pub fn meet(&mut self, commit: Commit) -> Result<()> {
        if commit.lsn < self.floor && self.expected.take() != Some(commit) { Err(diverged()) } else { Ok(()) }
    }

    /// Takes the position before which the server has sent everything. True when that ends the review.
    pub fn is_passed_at(&mut self, sent: Lsn) -> Result<bool> {
        self.sent = self.sent.max(sent);
        if sent >= self.floor && self.expected.is_some() { Err(diverged()) } else { Ok(sent >= self.floor) }
    }
}
