//! What each way of writing deletes puts in the lake.

use serde_json::{Value, json};

use super::{EQUALITY, EQUALITY_3, POSITIONS, VECTORS, commit, printed};
use crate::support::{Scratch, delete, files_under, insert, message, update};

const UNCHANGED: &str = "__debezium_unavailable_value";

fn row(id: u32, v: &str) -> Value {
    json!({"id": id, "v": v})
}

/// Those figures of the last snapshot's summary.
fn summary(scratch: &Scratch, keys: &str) -> Vec<u64> {
    let table = scratch.table("t");
    let summary = &table["snapshots"].as_array().unwrap().last().unwrap()["summary"];
    keys.split(' ').map(|key| summary[key].as_str().map_or(0, |figure| figure.parse().unwrap())).collect()
}

/// Each row as its key, its id and the sequence number of its last change.
fn lineage(scratch: &Scratch) -> Vec<[i64; 3]> {
    let rows = printed(scratch, &["scan", "lake", "t", "--columns", "id,_row_id,_last_updated_sequence_number"]);
    let numbers =
        |row: &Value| row.as_object().unwrap().values().map(|cell| cell.as_i64().unwrap()).collect::<Vec<_>>();
    let mut rows: Vec<[i64; 3]> = rows.iter().map(|row| numbers(row).try_into().unwrap()).collect();
    rows.sort();
    rows
}

#[test]
fn a_data_file_has_one_vector_and_a_checkpoint_one_puffin_file() {
    let scratch = Scratch::new();
    commit(&scratch, VECTORS, &[1, 2, 3].map(|id| insert("t", row(id, "a"))));
    commit(&scratch, VECTORS, &[insert("t", row(4, "a")), insert("t", row(5, "a")), delete("t", row(1, "a"))]);
    commit(&scratch, VECTORS, &[delete("t", row(2, "a")), delete("t", row(4, "a"))]);
    assert_eq!(summary(&scratch, "added-dvs removed-dvs total-delete-files total-position-deletes"), [2, 1, 2, 3]);
    let files = files_under(&scratch.path("lake/public/t/data"));
    assert_eq!(files.iter().filter(|file| file.extension().unwrap() == "puffin").count(), 2);
    assert_eq!(scratch.lines("t", "id"), ["3", "5"]);

    let newest = files.iter().rfind(|file| file.extension().unwrap() == "puffin").unwrap();
    let mut bytes = std::fs::read(newest).unwrap();
    bytes[30] ^= 1;
    std::fs::write(newest, bytes).unwrap();
    scratch.frazil(&["scan", "lake", "t"]).fails(1, "is damaged: its checksum is wrong", "restore");
}

#[test]
fn an_updated_row_keeps_its_id_also_under_a_new_key_and_while_running() {
    let scratch = Scratch::new();
    commit(&scratch, VECTORS, &[1, 2, 3, 4].map(|id| insert("t", row(id, "a"))));
    let mut running = scratch.follow("c.jsonl", VECTORS);
    let rounds = [
        vec![update("t", row(2, "b")), delete("t", row(3, "a")), insert("t", row(3, "anew")), insert("t", row(5, "a"))],
        vec![message("t", "u", row(2, "b"), row(6, UNCHANGED)), update("t", row(5, "b"))],
        // The new column ends a segment, so the second update finds its id in a file that is not committed.
        vec![update("t", row(1, "b")), update("t", json!({"id": 1, "v": "c", "w": 1}))],
    ];
    for (round, messages) in rounds.iter().enumerate() {
        scratch.append("c.jsonl", &messages.concat());
        running.wait_for(&format!("sealed checkpoint {}", round + 2));
    }
    running.terminate().ok();
    assert_eq!(lineage(&scratch), [[1, 0, 4], [3, 5, 2], [4, 3, 1], [5, 6, 3], [6, 1, 3]]);
    assert_eq!(scratch.lines("t", "id v"), ["1 c", "3 anew", "4 a", "5 b", "6 b"]);
}

#[test]
fn a_repeated_update_of_a_key_that_has_gone_does_not_bring_its_id_back() {
    let scratch = Scratch::new();
    commit(&scratch, VECTORS, &[1, 2].map(|id| insert("t", row(id, "a"))));
    let widened = |id: u32| update("t", json!({"id": id, "v": "b", "w": 1}));
    commit(
        &scratch,
        VECTORS,
        &[message("t", "u", row(1, "a"), row(3, "a")), delete("t", row(2, "a")), widened(1), widened(2)],
    );
    assert_eq!(lineage(&scratch), [[1, 3, 2], [2, 4, 2], [3, 0, 2]]);
    commit(&scratch, VECTORS, &[message("t", "t", Value::Null, Value::Null), widened(3)]);
    assert_eq!(lineage(&scratch), [[3, 5, 3]]);
}

