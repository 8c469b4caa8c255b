//! `frazil position`

use chrono::{DateTime, SecondsFormat, Utc};
use clap::Args;
use frazil_connector_api::{Context, Result};

use super::location::{PipelineArgs, SelectionArgs};
use super::print;
use crate::pipeline::{Pipeline, Sealed};

/// Show the position that a pipeline has sealed, or move it after an upgrade or a move of the source
#[derive(Args)]
#[command(after_help = "Examples:
  frazil position shop.yaml
  frazil position shop.yaml --set now

`--set now` or `--set POSITION` declares that the lake equals the source at that position, so whatever the source
has written since the last checkpoint is skipped. Stop the application's writes and the pipeline first, and run
`frazil verify` afterwards. docs/postgres.md has the steps for pg_upgrade.")]
pub(super) struct Position {
    #[command(flatten)]
    pipeline: PipelineArgs,

    #[command(flatten)]
    selection: SelectionArgs,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Position {
    pub async fn execute(mut self) -> Result<()> {
        let wanted = self.pipeline.take_bare_value()?;
        let document = self.selection.apply(self.pipeline.draft()?)?.finish()?;
        let pipeline = Pipeline::find(document, &self.pipeline.secrets()).await?;
        let (sealed, unlike) = match wanted {
            Some(wanted) => pipeline.set_position(Some(wanted.trim()).filter(|wanted| *wanted != "now")).await?,
            None => (pipeline.position().await?, Vec::new()),
        };
        for table in unlike {
            tracing::warn!(
                "{table} is not in the source as it is in the lake; if it is still selected, the next run copies it again"
            );
        }
        print(&if self.json { serde_json::to_string_pretty(&sealed).or_bug()? } else { describe(&sealed) })
    }
}

fn describe(sealed: &Sealed) -> String {
    let time = |time: DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Secs, true);
    let mut text = format!(
        "Position:          {}\nCheckpoint:        {}, sealed {}",
        sealed.position,
        sealed.checkpoint,
        time(sealed.sealed_at)
    );
    text.extend(sealed.complete_through.map(|at| format!("\nComplete through:  {}", time(at))));
    text.extend(
        sealed
            .set_at
            .zip(sealed.set_from.as_ref())
            .map(|(at, from)| format!("\nLast set by hand:  {}, from {from}", time(at))),
    );
    text
}
