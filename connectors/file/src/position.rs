//! A place in the files, with enough about what lies before it to notice when that changes.

use std::collections::BTreeSet;
use std::io::Read;

use frazil_connector_api::{Error, Result, TableName};
use serde::{Deserialize, Serialize};

use crate::files::{Listed, Text, unreadable};

/// The default is the beginning.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FilePosition {
    pub file: String,
    /// The bytes of that file's text that have been read, their line ends, and their checksum.
    pub offset: u64,
    pub lines: u64,
    pub crc32: u32,
    /// The size of the files before it.
    pub earlier_bytes: u64,
    /// The text that has been read of all files together, which gives each message a number.
    #[serde(default)]
    pub total_bytes: u64,
    /// Some of the earlier files have been removed, so the log cannot be read from its beginning again.
    pub is_pruned: bool,
    /// Every table named so far, followed or not.
    pub tables: BTreeSet<TableName>,
}

fn beyond_repair(cause: String) -> Error {
    Error::stop(cause).remedy("put the files back as they were (the last one read must stay), or start a new lake")
}

impl FilePosition {
    pub fn place(&self) -> (&str, u64) {
        (&self.file, self.offset)
    }

    pub fn advance(&mut self, bytes: &[u8]) {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.crc32);
        checksum.update(bytes);
        self.crc32 = checksum.finalize();
        self.total_bytes += bytes.len() as u64;
        self.offset += bytes.len() as u64;
        self.lines += memchr::memchr_iter(b'\n', bytes).count() as u64;
    }

    /// A gap is closed by reading all the files again, which with some of them gone would drop their rows.
    fn gap(&self, cause: String) -> Error {
        if self.is_pruned {
            beyond_repair(format!("{cause}, and earlier files have been removed"))
        } else {
            Error::gap(cause)
        }
    }

    /// Files that are behind us may be removed, but nothing may be added there.
    pub fn check_earlier(&mut self, files: &[Listed]) -> Result<()> {
        let bytes = files.iter().filter(|file| file.name < self.file).map(|file| file.bytes).sum();
        if bytes > self.earlier_bytes {
            return Err(self.gap(format!("a file that sorts before {:?} has been added or has grown", self.file)));
        }
        self.is_pruned |= bytes < self.earlier_bytes;
        self.earlier_bytes = bytes;
        Ok(())
    }

    /// Opens the position's file and reads up to the position, checking that it is what was read before. `None` at
    /// the beginning.
    pub fn reopen(&mut self, files: &[Listed]) -> Result<Option<(Listed, Text)>> {
        if self.offset == 0 {
            return Ok(None);
        }
        self.check_earlier(files)?;
        let file = files.iter().find(|file| file.name == self.file);
        let file =
            file.ok_or_else(|| beyond_repair(format!("{:?}, the last file read, is gone or empty", self.file)))?;
        let mut text = file.open()?;
        let (mut again, mut buffer) = (Self::default(), vec![0; 1 << 20]);
        let mut prefix = text.reader.by_ref().take(self.offset);
        while let bytes @ 1.. = prefix.read(&mut buffer).map_err(unreadable(&file.path))? {
            again.advance(&buffer[..bytes]);
        }
        if (again.offset, again.crc32) != (self.offset, self.crc32) {
            return Err(self.gap(format!("the part of {:?} that was already read has changed", file.path)));
        }
        Ok(Some((file.clone(), text)))
    }
}
