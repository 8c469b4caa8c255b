//! Reads the Avro files of Iceberg's metadata as plain values.
//!
//! Writers differ in how they name and annotate fields, above all those of a partition. So a file is decoded by its own
//! schema without annotations, and what the values mean is left to the table's schema.

use std::collections::HashMap;
use std::io::Read;

use apache_avro::types::Value;
use apache_avro::{Reader, Schema, from_avro_datum, to_avro_datum};
use frazil_connector_api::{Context, Error, Result};

const MAGIC: &[u8] = b"Obj\x01";
const SCHEMA_KEY: &str = "avro.schema";

/// The properties in a file's header.
pub(super) type Header = HashMap<String, Vec<u8>>;

/// Returns a file's header and its records. `wrong` begins any error.
pub(super) fn read<'a>(bytes: &'a [u8], wrong: &'a str) -> Result<(Header, impl Iterator<Item = Result<Record>> + 'a)> {
    let unknown = || Error::stop(format!("{wrong}: it is not an Avro file"));
    let (mut rest, header_schema) = (bytes.strip_prefix(MAGIC).ok_or_else(unknown)?, Schema::map(Schema::Bytes));
    let Value::Map(mut header) = from_avro_datum(&header_schema, &mut rest, None).context(wrong)? else {
        return Err(unknown());
    };
    let Some(Value::Bytes(schema)) = header.get_mut(SCHEMA_KEY) else { return Err(unknown()) };
    let mut json = serde_json::from_slice(schema).context(wrong)?;
    strip_annotations(&mut json);
    *schema = json.to_string().into_bytes();

    let properties = header.iter().filter_map(|(key, value)| Some((key.clone(), Field(value).bytes()?.to_vec())));
    let properties = properties.collect();
    let header = to_avro_datum(&header_schema, Value::Map(header)).context(wrong)?;
    let records = Reader::new(MAGIC.chain(std::io::Cursor::new(header)).chain(rest)).context(wrong)?;
    Ok((properties, records.map(move |record| record.map(Record).context(wrong))))
}

fn strip_annotations(schema: &mut serde_json::Value) {
    match schema {
        serde_json::Value::Object(object) => {
            object.retain(|key, _| !["logicalType", "default", "doc"].contains(&key.as_str()));
            object.values_mut().for_each(strip_annotations);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(strip_annotations),
        _ => {}
    }
}

pub(super) struct Record(Value);

impl Record {
    pub fn get(&self, name: &str) -> Field<'_> {
        Field(&self.0).get(name)
    }
}

/// A value, which reads as nothing where it is absent, null or of another type.
#[derive(Clone, Copy)]
pub(super) struct Field<'a>(&'a Value);

impl<'a> Field<'a> {
    pub fn value(self) -> &'a Value {
        if let Value::Union(_, value) = self.0 { value } else { self.0 }
    }

    /// The fields of a record, in order.
    pub fn fields(self) -> impl ExactSizeIterator<Item = (&'a str, Self)> {
        let fields = if let Value::Record(fields) = self.value() { &fields[..] } else { &[] };
        fields.iter().map(|(name, value)| (name.as_str(), Self(value)))
    }

    pub fn get(self, name: &str) -> Self {
        self.fields().find(|(known, _)| *known == name).map_or(Self(&Value::Null), |(_, field)| field)
    }

    pub fn items(self) -> Option<impl Iterator<Item = Self>> {
        if let Value::Array(items) = self.value() { Some(items.iter().map(Self)) } else { None }
    }

    /// The entries of a map from field ids, which is stored as an array of pairs.
    pub fn by_id(self) -> impl Iterator<Item = (i32, Self)> {
        self.items().into_iter().flatten().filter_map(|pair| Some((pair.get("key").number()?, pair.get("value"))))
    }

    pub fn number<T: TryFrom<i64>>(self) -> Option<T> {
        match *self.value() {
            Value::Int(number) => i64::from(number).try_into().ok(),
            Value::Long(number) => number.try_into().ok(),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        if let Value::String(text) = self.value() { Some(text) } else { None }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        if let Value::Bytes(bytes) | Value::Fixed(_, bytes) = self.value() { Some(bytes) } else { None }
    }
}
