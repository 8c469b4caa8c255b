//! Follows a PostgreSQL database through logical replication.
//!
//! # Why copy and log fit together
//!
//! The publication is brought up to date first, then the slot is made, and then a temporary slot exports a snapshot.
//! That snapshot holds exactly the transactions whose commit record ends at or before the temporary slot's consistent
//! point. The lasting slot is older, so it yields every later transaction, and the stream drops a table's transactions
//! up to that point. A position is always the end of a commit record or a point between commits, never the position
//! of a row: rows of concurrent transactions interleave in the log, and commits do not.
//!
//! The wire protocol is blocking and runs on threads of its own, which also decode. An event loop would be woken for
//! each small message that the server sends, and that slows the server down.

mod catalog;
mod check;
mod config;
mod copy;
mod decode;
mod history;
mod position;
mod publication;
mod slot;
mod source;
mod stream;
mod table;
mod wire;

pub use config::PostgresConfig;
pub use source::PostgresSource;
