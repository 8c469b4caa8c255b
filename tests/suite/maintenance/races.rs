//! Things that happen between a step's work and its commit. The catalog is where they are made to happen.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use frazil::maintenance::{Job, Report};
use serde_json::{Value, json};

use super::meddler::{Fate, meddled};
use super::{Kept, change_catalog, edit_metadata, roll_back};
use crate::reader::{ENCODINGS, EQUALITY, EQUALITY_3, POSITIONS, VECTORS, printed, sorted};
use crate::support::message;

/// A pass with something that happens before its first commit, after which the rows must be right.
fn preceded(kept: Kept, job: Job, event: impl Fn(&mut Kept) + Send + 'static) -> (Kept, Report) {
    let (kept, report, _) = meddled(kept, job, move |kept, number| {
        (number == 1).then(|| event(kept));
        Fate::Plain
    });
    kept.assert_right();
    (kept, report.unwrap())
}

/// A large file with few deletes, and small ones.
fn lopsided(encoding: &[&str]) -> Kept {
    let mut kept = Kept::new(encoding, 1000);
    kept.set(&format!(
        "defaults.properties={{write.target-file-size-bytes: {}}}",
        kept.files("data")[0].metadata().unwrap().len()
    ));
    kept.churn(3);
    kept
}

#[test]
fn rows_that_are_deleted_again_and_again_during_a_compaction_stay_deleted_and_it_finishes() {
    for encoding in [POSITIONS, VECTORS, EQUALITY, EQUALITY_3] {
        for layout in [
            "defaults.sort_by=[]",
            "tables=[{match: '*', sort_by: [rank], partition_by: [part], properties: {write.target-file-size-bytes: 9000}}]",
        ] {
            let mut kept = Kept::new(&[encoding, &["--set", layout]].concat(), 6000);
            kept.change((0..6000).step_by(11), (0..6000).step_by(5));
            let (mut kept, report, commits) = meddled(kept, Job::CompactFully, |kept, number| {
                if number <= 3 {
                    kept.change((number as i64..6000).step_by(97), (number as i64 + 9..6000).step_by(37));
                }
                Fate::Plain
            });
            kept.assert_right();
            assert!(report.unwrap().data_files_removed >= 2 && commits >= 4, "{encoding:?}");
            kept.change((0..6000).step_by(7), []);
            kept.assert_right();
        }
    }
}

#[test]
fn a_truncation_or_another_compaction_takes_a_compactions_files_and_it_leaves_none_behind() {
    for encoding in ENCODINGS {
        let (kept, report) = preceded(lopsided(encoding), Job::CompactFully, |kept| {
            kept.rows.clear();
            let messages = [vec![message("t", "t", Value::Null, Value::Null)], kept.messages([5], [])].concat();
            kept.commit(&messages);
        });
        assert!(report.is_empty() && kept.tidy("maintain", &["--orphan-age", "0s"])["orphans_deleted"] == 0);
        let (kept, report) =
            preceded(lopsided(encoding), Job::CompactFully, |kept| drop(kept.tidy("compact", &["--full"])));
        assert!(report.is_empty() && kept.shape()[1] == 0);
    }
}

#[test]
fn deletes_that_another_pass_has_restated_meanwhile_are_carried_over() {
    for encoding in [POSITIONS, VECTORS, EQUALITY, EQUALITY_3] {
        let mut kept = Kept::new(encoding, 1000);
        kept.set(&format!(
            "defaults.properties={{write.target-file-size-bytes: {}}}",
            kept.files("data")[0].metadata().unwrap().len()
        ));
        kept.change([], [1]);
        let (_, report) = preceded(kept, Job::CompactFully, |kept| {
            kept.change([], [2, 500]);
            kept.change([], [999]);
            assert_eq!(kept.tidy("maintain", &["--retain", "0s"])["data_files_removed"], 0);
        });
        assert_eq!([report.data_files_removed, report.delete_files_added], [1, 1]);
    }
}

