//! `frazil drop`

use clap::Args;
use frazil_connector_api::Result;

use super::location::PipelineArgs;
use super::print;
use crate::pipeline::Pipeline;

/// Remove a pipeline's slot and publication from its source; the tables stay
#[derive(Args)]
#[command(after_help = "Examples:
  frazil drop postgres://app@db/shop ./lake
  frazil drop shop.yaml")]
pub(super) struct Drop {
    #[command(flatten)]
    pipeline: PipelineArgs,
}

impl Drop {
    pub async fn execute(self) -> Result<()> {
        let removed = Pipeline::release(&self.pipeline.draft()?.finish()?, &self.pipeline.secrets()).await?;
        if removed.is_empty() {
            return print("This pipeline has nothing on its source.");
        }
        print(&format!(
            "Removed {}.\nThe lake's tables stay. To follow the source again, run with `--set source.on_gap=recopy`.",
            removed.join(" and ")
        ))
    }
}
