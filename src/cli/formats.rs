//! Writes batches in the format that the user asked for.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, ListArray, RecordBatch, StringArray};
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use clap::ValueEnum;
use frazil_connector_api::calendar::{MICROS_PER_DAY, date_of};
use frazil_connector_api::{Context, Result};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;

use super::text;

/// The table format lines up this many rows at a time, so that it need not hold them all.
const PAGE_ROWS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    Jsonl,
    Parquet,
    Arrow,
}

impl Format {
    pub fn of_path(path: &Path) -> Option<Self> {
        Self::from_str(path.extension()?.to_str()?, true).ok()
    }

    pub fn is_binary(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }
}

/// Takes a closed pipe for the end of interest, and swallows the rest.
struct Quiet<W> {
    out: W,
    is_closed: Arc<AtomicBool>,
}

impl<W: Write> Quiet<W> {
    fn guard<T>(&mut self, swallowed: T, act: impl FnOnce(&mut W) -> io::Result<T>) -> io::Result<T> {
        match act(&mut self.out) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.is_closed.store(true, Ordering::Relaxed);
                Ok(swallowed)
            }
            outcome => outcome,
        }
    }
}

impl<W: Write> Write for Quiet<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.guard(bytes.len(), |out| out.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.guard((), Write::flush)
    }
}

enum Writer<W: Write> {
    Table {
        out: W,
        page: Vec<Vec<String>>,
        pages: usize,
    },
    /// Encoded in memory, since Arrow's CSV writer panics when a write fails.
    Csv {
        out: W,
    },
    Jsonl(arrow_json::Writer<W, LineDelimited>),
    Parquet(Box<ArrowWriter<W>>),
    Arrow(Box<arrow_ipc::writer::FileWriter<W>>),
}

pub(super) struct Sink<W: Write> {
    schema: SchemaRef,
    writer: Writer<BufWriter<Quiet<W>>>,
    is_closed: Arc<AtomicBool>,
}

const FAILED: &str = "cannot write the rows";

impl<W: Write + Send> Sink<W> {
    pub fn new(format: Format, schema: SchemaRef, out: W) -> Result<Self> {
        let is_closed = Arc::new(AtomicBool::new(false));
        let mut out = BufWriter::with_capacity(1 << 16, Quiet { out, is_closed: is_closed.clone() });
        let writer = match format {
            Format::Table => Writer::Table { out, page: Vec::new(), pages: 0 },
            Format::Csv => {
                write_csv(&mut out, &RecordBatch::new_empty(schema.clone()), true).context(FAILED)?;
                Writer::Csv { out }
            }
            Format::Jsonl => {
                let builder =
                    arrow_json::WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(Floats));
                Writer::Jsonl(builder.build(out))
            }
            Format::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::ZSTD(ZstdLevel::default()))
                    .set_max_row_group_bytes(Some(64 << 20));
                Writer::Parquet(Box::new(
                    ArrowWriter::try_new(out, schema.clone(), Some(properties.build())).context(FAILED)?,
                ))
            }
            Format::Arrow => {
                Writer::Arrow(Box::new(arrow_ipc::writer::FileWriter::try_new(out, &schema).context(FAILED)?))
            }
        };
        Ok(Self { schema, writer, is_closed })
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match &mut self.writer {
            Writer::Table { out, page, pages } => {
                let (batch, options) = (flat(batch).context(FAILED)?, FormatOptions::new().with_null("NULL"));
                let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
                let columns: Vec<_> = columns.collect::<Result<_, _>>().context(FAILED)?;
                for row in 0..batch.num_rows() {
                    page.push(columns.iter().map(|column| column.value(row).to_string()).collect());
                    if page.len() == PAGE_ROWS {
                        write_page(out, &self.schema, page, pages).context(FAILED)?;
                    }
                }
                Ok(())
            }
            Writer::Csv { out } => write_csv(out, batch, false).context(FAILED),
            Writer::Jsonl(writer) => for_text(batch).and_then(|batch| writer.write(&batch)).context(FAILED),
            Writer::Parquet(writer) => writer.write(batch).context(FAILED),
            Writer::Arrow(writer) => writer.write(batch).context(FAILED),
        }
    }

    pub fn finish(self) -> Result<()> {
        let mut out = match self.writer {
            Writer::Table { mut out, mut page, mut pages } => {
                if pages == 0 || !page.is_empty() {
                    write_page(&mut out, &self.schema, &mut page, &mut pages).context(FAILED)?;
                }
                out
            }
            Writer::Csv { out } => out,
            Writer::Jsonl(writer) => writer.into_inner(),
            Writer::Parquet(writer) => writer.into_inner().context(FAILED)?,
            Writer::Arrow(writer) => writer.into_inner().context(FAILED)?,
        };
        out.flush().context(FAILED)
    }
}

