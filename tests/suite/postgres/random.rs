//! Random DDL among random DML, with restarts and kills. `FRAZIL_TEST_SEEDS=0..50` runs other seeds.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{NOISE, copied};
use crate::support::seeds;

/// Keyed, without a key, and partitioned.
const TABLES: [&str; 3] = ["t", "bag", "p"];
const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// A type, a volatile value of it, a constant, and a wider type.
const TYPES: [(&str, &str, &str, usize); 7] = [
    ("int", "floor(random() * 9)", "7", 1),
    ("bigint", "floor(random() * 1e6)", "8", 3),
    ("varchar(40)", "md5(random()::text)", "'it''s'", 3),
    ("text", "CASE WHEN random() < 0.3 THEN noise(100) ELSE 'short' END", "''", 3),
    ("numeric(9,2)", "round(random()::numeric * 99, 2)", "1.5", 5),
    ("numeric(20,2)", "round(random()::numeric * 99, 2)", "-2", 3),
    ("int[]", "ARRAY[floor(random() * 9), NULL]", "'{1,2}'", 3),
];

struct Script {
    random: StdRng,
    /// Each table's columns beside `id`, with the index of their type.
    columns: [Vec<(&'static str, usize)>; 3],
    next_id: u32,
    is_attached: bool,
}

impl Script {
    fn dml(&mut self, table: usize) -> String {
        let (name, random) = (TABLES[table], &mut self.random);
        let some = format!("id % 4 = {}", random.random_range(0..4));
        self.next_id += 3;
        match (random.random_range(0..40), self.columns[table].choose(random)) {
            (0, _) => format!("TRUNCATE {name};"),
            (1..5, _) => format!("DELETE FROM {name} WHERE {some} AND id % 3 = 0;"),
            (5..9, _) if table != 1 => format!("UPDATE {name} SET id = -id WHERE {some} AND id > 0;"),
            (9..24, Some((column, kind))) => format!("UPDATE {name} SET {column} = {} WHERE {some};", TYPES[*kind].1),
            _ => {
                let given: Vec<_> = self.columns[table].iter().filter(|_| random.random_bool(0.8)).collect();
                let names: String = given.iter().map(|(column, _)| format!(", {column}")).collect();
                let values: String = given.iter().map(|(_, kind)| format!(", {}", TYPES[*kind].1)).collect();
                let id = if table == 1 { "n % 5" } else { "n" };
                format!(
                    "INSERT INTO {name} (id{names}) SELECT {id}{values} FROM generate_series({0}, {0} + 2) n;",
                    self.next_id
                )
            }
        }
    }

    fn ddl(&mut self, table: usize) -> String {
        let (name, random, columns) = (TABLES[table], &mut self.random, &mut self.columns[table]);
        let free: Vec<_> = NAMES.into_iter().filter(|name| columns.iter().all(|(taken, _)| taken != name)).collect();
        let at = (!columns.is_empty()).then(|| random.random_range(0..columns.len()));
        let alter = |clause: String| format!("ALTER TABLE {name} {clause};");
        match (random.random_range(0..24), at, free.choose(random).copied()) {
            (0..4, Some(at), _) => alter(format!("DROP {}", columns.remove(at).0)),
            (4..8, Some(at), Some(new)) => {
                alter(format!("RENAME {} TO {new}", std::mem::replace(&mut columns[at].0, new)))
            }
            (8..10, Some(at), _) => {
                let (column, kind) = columns.remove(at);
                columns.push((column, kind));
                alter(format!("DROP {column}")) + &alter(format!("ADD {column} {}", TYPES[kind].0))
            }
            (10..12, Some(at), _) => {
                columns[at].1 = TYPES[columns[at].1].3;
                alter(format!("ALTER {0} DROP DEFAULT, ALTER {0} TYPE {1}", columns[at].0, TYPES[columns[at].1].0))
            }
            (12, Some(at), _) => {
                let (kind, value, ..) = TYPES[columns[at].1];
                alter(format!("ALTER {} TYPE {kind} USING {value}", columns[at].0))
            }
            (13, ..) if table == 0 => match random.random_range(0..3) {
                0 => alter("DROP CONSTRAINT key, ADD CONSTRAINT key PRIMARY KEY (id)".into()),
                _ => alter(format!("REPLICA IDENTITY {}", ["FULL", "DEFAULT"].choose(random).unwrap())),
            },
            (13, ..) if table == 1 => {
                "CREATE TABLE new AS SELECT * FROM bag WHERE id > 0; ALTER TABLE new REPLICA IDENTITY FULL;
                DROP TABLE bag; ALTER TABLE new RENAME TO bag;"
                    .into()
            }
            (13, ..) => {
                self.is_attached = !self.is_attached;
                match self.is_attached {
                    true => {
                        "CREATE TABLE tiny PARTITION OF p FOR VALUES FROM (0) TO (1); INSERT INTO p (id) VALUES (0);"
                            .into()
                    }
                    false => "DROP TABLE tiny;".into(),
                }
            }
            (14, ..) => {
                format!("CLUSTER t USING key; ALTER TABLE {name} RENAME TO away; ALTER TABLE away RENAME TO {name};")
            }
            (choice, _, Some(new)) => {
                let kind = random.random_range(0..TYPES.len());
                columns.push((new, kind));
                let (kind, volatile, constant, _) = TYPES[kind];
                let default = if choice == 15 { volatile } else { ["NULL", constant][choice % 2] };
                alter(format!("ADD {new} {kind} DEFAULT {default}"))
            }
            _ => String::new(),
        }
    }

    /// Transactions of one to three statements. Also returns how many of those are DDL.
    fn transactions(&mut self, count: usize, pause: f64) -> (String, usize) {
        let (mut script, mut ddl) = (format!("SELECT setseed({});", self.random.random::<f32>()), 0);
        for _ in 0..count {
            script += "BEGIN;";
            for _ in 0..self.random.random_range(1..=3) {
                let (table, is_ddl) = (self.random.random_range(0..TABLES.len()), self.random.random_bool(0.2));
                script += &if is_ddl { self.ddl(table) } else { self.dml(table) };
                ddl += usize::from(is_ddl);
            }
            script += &format!("COMMIT; SELECT pg_sleep({pause});\n");
        }
        (script, ddl)
    }
}

#[test]
#[ignore = "needs PostgreSQL: use tests/run"]
fn the_lake_equals_the_source_after_random_ddl_among_random_dml_with_restarts() {
    for seed in seeds(0..2) {
        let (server, scratch) = copied(&format!(
            "{NOISE} CREATE TABLE t (id int CONSTRAINT key PRIMARY KEY); CREATE TABLE bag (id int); ALTER TABLE bag REPLICA IDENTITY FULL;
             CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF p FOR VALUES FROM (MINVALUE) TO (0);
             CREATE TABLE high PARTITION OF p FOR VALUES FROM (1) TO (MAXVALUE);"
        ));
        let mut script =
            Script { random: StdRng::seed_from_u64(seed), columns: Default::default(), next_id: 0, is_attached: false };
        let (mut statements, mut log) = (0, String::new());
        for round in 0..10 {
            // Every other seed moves between the encodings, and halfway to format 3.
            let deletes = if seed % 2 == 1 && round % 3 != 2 { "equality" } else { "position" };
            let version = if seed % 2 == 1 && round >= 5 { 3 } else { 2 };
            let options = ["--set", &format!("defaults={{deletes: {deletes}, format_version: {version}}}")];
            // By turns while it runs and while it does not.
            let running = (round % 2 == 0).then(|| scratch.follow(&server.url(), &options));
            let (sql, ddl) =
                if running.is_some() { script.transactions(20, 0.05) } else { script.transactions(10, 0.0) };
            eprintln!("seed {seed}, round {round}:\n{sql}");
            server.run(&sql);
            statements += ddl;
            if let Some(running) = running {
                running.signal(["KILL", "TERM"].choose(&mut script.random).unwrap());
                let ended = running.wait();
                assert!(ended.code.is_none_or(|code| code == 0), "{ended:#?}");
                log += &ended.stderr;
            }
            if round % 4 != 2 {
                log += &scratch.once(&server.url(), &options).ok().stderr;
                server.assert_mirrored(&scratch, &TABLES);
                let names = |table: &str| {
                    scratch.columns(table).split(' ').filter_map(|c| c.split(':').nth(1)).collect::<String>()
                };
                assert_eq!(
                    TABLES.map(names),
                    script.columns.clone().map(|c| format!("id{}", c.iter().map(|c| c.0).collect::<String>()))
                );
            }
        }
        // These would mean that the lake had gone wrong, and that a copy hid it.
        assert!(
            !log.contains("the lake lacks") && !log.contains("no earlier version") && !log.contains("NULL in its key"),
            "{log}"
        );
        let copies = log.matches(" is copied").count();
        eprintln!("seed {seed}: {statements} DDL statements, {copies} copies");
        assert!(copies * 2 < statements, "{log}");
    }
}
