//! Reads a table's `metadata.json`.

use std::io::Read;

use frazil_connector_api::{Context, Error, Result};
use iceberg::spec::TableMetadata;
use serde_json::Value;

use super::Storage;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

pub(super) async fn read(storage: &Storage, location: &str) -> Result<TableMetadata> {
    let wrong = format!("{location} is not Iceberg metadata");
    let mut bytes = storage.get(location).await?;
    if bytes.starts_with(GZIP_MAGIC) {
        let mut unpacked = Vec::new();
        flate2::read::MultiGzDecoder::new(&bytes[..])
            .take(MAX_UNPACKED_BYTES)
            .read_to_end(&mut unpacked)
            .context(&wrong)?;
        bytes = unpacked.into();
    }
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| {
        match serde_json::from_slice(json).ok().as_ref().and_then(unsupported) {
            Some(what) => Error::stop(format!("{location} has {what}, which Frazil does not read"))
                .remedy("read this table with another engine"),
            None => Error::stop(format!("{wrong}: {error}"))
                .remedy("name a file whose name ends in metadata.json, in the table's folder `metadata`"),
        }
    })
}

/// What the specification allows, and the `iceberg` crate cannot represent.
fn unsupported(metadata: &Value) -> Option<String> {
    fn items<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
        object[key].as_array().into_iter().flatten()
    }
    fn unknown_type(kind: &Value) -> Option<&str> {
        if let Some(name) = kind.as_str() {
            return ["geometry", "geography", "unknown"].into_iter().find(|new| name.starts_with(new));
        }
        let inner = ["element", "key", "value"].into_iter().filter_map(|key| kind.get(key));
        items(kind, "fields").map(|field| &field["type"]).chain(inner).find_map(unknown_type)
    }
    if let Some(version @ 4..) = metadata["format-version"].as_u64() {
        return Some(format!("format version {version}"));
    }
    if let Some(name) = items(metadata, "schemas").find_map(unknown_type) {
        return Some(format!("a column of the type {name}"));
    }
    if items(metadata, "snapshots").any(|snapshot| snapshot.get("manifests").is_some()) {
        return Some("a snapshot without a manifest list".into());
    }
    let terms = items(metadata, "partition-specs").chain(items(metadata, "sort-orders"));
    let mut terms = terms.flat_map(|terms| items(terms, "fields"));
    terms.any(|term| term.get("source-ids").is_some()).then(|| "a transform of several columns".into())
}
