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
use crate::support::server::Server;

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
    ("int2vector", &["1 2"], TEXT),
    ("tstzrange", &["[2024-01-01 00:00+02,)"], TEXT),
    ("pair", &["(,)", "(1,\"a b\")"], TEXT),
    ("point", &["(0.1,1e-300)"], TEXT),
    ("bit(3)", &["101"], TEXT),
    ("money", &["1.5"], TEXT),
];

const RANDOM_VALUES: &str = r"SELECT setseed(0.42);
    CREATE FUNCTION within(low numeric, high numeric) RETURNS numeric LANGUAGE sql AS 'SELECT floor(low + random()::numeric * (high - low))';
    CREATE FUNCTION words() RETURNS text LANGUAGE sql AS $$
        SELECT coalesce(string_agg((ARRAY['a', 'é', '☃', '𝄞', ' ', ',', ';', '{', '}', '\', chr(34), chr(39), chr(9), 'NULL'])[within(1, 15)::int], ''), '')
        FROM generate_series(1, within(0, 6)::int) $$;";

/// A type, and SQL for a random value of it.
const RANDOM: &[(&str, &str)] = &[
    ("bool", "random() < 0.5"),
    ("int2", "within(-32768, 32767)"),
    ("int4", "within(-2147483648, 2147483647)"),
    ("int8", "within(-9.2e18, 9.2e18)"),
    ("oid", "within(0, 4294967295)::int8"),
    ("float4", "(random() - 0.5) * 10 ^ within(-35, 38)"),
    ("float8", "(random() - 0.5) * 10 ^ within(-300, 300)::float8"),
    ("numeric(12,2)", "within(-1e12 + 1, 1e12) / 100"),
    ("numeric(38,1)", "within(-1e15, 1e15) * 10 ^ within(-1, 22)"),
    ("numeric(38,38)", "within(-1e15 + 1, 1e15) * ('1e-' || within(15, 39))::numeric"),
    ("text", "words()"),
    ("char(4)", "words()"),
    ("varchar(9)", "words()"),
    ("json", "json_build_array(words(), random())"),
    ("jsonb", "jsonb_build_object(words(), random())"),
    ("mood", "(enum_range(NULL::mood))[within(1, 4)::int]"),
    ("price", "within(-99999, 99999) / 100"),
    ("bytea", "decode(left(md5(random()::text), 2 * within(0, 9)::int), 'hex')"),
    ("uuid", "md5(random()::text)"),
    ("date", "date '2000-01-01' + within(-2400000, 9000000)::int"),
    ("time", "time '00:00' + within(0, 864e8) * interval '1 us'"),
    ("timestamp", "timestamp '2000-01-01' + within(-2e17, 9e17) * interval '1 us'"),
    ("timestamptz", "timestamptz '2000-01-01 00:00+00' + within(-2e17, 9e17) * interval '1 us'"),
    ("numeric", "within(-1e15, 1e15) * ('1e' || within(-60, 60))::numeric"),
    ("interval", "make_interval(0, within(-99, 99)::int, 0, within(-99, 99)::int, 0, 0, random() * 1e6)"),
    ("timetz", "(time '00:00' + within(0, 864e8) * interval '1 us') || '+05:30'"),
    ("inet", "inet '10.0.0.0' + within(0, 1e7)::int8"),
    ("macaddr", "left(md5(random()::text), 12)"),
    ("tstzrange", "tstzrange(timestamptz '2000-01-01 00:00+00' + within(0, 1e15) * interval '1 us', NULL)"),
    ("int4multirange", "int4multirange(int4range(0, within(0, 9)::int), int4range(10, within(10, 19)::int))"),
    ("pair", "ROW(within(0, 9)::int, words())"),
    ("box", "box(point(random(), random()), point(0, 0))"),
    ("bit(3)", "within(0, 8)::int"),
    ("money", "within(-1e9, 1e9) / 100"),
    ("tsvector", "to_tsvector('simple', words() || md5(random()::text))"),
];

/// A type, a query for values of it, and SQL for their stored form.
type Filled = (String, String, String);

fn listed(cases: &[Case]) -> Vec<Filled> {
    let rows = |kind, values: &[&str]| {
        values.iter().map(|value| format!("('{value}'::{kind})")).collect::<Vec<_>>().join(", ")
    };
    cases
        .iter()
        .map(|(kind, values, form)| (kind.to_string(), format!("VALUES {}", rows(kind, values)), form.to_string()))
        .collect()
}

fn stored(column: &ArrayRef, row: usize) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    match column.data_type() {
        _ if column.is_null(row) => "<null>".into(),
        DataType::Boolean => column.as_boolean().value(row).to_string(),
        DataType::Utf8 => column.as_string::<i32>().value(row).into(),
        DataType::LargeBinary => hex(column.as_binary::<i64>().value(row)),
        DataType::List(_) => {
            let elements = column.as_list::<i32>().value(row);
            format!("[{}]", (0..elements.len()).map(|at| stored(&elements, at)).collect::<Vec<_>>().join(";"))
        }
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
    let mut lines = Vec::<String>::new();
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
async fn check(cases: &[Filled]) {
    let each = |statement: &dyn Fn(&str, &Filled) -> String| {
        cases.iter().enumerate().map(|(index, case)| statement(&format!("t{index}"), case)).collect::<String>()
    };
    let (server, scratch) = copied(&format!(
        "{RANDOM_VALUES} CREATE TYPE mood AS ENUM ('calm', 'NULL', 'a \"b\", {{c}}'); CREATE TYPE pair AS (a int, b text);
         CREATE DOMAIN amount AS numeric(6,2); CREATE DOMAIN price AS amount; {}
         ALTER ROLE postgres SET DateStyle = 'German'; ALTER ROLE postgres SET extra_float_digits = -3;
         ALTER ROLE postgres SET bytea_output = 'escape'; ALTER ROLE postgres SET TimeZone = 'Asia/Kolkata';
         ALTER ROLE postgres SET IntervalStyle = 'iso_8601';",
        each(&|table, (kind, rows, _)| {
            format!(
                "CREATE TABLE {table} (id int GENERATED ALWAYS AS IDENTITY (START 1000), v {kind});
                 ALTER TABLE {table} REPLICA IDENTITY FULL; INSERT INTO {table} (v) VALUES (NULL); INSERT INTO {table} (v) {rows};"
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
    check(&listed(DECODED)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn values_are_exact_by_copy_and_by_the_text_log() {
    check(&listed(&[DECODED, AS_TEXT].concat())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn random_values_of_every_type_and_arrays_of_them_are_exact_by_copy_and_by_both_logs() {
    let form = |kind: &str| [DECODED, AS_TEXT].concat().iter().find(|case| case.0 == kind).map_or(TEXT, |case| case.2);
    let scalar = |(kind, value): &(&str, &str)| {
        (kind.to_string(), format!("SELECT ({value})::{kind} FROM generate_series(1, 60)"), form(kind).to_owned())
    };
    let array = |(kind, value): &(&str, &str)| {
        let elements =
            format!("SELECT CASE WHEN random() < 0.85 THEN ({value})::{kind} END FROM generate_series(1, n % 5)");
        let element = format!("CASE num_nulls(v) WHEN 1 THEN '<null>' ELSE ({})::text END", form(kind));
        let each = format!("SELECT {element} FROM (SELECT v[i] AS v, i FROM generate_subscripts(v, 1) i) e ORDER BY i");
        let rows = format!("SELECT ARRAY({elements}) FROM generate_series(1, 40) n");
        (format!("{kind}[]"), rows, format!("'[' || array_to_string(ARRAY({each}), ';') || ']'"))
    };
    let is_decoded = |(kind, _): &&(&str, &str)| DECODED.iter().any(|case| case.0 == *kind);
    check(&RANDOM.iter().filter(is_decoded).map(scalar).collect::<Vec<_>>()).await;
    check(&RANDOM.iter().map(scalar).chain(RANDOM.iter().map(array)).collect::<Vec<_>>()).await;
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn an_array_that_is_no_list_is_a_dead_letter_unless_it_is_stored_as_a_string() {
    let rows = |first: u32| {
        format!(
            "INSERT INTO t SELECT {first} + n, a::int[], b::numeric(4,1)[] FROM (VALUES
                (0, '{{{{1,2}},{{3,4}}}}', '{{1.5,NaN}}'), (1, '{{NULL}}', '{{}}'), (2, '[0:1]={{5,6}}', NULL)) v (n, a, b);"
        )
    };
    let (server, scratch) =
        copied(&format!("CREATE TABLE t (id int PRIMARY KEY, a int[], b numeric(4,1)[]); {}", rows(1)));
    by_log(&server, &scratch, &rows(4));
    assert_eq!(scratch.lines("t", "id a b"), ["1 - -", "2 [null] []", "3 - -", "4 - -", "5 [null] []", "6 - -"]);
    let letters = ["a [0:1]={5,6}", "a {{1,2},{3,4}}", "b {1.5,NaN}"];
    assert_eq!(scratch.lines("shop_dead_letters", "column_name value"), letters.map(|letter| [letter; 2]).concat());
    assert!(scratch.frazil(&["scan", "lake", "t", "--format", "csv"]).ok().stdout.contains("2,[null],[]\n"));

    scratch
        .once(&server.url(), &["--set", "defaults.type_map={list: string}"])
        .ok()
        .logged("its `type_map` has changed");
    server.assert_mirrored(&scratch, &["t"]);
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn a_database_that_is_not_in_utf8_arrives_in_utf8() {
    let server = Server::start();
    for (encoding, bad) in [("LATIN1", None), ("SQL_ASCII", Some("caf\\xe9"))] {
        let (scratch, name) = (Scratch::new(), encoding.to_lowercase());
        server.run(&format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"));
        let run = |sql: &str| {
            server.sql(sql, &name).unwrap();
            scratch.once(&server.url().replace("shop", &name), &[]).ok()
        };
        run(
            r#"CREATE TABLE "größe" (id int PRIMARY KEY, "maß" text); INSERT INTO "größe" VALUES (1, 'süß'), (2, E'caf\xe9')"#,
        );
        assert!(!run(r#"INSERT INTO "größe" SELECT id + 2, "maß" FROM "größe""#).stderr.contains("copying"));
        let odd = if bad.is_some() { "-" } else { "café" };
        assert_eq!(
            scratch.lines("größe", "id maß"),
            ["1 süß".into(), format!("2 {odd}"), "3 süß".into(), format!("4 {odd}")]
        );
        if let Some(bad) = bad {
            assert_eq!(scratch.lines("sql_ascii_dead_letters", "value"), [bad; 2]);
        }
    }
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
fn such_a_value_in_a_key_stops_its_table_until_its_row_is_gone() {
    let (server, scratch) = copied("CREATE TABLE t (day date PRIMARY KEY); INSERT INTO t VALUES ('9999-12-31');");
    server.run("INSERT INTO t VALUES ('infinity')");
    scratch.once(&server.url(), &[]).fails(1, "a key is never replaced", "correct or delete that row");
    server.run("DELETE FROM t WHERE day = 'infinity'");
    scratch.once(&server.url(), &[]).ok();
    server.assert_mirrored(&scratch, &["t"]);
}
