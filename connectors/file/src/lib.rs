//! Follows files of change messages, one on each line: a single file, a folder, or a glob, in name order.
//!
//! The files are the log. There is nothing to copy, so a table that must start afresh is read from the first file
//! again, while the other tables drop what they already have.

mod files;
mod position;
mod source;
mod stream;

pub use source::FileSource;
