//! Reads the files block by block, and waits at their end for more.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use frazil_connector_api::{
    Boundary, Error, ErrorKind, Event, FeedWriter, FollowRequest, Position, Result, Selection, TableName,
};
use frazil_envelope::Decoder;
use tokio::runtime::Handle;

use crate::files::{Files, Listed, Text, unreadable};
use crate::position::FilePosition;

const BLOCK_BYTES: u64 = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Stream {
    files: Files,
    decoder: Decoder,
    /// What each table already has.
    has: BTreeMap<TableName, FilePosition>,
    once: bool,
    position: FilePosition,
    current: Option<(Listed, Text)>,
    /// Read from the current file, but not yet a whole line.
    unfinished: Vec<u8>,
    outlet: Outlet,
}

/// The feed, for a thread outside the runtime.
pub(crate) struct Outlet {
    pub feed: FeedWriter,
    pub runtime: Handle,
}

impl Outlet {
    /// A feed that has closed is noticed at the end of the block.
    fn send(&self, event: Event) {
        let _ = self.runtime.block_on(self.feed.send(event));
    }
}

impl Stream {
    pub fn open(files: Files, selection: Selection, request: &FollowRequest, outlet: Outlet) -> Result<Self> {
        let mut has = BTreeMap::new();
        for (name, resume) in &request.tables {
            if let Some(after) = &resume.after {
                has.insert(name.clone(), after.decode()?);
            }
        }
        let mut position: FilePosition = request.from.as_ref().map(Position::decode).transpose()?.unwrap_or_default();
        let mut current = position.reopen(&files.list()?)?;
        if let Some(table) = position.tables.iter().find(|table| selection.includes(table) && !has.contains_key(table))
        {
            if position.is_pruned {
                return Err(Error::stop(format!(
                    "{table} must be read from the first file again, but files have been removed"
                ))
                .remedy(format!("leave it out with `--tables '!{table}'`, or start a new lake from all the files")));
            }
            (position, current) = (FilePosition { tables: position.tables, ..FilePosition::default() }, None);
        }
        let known = request.tables.values().map(|resume| resume.schema.clone());
        let decoder = Decoder::new(selection, TableName::new("default", files.stem()), known);
        Ok(Self { files, decoder, has, once: request.once, position, current, unfinished: vec![], outlet })
    }

    pub fn run(mut self) {
        let mut outcome = self.mark_boundary().map(|()| true);
        loop {
            match outcome {
                Err(error) => return self.outlet.feed.fail(error),
                Ok(_) if self.outlet.feed.is_closed() => return,
                Ok(true) => {}
                Ok(false) => std::thread::sleep(POLL_INTERVAL),
            }
            outcome = self.step();
        }
    }

    /// False if there was nothing to do.
    fn step(&mut self) -> Result<bool> {
        if self.read_block()? {
            return Ok(true);
        }
        // A file is finished once a later one exists. It is read once more after the listing that shows this.
        let files = self.files.list()?;
        if self.read_block()? {
            return Ok(true);
        }
        let mut read_bytes = 0;
        if let Some((opened, text)) = &self.current {
            let offset = self.position.offset + self.unfinished.len() as u64;
            let now = self.files.list()?.into_iter().find(|file| file.is_same_file(opened));
            match now {
                Some(now) if now.bytes == opened.bytes || (text.is_plain && now.bytes >= offset) => {}
                _ => return Err(Error::new(ErrorKind::Retry, format!("{:?} was replaced or cut short", opened.path))),
            }
            read_bytes = if text.is_plain { offset } else { opened.bytes };
            self.position.check_earlier(&files)?;
        }
        let next = files.into_iter().find(|file| self.current.is_none() || file.name > self.position.file);
        if !self.unfinished.is_empty() && (self.once || next.is_some()) {
            return self.decode(self.unfinished.len()).map(|()| true);
        }
        let Some(next) = next else { return Ok(false) };
        self.position.earlier_bytes += read_bytes;
        self.position.file.clone_from(&next.name);
        (self.position.offset, self.position.lines, self.position.crc32) = (0, 0, 0);
        let text = next.open()?;
        self.current = Some((next, text));
        Ok(true)
    }

    /// False at the end of the file.
    fn read_block(&mut self) -> Result<bool> {
        let Some((file, text)) = &mut self.current else { return Ok(false) };
        let start = self.unfinished.len();
        let bytes =
            text.reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut self.unfinished).map_err(unreadable(&file.path))?;
        match memchr::memrchr(b'\n', &self.unfinished[start..]) {
            Some(end) => self.decode(start + end + 1)?,
            None if self.unfinished.len() > MAX_MESSAGE_BYTES => {
                return Err(self.at_line(Error::stop(format!("it is longer than {} MiB", MAX_MESSAGE_BYTES >> 20))));
            }
            None => {}
        }
        Ok(bytes > 0)
    }

    /// Decodes that many bytes, or those before the first broken line among them, which can then be committed.
    fn decode(&mut self, bytes: usize) -> Result<()> {
        let mut block = self.decoder.block();
        let (mut good_bytes, mut outcome) = (0, Ok(()));
        while good_bytes < bytes && outcome.is_ok() {
            let rest = &self.unfinished[good_bytes..bytes];
            let line = memchr::memchr(b'\n', rest).map_or(rest, |end| &rest[..=end]);
            let place = (self.position.file.as_str(), self.position.offset + good_bytes as u64);
            // Files that were joined with `cat` have byte-order marks in the middle too.
            outcome = match std::str::from_utf8(line).map(|line| line.trim_start_matches('\u{feff}').trim_ascii()) {
                Ok("") => Ok(()),
                Ok(message) => block.add(message, self.position.total_bytes + good_bytes as u64, |table| {
                    self.has.get(table).is_some_and(|has| place < has.place())
                }),
                Err(_) => Err(Error::stop("it is not UTF-8").remedy("save the file as UTF-8, and run again")),
            };
            good_bytes += if outcome.is_ok() { line.len() } else { 0 };
        }
        if good_bytes > 0 {
            block.finish(|event| self.outlet.send(event))?;
            self.position.advance(&self.unfinished[..good_bytes]);
            self.position.tables.extend(self.decoder.seen().iter().cloned());
            self.unfinished.drain(..good_bytes);
            self.mark_boundary()?;
        }
        outcome.map_err(|error| self.at_line(error))
    }

    fn mark_boundary(&mut self) -> Result<()> {
        self.outlet
            .send(Event::Boundary(Boundary { position: Position::encode(&self.position)?, time: self.decoder.time() }));
        Ok(())
    }

    fn at_line(&self, error: Error) -> Error {
        let path = self.current.as_ref().map(|(file, _)| file.path.to_string_lossy()).unwrap_or_default();
        let error = error.within(format!("{}, line {}", path.escape_debug(), self.position.lines + 1));
        if error.advice().is_some() {
            return error;
        }
        error.remedy(
            "mend or remove that line, and run again to go on from it; each line must be one whole Debezium message \
             (`jq -c` makes such lines of other JSON)",
        )
    }
}
