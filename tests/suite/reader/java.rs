//! Iceberg's Java library as the judge of our tables, and as the writer of tables for our reader.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::history::{History, columns, histories, random_filter, sql};
use super::{applied, printed, sorted};
use crate::support::{Scratch, seeds, tool};

#[track_caller]
fn java(scratch: &Scratch, arguments: &[&str]) -> Value {
    let mut java = Command::new(tool("FRAZIL_TEST_JAVA"));
    java.args(arguments).current_dir(scratch.path(""));
    serde_json::from_str(&scratch.spawn(java).wait().ok().stdout).unwrap()
}

/// Our reading of a read that tests/tools/java/Read.java takes.
fn ours(scratch: &Scratch, read: &Value, all_columns: &str) -> Vec<String> {
    let snapshot = read["snapshot"].to_string();
    let mut arguments = vec!["scan", read["metadata"].as_str().unwrap(), "--snapshot", &snapshot];
    let filter = read.get("filter").map(|filter| sql(filter, false));
    arguments.extend(filter.iter().flat_map(|filter| ["--where", filter]));
    let with_lineage = format!("{all_columns},_row_id,_last_updated_sequence_number");
    arguments.extend(read.get("lineage").iter().flat_map(|_| ["--columns", &with_lineage]));
    sorted(&printed(scratch, &arguments))
}

/// Returns how many rows were compared.
#[track_caller]
pub fn assert_same(scratch: &Scratch, reads: &[Value]) -> usize {
    scratch.write("reads.json", json!(reads).to_string());
    let theirs = java(scratch, &["Read", "reads.json"]);
    let compare = |(read, theirs): (&Value, &Value)| {
        let theirs = theirs.as_array().unwrap();
        let names =
            theirs.iter().take(1).flat_map(|row| row.as_object().unwrap().keys()).filter(|name| !name.starts_with('_'));
        let names = names.cloned().chain(["id".to_owned()]).collect::<BTreeSet<_>>();
        let (ours, theirs) = (ours(scratch, read, &Vec::from_iter(names).join(",")), sorted(theirs));
        let only = |a: &[String], b: &[String]| a.iter().find(|row| !b.contains(row)).cloned();
        assert!(ours == theirs, "{read}\nours: {:?}\ntheirs: {:?}", only(&ours, &theirs), only(&theirs, &ours));
        theirs.len()
    };
    assert_eq!(theirs.as_array().unwrap().len(), reads.len());
    reads.iter().zip(theirs.as_array().unwrap()).map(compare).sum()
}

#[test]
#[ignore = "needs Iceberg's Java library: use tests/run"]
fn java_reads_every_snapshot_of_ours_as_we_do_with_filters_and_row_ids() {
    let (mut reads, mut kept) = (Vec::new(), Vec::new());
    for History { scratch, snapshots, mut random, .. } in histories() {
        let metadata = scratch.table("public.t")["metadata_location"].clone();
        for (id, _) in snapshots {
            let id: i64 = id.parse().unwrap();
            reads.push(json!({"metadata": metadata, "snapshot": id, "lineage": true}));
            let filters = (0..3).map(|_| random_filter(&mut random, &columns()));
            reads.extend(filters.map(|filter| json!({"metadata": metadata, "snapshot": id, "filter": filter})));
        }
        kept.push(scratch);
    }
    assert!(assert_same(&kept[0], &reads) > reads.len() * 5);
}

/// The snapshots in a metadata file, oldest first.
fn snapshots(metadata: &str) -> Vec<Value> {
    let file = std::fs::File::open(metadata).unwrap();
    let metadata: Value = match metadata.contains(".gz.") {
        true => serde_json::from_reader(flate2::read::GzDecoder::new(file)).unwrap(),
        false => serde_json::from_reader(std::io::BufReader::new(file)).unwrap(),
    };
    metadata["snapshots"].as_array().unwrap().clone()
}

