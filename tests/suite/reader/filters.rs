//! `--where`, and what it spares a scan.

use serde_json::json;

use super::{EQUALITY, POSITIONS, commit, printed, stats};
use crate::support::{Scratch, insert, update};

#[test]
fn a_filter_skips_manifests_files_and_delete_files() {
    let (scratch, options) =
        (Scratch::new(), [EQUALITY, &["--set", "defaults.partition_by=['truncate(100, id)', kind]"]].concat());
    for hundred in 0..3 {
        let rows = (0..4)
            .map(|n| json!({"id": hundred * 100 + n, "kind": if n < 2 { "a" } else { "b" }, "n": hundred * 10 + n}));
        commit(&scratch, &options, &rows.map(|row| insert("t", row)).collect::<Vec<_>>());
    }
    commit(&scratch, &options, &[update("t", json!({"id": 201, "kind": "a", "n": 99}))]);
    let cases = [
        ("id BETWEEN 100 AND 199", 4, (2, 0), 3, 0),
        ("id < 100 AND kind = 'b'", 2, (1, 1), 3, 0),
        ("n = 13", 1, (1, 6), 0, 0),
        ("id = 201", 1, (2, 1), 2, 1),
        ("kind IS NULL", 0, (0, 0), 4, 0),
    ];
    for (filter, rows, data_files, manifests_skipped, delete_files) in cases {
        let scan = ["scan", "lake", "t", "--where", filter];
        let [_, skipped, read, spared, .., deletes, _] = stats(&scratch, &scan);
        let found = (printed(&scratch, &scan).len(), (read, spared), skipped, deletes);
        assert_eq!(found, (rows, data_files, manifests_skipped, delete_files), "{filter}");
    }
}

#[test]
fn a_filter_skips_row_groups_and_deletes_keep_their_positions() {
    let scratch = Scratch::new();
    let row = |id: u64| json!({"id": id, "noise": (0..150).map(|n| format!("{:x}", (id * 150 + n).wrapping_mul(0x9e37_79b9_7f4a_7c15))).collect::<String>()});
    let options = ["--set", "memory=64MiB"];
    commit(&scratch, &options, &(0..3000).map(|id| insert("t", row(id))).collect::<Vec<_>>());
    commit(&scratch, &options, &[crate::support::delete("t", json!({"id": 2990}))]);
    let scan = ["scan", "lake", "t", "--where", "id >= 2989 AND id < 2992", "--columns", "id"];
    assert_eq!(printed(&scratch, &scan), [json!({"id": 2989}), json!({"id": 2991})]);
    let [.., row_groups, skipped, _, _] = stats(&scratch, &scan);
    assert!(row_groups == 1 && skipped > 0, "{row_groups} read, {skipped} skipped");
}

#[test]
fn the_least_integers_are_found_in_their_truncated_partition() {
    let scratch = Scratch::new();
    let rows = [i64::MIN, -1, i64::MAX].map(|id| insert("t", json!({"id": id})));
    commit(&scratch, &["--set", "defaults.partition_by=['truncate(10, id)']"], &rows);
    for (filter, rows) in
        [("id < 0", 2), ("id >= -9223372036854775808", 3), ("id = -9223372036854775808", 1), ("id > 5", 1)]
    {
        assert_eq!(printed(&scratch, &["scan", "lake", "t", "--where", filter]).len(), rows, "{filter}");
    }
}

#[test]
fn a_filter_that_cannot_be_evaluated_is_refused_with_its_cause() {
    let scratch = Scratch::new();
    commit(&scratch, POSITIONS, &[insert("t", json!({"id": 1, "status": "paid", "user": "u"}))]);
    let (deep, long) = (format!("{}id = 1{}", "(".repeat(500), ")".repeat(500)), "id = 1 OR ".repeat(2000) + "true");
    let cases = [
        ("", "is not SQL", "follow WHERE"),
        ("id = 1; DROP TABLE t", "is not SQL", "follow WHERE"),
        ("status = 'paid", "is not SQL", "follow WHERE"),
        (&deep, "is not SQL", "follow WHERE"),
        (&long, "is too long", "IN takes a long list"),
        (&format!("true{}", " IS TRUE".repeat(1900)), "is nested too deeply", "50 levels"),
        ("status = \"paid\"", "has no column \"paid\"", "single quotes"),
        ("status = 1", "the string column \"status\"", "single quotes"),
        ("id = 'one'", "the long column \"id\"", "a number"),
        ("id = status", "compares the long column", "one type"),
        ("id LIKE '1%'", "has LIKE on", "strings only"),
        ("lower(status) = 'paid'", "\"lower(status)\", which Frazil does not evaluate", "BETWEEN"),
        ("id + 1 = 2", "\"id + 1\"", "BETWEEN"),
        ("id = CAST(1.4 AS int)", "does not evaluate", "BETWEEN"),
        ("id IN (SELECT 1)", "does not evaluate", "BETWEEN"),
    ];
    for (filter, cause, remedy) in cases {
        scratch.frazil(&["scan", "lake", "t", "--where", filter]).fails(2, cause, remedy);
    }
    let list = format!("id IN ({}1)", "-7, ".repeat(20_000));
    for filter in [&list, &("id = 2 OR ".repeat(1000) + "true"), "-1 < ID -- a comment", "user = 'u'"] {
        assert_eq!(printed(&scratch, &["scan", "lake", "t", "--where", filter]).len(), 1);
    }
}
