//! From the server's bytes to Arrow batches.

pub(crate) mod binary;
mod changes;
mod pgoutput;
mod text;
mod types;

use frazil_connector_api::Error;

pub(crate) use self::changes::Decoder;
pub(crate) use self::types::PgType;
use crate::table::PgTable;

/// Rows are passed on when this many bytes of them have been read.
pub(crate) const BATCH_BYTES: usize = 1 << 20;
/// Counted for each row, so that a batch of very narrow rows is bounded too.
pub(crate) const ROW_BYTES: usize = 16;

#[cold]
pub(crate) fn undecodable(table: &PgTable, column: usize) -> Error {
    Error::bug(format!("a value of column {:?} is not in the form of its type", table.schema.columns[column].name))
}
