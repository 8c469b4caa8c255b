//! Decodes a run of messages into events.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use frazil_connector_api::{BatchBuilder, Error, Event, Mark, Op, Place, Result, Selection, TableName, TableSchema};
use serde_json::value::RawValue;

use crate::debezium::{self, Action, Change, invalid};
use crate::table::Table;
use crate::value::Value;

/// A table with more columns than this is most likely a stream whose field names are data.
const MAX_COLUMNS: usize = 4096;

/// A short message can stand for a row of many NULLs, so the size of a block does not bound that of its rows.
const MAX_BATCH_CELLS: usize = 1 << 18;

type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

/// Remembers the tables of one stream of messages.
pub struct Decoder {
    selection: Selection,
    fallback: TableName,
    known: BTreeMap<TableName, Arc<TableSchema>>,
    indexes: BTreeMap<TableName, usize>,
    tables: Vec<Table>,
    seen: BTreeSet<TableName>,
    time: Option<DateTime<Utc>>,
}

impl Decoder {
    /// `known` are the schemas that the pipeline already has. `fallback` names the table of a message that names none.
    pub fn new(selection: Selection, fallback: TableName, known: impl IntoIterator<Item = Arc<TableSchema>>) -> Self {
        let known = known.into_iter().map(|schema| (schema.name.clone(), schema)).collect();
        Self { selection, fallback, known, indexes: BTreeMap::new(), tables: vec![], seen: BTreeSet::new(), time: None }
    }

    /// Starts a block.
    pub fn block<'a>(&mut self) -> Block<'_, 'a> {
        let name = self.fallback.clone();
        Block { decoder: self, name, rows: BTreeMap::new(), cells: vec![], before: vec![], after: vec![] }
    }

    /// Every table that a message has named, followed or not.
    pub fn seen(&self) -> &BTreeSet<TableName> {
        &self.seen
    }

    /// The latest source time in any message.
    pub fn time(&self) -> Option<DateTime<Utc>> {
        self.time
    }

    /// `None` for a table that is not followed.
    fn table(&mut self, name: &TableName) -> Result<Option<usize>> {
        if let Some(&index) = self.indexes.get(name) {
            return Ok(Some(index));
        }
        if !self.seen.contains(name) {
            self.seen.insert(name.clone());
        }
        if !self.selection.includes(name) {
            return Ok(None);
        }
        let known = self.known.remove(name);
        let known_key = known.as_ref().map(|schema| schema.key_names().into_iter().map(String::from).collect());
        let key = self.selection.key(name).map(<[String]>::to_vec).or(known_key).ok_or_else(|| {
            Error::usage(format!("{name} needs a key, and change messages do not name one")).remedy(
                "give it with `--key COLUMN`, or with `key` under `tables` in the pipeline document; `key: []` says \
                 that the table has none",
            )
        })?;
        self.tables.push(Table::new(name.clone(), key, known));
        self.indexes.insert(name.clone(), self.tables.len() - 1);
        Ok(Some(self.tables.len() - 1))
    }
}

/// Each row's operation, or none for a truncation, with its part of [`Block::cells`].
type Rows = Vec<(Option<Op>, Range<usize>, Mark)>;

/// Messages that have been read, but whose rows are not built yet.
pub struct Block<'d, 'a> {
    decoder: &'d mut Decoder,
    /// The table of the message that is being read.
    name: TableName,
    rows: BTreeMap<usize, Rows>,
    cells: Vec<(usize, Value<'a>)>,
    before: Fields<'a>,
    after: Fields<'a>,
}

impl<'a> Block<'_, 'a> {
    /// Reads one message, unless `has` says that its table already has it. A message that fails adds no row.
    /// `number` is higher for each later message of the log.
    pub fn add(&mut self, message: &'a str, number: u64, has: impl FnOnce(&TableName) -> bool) -> Result<()> {
        let Some(change) = debezium::parse(message)? else { return Ok(()) };
        let fallback = &self.decoder.fallback;
        change.namespace.as_deref().unwrap_or(&fallback.namespace).clone_into(&mut self.name.namespace);
        change.table.as_deref().unwrap_or(&fallback.name).clone_into(&mut self.name.name);
        if let Some(table) = self.decoder.table(&self.name)?.filter(|_| !has(&self.name)) {
            let time = change.time_millis.and_then(|millis| millis.checked_mul(1000));
            self.add_change(table, &change, Mark { place: Place(number, 0), time })?;
        }
        self.decoder.time = self.decoder.time.max(change.time_millis.and_then(DateTime::from_timestamp_millis));
        Ok(())
    }

