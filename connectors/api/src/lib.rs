//! The change model that every connector speaks, and the [`Source`] trait that it implements.
//!
//! A connector knows Arrow and its own source. It knows nothing of Iceberg, files or commits: it yields schemas,
//! batches, truncations and boundaries in log order, and is told which position has become durable.

mod batch;
mod builder;
pub mod calendar;
pub mod decimal;
mod error;
mod feed;
mod position;
mod schema;
mod selection;
mod source;

pub use batch::{BadCell, ChangeBatch, Flaw, Op};
pub use builder::{BatchBuilder, Cell};
pub use error::{Context, Error, ErrorKind, Result};
pub use feed::{Closed, Event, Feed, FeedWriter, feed};
pub use position::{Boundary, Position};
pub use schema::{Column, ColumnType, TableName, TableSchema};
pub use selection::{Selection, TablePattern};
pub use source::{Attachment, Chunk, FollowRequest, PipelineId, Resume, Snapshot, Source};
