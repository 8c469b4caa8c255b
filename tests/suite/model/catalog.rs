//! A catalog that loses requests and replies, applies commits late or in part, and crashes its caller.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use frazil::connector::TableName;
use frazil::lake::{Catalog, CommitOutcome, Table, TableCommit};
use frazil::{Error, Result};
use iceberg::spec::Schema;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

pub struct FaultyCatalog {
    inner: Arc<dyn Catalog>,
    is_atomic: bool,
    fault_rate: f64,
    crash: CancellationToken,
    /// With a commit that is still on its way.
    state: Mutex<(StdRng, Option<Vec<TableCommit>>)>,
}

impl FaultyCatalog {
    pub fn new(inner: Arc<dyn Catalog>, is_atomic: bool, fault_rate: f64, seed: u64, crash: CancellationToken) -> Self {
        Self { inner, is_atomic, fault_rate, crash, state: Mutex::new((StdRng::seed_from_u64(!seed), None)) }
    }
}

#[async_trait]
impl Catalog for FaultyCatalog {
    async fn list(&self) -> Result<Vec<TableName>> {
        self.inner.list().await
    }

    async fn load(&self, name: &TableName) -> Result<Option<Table>> {
        self.inner.load(name).await
    }

    async fn create(&self, name: &TableName, schema: Schema, properties: HashMap<String, String>) -> Result<Table> {
        self.inner.create(name, schema, properties).await
    }

    fn commits_several_tables(&self) -> bool {
        self.is_atomic
    }

    async fn commit(&self, mut commits: Vec<TableCommit>) -> Result<CommitOutcome> {
        assert!(self.is_atomic || commits.len() == 1);
        let (random, late) = &mut *self.state.lock().await;
        if let Some(late) = late.take_if(|_| random.random_bool(0.7)) {
            drop(self.inner.commit(late).await?);
        }
        if !random.random_bool(self.fault_rate) {
            return self.inner.commit(commits).await;
        }
        match random.random_range(0..4) {
            0 => {}
            1 => *late = Some(commits),
            2 => drop(self.inner.commit(commits).await?),
            _ => {
                commits.truncate(random.random_range(0..commits.len()));
                drop(self.inner.commit(commits).await?);
            }
        }
        if random.random_bool(0.3) {
            self.crash.cancel();
            return std::future::pending().await;
        }
        Ok(CommitOutcome::Unknown(Error::stop("no reply")))
    }
}
