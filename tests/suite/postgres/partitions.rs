//! Source tables that are partitioned, or inherit.

use super::{by_copy, by_log, copied};
use crate::support::Scratch;
use crate::support::server::Server;

const EVENTS: &str =
    "CREATE TABLE p (id int, region text, v text, PRIMARY KEY (id, region)) PARTITION BY LIST (region);
    CREATE TABLE eu PARTITION OF p FOR VALUES IN ('eu');
    CREATE TABLE us PARTITION OF p FOR VALUES IN ('us') PARTITION BY HASH (id);
    CREATE TABLE us0 PARTITION OF us FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE us1 PARTITION OF us FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO p SELECT id, (ARRAY['eu', 'us'])[id % 2 + 1], 'first' FROM generate_series(1, 20) id;";

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_partitioned_table_is_one_lake_table_and_new_partitions_take_no_copy() {
    let (server, scratch) = copied(EVENTS);
    assert!(scratch.table("eu").is_null());
    for script in [
        "UPDATE p SET region = 'us' WHERE id IN (2, 4); DELETE FROM us WHERE id = 3",
        "CREATE TABLE asia PARTITION OF p FOR VALUES IN ('asia'); INSERT INTO p VALUES (30, 'asia', 'born')",
        "ALTER TABLE p ADD c int DEFAULT 7; UPDATE p SET v = 'x' WHERE id < 9; ALTER TABLE p RENAME v TO w; UPDATE p SET w = 'y' WHERE id < 5",
        // Its columns are in another order.
        "CREATE TABLE other (c int, w text, region text NOT NULL, id int NOT NULL); ALTER TABLE p ATTACH PARTITION other DEFAULT",
        "INSERT INTO p VALUES (40, 'moon', 'far', 1); UPDATE p SET region = 'mars' WHERE id IN (1, 40)",
        "TRUNCATE p",
        "CREATE UNIQUE INDEX wider ON eu (id, region, c); ALTER TABLE eu ALTER c SET NOT NULL, REPLICA IDENTITY USING INDEX wider",
        "INSERT INTO p VALUES (1, 'eu', 'again'), (2, 'eu', 'too'); DELETE FROM p WHERE id = 2",
    ] {
        by_log(&server, &scratch, script);
        server.assert_mirrored(&scratch, &["p"]);
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn attaching_detaching_and_truncating_one_partition_are_followed_without_row_events() {
    let (server, scratch) = copied(EVENTS);
    for (script, reason) in [
        (
            "BEGIN; CREATE TABLE asia (LIKE p); INSERT INTO asia VALUES (30, 'asia', 'filled');
             ALTER TABLE p ATTACH PARTITION asia FOR VALUES IN ('asia'); COMMIT",
            "a partition with rows was attached",
        ),
        ("TRUNCATE us0", "a partition was truncated"),
        (
            "CREATE UNLOGGED TABLE far PARTITION OF p FOR VALUES IN ('far'); INSERT INTO p VALUES (31, 'far'); ALTER TABLE far SET LOGGED",
            "a partition with rows was attached",
        ),
        (
            "ALTER TABLE far SET UNLOGGED; UPDATE far SET v = 'unseen'; ALTER TABLE far SET LOGGED",
            "loaded while it was unlogged",
        ),
        (
            "ALTER TABLE p DETACH PARTITION eu; DELETE FROM eu WHERE id = 2; ALTER TABLE p ATTACH PARTITION eu FOR VALUES IN ('eu')",
            "a partition was detached or dropped",
        ),
        ("ALTER TABLE p DETACH PARTITION eu CONCURRENTLY", "a partition was detached or dropped"),
        ("DROP TABLE asia", "a partition was detached or dropped"),
    ] {
        by_copy(&server, &scratch, script, reason);
        server.assert_mirrored(&scratch, &["p"]);
    }
    server.assert_mirrored(&scratch, &["eu"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_new_partition_without_a_replica_identity_is_never_published() {
    let (server, scratch) = copied(
        "CREATE TABLE p (n int) PARTITION BY RANGE (n); CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10);
         ALTER TABLE low REPLICA IDENTITY FULL; INSERT INTO p VALUES (1), (1), (2);",
    );
    by_log(&server, &scratch, "DELETE FROM p WHERE ctid = (SELECT min(ctid) FROM p)");
    server.assert_mirrored(&scratch, &["p"]);
    server.run("CREATE TABLE high PARTITION OF p DEFAULT; INSERT INTO p VALUES (11); UPDATE p SET n = n + 1");
    scratch.once(&server.url(), &[]).fails(
        1,
        "no replica identity",
        r#"ALTER TABLE "public"."high" REPLICA IDENTITY FULL;"#,
    );
    server.run("UPDATE p SET n = n + 1; ALTER TABLE high REPLICA IDENTITY FULL");
    scratch.once(&server.url(), &[]).ok();
    server.assert_mirrored(&scratch, &["p"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_publication_by_the_root_and_rights_on_the_root_alone_are_enough() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run(&format!(
        "{EVENTS} CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON p TO app;
         CREATE PUBLICATION theirs FOR TABLE p WITH (publish_via_partition_root);"
    ));
    for (script, is_copied) in [
        ("", true),
        ("UPDATE p SET region = 'us' WHERE id = 2; DELETE FROM p WHERE id = 5", false),
        ("TRUNCATE eu", true),
        ("CREATE TABLE brief PARTITION OF p DEFAULT; INSERT INTO p VALUES (9, 'moon'); DROP TABLE brief", true),
    ] {
        server.run(script);
        let ended = scratch.once(&server.url_as("app"), &["--set", "source.publication=theirs"]).ok();
        assert_eq!(ended.stderr.contains("copying"), is_copied, "{}", ended.stderr);
        server.assert_mirrored(&scratch, &["p"]);
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn each_table_of_an_inheritance_holds_its_own_rows() {
    let (server, scratch) = copied(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (more text, PRIMARY KEY (id)) INHERITS (parent);
         INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1, 'own'), (3, 'too');",
    );
    by_log(
        &server,
        &scratch,
        "ALTER TABLE parent ADD c int DEFAULT 4; UPDATE parent SET c = 5 WHERE id = 1; DELETE FROM ONLY parent WHERE id = 2",
    );
    assert_eq!(scratch.lines("parent", "id c"), ["1 5"]);
    server.assert_mirrored(&scratch, &["parent", "child"]);
}
