//! `frazil changes`

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use itertools::Itertools;
use serde_json::{Value, json};

use super::history::{History, columns, histories, random_filter, sql};
use super::{ENCODINGS, EQUALITY, POSITIONS, VECTORS, applied, commit, printed, sorted, stats};
use crate::support::{Scratch, delete, files_under, insert, message, update, wait_until};

fn changes(scratch: &Scratch, more: &[&str]) -> Vec<Value> {
    printed(scratch, &[&["changes", "lake", "t"], more].concat())
}

/// Each as its type, id and `v`.
fn brief(changes: &[Value]) -> Vec<String> {
    let line = |row: &Value| format!("{} {} {}", row["_change_type"], row["id"], row["v"]).replace('"', "");
    changes.iter().map(line).collect()
}

#[test]
fn the_changes_from_one_snapshot_to_another_turn_its_rows_into_the_others() {
    for History { name, scratch, snapshots, mut random } in histories() {
        let scan = |id: &str, more: &[&str]| {
            sorted(&printed(&scratch, &[&["scan", "lake", "t", "--snapshot", id], more].concat()))
        };
        for (id, rows) in &snapshots {
            assert_eq!(scan(id, &[]), *rows, "{name}");
        }
        for [(from, before), (to, after)] in snapshots.iter().array_combinations() {
            let changes = changes(&scratch, &["--from", from, "--to", to]);
            assert_eq!(applied(before.clone(), &changes), *after, "{name}");
            // A key changes once in a snapshot, so its two rows are an update.
            let single = changes.iter().filter(|row| row["_change_type"] != "update_before");
            assert!(single.map(|row| format!("{} {}", row["_snapshot_id"], row["id"])).all_unique(), "{name}");
        }
        assert_eq!(applied(Vec::new(), &changes(&scratch, &[])), snapshots.last().unwrap().1, "{name}");

        let (filter, (from, to)) =
            (sql(&random_filter(&mut random, &columns()), false), (&snapshots[0].0, &snapshots[5].0));
        let view = ["--where", &filter, "--columns", "region,n"];
        let changes = changes(&scratch, &[&["--from", from], &view[..]].concat());
        assert_eq!(applied(scan(from, &view), &changes), scan(to, &view), "{name}: {filter}");
    }
}

#[test]
fn an_update_has_its_row_before_and_after_and_a_row_written_again_is_no_change() {
    for encoding in ENCODINGS {
        let (scratch, row) = (Scratch::new(), |id: u32, v: &str| json!({"id": id, "v": v}));
        let first = commit(&scratch, encoding, &[1, 2, 3, 4].map(|id| insert("t", row(id, "a"))));
        let second = [
            update("t", row(1, "b")),
            delete("t", row(2, "a")),
            update("t", row(3, "a")),
            insert("t", row(5, "a")),
            message("t", "u", row(4, "a"), row(6, "a")),
        ];
        let second = commit(&scratch, encoding, &second);
        let found = changes(&scratch, &["--from", &first]);
        let expected =
            ["delete 2 a", "delete 4 a", "update_before 1 a", "update_after 1 b", "insert 5 a", "insert 6 a"];
        assert_eq!(brief(&found), expected);
        assert!(found.iter().all(|row| row["_snapshot_id"].as_i64() == second.parse().ok()));

        assert_eq!(brief(&changes(&scratch, &["--from", &first, "--limit", "3"])), expected[..2]);

        // A deleted key is deleted again, and the table is written anew with one row more.
        let third = commit(&scratch, encoding, &[delete("t", row(2, "a")), delete("t", row(6, "a"))]);
        assert_eq!(brief(&changes(&scratch, &["--from", &second])), ["delete 6 a"]);
        commit(&scratch, &[encoding, &["--set", "defaults.partition_by=[v]"]].concat(), &[insert("t", row(7, "c"))]);
        assert_eq!(brief(&changes(&scratch, &["--from", &third])), ["insert 7 c"]);
        scratch.frazil(&["changes", "lake", "t", "--from", &third, "--to", &first]).fails(
            1,
            "does not lead from",
            "tables",
        );
    }
}

