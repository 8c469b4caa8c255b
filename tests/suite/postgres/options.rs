//! What the document can ask of a table.

use super::{NOISE, ONE_TABLE, run_document};
use crate::support::Scratch;
use crate::support::server::Server;

/// A server on which `schema` has been run, and a lake that follows it with these lines in its document.
struct Followed {
    server: Server,
    scratch: Scratch,
    lines: &'static str,
}

impl Followed {
    fn new(schema: &str, lines: &'static str) -> Self {
        let followed = Self { server: Server::start(), scratch: Scratch::new(), lines };
        followed.after(schema, true);
        followed
    }

    /// Runs `script` and then the pipeline, after which `verify` must find nothing.
    #[track_caller]
    fn after(&self, script: &str, is_copied: bool) -> &Scratch {
        self.server.run(script);
        let log = run_document(&self.server, &self.scratch, self.lines).ok().stderr;
        assert_eq!(log.contains("copying"), is_copied, "{log}");
        let verified = self.scratch.frazil(&["verify", "shop.yaml"]);
        assert_eq!(verified.code, Some(0), "{verified:#?}");
        &self.scratch
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_column_that_is_left_out_is_stored_nowhere_and_is_not_let_in_by_a_rename() {
    let followed = Followed::new(
        "CREATE TABLE t (id int PRIMARY KEY, card numeric(20), v text); INSERT INTO t VALUES (1, 'NaN', 'a');
         CREATE TABLE bag AS TABLE t; ALTER TABLE bag REPLICA IDENTITY FULL;",
        "tables: [{match: public.t, exclude_columns: [card]}, {match: bag, include_columns: [id, v]}]",
    );
    let scratch = followed.after(
        "INSERT INTO t VALUES (2, 'NaN', 'b'); INSERT INTO bag TABLE t; UPDATE bag SET card = 1, v = 'c' WHERE id = 1",
        false,
    );
    assert_eq!([scratch.columns("t"), scratch.columns("bag")], ["1:id:int 2:v:string"; 2]);
    assert_eq!(scratch.lines("bag", "id v"), ["1 c", "1 c", "2 b"]);
    assert!(scratch.table("shop_dead_letters").is_null());
    let has_card = |bytes: &[u8]| bytes.windows(4).any(|window| window == b"card");
    assert!(
        !scratch
            .lake_files()
            .iter()
            .any(|(path, bytes)| path.extension().is_some_and(|e| e == "parquet") && has_card(bytes))
    );

    run_document(&followed.server, &Scratch::new(), "tables: [{match: T, exclude_columns: [card]}]")
        .ok()
        .logged("for \"T\" matches no table");
    followed.server.run("ALTER TABLE t RENAME card TO pan");
    scratch.frazil(&["run", "shop.yaml", "--once"]).fails(
        1,
        "`exclude_columns` names the column \"card\"",
        "correct that name",
    );
    assert_eq!(scratch.columns("t"), "1:id:int 2:v:string");
    run_document(&followed.server, &Scratch::new(), "defaults: {exclude_columns: [id]}").fails(
        2,
        "a column of its key",
        "store that column",
    );
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn types_are_chosen_by_column_and_by_type_and_a_value_that_does_not_fit_is_a_dead_letter() {
    let rows = |id: u32| {
        format!(
            "INSERT INTO t VALUES (md5('{id}')::uuid, '01:02:03.5', ARRAY[md5('a')::uuid], 1.25, {id}, true, 'NaN'), (md5('x{id}')::uuid, NULL, NULL, 1e-9, 0, false, 1);"
        )
    };
    let followed = Followed::new(
        &format!(
            "CREATE TABLE t (id uuid PRIMARY KEY, at time, refs uuid[], n numeric, i int, b bool, d numeric(3,1)); {}",
            rows(1)
        ),
        "defaults: {type_map: {uuid: string, time: string}}\ntables: [{match: t, types: {n: 'decimal(9,3)', i: long, b: string, d: string}}]",
    );
    let scratch = followed.after(&format!("{} DELETE FROM t WHERE id = md5('1')::uuid", rows(2)), false);
    assert_eq!(
        scratch.columns("t"),
        "1:id:string 2:at:string 3:refs:list<string> 4:n:decimal(9, 3) 5:i:long 6:b:string 7:d:string"
    );
    let full = r#"01:02:03.5 ["0cc175b9-c0f1-b6a8-31c3-99e269772661"] 1.25 2 true NaN"#;
    assert_eq!(scratch.lines("t", "at refs n i b d"), ["- - - 0 false 1.0", "- - - 0 false 1.0", full]);
    assert_eq!(scratch.lines("shop_dead_letters", "column_name value"), ["n 0.000000001"; 2]);
    run_document(&followed.server, scratch, "defaults: {types: {at: uuid}}").fails(
        1,
        "cannot be stored as uuid",
        "any column can be a string",
    );
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn tables_under_one_name_are_merged_and_each_keeps_its_own_rows() {
    let shard = |name: &str| {
        format!(
            "CREATE SCHEMA {name}; CREATE TABLE {name}.t (id int PRIMARY KEY, v text); INSERT INTO {name}.t VALUES (1, '{name}');"
        )
    };
    let followed = Followed::new(
        &format!("{} {} CREATE TABLE alone (id int PRIMARY KEY);", shard("a"), shard("b")),
        "tables: [{match: '*.t', name: sales.all}]",
    );
    let scratch = followed
        .after("INSERT INTO a.t VALUES (2, 'x'); UPDATE b.t SET v = 'y'; ALTER TABLE b.t ADD c int DEFAULT 7", false);
    assert_eq!(scratch.lines("sales.all", "_source_table id v c"), ["a.t 1 a -", "a.t 2 x -", "b.t 1 y 7"]);
    followed.after("TRUNCATE a.t; INSERT INTO a.t VALUES (3, 'z')", false);
    followed.after("ALTER TABLE a.t ADD c int DEFAULT 8", false);
    assert_eq!(scratch.lines("sales.all", "_source_table id c"), ["a.t 3 8", "b.t 1 7"]);
    followed.server.run("ALTER TABLE b.t REPLICA IDENTITY NOTHING");
    for _ in 0..2 {
        scratch.frazil(&["run", "shop.yaml", "--once"]).fails(
            1,
            "sales.all has stopped: b.t is left out",
            "REPLICA IDENTITY",
        );
        assert_eq!(
            (scratch.table("sales.all")["rows"].clone(), scratch.frazil(&["verify", "shop.yaml"]).code),
            (2.into(), Some(1))
        );
    }
    followed.after(&format!("{} DROP TABLE b.t", shard("c")), true);
    assert_eq!(scratch.lines("sales.all", "_source_table id"), ["a.t 3", "c.t 1"]);

    scratch.frazil(&["run", "shop.yaml", "--once", "--set", "lake.namespace='shop_{schema}'"]).ok();
    assert_eq!(
        ["shop_public.alone", "public.alone", "sales.all"].map(|table| scratch.table(table)["state"].clone()),
        ["followed", "unfollowed", "followed"]
    );
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn soft_delete_keeps_each_deleted_row_whole_also_through_a_truncation_and_a_new_copy() {
    let followed = Followed::new(
        "CREATE TABLE t (id int PRIMARY KEY, v text, n int); INSERT INTO t SELECT id, 'v' || id, 0 FROM generate_series(1, 5) id;",
        "defaults: {mode: soft_delete}",
    );
    let lines = |scratch: &Scratch| -> Vec<_> {
        let is_deleted = |line: String| {
            line.rsplit_once(' ').map(|(row, at)| format!("{row}{}", if at == "-" { "" } else { " gone" }))
        };
        scratch.lines("t", "id v n _deleted_at").into_iter().filter_map(is_deleted).collect()
    };
    let scratch = followed.after(
        "DELETE FROM t WHERE id = 1; UPDATE t SET id = 6, n = 1 WHERE id = 2; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, 'back', 2);
         BEGIN; INSERT INTO t VALUES (7, 'brief', 3); DELETE FROM t WHERE id = 7; COMMIT",
        false,
    );
    assert_eq!(
        lines(scratch),
        ["1 v1 0 gone", "2 v2 0 gone", "3 back 2", "4 v4 0", "5 v5 0", "6 v2 1", "7 brief 3 gone"]
    );
    let first_deleted_at = scratch.rows("t")[0]["_deleted_at"].clone();

    followed.after("DELETE FROM t WHERE id = 4; ALTER TABLE t ALTER n TYPE bigint USING n + 10", true);
    assert_eq!(
        lines(scratch),
        ["1 v1 0 gone", "2 v2 0 gone", "3 back 12", "4 v4 0 gone", "5 v5 10", "6 v2 11", "7 brief 3 gone"]
    );
    followed.after("TRUNCATE t; INSERT INTO t VALUES (5, 'new', 0)", false);
    assert_eq!(lines(scratch).iter().filter(|line| !line.ends_with("gone")).collect::<Vec<_>>(), ["5 new 0"]);
    assert_eq!(
        (scratch.table("t")["rows"].clone(), scratch.rows("t")[0]["_deleted_at"].clone()),
        (7.into(), first_deleted_at)
    );

    // The kept rows go by which column is which, not by the names.
    followed.after(
        "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME n TO v; ALTER TABLE t ADD r float8 DEFAULT random()",
        true,
    );
    assert_eq!(scratch.lines("t", "id x v r")[0], "1 v1 0 -");
    run_document(&followed.server, scratch, "").fails(1, "another mode would erase", "mode: soft_delete");
    assert_eq!(scratch.table("t")["rows"], 7);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_log_has_every_change_in_order_with_its_large_values_and_keeps_its_history() {
    let followed = Followed::new(
        &format!(
            "{NOISE} CREATE TABLE t (id int PRIMARY KEY, n int, body text); INSERT INTO t VALUES (1, 0, 'x' || noise(400));"
        ),
        "defaults: {mode: log}",
    );
    followed.after("UPDATE t SET n = 1; UPDATE t SET n = 2, body = 'y' || noise(400); UPDATE t SET n = 3", false);
    followed.after(
        "UPDATE t SET n = 4; UPDATE t SET id = 2; DELETE FROM t; TRUNCATE t; INSERT INTO t VALUES (3, 5, 'z')",
        false,
    );
    let scratch = followed.after("ALTER TABLE t ALTER n TYPE bigint USING n + 1", true);
    let short = |line: &String| {
        let (row, body) = line.split_once(' ').unwrap().1.rsplit_once(' ').unwrap();
        format!("{row} {}{}", &body[..1], body.len())
    };
    let expected = [
        "insert 1 0 x12801",
        "update_after 1 1 x12801",
        "update_after 1 2 y12801",
        "update_after 1 3 y12801",
        "update_after 1 4 y12801",
        "update_before 1 - -1",
        "update_after 2 4 y12801",
        "delete 2 - -1",
        "truncate - - -1",
        "insert 3 5 z1",
        "truncate - - -1",
        "insert 3 6 z1",
    ];
    assert_eq!(scratch.lines("t", "_position _change_type id n body").iter().map(short).collect::<Vec<_>>(), expected);
    assert!(scratch.table("t")["columns"].as_array().unwrap().iter().all(|column| column["required"] == false));
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn metadata_columns_give_each_rows_commit_time_and_do_not_hide_it_from_a_delete() {
    let followed = Followed::new(
        &format!("{ONE_TABLE} CREATE TABLE bag AS TABLE t; ALTER TABLE bag REPLICA IDENTITY FULL;"),
        "defaults: {metadata_columns: true}",
    );
    let before = followed.server.run("SELECT now()");
    let scratch = followed.after("UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM bag WHERE id = 1", false);
    let rows = scratch.rows("t");
    let is_later = |row: usize| {
        followed.server.run(&format!(
            "SELECT '{}'::timestamptz BETWEEN '{before}' AND now()",
            rows[row]["_commit_time"].as_str().unwrap()
        ))
    };
    assert_eq!([is_later(0), is_later(1)], ["t", "f"]);
    assert!(rows[0]["_position"].as_str() > rows[1]["_position"].as_str());
    assert_eq!(scratch.lines("bag", "id v"), ["2 b"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_row_moves_between_partitions_and_a_delete_that_has_only_its_key_finds_it() {
    let followed = Followed::new(
        "CREATE TABLE t (id int PRIMARY KEY, region text, ref uuid); INSERT INTO t VALUES (1, 'eu'), (2, 'eu'), (3, NULL);",
        "defaults: {partition_by: [region]}",
    );
    let scratch = followed.after("UPDATE t SET region = 'us' WHERE id IN (1, 3)", false);
    assert_eq!(
        (scratch.lines("t", "id region"), scratch.table("t")["delete_files"].clone()),
        (["1 us", "2 eu", "3 us"].map(String::from).to_vec(), 2.into())
    );
    std::fs::remove_dir_all(scratch.path("lake/.cache")).unwrap();
    assert_eq!(followed.after("DELETE FROM t WHERE id = 1", false).lines("t", "id region"), ["2 eu", "3 us"]);
    for (terms, cause) in [
        ("[ref]", "a uuid as a partition value"),
        ("['day(region)']", "does not apply to a string"),
        ("[typo]", "no such column"),
    ] {
        run_document(&followed.server, scratch, &format!("defaults: {{partition_by: {terms}}}")).fails(1, cause, "");
    }
    assert_eq!(scratch.lines("t", "id region"), ["2 eu", "3 us"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_filter_finds_instants_whose_hour_overflows_its_partition_value() {
    let (server, scratch) = (Server::start(), Scratch::new());
    server.run("CREATE TABLE t (id int PRIMARY KEY, at timestamp); INSERT INTO t VALUES (1, '2026-06-01'), (2, '287168-01-01')");
    run_document(&server, &scratch, "defaults: {partition_by: ['hour(at)']}").ok();
    for filter in ["at > '2026-01-01'", "at < '290000-01-01'", "at > '200000-01-01' OR at < '2027-01-01'"] {
        let ids = scratch.frazil(&["scan", "lake", "t", "--where", filter, "--columns", "id", "--format", "jsonl"]);
        assert_eq!(ids.ok().stdout.lines().count(), 2, "{filter}");
    }
}