#[test]
fn equality_deletes_are_kept_when_a_rewrite_that_counts_on_them_lands_during_their_conversion() {
    for encoding in [EQUALITY, EQUALITY_3] {
        // The first pass waits at its commit until the second has come to its own.
        let (go, told) = std::sync::mpsc::channel::<()>();
        let kept = lopsided(encoding);
        let lake = kept.scratch.path("lake");
        let (shared, landed) = (Arc::new(Mutex::new(None)), Arc::new(std::sync::Barrier::new(2)));
        let (second, first_landed, mut go) = (shared.clone(), landed.clone(), Some(go));
        let (kept, report, _) = meddled(kept, Job::CompactFully, move |kept, number| {
            if number == 1 {
                kept.change([], [7, 8]);
                let (lake, go, landed) = (lake.clone(), go.take().unwrap(), first_landed.clone());
                let hook = move |_: &mut Kept, number| {
                    if number == 1 {
                        go.send(()).unwrap();
                        landed.wait();
                    }
                    Fate::Plain
                };
                let alias = Kept {
                    scratch: crate::support::Scratch::new(),
                    options: vec![],
                    rows: Default::default(),
                    round: 0,
                };
                std::os::unix::fs::symlink(lake, alias.scratch.path("lake")).unwrap();
                *second.lock().unwrap() = Some(std::thread::spawn(move || meddled(alias, Job::Compact, hook).1));
                told.recv().unwrap();
            }
            Fate::Plain
        });
        landed.wait();
        shared.lock().unwrap().take().unwrap().join().unwrap().unwrap();
        assert!(report.unwrap().data_files_removed > 0);
        kept.assert_right();
    }
}

#[test]
fn rows_that_a_rollback_brings_back_during_a_compaction_are_not_lost() {
    for encoding in ENCODINGS {
        let mut kept = Kept::new(encoding, 20);
        let first = kept.snapshots().remove(0);
        kept.change([], 0..5);
        let (kept, outcome, _) = meddled(kept, Job::CompactFully, move |kept, _| {
            // A pipeline that had recovered from this would leave such a record.
            roll_back(&kept.scratch, &first);
            edit_metadata(&kept.scratch, "t", |metadata| {
                drop(metadata["properties"].as_object_mut().unwrap().remove("frazil.progress"))
            });
            kept.scratch.frazil(&["maintain", "lake", "t", "--retain", "0s"]).ok();
            Fate::Plain
        });
        assert!(outcome.unwrap().is_empty());
        assert_eq!(kept.table()["rows"], 20);
    }
}

#[test]
fn a_compaction_whose_files_were_taken_for_orphans_does_not_commit_them() {
    for encoding in ENCODINGS {
        let mut kept = Kept::new(encoding, 1000);
        kept.set(&format!(
            "defaults.properties={{write.target-file-size-bytes: {}}}",
            kept.files("data")[0].metadata().unwrap().len()
        ));
        kept.change([], [1]);
        kept.tidy("compact", &[]);
        let (kept, report) = preceded(kept, Job::CompactFully, |kept| {
            assert!(kept.tidy("maintain", &["--orphan-age", "0s"])["orphans_deleted"].as_u64() > Some(1));
        });
        assert!(report.data_files_added == 1 && kept.shape() == [1, 0, 0]);
    }
}

#[test]
fn a_snapshot_that_is_tagged_while_it_is_being_expired_stays() {
    let mut kept = Kept::new(&[], 20);
    let old = kept.churn(2).remove(0);
    kept.tidy("compact", &[]);
    let (tagged, rows) =
        (old.parse::<i64>().unwrap(), sorted(&printed(&kept.scratch, &["scan", "lake", "t", "--snapshot", &old])));
    let (kept, report) = preceded(kept, Job::Maintain, move |kept| {
        let (old, new) = (
            kept.table()["metadata_location"].as_str().unwrap().to_owned(),
            kept.scratch.path("lake/public/t/metadata/00005-tagged.metadata.json"),
        );
        let mut metadata: Value = serde_json::from_slice(&std::fs::read(old.replace("file://", "")).unwrap()).unwrap();
        metadata["refs"]["late"] = json!({"type": "tag", "snapshot-id": tagged});
        std::fs::write(&new, metadata.to_string()).unwrap();
        change_catalog(
            &kept.scratch,
            format!("UPDATE iceberg_tables SET metadata_location = 'file://{}' WHERE table_name = 't'", new.display()),
        );
    });
    assert_eq!(report.snapshots_expired, 2);
    assert_eq!(sorted(&printed(&kept.scratch, &["scan", "lake", "t", "--snapshot", &old])), rows);
}

#[test]
fn a_pass_that_crashes_at_any_commit_or_loses_its_reply_leaves_the_table_right() {
    for encoding in ENCODINGS {
        let ([data_files, ..], commits) = {
            let (kept, _, commits) = meddled(lopsided(encoding), Job::Maintain, |_, _| Fate::Plain);
            (kept.shape(), commits)
        };
        assert!(commits >= 2);
        for (at, fate) in itertools::iproduct!(1..=commits, [Fate::CrashBefore, Fate::CrashAfter, Fate::ReplyLost]) {
            let (mut kept, outcome, _) =
                meddled(
                    lopsided(encoding),
                    Job::Maintain,
                    move |_, number| if number == at { fate } else { Fate::Plain },
                );
            kept.assert_right();
            assert_eq!(
                outcome.ok().map(|report| report.data_files_removed),
                (fate == Fate::ReplyLost).then_some(3),
                "{at} {fate:?}"
            );
            kept.change([], [900]);
            kept.tidy("maintain", &["--retain", "0s", "--orphan-age", "0s"]);
            assert_eq!(kept.files("data").len() as u64, data_files + 1, "{encoding:?} {at} {fate:?}");
        }
    }
}

