//! `frazil scan`

use clap::Args;
use frazil_connector_api::{Error, Result};

use super::location::TableArgs;
use super::output::RowArgs;
use crate::lake::records::{Owner, Progress, Record};
use crate::reader;

/// Print a table's rows, with its deletes applied
#[derive(Args)]
#[command(after_help = "Examples:
  frazil scan ./lake public.orders --where \"status = 'paid'\" --limit 10
  frazil scan ./lake public.orders --columns id,total --format csv
  frazil scan ./lake public.orders --checkpoint 42 --output orders.parquet
  frazil scan warehouse/sales/orders/metadata/v7.metadata.json")]
pub(super) struct Scan {
    #[command(flatten)]
    table: TableArgs,

    /// Read this snapshot instead of the current one
    #[arg(long, value_name = "ID", group = "when", allow_negative_numbers = true)]
    snapshot: Option<i64>,

    /// Read the snapshot that was current at this time, which is UTC unless it has an offset
    #[arg(long, value_name = "TIME", group = "when")]
    as_of: Option<String>,

    /// Read the snapshot that this checkpoint lists, which is the same cut of the source for every table
    #[arg(long, value_name = "N", group = "when")]
    checkpoint: Option<u64>,

    #[command(flatten)]
    rows: RowArgs,

    /// Print rows as they are ready, which is faster for files with very large row groups
    #[arg(long)]
    any_order: bool,
}

impl Scan {
    pub async fn execute(self) -> Result<()> {
        let mut scan = self.at_its_time().await?.memory(self.rows.memory);
        if !self.rows.columns.is_empty() {
            scan = scan.columns(self.rows.columns.clone());
        }
        if let Some(filter) = &self.rows.filter {
            scan = scan.filter(filter);
        }
        if self.any_order {
            scan = scan.in_any_order();
        }
        let (schema, batches) = (scan.schema()?, scan.clone().stream().await?);
        let mut output = self.rows.open(schema, false)?;
        output.write(batches, |_, _| true).await?;
        output.finish().inspect(|()| self.rows.report(scan.reads()))
    }

    async fn at_its_time(&self) -> Result<reader::Scan> {
        let time = self.as_of.as_deref().map(reader::parse_time).transpose()?;
        let (lake, storage, table) = self.table.open().await?;
        let scan = reader::Scan::new(&storage, &table);
        match (self.snapshot, time, self.checkpoint, lake) {
            (Some(id), ..) => scan.snapshot(id),
            (_, Some(time), ..) => scan.as_of(time),
            (.., Some(checkpoint), Some(lake)) => reader::Scan::of_checkpoint(&lake, &table, checkpoint).await,
            (.., Some(_), None) => Err(Error::usage("a metadata file does not say what a checkpoint lists")
                .remedy("name the lake and the table, or use `--snapshot`")),
            _ if Owner::read(&table)?.is_some()
                && Progress::read(&table)?.is_none()
                && table.metadata().current_snapshot().is_none() =>
            {
                Err(Error::stop(format!("{} has not had its first checkpoint", table.name()))
                    .remedy("let `frazil run` finish copying it"))
            }
            _ => Ok(scan),
        }
    }
}