fn write_page(out: &mut impl Write, schema: &Schema, page: &mut Vec<Vec<String>>, pages: &mut usize) -> io::Result<()> {
    let headings = schema.fields().iter().map(|field| (field.name().as_str(), field.data_type().is_numeric()));
    *pages += 1;
    writeln!(out, "{}{}", if *pages > 1 { "\n" } else { "" }, text::columns(headings, page.drain(..)))
}

fn write_csv(out: &mut impl Write, batch: &RecordBatch, header: bool) -> Result<(), ArrowError> {
    let mut writer = arrow_csv::WriterBuilder::new().with_header(header).build(Vec::new());
    writer.write(&flat(batch)?)?;
    Ok(out.write_all(&writer.into_inner())?)
}

fn for_text(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    with_columns(batch, batch.columns().iter().map(spelt).collect::<Result<_, _>>()?)
}

/// For formats that have no lists, where each becomes its JSON.
fn flat(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let (batch, options) = (for_text(batch)?, EncoderOptions::default().with_encoder_factory(Arc::new(Floats)));
    let json = |(field, column): (&FieldRef, &ArrayRef)| -> Result<ArrayRef, ArrowError> {
        if !field.data_type().is_nested() {
            return Ok(column.clone());
        }
        let mut encoder = arrow_json::writer::make_encoder(field, column, &options)?;
        let texts = (0..column.len()).map(|row| {
            let mut text = Vec::new();
            column.is_valid(row).then(|| encoder.encode(row, &mut text)).and_then(|()| String::from_utf8(text).ok())
        });
        Ok(Arc::new(texts.collect::<StringArray>()))
    };
    with_columns(&batch, batch.schema_ref().fields().iter().zip(batch.columns()).map(json).collect::<Result<_, _>>()?)
}

fn with_columns(batch: &RecordBatch, columns: Vec<ArrayRef>) -> Result<RecordBatch, ArrowError> {
    let fields = batch.schema_ref().fields().iter().zip(&columns);
    let fields = fields.map(|(field, column)| Field::new(field.name(), column.data_type().clone(), true));
    RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)
}

/// Spells out what Arrow would print as bare bytes, or not at all: uuids, and dates past the year 262,142.
fn spelt(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if let Some(lists) = column.as_list_opt::<i32>() {
        let elements = spelt(lists.values())?;
        let element = Arc::new(Field::new_list_field(elements.data_type().clone(), true));
        return Ok(Arc::new(ListArray::try_new(element, lists.offsets().clone(), elements, lists.nulls().cloned())?));
    }
    let date = |days: i64| match date_of(days) {
        (year @ 0..=9999, month, day) => format!("{year:04}-{month:02}-{day:02}"),
        (year, month, day) => format!("{year:+05}-{month:02}-{day:02}"),
    };
    let texts: StringArray = match column.data_type() {
        DataType::FixedSizeBinary(16) => {
            let uuid = |bytes| uuid::Uuid::from_slice(bytes).ok().map(|uuid| uuid.to_string());
            column.as_fixed_size_binary().iter().map(|bytes| uuid(bytes?)).collect()
        }
        DataType::Date32 => column.as_primitive::<Date32Type>().iter().map(|days| Some(date(days?.into()))).collect(),
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let instant = |micros: i64| {
                let time = chrono::DateTime::from_timestamp_micros(micros.rem_euclid(MICROS_PER_DAY))?.time();
                Some(format!(
                    "{}T{time}{}",
                    date(micros.div_euclid(MICROS_PER_DAY)),
                    if zone.is_some() { "Z" } else { "" }
                ))
            };
            column.as_primitive::<TimestampMicrosecondType>().iter().map(|micros| instant(micros?)).collect()
        }
        _ => return Ok(column.clone()),
    };
    Ok(Arc::new(texts))
}

/// JSON has no NaN or infinity, and Arrow would write them as null. They become strings.
#[derive(Debug)]
struct Floats;

impl EncoderFactory for Floats {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        struct Float<'a>(ArrayFormatter<'a>);

        impl Encoder for Float<'_> {
            fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
                let text = self.0.value(row).to_string();
                out.extend(match text.as_str() {
                    "NaN" => &b"\"NaN\""[..],
                    "inf" => b"\"Infinity\"",
                    "-inf" => b"\"-Infinity\"",
                    number => number.as_bytes(),
                });
            }
        }
        if !array.data_type().is_floating() {
            return Ok(None);
        }
        let formatter = ArrayFormatter::try_new(array, &const { FormatOptions::new() })?;
        Ok(Some(NullableEncoder::new(Box::new(Float(formatter)), array.nulls().cloned())))
    }
}
