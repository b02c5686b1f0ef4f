"""The lease in PostgreSQL: founding a cluster, standing by, taking over, and commits that only the holder can make.

The table `lease` has one row. `epoch` and `holder` change together, at a takeover. `session` names the holder's
one connection that may commit, and `receipt` its last commit, by which it finds out after a broken connection
whether that commit took effect.
"""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import msgspec

from obsray.base import ids, versions
from obsray.base.layout import HeadInfo
from obsray.runtime.gcs.database import FORMAT, Sql
from obsray.runtime.gcs.lease_watch import LeaseWatch
from obsray.runtime.gcs.postgres import Postgres
from obsray.runtime.gcs.succession import Charter, Replaced, Succession

T = TypeVar("T")

_FIRST_LEASES = 3
"""A head that has just won the lease gets this many times as long for its first renewal, since it has to start."""
_CREATION_LOCK = 0x6F6273726179
_PRESENT = "seen > clock_timestamp() - interval '5s'"
_TABLES = {
    "records": "kind TEXT, key TEXT, value BYTEA, rowid BIGSERIAL, PRIMARY KEY (kind, key)",
    "kv": "namespace TEXT, key BYTEA, value BYTEA, PRIMARY KEY (namespace, key)",
    "outbox": "writer TEXT, event BYTEA, rowid BIGSERIAL PRIMARY KEY",
    "writers": "writer_id TEXT PRIMARY KEY, writer BYTEA, node_id TEXT",
    "events": "writer_id TEXT, number BIGINT, event BYTEA, PRIMARY KEY (writer_id, number)",
    "standbys": "node_id TEXT PRIMARY KEY, address TEXT, seen TIMESTAMPTZ, noticed BOOLEAN",
    "lease": "holder TEXT PRIMARY KEY, format INT, charter BYTEA, epoch BIGINT, head BYTEA, state TEXT, "
    "seconds FLOAT8, beat BIGINT, renewed TIMESTAMPTZ, session TEXT, receipt TEXT",
}


class Lease(NamedTuple):
    charter: Charter
    head: HeadInfo
    state: Literal["held", "released", "ended"]
    seconds: float
    beat: int
    age: float
    """The seconds since its last renewal."""


def read(server: Postgres) -> Lease | None:
    """`None` if the database has never had a cluster."""

    def work() -> list[tuple[int, bytes, bytes, Literal["held", "released", "ended"], float, int, float]]:
        if server.run("SELECT to_regclass('{prefix}lease') IS NULL")[0][0]:
            return []
        return server.run(
            "SELECT format, charter, head, state, seconds, beat, "
            "extract(epoch FROM clock_timestamp() - renewed)::float8 FROM {prefix}lease"
        )

    for found, charter, head, state, seconds, beat, age in server.do(work):
        if found != FORMAT:
            raise ValueError(f"{server.place} has format {found}, and this obsray reads format {FORMAT}")
        decoded = msgspec.json.decode(charter, type=Charter), msgspec.json.decode(head, type=HeadInfo)
        return Lease(*decoded, state, seconds, beat, age)
    return None


def found(server: Postgres, charter: Charter, head: HeadInfo, seconds: float) -> bool:
    """Begin a cluster, in place of one that has ended. False if another head was quicker."""

    def work() -> bool:
        with server.transaction():
            server.run("SELECT pg_advisory_xact_lock(?)::text", _CREATION_LOCK)
            for name, columns in _TABLES.items():
                server.run(f"CREATE TABLE IF NOT EXISTS {{prefix}}{name} ({columns})")
            if server.run("SELECT 1 FROM {prefix}lease WHERE state <> 'ended'"):
                return False
            for name in _TABLES:
                server.run(f"DELETE FROM {{prefix}}{name}")
            server.run(
                "INSERT INTO {prefix}lease VALUES (?, ?, ?, ?, ?, 'held', ?, 0, clock_timestamp(), '', '')",
                head.node_id, FORMAT, msgspec.json.encode(charter), head.epoch, msgspec.json.encode(head),
                seconds * _FIRST_LEASES,
            )  # fmt: skip
        return True

    return server.do(work)


def has_standby(server: Postgres) -> bool:
    return bool(server.do(lambda: server.run(f"SELECT 1 FROM {{prefix}}standbys WHERE {_PRESENT}")))


def withdraw(server: Postgres, node_id: str) -> None:
    """A head has stopped: it no longer stands by, and its lease is free at once."""

    def work() -> None:
        server.run("DELETE FROM {prefix}standbys WHERE node_id = ?", node_id)
        server.end_connections_of(node_id)
        server.run("UPDATE {prefix}lease SET state = 'released' WHERE holder = ? AND state = 'held'", node_id)

    server.do(work)


