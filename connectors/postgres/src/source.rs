//! The [`Source`] trait for Postgres. Each call does its blocking work on another thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use frazil_connector_api::{
    Attachment, Boundary, Context, Error, ErrorKind, FeedWriter, FollowRequest, PipelineId, Position, Result, Snapshot,
    Source, TableName, TableSchema,
};
use tokio_util::sync::CancellationToken;

use crate::check::{Head, Server};
use crate::config::{PostgresConfig, own_name};
use crate::copy::PgSnapshot;
use crate::position::LogPosition;
use crate::slot::{self, Slot};
use crate::table::{PgTable, Rules};
use crate::wire::{Connection, Mode};
use crate::{publication, stream};

/// One PostgreSQL database.
pub struct PostgresSource {
    config: Arc<PostgresConfig>,
    attached: Mutex<Option<Arc<Attached>>>,
}

/// What the last [`Source::attach`] found.
pub(crate) struct Attached {
    pub config: Arc<PostgresConfig>,
    pub rules: Rules,
    pub slot: String,
    pub tables: BTreeMap<TableName, Arc<PgTable>>,
}

impl Attached {
    pub fn connect(&self, mode: Mode, cancel: &CancellationToken) -> Result<Connection> {
        Connection::open(&self.config.endpoint, mode, cancel)
    }

    pub fn table(&self, name: &TableName) -> Result<&Arc<PgTable>> {
        self.tables.get(name).ok_or_else(|| Error::bug(format!("{name} is not attached")))
    }

    pub fn position(&self, lsn: crate::position::Lsn) -> LogPosition {
        LogPosition { system_id: self.rules.server.system_id.clone(), lsn, last_commit: None }
    }
}

/// Runs `work` on a blocking thread, and cancels its waits if the caller goes away first.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> Result<T> + Send + 'static,
) -> Result<T> {
    let cancel = CancellationToken::new();
    let guard = cancel.clone().drop_guard();
    let outcome = tokio::task::spawn_blocking(move || work(&cancel)).await.or_bug()?;
    guard.disarm();
    outcome
}

/// Making a slot waits for every open transaction, which would look like a hang.
async fn explaining_the_wait<T>(work: impl Future<Output = T>) -> T {
    tokio::pin!(work);
    if let Ok(outcome) = tokio::time::timeout(Duration::from_secs(15), &mut work).await {
        return outcome;
    }
    tracing::warn!(
        "Postgres makes a slot only when the transactions now open have ended; see pg_stat_activity for them"
    );
    work.await
}

impl PostgresSource {
    /// Does not connect yet.
    pub fn new(config: PostgresConfig) -> Self {
        Self { config: Arc::new(config), attached: Mutex::new(None) }
    }

    fn attached(&self) -> Result<Arc<Attached>> {
        let attached = self.attached.lock().unwrap_or_else(PoisonError::into_inner);
        attached.clone().ok_or_else(|| Error::bug("the source is not attached"))
    }

    async fn with_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, Arc<PostgresConfig>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let config = self.config.clone();
        blocking(move |cancel| work(&mut Connection::open(&config.endpoint, Mode::Sql, cancel)?, config)).await
    }
}

fn attach(
    connection: &mut Connection,
    config: Arc<PostgresConfig>,
    pipeline: &PipelineId,
    floor: Option<LogPosition>,
) -> Result<Attached> {
    let server = Server::read(connection)?;
    server.check(&config.endpoint)?;
    let rules = Rules { server, selection: config.selection.clone(), publication: own_name(pipeline) };
    let name = config.slot_name(pipeline);
    // Nothing is changed while another process of this pipeline may be at work.
    let slot = Slot::read_idle(connection, &name)?;

    if let Some(floor) = floor {
        if floor.system_id != rules.server.system_id {
            return Err(Error::gap(format!(
                "this is another server (system identifier {}) than the one that the lake follows ({})",
                rules.server.system_id, floor.system_id
            )));
        }
        Slot::check_leads_on(slot.as_ref(), &name, floor.lsn)?;
        if Head::read(connection)?.lsn < floor.lsn {
            return Err(Error::gap(format!(
                "the server's log ends before {}: it was restored from a backup",
                floor.lsn
            )));
        }
        if !publication::exists(connection, &rules.publication)? {
            return Err(Error::gap(format!("the publication {} no longer exists", rules.publication)));
        }
    }

    let tables = publication::synchronize(connection, &rules)?;
    if slot.as_ref().is_some_and(Slot::is_lost) {
        slot::drop(connection, &name)?;
    }
    if slot.is_none_or(|slot| slot.is_lost()) {
        slot::create(connection, &name)?;
    }
    Ok(Attached { config, rules, slot: name, tables })
}

