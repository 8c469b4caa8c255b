//! Compaction, expiry, erasure and orphan removal, on tables that are made of change files.

mod commands;
mod compaction;
mod engines;
mod erasure;
mod expiry;
mod java;
mod meddler;
mod orphans;
mod races;
mod running;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::reader::commit;
use crate::support::{Scratch, delete, files_under, insert, update};

/// A table `public.t` with the rows that it must have. No run maintains it unless its options say so.
struct Kept {
    scratch: Scratch,
    options: Vec<String>,
    rows: BTreeMap<i64, String>,
    round: i64,
}

impl Kept {
    /// With that many rows in one checkpoint.
    fn new(options: &[&str], rows: i64) -> Self {
        let options = ["--set", "maintenance.auto=false"].iter().chain(options).map(|word| word.to_string()).collect();
        let mut kept = Self { scratch: Scratch::new(), options, rows: BTreeMap::new(), round: 0 };
        kept.change(0..rows, []);
        kept
    }

    fn set(&mut self, assignment: &str) {
        self.options.extend(["--set".into(), assignment.into()]);
    }

    fn messages(
        &mut self,
        written: impl IntoIterator<Item = i64>,
        deleted: impl IntoIterator<Item = i64>,
    ) -> Vec<String> {
        self.round += 1;
        let mut messages = Vec::new();
        for id in written {
            let value = format!("{id} of round {}", self.round);
            let row = json!({"id": id, "part": id % 3, "rank": (id * 7919 + self.round) % 1009, "v": value});
            messages.push(if self.rows.insert(id, value).is_some() { update("t", row) } else { insert("t", row) });
        }
        messages.extend(
            deleted.into_iter().filter(|id| self.rows.remove(id).is_some()).map(|id| delete("t", json!({"id": id}))),
        );
        messages
    }

    /// Commits one checkpoint, and returns the table's snapshot.
    #[track_caller]
    fn change(&mut self, written: impl IntoIterator<Item = i64>, deleted: impl IntoIterator<Item = i64>) -> String {
        let messages = self.messages(written, deleted);
        self.commit(&messages)
    }

    #[track_caller]
    fn commit(&self, messages: &[String]) -> String {
        commit(&self.scratch, &self.options.iter().map(String::as_str).collect::<Vec<_>>(), messages)
    }

    /// That many checkpoints, each with two updates, an insert and a delete.
    #[track_caller]
    fn churn(&mut self, checkpoints: usize) -> Vec<String> {
        let one = |_| {
            let (ids, round): (Vec<_>, _) = (self.rows.keys().copied().collect(), self.round as usize);
            let some = |step: usize| ids[round * step % ids.len()];
            self.change([some(7), some(13), ids[ids.len() - 1] + 1], [some(17)])
        };
        (0..checkpoints).map(one).collect()
    }

    #[track_caller]
    fn assert_right(&self) {
        let rows = self.scratch.rows("public.t");
        let found = rows
            .as_array()
            .unwrap()
            .iter()
            .map(|row| (row["id"].as_i64().unwrap(), row["v"].as_str().unwrap().to_owned()));
        assert_eq!(found.collect::<Vec<_>>(), Vec::from_iter(self.rows.clone()), "{:?}", self.options);
    }

    /// The report of `frazil COMMAND lake public.t …`, after which the rows are as they were.
    #[track_caller]
    fn tidy(&self, command: &str, flags: &[&str]) -> Value {
        let printed = self.scratch.frazil(&[&[command, "lake", "public.t", "--json"], flags].concat()).ok().stdout;
        self.assert_right();
        serde_json::from_str::<Value>(&printed).unwrap()[0].take()
    }

    fn table(&self) -> Value {
        self.scratch.table("public.t")
    }

    /// Its data files, delete files and deleted rows.
    fn shape(&self) -> [u64; 3] {
        let table = self.table();
        ["data_files", "delete_files", "deleted_rows"].map(|key| table[key].as_u64().unwrap())
    }

    fn snapshots(&self) -> Vec<String> {
        self.table()["snapshots"]
            .as_array()
            .unwrap()
            .iter()
            .map(|snapshot| snapshot["snapshot_id"].to_string())
            .collect()
    }

    /// Those in that folder of the table.
    fn files(&self, folder: &str) -> Vec<PathBuf> {
        files_under(&self.scratch.path("lake/public/t").join(folder))
    }
}

/// Changes a table's current `metadata.json` in place.
fn edit_metadata(scratch: &Scratch, table: &str, edit: impl FnOnce(&mut Value)) {
    let location = scratch.table(table)["metadata_location"].as_str().unwrap().replace("file://", "");
    let mut metadata: Value = serde_json::from_slice(&std::fs::read(&location).unwrap()).unwrap();
    edit(&mut metadata);
    std::fs::write(location, metadata.to_string()).unwrap();
}

/// On a thread of its own, since the caller may be in a runtime.
fn change_catalog(scratch: &Scratch, statement: String) {
    let catalog = format!("sqlite:{}", scratch.path("lake/catalog.db").display());
    let change = async move {
        sqlx::query(&statement).execute(&sqlx::SqlitePool::connect(&catalog).await.unwrap()).await.unwrap()
    };
    std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(change)).join().unwrap();
}

/// Makes `main` point at an earlier snapshot.
fn roll_back(scratch: &Scratch, snapshot: &str) {
    edit_metadata(scratch, "public.t", |metadata| {
        let (id, time) = (json!(snapshot.parse::<i64>().unwrap()), metadata["last-updated-ms"].clone());
        (metadata["current-snapshot-id"], metadata["refs"]["main"]["snapshot-id"]) = (id.clone(), id.clone());
        metadata["snapshot-log"].as_array_mut().unwrap().push(json!({"snapshot-id": id, "timestamp-ms": time}));
    });
}
