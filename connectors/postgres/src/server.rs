//! What the server is, and whether it can be followed at all.

use chrono::{DateTime, Utc};
use frazil_connector_api::{Finding, Result};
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
    pub is_standby: bool,
    /// Whether our role may make a publication.
    pub may_create: bool,
    wal_level: String,
    may_replicate: bool,
    synchronous_standbys: String,
    /// How many there may be, and how many there are.
    slots: [u32; 2],
    senders: [u32; 2],
    keeps_any_amount: bool,
}

impl Server {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        connection.select_one(
            "SELECT current_setting('server_version_num')::int AS version,
                    (SELECT system_identifier::text FROM pg_control_system()) AS system_id,
                    current_setting('wal_level') AS wal_level,
                    pg_is_in_recovery() AS is_standby,
                    has_database_privilege(current_database(), 'CREATE') AS may_create,
                    -- Amazon RDS grants replication through a role instead of the attribute.
                    EXISTS (SELECT FROM pg_roles WHERE (rolname = current_user AND (rolsuper OR rolreplication))
                        OR (rolname = 'rds_replication' AND pg_has_role(oid, 'member'))) AS may_replicate,
                    current_setting('synchronous_standby_names') AS synchronous_standbys,
                    ARRAY[current_setting('max_replication_slots')::int, (SELECT count(*) FROM pg_replication_slots)] AS slots,
                    ARRAY[current_setting('max_wal_senders')::int, (SELECT count(*) FROM pg_stat_replication)] AS senders,
                    coalesce(current_setting('max_slot_wal_keep_size', true) = '-1', true) AS keeps_any_amount",
        )
    }

    pub fn is_supported(&self) -> bool {
        self.version >= OLDEST_VERSION
    }

    /// Each reason why its log cannot be followed.
    pub fn problems(&self, endpoint: &Endpoint) -> Vec<Finding> {
        let problem = |what: String, remedy: &str| Finding::problem(format!("Postgres at {endpoint} {what}"), remedy);
        let mut problems = Vec::new();
        if !self.is_supported() {
            problems
                .push(problem(format!("is release {}", self.version / 10_000), "upgrade it to release 14 or later"));
        }
        if self.is_standby {
            let what = "is a standby, where no publication can be made";
            problems.push(problem(what.into(), "point the source URL at the primary"));
        }
        if self.wal_level != "logical" {
            let what = format!("has wal_level = {}, so its log does not hold rows", self.wal_level);
            problems.push(problem(what, "restart the server after").sql("ALTER SYSTEM SET wal_level = logical;"));
        }
        if !self.may_replicate {
            let what = format!("does not let the role {:?} read its log", endpoint.user);
            let sql = format!("ALTER ROLE {} REPLICATION;", escape_identifier(&endpoint.user));
            problems.push(problem(what, "as a superuser, run").sql(sql));
        }
        if self.synchronous_standbys.contains('*') {
            let what = "has * in synchronous_standby_names, so its commits could come to wait for our checkpoints";
            problems.push(problem(what.into(), "list the real standbys by name in synchronous_standby_names"));
        }
        problems
    }

    pub fn check(&self, endpoint: &Endpoint) -> Result<()> {
        self.problems(endpoint).first().map_or(Ok(()), |problem| Err(problem.to_error()))
    }

    /// A pipeline needs a slot and a sender, and one more of each for a moment when a copy starts.
    pub fn lack_of_room(&self, has_its_own: bool) -> Vec<Finding> {
        let needed = if has_its_own { 1 } else { 2 };
        let lack = |(setting, [most, used]): (&str, [u32; 2])| {
            let cause = format!("{setting} is {most} and {used} are in use, but the pipeline needs {needed} more");
            let sql = format!("ALTER SYSTEM SET {setting} = {};", used + 4);
            (used + needed > most).then(|| Finding::problem(cause, "restart the server after").sql(sql))
        };
        [("max_replication_slots", self.slots), ("max_wal_senders", self.senders)]
            .into_iter()
            .filter_map(lack)
            .collect()
    }

    pub fn unlimited_retention(&self) -> Option<Finding> {
        self.keeps_any_amount.then(|| {
            Finding::warning(
                "max_slot_wal_keep_size is unlimited, so while the pipeline is down, its slot can fill the server's disk",
                "choose a size that the disk can spare, and run",
            )
            .sql("ALTER SYSTEM SET max_slot_wal_keep_size = '100GB';\nSELECT pg_reload_conf();")
        })
    }

    /// The minor releases of May 2025 mended a loss of changes that nothing on our side can see.
    pub fn known_fault(&self) -> Option<Finding> {
        let mended =
            [140_018, 150_013, 160_009, 170_005].into_iter().find(|mended| mended / 10_000 == self.version / 10_000)?;
        (self.version < mended).then(|| {
            Finding::warning(
                "this minor release of Postgres can leave out of its log the changes of a table that is published while a \
                 transaction is writing to it",
                format!("upgrade it to {}.{} or later; until then, run `frazil verify` after a table joins", mended / 10_000, mended % 10_000),
            )
        })
    }

    /// Release 17 can keep a copy of a slot on its standbys.
    pub fn has_failover_slots(&self) -> bool {
        self.version >= 170_000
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
    pub flushed: Lsn,
}

impl Head {
    pub fn read(connection: &mut Connection) -> Result<Self> {
        connection.select_one(
            "SELECT statement_timestamp() AS time,
                CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END AS lsn,
                CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END AS flushed",
        )
    }

    /// The server sends only what it has flushed, and an idle one may sit on the tail of its log. An empty commit
    /// makes it flush within `wal_writer_delay`.
    pub fn make_reachable(&self, connection: &mut Connection) -> Result<()> {
        if self.flushed < self.lsn {
            Self::nudge(connection)?;
        }
        Ok(())
    }

    /// Moves the end of the log on.
    pub fn nudge(connection: &mut Connection) -> Result<()> {
        connection.query("SELECT pg_current_xact_id()").map(drop)
    }
}
