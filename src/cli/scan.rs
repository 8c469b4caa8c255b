//! `frazil scan`

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use frazil_connector_api::{Error, Result};
use futures::TryStreamExt;

use super::formats::{self, Format};
use super::location::open_lake;
use crate::lake::records::{Owner, Progress, Record};
use crate::reader;

/// Print a table's rows, with its deletes applied
#[derive(Args)]
#[command(after_help = "Examples:
  frazil scan ./lake public.orders --limit 10
  frazil scan ./lake public.orders --columns id,total --format csv
  frazil scan ./lake public.orders --output orders.parquet")]
pub(super) struct Scan {
    /// The lake's folder, or a pipeline document
    lake: PathBuf,

    /// The table, as NAMESPACE.NAME
    table: String,

    /// Only these columns, in this order
    #[arg(long, value_name = "COL[,COL]", value_delimiter = ',')]
    columns: Vec<String>,

    /// At most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,

    /// Read this snapshot instead of the current one
    #[arg(long, value_name = "ID")]
    snapshot: Option<i64>,

    /// [default: by the extension of --output, or else table]
    #[arg(long)]
    format: Option<Format>,

    /// Write to this file instead of standard output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Scan {
    pub async fn execute(self) -> Result<()> {
        let lake = open_lake(&self.lake).await?;
        let table = lake.find(&self.table).await?;
        let mut scan = reader::Scan::new(lake.storage(), &table);
        if let Some(id) = self.snapshot {
            scan = scan.snapshot(id)?;
        } else if Owner::read(&table)?.is_some()
            && Progress::read(&table)?.is_none()
            && table.metadata().current_snapshot().is_none()
        {
            return Err(Error::stop(format!("{} has not had its first checkpoint", table.name()))
                .remedy("let `frazil run` finish copying it"));
        }
        if !self.columns.is_empty() {
            scan = scan.columns(self.columns.clone());
        }
        let format = self.format.or_else(|| self.output.as_deref().and_then(Format::of_path)).unwrap_or(Format::Table);
        match &self.output {
            Some(path) if path.exists() && !path.is_file() => {
                let device =
                    std::fs::File::options().write(true).open(path).map_err(|error| unwritable(path, error))?;
                self.write(scan, format, device).await
            }
            // The file appears only when it is whole.
            Some(path) => {
                let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
                let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
                let draft = tempfile::Builder::new()
                    .permissions(readable)
                    .tempfile_in(folder)
                    .map_err(|error| unwritable(path, error))?;
                self.write(scan, format, draft.as_file()).await?;
                draft.persist(path).map(drop).map_err(|error| unwritable(path, error))
            }
            None if format.is_binary() && std::io::IsTerminal::is_terminal(&std::io::stdout()) => {
                Err(Error::usage("that format is not text")
                    .remedy("add `--output FILE`, or pipe it to another program"))
            }
            None => self.write(scan, format, std::io::stdout()).await,
        }
    }

    async fn write(&self, scan: reader::Scan, format: Format, out: impl Write + Send) -> Result<()> {
        let mut sink = formats::Sink::new(format, scan.schema()?, out)?;
        let mut batches = scan.stream().await?;
        let mut wanted = self.limit.unwrap_or(usize::MAX);
        while wanted > 0
            && !sink.is_closed()
            && let Some(batch) = batches.try_next().await?
        {
            let rows = batch.num_rows().min(wanted);
            wanted -= rows;
            sink.write(&batch.slice(0, rows))?;
        }
        sink.finish()
    }
}

fn unwritable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::stop(format!("cannot write {path:?}: {error}")).remedy("name a file in a folder that this user may write to")
}
