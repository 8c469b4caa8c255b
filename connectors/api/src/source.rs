//! The trait that a connector implements.
//!
//! A pipeline calls [`Source::attach`], takes a [`Source::snapshot`] of the tables that need a copy, and then calls
//! [`Source::follow`]. After any failure it starts over from `attach`, with the position that its lake holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use uuid::Uuid;

use crate::{Boundary, ChangeBatch, FeedWriter, Position, Result, TableName, TableSchema};

/// Who is asking. A connector derives from it the names of what it keeps on the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PipelineId {
    /// The name that the user knows.
    pub name: String,
    /// Kept in the lake, so that it differs between lakes and survives a move to another machine.
    pub uuid: Uuid,
}

/// What [`Source::attach`] found.
#[derive(Debug, Clone, Default)]
pub struct Attachment {
    /// The selected tables, each of which can be copied with [`Source::snapshot`]. `None` for a source that has only
    /// a log: it announces tables as it meets them, and reads the log again for a table that the request omits.
    pub tables: Option<Vec<Arc<TableSchema>>>,
    /// What now stands on the source and makes it keep its log, in words.
    pub holds_log: Option<String>,
}

/// Where one table goes on from.
#[derive(Debug, Clone)]
pub struct Resume {
    /// Its schema at that position.
    pub schema: Arc<TableSchema>,
    /// The connector drops this table's changes up to here. `None` asks a source that has only a log for all of them.
    pub after: Option<Position>,
}

/// What to follow.
#[derive(Debug, Clone)]
pub struct FollowRequest {
    /// A position that no table is behind, or `None` for the beginning of the log.
    pub from: Option<Position>,
    /// The tables that the pipeline knows.
    pub tables: BTreeMap<TableName, Resume>,
    /// The run ends at [`Source::head`], so a last message that lacks its terminator will not get one.
    pub once: bool,
}

/// A part of a table that is read in one short transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunk {
    /// The connector's own description of the range.
    pub range: serde_json::Value,
    /// The source's guess at its size, for progress bars.
    pub estimated_rows: u64,
}

/// Tables as they were at one exact position.
#[async_trait]
pub trait Snapshot: Send + Sync {
    /// The snapshot holds every transaction up to this boundary, and none after it.
    fn boundary(&self) -> &Boundary;

    /// Splits a table so that each row is in one chunk.
    async fn chunks(&self, table: &TableName) -> Result<Vec<Chunk>>;

    /// Reads a chunk as batches of inserts. Several may be read at once. Fails with
    /// [`crate::ErrorKind::Recopy`] if the table has been emptied or rewritten in a way that the snapshot cannot see past.
    fn read(&self, table: &TableName, chunk: &Chunk) -> BoxStream<'static, Result<ChangeBatch>>;
}

/// A database, topic or set of files whose changes can be followed.
#[async_trait]
pub trait Source: Send + Sync {
    /// The name of a pipeline whose document gives none.
    fn default_name(&self) -> String;

    /// Checks that the source answers and can be followed. Changes nothing.
    async fn probe(&self) -> Result<()>;

    /// Makes or finds what the pipeline keeps on the source.
    ///
    /// With a `floor`, it fails with [`crate::ErrorKind::Gap`] unless the log still leads on from there. Without one,
    /// it replaces whatever is no longer usable.
    async fn attach(&self, pipeline: &PipelineId, floor: Option<&Position>) -> Result<Attachment>;

    /// Removes what [`Self::attach`] made, and names each thing that it removed.
    async fn detach(&self, pipeline: &PipelineId) -> Result<Vec<String>>;

    /// Takes a snapshot of these tables, at a position that [`Self::follow`] can go on from. Fails with
    /// [`crate::ErrorKind::Retry`] if one no longer has that schema.
    async fn snapshot(&self, tables: &[Arc<TableSchema>]) -> Result<Box<dyn Snapshot>>;

    /// Starts to write events to `feed` in the background, and returns once the log is open. The first event is a
    /// boundary or is soon followed by one, also when the source is idle.
    async fn follow(&self, pipeline: &PipelineId, request: FollowRequest, feed: FeedWriter) -> Result<()>;

    /// Fails with [`crate::ErrorKind::Recopy`] if a table has been altered since [`Self::attach`], which its log may
    /// not show. Called before each checkpoint is committed.
    async fn confirm(&self) -> Result<()>;

    /// Where the log ends now. The feed will yield a boundary that covers it, with no further writes to the source.
    async fn head(&self) -> Result<Boundary>;

    /// Whether everything up to `other` is also within `position`.
    fn covers(&self, position: &Position, other: &Position) -> bool;
}
