//! What orphan removal takes, and what it must not.

use std::fs::File;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use frazil::ErrorKind;
use serde_json::{Value, json};
use uuid::Uuid;

use super::meddler::{Fate, Request, meddled_run};
use super::{Kept, change_catalog, edit_metadata};
use crate::reader::printed;
use crate::support::{files_under, insert};

/// Makes every file of the lake a month old.
fn age_lake(kept: &Kept) {
    let then = SystemTime::now() - Duration::from_secs(30 * 86_400);
    files_under(&kept.scratch.path("lake"))
        .iter()
        .for_each(|file| File::open(file).unwrap().set_modified(then).unwrap());
}

/// The id that a process makes whose clock is an hour fast.
fn in_an_hour() -> Uuid {
    Uuid::from_u128(Uuid::now_v7().as_u128() + (3_600_000 << 80))
}

fn set_last_cut(kept: &Kept, id: Uuid) {
    edit_metadata(&kept.scratch, "c_checkpoints", |metadata| {
        let record = &mut metadata["properties"]["frazil.seal"];
        let mut seal: Value = serde_json::from_str(record.as_str().unwrap()).unwrap();
        seal["files_after"] = json!(id);
        *record = seal.to_string().into();
    });
}

#[test]
fn old_files_that_nothing_refers_to_go_and_young_hidden_and_outside_ones_stay() {
    let mut kept = Kept::new(&[], 9);
    let ids = kept.churn(2);
    let half_written = format!("{}#1", kept.files("data")[0].file_name().unwrap().to_str().unwrap());
    let gone = [
        "data/part=1/left over é.parquet",
        &format!("data/{half_written}"),
        "metadata/00001-lost.metadata.json",
        "stray",
    ];
    let stay = [
        "data/.a.crc",
        "_scratch/a",
        "metadata/version-hint.text",
        "metadata/00099-next.metadata.json",
        "../t2/data/a",
        "../a",
    ];
    gone.iter().chain(&stay).for_each(|name| kept.scratch.write(&format!("lake/public/t/{name}"), "12345"));
    kept.scratch.write("outside/a.parquet", "");
    std::os::unix::fs::symlink(kept.scratch.path("outside"), kept.scratch.path("lake/public/t/data/link")).unwrap();
    age_lake(&kept);
    kept.scratch.write("lake/public/t/data/young.parquet", "");

    assert_eq!(kept.tidy("maintain", &["--dry-run"])["orphans_deleted"], 4);
    let report = kept.tidy("maintain", &[]);
    assert_eq!([&report["orphans_deleted"], &report["bytes_deleted"]], [4, 20]);
    let exists = |name: &&str| kept.scratch.path("lake/public/t").join(name).exists();
    assert!(!gone.iter().any(exists) && stay.iter().chain(&["data/young.parquet", "data/link/a.parquet"]).all(exists));
    ids.iter().for_each(|id| drop(kept.scratch.frazil(&["scan", "lake", "t", "--snapshot", id]).ok()));
}

#[test]
fn nothing_is_removed_when_the_metadata_has_its_files_under_another_prefix() {
    for (prefix, is_refused) in
        [("file:", false), ("", false), ("file:///proc/self/root", true), ("s3a://bucket", true)]
    {
        let mut kept = Kept::new(&[], 9);
        kept.churn(1);
        kept.tidy("compact", &[]);
        edit_metadata(&kept.scratch, "t", |metadata| {
            let old = &mut metadata["metadata-log"][0]["metadata-file"];
            *old = old.as_str().unwrap().replace("file://", prefix).into();
        });
        kept.scratch.write("lake/public/t/data/stray", "");
        let before = kept.files("");
        let ended = kept.scratch.frazil(&["maintain", "lake", "t", "--orphan-age", "0s"]);
        drop(if is_refused { ended.fails(1, "but its metadata calls that file", "one prefix") } else { ended.ok() });
        assert_eq!(kept.files("").len(), before.len() - usize::from(!is_refused), "{prefix}");
    }
}

#[test]
fn nothing_is_removed_from_a_folder_that_two_tables_share() {
    let kept = Kept::new(&[], 9);
    kept.scratch.write("lake/public/t/data/of-the-other.parquet", "");
    let renamed = format!(
        "INSERT INTO iceberg_tables VALUES ('frazil', 'public', 'old', 'file://{}/metadata/unreadable.json', NULL, 'TABLE')",
        kept.scratch.path("lake/public/t").canonicalize().unwrap().display()
    );
    change_catalog(&kept.scratch, renamed);
    let report = kept.tidy("maintain", &["--orphan-age", "0s"]);
    assert!(report["orphans_deleted"] == 0 && report["warnings"][0].as_str().unwrap().contains("public.old shares"));
}

#[test]
fn a_copy_of_a_lake_is_refused_since_its_metadata_leads_to_the_original() {
    let mut kept = Kept::new(&[], 9);
    kept.churn(1);
    let before = kept.scratch.lake_files();
    for (path, bytes) in &before {
        kept.scratch.write(&format!("copy/{}", path.strip_prefix(kept.scratch.path("lake")).unwrap().display()), bytes);
    }
    kept.scratch.frazil(&["maintain", "copy", "t", "--retain", "0s"]).fails(1, "moved or copied", "original folder");
    assert!(kept.scratch.lake_files() == before);
}

