//! Deletion vectors and equality deletes, with Postgres as the judge.

use super::{NOISE, run_document};
use crate::support::Scratch;
use crate::support::server::Server;

const ENCODINGS: [&str; 3] = ["format_version: 3", "deletes: equality", "deletes: equality, format_version: 3"];

/// A table for each kind of key, and the key of its row `n`.
const KEYS: [(&str, &str, &str); 9] = [
    ("by_int", "int", "n - 2"),
    ("by_uuid", "uuid", "md5(n::text)::uuid"),
    ("by_text", "text", "repeat('é', 40) || n"),
    ("by_bytes", "bytea", "decode(md5(n::text), 'hex')"),
    ("by_decimal", "numeric(20,2)", "n * 1.25 - 3"),
    ("by_date", "date", "date '1969-12-29' + n"),
    ("by_time", "time", "time '12:00' + n * interval '1 ms'"),
    ("by_instant", "timestamptz", "timestamptz '1969-12-31 23:00Z' + n * interval '30 min'"),
    ("by_local", "timestamp", "timestamp '2026-01-01' + n * interval '1 day'"),
];

/// Each table has had its rows 1 and 2 deleted, 3 updated and 4 moved to another key.
fn with_every_kind_of_key() -> (Server, Scratch) {
    let (server, scratch) = (Server::start(), Scratch::new());
    for (table, kind, key) in KEYS {
        server.run(&format!(
            "CREATE TABLE {table} (n int, k {kind}, odd boolean, v text, PRIMARY KEY (odd, k));
             INSERT INTO {table} SELECT n, {key}, n % 2 = 1, 'old' FROM generate_series(1, 6) n"
        ));
    }
    let document = "defaults: {deletes: equality}\ntables: [{match: '*e*', partition_by: ['bucket(2, k)']}]";
    run_document(&server, &scratch, document).ok();
    for (table, ..) in KEYS {
        server.run(&format!(
            "DELETE FROM {table} WHERE n < 3; UPDATE {table} SET v = 'new' WHERE n = 3; UPDATE {table} SET odd = true WHERE n = 4"
        ));
    }
    run_document(&server, &scratch, document).ok();
    (server, scratch)
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn large_values_defaults_and_a_renamed_key_are_right_in_each_encoding() {
    for encoding in ENCODINGS {
        let (server, scratch) = (Server::start(), Scratch::new());
        let run = |script: &str| {
            server.run(script);
            let log = run_document(&server, &scratch, &format!("defaults: {{{encoding}}}")).ok().stderr;
            server.assert_mirrored(&scratch, &["t", "bag"]);
            log
        };
        run(&format!(
            "{NOISE} CREATE TABLE t (id numeric(9,0) PRIMARY KEY, n int, large text);
             INSERT INTO t SELECT n, 0, noise(200) FROM generate_series(1, 9) n;
             CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (1), (2);"
        ));
        let by_log = [
            "DELETE FROM t WHERE id = 1; DELETE FROM bag WHERE ctid = '(0,1)'",
            "UPDATE t SET n = 1 WHERE id < 5; UPDATE t SET id = 20 WHERE id = 3",
            "DELETE FROM t WHERE id = 5; INSERT INTO t VALUES (1, 0, noise(200)); UPDATE t SET id = 5 WHERE id = 6",
            "ALTER TABLE t RENAME id TO key; DELETE FROM t WHERE key = 7",
            "DELETE FROM t WHERE key = 8; ALTER TABLE t ADD state text DEFAULT 'new'; UPDATE t SET n = 2 WHERE key = 9",
        ];
        for script in by_log {
            let log = run(script);
            assert!(!log.contains("copying"), "{encoding}: {log}");
        }
        server.run("DELETE FROM t WHERE key = 2; UPDATE t SET n = 3");
        scratch.frazil(&["verify", "shop.yaml"]).ok();
        run("");
        scratch.frazil(&["verify", "shop.yaml"]).ok();
        let checked = scratch.frazil(&["check", "shop.yaml"]).ok().stdout;
        assert_eq!(checked.contains("public.bag gets position deletes"), encoding.contains("equality"), "{checked}");
    }
}

mod engines {
    use super::*;

    #[test]
    #[ignore = "needs PostgreSQL and DuckDB: use tests/run"]
    fn duckdb_applies_equality_deletes_by_every_kind_of_key() {
        let (_server, scratch) = with_every_kind_of_key();
        scratch.frazil(&["verify", "shop.yaml"]).ok();
        let queries = KEYS.map(|(table, ..)| {
            let metadata = scratch.table(table)["metadata_location"].as_str().unwrap().to_owned();
            format!("SELECT string_agg(n || v, ' ' ORDER BY n) FROM iceberg_scan('{metadata}')")
        });
        let found = scratch.engines("query", &[&queries.join(" UNION ALL ")]);
        assert_eq!(found, serde_json::json!(KEYS.map(|_| ["3new 4old 5old 6old"])));
    }
}

mod java {
    use super::*;

    #[test]
    #[ignore = "needs PostgreSQL and Iceberg's Java library: use tests/run"]
    fn java_applies_equality_deletes_by_every_kind_of_key() {
        let (_server, scratch) = with_every_kind_of_key();
        let reads = KEYS.map(|(table, ..)| {
            let table = scratch.table(table);
            serde_json::json!({"metadata": table["metadata_location"], "snapshot": table["snapshot_id"]})
        });
        assert_eq!(crate::reader::java::assert_same(&scratch, &reads), 4 * KEYS.len());
    }
}
