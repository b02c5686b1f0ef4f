"""The GCS's tables in SQLite, and its events, which are committed with the changes that they report.

Format 1 (`PRAGMA user_version`): `records` holds MessagePack arrays by table and key; `kv` holds users'
data; `outbox` holds events from their commit until they are in the journal.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from obsray.telemetry.journal import FRAME, Journal, framed
from obsray.telemetry.records import EventRecord
from obsray.wire.messages import control
from obsray.wire.messages.base import Message

T = TypeVar("T")
KvRequest = control.KvPut | control.KvGet | control.KvDelete | control.KvKeys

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


class Storage:
    """`journal` is for these events alone, so that each one's id is known before it is written."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self._journal = journal
        self._events: list[EventRecord] = []
        self._changes: dict[tuple[str, str], object | None] = {}
        self._count = 0
        self._db = sqlite3.connect(path)
        # What is committed must outlive this process. If the machine goes, the cluster has gone too.
        self._db.executescript(
            "PRAGMA synchronous = OFF; PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL"
        )
        found = self._db.execute("PRAGMA user_version").fetchone()[0]
        if found == 0:
            self._db.executescript(_SCHEMA)
        elif found != FORMAT:
            raise RuntimeError(f"{path} has format {found}, and this obsray reads format {FORMAT}")
        with contextlib.suppress(OSError), open(f"{path}-wal", "r+b") as log:
            os.posix_fallocate(log.fileno(), 0, _LOG_BYTES)  # SQLite takes zeros for the log's end.
        self._replay_outbox()

    def load(self, table: str, kind: type[T]) -> Iterator[T]:
        for (value,) in self._db.execute("SELECT value FROM records WHERE kind = ? ORDER BY rowid", (table,)):
            yield msgspec.msgpack.decode(value, type=kind)

    def save(self, table: str, key: str, value: object) -> None:
        """What is stored is the value as it stands at `commit`."""
        self._changes[table, key] = value

    def forget(self, table: str, key: str) -> None:
        self._changes[table, key] = None

    def record(self, event: EventRecord) -> str:
        self._events.append(event)
        self._count += 1
        return f"{self._journal.writer.id}:{self._count}"

    def commit(self) -> None:
        """If this raises, as on a full disk, the changes and events are kept for the next try."""
        if not (self._changes or self._events):
            return
        with self._db as db:
            for key, value in self._changes.items():
                if value is None:
                    db.execute("DELETE FROM records WHERE kind = ? AND key = ?", key)
                else:
                    db.execute("REPLACE INTO records VALUES (?, ?, ?)", (*key, msgspec.msgpack.encode(value)))
            db.execute("DELETE FROM outbox")
            writer = self._journal.writer.id
            db.executemany(
                "INSERT INTO outbox VALUES (?, ?)", [(writer, framed(event)) for event in self._events]
            )
        self._changes.clear()
        if self.journal_events():
            with self._db as db:
                db.execute("DELETE FROM outbox")

    def journal_events(self) -> bool:
        events, self._events = self._events, []
        for event in events:
            self._journal.append(event)
        return bool(events)

    def key_values(self, request: KvRequest) -> Message:
        where = (request.namespace, request.prefix if isinstance(request, control.KvKeys) else request.key)
        exact, prefixed = "namespace = ?1 AND key = ?2", "namespace = ?1 AND substr(key, 1, length(?2)) = ?2"
        with self._db as db:
            if isinstance(request, control.KvGet):
                row = db.execute(f"SELECT value FROM kv WHERE {exact}", where).fetchone()
                return control.Blob(row[0] if row else None)
            by_prefix = isinstance(request, control.KvKeys) or getattr(request, "by_prefix", False)
            condition = prefixed if by_prefix else exact
            keys = [key for (key,) in db.execute(f"SELECT key FROM kv WHERE {condition}", where)]
            if isinstance(request, control.KvPut):
                if request.overwrite or not keys:
                    db.execute("REPLACE INTO kv VALUES (?, ?, ?)", (*where, request.value))
                return control.Flag(bool(keys))
            if isinstance(request, control.KvDelete):
                db.execute(f"DELETE FROM kv WHERE {condition}", where)
            return control.Keys(keys)

    def close(self) -> None:
        self._db.close()
        self._journal.close()

    def _replay_outbox(self) -> None:
        """Journal what the last GCS committed and did not live to write."""
        for writer, data in self._db.execute("SELECT writer, event FROM outbox ORDER BY rowid").fetchall():
            if not any(data in _content(path) for path in self._journal.folder.glob(f"{writer}.*.seg")):
                self.record(msgspec.msgpack.decode(data[FRAME.size :], type=EventRecord))
        self.commit()


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