#[async_trait]
impl Source for PostgresSource {
    fn default_name(&self) -> String {
        self.config.endpoint.database.clone()
    }

    async fn probe(&self) -> Result<()> {
        self.with_connection(|connection, config| Server::read(connection)?.check(&config.endpoint)).await
    }

    async fn attach(&self, pipeline: &PipelineId, floor: Option<&Position>) -> Result<Attachment> {
        let (pipeline, floor) = (pipeline.clone(), floor.map(Position::decode).transpose()?);
        let attaching = self.with_connection(move |connection, config| attach(connection, config, &pipeline, floor));
        let attached = explaining_the_wait(attaching).await?;
        let attachment = Attachment {
            tables: Some(attached.tables.values().map(|table| table.schema.clone()).collect()),
            holds_log: Some(format!("the replication slot {}", attached.slot)),
        };
        *self.attached.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(attached));
        Ok(attachment)
    }

    async fn detach(&self, pipeline: &PipelineId) -> Result<Vec<String>> {
        let (slot, publication) = (self.config.slot_name(pipeline), own_name(pipeline));
        self.with_connection(move |connection, _| {
            let mut removed = Vec::new();
            if Slot::read_idle(connection, &slot)?.is_some() {
                slot::drop(connection, &slot)?;
                removed.push(format!("the replication slot {slot}"));
            }
            if publication::drop(connection, &publication)? {
                removed.push(format!("the publication {publication}"));
            }
            Ok(removed)
        })
        .await
    }

    async fn snapshot(&self, tables: &[Arc<TableSchema>]) -> Result<Box<dyn Snapshot>> {
        let (attached, tables) = (self.attached()?, tables.to_vec());
        let snapshot = explaining_the_wait(blocking(move |cancel| PgSnapshot::take(attached, &tables, cancel))).await?;
        Ok(Box::new(snapshot))
    }

    async fn follow(&self, _: &PipelineId, request: FollowRequest, feed: FeedWriter) -> Result<()> {
        let (attached, runtime) = (self.attached()?, tokio::runtime::Handle::current());
        let stream = blocking(move |cancel| stream::Stream::open(&attached, &request, cancel)).await?;
        let thread = std::thread::Builder::new().name("postgres-log".into());
        thread.spawn(move || stream.run(feed, &runtime)).map(drop).context("cannot start a thread")
    }

    async fn confirm(&self) -> Result<()> {
        let attached = self.attached()?;
        self.with_connection(move |connection, _| {
            let oids: Vec<_> = attached.tables.values().map(|table| table.oid).collect();
            let now = attached.rules.reread(connection, &oids)?;
            let altered =
                attached.tables.iter().find(|(name, was)| now.get(name).is_none_or(|now| now.schema != was.schema));
            altered.map_or(Ok(()), |(name, _)| {
                Err(Error::new(ErrorKind::Recopy(name.clone()), format!("{name} was altered in the source")))
            })
        })
        .await
    }

    async fn head(&self) -> Result<Boundary> {
        let attached = self.attached()?;
        self.with_connection(move |connection, _| {
            let head = Head::read(connection)?;
            head.make_reachable(connection)?;
            attached.position(head.lsn).boundary(Some(head.time))
        })
        .await
    }

    fn covers(&self, position: &Position, other: &Position) -> bool {
        match (position.decode::<LogPosition>(), other.decode::<LogPosition>()) {
            (Ok(position), Ok(other)) => position.system_id == other.system_id && position.lsn >= other.lsn,
            _ => false,
        }
    }
}
