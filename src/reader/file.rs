//! Reads chosen rows and fields of one Parquet file. Fields go by id, so renamed, added and widened columns read right.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions, new_null_array};
use bytes::Bytes;
use frazil_connector_api::{Context, Error, Result};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use iceberg::spec::{DataFile, NestedFieldRef, Schema, Struct};
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReader, RowSelection};
use parquet::arrow::async_reader::{AsyncFileReader, ParquetRecordBatchStream};
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use roaring::RoaringBitmap;

use crate::lake::{Storage, recovered};
use crate::resources::Workers;

const BATCH_BYTES: u64 = 2 << 20;
const MAX_BATCH_ROWS: u64 = 16_384;
const MAX_CHOSEN_ROWS: u64 = 64;

/// What it takes to open a file, or to delete rows from it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct FileRef {
    pub location: Arc<str>,
    pub bytes: u64,
    pub rows: u64,
    pub partition: Arc<Struct>,
}

impl From<&DataFile> for FileRef {
    fn from(file: &DataFile) -> Self {
        let (bytes, rows) = (file.file_size_in_bytes(), file.record_count());
        Self { location: file.file_path().into(), bytes, rows, partition: Arc::new(file.partition().clone()) }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    All,
    Only(&'a RoaringBitmap),
    Except(&'a RoaringBitmap),
}

/// The top-level fields to read, in order.
pub(crate) struct Projection {
    fields: Vec<NestedFieldRef>,
    schema: arrow_schema::SchemaRef,
}

impl Projection {
    pub fn new(fields: Vec<NestedFieldRef>) -> Result<Self> {
        // Field by field, since a user may ask for one column twice.
        let convert = |field: &NestedFieldRef| {
            let schema = Schema::builder().with_fields([field.clone()]).build()?;
            Ok(iceberg::arrow::schema_to_arrow_schema(&schema)?.field(0).clone())
        };
        let converted =
            fields.iter().map(convert).collect::<iceberg::Result<Vec<_>>>().context("cannot read this schema")?;
        Ok(Self { fields, schema: Arc::new(arrow_schema::Schema::new(converted)) })
    }

    pub fn arrow_schema(&self) -> arrow_schema::SchemaRef {
        self.schema.clone()
    }
}

/// Yields the rows in the file's order.
pub(crate) async fn read_file(
    storage: &Storage,
    workers: &Workers,
    file: &FileRef,
    projection: &Arc<Projection>,
    rows: Rows<'_>,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let failed = |error: ParquetError| unreadable(&file.location, &error);
    let source =
        Source { storage: storage.clone(), file: file.clone(), wants_page_offsets: matches!(rows, Rows::Only(_)) };
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchStreamBuilder::new_with_options(source, options).await.map_err(failed)?;

    let stored = builder.parquet_schema().root_schema().get_fields().iter().map(|column| column.get_basic_info());
    let stored_ids: Option<Vec<_>> = stored.map(|column| column.has_id().then(|| column.id())).collect();
    let stored_ids = stored_ids.ok_or_else(|| unsupported(file, "has no field ids"))?;
    let roots: Vec<_> =
        (0..stored_ids.len()).filter(|&at| projection.fields.iter().any(|f| f.id == stored_ids[at])).collect();
    let places: Vec<_> =
        projection.fields.iter().map(|f| roots.iter().position(|&at| stored_ids[at] == f.id)).collect();
    if projection.fields.iter().zip(&places).any(|(field, place)| place.is_none() && field.initial_default.is_some()) {
        return Err(unsupported(file, "lacks a column that has a default"));
    }

    let mask = ProjectionMask::roots(builder.parquet_schema(), roots);
    let batch_rows = batch_rows(builder.metadata(), &mask, rows);
    let mut builder = builder.with_projection(mask).with_batch_size(batch_rows);
    if let Some(selection) = selection(rows, file.rows) {
        builder = builder.with_row_selection(selection);
    }
    let conform = Conform { projection: projection.clone(), places, location: file.location.clone() };
    let reading = Reading {
        groups: builder.build().map_err(failed)?,
        group: None,
        workers: workers.clone(),
        conform: Arc::new(conform),
    };
    Ok(futures::stream::try_unfold(reading, Reading::next).boxed())
}

fn unreadable(location: &str, error: &(dyn std::error::Error + 'static)) -> Error {
    recovered(format_args!("cannot read {location}"), error)
}

fn unsupported(file: &FileRef, why: &str) -> Error {
    Error::stop(format!("{} {why}, so Frazil does not read it", file.location))
        .remedy("have the engine that added it rewrite the table's data files")
}

fn selection(rows: Rows<'_>, count: u64) -> Option<RowSelection> {
    let count = count as usize;
    match rows {
        Rows::All => None,
        Rows::Except(rows) if rows.is_empty() => None,
        Rows::Only(rows) => {
            Some(RowSelection::from_consecutive_ranges(rows.iter().map(|row| row as usize..row as usize + 1), count))
        }
        Rows::Except(rows) => {
            let starts = [0].into_iter().chain(rows.iter().map(|row| row as usize + 1));
            let ends = rows.iter().map(|row| row as usize).chain([count]);
            Some(RowSelection::from_consecutive_ranges(starts.zip(ends).map(|(start, end)| start..end), count))
        }
    }
}

/// Fewer rows where they are wide. Dictionaries hide that width from a column's stored size. Rows that are singled out
/// may be the very ones that hold all of a row group's bytes.
fn batch_rows(footer: &ParquetMetaData, mask: &ProjectionMask, rows: Rows<'_>) -> usize {
    let mut start = 0_u32;
    let widths = footer.row_groups().iter().filter_map(|group| {
        let range = start..start.saturating_add(group.num_rows() as u32);
        start = range.end;
        let count = if let Rows::Only(rows) = rows { rows.range_cardinality(range) } else { range.len() as u64 };
        let read = group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let bytes =
            read.map(|(_, chunk)| chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0)));
        bytes.sum::<i64>().unsigned_abs().checked_div(count)
    });
    let most = if matches!(rows, Rows::Only(_)) { MAX_CHOSEN_ROWS } else { MAX_BATCH_ROWS };
    (BATCH_BYTES / widths.max().unwrap_or(1).max(1)).clamp(1, most) as usize
}

/// Fetches on the async runtime, and decodes on the workers.
struct Reading {
    groups: ParquetRecordBatchStream<Source>,
    group: Option<ParquetRecordBatchReader>,
    workers: Workers,
    conform: Arc<Conform>,
}

impl Reading {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        loop {
            if self.group.is_none() {
                self.group =
                    self.groups.next_row_group().await.map_err(|error| unreadable(&self.conform.location, &error))?;
            }
            let Some(mut group) = self.group.take() else { return Ok(None) };
            let conform = self.conform.clone();
            let decode = move || {
                let batch = group.next().map(|batch| conform.apply(&batch?)).transpose();
                Ok(batch.map_err(|error| unreadable(&conform.location, &error))?.map(|batch| (batch, group)))
            };
            if let Some((batch, group)) = self.workers.run(decode).await? {
                self.group = Some(group);
                return Ok(Some((batch, self)));
            }
        }
    }
}

struct Conform {
    projection: Arc<Projection>,
    /// Where each projected field is among the columns read. One that the file lacks is NULL.
    places: Vec<Option<usize>>,
    location: Arc<str>,
}

impl Conform {
    fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch, arrow_schema::ArrowError> {
        let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
        let columns = self.projection.schema.fields().iter().zip(&self.places).map(|(field, place)| match place {
            Some(place) => arrow_cast::cast_with_options(batch.column(*place), field.data_type(), &strict),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        });
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        RecordBatch::try_new_with_options(self.projection.arrow_schema(), columns.collect::<Result<_, _>>()?, &options)
    }
}

struct Source {
    storage: Storage,
    file: FileRef,
    /// With them, only the pages that hold chosen rows are fetched.
    wants_page_offsets: bool,
}

impl AsyncFileReader for Source {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, parquet::errors::Result<Bytes>> {
        self.get_byte_ranges(vec![range]).map(|parts| Ok(parts?.pop().unwrap_or_default())).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, parquet::errors::Result<Vec<Bytes>>> {
        async move {
            self.storage
                .get_ranges(&self.file.location, &ranges)
                .await
                .map_err(|error| ParquetError::External(error.into()))
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, parquet::errors::Result<Arc<ParquetMetaData>>> {
        let (bytes, offsets) =
            (self.file.bytes, if self.wants_page_offsets { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip });
        let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(64 << 10)).with_offset_index_policy(offsets);
        async move { reader.load_and_finish(self, bytes).await.map(Arc::new) }.boxed()
    }
}
