//! Reads tables under one exported snapshot, in ranges of pages.
//!
//! One connection keeps the snapshot alive and locks nothing. Each chunk is a short transaction of its own, so that an
//! `ALTER TABLE`, and the writes queued behind it, wait for one chunk at most. The price is that a table can be
//! rewritten between chunks, after which an older snapshot sees it as empty. So each chunk, once it has its lock, checks
//! that the table is still the one that the snapshot saw.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use frazil_connector_api::{
    BatchBuilder, Boundary, Cell, ChangeBatch, Chunk, Context, Error, ErrorKind, Op, Result, Snapshot, TableName,
    TableSchema,
};
use futures::StreamExt;
use futures::stream::BoxStream;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::catalog::quoted;
use crate::check::Head;
use crate::decode::{self, BATCH_BYTES, PgType};
use crate::slot;
use crate::source::{Attached, blocking};
use crate::table::PgTable;
use crate::wire::{Connection, Fields, Mode, Refusal, garbled};

/// A table is split in four, or into as many chunks as it takes to keep within these sizes.
const CHUNK_BYTES: std::ops::RangeInclusive<u64> = 8 << 20..=128 << 20;
const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

#[derive(Serialize, Deserialize)]
struct Pages {
    start: u64,
    end: Option<u64>,
}

pub(crate) struct PgSnapshot {
    boundary: Boundary,
    shared: Arc<Shared>,
    _cancel: tokio_util::sync::DropGuard,
}

struct Shared {
    attached: Arc<Attached>,
    /// As the snapshot sees them.
    tables: BTreeMap<TableName, PgTable>,
    name: String,
    _keeper: Mutex<Connection>,
    /// Sees the catalog as it is now.
    observer: Mutex<Connection>,
    idle: Mutex<Vec<Connection>>,
    cancel: CancellationToken,
}

fn altered(table: &TableName) -> Error {
    Error::new(ErrorKind::Retry, format!("{table} was altered during its copy"))
}

fn import(connection: &mut Connection, snapshot: &str) -> Result<()> {
    let snapshot = escape_literal(snapshot);
    let sql = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {snapshot}");
    match connection.try_query(&sql)? {
        // The transaction that exported it has been ended. Release 17 changed the code for that.
        Err(refusal) if refusal.is(Refusal::UNDEFINED_OBJECT) || refusal.is("22023") => {
            Err(Error::new(ErrorKind::Retry, "the server ended the copy's snapshot"))
        }
        outcome => Ok(outcome.map(drop)?),
    }
}

impl PgSnapshot {
    pub fn take(attached: Arc<Attached>, schemas: &[Arc<TableSchema>], waiting: &CancellationToken) -> Result<Self> {
        let cancel = CancellationToken::new();
        let mut keeper = attached.connect(Mode::Sql, &cancel)?;
        let time = Head::read(&mut keeper)?.time;

        let mut exporter = attached.connect(Mode::Replication, waiting)?;
        let slot = format!("frazil_copy_{}", uuid::Uuid::new_v4().simple());
        let sql = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let created = exporter.try_query(&sql)?.map_err(slot::not_created)?;
        let Some([_, Some(lsn), Some(exported), ..]) = created.first().map(Vec::as_slice) else {
            return Err(garbled());
        };
        import(&mut keeper, exported)?;
        // The temporary slot goes with its connection, and no longer keeps the log.
        exporter.close();
        let name = keeper.query("SELECT pg_export_snapshot()")?.into_iter().flatten().flatten().next();

        let oids: Vec<_> = schemas.iter().map(|schema| Ok(attached.table(&schema.name)?.oid)).collect::<Result<_>>()?;
        let tables = attached.rules.reread(&mut keeper, &oids)?;
        if let Some(schema) = schemas.iter().find(|s| tables.get(&s.name).is_none_or(|table| table.schema != **s)) {
            return Err(altered(&schema.name));
        }
        let boundary = attached.position(lsn.parse()?).boundary(Some(time))?;
        let shared = Shared {
            tables,
            name: name.ok_or_else(garbled)?,
            _keeper: Mutex::new(keeper),
            observer: Mutex::new(attached.connect(Mode::Sql, &cancel)?),
            idle: Mutex::default(),
            cancel: cancel.clone(),
            attached,
        };
        Ok(Self { boundary, shared: Arc::new(shared), _cancel: cancel.drop_guard() })
    }
}

#[async_trait]
impl Snapshot for PgSnapshot {
    fn boundary(&self) -> &Boundary {
        &self.boundary
    }

    async fn chunks(&self, table: &TableName) -> Result<Vec<Chunk>> {
        let (shared, table) = (self.shared.clone(), table.clone());
        blocking(move |_| shared.chunks(&table)).await
    }

    fn read(&self, table: &TableName, chunk: &Chunk) -> BoxStream<'static, Result<ChangeBatch>> {
        let (shared, table, range) = (self.shared.clone(), table.clone(), chunk.range.clone());
        let (sender, receiver) = mpsc::channel(2);
        let reader = tokio::task::spawn_blocking(move || {
            let pages = serde_json::from_value(range).or_bug()?;
            shared.read(&table, &pages, |batch| sender.blocking_send(batch).or_bug())
        });
        // The chunk is whole only if its reader says so; a reader that died also ends the channel.
        futures::stream::try_unfold((receiver, reader), |(mut receiver, reader)| async move {
            match receiver.recv().await {
                Some(batch) => Ok(Some((batch, (receiver, reader)))),
                None => reader.await.or_bug()?.map(|()| None),
            }
        })
        .boxed()
    }
}

impl Shared {
    fn table(&self, name: &TableName) -> Result<&PgTable> {
        self.tables.get(name).ok_or_else(|| Error::bug(format!("{name} is not in the snapshot")))
    }