#[test]
fn a_compaction_that_conflicts_with_itself_keeps_its_files_though_its_snapshot_has_expired() {
    let kept = lopsided(POSITIONS);
    kept.tidy("compact", &[]);
    let (kept, outcome, commits) = meddled(kept, Job::CompactFully, |kept, number| {
        if number == 2 {
            kept.change([], [2]);
            kept.tidy("maintain", &["--retain", "0s"]);
        }
        if number == 1 { Fate::SentTwice } else { Fate::Plain }
    });
    assert!(outcome.is_ok() && commits >= 2, "{outcome:?}");
    kept.assert_right();
}

#[test]
fn a_compaction_that_keeps_losing_asks_for_a_turn_which_a_checkpoint_waits_for() {
    let has_turn = |kept: &Kept| {
        let mut has = false;
        edit_metadata(&kept.scratch, "c_checkpoints", |metadata| {
            has = metadata["properties"].get("frazil.turn").is_some()
        });
        has
    };
    let (mut kept, report, commits) = meddled(lopsided(POSITIONS), Job::CompactFully, move |kept, _| {
        if !has_turn(kept) && kept.round < 9 {
            kept.churn(1);
        }
        Fate::Plain
    });
    assert!(report.unwrap().data_files_removed == 4 && kept.round >= 6 && commits >= 3 && !has_turn(&kept));

    let until = chrono::Utc::now() + Duration::from_secs(2);
    let turn = json!({"version": 1, "id": uuid::Uuid::new_v4(), "until": until}).to_string();
    edit_metadata(&kept.scratch, "c_checkpoints", |metadata| metadata["properties"]["frazil.turn"] = turn.into());
    kept.churn(1);
    let committed = kept.table()["snapshots"].as_array().unwrap().last().unwrap()["committed_at"].clone();
    assert!(
        serde_json::from_value::<chrono::DateTime<chrono::Utc>>(committed).unwrap() + Duration::from_millis(1) >= until
    );
}

#[test]
fn a_large_rewrite_lands_though_another_pass_has_packed_its_small_inputs() {
    for encoding in [POSITIONS, VECTORS, EQUALITY] {
        let mut kept = Kept::new(encoding, 3000);
        kept.change([1, 4000], [2]);
        kept.change([3, 4001], [4000]);
        // Only the other pass has a target by which the first file is large.
        let target = kept.files("data")[0].metadata().unwrap().len();
        let (mut kept, report) = preceded(kept, Job::Compact, move |kept| {
            kept.set(&format!("defaults.properties={{write.target-file-size-bytes: {target}}}"));
            kept.change([4002], [4001]);
            assert_eq!(kept.tidy("compact", &[])["data_files_removed"], 3);
        });
        assert!(report.data_files_removed == 1 || encoding == EQUALITY, "{report:?}");
        kept.change([1, 3], []);
        kept.assert_right();
    }
}

mod engines {
    use super::*;

    #[test]
    #[ignore = "needs PyIceberg: use tests/run"]
    fn merged_deletes_keep_their_partitioning_when_another_engine_changes_the_tables() {
        let mut kept = Kept::new(
            &["--set", "defaults={partition_by: [part], properties: {write.target-file-size-bytes: 2000}}"],
            300,
        );
        kept.change(300..600, []);
        kept.change([], [0, 300]);
        kept.change([], [3, 303]);
        let (_, report) = preceded(kept, Job::Compact, |kept| {
            drop(kept.scratch.engines("repartition", &["public.t", "part", "rank"]))
        });
        assert_eq!([report.data_files_removed, report.delete_files_removed, report.delete_files_added], [0, 2, 1]);
    }

    #[test]
    #[ignore = "needs PyIceberg: use tests/run"]
    fn a_snapshot_whose_partitioning_is_newer_than_the_pass_that_expires_it_loses_its_files() {
        let mut kept = Kept::new(&["--set", "defaults.partition_by=[part]"], 6);
        kept.change([], [0]);
        kept.tidy("compact", &["--full"]);
        let (kept, report) = preceded(kept, Job::Maintain, |kept| {
            kept.scratch.engines("repartition", &["public.t", "part", "rank"]);
            kept.set("defaults.partition_by=[rank]");
            kept.change([1], []);
            kept.change([], [1]);
            kept.tidy("compact", &["--full"]);
        });
        assert!(report.snapshots_expired >= 4 && kept.snapshots().len() == 1, "{report:?}");
        assert_eq!(kept.files("data").len() as u64, kept.shape()[0]);
    }
}