#[test]
fn equality_deletes_get_their_spec_back_after_another_engine_has_removed_it() {
    let (scratch, options) = (Scratch::new(), [EQUALITY, &["--set", "defaults.partition_by=[v]"]].concat());
    commit(&scratch, &options, &[1, 2].map(|id| insert("t", row(id, "a"))));
    let path = scratch.table("t")["metadata_location"].as_str().unwrap().replace("file://", "");
    let mut metadata: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    metadata["partition-specs"].as_array_mut().unwrap().retain(|spec| spec["spec-id"] != 0);
    std::fs::write(path, metadata.to_string()).unwrap();
    commit(&scratch, &options, &[update("t", row(1, "b"))]);
    assert_eq!(
        (scratch.lines("t", "id v"), &scratch.table("t")["partition_by"]),
        (vec!["1 b".into(), "2 a".into()], &json!(["identity(v)"]))
    );
}

#[test]
fn a_rewrite_keeps_ids_and_the_age_of_the_rows_that_it_leaves_alone() {
    let (scratch, options) = (Scratch::new(), [VECTORS, &["--set", "defaults.mode=soft_delete"]].concat());
    commit(&scratch, &options, &[1, 2].map(|id| insert("t", row(id, "a"))));
    commit(&scratch, &options, &[message("t", "u", row(1, "a"), row(3, "a"))]);
    let moved = lineage(&scratch);
    assert_eq!((moved[0][1] > 1, &moved[1..]), (true, &[[2, 1, 1], [3, 0, 2]][..]));
    commit(&scratch, &options, &[message("t", "t", Value::Null, Value::Null)]);
    assert_eq!(lineage(&scratch), [moved[0], [2, 1, 3], [3, 0, 3]]);
}

#[test]
fn moving_to_format_3_turns_position_deletes_into_vectors_and_there_is_no_way_back() {
    let scratch = Scratch::new();
    commit(&scratch, POSITIONS, &[1, 2, 3].map(|id| insert("t", row(id, "a"))));
    let before = commit(&scratch, POSITIONS, &[delete("t", row(1, "a"))]);
    let mut running = scratch.follow("c.jsonl", VECTORS);
    running.wait_for("sealed checkpoint 3");
    assert_eq!(
        summary(&scratch, "added-dvs removed-position-delete-files total-delete-files added-records"),
        [1, 1, 1, 0]
    );
    assert_eq!(scratch.table("t")["snapshots"][2]["operation"], "replace");
    assert!(printed(&scratch, &["changes", "lake", "t", "--from", &before]).is_empty());
    scratch.append("c.jsonl", &update("t", row(3, "b")));
    running.wait_for("sealed checkpoint 4");
    running.terminate().ok();
    assert_eq!(lineage(&scratch), [[2, 1, 1], [3, 2, 4]]);

    scratch.append("c.jsonl", &delete("t", row(2, "a")));
    scratch.once("c.jsonl", &["--set", "defaults.format_version=2"]).ok().logged("public.t stays in format 3");
    assert_eq!((scratch.table("t")["format_version"].clone(), summary(&scratch, "added-dvs")), (json!(3), vec![1]));
    scratch.once("c.jsonl", &["--set", "defaults.format_version=1"]).fails(2, "expected 2 or 3", "");
}

#[test]
fn equality_deletes_need_no_index_until_a_change_needs_its_old_row() {
    let scratch = Scratch::new();
    commit(&scratch, EQUALITY, &[1, 2, 3].map(|id| insert("t", row(id, "large"))));
    let stored = files_under(&scratch.path("lake/public/t/data")).remove(0);
    std::fs::rename(&stored, scratch.path("away")).unwrap();
    scratch.append("c.jsonl", &[update("t", row(1, "b")), delete("t", row(2, "a"))].concat());
    scratch.once("c.jsonl", EQUALITY).ok();
    std::fs::rename(scratch.path("away"), &stored).unwrap();
    assert_eq!(summary(&scratch, "added-equality-deletes added-position-deletes"), [2, 0]);

    let mut running = scratch.follow("c.jsonl", EQUALITY);
    let rounds = [
        update("t", row(3, "c")),
        message("t", "u", row(1, "b"), row(4, UNCHANGED)),
        update("t", row(3, "d")),
        update("t", row(3, UNCHANGED)),
    ];
    for (round, message) in rounds.iter().enumerate() {
        scratch.append("c.jsonl", message);
        running.wait_for(&format!("sealed checkpoint {}", round + 3));
    }
    assert_eq!(running.terminate().ok().stderr.matches("its keys are indexed after all").count(), 1);
    assert_eq!(scratch.lines("t", "id v"), ["3 d", "4 b"]);
    assert_eq!(summary(&scratch, "total-position-deletes"), [0]);

    // Its old row is in a file, but deleted.
    scratch.append("c.jsonl", &update("t", row(2, UNCHANGED)));
    scratch.once("c.jsonl", EQUALITY).fails(1, "no earlier version of that row", "whole rows");
}

