//! What the server is, and whether it can be followed at all.

use chrono::{DateTime, Utc};
use frazil_connector_api::{Error, Result};
use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use crate::config::Endpoint;
use crate::position::Lsn;
use crate::wire::Connection;

/// Binary pgoutput and scans by row address both came with release 14.
const OLDEST_VERSION: u32 = 140_000;

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Server {
    pub version: u32,
    pub system_id: String,
    wal_level: String,
    is_standby: bool,
    may_replicate: bool,
    synchronous_standbys: String,
}

impl Server {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        connection.select_one(
            "SELECT current_setting('server_version_num')::int AS version,
                    (SELECT system_identifier::text FROM pg_control_system()) AS system_id,
                    current_setting('wal_level') AS wal_level,
                    pg_is_in_recovery() AS is_standby,
                    -- Amazon RDS grants replication through a role instead of the attribute.
                    EXISTS (SELECT FROM pg_roles WHERE (rolname = current_user AND (rolsuper OR rolreplication))
                        OR (rolname = 'rds_replication' AND pg_has_role(oid, 'member'))) AS may_replicate,
                    current_setting('synchronous_standby_names') AS synchronous_standbys",
        )
    }

    pub fn check(&self, endpoint: &Endpoint) -> Result<()> {
        let (problem, remedy) = if self.version < OLDEST_VERSION {
            (format!("is release {}", self.version / 10_000), "upgrade it to release 14 or later".into())
        } else if self.is_standby {
            ("is a standby, where no publication can be made".into(), "point the source URL at the primary".into())
        } else if self.wal_level != "logical" {
            (
                format!("has wal_level = {}, so its log does not hold rows", self.wal_level),
                "run `ALTER SYSTEM SET wal_level = logical;` and restart the server".into(),
            )
        } else if !self.may_replicate {
            (
                format!("does not let the role {:?} read its log", endpoint.user),
                format!("as a superuser, run `ALTER ROLE {} REPLICATION;`", escape_identifier(&endpoint.user)),
            )
        } else if self.synchronous_standbys.contains('*') {
            (
                "has * in synchronous_standby_names, so its commits could come to wait for our checkpoints".into(),
                "list the real standbys by name in synchronous_standby_names".into(),
            )
        } else {
            return Ok(());
        };
        Err(Error::stop(format!("Postgres at {endpoint} {problem}")).remedy(remedy))
    }

    /// Release 18 can publish stored generated columns, and forbids leaving them out of a replica identity.
    pub fn publishes_generated_columns(&self) -> bool {
        self.version >= 180_000
    }
}

/// The end of the log.
#[derive(Deserialize)]
pub(crate) struct Head {
    /// Every transaction that had committed by `time` lies before `lsn`.
    pub time: DateTime<Utc>,
    pub lsn: Lsn,
    flushed: Lsn,
}

impl Head {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        connection.select_one(
            "SELECT statement_timestamp() AS time, pg_current_wal_insert_lsn() AS lsn,
                    pg_current_wal_flush_lsn() AS flushed",
        )
    }

    /// The server sends only what it has flushed, and an idle one may sit on the tail of its log. An empty commit
    /// makes it flush within `wal_writer_delay`.
    pub fn make_reachable(&self, connection: &mut Connection) -> Result<()> {
        if self.flushed < self.lsn {
            connection.query("SELECT pg_current_xact_id()")?;
        }
        Ok(())
    }
}
