//! Decodes change messages into the change model, for connectors that carry them. It reads Debezium's JSON, with or
//! without schemas.
//!
//! Messages are decoded a [`Block`] at a time. Types are settled over the whole block before any row is built, so a
//! column that starts with NULL or with a whole number usually gets its final type at once.

mod block;
mod debezium;
mod declared;
mod table;
mod value;

pub use block::{Block, Decoder};
