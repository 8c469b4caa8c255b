//! Publications that a DBA made, and roles that may not make one.

use super::{ONE_TABLE, by_copy, copied, run_document};
use crate::support::Scratch;
use crate::support::server::Server;

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_dbas_row_filter_and_column_list_hold_for_the_copy_too() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(
        r#"CREATE TABLE t (id int PRIMARY KEY, v text, secret text); INSERT INTO t SELECT id, 'v', 'hidden' FROM generate_series(1, 4) id;
         CREATE TABLE other (id int PRIMARY KEY); CREATE ROLE app LOGIN REPLICATION; GRANT SELECT (id, v) ON t TO app;
         CREATE PUBLICATION "The DBA's" FOR TABLE t (id, v) WHERE (id > 2);"#,
    );
    let once = || scratch.once(&server.url_as("app"), &["--set", "source.publication=The DBA's"]).ok();
    once().logged(r#"ALTER PUBLICATION "The DBA's" ADD TABLE ONLY "public"."other";"#);
    assert_eq!(
        (scratch.columns("t"), scratch.lines("t", "id")),
        ("1:id:int 2:v:string".into(), vec!["3".to_owned(), "4".into()])
    );

    server.run("UPDATE t SET id = 9 WHERE id = 1; UPDATE t SET id = 0 WHERE id = 3; UPDATE t SET v = 'w'");
    assert!(!once().stderr.contains("copying"));
    assert_eq!(scratch.lines("t", "id v"), ["4 w", "9 w"]);
    scratch.frazil(&["verify", &server.url_as("app"), "lake", "--set", "source.publication=The DBA's"]).ok();

    server.run(r#"ALTER PUBLICATION "The DBA's" SET TABLE t (id, v) WHERE (id < 5)"#);
    once().logged("its publication has changed");
    assert_eq!(scratch.lines("t", "id"), ["0", "2", "4"]);
    scratch.frazil(&["drop", &server.url_as("app"), "lake"]).ok();
    assert_eq!(
        server.run("SELECT string_agg(pubname, ' '), (SELECT count(*) FROM pg_replication_slots) FROM pg_publication"),
        "The DBA's|0"
    );
    Scratch::new().once(&server.url(), &["--set", "source.publication=typo"]).fails(
        1,
        "no publication \"typo\"",
        "source.publication",
    );
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_publication_that_cannot_keep_a_table_right_is_named() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(
        "CREATE TABLE whole (id int PRIMARY KEY, v text); ALTER TABLE whole REPLICA IDENTITY FULL; CREATE TABLE t (id int PRIMARY KEY);
         CREATE TABLE half (id int PRIMARY KEY); INSERT INTO t VALUES (1);
         CREATE PUBLICATION a FOR TABLE whole (id), t WITH (publish = 'insert, update, delete');
         CREATE PUBLICATION b FOR TABLE half WITH (publish = 'insert, update');",
    );
    let once = || scratch.once(&server.url(), &["--set", "source.publication=[a, b]"]).ok();
    once()
        .logged("public.whole is left out: its publication's column list lacks \"v\"")
        .logged("public.half is left out: its publication does not report all");
    server.run("TRUNCATE t");
    once().logged("it may have been truncated");
    server.assert_mirrored(&scratch, &["t"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_new_table_that_the_role_may_not_publish_is_reported_with_the_statement() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!("{ONE_TABLE} CREATE ROLE app LOGIN REPLICATION; GRANT CREATE ON DATABASE shop TO app; ALTER TABLE t OWNER TO app;"));
    let mut running = scratch.follow(&server.url_as("app"), &[]);
    server.run("BEGIN; CREATE TABLE theirs (id int PRIMARY KEY); INSERT INTO theirs VALUES (1); GRANT SELECT ON theirs TO app; COMMIT");
    running.wait_for("public.theirs is left out: this role does not own it");
    server.run(running.stderr().split('`').nth(1).unwrap());
    running.wait_until("it joined", |_| scratch.table("theirs")["rows"] == 1);
    assert_eq!(running.terminate().ok().stderr.matches("is left out").count(), 1);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_table_without_a_replica_identity_is_followed_as_a_log_of_its_inserts() {
    let (server, scratch) = copied(&format!("{ONE_TABLE} CREATE TABLE bare (v int); INSERT INTO bare VALUES (1);"));
    let once = || run_document(&server, &scratch, "tables: [{match: bare, mode: log}]").ok();
    assert!(!once().logged("only its inserts are followed").stderr.contains("copying public.t"));
    server.run("INSERT INTO bare VALUES (2), (2); UPDATE bare SET v = 3; DELETE FROM bare; UPDATE t SET v = 'z'");
    assert!(!once().stderr.contains("copying"));
    assert_eq!(scratch.lines("bare", "_change_type v"), ["insert 1", "insert 2", "insert 2"]);
    server.assert_mirrored(&scratch, &["t"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_table_that_has_been_outside_a_published_schema_is_copied_again() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!("{ONE_TABLE} CREATE SCHEMA away; CREATE PUBLICATION frazil_shop FOR TABLES IN SCHEMA public;"));
    scratch.once(&server.url(), &[]).ok().logged("reading the publication frazil_shop");
    let script = "ALTER TABLE t SET SCHEMA away; DELETE FROM away.t WHERE id = 1; ALTER TABLE away.t SET SCHEMA public";
    by_copy(&server, &scratch, script, "its publication has changed");
    server.assert_mirrored(&scratch, &["t"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_new_table_that_is_locked_or_finds_no_free_slot_does_not_hold_the_others_up() {
    let (server, scratch) = (Server::start_with(&["max_replication_slots = 2"]), Scratch::new());
    server.run(ONE_TABLE);
    scratch.once(&server.url(), &[]).ok();
    server.run("CREATE TABLE new (id int PRIMARY KEY); UPDATE t SET v = 'x'");
    let holder = server.begin("BEGIN; LOCK new IN SHARE UPDATE EXCLUSIVE MODE;");
    scratch.once(&server.url(), &[]).ok().logged("public.new is left out: it is locked");
    server.assert_mirrored(&scratch, &["t"]);
    holder.finish("COMMIT;");

    server.run("SELECT pg_create_physical_replication_slot('other'); UPDATE t SET v = 'y'");
    scratch.once(&server.url(), &[]).fails(1, "public.new has stopped", "max_replication_slots");
    server.assert_mirrored(&scratch, &["t"]);
}
