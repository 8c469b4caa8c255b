//! Reads position delete files and deletion vectors.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_schema::{DataType, Schema};
use frazil_connector_api::{Error, Result};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::DataFileFormat;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::Reach;
use crate::lake::{Listed, decode_vector, position_delete_schema};
use crate::reader::{Projection, Reader, Rows, read_file};

/// What one delete file says, by the paths of data files.
enum Positions {
    Vector(String, RoaringBitmap),
    Listed(HashMap<String, Vec<u32>>),
}

/// The positions in one data file so far. Each delete file adds a few all over it, which a bitmap is slow to take.
enum Gathered {
    Few(Vec<u32>),
    /// A bit for each row, once that takes less room.
    Many(Vec<u8>),
    /// A vector has all the deletes of its file, and any others for that file no longer count.
    Vector(RoaringBitmap),
}

impl Gathered {
    fn add(&mut self, positions: Vec<u32>, rows: u64) {
        match self {
            Self::Few(few) if (few.len() + positions.len()) as u64 * 32 <= rows => few.extend(positions),
            Self::Few(few) => {
                let few = std::mem::take(few);
                *self = Self::Many(vec![0; rows.div_ceil(8) as usize]);
                [few, positions].into_iter().for_each(|positions| self.add(positions, rows));
            }
            Self::Many(bits) => {
                positions
                    .into_iter()
                    .filter(|&row| u64::from(row) < rows)
                    .for_each(|row| bits[row as usize / 8] |= 1 << (row % 8));
            }
            Self::Vector(_) => {}
        }
    }

    fn finish(self, rows: u64) -> RoaringBitmap {
        let mut deleted = match self {
            Self::Few(few) => few.into_iter().sorted_unstable().collect(),
            Self::Many(bits) => RoaringBitmap::from_lsb0_bytes(0, &bits),
            Self::Vector(deleted) => deleted,
        };
        deleted.remove_range(rows as u32..);
        deleted
    }
}

impl Reader {
    /// The deleted rows of each data file.
    pub(super) async fn read_positions(
        &self,
        reach: &Reach<'_>,
        deletes: Vec<Arc<Listed>>,
    ) -> Result<Vec<RoaringBitmap>> {
        let is_vector = |delete: &Listed| delete.file.file_format() == DataFileFormat::Puffin;
        let mut has_vector = vec![false; reach.data.len()];
        deletes
            .iter()
            .filter(|delete| is_vector(delete))
            .flat_map(|d| reach.targets(d))
            .for_each(|at| has_vector[at] = true);
        let deletes = deletes.into_iter().filter(|d| is_vector(d) || reach.targets(d).any(|at| !has_vector[at]));

        let (projection, reader) = (projection()?, self.clone());
        let reads = futures::stream::iter(deletes.collect::<Vec<_>>()).map(move |delete| {
            let (own, projection) = (reader.clone(), projection.clone());
            reader.workers.spawn(async move {
                let positions = match is_vector(&delete) {
                    true => own.read_vector(&delete).await?,
                    false => own.read_delete_file(&delete, &projection).await?,
                };
                Ok((delete, positions))
            })
        });
        let mut reads = reads.buffer_unordered(self.workers.cores() * 2).boxed();
        let mut gathered: Vec<_> = reach.data.iter().map(|_| Gathered::Few(Vec::new())).collect();
        let rows = |at: usize| reach.data[at].file.record_count();
        while let Some((delete, positions)) = reads.try_next().await? {
            match positions {
                Positions::Vector(path, deleted) => {
                    if let Some(at) = reach.target(&delete, &path) {
                        gathered[at] = Gathered::Vector(deleted);
                    }
                }
                Positions::Listed(by_path) => {
                    let applied =
                        by_path.into_iter().filter_map(|(path, own)| Some((reach.target(&delete, &path)?, own)));
                    applied.for_each(|(at, own)| gathered[at].add(own, rows(at)));
                }
            }
        }
        Ok(gathered.into_iter().enumerate().map(|(at, own)| own.finish(rows(at))).collect())
    }

    async fn read_vector(&self, Listed { file, .. }: &Listed) -> Result<Positions> {
        let data_file = file.referenced_data_file().unwrap_or_default();
        let damaged = |why: &str| {
            Error::stop(format!("the deletion vector of {data_file} in {} is damaged: {why}", file.file_path()))
                .remedy("restore the file, or have the table written again")
        };
        let number = |number: Option<i64>| u64::try_from(number?).ok();
        let place = number(file.content_offset()).zip(number(file.content_size_in_bytes()));
        let (start, length) = place.ok_or_else(|| damaged("its manifest does not say where it is"))?;
        let range = start..start + length;
        let blob = self.storage.get_ranges(file.file_path(), &[range]).await?.pop().unwrap_or_default();
        let rows = decode_vector(&blob).map_err(damaged)?;
        if rows.len() != file.record_count() {
            return Err(damaged("it has another number of rows than its manifest says"));
        }
        let first = rows.bitmaps().find(|(high, _)| *high == 0).map(|(_, rows)| rows.clone());
        Ok(Positions::Vector(data_file, first.unwrap_or_default()))
    }

    async fn read_delete_file(&self, delete: &Listed, projection: &Arc<Projection>) -> Result<Positions> {
        let mut positions = HashMap::new();
        let mut batches = read_file(&self.storage, &self.workers, &delete.into(), projection, Rows::All).await?;
        while let Some(batch) = batches.try_next().await? {
            let gather = move || {
                gather(&batch, &mut positions);
                Ok(positions)
            };
            positions = self.workers.run(gather).await?;
        }
        Ok(Positions::Listed(positions))
    }
}

/// The paths stay a dictionary. Spelt out for each row, they would be nearly all of the work.
fn projection() -> Result<Arc<Projection>> {
    let mut projection = Projection::new(position_delete_schema()?.as_struct().fields().to_vec())?;
    let paths = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    let fields = [projection.schema.field(0).clone().with_data_type(paths), projection.schema.field(1).clone()];
    projection.schema = Arc::new(Schema::new(fields.to_vec()));
    Ok(Arc::new(projection))
}

fn gather(batch: &RecordBatch, positions: &mut HashMap<String, Vec<u32>>) {
    let (paths, rows) = (batch.column(0).as_dictionary::<Int32Type>(), batch.column(1).as_primitive::<Int64Type>());
    let mut start = 0;
    for same in paths.keys().values().chunk_by(|a, b| a == b) {
        let path = paths.values().as_string::<i32>().value(same[0] as usize);
        let run = rows.values()[start..start + same.len()].iter().filter_map(|&row| u32::try_from(row).ok());
        positions.entry(path.to_owned()).or_default().extend(run);
        start += same.len();
    }
}
