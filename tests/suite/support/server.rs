//! A PostgreSQL of a test's own, on a free loopback port.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use super::{Scratch, tool};

const NOBODY: u32 = 65_534;

pub struct Server {
    folder: Scratch,
    pub port: u16,
    /// Postgres refuses to run as root.
    runs_as: Option<u32>,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With these lines in its configuration.
    pub fn start_with(settings: &[&str]) -> Self {
        let folder = Scratch::new();
        let runs_as = (fs::metadata(folder.path("")).unwrap().uid() == 0).then_some(NOBODY);
        std::os::unix::fs::chown(folder.path(""), runs_as, runs_as).unwrap();
        let mut server = Self { folder, port: 0, runs_as };
        let options = ["--auth=trust", "--no-sync", "--username=postgres", "--encoding=UTF8", "--locale=C"];
        assert!(server.control("initdb", &options), "initdb failed");
        server.configure(&[
            "listen_addresses = '127.0.0.1'",
            "unix_socket_directories = ''",
            "wal_level = logical",
            "fsync = off",
        ]);
        server.configure(settings);
        // Another test may take the port between our choosing it and the server binding it.
        let has_started = (0..5).any(|_| {
            server.port = free_port();
            server.configure(&[&format!("port = {}", server.port)]);
            server.control("pg_ctl", &["--log=log", "start"])
        });
        assert!(has_started, "{}", fs::read_to_string(server.folder.path("log")).unwrap());
        server.sql("CREATE DATABASE shop", "postgres").unwrap();
        server
    }

    pub fn configure(&self, settings: &[&str]) {
        self.folder.append("data/postgresql.conf", &(settings.join("\n") + "\n"));
    }

    /// Puts a file in the data folder, for the server alone to read.
    pub fn put(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.path("data").join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(path, self.runs_as, self.runs_as).unwrap();
    }

    /// Has every role but `postgres` log in by these lines of pg_hba.conf.
    pub fn require_login(&self, rules: &str) {
        self.put("pg_hba.conf", format!("host all postgres 127.0.0.1/32 trust\n{rules}\n"));
        self.restart("fast");
    }

    fn control(&self, program: &str, arguments: &[&str]) -> bool {
        let mut command = Command::new(tool("FRAZIL_TEST_POSTGRES").join(program));
        if let Some(id) = self.runs_as {
            command.uid(id).gid(id);
        }
        command.current_dir(self.folder.path("")).arg("--pgdata=data").args(arguments).stdout(Stdio::null());
        command.status().unwrap().success()
    }

    /// Fails if a shutdown is held up for long.
    pub fn stop(&self, mode: &str) {
        assert!(self.control("pg_ctl", &["--mode", mode, "--timeout=40", "stop"]), "the server did not shut down");
    }

    pub fn resume(&self) {
        assert!(self.control("pg_ctl", &["--log=log", "start"]));
    }

    /// Stops the server, replaces the folder `to` with a copy of `from`, and starts it. Its own folder is `data`.
    pub fn copy_cold(&self, from: &str, to: &str) {
        self.stop("fast");
        let _ = fs::remove_dir_all(self.folder.path(to));
        assert!(
            Command::new("cp")
                .arg("-a")
                .args([from, to].map(|name| self.folder.path(name)))
                .status()
                .unwrap()
                .success()
        );
        self.resume();
    }

    pub fn restart(&self, mode: &str) {
        self.stop(mode);
        self.resume();
    }

    pub fn url(&self) -> String {
        self.url_as("postgres")
    }

    pub fn url_as(&self, login: &str) -> String {
        format!("postgres://{login}@127.0.0.1:{}/shop", self.port)
    }

    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new(tool("FRAZIL_TEST_POSTGRES").join(program));
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        command
            .env("PGDATABASE", "shop")
            .env("PGCLIENTENCODING", "UTF8")
            .env("PGTZ", "UTC")
            .env("PGSSLMODE", "disable");
        command
    }

    fn psql(&self, database: &str) -> Child {
        let mut psql = self.client("psql");
        psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", database]);
        psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn sql(&self, script: &str, database: &str) -> Result<String, String> {
        let mut psql = self.psql(database);
        let mut input = psql.stdin.take().unwrap();
        let output = std::thread::scope(|threads| {
            threads.spawn(move || input.write_all(script.as_bytes()));
            psql.wait_with_output().unwrap()
        });
        let text = |bytes| String::from_utf8(bytes).unwrap().trim_end_matches('\n').to_owned();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// Runs a script in `shop`, each statement in a transaction of its own unless it says otherwise.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.sql(script, "shop").unwrap()
    }

    /// Runs a script in a session that stays open.
    pub fn begin(&self, script: &str) -> Session {
        let mut psql = self.psql("shop");
        writeln!(psql.stdin.as_mut().unwrap(), "{script}\n\\echo done").unwrap();
        let mut lines = BufReader::new(psql.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "done"), "the script failed");
        Session(psql)
    }

    /// How many rows are in only one of the source and the lake. Postgres reads our scan, and does the comparing.
    #[track_caller]
    pub fn differences(&self, scratch: &Scratch, table: &str) -> u64 {
        let lines = scratch.frazil(&["scan", "lake", table, "--format", "jsonl"]).ok().stdout.replace('\\', "\\\\");
        let ours = format!("SELECT json_populate_record(NULL::{table}, line)::text FROM scanned");
        let theirs = format!("SELECT whole::text FROM ONLY {table} whole");
        let count = self.run(&format!(
            "CREATE TEMP TABLE scanned (line json);\nCOPY scanned FROM STDIN;\n{lines}\\.\n\
             WITH ours AS MATERIALIZED ({ours}), theirs AS MATERIALIZED ({theirs})
             SELECT count(*) FROM ((TABLE ours EXCEPT ALL TABLE theirs) UNION ALL (TABLE theirs EXCEPT ALL TABLE ours)) d"
        ));
        count.parse().unwrap()
    }

    #[track_caller]
    pub fn assert_mirrored(&self, scratch: &Scratch, tables: &[&str]) {
        for table in tables {
            assert_eq!(self.differences(scratch, table), 0, "{table} differs from its source");
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.control("pg_ctl", &["--mode=immediate", "stop"]);
    }
}

pub struct Session(Child);

impl Session {
    pub fn finish(mut self, script: &str) {
        writeln!(self.0.stdin.take().unwrap(), "{script}").unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}
