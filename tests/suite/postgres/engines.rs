//! PostgreSQL under load and Frazil under kills, judged by DuckDB and PyIceberg.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::{by_log, copied};
use crate::support::Scratch;
use crate::support::server::Server;

#[track_caller]
fn assert_engines_agree(server: &Server, scratch: &Scratch, tables: &[&str]) {
    let compared = scratch.engines("compare", &[&[server.url().as_str()], tables].concat());
    for table in tables {
        let rows: u64 = server.run(&format!("SELECT count(*) FROM {table}")).parse().unwrap();
        assert!(rows > 0);
        assert_eq!(compared[table], json!({"rows": rows, "duckdb": 0, "pyiceberg": 0}), "{table}");
    }
}

#[test]
#[ignore = "needs PostgreSQL, DuckDB and PyIceberg: use tests/run"]
fn pgbench_is_mirrored_exactly_through_twenty_kills() {
    const KILLS_DURING_COPY: usize = 5;
    let (server, scratch) = (Server::start(), Scratch::new());
    let pgbench = |arguments: &[&str]| {
        let mut command = server.client("pgbench");
        command.args(arguments);
        scratch.spawn(command)
    };
    pgbench(&["--initialize", "--scale=2"]).wait().ok();
    server.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    let mut load = pgbench(&["--no-vacuum", "--client=3", "--rate=300", "--time=900"]);

    let mut random = StdRng::seed_from_u64(20);
    let (mut during_copy, mut after_a_checkpoint) = (0, 0);
    for kill in 0..20 {
        if kill % 3 == 2 {
            std::fs::remove_dir_all(scratch.path("cache")).unwrap();
        }
        let mut running = scratch.start(&[
            "run",
            &server.url(),
            "lake",
            "--set",
            "checkpoint.interval=150ms",
            "--set",
            "cache_dir=cache",
        ]);
        match kill {
            // By turns: as the copy begins, and when one of its chunks has been staged.
            ..KILLS_DURING_COPY => {
                running.wait_for("copying public.pgbench_tellers");
                let staged = || {
                    crate::support::files_under(&scratch.path("lake/public"))
                        .iter()
                        .filter(|f| f.extension().is_some_and(|e| e == "json"))
                        .count()
                };
                let before = staged();
                running.wait_until("a chunk was staged", |_| kill % 2 == 0 || staged() > before);
                std::thread::sleep(Duration::from_millis(random.random_range(0..30)));
            }
            // Anywhere in its start.
            _ if kill % 4 == 3 => std::thread::sleep(Duration::from_millis(random.random_range(0..500))),
            _ => {
                running.wait_for("sealed checkpoint");
                std::thread::sleep(Duration::from_millis(random.random_range(0..900)));
            }
        }
        assert!(!running.has_ended());
        running.signal("KILL");
        let log = running.wait().stderr;
        assert!(!log.contains("WARN") && (kill <= KILLS_DURING_COPY || !log.contains("copying")), "{log}");
        during_copy += usize::from(log.contains("copying") && !log.contains("following"));
        after_a_checkpoint += usize::from(log.contains("sealed"));
    }
    assert!(during_copy >= 3 && after_a_checkpoint >= 10, "{during_copy} and {after_a_checkpoint}");
    assert!(!load.has_ended());
    drop(load);
    crate::support::wait_until("pgbench's sessions ended", || {
        server.run("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'") == "0"
    });
    scratch.once(&server.url(), &["--set", "cache_dir=cache"]).ok();

    let tables =
        ["public.pgbench_accounts", "public.pgbench_branches", "public.pgbench_history", "public.pgbench_tellers"];
    server.assert_mirrored(&scratch, &tables);
    assert_engines_agree(&server, &scratch, &tables);

    let columns = [
        "shop",
        "pgbench_accounts:abalance",
        "pgbench_tellers:tbalance",
        "pgbench_branches:bbalance",
        "pgbench_history:delta",
    ];
    let checkpoints = scratch.engines("sums", &columns);
    let checkpoints = checkpoints.as_object().unwrap();
    for (checkpoint, sums) in checkpoints {
        assert_eq!(*sums, json!(vec![&sums[0]; 4]), "checkpoint {checkpoint}");
    }
    let distinct: std::collections::HashSet<_> = checkpoints.values().map(|sums| sums[0].as_i64()).collect();
    assert!(distinct.len() >= 10);
    eprintln!(
        "{during_copy} kills during the copy, {} checkpoints, {} transactions",
        checkpoints.len(),
        scratch.table(tables[2])["rows"]
    );
}

#[test]
#[ignore = "needs PostgreSQL, DuckDB and PyIceberg: use tests/run"]
fn other_engines_read_and_filter_every_type() {
    let row = "n, n % 2 = 0, n, n / 3.0, n / 7.0, n - 5, (n - 5) * 1.25, (n - 5) * 1e9, (n - 5) * 1e30, 'é' || n, int4send(n),
        md5(n::text)::uuid, date '1969-12-27' + n, time '00:00' + n * interval '1 h', timestamp '2024-01-01' + n * interval '1.5 s',
        timestamptz '2024-01-01 00:00+02' + n * interval '1 h'";
    let (server, scratch) = copied(&format!(
        "CREATE TABLE t (id int8 PRIMARY KEY, flag bool, small int2, single float4, wide float8, d1 numeric(1), d9 numeric(9,2),
            d18 numeric(18,3), d38 numeric(38,2), note text, raw bytea, ref uuid, day date, clock time, wall timestamp, at timestamptz);
         INSERT INTO t SELECT {row} FROM generate_series(1, 5) n;"
    ));
    by_log(&server, &scratch, &format!(
        "INSERT INTO t SELECT {row} FROM generate_series(6, 9) n; INSERT INTO t (id, wide) VALUES (10, 'NaN'), (11, '-Infinity');
         UPDATE t SET note = NULL WHERE id = 2; DELETE FROM t WHERE id = 3"
    ));
    assert_engines_agree(&server, &scratch, &["public.t"]);

    let filters = [
        "d9 < -2.00",
        "d18 > 1.000",
        "d38 <= -1.00",
        "day >= '1970-01-01'",
        "wide < 0.2",
        "wall < '2024-01-01T00:00:04'",
        "small = 7",
    ];
    let found = scratch.engines("ids", &[&["public.t"], &filters[..]].concat());
    for (filter, found) in filters.iter().zip(found.as_array().unwrap()) {
        let ids: serde_json::Value =
            serde_json::from_str(&server.run(&format!("SELECT json_agg(id ORDER BY id) FROM t WHERE {filter}")))
                .unwrap();
        assert_eq!(*found, json!({"duckdb": ids, "pyiceberg": ids}), "{filter}");
    }
}
