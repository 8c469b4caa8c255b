//! Copies the tables that cannot resume, and hands each copy to its table's writer.

use std::sync::Arc;

use frazil_connector_api::{Boundary, Error, Result, TableName, TableSchema};
use tracing::{info, warn};

use super::members::Members;
use super::{CopyProgress, Pipeline};
use crate::checkpoint::Author;
use crate::copy::{Copy, Order, Step};
use crate::writer::WriteContext;

const MAX_SNAPSHOTS: usize = 10;

/// Returns each table with the boundary of its copy, the earliest first. A table that is truncated or rewritten under
/// a snapshot is copied from a later one, and the others keep their copies.
pub(super) async fn copy_all(
    pipeline: &Pipeline,
    author: &Author,
    context: &WriteContext,
    members: &mut Members<'_>,
    mut wanted: Vec<Arc<TableSchema>>,
) -> Result<Vec<(Arc<TableSchema>, Boundary)>> {
    let observe = |table: &TableName, step| {
        pipeline.status.update_table(table, |report| match step {
            Step::Planned { estimated_rows } => {
                info!("copying {table}, about {estimated_rows} rows");
                report.copy = Some(CopyProgress { rows: 0, estimated_rows });
            }
            Step::Read { rows } => report.copy.get_or_insert_default().rows += rows,
        });
    };
    let (mut copied, mut snapshots) = (Vec::new(), 0);
    while let Some(first) = wanted.first() {
        snapshots += 1;
        if snapshots > MAX_SNAPSHOTS {
            let name = &first.name;
            return Err(Error::stop(format!("{name} is truncated or rewritten more often than it can be copied"))
                .remedy(format!(
                    "pause what does that until the copy ends, or leave it out with `--tables '!{name}'`"
                )));
        }
        let mut orders = Vec::new();
        for schema in &wanted {
            let writer = members.writer(&schema.name)?;
            writer.clear();
            let on_bad_value = pipeline.document.on_bad_value(&schema.name);
            orders.push(Order { target: writer.target().clone(), mapping: writer.mapping().clone(), on_bad_value });
        }
        let snapshot = pipeline.source.snapshot(&wanted).await?;
        let boundary = snapshot.boundary().clone();

        let (dead_letters, mut letters) = tokio::sync::mpsc::channel(1);
        let connections = pipeline.document.source.copy.connections;
        let copying = Copy { author, context, snapshot, connections, dead_letters, observe: &observe }.run(&orders);
        let recording = async {
            while let Some(letters) = letters.recv().await {
                members.record(letters).await?;
            }
            Ok(())
        };
        let (segments, ()) = tokio::try_join!(copying, recording)?;
        for (schema, segment) in std::mem::take(&mut wanted).into_iter().zip(segments) {
            if let Some(segment) = segment {
                members.writer(&schema.name)?.add_copy(segment);
                copied.push((schema, boundary.clone()));
            } else {
                warn!("{} was truncated or rewritten during its copy; copying it again", schema.name);
                wanted.push(schema);
            }
        }
    }
    Ok(copied)
}