    fn add_change(&mut self, index: usize, change: &Change<'a>, mut mark: Mark) -> Result<()> {
        if change.action == Action::Truncate {
            self.rows.entry(index).or_default().push((None, 0..0, mark));
            return Ok(());
        }
        let table = &mut self.decoder.tables[index];
        let (before, after) = (&mut self.before, &mut self.after);
        table.declare(change.schema)?;
        read_row(table, change.before.filter(|_| change.action != Action::Insert), before)?;
        read_row(table, change.after.filter(|_| change.action != Action::Delete), after)?;
        if change.action != Action::Delete {
            require_key(table, after, "after")?;
        }
        let old_op = match change.action {
            Action::Delete => require_key(table, before, "before").map(|()| Some(Op::Delete))?,
            Action::Update if table.key.is_empty() => {
                require_key(table, before, "before")?;
                for (name, value) in after.iter_mut().filter(|(_, value)| *value == Value::Unchanged) {
                    *value = field(before, name).cloned().unwrap_or(Value::Unchanged);
                }
                Some(Op::UpdateFrom)
            }
            Action::Update if missing_key(table, before).is_none() => {
                table.key.iter().any(|name| field(before, name) != field(after, name)).then_some(Op::UpdateFrom)
            }
            _ => None,
        };
        let new_op = match change.action {
            Action::Insert => Some(Op::Insert),
            Action::Update => Some(Op::Update),
            _ => None,
        };
        let is_new = |(name, _): &&(Cow<'_, str>, Value<'_>)| table.columns.iter().all(|column| column.name != *name);
        let could_overflow = table.columns.len() + before.len() + after.len() > MAX_COLUMNS;
        if could_overflow && table.columns.len() + after.iter().chain(&*before).filter(is_new).count() > MAX_COLUMNS {
            return Err(invalid(format!("it would give {} more than {MAX_COLUMNS} columns", table.name)));
        }

        // Beside the key, the old row of a keyed table may hold made-up values.
        before.retain(|(name, _)| table.key.is_empty() || table.key.iter().any(|key| key == name));
        for (op, fields) in [(old_op, before), (new_op, after)] {
            let Some(op) = op else { continue };
            let start = self.cells.len();
            let admitted =
                fields.drain(..).enumerate().map(|(at, (name, value))| (table.admit(&name, at, &value), value));
            self.cells.extend(admitted);
            self.rows.entry(index).or_default().push((Some(op), start..self.cells.len(), mark));
            mark.place = mark.place.plus(1);
        }
        Ok(())
    }