    fn observe<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        work(&mut self.observer.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn chunks(&self, name: &TableName) -> Result<Vec<Chunk>> {
        #[derive(Deserialize)]
        struct Size {
            pages: u64,
            bytes: u64,
            rows: u64,
        }
        let sql = format!(
            "SELECT coalesce(pg_relation_size(oid), 0) / current_setting('block_size')::int8 AS pages,
                coalesce(pg_table_size(oid), 0) AS bytes,
                greatest(reltuples::int8, pg_stat_get_live_tuples(oid), 0) AS rows
            FROM pg_class WHERE oid = {}",
            self.table(name)?.oid
        );
        let size: Size = self.observe(|observer| observer.select(&sql))?.pop().ok_or_else(|| altered(name))?;
        let chunk_bytes = size.bytes.div_ceil(4).clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end());
        let count = size.bytes.div_ceil(chunk_bytes).min(size.pages).max(1);
        let chunk = |index: u64| {
            let end = (index + 1 < count).then_some(size.pages * (index + 1) / count);
            let range = serde_json::to_value(Pages { start: size.pages * index / count, end }).or_bug()?;
            Ok(Chunk { range, estimated_rows: size.rows / count })
        };
        (0..count).map(chunk).collect()
    }

    fn read(&self, name: &TableName, pages: &Pages, yield_batch: impl Fn(ChangeBatch) -> Result<()>) -> Result<()> {
        let table = self.table(name)?;
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut connection = idle.map_or_else(|| self.attached.connect(Mode::Sql, &self.cancel), Ok)?;
        let refused = |refusal| refused(refusal, name, &self.attached.config.endpoint.user);

        import(&mut connection, &self.name)?;
        // Unlike LOCK TABLE, this also works for a role that may read the columns but not the table as a whole.
        connection.try_query(&format!("SELECT FROM ONLY {} LIMIT 0", quoted(name)))?.map_err(refused)?;
        let now = self.observe(|observer| self.attached.rules.reread(observer, &[table.oid]))?;
        let now = now.get(name).filter(|now| now.schema == table.schema).ok_or_else(|| altered(name))?;
        if now.file_node != table.file_node {
            return Err(altered(name).into_kind(ErrorKind::Recopy(name.clone())));
        }

        connection.start_copy(&copy_statement(table, pages))?.map_err(refused)?;
        let mut builder = BatchBuilder::new(&table.schema);
        let mut bytes = 0;
        loop {
            match connection.next_message()? {
                (b'd', body) => {
                    bytes += body.len() + decode::ROW_BYTES;
                    push_row(&mut builder, table, body).map_err(|error| error.within(name))?;
                    if bytes >= BATCH_BYTES {
                        yield_batch(builder.finish().map_err(|error| error.within(name))?)?;
                        bytes = 0;
                    }
                }
                (b'c', _) => break,
                (b'E', body) => return Err(refused(Refusal::parse(body))),
                _ => {}
            }
        }
        connection.finish_statement()?.map_err(refused)?;
        connection.query("COMMIT")?;
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(connection);
        if builder.is_empty() { Ok(()) } else { yield_batch(builder.finish().map_err(|error| error.within(name))?) }
    }
}

fn refused(refusal: Refusal, table: &TableName, user: &str) -> Error {
    let is_denied = refusal.is(Refusal::INSUFFICIENT_PRIVILEGE);
    let error = Error::from(refusal).within(format!("cannot copy {table}"));
    if !is_denied {
        return error;
    }
    let (table, user) = (quoted(table), escape_identifier(user));
    error.remedy(format!(
        "run `GRANT SELECT ON {table} TO {user};`, and if the table has row-level security, `ALTER ROLE {user} BYPASSRLS;`"
    ))
}

fn copy_statement(table: &PgTable, pages: &Pages) -> String {
    let columns = table.schema.columns.iter().zip(&table.columns).map(|(column, pg_column)| {
        let name = escape_identifier(&column.name);
        match pg_column.pg_type {
            // `format` uses the type's output function, as the log does; a cast to text sometimes does not. And
            // unlike IS NULL, `num_nulls` does not take a composite of NULLs for NULL.
            PgType::Other => format!("CASE WHEN num_nulls({name}) = 0 THEN format('%s', {name}) END"),
            _ => name,
        }
    });
    let range = match pages {
        Pages { start: 0, end: None } => String::new(),
        Pages { start, end: None } => format!(" WHERE ctid >= '({start},0)'"),
        Pages { start, end: Some(end) } => format!(" WHERE ctid >= '({start},0)' AND ctid < '({end},0)'"),
    };
    let columns = columns.collect::<Vec<_>>().join(", ");
    format!("COPY (SELECT {columns} FROM ONLY {}{range}) TO STDOUT (FORMAT binary)", quoted(&table.schema.name))
}

/// The server sends one row in each message, with the file's header before the first and a count of -1 at the end.
#[inline]
fn push_row(builder: &mut BatchBuilder, table: &PgTable, body: &[u8]) -> Result<()> {
    let mut fields = Fields(body);
    if body.starts_with(SIGNATURE) {
        fields.bytes(SIGNATURE.len() + 4).and_then(|_| fields.nullable()).ok_or_else(garbled)?;
    }
    match fields.u16() {
        Some(u16::MAX) => return Ok(()),
        Some(count) if usize::from(count) == table.columns.len() => {}
        _ => return Err(garbled()),
    }
    for (index, column) in table.columns.iter().enumerate() {
        match fields.nullable().ok_or_else(garbled)? {
            None => builder.push(index, Cell::Null),
            Some(value) => decode::binary::push(builder, index, column.pg_type, value)
                .ok_or_else(|| decode::undecodable(table, index))?,
        }
    }
    builder.end_row(Op::Insert);
    Ok(())
}
