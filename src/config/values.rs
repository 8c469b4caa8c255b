//! How the document spells sizes, durations, patterns and lists of names.

use std::time::Duration;

use frazil_connector_api::TablePattern;
use itertools::Itertools;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub(super) fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let bytes = match Value::deserialize(deserializer)? {
        Value::String(text) => text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64()),
        other => other.as_u64(),
    };
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| Error::custom("expected a size such as 512MiB"))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(7 * 86_400);
    let duration = Value::deserialize(deserializer)?.as_str().and_then(|text| humantime::parse_duration(text).ok());
    let duration = duration.filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| Error::custom("expected a duration with its unit, such as 10s, from 1ms to 7d"))
}

pub(super) fn pattern<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TablePattern>, D::Error> {
    TablePattern::new(&String::deserialize(deserializer)?).map(Some).map_err(Error::custom)
}

/// A list, or one name without the brackets.
pub(super) fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(name) => Ok(vec![name]),
        other => Vec::deserialize(other).map_err(|_| Error::custom("expected a list of names, in quotes if need be")),
    }
}

pub(super) fn key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let columns = names(deserializer)?;
    if columns.iter().all_unique() && columns.iter().all(|column| !column.is_empty()) {
        Ok(Some(columns))
    } else {
        Err(Error::custom("expected the names of different columns"))
    }
}
