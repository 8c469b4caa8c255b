//! Random histories of a table, with the rows that it must have after each checkpoint, and random filters.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::{EQUALITY, EQUALITY_3, POSITIONS, VECTORS, commit, sorted};
use crate::support::{Scratch, delete, insert, message, seeds, update};

const CHECKPOINTS: usize = 6;
const PARTITIONINGS: [&str; 3] = ["[]", "[region]", "['bucket(3, id)']"];

pub struct History {
    pub name: String,
    pub scratch: Scratch,
    /// Each snapshot's id, and its rows.
    pub snapshots: Vec<(String, Vec<String>)>,
    pub random: StdRng,
}

/// Longer than a bound may be, and alike up to there.
pub fn texts() -> Vec<Value> {
    let long = |tail: &str| json!(format!("{}{tail}", "é".repeat(40)));
    vec![json!(""), json!("a"), long("a"), long("m"), long("z"), json!("\u{10ffff}".repeat(20))]
}

/// One in each encoding and one that moves between them, each with each partitioning.
pub fn histories() -> impl Iterator<Item = History> {
    let moving = [POSITIONS, EQUALITY, POSITIONS, EQUALITY_3, VECTORS, VECTORS];
    let encodings = [[POSITIONS; CHECKPOINTS], [VECTORS; CHECKPOINTS], [EQUALITY; CHECKPOINTS], moving];
    seeds(0..12).map(move |seed| history(seed, encodings[seed as usize % 4], PARTITIONINGS[seed as usize % 3]))
}

fn history(seed: u64, encodings: [&[&str]; CHECKPOINTS], partitioning: &str) -> History {
    let (mut random, scratch, mut snapshots) = (StdRng::seed_from_u64(seed), Scratch::new(), Vec::new());
    let first = json!({"id": 0, "region": "north", "text": "a", "n": 1, "ratio": 0.5});
    let (mut rows, mut messages) = (BTreeMap::from([(0, first.clone())]), vec![insert("t", first)]);
    let mut added = Vec::new();
    for (checkpoint, encoding) in encodings.into_iter().enumerate() {
        for step in 0..40 {
            // A new column ends a segment, so that later changes meet rows of their own checkpoint in a file.
            if step == 20 && checkpoint % 2 == 1 {
                added.push(format!("added_{checkpoint}"));
            }
            if checkpoint == 2 && step == 10 && seed.is_multiple_of(5) {
                messages.push(message("t", "t", Value::Null, Value::Null));
                rows.clear();
            }
            messages.push(change(&mut random, &mut rows, &added));
        }
        let partitioning = format!("defaults.partition_by={partitioning}");
        let options = [encoding, &["--set", &partitioning]].concat();
        snapshots.push((commit(&scratch, &options, &std::mem::take(&mut messages)), sorted(rows.values())));
    }
    History { name: format!("seed {seed}"), scratch, snapshots, random }
}

fn change(random: &mut StdRng, rows: &mut BTreeMap<i64, Value>, added: &[String]) -> String {
    let (id, other) = (random.random_range(0..40), random.random_range(0..40));
    let mut maybe =
        |values: &[Value]| if random.random_bool(0.15) { Value::Null } else { values.choose(random).unwrap().clone() };
    let mut row = json!({
        "id": id,
        "region": maybe(&[json!("north"), json!("south"), json!("it's east")]),
        "text": maybe(&texts()),
        "n": maybe(&[json!(-3), json!(0), json!(7), json!(1_i64 << 40)]),
        "ratio": maybe(&[json!(-1.5), json!(0.25), json!(9.5)]),
    });
    added.iter().for_each(|name| row[name] = json!(other));
    let Some(old) = rows.remove(&id) else {
        rows.insert(id, row.clone());
        return insert("t", row);
    };
    let kind = random.random_range(0..10);
    if kind < 2 {
        return delete("t", json!({"id": id}));
    }
    let new_id = if kind == 2 && !rows.contains_key(&other) { other } else { id };
    row["id"] = json!(new_id);
    let mut sent = row.clone();
    if random.random_bool(0.05) {
        (row["text"], sent["text"]) = (old["text"].clone(), json!("__debezium_unavailable_value"));
    }
    rows.insert(new_id, row);
    if new_id == id { update("t", sent) } else { message("t", "u", json!({"id": id}), sent) }
}

/// As `[OPERATOR, COLUMN, VALUE...]`, or `["AND" or "OR", FILTER, FILTER]`.
pub fn random_filter(random: &mut StdRng, columns: &[(&str, Vec<Value>)]) -> Value {
    if random.random_bool(0.25) {
        let joint = if random.random() { "AND" } else { "OR" };
        return json!([joint, random_filter(random, columns), random_filter(random, columns)]);
    }
    let (column, values) = columns.choose(random).unwrap();
    let (value, other) = (values.choose(random).unwrap(), values.choose(random).unwrap());
    match *["=", "=", "<>", "<", "<=", ">", ">=", "IN", "NOT IN", "LIKE", "IS NULL", "IS NOT NULL"]
        .choose(random)
        .unwrap()
    {
        "LIKE" if *column == "text" => {
            json!(["LIKE", column, value.as_str().unwrap().chars().take(35).chain(['%']).collect::<String>()])
        }
        operator @ ("IN" | "NOT IN") => json!([operator, column, value, other]),
        operator @ ("IS NULL" | "IS NOT NULL") => json!([operator, column]),
        "LIKE" => json!(["=", column, value]),
        operator => json!([operator, column, value]),
    }
}

/// The columns that every snapshot of a history has, with values to filter them by.
pub fn columns() -> Vec<(&'static str, Vec<Value>)> {
    vec![
        ("id", vec![json!(3), json!(17), json!(30)]),
        ("region", vec![json!("north"), json!("it's east"), json!("west")]),
        ("text", texts()),
        ("text", texts()),
        ("n", vec![json!(0), json!(7), json!(1_i64 << 40)]),
        ("ratio", vec![json!(0.25), json!(1.5)]),
    ]
}

/// With `rules_out_null`, for an engine in which NULL differs from every value.
pub fn sql(filter: &Value, rules_out_null: bool) -> String {
    let parts = filter.as_array().unwrap();
    let (operator, column) = (parts[0].as_str().unwrap(), parts[1].as_str().unwrap_or_default());
    let literal =
        |value: &Value| value.as_str().map_or(value.to_string(), |text| format!("'{}'", text.replace('\'', "''")));
    let values = parts[2..].iter().map(literal).collect::<Vec<_>>().join(", ");
    let plain = match operator {
        "AND" | "OR" => {
            return format!("({} {operator} {})", sql(&parts[1], rules_out_null), sql(&parts[2], rules_out_null));
        }
        "IN" | "NOT IN" => format!("{column} {operator} ({values})"),
        _ => format!("{column} {operator} {values}"),
    };
    if rules_out_null && ["<>", "NOT IN"].contains(&operator) {
        format!("({column} IS NOT NULL AND {plain})")
    } else {
        plain
    }
}
