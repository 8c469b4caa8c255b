//! A catalog that lets a test act between the requests of a pass or a pipeline, and decide how a commit ends.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use frazil::config::{Document, Draft};
use frazil::connector::TableName;
use frazil::lake::{Catalog, CommitOutcome, Lake, Table, TableCommit};
use frazil::maintenance::{Job, Maintenance, Report};
use frazil::pipeline::{Pipeline, RunOptions};
use frazil::{Error, Result};
use frazil_connector_file::FileSource;
use iceberg::spec::Schema;

use super::Kept;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Fate {
    Plain,
    CrashBefore,
    CrashAfter,
    ReplyLost,
    /// The rest of its transaction lands.
    PassedOver,
    /// It lands, and is then refused for a conflict with itself. The hook is called before each.
    SentTwice,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Request {
    /// Whether the table has changed.
    Look,
    Commit,
    /// A commit, to a catalog that takes several tables in one.
    Transaction,
}

type Hook = Box<dyn FnMut(&mut Kept, usize) -> Fate + Send>;

/// Calls its hook before each such request for `public.t`, with the number of that request.
struct Meddler(Arc<dyn Catalog>, Request, Arc<Mutex<(Kept, usize, Hook)>>);

impl Meddler {
    fn fate(&self, request: Request, table: &Table) -> Fate {
        if request != self.1 || table.name().name != "t" {
            return Fate::Plain;
        }
        let (kept, count, hook) = &mut *self.2.lock().unwrap();
        *count += 1;
        hook(kept, *count)
    }
}

#[async_trait]
impl Catalog for Meddler {
    async fn list(&self) -> Result<Vec<TableName>> {
        self.0.list().await
    }

    async fn load(&self, name: &TableName) -> Result<Option<Table>> {
        self.0.load(name).await
    }

    async fn is_current(&self, table: &Table) -> Result<bool> {
        self.fate(Request::Look, table);
        self.0.is_current(table).await
    }

    async fn create(&self, name: &TableName, schema: Schema, properties: HashMap<String, String>) -> Result<Table> {
        self.0.create(name, schema, properties).await
    }

    fn commits_several_tables(&self) -> bool {
        self.1 == Request::Transaction
    }

    async fn commit(&self, mut commits: Vec<TableCommit>) -> Result<CommitOutcome> {
        let request = if self.commits_several_tables() { Request::Transaction } else { Request::Commit };
        let table = commits[0].base.clone();
        let fate = self.fate(request, &table);
        commits.drain(..usize::from(fate == Fate::PassedOver));
        let outcome = if fate == Fate::CrashBefore { CommitOutcome::Conflict } else { self.0.commit(commits).await? };
        match fate {
            Fate::Plain => Ok(outcome),
            Fate::SentTwice => {
                self.fate(request, &table);
                Ok(CommitOutcome::Conflict)
            }
            Fate::ReplyLost | Fate::PassedOver => Ok(CommitOutcome::Unknown(Error::stop("no reply"))),
            Fate::CrashBefore | Fate::CrashAfter => Err(Error::stop("crashed")),
        }
    }
}

/// Gives `work` the lake behind a meddler, and the pipeline's document. Also returns how many such requests it made.
fn behind_meddler<T>(
    kept: Kept,
    request: Request,
    hook: impl FnMut(&mut Kept, usize) -> Fate + Send + 'static,
    work: impl AsyncFnOnce(Lake, Document) -> T,
) -> (Kept, T, usize) {
    let mut draft = Draft::default();
    for (key, name) in [("source.url", "c.jsonl"), ("lake.path", "lake"), ("cache_dir", "other-cache")] {
        draft.set(key, kept.scratch.path(name).to_str().unwrap().into()).unwrap();
    }
    draft.set("defaults.key", vec!["id"].into()).unwrap();
    draft.set("maintenance.auto", false.into()).unwrap();
    let (document, shared) = (draft.finish().unwrap(), Arc::new(Mutex::new((kept, 0, Box::new(hook) as Hook))));
    let outcome = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let lake = Lake::open(&document.lake).await.unwrap();
        work(lake.wrap_catalog(|inner| Arc::new(Meddler(inner, request, shared.clone()))), document).await
    });
    let (kept, count, _) = Arc::into_inner(shared).unwrap().into_inner().unwrap();
    (kept, outcome, count)
}

/// Makes a pass that keeps no history. Also returns how many commits it tried.
pub fn meddled(
    kept: Kept,
    job: Job,
    hook: impl FnMut(&mut Kept, usize) -> Fate + Send + 'static,
) -> (Kept, Result<Report>, usize) {
    behind_meddler(kept, Request::Commit, hook, async |lake, _| {
        Maintenance::new(&lake).retain(Duration::ZERO).run(&TableName::new("public", "t"), job).await
    })
}

/// Runs the pipeline to the end of its file.
pub fn meddled_run(
    kept: Kept,
    request: Request,
    hook: impl FnMut(&mut Kept, usize) -> Fate + Send + 'static,
) -> (Kept, Result<()>) {
    let path = kept.scratch.path("c.jsonl").display().to_string();
    let (kept, outcome, _) = behind_meddler(kept, request, hook, async |lake, document| {
        let source = FileSource::new(path, document.selection().unwrap());
        Pipeline::new(document, Arc::new(source), lake).run(&RunOptions::default().once(true)).await
    });
    (kept, outcome)
}