    /// Builds the rows. For each table there is its schema if that changed, and then its batches and truncations.
    pub fn finish(self, mut emit: impl FnMut(Event)) -> Result<()> {
        for (index, rows) in &self.rows {
            let table = &mut self.decoder.tables[*index];
            // A later value may have widened a column to a type that an earlier value does not fit.
            let cells = || rows.iter().flat_map(|(_, range, _)| &self.cells[range.clone()]);
            while cells().fold(false, |widened, (column, value)| table.widen_for(*column, value) | widened) {}
            if table.columns.is_empty() {
                continue;
            }
            let (schema, is_new) = table.schema();
            is_new.then(|| emit(Event::Schema { schema: schema.clone(), defaults: None }));

            let mut builder = BatchBuilder::new(&schema);
            let mut row = vec![&Value::Null; schema.columns.len()];
            let mut cells = 0;
            for (op, range, mark) in rows {
                let Some(op) = op else {
                    if !builder.is_empty() {
                        emit(Event::Changes(schema.name.clone(), builder.finish()?));
                    }
                    emit(Event::Truncate(schema.name.clone(), *mark));
                    continue;
                };
                builder.mark(*mark);
                row.fill(&Value::Null);
                for (column, value) in &self.cells[range.clone()] {
                    row[*column] = value;
                }
                for (index, (value, column)) in row.iter().zip(&schema.columns).enumerate() {
                    value.push(&mut builder, index, &column.column_type);
                }
                builder.end_row(*op);
                cells += row.len();
                if cells >= MAX_BATCH_CELLS && *op != Op::UpdateFrom {
                    emit(Event::Changes(schema.name.clone(), builder.finish()?));
                    cells = 0;
                }
            }
            if !builder.is_empty() {
                emit(Event::Changes(schema.name.clone(), builder.finish()?));
            }
        }
        Ok(())
    }
}

fn read_row<'a>(table: &Table, row: Option<&'a RawValue>, fields: &mut Fields<'a>) -> Result<()> {
    fields.clear();
    let Some(row) = row else { return Ok(()) };
    let mut outcome = Ok(());
    debezium::for_each_field(row, |name, raw| match table.decode(&name, raw) {
        Ok(_) if name.is_empty() => outcome = Err(invalid("a column has no name")),
        Ok(_) if fields.len() >= MAX_COLUMNS => {
            outcome = Err(invalid(format!("it has more than {MAX_COLUMNS} columns")))
        }
        Ok(value) => fields.push((name, value)),
        Err(error) => outcome = Err(error),
    })?;
    outcome
}

fn field<'f, 'a>(fields: &'f Fields<'a>, name: &str) -> Option<&'f Value<'a>> {
    fields.iter().rfind(|(candidate, _)| candidate == name).map(|(_, value)| value)
}

fn missing_key<'t>(table: &'t Table, fields: &Fields<'_>) -> Option<&'t String> {
    table.key.iter().find(|name| matches!(field(fields, name), None | Some(Value::Null | Value::Unchanged)))
}

fn require_key(table: &Table, fields: &Fields<'_>, side: &str) -> Result<()> {
    if fields.is_empty() {
        return Err(invalid(format!("it has no row in `{side}`")));
    }
    missing_key(table, fields).map_or(Ok(()), |column| {
        Err(invalid(format!("`{side}` has no value for {column:?}, the key of {}", table.name))
            .remedy("check the key that you gave this table; if it is right, mend or remove that message"))
    })
}

#[cfg(test)]
mod tests {
    use arrow_cast::display::{ArrayFormatter, FormatOptions};
    use frazil_connector_api::TablePattern;

    use super::*;

    /// One line for each event, and for each row of a batch.
    fn decode(messages: &[&str]) -> Result<Vec<String>> {
        let mut selection = Selection::default();
        selection.add_key(TablePattern::new("*")?, vec!["id".into()]);
        let mut decoder = Decoder::new(selection, TableName::new("s", "t"), []);
        let mut block = decoder.block();
        for message in messages {
            block.add(message, 0, |_| false)?;
        }
        let mut lines = Vec::new();
        let mut events = Vec::new();
        block.finish(|event| events.push(event))?;
        for event in events {
            match event {
                Event::Schema { schema, .. } => {
                    let columns = schema.columns.iter().map(|column| format!("{}:{}", column.name, column.column_type));
                    lines.push(columns.collect::<Vec<_>>().join(" "));
                }
                Event::Changes(_, batch) => lines.extend(batch.ops.iter().enumerate().map(|(row, op)| {
                    let options = FormatOptions::new().with_null("-");
                    let cells = batch.rows.columns().iter().enumerate().map(|(column, array)| {
                        let text = ArrayFormatter::try_new(array, &options).unwrap().value(row).to_string();
                        if batch.is_unchanged(row, column) { "=".into() } else { text }
                    });
                    format!("{op:?} {}", cells.collect::<Vec<_>>().join(" "))
                })),
                other => lines.push(format!("{other:?}").chars().take(8).collect()),
            }
        }
        Ok(lines)
    }

