//! The database moves to another server: by `pg_upgrade`, or by a failover.

use super::{ONE_TABLE, by_log};
use crate::support::server::Server;
use crate::support::{Scratch, tool, wait_until};

/// The steps of "Upgrading the server" in docs/postgres.md.
fn upgrade_by_the_runbook(old: Server) {
    let scratch = Scratch::new();
    old.run(&format!(
        "CREATE TYPE mood AS ENUM ('calm'); {ONE_TABLE} ALTER TABLE t ADD dropped int, ADD m mood[] DEFAULT '{{calm}}'; ALTER TABLE t DROP dropped;
         CREATE TABLE bag AS SELECT 1 AS n; ALTER TABLE bag REPLICA IDENTITY FULL;
         CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE rest PARTITION OF p DEFAULT;"
    ));
    scratch.once(&old.url(), &[]).ok();
    by_log(&old, &scratch, "INSERT INTO t VALUES (3, 'before'); INSERT INTO p VALUES (1)");
    let before =
        scratch.frazil(&["position", &old.url(), "lake", "--json"]).ok().stdout.parse::<serde_json::Value>().unwrap();

    let new = old.upgraded();
    scratch.once(&new.url(), &[]).fails(1, "this is another server", "frazil position");
    let position = |more: &[&str]| scratch.frazil(&[&["position", &new.url(), "lake"], more].concat());
    position(&["--set", "yesterday"]).fails(2, "is not a position", "0/16B3748");
    position(&["--set", "0/1"]).fails(1, "the log cannot be read from there", "now");
    position(&["--set", "now"]).ok();
    scratch.frazil(&["verify", &new.url(), "lake"]).ok();

    by_log(
        &new,
        &scratch,
        "UPDATE t SET v = 'after' WHERE id = 1; DELETE FROM bag; INSERT INTO p VALUES (2); ALTER TABLE t RENAME v TO w",
    );
    new.assert_mirrored(&scratch, &["t", "bag", "p"]);
    assert_eq!(position(&["--json"]).ok().stdout.parse::<serde_json::Value>().unwrap()["set_from"], before["position"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn after_pg_upgrade_from_an_older_release_setting_the_position_closes_the_gap_without_a_copy() {
    upgrade_by_the_runbook(Server::start_from(tool("FRAZIL_TEST_OLDER_POSTGRES"), &[]));
}

/// From release 17 on, the slot is kept too.
#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn after_pg_upgrade_within_a_release_setting_the_position_closes_the_gap_without_a_copy() {
    upgrade_by_the_runbook(Server::start());
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_promoted_standby_is_followed_on_where_it_has_the_slot_and_is_a_gap_where_it_cannot() {
    let (primary, scratch) = (Server::start(), Scratch::new());
    primary.run(ONE_TABLE);
    let (standby, has_failover_slots) = (primary.standby(), primary.release() >= 17);
    scratch.once(&primary.url(), &[]).ok();
    wait_until("the standby had the slot", || {
        by_log(&primary, &scratch, "CHECKPOINT; UPDATE t SET v = v || '.' WHERE id = 1");
        let lasting = "SELECT count(*) FROM pg_replication_slots WHERE NOT temporary";
        !has_failover_slots || standby.sql(lasting, "shop").is_ok_and(|count| count.trim() == "1")
    });
    primary.run("INSERT INTO t VALUES (3, 'unread')");
    primary.stop("fast");
    standby.run("SELECT pg_promote()");
    if has_failover_slots {
        by_log(&standby, &scratch, "INSERT INTO t VALUES (4, 'promoted')");
        standby.assert_mirrored(&scratch, &["t"]);
    } else {
        scratch.once(&standby.url(), &[]).fails(1, "no longer exists", "on_gap=recopy");
    }
}
