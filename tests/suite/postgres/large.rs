//! Work that is many times the memory budget. Memory itself is measured by benches/run.

use super::{NOISE, copied};

const SMALL_BUDGET: &[&str] = &["--set", "memory=64MiB", "--set", "checkpoint.interval=50ms"];

#[test]
#[ignore = "large: use tests/run --full"]
fn a_transaction_of_millions_of_rows_is_one_snapshot() {
    let (server, scratch) = copied(
        "CREATE TABLE t (id int PRIMARY KEY, n int, v text); CREATE TABLE bag (LIKE t); ALTER TABLE bag REPLICA IDENTITY FULL;
         INSERT INTO t SELECT id, 0, md5(id::text) FROM generate_series(1, 1000000) id;
         INSERT INTO bag SELECT id % 1000, 0 FROM t;",
    );
    server.run("BEGIN; UPDATE t SET n = 1; UPDATE t SET id = -id WHERE id % 3 = 0; UPDATE bag SET n = 1; DELETE FROM bag WHERE id < 99; COMMIT");
    assert!(!scratch.once(&server.url(), SMALL_BUDGET).ok().stderr.contains("copying"));
    server.assert_mirrored(&scratch, &["t", "bag"]);
    assert_eq!(scratch.table("t")["snapshots"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "large: use tests/run --full"]
fn an_update_of_many_rows_keeps_their_large_values() {
    let (server, scratch) = copied(&format!(
        "{NOISE} CREATE TABLE t (id int PRIMARY KEY, n int, body text);
         INSERT INTO t SELECT id, 0, noise(1500) FROM generate_series(1, 4000) id;"
    ));
    server.run("UPDATE t SET n = 1; UPDATE t SET id = -id WHERE id % 2 = 0");
    assert!(!scratch.once(&server.url(), SMALL_BUDGET).ok().stderr.contains("copying"));
    server.assert_mirrored(&scratch, &["t"]);
}
