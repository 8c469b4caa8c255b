//! The outer shape of a Debezium JSON message.

use std::borrow::Cow;
use std::fmt;

use frazil_connector_api::{Error, Result};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Insert,
    Update,
    Delete,
    Truncate,
}

pub(crate) struct Change<'a> {
    pub action: Action,
    pub namespace: Option<Cow<'a, str>>,
    pub table: Option<Cow<'a, str>>,
    pub time_millis: Option<i64>,
    pub schema: Option<&'a RawValue>,
    pub before: Option<&'a RawValue>,
    pub after: Option<&'a RawValue>,
}

/// A string that is borrowed unless it has escapes. serde does that only for a field that is itself a `Cow`.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    schema: Option<&'a RawValue>,
    #[serde(borrow)]
    payload: Option<Box<Envelope<'a>>>,
    #[serde(borrow)]
    op: Option<Text<'a>>,
    #[serde(borrow)]
    before: Option<&'a RawValue>,
    #[serde(borrow)]
    after: Option<&'a RawValue>,
    #[serde(borrow)]
    source: Option<Origin<'a>>,
}

#[derive(Default, Deserialize)]
struct Origin<'a> {
    #[serde(borrow)]
    db: Option<Text<'a>>,
    #[serde(borrow)]
    schema: Option<Text<'a>>,
    #[serde(borrow)]
    table: Option<Text<'a>>,
    /// Only tells the lag, so any spelling of a number will do, and anything else is passed over.
    #[serde(borrow)]
    ts_ms: Option<&'a RawValue>,
}

/// `None` for a message that carries no change: a tombstone, a heartbeat, or news of a transaction or of DDL.
pub(crate) fn parse(message: &str) -> Result<Option<Change<'_>>> {
    if !message.starts_with('{') && message != "null" {
        return Err(invalid("it is not a JSON object"));
    }
    let Some(outer) = serde_json::from_str::<Option<Envelope<'_>>>(message).map_err(unreadable)? else {
        return Ok(None);
    };
    let schema = outer.schema;
    let envelope = match outer.payload {
        Some(payload) => *payload,
        None => outer,
    };
    let action = match envelope.op.as_ref().map(|op| op.0.as_ref()) {
        Some("c" | "r") => Action::Insert,
        Some("u") => Action::Update,
        Some("d") => Action::Delete,
        Some("t") => Action::Truncate,
        Some("m") => return Ok(None),
        Some(_) => return Err(invalid("its `op` is none of c, r, u, d and t")),
        None if is_notice(message) => return Ok(None),
        None => return Err(invalid("it has no `op`, so it is not a Debezium change")),
    };
    let origin = envelope.source.unwrap_or_default();
    Ok(Some(Change {
        action,
        namespace: [origin.schema, origin.db].into_iter().flatten().map(|text| text.0).find(|name| !name.is_empty()),
        table: origin.table.map(|text| text.0).filter(|name| !name.is_empty()),
        time_millis: origin
            .ts_ms
            .and_then(|raw| raw.get().trim_matches('"').parse::<f64>().ok())
            .map(|millis| millis as i64),
        schema,
        before: envelope.before,
        after: envelope.after,
    }))
}

/// Goes by the exact keys, so that a plain row with a column called `status` is not dropped as a notice.
fn is_notice(message: &str) -> bool {
    use serde_json::Value;
    let Ok(outer) = serde_json::from_str::<Value>(message) else { return false };
    let Value::Object(fields) = outer.get("payload").filter(|_| outer.get("schema").is_some()).unwrap_or(&outer) else {
        return outer["payload"].is_null();
    };
    let has = |keys: &[&str]| keys.iter().all(|key| fields.contains_key(*key));
    (has(&["ts_ms"]) && fields.len() == 1) || has(&["status", "id", "data_collections"]) || has(&["source", "ddl"])
}

/// Calls `field` with each name and value of a row.
pub(crate) fn for_each_field<'a>(row: &'a RawValue, field: impl FnMut(Cow<'a, str>, &'a RawValue)) -> Result<()> {
    struct Row<F>(F);

    impl<'a, F: FnMut(Cow<'a, str>, &'a RawValue)> Visitor<'a> for Row<F> {
        type Value = IgnoredAny;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a row")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<IgnoredAny, A::Error> {
            while let Some((name, value)) = map.next_entry::<Text<'a>, &'a RawValue>()? {
                (self.0)(name.0, value);
            }
            Ok(IgnoredAny)
        }
    }
    let parsed = serde_json::Deserializer::from_str(row.get()).deserialize_map(Row(field));
    parsed.map(drop).map_err(|_| invalid("its `before` or `after` is not a JSON object"))
}

/// serde's own words are used only for syntax: its other messages quote values.
fn unreadable(error: serde_json::Error) -> Error {
    let column = error.column();
    match error.classify() {
        serde_json::error::Category::Eof => invalid("its JSON ends too soon"),
        serde_json::error::Category::Data => {
            invalid(format!("a field near column {column} is not as Debezium writes it"))
        }
        _ => {
            let text = error.to_string();
            invalid(format!("it is not JSON: {} at column {column}", text.split(" at line ").next().unwrap_or(&text)))
        }
    }
}

pub(crate) fn invalid(why: impl fmt::Display) -> Error {
    Error::stop(format!("cannot read the message: {why}"))
}