#[test]
fn an_equality_delete_finds_its_row_across_a_widening_of_the_key() {
    let declared = |kind: &str, op: &str, id: i64| {
        let fields = json!([{"field": "id", "type": kind}]);
        let parts = ["before", "after"].map(|part| json!({"field": part, "type": "struct", "fields": fields}));
        let (before, after) =
            if op == "d" { (json!({"id": id}), Value::Null) } else { (Value::Null, json!({"id": id})) };
        let payload: Value = serde_json::from_str(&message("t", op, before, after)).unwrap();
        format!("{}\n", json!({"schema": {"type": "struct", "fields": parts}, "payload": payload}))
    };
    let scratch = Scratch::new();
    commit(&scratch, EQUALITY, &[-1, 2, 3].map(|id| declared("int32", "c", id)));
    commit(&scratch, EQUALITY, &[declared("int32", "d", 2)]);
    commit(&scratch, EQUALITY, &[declared("int64", "d", -1), declared("int64", "c", 1 << 40)]);
    assert_eq!((scratch.columns("t"), summary(&scratch, "total-equality-deletes")), ("1:id:long".into(), vec![3]));
    assert_eq!(scratch.lines("t", "id"), ["1099511627776", "3"]);
}

#[test]
fn a_delete_of_a_bare_key_reaches_every_partition_and_stays_in_one_that_the_key_decides() {
    for (partitioning, delete_files) in [("[v]", 1), ("['truncate(2, id)']", 2)] {
        let (scratch, partitioning) = (Scratch::new(), format!("defaults.partition_by={partitioning}"));
        let options = [EQUALITY_3, &["--set", &partitioning]].concat();
        commit(&scratch, &options, &[(1, "a"), (2, "b"), (3, "c")].map(|(id, v)| insert("t", row(id, v))));
        commit(&scratch, &options, &[delete("t", json!({"id": 1})), update("t", row(2, "c"))]);
        assert_eq!(scratch.lines("t", "id v"), ["2 c", "3 c"]);
        assert_eq!(summary(&scratch, "added-equality-delete-files"), [delete_files]);
        assert!(printed(&scratch, &["scan", "lake", "t", "--where", "v IN ('a', 'b')"]).is_empty());
    }
}

#[test]
fn a_table_that_equality_deletes_would_get_wrong_gets_positions_and_a_warning() {
    for (key, why, left) in
        [("defaults.key=[]", "it has no key", 2), ("defaults.key=[ratio]", "its key has a float", 1)]
    {
        let (scratch, options) = (Scratch::new(), [EQUALITY, &["--set", key]].concat());
        let rows = [json!({"ratio": 0.5}), json!({"ratio": 0.5}), json!({"ratio": 1.5})];
        scratch.write("c.jsonl", rows.clone().map(|row| insert("t", row)).concat());
        scratch
            .once("c.jsonl", &options)
            .ok()
            .logged(&format!("public.t gets position deletes in spite of `deletes: equality`, since {why}"));
        scratch.append("c.jsonl", &delete("t", rows[0].clone()));
        scratch.once("c.jsonl", &options).ok().logged(why);
        assert_eq!(summary(&scratch, "added-equality-deletes added-position-deletes"), [0, 1]);
        assert_eq!(scratch.table("t")["rows"], left);
    }
}

#[test]
fn format_3_refuses_a_column_with_the_name_of_one_of_its_own() {
    let scratch = Scratch::new();
    commit(&scratch, POSITIONS, &[insert("t", json!({"id": 1, "_row_id": 9}))]);
    assert_eq!(scratch.lines("t", "_row_id"), ["9"]);
    scratch.once("c.jsonl", VECTORS).fails(1, "has a column _row_id", "exclude_columns");
}
