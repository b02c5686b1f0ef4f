"""What the GCS needs of a database, and SQLite, which is the default. `postgres.py` has the other.

Both run the same SQL, in which `?` is a parameter and `{prefix}` begins the name of each table.

Format 1: `records` holds MessagePack arrays by table and key; `kv` holds users' data; `outbox` holds events from
their commit until they are in the journal. SQLite keeps the format's number in `PRAGMA user_version`.
"""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

FORMAT = 1
_LOG_BYTES = 8 << 20
"""Twice what SQLite lets its log reach, so a full disk leaves room for some hundreds of commits."""
_SCHEMA = f"""
BEGIN;
CREATE TABLE records (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
CREATE TABLE kv (namespace TEXT, key BLOB, value BLOB, PRIMARY KEY (namespace, key));
CREATE TABLE outbox (writer TEXT, event BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class NotWritten(Exception):
    """The database did not take a change, because the disk is full or a value is too large, say."""


class Sql(Protocol):
    def run(self, statement: str, *values: object) -> list[Any]:
        """Returns the rows."""

    def run_for_each(self, statement: str, rows: Sequence[Sequence[object]]) -> None: ...


class Database(Protocol):
    """One thread uses it. `work` may be called again after a failure, so it changes nothing but the database."""

    def read(self, work: Callable[[Sql], T]) -> T: ...

    def write(self, work: Callable[[Sql], T], durable: bool = True) -> T:
        """One transaction, which takes effect once. Unless it is `durable`, a loss of power may undo it."""

    def close(self) -> None: ...


class Sqlite:
    """A file on the head's disk. Its lock keeps out every other GCS, so it needs no lease."""

    def __init__(self, path: Path, synced: bool = False) -> None:
        """Unless it is `synced`, what is committed outlives this process but not the machine."""
        self._synced = synced
        self._db = sqlite3.connect(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._db.close)
            self._sync(synced)
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL")
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
            if found == 0:
                self._db.executescript(_SCHEMA)
            elif found != FORMAT:
                raise RuntimeError(f"{path} has format {found}, and this obsray reads format {FORMAT}")
            on_failure.pop_all()
        with contextlib.suppress(OSError), open(f"{path}-wal", "r+b") as log:
            os.posix_fallocate(log.fileno(), 0, _LOG_BYTES)  # SQLite takes zeros for the log's end.

    def read(self, work: Callable[[Sql], T]) -> T:
        return work(self)

    def write(self, work: Callable[[Sql], T], durable: bool = True) -> T:
        try:
            if self._synced:
                self._sync(durable)
            with self._db:
                return work(self)
        except (sqlite3.OperationalError, sqlite3.DataError, OverflowError) as error:
            raise NotWritten(str(error)) from None

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._db.execute(statement.format(prefix=""), values).fetchall()

    def run_for_each(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._db.executemany(statement.format(prefix=""), rows)

    def close(self) -> None:
        self._db.close()

    def _sync(self, each_commit: bool) -> None:
        """NORMAL still syncs at checkpoints, without which a loss of power could damage the file."""
        self._db.execute(
            f"PRAGMA synchronous = {'FULL' if each_commit else 'NORMAL' if self._synced else 'OFF'}"
        )