/// Their metadata files.
fn written_by_java(scratch: &Scratch) -> Vec<String> {
    let (folder, seeds) = (scratch.path("java"), seeds(0..4).map(|seed| seed.to_string()).collect::<Vec<_>>());
    let arguments: Vec<_> =
        ["Write", folder.to_str().unwrap()].into_iter().chain(seeds.iter().map(String::as_str)).collect();
    java(scratch, &arguments).as_object().unwrap().values().map(|path| path.as_str().unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs Iceberg's Java library: use tests/run"]
fn tables_that_java_wrote_read_as_java_reads_them() {
    let (scratch, mut random) = (Scratch::new(), StdRng::seed_from_u64(0));
    let long = |tail: &str| json!(format!("{}{tail}", "x".repeat(70)));
    let columns = [
        ("id", vec![json!(3), json!(16), json!(31)]),
        ("n", vec![json!(-4), json!(0), json!(3)]),
        ("text", vec![json!("a"), json!("ab"), json!("é"), long("1"), long("2")]),
        ("price", vec![json!("-3.75"), json!("0.00"), json!("2.50")]),
        ("on_day", vec![json!("1969-11-22"), json!("1970-01-01"), json!("1970-02-10")]),
        ("at", vec![json!("1969-12-30T22:00:00+00:00"), json!("1970-01-02T02:00:00+00:00")]),
        ("place.zone", vec![json!(-1), json!(2)]),
    ];
    let (mut reads, mut kinds) = (Vec::new(), BTreeSet::new());
    for metadata in written_by_java(&scratch) {
        for snapshot in snapshots(&metadata) {
            kinds.extend(snapshot["summary"].as_object().unwrap().keys().cloned());
            kinds.insert(snapshot["summary"]["operation"].as_str().unwrap().to_owned());
            let id = &snapshot["snapshot-id"];
            reads.push(json!({"metadata": metadata, "snapshot": id}));
            reads.push(json!({"metadata": metadata, "snapshot": id, "filter": random_filter(&mut random, &columns)}));
        }
        let last = &snapshots(&metadata).pop().unwrap()["snapshot-id"];
        reads.push(json!({"metadata": metadata, "snapshot": last, "lineage": true}));
    }
    for kind in ["added-position-delete-files", "added-equality-delete-files", "added-dvs", "removed-dvs", "replace"] {
        assert!(kinds.contains(kind), "no history has {kind}");
    }
    assert!(assert_same(&scratch, &reads) > reads.len() * 5);

    // The same from the metadata of each earlier format.
    let mut formats = HashMap::new();
    for file in crate::support::files_under(&scratch.path("java/0/metadata")) {
        let path = file.to_str().unwrap().to_owned();
        if let Some(number) =
            file.file_name().unwrap().to_str().unwrap().strip_prefix('v').and_then(|n| n.split('.').next())
        {
            formats.extend(number.parse::<u32>().ok().map(|number| (number, path)));
        }
    }
    let early = [5, 8, 15].map(|number| formats[&number].clone());
    let reads = early
        .map(|metadata| json!({"snapshot": snapshots(&metadata).pop().unwrap()["snapshot-id"], "metadata": metadata}));
    assert!(assert_same(&scratch, &reads) > 0);
}

#[test]
#[ignore = "needs Iceberg's Java library: use tests/run"]
fn the_changes_of_tables_that_java_wrote_lead_from_each_snapshot_to_the_next() {
    let scratch = Scratch::new();
    for metadata in written_by_java(&scratch) {
        let mut before: Option<(Value, Vec<String>)> = None;
        for snapshot in snapshots(&metadata) {
            let id = snapshot["snapshot-id"].to_string();
            let rows = sorted(&printed(&scratch, &["scan", &metadata, "--snapshot", &id]));
            let (start, changes) = match before.filter(|(before, _)| before["schema-id"] == snapshot["schema-id"]) {
                Some((before, rows)) => {
                    let from = before["snapshot-id"].to_string();
                    (rows, printed(&scratch, &["changes", &metadata, "--from", &from, "--to", &id]))
                }
                None => (Vec::new(), printed(&scratch, &["changes", &metadata, "--to", &id])),
            };
            assert_eq!(applied(start, &changes), rows, "{metadata} at {id}");
            before = Some((snapshot, rows));
        }
    }
}

#[test]
#[ignore = "needs Iceberg's Java library: use tests/run"]
fn what_cannot_be_read_is_refused_by_name() {
    let scratch = Scratch::new();
    let written = java(&scratch, &["Write", scratch.path("java").to_str().unwrap(), "unreadable"]);
    let metadata = written["unreadable"].as_str().unwrap();
    scratch.frazil(&["scan", metadata]).fails(1, "the column \"anything\" is a variant", "--columns");
    let ended = scratch.frazil(&["scan", metadata, "--columns", "id", "--format", "csv"]);
    assert_eq!(ended.fails(1, "has an Avro file", "Parquet").stdout, "");
    let first = snapshots(metadata)[0]["snapshot-id"].to_string();
    assert_eq!(printed(&scratch, &["scan", metadata, "--snapshot", &first]).len(), 12);
}

mod engines {
    use super::*;

    /// Of the rows that we read without a filter, so that it judges both the meaning of each and what it prunes.
    #[test]
    #[ignore = "needs Iceberg's Java library and DuckDB: use tests/run"]
    fn filters_choose_the_rows_that_duckdb_chooses() {
        let filters = [
            "NOT (n > 0 OR text = 'a')",
            "n NOT BETWEEN -1.5 AND 2.5 AND id < 1e30",
            "n <> 0.5 AND NOT n IN (1, 2.5, 3)",
            "n NOT IN (1, NULL) OR n IN (NULL, 2)",
            "3 >= n AND -2 < N",
            "n < id AND n IS DISTINCT FROM place.zone",
            "n IS NOT DISTINCT FROM NULL OR 1 = 0",
            "(n > 0 OR text = 'a') IS NOT TRUE",
            "ratio > 7",
            "ratio = 'NaN' OR ratio < 0",
            "NOT ratio <= 0.25",
            "price > 1.249 AND price <= 3.751",
            "text LIKE '%x_' OR text ILIKE 'É'",
            "text NOT LIKE 'a%' AND text >= 'x'",
            "\"odd name\" AND id > 15",
            "NOT \"odd name\"",
            "\"odd name\" IS NOT TRUE AND id <= 16",
            "on_day < DATE '1969-12-12' OR on_day > TIMESTAMP '1970-01-21 12:00:00'",
            "\"at\" >= '1969-12-31 12:00:00+01' AND \"at\" < '1970-01-02'",
            "clock <= '11:00:00'",
            "token = 'ffffffff-ffff-fffe-0000-000000000001'::uuid OR token < '00000000-0000-0002-0000-000000000000'",
            "place IS NULL OR lines IS NULL",
            "place.city IS NULL AND by_day IS NOT NULL",
            "place.floor = 3 AND state = 'new' AND fee = 1.5",
        ];
        let (scratch, mut found) = (Scratch::new(), vec![0; filters.len()]);
        for metadata in written_by_java(&scratch) {
            scratch.frazil(&["scan", &metadata, "--output", "all.parquet"]).ok();
            let theirs =
                scratch.engines("choose", &[&[scratch.path("all.parquet").to_str().unwrap()], &filters[..]].concat());
            for (at, filter) in filters.iter().enumerate() {
                let ours = printed(&scratch, &["scan", &metadata, "--columns", "id", "--where", filter]);
                assert_eq!(sorted(&ours), sorted(theirs[at].as_array().unwrap()), "{filter} on {metadata}");
                found[at] += ours.len();
            }
        }
        assert!(!found.contains(&0), "{found:?}");
    }
}