#[test]
fn the_files_of_a_frozen_pipeline_stay_however_old_and_those_of_a_dead_one_go_after_the_next_seal() {
    let whole = |kept: &Kept| kept.files("data").len();
    for (wakes, has_slow_clock) in [(true, false), (true, true), (false, false)] {
        let mut kept = Kept::new(&[], 9);
        if has_slow_clock {
            set_last_cut(&kept, in_an_hour());
        }
        let mut running = kept.scratch.follow("c.jsonl", &["--key", "id", "--set", "checkpoint.interval=1h"]);
        // A new column ends a segment, so a file is written long before the checkpoint.
        let mut widen = || {
            let id = 100 + kept.rows.len() as i64;
            kept.rows.insert(id, "wide".into());
            kept.scratch.append("c.jsonl", &insert("t", json!({"id": id, "v": "wide", format!("c{id}"): 1})));
            std::thread::sleep(Duration::from_millis(500));
            whole(&kept) > 1
        };
        running.wait_until("it wrote a file", |_| widen());
        running.signal("STOP");
        let written = whole(&kept);
        age_lake(&kept);
        kept.scratch.frazil(&["maintain", "lake", "--retain", "0s", "--orphan-age", "0s"]).ok();
        assert_eq!(whole(&kept), written);
        if wakes {
            running.signal("CONT");
            assert!(!running.terminate().ok().stderr.contains("WARN"));
        } else {
            drop(running);
            kept.commit(&[]);
        }
        assert_eq!(kept.tidy("maintain", &[])["orphans_deleted"], if wakes { 0 } else { written - 1 });
        edit_metadata(&kept.scratch, "t", |metadata| {
            assert_eq!(metadata["properties"].get("frazil.sweep").is_none(), wakes);
        });
    }
}

#[test]
fn a_sleeping_writer_whose_files_were_taken_for_orphans_does_not_commit_them() {
    for request in [Request::Look, Request::Commit] {
        let mut kept = Kept::new(&[], 9);
        let (sealed, own) =
            (std::fs::read_to_string(kept.scratch.path("c.jsonl")).unwrap(), kept.messages([3, 20], []));
        kept.scratch.append("c.jsonl", &own.concat());
        let (swept, sweeps) = mpsc::channel();
        let mut rest = Some(own.concat());
        let while_it_sleeps = move |kept: &mut Kept, _| {
            let Some(rest) = rest.take_if(|_| kept.files("data").len() > 1) else { return Fate::Plain };
            // The files of a checkpoint are begun while the one before is being committed.
            edit_metadata(&kept.scratch, "t", |metadata| {
                metadata["snapshots"][0]["timestamp-ms"] = chrono::Utc::now().timestamp_millis().into();
            });
            // Its successor seals a checkpoint that has nothing for the table.
            kept.scratch.write("c.jsonl", &sealed);
            kept.commit(&[insert("other", json!({"id": 1}))]);
            kept.scratch.frazil(&["maintain", "lake", "t", "--orphan-age", "0s"]).ok();
            swept.send(kept.files("data").len()).unwrap();
            kept.scratch.append("c.jsonl", &rest);
            Fate::Plain
        };
        let (kept, outcome) = meddled_run(kept, request, while_it_sleeps);
        assert_eq!(sweeps.try_recv(), Ok(1), "{request:?}");
        assert!(outcome.as_ref().err().is_none_or(|error| *error.kind() == ErrorKind::Superseded), "{outcome:?}");
        kept.commit(&[]);
        kept.assert_right();
    }
}

#[test]
fn a_table_that_its_seal_has_passed_over_is_not_given_files_that_were_taken_for_orphans() {
    let kept = Kept::new(&[], 9);
    kept.scratch.append("c.jsonl", &insert("t", json!({"id": 20, "v": "passed over"})));
    let (kept, outcome) = meddled_run(kept, Request::Transaction, |kept, number| {
        if number == 2 {
            // A larger file would have been begun before the cut.
            set_last_cut(kept, Uuid::now_v7());
            assert!(kept.tidy("maintain", &["--orphan-age", "0s"])["orphans_deleted"].as_u64() > Some(0));
        }
        if number == 1 { Fate::PassedOver } else { Fate::Plain }
    });
    assert_eq!(*outcome.unwrap_err().kind(), ErrorKind::Gap);
    kept.assert_right();
}

#[test]
fn a_pass_with_a_slow_clock_names_its_manifests_so_that_the_last_sweep_does_not_cover_them() {
    let mut kept = Kept::new(&[], 9);
    kept.churn(2);
    let (swept, before) = (in_an_hour(), kept.files("metadata"));
    edit_metadata(&kept.scratch, "t", |metadata| {
        metadata["properties"]["frazil.sweep"] = json!({"version": 1, "through": swept}).to_string().into();
    });
    assert_eq!(kept.tidy("compact", &["--full"])["data_files_added"], 1);
    let new = kept.files("metadata").into_iter().filter(|file| !before.contains(file));
    let names: Vec<_> =
        new.filter_map(|file| Some(file.file_name()?.to_str()?.split_once("-frazil")?.0.to_owned())).collect();
    assert!(!names.is_empty() && names.iter().all(|name| *name > swept.to_string()), "{names:?}");
}

#[test]
fn a_sweep_that_is_later_than_a_restored_checkpoints_table_does_not_stop_the_pipeline() {
    let mut kept = Kept::new(&[], 9);
    edit_metadata(&kept.scratch, "t", |metadata| {
        let sweep = json!({"version": 1, "through": Uuid::nil(), "checkpoint": 100});
        metadata["properties"]["frazil.sweep"] = sweep.to_string().into();
    });
    kept.churn(1);
    kept.assert_right();
    assert_eq!(printed(&kept.scratch, &["scan", "lake", "t", "--checkpoint", "101"]).len(), kept.rows.len());
}