#[test]
fn a_small_checkpoint_is_read_from_the_files_that_it_touched() {
    for encoding in ENCODINGS {
        let (scratch, mut from) = (Scratch::new(), String::new());
        let data = || files_under(&scratch.path("lake/public/t/data"));
        let mut of_rounds = Vec::new();
        for round in 0..4 {
            let (before, new) = (data(), (0..3).map(|n| insert("t", json!({"id": round * 10 + n, "v": "a"}))));
            let messages: Vec<_> = new.chain((round == 1).then(|| delete("t", json!({"id": 0})))).collect();
            from = commit(&scratch, encoding, &messages);
            of_rounds.push(data().into_iter().filter(|file| !before.contains(file)).collect::<Vec<_>>());
        }
        commit(&scratch, encoding, &[update("t", json!({"id": 21, "v": "b"}))]);
        [0, 1, 3].iter().flat_map(|&round| &of_rounds[round]).for_each(|file| std::fs::remove_file(file).unwrap());
        assert_eq!(brief(&changes(&scratch, &["--from", &from])), ["update_before 21 a", "update_after 21 b"]);
        let [_, _, data_files, .., delete_files, _] = stats(&scratch, &["changes", "lake", "t", "--from", &from]);
        assert_eq!((data_files, delete_files), (2, 1));
    }
}

#[test]
fn rows_beyond_the_memory_are_paired_on_disk_and_keys_beyond_it_are_applied_in_passes() {
    let (scratch, row) = (Scratch::new(), |id: u32, v: u32| json!({"id": id, "v": v}));
    let first = commit(&scratch, EQUALITY, &(0..40_000).map(|id| insert("t", row(id, 0))).collect_vec());
    let change = |id: u32| if id.is_multiple_of(4) { delete("t", row(id, 0)) } else { update("t", row(id, id % 2)) };
    commit(&scratch, EQUALITY, &(0..40_000).map(change).collect_vec());

    let small = ["--memory", "1MiB", "--from", &first];
    let found = changes(&scratch, &small);
    let counts = found.iter().counts_by(|row| row["_change_type"].as_str().unwrap());
    assert_eq!(counts, [("delete", 10_000), ("update_before", 20_000), ("update_after", 20_000)].into());
    assert!(found.windows(2).all(|pair| pair[0]["_change_type"] != "update_before" || pair[0]["id"] == pair[1]["id"]));
    let mut unspillable = scratch.command(&[&["changes", "lake", "t"], &small[..]].concat());
    unspillable.env("TMPDIR", scratch.path("nowhere"));
    scratch.spawn(unspillable).wait().fails(1, "cannot keep rows in", "TMPDIR");

    let scan = ["scan", "lake", "t", "--memory", "1MiB", "--any-order"];
    assert_eq!(
        sorted(&printed(&scratch, &scan)),
        sorted(&(0..40_000).filter(|id| id % 4 != 0).map(|id| row(id, id % 2)).collect_vec())
    );
    assert!(stats(&scratch, &scan)[7] > stats(&scratch, &scan[..3])[7]);
}

#[test]
fn a_table_without_a_key_and_a_log_have_no_updates() {
    let scratch = Scratch::new();
    let row = |v: &str| json!({"id": 1, "v": v});
    scratch.write("c.jsonl", [insert("t", row("a")), insert("t", row("a"))].concat());
    scratch.once("c.jsonl", &[VECTORS, &["--set", "defaults.key=[]"]].concat()).ok();
    scratch.append("c.jsonl", &message("t", "u", row("a"), row("b")));
    scratch.once("c.jsonl", VECTORS).ok();
    assert_eq!(brief(&changes(&scratch, &[])), ["insert 1 a", "insert 1 a", "delete 1 a", "insert 1 b"]);

    let scratch = Scratch::new();
    commit(&scratch, &["--set", "defaults.mode=log"], &[insert("t", row("a")), delete("t", row("a"))]);
    let kinds =
        changes(&scratch, &[]).iter().map(|row| json!([row["_row_change_type"], row["_change_type"]])).collect_vec();
    assert_eq!(json!(kinds), json!([["insert", "insert"], ["delete", "insert"]]));
}

