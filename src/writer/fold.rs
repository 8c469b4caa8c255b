//! Folds a run of changes by key: which rows survive, which earlier rows go, and where unchanged cells come from.

use arrow_array::{Array, ArrayRef, RecordBatch};
use frazil_connector_api::{ChangeBatch, Context, Error, Op, Result};

use crate::config::Mode;
use crate::index::{KeyHash, KeyHasher};
use crate::mapping::Mapping;

/// Surviving rows are gathered into batches of about this size.
const BATCH_BYTES: usize = 1 << 20;

/// A row among all the batches, counted from the first.
pub(super) type Row = u32;

/// Where a cell's value is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Holder {
    Row(Row),
    /// In the version from before these changes.
    Stored,
    /// Nowhere: the row has no earlier version.
    Lost,
}

pub(super) struct Folded {
    batches: Vec<RecordBatch>,
    /// The first row of each batch.
    starts: Vec<Row>,
    /// For each column that has unchanged cells, the holder of each row's value.
    holders: Vec<Option<Vec<Holder>>>,
    /// Surviving rows whose values are all here, in log order.
    pub whole: Vec<Row>,
    /// Surviving rows that need values from a stored row, by the hash of the key that it had, ascending. With each
    /// is whether it is simply dropped if there is no such row.
    pub incomplete: Vec<(KeyHash, Row, bool)>,
    /// Ascending. In a table without a key, a hash occurs once for each row to delete.
    pub replaced: Vec<KeyHash>,
}

pub(super) fn no_earlier_version(mapping: &Mapping) -> Error {
    let table = mapping.name();
    let cause =
        format!("a change to {table} leaves a value as it was, but the lake has no earlier version of that row");
    Error::recopy(table, cause)
        .remedy("start from messages that include the table's snapshot, or have the producer send whole rows")
}

pub(super) fn fold(mapping: &Mapping, hasher: &KeyHasher, batches: Vec<ChangeBatch>) -> Result<Folded> {
    let mode = mapping.mode();
    let ops: Vec<Op> = batches.iter().flat_map(|batch| &batch.ops).copied().collect();
    let (mut by_key, mut starts) = (Vec::with_capacity(ops.len()), Vec::with_capacity(batches.len()));
    for batch in &batches {
        if mode != Mode::Log && mapping.table().key.iter().any(|&column| batch.rows.column(column).null_count() > 0) {
            let table = mapping.name();
            return Err(Error::recopy(table, format!("a change to {table} has NULL in its key")));
        }
        starts.push(by_key.len() as Row);
        hasher.hash_rows(&mapping.identity_columns(&batch.rows), |hash| by_key.push((hash, by_key.len() as Row)))?;
    }
    by_key.sort_unstable();

    let (mut survives, mut replaced) = (vec![mode == Mode::Log; ops.len()], Vec::with_capacity(ops.len()));
    for history in by_key.chunk_by(|a, b| a.0 == b.0).take_while(|_| mode != Mode::Log) {
        let (hash, last) = history[history.len() - 1];
        if mapping.has_key() {
            survives[last as usize] = ops[last as usize].is_version() || mode == Mode::SoftDelete;
            replaced.push(hash);
            continue;
        }
        // Equal rows are interchangeable, so a delete cancels any earlier insert, and only the number left matters.
        let mut inserted = 0;
        for &(_, row) in history {
            match (ops[row as usize].is_version(), inserted) {
                (true, _) => inserted += 1,
                (false, 0) => replaced.push(hash),
                (false, _) => inserted -= 1,
            }
        }
        let versions = history.iter().rev().filter(|(_, row)| ops[*row as usize].is_version());
        versions.take(inserted).for_each(|(_, row)| survives[*row as usize] = true);
    }

    let survivors = (0..ops.len() as Row).filter(|&row| survives[row as usize]);
    let mut folded =
        Folded { batches: vec![], starts, holders: vec![], whole: survivors.collect(), incomplete: vec![], replaced };
    folded.holders.resize(mapping.table().columns.len(), None);
    if batches.iter().flat_map(|batch| &batch.unchanged).any(Option::is_some) {
        folded.trace_unchanged(mapping, &batches, &ops, &by_key)?;
    }
    folded.batches = batches.into_iter().map(|batch| batch.rows).collect();
    Ok(folded)
}

