//! Divides rows among temporary files by a hash, so that those which belong together can be paired a file at a time.

use std::fs::File;
use std::io::{BufWriter, Seek};

use arrow_array::UInt32Array;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;
use frazil_connector_api::{Context, Error, Result};

use super::pair::{Kind, Side, cost};
use crate::reader::KeyHash;

const BITS: u32 = 5;

fn failed(error: impl std::fmt::Display) -> Error {
    Error::stop(format!("cannot keep rows in {:?}: {error}", std::env::temp_dir()))
        .remedy("set TMPDIR to a folder with room for the changes of one snapshot, or allow more `--memory`")
}

struct Growing {
    file: StreamWriter<BufWriter<File>>,
    kinds: Vec<Kind>,
    bytes: usize,
}

pub(super) struct Spill {
    /// How many times its rows have been divided before, each time by other bits of their hashes.
    depth: u32,
    parts: Vec<Option<Growing>>,
}

pub(super) struct Part {
    file: File,
    kinds: Vec<Kind>,
    /// What it takes in memory.
    pub bytes: usize,
    pub depth: u32,
}

impl Spill {
    pub fn new(depth: u32) -> Self {
        Self { depth, parts: (0..1 << BITS).map(|_| None).collect() }
    }

    pub fn push(&mut self, (kind, rows): &Side, hashes: impl Iterator<Item = KeyHash>) -> Result<()> {
        let mut chosen = vec![Vec::new(); self.parts.len()];
        for (row, hash) in hashes.enumerate() {
            chosen[(hash.high >> (self.depth * BITS)) as usize % self.parts.len()].push(row as u32);
        }
        for (part, chosen) in self.parts.iter_mut().zip(chosen).filter(|(_, chosen)| !chosen.is_empty()) {
            let own = arrow_select::take::take_record_batch(rows, &UInt32Array::from(chosen)).or_bug()?;
            let part = match part {
                Some(part) => part,
                None => {
                    let file = StreamWriter::try_new_buffered(tempfile::tempfile().map_err(failed)?, rows.schema_ref());
                    part.insert(Growing { file: file.map_err(failed)?, kinds: Vec::new(), bytes: 0 })
                }
            };
            part.file.write(&own).map_err(failed)?;
            part.kinds.push(*kind);
            part.bytes += cost(&own);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Part>> {
        let close = |Growing { file, kinds, bytes }| -> Result<Part, ArrowError> {
            let mut file = file.into_inner()?.into_inner().map_err(|error| error.into_error())?;
            file.rewind()?;
            Ok(Part { file, kinds, bytes, depth: self.depth + 1 })
        };
        self.parts.into_iter().flatten().map(close).collect::<Result<_, _>>().map_err(failed)
    }
}

impl Part {
    pub fn read(&self) -> Result<impl Iterator<Item = Result<Side>>> {
        let batches = StreamReader::try_new_buffered(&self.file, None).map_err(failed)?;
        Ok(self.kinds.iter().zip(batches).map(|(kind, rows)| Ok((*kind, rows.map_err(failed)?))))
    }
}
