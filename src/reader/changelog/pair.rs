//! Makes updates of the removed and added rows of one snapshot.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use frazil_connector_api::{Context, Result};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::sync::mpsc::Sender;

use super::spill::{Part, Spill};
use crate::reader::parallel::produced;
use crate::reader::projection::{Path, values_of};
use crate::reader::{KeyHash, KeyHasher, Reader};
use crate::resources::Workers;

/// What matching needs for each row, beside the row itself.
const BYTES_PER_ROW: usize = 96;
const BATCH_BYTES: usize = 1 << 20;
/// Rows that still do not fit after this many divisions are all the same, or more than any disk holds.
const MAX_DEPTH: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Delete,
    Insert,
    UpdateBefore,
    UpdateAfter,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delete => "delete",
            Self::Insert => "insert",
            Self::UpdateBefore => "update_before",
            Self::UpdateAfter => "update_after",
        }
    }
}

/// Rows that were all removed or all added.
pub(super) type Side = (Kind, RecordBatch);
type Changes = (Vec<ArrayRef>, Vec<Kind>);
/// A batch, and a row of it.
type Place = (usize, usize);

pub(super) fn cost(rows: &RecordBatch) -> usize {
    let bytes = rows.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0));
    bytes.sum::<usize>() + rows.num_rows() * BYTES_PER_ROW
}

/// It takes batches of the result's columns, and then the roots of the key's.
pub(super) struct Pairing {
    width: usize,
    key: Vec<Path>,
    keys: KeyHasher,
    rows: KeyHasher,
    max_bytes: usize,
    workers: Workers,
}

impl Pairing {
    pub fn new(width: usize, key: Vec<Path>, reader: &Reader) -> Self {
        let hasher = |columns: usize| KeyHasher::new(&rand::random(), (0..columns as i32).collect());
        let (max_bytes, workers) = (reader.memory_bytes / 3, reader.workers.clone());
        Self { width, keys: hasher(key.len()), rows: hasher(width), key, max_bytes, workers }
    }

    pub fn pair(self, mut sides: BoxStream<'static, Result<Side>>) -> BoxStream<'static, Result<Changes>> {
        let pairing = Arc::new(self);
        produced(&pairing.workers.clone(), 1, async move |sender| {
            let (mut held, mut bytes) = (Vec::new(), 0);
            while bytes <= pairing.max_bytes {
                let Some(side) = sides.try_next().await? else { return pairing.emit(held, &sender).await };
                bytes += cost(&side.1);
                held.push(side);
            }
            let mut spill = Spill::new(0);
            while !held.is_empty() {
                let own = pairing.clone();
                spill = pairing.workers.run(move || own.divide(held.into_iter().map(Ok), spill)).await?;
                held = sides.try_next().await?.into_iter().collect();
            }
            let mut parts = spill.finish()?;
            while let Some(part) = parts.pop().filter(|_| !sender.is_closed()) {
                let own = pairing.clone();
                if part.bytes > pairing.max_bytes && part.depth < MAX_DEPTH {
                    let divide = move |part: Part| own.divide(part.read()?, Spill::new(part.depth))?.finish();
                    parts.extend(pairing.workers.run(move || divide(part)).await?);
                } else {
                    pairing.emit(pairing.workers.run(move || part.read()?.collect()).await?, &sender).await?;
                }
            }
            Ok(())
        })
    }

    fn divide(&self, sides: impl Iterator<Item = Result<Side>>, mut spill: Spill) -> Result<Spill> {
        for side in sides {
            let side = side?;
            spill.push(&side, self.hashes(&side.1)?.into_iter().map(|(group, _)| group))?;
        }
        Ok(spill)
    }

    /// For each row, the hash of its key and that of its values. Without a key, both are that of its values.
    fn hashes(&self, rows: &RecordBatch) -> Result<Vec<(KeyHash, KeyHash)>> {
        let (values, roots) = rows.columns().split_at(self.width);
        let key = values_of(&self.key, roots)?;
        let keys = self.keys.hashes(&key)?;
        let group = |row: usize, own| if key.iter().any(|column| column.is_valid(row)) { keys[row] } else { own };
        Ok(self.rows.hashes(values)?.into_iter().enumerate().map(|(row, own)| (group(row, own), own)).collect())
    }

    async fn emit(self: &Arc<Self>, sides: Vec<Side>, sender: &Sender<Changes>) -> Result<()> {
        let (sides, own) = (Arc::new(sides), self.clone());
        let (bytes, rows) =
            sides.iter().fold((1, 0), |(bytes, rows), (_, side)| (bytes + cost(side), rows + side.num_rows()));
        let order = self.workers.run({
            let sides = sides.clone();
            move || own.order(&sides)
        });
        for changes in order.await?.chunks((BATCH_BYTES * rows / bytes).max(1)) {
            let rows = changes.iter().flat_map(|change| match *change {
                (Some(before), Some(after)) => [Some((before, Kind::UpdateBefore)), Some((after, Kind::UpdateAfter))],
                (before, after) => [before.map(|at| (at, Kind::Delete)), after.map(|at| (at, Kind::Insert))],
            });
            let (places, kinds): (Vec<_>, Vec<_>) = rows.flatten().unzip();
            let (sides, width) = (sides.clone(), self.width);
            let gather = move |column: usize| {
                let arrays: Vec<_> = sides.iter().map(|(_, rows)| rows.column(column).as_ref()).collect();
                arrow_select::interleave::interleave(&arrays, &places).or_bug()
            };
            let columns = self.workers.run(move || (0..width).map(gather).collect()).await?;
            if sender.send((columns, kinds)).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Each change with its row before and its row after: the deletes, and then the rest in the order of the new rows.
    fn order(&self, sides: &[Side]) -> Result<Vec<(Option<Place>, Option<Place>)>> {
        let mut rows = Vec::with_capacity(sides.iter().map(|(_, rows)| rows.num_rows()).sum());
        for (batch, (kind, side)) in sides.iter().enumerate() {
            let hashes = self.hashes(side)?.into_iter().enumerate();
            rows.extend(hashes.map(|(row, (group, own))| (group, own, *kind, (batch as u32, row as u32))));
        }
        rows.sort_unstable();
        let (mut changes, mut removed, mut added) = (Vec::new(), Vec::new(), Vec::new());
        let place = |(.., (batch, row)): &(_, _, _, (u32, u32))| (*batch as usize, *row as usize);
        for group in rows.chunk_by(|a, b| a.0 == b.0) {
            for equal in group.chunk_by(|a, b| a.1 == b.1) {
                let (gone, new) = equal.split_at(equal.partition_point(|row| row.2 == Kind::Delete));
                removed.extend(gone.iter().skip(new.len()).map(place));
                added.extend(new.iter().skip(gone.len()).map(place));
            }
            while !removed.is_empty() || !added.is_empty() {
                changes.push((removed.pop(), added.pop()));
            }
        }
        changes.sort_unstable_by_key(|&(before, after)| (after, before));
        Ok(changes)
    }
}
