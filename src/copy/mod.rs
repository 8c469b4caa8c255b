//! Copies tables from a snapshot of the source, so that readers never see half of one.
//!
//! Chunks are read in parallel, and each is committed to the table's staging branch. `main` does not move here. The
//! copy becomes the first segment of the table's writer, and the first checkpoint at or past the snapshot's position
//! replaces the table's rows with it and with the changes since, in one commit. An interrupted copy starts over.

mod staging;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use frazil_connector_api::{ChangeBatch, Chunk, Error, ErrorKind, Result, Snapshot, TableName};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use self::staging::Stage;
use crate::checkpoint::Author;
use crate::config::OnBadValue;
use crate::index::SegmentNumber;
use crate::mapping::{Mapping, dead_letters};
use crate::writer::{DataFiles, Segment, Target, WriteContext};

/// A table to copy.
pub(crate) struct Order {
    pub target: Arc<Target>,
    pub mapping: Arc<Mapping>,
    pub on_bad_value: OnBadValue,
}

/// How a table's copy has come along.
pub(crate) enum Step {
    Planned { estimated_rows: u64 },
    Read { rows: u64 },
}

pub(crate) struct Copy<'a> {
    pub author: &'a Author,
    pub context: &'a WriteContext,
    pub snapshot: Box<dyn Snapshot>,
    pub connections: usize,
    pub dead_letters: mpsc::Sender<ChangeBatch>,
    pub observe: &'a (dyn Fn(&TableName, Step) + Sync),
}

struct Job<'a> {
    order: &'a Order,
    segment: SegmentNumber,
    stage: Stage,
    /// The snapshot no longer shows the table.
    is_spoilt: AtomicBool,
}

impl Copy<'_> {
    /// Returns a segment for each order, or `None` where the table must be copied from a later snapshot.
    pub async fn run(self, orders: &[Order]) -> Result<Vec<Option<Segment>>> {
        let (mut jobs, mut chunks) = (Vec::new(), Vec::new());
        for order in orders {
            let planned = self.snapshot.chunks(order.mapping.name()).await?;
            let estimated_rows = planned.iter().map(|chunk| chunk.estimated_rows).sum();
            (self.observe)(order.mapping.name(), Step::Planned { estimated_rows });
            chunks.extend(planned.into_iter().map(|chunk| (jobs.len(), chunk)));
            let stage = Stage::new(order, self.snapshot.boundary().position.clone());
            jobs.push(Job { order, segment: order.target.index.begin_segment(), stage, is_spoilt: false.into() });
        }
        let copies: Vec<_> = chunks.iter().map(|(job, chunk)| self.copy_chunk(&jobs[*job], chunk).boxed()).collect();
        futures::stream::iter(copies).buffer_unordered(self.connections).try_collect::<()>().await?;
        let segment = |job: Job<'_>| {
            (!job.is_spoilt.into_inner()).then(|| Segment::of_new_rows(job.segment, job.stage.into_files()))
        };
        Ok(jobs.into_iter().map(segment).collect())
    }

    async fn copy_chunk(&self, job: &Job<'_>, chunk: &Chunk) -> Result<()> {
        if job.is_spoilt.load(Ordering::Relaxed) {
            return Ok(());
        }
        match self.read_and_stage(job, chunk).await {
            Err(error) if matches!(error.kind(), ErrorKind::Recopy(_)) => job.is_spoilt.store(true, Ordering::Relaxed),
            outcome => outcome?,
        }
        Ok(())
    }

    async fn read_and_stage(&self, job: &Job<'_>, chunk: &Chunk) -> Result<()> {
        let Order { target, mapping, on_bad_value } = job.order;
        let mut files = DataFiles::new(self.context, target, mapping, job.segment);
        let mut batches = self.snapshot.read(mapping.name(), chunk);
        while let Some(batch) = batches.try_next().await? {
            if let Some(letters) = dead_letters::screen(mapping, &batch, *on_bad_value).map_err(no_second_copy)? {
                self.dead_letters.send(letters).await.map_err(|_| Error::bug("nobody takes dead letters"))?;
            }
            (self.observe)(mapping.name(), Step::Read { rows: batch.ops.len() as u64 });
            files.write(move || Ok(batch.rows.columns().to_vec())).await?;
        }
        job.stage.commit(self.author, files.finish().await?).await
    }
}

/// What stops a copy would stop the next one too.
fn no_second_copy(error: Error) -> Error {
    if matches!(error.kind(), ErrorKind::Recopy(_)) { error.into_kind(ErrorKind::Stop) } else { error }
}