#[test]
fn following_prints_each_new_snapshot_and_ends_on_a_signal() {
    for encoding in ENCODINGS {
        let scratch = Scratch::new();
        commit(&scratch, encoding, &[insert("t", json!({"id": 1, "v": "a"}))]);
        let follow = |file: &str| scratch.start(&["changes", "lake", "t", "--follow", "--output", file]);
        let lines = |file: &str| {
            std::fs::read_to_string(scratch.path(file)).unwrap_or_default().lines().map(String::from).collect_vec()
        };
        let (json, csv) = (follow("out.jsonl"), follow("out.csv"));
        wait_until("both have begun", || lines("out.jsonl").len() == 1 && lines("out.csv").len() == 2);

        let second = commit(&scratch, encoding, &[update("t", json!({"id": 1, "v": "b"}))]);
        wait_until("the update is printed", || lines("out.csv").len() == 4);
        commit(&scratch, encoding, &[insert("t", json!({"id": 2, "v": "c", "w": true}))]);
        csv.wait().fails(1, "the columns of public.t have changed", &format!("--from {second}"));
        wait_until("the insert is printed", || lines("out.jsonl").len() == 4);
        json.terminate().ok();
        let rows = lines("out.jsonl").iter().map(|line| serde_json::from_str(line).unwrap()).collect_vec();
        assert_eq!(brief(&rows), ["insert 1 a", "update_before 1 a", "update_after 1 b", "insert 2 c"]);
        assert_eq!(rows[3]["w"], true);
    }
}

#[test]
fn following_ends_quietly_when_its_reader_goes_though_nothing_changes() {
    let scratch = Scratch::new();
    commit(&scratch, POSITIONS, &[insert("t", json!({"id": 1}))]);
    for format in ["table", "csv", "jsonl", "arrow"] {
        let mut follow = scratch.command(&["changes", "lake", "t", "--follow", "--format", format]);
        let mut follow = follow.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut out = BufReader::new(follow.stdout.take().unwrap());
        match format {
            "arrow" => {
                let first = arrow_ipc::reader::StreamReader::try_new(&mut out, None).unwrap().next().unwrap();
                assert_eq!(first.unwrap().num_columns(), 3);
            }
            _ => assert!((&mut out).lines().any(|line| line.unwrap().contains("insert"))),
        }
        drop(out);
        wait_until("it has ended", || follow.try_wait().unwrap().is_some());
        let ended = follow.wait_with_output().unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{format}: {ended:?}");
    }
}

#[test]
fn a_history_of_equality_deletes_reads_each_delete_file_once() {
    let scratch = Scratch::new();
    commit(&scratch, EQUALITY, &(0..20).map(|id| insert("t", json!({"id": id, "v": 0}))).collect_vec());
    for id in 0..5 {
        commit(&scratch, EQUALITY, &[id, 19].map(|id| update("t", json!({"id": id, "v": 1}))));
    }
    assert_eq!(stats(&scratch, &["changes", "lake", "t"])[6], 5);
}

#[test]
fn a_signal_lets_a_followed_snapshot_end() {
    let (scratch, rows) = (Scratch::new(), 40_000);
    commit(&scratch, POSITIONS, &(0..rows).map(|id| insert("t", json!({"id": id}))).collect_vec());
    commit(&scratch, POSITIONS, &[insert("t", json!({"id": rows}))]);
    let mut follow = scratch.command(&["changes", "lake", "t", "--follow", "--format", "csv"]);
    let mut follow = follow.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follow.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    assert!(
        std::process::Command::new("sh").args(["-c", &format!("kill {}", follow.id())]).status().unwrap().success()
    );
    assert!(BufReader::new(follow.stderr.take().unwrap()).lines().any(|line| line.unwrap().contains("stopping")));
    assert_eq!((lines.count(), follow.wait().unwrap().code()), (rows, Some(0)));
}