    #[test]
    fn types_are_settled_over_the_block_without_losing_digits() {
        let lines = decode(&[
            r#"{"op":"c","after":{"id":1,"a":null,"b":1,"c":9007199254740993,"d":null}}"#,
            r#"{"op":"c","after":{"id":2,"a":true,"b":1.5,"c":0.5,"e":{"x":[1]}}}"#,
        ]);
        let expected = [
            "id:long a:boolean b:double c:string d:unknown e:string",
            "Insert 1 - 1.0 9007199254740993 - -",
            r#"Insert 2 true 1.5 0.5 - {"x":[1]}"#,
        ];
        assert_eq!(lines.unwrap(), expected);
    }

    #[test]
    fn key_changes_placeholders_truncates_and_notices_are_told_apart() {
        let lines = decode(&[
            r#"{"op":"c","after":{"id":9,"v":"gone"}}"#,
            r#"{"op":"t","source":{"ts_ms":"1767258047000.0"}}"#,
            r#"{"op":"u","before":{"id":1,"v":"a"},"after":{"id":2,"v":"__debezium_unavailable_value"}}"#,
            r#"{"op":"u","before":null,"after":{"id":2,"v":["__debezium_unavailable_value"]}}"#,
            r#"{"op":"d","before":{"id":2,"v":0},"after":null}"#,
            "null",
            r#"{"schema":null,"payload":null}"#,
            r#"{"ts_ms":1}"#,
        ]);
        assert_eq!(
            lines.unwrap(),
            [
                "id:long v:string",
                "Insert 9 gone",
                "Truncate",
                "UpdateFrom 1 -",
                "Update 2 =",
                "Update 2 =",
                "Delete 2 -"
            ]
        );
    }

    #[test]
    fn a_schema_gives_scales_and_time_units() {
        let message = r#"{"schema":{"type":"struct","fields":[{"field":"after","type":"struct","fields":[
            {"field":"id","type":"int32"},
            {"field":"d","type":"bytes","name":"org.apache.kafka.connect.data.Decimal",
             "parameters":{"scale":"2","connect.decimal.precision":"5"}},
            {"field":"v","type":"struct","name":"io.debezium.data.VariableScaleDecimal"},
            {"field":"ms","type":"int64","name":"io.debezium.time.Timestamp"},
            {"field":"ns","type":"int64","name":"io.debezium.time.NanoTimestamp"},
            {"field":"n","type":"int32","default":5}]}]},
            "payload":{"op":"r","after":{"id":1,"d":"AJw=","v":{"scale":4,"value":"/2Q="},"ms":1000,"ns":1000,"n":null}}}"#;
        let expected = [
            "id:int d:decimal(5,2) v:string ms:timestamp ns:timestamp n:int",
            "Insert 1 1.56 -0.0156 1970-01-01T00:00:01 1970-01-01T00:00:00.000001 -",
        ];
        assert_eq!(decode(&[message]).unwrap(), expected);
    }

    #[test]
    fn bad_messages_are_refused_without_quoting_their_values() {
        for message in [
            r#"{"op":"c","after":{"id":1,"v":"private""#,
            r#"{"op":"c","after":"private"}"#,
            r#"{"op":"c","source":"private"}"#,
            r#"{"op":"private"}"#,
            r#"{"op":"d","before":null}"#,
            r#"{"op":"c","after":{"id":null,"v":"private"}}"#,
            r#"{"id":1,"status":"private"}"#,
            r#"["private"]"#,
        ] {
            assert!(!decode(&[message]).unwrap_err().to_string().contains("private"), "{message}");
        }
    }
}
