"""A second copy of the GCS's events, in a database that outlives the head's disk.

An event stays there for as long as the journal's file that has it. A successor on another disk writes the journal
again, with the same writer and the same numbers, so the history takes each event once.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from obsray.base.layout import ClusterFolder
from obsray.runtime.gcs.database import Database, Sql
from obsray.telemetry.journal import FRAME, HEADER, Journal
from obsray.telemetry.records import EventRecord, Writer

_EVERYTHING = (1 << 63) - 1


class KeptEvents:
    """Only the GCS's loop touches it."""

    def __init__(self, database: Database, folder: ClusterFolder, writer: Writer) -> None:
        self._database = database
        self._folder = folder
        self._writer = writer
        self._kept: dict[str, tuple[Path, int]] = {}
        """For each writer: the folder of its journal, and the first number that the database may still have."""

    def restore(self) -> set[str]:
        """Write again the journals that were on another disk. Returns their writers."""
        own, restored = self._writer, set()
        journals = self._folder.journals(own.node_id)
        listed = self._database.read(lambda sql: sql.run("SELECT writer, node_id FROM {prefix}writers"))
        for encoded, node_id in listed:
            writer = msgspec.json.decode(encoded, type=Writer)
            if not self._folder.node(node_id).is_dir():
                if not any(journals.glob(f"{writer.id}.*")):
                    self._write_again(writer, journals)
                self._hold(writer)
                restored.add(writer.id)
                node_id = own.node_id
            self._kept[writer.id] = (self._folder.journals(node_id), 0)
        self._hold(own)
        self._kept[own.id] = (journals, 0)
        return restored

    def add(self, sql: Sql, first: int, events: Sequence[bytes]) -> None:
        rows = [(self._writer.id, number, event) for number, event in enumerate(events, first)]
        sql.run_for_each("INSERT INTO {prefix}events VALUES (?, ?, ?)", rows)

    def trim(self) -> None:
        """Delete what the aggregator has taken out of the journals."""
        for writer_id, (journals, known) in list(self._kept.items()):
            first = _first_number(journals, writer_id)
            if first == _EVERYTHING and writer_id == self._writer.id:
                continue
            if first > known:
                self._delete(writer_id, first)
                self._kept[writer_id] = (journals, first)
            if first == _EVERYTHING:
                del self._kept[writer_id]

    def _write_again(self, writer: Writer, journals: Path) -> None:
        query = "SELECT number, event FROM {prefix}events WHERE writer_id = ? ORDER BY number"
        if rows := self._database.read(lambda sql: sql.run(query, writer.id)):
            with contextlib.closing(Journal(journals, writer, first=rows[0][0])) as journal:
                for _, data in rows:
                    journal.append(msgspec.msgpack.decode(data[FRAME.size :], type=EventRecord))

    def _hold(self, writer: Writer) -> None:
        """Say that the writer's journal is on this head."""
        statement = (
            "INSERT INTO {prefix}writers VALUES (?, ?, ?) "
            "ON CONFLICT (writer_id) DO UPDATE SET node_id = excluded.node_id"
        )
        row = (writer.id, msgspec.json.encode(writer), self._writer.node_id)
        self._database.write(lambda sql: sql.run(statement, *row))

    def _delete(self, writer_id: str, before: int) -> None:
        def work(sql: Sql) -> None:
            sql.run("DELETE FROM {prefix}events WHERE writer_id = ? AND number < ?", writer_id, before)
            if before == _EVERYTHING:
                sql.run("DELETE FROM {prefix}writers WHERE writer_id = ?", writer_id)

        self._database.write(work, durable=False)


def _first_number(journals: Path, writer_id: str) -> int:
    for path in sorted(journals.glob(f"{writer_id}.*.seg")):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return int(HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\0"))[2])
    return _EVERYTHING
