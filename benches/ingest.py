"""Measures the copy, a backlog of changes and one huge transaction, each beside its baseline in the same run."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baselines import connect_duckdb, duckdb_copy_seconds, raw_socket_seconds
from server import Server, running

WORKLOAD = Path(__file__).parent / "workload"
BUDGET_MIB = 512
MAKE_RAW_SLOT = "SELECT pg_create_logical_replication_slot('raw', 'pgoutput')"
END_OF_LOG = "SELECT pg_current_wal_flush_lsn() - '0/0'"


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    anonymous_mib: float


def measure_process(command: list[str]) -> Run:
    """The whole process is timed: start-up, indexing, syncing and the commit."""
    peak_kib = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max(peak_kib, int(status.partition("RssAnon:")[2].partition("kB")[0] or 0))
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode != 0:
            log.seek(0)
            raise SystemExit(log.read().decode())
    return Run(seconds, ended[2].ru_utime + ended[2].ru_stime, peak_kib / 1024)


@dataclass(frozen=True)
class Pipeline:
    frazil: Path
    server: Server
    lake: Path

    def run_once(self, *arguments: str) -> Run:
        return self.measure("run", "--once", *arguments)

    def measure(self, verb: str, *arguments: str) -> Run:
        return measure_process([str(self.frazil), verb, self.server.url, str(self.lake), *arguments])

    def orders(self) -> Any:
        command = [str(self.frazil), "tables", str(self.lake), "public.orders", "--json"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def digest(self, snapshot_id: int | None = None) -> Any:
        """DuckDB's count and hash of the lake's rows."""
        at = "" if snapshot_id is None else f", snapshot_from_id = {snapshot_id}"
        return digest(self.server, f"iceberg_scan('{self.orders()['metadata_location']}'{at})")

    def check_equals_source(self) -> None:
        if self.digest() != digest(self.server, "source.public.orders"):
            raise SystemExit(f"{self.lake} differs from the source")


def digest(server: Server, table: str) -> Any:
    with connect_duckdb(server) as database:
        return database.execute(f"SELECT count(*), sum(hash(t)) FROM {table} t").fetchone()


def describe(runs: list[Run]) -> str:
    seconds = ", ".join(f"{run.seconds:.2f}" for run in runs)
    cpu = statistics.median(run.cpu_seconds for run in runs)
    return f"{seconds} s; {cpu:.1f} s of CPU; at most {max(run.anonymous_mib for run in runs):.0f} MiB anonymous"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def measure_copy(pipelines: list[Pipeline], scratch: Path, rows: int) -> None:
    baseline, runs = [], []
    for pipeline in pipelines:
        baseline.append(duckdb_copy_seconds(pipeline.server, scratch / "duckdb.parquet"))
        runs.append(pipeline.run_once())
        pipeline.check_equals_source()
    ours, theirs = statistics.median(run.seconds for run in runs), statistics.median(baseline)
    print(f"Copy of {rows:,} rows")
    print(f"  DuckDB      {rows / theirs:11,.0f} rows/s  ({', '.join(f'{s:.2f}' for s in baseline)} s)")
    print(f"  Frazil      {rows / ours:11,.0f} rows/s  ({describe(runs)})")
    print(f"  {ours / theirs:.2f} times DuckDB's time; the target of at most 2 is {verdict(ours <= 2 * theirs)}")


def measure_backlog(pipelines: list[Pipeline], transactions: int) -> None:
    server = pipelines[0].server
    count = "SELECT n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname = 'orders'"
    server.sql(MAKE_RAW_SLOT)
    before = int(server.sql(count))
    server.psql("-v", f"transactions={transactions}", "-f", str(WORKLOAD / "churn.sql"))
    server.sql("CHECKPOINT")
    changes = int(server.sql(count)) - before
    end_lsn = int(server.sql(END_OF_LOG))

    baseline, runs = [], []
    for pipeline in pipelines:
        baseline.append(raw_socket_seconds(server, "raw", "raw", end_lsn))
        runs.append(pipeline.run_once())
        pipeline.check_equals_source()
    server.sql("SELECT pg_drop_replication_slot('raw')")
    ours, theirs = statistics.median(run.seconds for run in runs), statistics.median(baseline)
    print(f"Backlog of {changes:,} changes")
    print(f"  raw socket  {changes / theirs:11,.0f} changes/s  ({', '.join(f'{s:.2f}' for s in baseline)} s)")
    print(f"  Frazil      {changes / ours:11,.0f} changes/s  ({describe(runs)})")
    print(f"  {theirs / ours:.2f} of the raw socket's rate; the target of 0.5 or more is {verdict(ours <= 2 * theirs)}")


def measure_transaction(pipeline: Pipeline) -> None:
    before, known = pipeline.digest(), len(pipeline.orders()["snapshots"])
    update = "WITH u AS (UPDATE orders SET quantity = quantity + 1 RETURNING 1) SELECT count(*) FROM u"
    pipeline.server.sql(MAKE_RAW_SLOT)
    rows = int(pipeline.server.sql(update))
    pipeline.server.sql("CHECKPOINT")
    baseline = raw_socket_seconds(pipeline.server, "raw", "raw", int(pipeline.server.sql(END_OF_LOG)))
    # With so short an interval, a checkpoint would be cut inside the transaction if one could be.
    run = pipeline.run_once("--set", "checkpoint.interval=100ms")
    pipeline.check_equals_source()
    states = [pipeline.digest(snapshot["snapshot_id"]) for snapshot in pipeline.orders()["snapshots"][known:]]
    if not set(states) <= {before, pipeline.digest()}:
        raise SystemExit("a snapshot shows a part of the transaction")
    print(f"One transaction of {rows:,} updates")
    print(f"  raw socket  {rows / baseline:11,.0f} changes/s  ({baseline:.2f} s)")
    print(f"  Frazil      {rows / run.seconds:11,.0f} changes/s  ({describe([run])})")
    print(f"  new snapshots: {len(states)}, none with a part of the transaction")
    share = run.anonymous_mib / BUDGET_MIB
    print(f"  {share:.2f} of the {BUDGET_MIB} MiB budget; the target of at most 1 is {verdict(share <= 1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frazil", type=Path, required=True, help="the binary")
    parser.add_argument("--postgres", type=Path, required=True, help="the folder of the server's programs")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--transactions", type=int, default=20_000, help="of about 100 changes each")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(prefix="frazil-bench-") as folder,
        running(options.postgres, Path(folder)) as server,
    ):
        print(f"PostgreSQL {server.sql('SHOW server_version')}, {os.cpu_count()} cores shared by server and client")
        server.psql("-v", f"rows={options.rows}", "-f", str(WORKLOAD / "load.sql"), "-c", "CHECKPOINT")
        server.sql("CREATE PUBLICATION raw FOR TABLE orders")
        pipelines = [Pipeline(options.frazil, server, Path(folder) / f"lake{n}") for n in range(options.rounds)]
        measure_copy(pipelines, Path(folder), options.rows)
        measure_backlog(pipelines, options.transactions)
        measure_transaction(pipelines[0])


if __name__ == "__main__":
    main()
