//! What we do, and refuse to do, to the source.

use serde_json::json;

use super::{ONE_TABLE, by_log, copied};
use crate::support::Scratch;
use crate::support::server::Server;

const PUBLISHED: &str = "SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_publication_tables";

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_table_without_a_replica_identity_is_left_out_and_the_applications_updates_go_on() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!(
        "{ONE_TABLE} CREATE TABLE bare (v int); CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (9);
         CREATE TABLE deferred (v int PRIMARY KEY DEFERRABLE); CREATE UNLOGGED TABLE scratch (v int PRIMARY KEY);
         CREATE TABLE nothing (v int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
         CREATE TABLE lost (v int NOT NULL); CREATE UNIQUE INDEX i ON lost (v);
         ALTER TABLE lost REPLICA IDENTITY USING INDEX i; DROP INDEX i;"
    ));
    let ended = scratch.once(&server.url(), &[]).ok();
    ended
        .logged("public.bare is left out: it has no replica identity")
        .logged(r#"ALTER TABLE "public"."bare" REPLICA IDENTITY FULL;"#);
    assert_eq!(server.run(PUBLISHED), "t");
    for table in ["bare", "child", "deferred", "nothing", "lost"] {
        server.run(&format!("UPDATE {table} SET v = v; DELETE FROM {table} WHERE false"));
        assert!(scratch.table(table).is_null());
    }
    server.assert_mirrored(&scratch, &["t"]);

    server.run(
        "INSERT INTO bare VALUES (1); ALTER TABLE bare REPLICA IDENTITY FULL; ALTER TABLE t DROP CONSTRAINT t_pkey",
    );
    scratch.once(&server.url(), &[]).fails(
        1,
        "public.t is left out: it has no replica identity",
        "REPLICA IDENTITY FULL",
    );
    assert_eq!(scratch.table("t")["state"], "stopped");
    assert_eq!(server.run(PUBLISHED), "bare");
    server.assert_mirrored(&scratch, &["bare"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_generated_column_is_right_or_left_out_and_never_blocks_an_update() {
    let (server, scratch) = copied(
        "CREATE TABLE t (id int, twice int GENERATED ALWAYS AS (id * 2) STORED); ALTER TABLE t REPLICA IDENTITY FULL;
         INSERT INTO t VALUES (1), (2);",
    );
    by_log(&server, &scratch, "UPDATE t SET id = 3 WHERE id = 2");
    if server.run("SHOW server_version_num").parse::<u32>().unwrap() >= 180_000 {
        server.assert_mirrored(&scratch, &["t"]);
    } else {
        assert_eq!(scratch.rows("t"), json!([{"id": 1}, {"id": 3}]));
        scratch.once(&server.url(), &[]).logged("the generated columns [\"twice\"] are left out");
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_table_that_is_removed_and_added_back_is_copied_again() {
    let (server, scratch) = copied(&format!("{ONE_TABLE} CREATE TABLE other (id int PRIMARY KEY);"));
    scratch
        .once(&server.url(), &["--tables", "public.other", "--tables", "public.typo"])
        .ok()
        .logged("\"public.typo\" matches no table");
    assert_eq!(server.run(PUBLISHED), "other");
    server.run("DELETE FROM t WHERE id = 1; INSERT INTO other VALUES (1)");
    assert!(!scratch.once(&server.url(), &[]).ok().logged("copying public.t").stderr.contains("copying public.other"));
    server.assert_mirrored(&scratch, &["t", "other"]);
    scratch.once(&server.url(), &["--tables", "typo"]).fails(1, "there is no table to follow", "--tables");
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn odd_names_stay_names() {
    let table = r#""Sch é;"."a.b ""c"" ' \ --""#;
    let (server, scratch) =
        copied(&format!(r#"CREATE SCHEMA "Sch é;"; CREATE TABLE {table} ("i""d" int PRIMARY KEY, "x.y" inet);"#));
    by_log(&server, &scratch, &format!("INSERT INTO {table} VALUES (1, '::1')"));
    assert_eq!(scratch.rows(r#"Sch é;.a.b "c" ' \ --"#), json!([{"i\"d": 1, "x.y": "::1"}]));
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_chosen_key_must_be_unique_and_in_the_log() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(ONE_TABLE);
    let once = || scratch.once(&server.url(), &["--key", "v"]);
    once().fails(2, "the log does not carry it", "REPLICA IDENTITY FULL");
    server.run("ALTER TABLE t REPLICA IDENTITY FULL");
    once().fails(2, "nothing keeps it unique", "CREATE UNIQUE INDEX");
    server.run("ALTER TABLE t ALTER v SET NOT NULL; CREATE UNIQUE INDEX ON t (v)");
    once().ok();
    server.run("UPDATE t SET v = v || 'x'");
    once().ok();
    server.assert_mirrored(&scratch, &["t"]);
    assert_eq!(scratch.table("t")["columns"][1]["key"], true);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_server_without_logical_decoding_is_refused_and_left_untouched() {
    let (server, scratch) = (Server::start_with(&["wal_level = replica"]), Scratch::new());
    server.run(ONE_TABLE);
    scratch.once(&server.url(), &[]).fails(1, "wal_level = replica", "ALTER SYSTEM SET wal_level = logical");
    assert_eq!((server.run(PUBLISHED), scratch.path("lake").exists()), (String::new(), false));
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn each_missing_right_is_named_with_its_statement() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!("{ONE_TABLE} CREATE ROLE app LOGIN;"));
    let once = || scratch.once(&server.url_as("app"), &[]);
    once().fails(1, "does not let the role \"app\" read its log", "ALTER ROLE \"app\" REPLICATION;");
    server.run("ALTER ROLE app REPLICATION");
    let refused = once().fails(1, "may not make a publication", "CREATE PUBLICATION").stderr;
    server.run(refused.split('`').nth(3).unwrap());
    once().fails(1, "cannot copy public.t: Postgres reports: permission denied", "GRANT SELECT");
    server.run("GRANT SELECT ON t TO app; ALTER TABLE t ENABLE ROW LEVEL SECURITY");
    once().fails(1, "row-level security", "BYPASSRLS");
    scratch.frazil(&["scan", "lake", "t"]).fails(1, "has not had its first checkpoint", "finish copying");
    server.run("ALTER ROLE app BYPASSRLS");
    once().ok();
    server.assert_mirrored(&scratch, &["t"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_table_that_is_rewritten_between_the_snapshot_and_its_chunk_is_not_copied_as_empty() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!(
        "{ONE_TABLE} INSERT INTO t SELECT id, repeat('x', 500) FROM generate_series(3, 40000) id;
         CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1);"
    ));
    let slowly = ["--set", "source.copy={connections: 1, max_rate: 8MiB/s}"];
    let mut running = scratch.start(&[&["run", &server.url(), "lake", "--once"], &slowly[..]].concat());
    running.wait_for("copying public.t");
    server.run("ALTER TABLE t ALTER v TYPE text USING v || 'y'");
    let log = running.wait().ok().logged("copying it again").stderr;
    assert_eq!(log.matches("copying public.a").count(), 1);
    server.assert_mirrored(&scratch, &["t", "a"]);
}
