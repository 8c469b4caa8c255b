"""What Frazil is measured against, and the outside reader that checks its tables."""

import importlib.util
import socket
import struct
import time
from pathlib import Path

import duckdb
from server import Server

PAUSE_SECONDS = 0.002
# A copy-data message of 22 bytes whose kind is "keepalive". The log's end and the server's clock follow.
KEEPALIVE = b"d\x00\x00\x00\x16k"
KEEPALIVE_BYTES = 23


def duckdb_with_iceberg() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg", "postgres_scanner"):
        package = importlib.util.find_spec(f"duckdb_extension_{name}")
        if package is None or package.origin is None:
            raise SystemExit(f"DuckDB's {name} extension is not installed; use benches/run")
        database.load_extension(str(next(Path(package.origin).parent.rglob(f"{name}.duckdb_extension"))))
    database.execute("SET enable_progress_bar = false")
    return database


def connect_duckdb(server: Server) -> duckdb.DuckDBPyConnection:
    """A DuckDB that has the server attached as `source`."""
    database = duckdb_with_iceberg()
    database.execute(f"ATTACH '{server.url}' AS source (TYPE postgres, READ_ONLY)")
    return database


def duckdb_copy_seconds(server: Server, target: Path) -> float:
    """Postgres to zstd Parquet, with DuckDB's start-up excluded."""
    with connect_duckdb(server) as database:
        started = time.perf_counter()
        database.execute("COPY source.public.orders TO ? (FORMAT parquet, COMPRESSION zstd)", [str(target)])
        return time.perf_counter() - started


def raw_socket_seconds(server: Server, slot: str, publication: str, end_lsn: int) -> float:
    """Reads binary pgoutput up to `end_lsn` and throws it away, pausing between large reads.

    It acknowledges nothing, so the same slot can be read again.
    """
    started = time.perf_counter()
    with socket.create_connection(("127.0.0.1", server.port), timeout=600) as connection:
        startup = struct.pack("!I", 3 << 16) + b"user\0postgres\0database\0postgres\0replication\0database\0\0"
        connection.sendall(struct.pack("!I", len(startup) + 4) + startup)
        greeting = b""
        while not greeting.endswith(b"Z\x00\x00\x00\x05I"):
            greeting += connection.recv(4096)
        options = f"proto_version '1', publication_names '{publication}', binary 'true'"
        query = f"START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})\0".encode()
        connection.sendall(b"Q" + struct.pack("!I", len(query) + 4) + query)

        buffer = bytearray(4 << 20)
        tail = b""
        while size := connection.recv_into(buffer):
            tail = (tail + buffer[max(0, size - KEEPALIVE_BYTES) : size])[-KEEPALIVE_BYTES:]
            # The server sends a keepalive when it has nothing more to send.
            if tail.startswith(KEEPALIVE) and struct.unpack_from("!Q", tail, len(KEEPALIVE))[0] >= end_lsn:
                return time.perf_counter() - started
            time.sleep(PAUSE_SECONDS)
    raise SystemExit("the server ended the replication stream early")
