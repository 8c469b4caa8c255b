//! The options that `scan` and `changes` share, and the place that their rows go to.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytesize::ByteSize;
use clap::Args;
use frazil_connector_api::{Error, Result};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tempfile::TempPath;

use super::formats::{Format, Sink};
use super::note;
use super::text::counted;
use crate::reader::Reads;

#[derive(Args)]
pub(super) struct RowArgs {
    /// Only these columns, in this order
    #[arg(long, value_name = "COL[,COL]", value_delimiter = ',')]
    pub columns: Vec<String>,

    /// Only the rows for which this SQL condition is true
    #[arg(long = "where", value_name = "CONDITION", allow_hyphen_values = true)]
    pub filter: Option<String>,

    /// At most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    /// [default: by the extension of --output, or else table]
    #[arg(long)]
    format: Option<Format>,

    /// Write to this file instead of standard output
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// About the most memory to use
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size)]
    pub memory: usize,

    /// Say on standard error how much was read, and how much was skipped
    #[arg(long)]
    stats: bool,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.filter(|bytes| *bytes >= 1 << 20).ok_or("expected a size such as 512MiB, from 1MiB")
}

pub(super) struct Output {
    pub sink: Sink,
    wanted: usize,
    /// Where the rows are until they are whole, and where they go then.
    draft: Option<(TempPath, PathBuf)>,
}

fn unwritable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::stop(format!("cannot write {path:?}: {error}")).remedy("name a file in a folder that this user may write to")
}

impl RowArgs {
    /// A file appears only when it is whole, unless the output `is_endless` and can be read as it grows.
    pub fn open(&self, schema: SchemaRef, is_endless: bool) -> Result<Output> {
        let format = self.format.or_else(|| self.output.as_deref().and_then(Format::of_path)).unwrap_or(Format::Table);
        let mut draft = None;
        let out: Box<dyn Write + Send> = match &self.output {
            Some(path) if (path.exists() && !path.is_file()) || (is_endless && format != Format::Parquet) => {
                Box::new(File::create(path).map_err(|error| unwritable(path, error))?)
            }
            Some(path) => {
                let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
                let file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
                let (file, name) = file.map_err(|error| unwritable(path, error))?.into_parts();
                draft = Some((name, path.clone()));
                Box::new(file)
            }
            None if format.is_binary() && std::io::stdout().is_terminal() => {
                return Err(Error::usage("that format is not text")
                    .remedy("add `--output FILE`, or pipe it to another program"));
            }
            None => Box::new(std::io::stdout()),
        };
        Ok(Output {
            sink: Sink::new(format, schema, out, is_endless)?,
            wanted: self.limit.unwrap_or(usize::MAX),
            draft,
        })
    }

    pub fn report(&self, reads: Reads) {
        if self.stats {
            let part = |read, noun, skipped: u64| format!("{} ({skipped} skipped)", counted(read, noun));
            note(&format!(
                "read {}, {}, {}, {} and {} of keys",
                part(reads.manifests, "manifest", reads.manifests_skipped),
                part(reads.data_files, "data file", reads.data_files_skipped),
                part(reads.row_groups, "row group", reads.row_groups_skipped),
                counted(reads.delete_files, "delete file"),
                counted(reads.key_searches, "file"),
            ));
        }
    }
}

impl Output {
    /// Whether the limit is reached, or the reader has gone.
    pub fn has_enough(&self) -> bool {
        self.wanted == 0 || self.sink.is_closed()
    }

    pub async fn write(&mut self, mut batches: BoxStream<'static, Result<RecordBatch>>) -> Result<()> {
        while !self.has_enough()
            && let Some(batch) = batches.try_next().await?
        {
            let rows = batch.num_rows().min(self.wanted);
            self.wanted -= rows;
            self.sink.write(&batch.slice(0, rows))?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.sink.finish()?;
        self.draft.map_or(Ok(()), |(draft, path)| draft.persist(&path).map_err(|error| unwritable(&path, error)))
    }
}