impl Folded {
    /// Follows each row back through its earlier versions, also across changes of key.
    fn trace_unchanged(
        &mut self,
        mapping: &Mapping,
        batches: &[ChangeBatch],
        ops: &[Op],
        by_key: &[(KeyHash, Row)],
    ) -> Result<()> {
        // For each row, the place in `by_key` of the key that it had before: its own, unless an old key comes with it.
        let mut places = vec![0_u32; ops.len()];
        by_key.iter().enumerate().for_each(|(place, (_, row))| places[*row as usize] = place as u32);
        // In `soft_delete` mode, the name of a row that is gone is its last version, if it had one at all.
        let is_soft = mapping.mode() == Mode::SoftDelete;
        let is_marker = |row: Row| is_soft && !ops[row as usize].is_version();
        let mut earlier = Vec::with_capacity(ops.len());
        let mut first_key = Vec::<u32>::with_capacity(ops.len());
        for row in 0..ops.len() {
            let place = places[if row > 0 && ops[row - 1] == Op::UpdateFrom { row - 1 } else { row }] as usize;
            let previous =
                place.checked_sub(1).map(|before| by_key[before]).filter(|(hash, _)| *hash == by_key[place].0);
            let version = match previous {
                _ if !(ops[row] == Op::Update || is_marker(row as Row)) || !mapping.has_key() => Holder::Lost,
                Some((_, previous)) if ops[previous as usize].is_version() || is_soft => Holder::Row(previous),
                Some(_) => Holder::Lost,
                None => Holder::Stored,
            };
            first_key.push(if let Holder::Row(previous) = version {
                first_key[previous as usize]
            } else {
                place as u32
            });
            earlier.push(version);
        }

        for (column, holders) in self.holders.iter_mut().enumerate() {
            if batches.iter().all(|batch| batch.unchanged[column].is_none()) {
                continue;
            }
            let holders = holders.insert(Vec::with_capacity(ops.len()));
            for is_unchanged in batches.iter().flat_map(|b| (0..b.ops.len()).map(|row| b.is_unchanged(row, column))) {
                holders.push(match earlier[holders.len()] {
                    _ if !is_unchanged => Holder::Row(holders.len() as Row),
                    Holder::Row(previous) => holders[previous as usize],
                    elsewhere => elsewhere,
                });
            }
        }

        for row in std::mem::take(&mut self.whole) {
            let needs = |holder| self.holders.iter().flatten().any(|holders| holders[row as usize] == holder);
            if needs(Holder::Lost) {
                is_marker(row).then_some(()).ok_or_else(|| no_earlier_version(mapping))?;
            } else if needs(Holder::Stored) {
                self.incomplete.push((by_key[first_key[row as usize] as usize].0, row, is_marker(row)));
            } else {
                self.whole.push(row);
            }
        }
        self.incomplete.sort_unstable();
        Ok(())
    }

    /// The columns that [`Self::gather`] needs of stored rows.
    pub fn stored_columns(&self) -> Vec<usize> {
        (0..self.holders.len()).filter(|&column| self.holders[column].is_some()).collect()
    }

    /// How many rows to gather at once.
    pub fn rows_per_batch(&self) -> usize {
        let bytes: usize = self.batches.iter().map(RecordBatch::get_array_memory_size).sum();
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        (BATCH_BYTES * rows / bytes.max(1)).max(1)
    }

    /// Puts those rows together. `stored` has their stored versions in the same order, if they need any.
    pub fn gather(&self, rows: &[Row], stored: Option<&RecordBatch>) -> Result<Vec<ArrayRef>> {
        let place = |row: Row| {
            let batch = self.starts.partition_point(|&start| start <= row) - 1;
            (batch, (row - self.starts[batch]) as usize)
        };
        let own_places: Vec<_> = rows.iter().map(|&row| place(row)).collect();
        let mut stored_columns = stored.map(|stored| stored.columns().iter());
        let gather_column = |(column, holders): (usize, &Option<Vec<Holder>>)| {
            let mut arrays: Vec<&dyn Array> = self.batches.iter().map(|batch| batch.column(column).as_ref()).collect();
            let Some(holders) = holders else {
                return arrow_select::interleave::interleave(&arrays, &own_places).or_bug();
            };
            let stored = stored_columns.as_mut().and_then(Iterator::next);
            let stored = stored.map(|array| arrow_cast::cast(array, arrays[0].data_type())).transpose().or_bug()?;
            arrays.extend(stored.as_deref());
            let places = rows.iter().enumerate().map(|(nth, &row)| match holders[row as usize] {
                Holder::Row(holder) => place(holder),
                Holder::Stored | Holder::Lost => (self.batches.len(), nth),
            });
            arrow_select::interleave::interleave(&arrays, &places.collect::<Vec<_>>()).or_bug()
        };
        self.holders.iter().enumerate().map(gather_column).collect()
    }
}
