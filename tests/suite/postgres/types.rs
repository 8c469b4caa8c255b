//! Values are the same by copy, by the binary log and by the text log, and are what Postgres says they are.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use frazil::config::Draft;
use frazil::lake::Lake;
use frazil::reader::Scan;
use futures::TryStreamExt;
use serde_json::json;

use super::{by_log, copied};
use crate::support::Scratch;

/// A type, values of it, and SQL for the stored form of `v`: the number for fixed-width types, and hex for bytes.
type Case = (&'static str, &'static [&'static str], &'static str);

const MICROS: &str = "(v::date - '1970-01-01')::numeric * 86400000000 + trunc(extract(epoch FROM v::time) * 1000000)";
const TEXT: &str = "format('%s', v)";

const DECODED: &[Case] = &[
    ("bool", &["t", "f"], "v::text"),
    ("int2", &["-32768", "32767"], "v"),
    ("int4", &["-2147483648", "2147483647"], "v"),
    ("int8", &["-9223372036854775808", "9223372036854775807"], "v"),
    ("oid", &["4294967295"], "v"),
    (
        "float4",
        &["-0", "1e-45", "3.4028235e38", "0.1", "NaN", "-Infinity"],
        "('x' || encode(float4send(v), 'hex'))::bit(32)::int",
    ),
    (
        "float8",
        &["-0", "5e-324", "0.30000000000000004", "NaN", "Infinity"],
        "('x' || encode(float8send(v), 'hex'))::bit(64)::int8",
    ),
    ("numeric(12,2)", &["0", "-0.01", "9999999999.99", "10000", "12.5"], "trunc(v * 100)"),
    (
        "numeric(38,1)",
        &["9999999999999999999999999999999999999.9", "-1000000000000000000000000000000000000"],
        "trunc(v * 10)",
    ),
    (
        "numeric(38,38)",
        &["0.00000000000000000000000000000000000001", "-0.99999999999999999999999999999999999999"],
        "trunc(v * 1e38)",
    ),
    ("numeric(1,0)", &["-9"], "v"),
    ("text", &["", "é ☃ \\ \" ''", "NULL"], TEXT),
    ("char(4)", &["a"], TEXT),
    ("varchar(9)", &[" a "], TEXT),
    ("json", &["{\"b\": 1,  \"a\": 2}"], TEXT),
    ("jsonb", &["{\"b\": 1.50, \"a\": null}", "null"], TEXT),
    ("mood", &["calm"], TEXT),
    ("price", &["1.25"], "trunc(v * 100)"),
    ("bytea", &["\\x", "\\x00ff5c"], "encode(v, 'hex')"),
    ("uuid", &["ffffffff-0000-4000-8000-00000000000a"], "replace(v::text, '-', '')"),
    ("date", &["0044-03-15 BC", "20231-01-01", "1969-12-31", "5874897-12-31", "4713-01-01 BC"], "v - '1970-01-01'"),
    ("time", &["00:00", "23:59:59.999999", "01:02:03.5"], "trunc(extract(epoch FROM v) * 1000000)"),
    ("timestamp", &["0001-01-01 00:00:00.000001 BC", "1969-12-31 23:59:59.9", "294246-12-31 01:02:03"], MICROS),
    ("timestamptz", &["2024-03-31 02:30+05:30", "1800-01-01 12:00-08", "0044-03-15 12:00+00 BC"], MICROS),
];

/// Any one of these makes the server send the whole log as text.
const AS_TEXT: &[Case] = &[
    ("numeric", &["1e60", "1e-40", "NaN", "1.500"], TEXT),
    ("numeric(50,2)", &["1"], TEXT),
    ("interval", &["1 year 2 mons -3 days 04:05:06.7"], TEXT),
    ("timetz", &["01:02:03+05:30"], TEXT),
    ("inet", &["192.0.2.1", "192.0.2.0/24"], TEXT),
    ("int[]", &["{{1,2},{3,4}}", "{NULL}", "{}"], TEXT),
    ("tstzrange", &["[2024-01-01 00:00+02,)"], TEXT),
    ("pair", &["(,)", "(1,\"a b\")"], TEXT),
    ("point", &["(0.1,1e-300)"], TEXT),
    ("bit(3)", &["101"], TEXT),
    ("money", &["1.5"], TEXT),
];

fn stored(column: &ArrayRef, row: usize) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    match column.data_type() {
        _ if column.is_null(row) => "<null>".into(),
        DataType::Boolean => column.as_boolean().value(row).to_string(),
        DataType::Utf8 => column.as_string::<i32>().value(row).into(),
        DataType::LargeBinary => hex(column.as_binary::<i64>().value(row)),
        DataType::FixedSizeBinary(_) => hex(column.as_fixed_size_binary().value(row)),
        other => match (column.to_data(), other.primitive_width()) {
            (data, Some(4)) => data.buffer::<i32>(0)[row].to_string(),
            (data, Some(8)) => data.buffer::<i64>(0)[row].to_string(),
            (data, _) => data.buffer::<i128>(0)[row].to_string(),
        },
    }
}

