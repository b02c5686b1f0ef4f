"""The GCS's tables, and its events, which are committed with the changes that they report."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from obsray.runtime.gcs.database import Database, Sql
from obsray.runtime.gcs.kept_events import KeptEvents
from obsray.telemetry.journal import FRAME, Journal, framed
from obsray.telemetry.records import EventRecord
from obsray.wire.messages import control
from obsray.wire.messages.base import Message

T = TypeVar("T")
KvRequest = control.KvPut | control.KvGet | control.KvDelete | control.KvKeys

_EMPTY_OUTBOX = "DELETE FROM {prefix}outbox"


def load(database: Database, table: str, kind: type[T]) -> Iterator[T]:
    """In the order in which they were last saved."""
    query = "SELECT value FROM {prefix}records WHERE kind = ? ORDER BY rowid"
    for (value,) in database.read(lambda sql: sql.run(query, table)):
        yield msgspec.msgpack.decode(value, type=kind)


class Storage:
    """Gathers the changes and events of one step, and commits them together. Only the GCS's loop touches it.

    `journal` is for these events alone, so that each one's id is known before it is written. `earlier` are the
    journal folders of the heads that ran on this disk before.
    """

    def __init__(
        self,
        database: Database,
        journal: Journal,
        earlier: Iterable[Path] = (),
        kept: KeptEvents | None = None,
    ) -> None:
        self._database = database
        self._journal = journal
        self._kept = kept
        self._events: list[EventRecord] = []
        self._changes: dict[tuple[str, str], object | None] = {}
        self._count = 0
        self._replay_outbox({journal.folder, *earlier}, kept.restore() if kept else set())

    def load(self, table: str, kind: type[T]) -> Iterator[T]:
        return load(self._database, table, kind)

    def save(self, table: str, key: str, value: object) -> None:
        """What is stored is the value as it stands at `commit`."""
        self._changes[table, key] = value

    def forget(self, table: str, key: str) -> None:
        self._changes[table, key] = None

    def record(self, event: EventRecord) -> str:
        self._events.append(event)
        self._count += 1
        return f"{self._journal.writer.id}:{self._count}"

    def commit(self, durable: bool = True) -> None:
        """If this raises `NotWritten`, as on a full disk, the changes and events are kept for the next try."""
        if not (self._changes or self._events):
            return
        saved = [
            (*key, msgspec.msgpack.encode(value)) for key, value in self._changes.items() if value is not None
        ]
        events, writer = [framed(event) for event in self._events], self._journal.writer.id

        def write(sql: Sql) -> None:
            sql.run_for_each("DELETE FROM {prefix}records WHERE kind = ? AND key = ?", list(self._changes))
            sql.run_for_each("INSERT INTO {prefix}records (kind, key, value) VALUES (?, ?, ?)", saved)
            sql.run(_EMPTY_OUTBOX)
            sql.run_for_each(
                "INSERT INTO {prefix}outbox (writer, event) VALUES (?, ?)",
                [(writer, each) for each in events],
            )
            if self._kept is not None:
                self._kept.add(sql, self._count - len(events) + 1, events)

        self._database.write(write, durable)
        self._changes.clear()
        if self.journal_events():
            self._database.write(lambda sql: sql.run(_EMPTY_OUTBOX), durable=False)

    def journal_events(self) -> bool:
        events, self._events = self._events, []
        for event in events:
            self._journal.append(event)
        return bool(events)

    def key_values(self, request: KvRequest) -> Message:
        changes = isinstance(request, control.KvPut | control.KvDelete)
        work = partial(_key_values, request)
        return self._database.write(work) if changes else self._database.read(work)

    def close(self) -> None:
        self._database.close()
        self._journal.close()

    def _replay_outbox(self, folders: set[Path], restored: set[str]) -> None:
        """Journal what the last GCS committed and did not live to write."""
        rows = self._database.read(
            lambda sql: sql.run("SELECT writer, event FROM {prefix}outbox ORDER BY rowid")
        )
        written = {
            writer: [_content(path) for folder in folders for path in folder.glob(f"{writer}.*.seg")]
            for writer in {writer for writer, _ in rows} - restored
        }
        for writer, data in rows:
            if writer in written and not any(data in content for content in written[writer]):
                self.record(msgspec.msgpack.decode(data[FRAME.size :], type=EventRecord))
        self.commit()


def _key_values(request: KvRequest, sql: Sql) -> Message:
    key = request.prefix if isinstance(request, control.KvKeys) else request.key
    condition, values = "namespace = ? AND key = ?", [request.namespace, key]
    if isinstance(request, control.KvKeys) or (isinstance(request, control.KvDelete) and request.by_prefix):
        condition = "namespace = ? AND key >= ?"
        if stem := key.rstrip(b"\xff"):
            condition += " AND key < ?"
            values.append(stem[:-1] + bytes([stem[-1] + 1]))
    rows = f"FROM {{prefix}}kv WHERE {condition}"
    if isinstance(request, control.KvGet):
        return control.Blob(next((value for (value,) in sql.run(f"SELECT value {rows}", *values)), None))
    keys = [found for (found,) in sql.run(f"SELECT key {rows} ORDER BY key", *values)]
    if isinstance(request, control.KvPut):
        if request.overwrite or not keys:
            sql.run(
                "INSERT INTO {prefix}kv VALUES (?, ?, ?) "
                "ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value",
                *values,
                request.value,
            )
        return control.Flag(bool(keys))
    if isinstance(request, control.KvDelete) and keys:
        sql.run(f"DELETE {rows}", *values)
    return control.Keys(keys)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