class Candidate:
    """A head that waits for the lease."""

    def __init__(self, server: Postgres, head: HeadInfo, seconds: float) -> None:
        self._server, self._head, self._seconds = server, head, seconds
        self._watch = LeaseWatch()
        self._failures = server.failures
        self._last = Succession(head.epoch, "LEASE_EXPIRED", time.time_ns())

    def announce(self) -> bool:
        """Whether the holder has noticed this standby, and so was alive after it came."""
        statement = (
            "INSERT INTO {prefix}standbys VALUES (?, ?, clock_timestamp(), false) "
            "ON CONFLICT (node_id) DO UPDATE SET seen = excluded.seen RETURNING noticed"
        )

        def work() -> bool:
            with self._server.transaction():
                self._server.run("SET LOCAL synchronous_commit = off")
                return bool(self._server.run(statement, self._head.node_id, self._head.address)[0][0])

        return self._server.do(work)

    def try_to_take(self, lease: Lease) -> Succession | None:
        """Call it with each reading of the lease."""
        server, holder = self._server, lease.head
        if holder.node_id == self._head.node_id:  # The answer to an earlier try was lost.
            return msgspec.structs.replace(self._last, epoch=holder.epoch)
        if server.failures != self._failures:
            self._failures = server.failures
            self._watch.lost_sight()
        expired = self._watch.has_run_out((holder.node_id, lease.beat), lease.seconds, time.monotonic())
        if not expired and lease.state == "held":
            return None
        head = msgspec.structs.replace(self._head, epoch=holder.epoch + 1)
        charter = msgspec.structs.replace(
            lease.charter, obsray_version=versions.OBSRAY, python_version=versions.PYTHON
        )
        self._last = Succession(
            head.epoch,
            "LEASE_EXPIRED" if lease.state == "held" else "HANDED_OVER",
            time.time_ns() - int(lease.age * 1e9),
            holder,
        )

        def work() -> bool:
            if server.failures != self._failures:
                return False
            server.end_connections_of(holder.node_id)
            with server.transaction():
                taken = server.run(
                    "UPDATE {prefix}lease SET holder = ?, epoch = ?, head = ?, state = 'held', seconds = ?, "
                    "charter = ?, session = '', renewed = clock_timestamp() "
                    "WHERE holder = ? AND beat = ? AND state <> 'ended' RETURNING 1",
                    head.node_id, head.epoch, msgspec.json.encode(head), self._seconds * _FIRST_LEASES,
                    msgspec.json.encode(charter), holder.node_id, lease.beat,
                )  # fmt: skip
                if taken:
                    server.run("DELETE FROM {prefix}standbys WHERE node_id = ?", head.node_id)
            return bool(taken)

        return self._last if server.do(work) else None


class Leased:
    """The `Database` of the head that holds the lease. Each commit raises `Replaced` once another head has it."""

    def __init__(self, server: Postgres, head: HeadInfo, seconds: float) -> None:
        self.server = server
        self.seconds = seconds
        self.sure_until = 0.0
        """No other head can hold the lease before this time of the monotonic clock."""
        self._head = head
        self._session = self._receipt = ""
        server.on_connect = self._open_session

    def read(self, work: Callable[[Sql], T]) -> T:
        return self.server.do(lambda: work(self.server))

    def write(self, work: Callable[[Sql], T], durable: bool = True) -> T:
        server, receipt = self.server, ids.random_id()
        results: list[T] = []

        def attempt() -> T:
            if self._receipt != receipt:
                began = time.monotonic()
                with server.transaction():
                    if not durable:
                        server.run("SET LOCAL synchronous_commit = off")
                    if not server.run(
                        "UPDATE {prefix}lease SET beat = beat + 1, receipt = ?, renewed = clock_timestamp() "
                        "WHERE epoch = ? AND session = ? RETURNING 1",
                        receipt, self._head.epoch, self._session,
                    ):  # fmt: skip
                        raise Replaced
                    results.append(work(server))
                self.sure_until = began + self.seconds
            return results[-1]

        return server.do(attempt)

    def renew(self) -> tuple[list[str], list[str]]:
        """Returns the addresses of the heads that stand by, and of those among them that are new."""

        def work(sql: Sql) -> tuple[list[str], list[str]]:
            sql.run("UPDATE {prefix}lease SET seconds = ? WHERE seconds <> ?", self.seconds, self.seconds)
            sql.run("DELETE FROM {prefix}standbys WHERE seen < clock_timestamp() - interval '1h'")
            new = sql.run("UPDATE {prefix}standbys SET noticed = true WHERE NOT noticed RETURNING address")
            present = sql.run(f"SELECT DISTINCT address FROM {{prefix}}standbys WHERE {_PRESENT} ORDER BY 1")
            return [address for (address,) in present], [address for (address,) in new]

        return self.write(work, durable=False)

    def end_cluster(self) -> None:
        self.write(lambda sql: sql.run("UPDATE {prefix}lease SET state = 'ended'"))

    def close(self) -> None:
        self.server.close()

    def _open_session(self) -> None:
        """From here on, nothing that is still on its way over an earlier connection can commit."""
        head, self._session = self._head, ids.random_id()
        self.server.end_connections_of(head.node_id)
        rows = self.server.run(
            "UPDATE {prefix}lease SET session = ?, beat = beat + 1 WHERE epoch = ? AND holder = ? RETURNING receipt",
            self._session, head.epoch, head.node_id,
        )  # fmt: skip
        if not rows:
            raise Replaced
        self._receipt = rows[0][0]