/// Each row as `id|value`, by id.
async fn read(scratch: &Scratch, table: &str) -> String {
    let document = json!({"source": {"url": "-"}, "lake": {"path": scratch.path("lake")}}).to_string();
    let lake = Lake::open(&Draft::parse("test", document).unwrap().finish().unwrap().lake).await.unwrap();
    let batches = Scan::new(lake.storage(), &lake.find(table).await.unwrap()).stream().await.unwrap();
    let mut lines = Vec::new();
    for batch in batches.try_collect::<Vec<_>>().await.unwrap() {
        lines.extend(
            (0..batch.num_rows())
                .map(|row| format!("{}|{}", stored(batch.column(0), row), stored(batch.column(1), row))),
        );
    }
    lines.sort();
    lines.join("\n")
}

/// The tables have no key, so a delete from the log finds a copied row only if both paths give the very same value.
async fn check(cases: &[Case]) {
    let each = |statement: &dyn Fn(&str, &Case) -> String| {
        cases.iter().enumerate().map(|(index, case)| statement(&format!("t{index}"), case)).collect::<String>()
    };
    let (server, scratch) = copied(&format!(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int, b text);
         CREATE DOMAIN amount AS numeric(6,2); CREATE DOMAIN price AS amount; {}
         ALTER ROLE postgres SET DateStyle = 'German'; ALTER ROLE postgres SET extra_float_digits = -3;
         ALTER ROLE postgres SET bytea_output = 'escape'; ALTER ROLE postgres SET TimeZone = 'Asia/Kolkata';
         ALTER ROLE postgres SET IntervalStyle = 'iso_8601';",
        each(&|table, (kind, values, _)| {
            let rows: String = values.iter().map(|value| format!(", ('{value}')")).collect();
            format!(
                "CREATE TABLE {table} (id int GENERATED ALWAYS AS IDENTITY (START 100), v {kind});
                 ALTER TABLE {table} REPLICA IDENTITY FULL; INSERT INTO {table} (v) VALUES (NULL){rows};"
            )
        })
    ));
    by_log(&server, &scratch, &each(&|table, _| format!("INSERT INTO {table} (v) SELECT v FROM {table};")));
    for script in ["".to_owned(), each(&|table, _| format!("UPDATE {table} SET id = DEFAULT;"))] {
        by_log(&server, &scratch, &script);
        for (index, (kind, _, form)) in cases.iter().enumerate() {
            let expected = server.run(&format!(
                "SET DateStyle = ISO; SET extra_float_digits = 3; SET IntervalStyle = postgres;
                 SELECT id, CASE num_nulls(v) WHEN 1 THEN '<null>' ELSE ({form})::text END FROM t{index} ORDER BY id"
            ));
            assert_eq!(read(&scratch, &format!("t{index}")).await, expected, "{kind}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn values_are_exact_by_copy_and_by_the_binary_log() {
    check(DECODED).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn values_are_exact_by_copy_and_by_the_text_log() {
    check(&[DECODED, AS_TEXT].concat()).await;
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_value_that_iceberg_lacks_becomes_a_dead_letter_and_infinity_the_last_day() {
    for text_log in ["", "CREATE TABLE forces_text (id inet PRIMARY KEY);"] {
        let values = "'NaN', '24:00', '294276-12-31 23:59:59.5', 'infinity', '-infinity'";
        let (server, scratch) = copied(&format!(
            "{text_log} CREATE TABLE t (id int PRIMARY KEY, n numeric(10,2), t time, far timestamp, d date, z timestamptz);
             INSERT INTO t VALUES (1, {values});"
        ));
        by_log(&server, &scratch, &format!("INSERT INTO t VALUES (2, {values})"));
        let row =
            |id| json!({"id": id, "n": null, "t": null, "far": null, "d": "9999-12-31", "z": "0001-01-01T00:00:00Z"});
        assert_eq!(scratch.rows("public.t"), json!([row(1), row(2)]));

        let letters = scratch.rows("frazil.shop_dead_letters");
        let text = |letter: &serde_json::Value| {
            ["row_key", "column_name", "value"].map(|c| letter[c].as_str().unwrap()).join(" ")
        };
        let expected = [1, 2].map(|id| {
            ["far 294276-12-31 23:59:59.5", "n NaN", "t 24:00:00"].map(|rest| format!("{{\"id\":{id}}} {rest}"))
        });
        assert_eq!(letters.as_array().unwrap().iter().map(text).collect::<Vec<_>>(), expected.concat());

        server.run("UPDATE t SET d = NULL");
        scratch.once(&server.url(), &["--set", "defaults.on_bad_value=fail"]).fails(1, "column \"n\"", "dead_letter");
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn such_a_value_in_a_key_stops_the_pipeline_until_its_row_is_gone() {
    let (server, scratch) = copied("CREATE TABLE t (day date PRIMARY KEY); INSERT INTO t VALUES ('9999-12-31');");
    server.run("INSERT INTO t VALUES ('infinity')");
    scratch.once(&server.url(), &[]).fails(1, "a key is never replaced", "correct or delete that row");
    server.run("DELETE FROM t WHERE day = 'infinity'");
    scratch.once(&server.url(), &[]).ok();
    server.assert_mirrored(&scratch, &["t"]);
}
