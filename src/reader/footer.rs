//! Opens a Parquet file in the lake's storage.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema, TimeUnit};
use bytes::Bytes;
use frazil_connector_api::{Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::ColumnDescPtr;

use super::{FileRef, Projection};
use crate::lake::{Storage, recovered};

#[derive(Clone)]
pub(super) struct Stored {
    pub storage: Storage,
    pub location: Arc<str>,
}

impl Stored {
    pub fn unreadable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        let error = recovered(format_args!("cannot read {}", self.location), error);
        match error.advice() {
            Some(_) => error,
            None => error.remedy("if the file is damaged, restore it, or have the table written again"),
        }
    }

    /// With `wants_page_offsets`, only the pages that hold chosen rows need be fetched.
    pub async fn footer(
        &self,
        file: &FileRef,
        projection: &Projection,
        wants_page_offsets: bool,
    ) -> Result<ArrowReaderMetadata> {
        let offsets = if wants_page_offsets { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
        let load = async |bytes| {
            let reader =
                ParquetMetaDataReader::new().with_prefetch_hint(Some(64 << 10)).with_offset_index_policy(offsets);
            reader.load_and_finish(&mut self.clone(), bytes).await
        };
        let mut footer = load(file.bytes).await;
        // Some writers list a file with a wrong size, and other readers do not mind.
        if footer.is_err() {
            footer = load(self.storage.size(&self.location).await?).await;
        }
        let footer = footer.and_then(|footer| with_types(Arc::new(footer), projection));
        let footer = footer.map_err(|error| self.unreadable(&error))?;
        let rows: i64 = footer.metadata().row_groups().iter().map(|group| group.num_rows()).sum();
        if u64::try_from(rows) != Ok(file.rows) {
            let cause = format!("{} has {rows} rows, but its manifest says {}", self.location, file.rows);
            return Err(Error::stop(cause).remedy("restore the file, or have the table written again"));
        }
        Ok(footer)
    }
}

/// Chooses the types that its columns are decoded as, where Arrow's own choice will not do.
fn with_types(footer: Arc<ParquetMetaData>, projection: &Projection) -> Result<ArrowReaderMetadata, ParquetError> {
    let options = || ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::try_new(footer.clone(), options())?;
    let choose = |leaf: &ColumnDescPtr| {
        let info = leaf.self_type().get_basic_info();
        let wanted = projection.fields.iter().position(|field| info.has_id() && field.id == info.id());
        match (leaf.physical_type(), wanted.map(|at| projection.schema.field(at).data_type())) {
            // Nanoseconds would overflow outside the years 1677 to 2262.
            (PhysicalType::INT96, _) => Some(DataType::Timestamp(TimeUnit::Microsecond, None)),
            (PhysicalType::BYTE_ARRAY, Some(wanted @ DataType::Dictionary(..))) => Some(wanted.clone()),
            _ => None,
        }
    };
    let chosen: Vec<_> = footer.file_metadata().schema_descr().columns().iter().map(choose).collect();
    if chosen.iter().all(Option::is_none) {
        return Ok(plain);
    }
    let mut chosen = chosen.into_iter();
    let fields: Vec<_> = plain.schema().fields().iter().map(|field| retyped(field, &mut chosen)).collect();
    ArrowReaderMetadata::try_new(footer, options().with_schema(Arc::new(Schema::new(fields))))
}

fn retyped(field: &FieldRef, leaves: &mut impl Iterator<Item = Option<DataType>>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| retyped(field, leaves)).collect()),
        DataType::List(element) => DataType::List(retyped(element, leaves)),
        DataType::Map(entry, is_sorted) => DataType::Map(retyped(entry, leaves), *is_sorted),
        own => leaves.next().flatten().unwrap_or_else(|| own.clone()),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

impl AsyncFileReader for Stored {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        self.get_byte_ranges(vec![range]).map(|parts| Ok(parts?.pop().unwrap_or_default())).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        let read = async move { self.storage.get_ranges(&self.location, &ranges).await };
        read.map(|parts| parts.map_err(|error| ParquetError::External(error.into()))).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        futures::future::err(ParquetError::General("a footer is read by `Stored::footer`".into())).boxed()
    }
}
