"""Reading the store as it was at one commit. Scans hold one segment in memory at a time."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from obsray.history.model import HistoryError
from obsray.history.store import manifest as manifests, schema, streams
from obsray.history.store.files import HeadsFolder, Readable
from obsray.history.store.manifest import Manifest, Segment
from obsray.history.store.selection import Selection, Test, mask

EVERYTHING = Selection()
_LOAD_ATTEMPTS = 10

OpenRows = Mapping[str, tuple[pa.RecordBatch, ...]]
"""The batches of each open segment, by its file's name."""


class Snapshot:
    """One commit's manifest, and the way to its rows. Any thread may read it."""

    def __init__(
        self, files: Readable, manifest: Manifest, open_rows: OpenRows, previous: "Snapshot | None" = None
    ) -> None:
        self.files, self.manifest, self.open_rows = files, manifest, open_rows
        # For each table, the rest of the Parquet file that an exporter is part of the way through.
        self._in_order: dict[str, tuple[str, pa.Table]] = previous._in_order if previous else {}

    @classmethod
    def load(cls, files: Readable, previous: "Snapshot | None" = None) -> "Snapshot":
        """The last commit. Of the open segments, only what `previous` lacks is read."""
        for _ in range(_LOAD_ATTEMPTS):
            manifest = manifests.load(files)
            if previous and previous.files is files and previous.manifest.generation == manifest.generation:
                return previous
            try:
                open_rows = {
                    segment.file: read_open(files, name, segment, previous)
                    for name, table in manifest.tables.items()
                    for segment in table.segments[-1:]
                    if segment.is_open
                }
                return cls(files, manifest, open_rows, previous)
            except FileNotFoundError as error:
                missing = error.filename  # Usually the writer has just made it a Parquet file.
        raise HistoryError(f"{missing} is missing. If this folder is a copy, make it again.")

    def last(self, table: str) -> int:
        return self.manifest.tables[table].last

    def expired(self, table: str) -> int:
        return self.manifest.tables[table].expired

    def count(self, table: str, last: int | None = None) -> int:
        """How many rows were ever stored: in all, or up to a cursor."""
        return self.manifest.tables[table].rows_between(0, self.last(table) if last is None else last)

    def segments(self, table: str) -> tuple[Segment, ...]:
        return self.manifest.tables[table].segments

    @functools.cached_property
    def names(self) -> dict[str, int]:
        """How many events of each name are stored."""
        counts: Counter[str] = Counter()
        for segment in self.segments("events"):
            counts.update(segment.names)
        return dict(counts)

    def read_after(self, table: str, cursor: int, limit: int) -> pa.Table:
        """Up to `limit` of the rows that follow `cursor`, in order. Empty only at the end."""
        cursor = max(cursor, self.expired(table))
        segment = next((segment for segment in self.segments(table) if segment.last > cursor), None)
        if segment is None:
            return schema.empty(table)
        cursor = max(cursor, segment.first - 1)
        if segment.is_open:
            return _newest(self.open_rows[segment.file], segment.last - cursor).slice(0, limit)
        file, rows = self._in_order.get(table, (None, None))
        left = segment.last - cursor
        if file != segment.file or rows is None or len(rows) < left:
            rows = in_cursor_order(self.read(table, segment, Selection(after=cursor)))
        if left > limit:
            self._in_order[table] = (segment.file, rows)
        else:
            self._in_order.pop(table, None)
        return rows.slice(max(len(rows) - left, 0), limit)

    def scan(
        self,
        table: str,
        selection: Selection = EVERYTHING,
        columns: Sequence[str] | None = None,
        reverse: bool = False,
    ) -> Iterator[pa.Table]:
        """The selected rows of each segment that has any. Within one they are not in cursor order."""
        segments = self.segments(table)
        for segment in reversed(segments) if reverse else segments:
            if selection.may_match(segment) and len(rows := self.read(table, segment, selection, columns)):
                yield rows

    def collect(
        self, table: str, selection: Selection = EVERYTHING, columns: Sequence[str] | None = None
    ) -> pa.Table:
        parts = list(self.scan(table, selection, columns))
        return pa.concat_tables(parts) if parts else _none(table, columns)

    def read(
        self,
        table: str,
        segment: Segment,
        selection: Selection = EVERYTHING,
        columns: Sequence[str] | None = None,
    ) -> pa.Table:
        columns = list(columns or schema.SCHEMAS[table].names)
        if segment.is_open:
            rows = pa.Table.from_batches(self.open_rows[segment.file])
            tests = selection.row_tests(segment, segment.names)
            return rows.select(columns).filter(mask(rows, tests)) if tests else rows.select(columns)
        try:
            parts = list(self._read_parquet(table, segment, selection, columns))
        except FileNotFoundError as error:
            raise HistoryError(
                f"{error.filename} has expired while it was being read, or was deleted. Try again."
            ) from None
        except (pa.ArrowInvalid, OSError) as error:
            raise HistoryError(f"{segment.file} in {self.files} cannot be read: {error}") from None
        return pa.concat_tables(parts) if parts else _none(table, columns)

    def _read_parquet(
        self, table: str, segment: Segment, selection: Selection, columns: list[str]
    ) -> Iterator[pa.Table]:
        if segment.index and selection.uses_index:
            if (narrowed := selection.narrowed(self.files.read(segment.index))) is None:
                return
            selection = narrowed
        full = schema.SCHEMAS[table]
        file = pq.ParquetFile(
            pa.BufferReader(pa.py_buffer(self.files.view(segment.file))),
            read_dictionary=[name for name in full.names if name in schema.REPETITIVE],
            page_checksum_verification=True,
            pre_buffer=False,
        )
        for group in range(file.num_row_groups):
            names = segment.groups[group : group + 1] or segment.names.keys() - segment.groups
            if selection.names is None or any(name in selection.names for name in names):
                rows = _read_group(file, group, full, selection.row_tests(segment, names), columns)
                if rows is not None:
                    yield rows


def _read_group(
    file: pq.ParquetFile, group: int, full: pa.Schema, tests: Sequence[Test], columns: list[str]
) -> pa.Table | None:
    """Read the columns that decide first, and the others only if a row is wanted."""

    def plain(rows: pa.Table) -> pa.Table:
        return rows.cast(pa.schema([full.field(name) for name in rows.column_names]))

    if not tests:
        return plain(file.read_row_group(group, columns, use_threads=False))
    deciding = file.read_row_group(group, list({c: 0 for t in tests for c in t.columns}), use_threads=False)
    wanted = mask(plain(deciding), tests)
    if not pc.any(wanted).as_py():
        return None
    others = [name for name in columns if name not in deciding.column_names]
    rest = file.read_row_group(group, others, use_threads=False)
    found = {name: (rest if name in others else deciding)[name] for name in columns}
    return plain(pa.table(found).filter(wanted))


def _none(table: str, columns: Sequence[str] | None) -> pa.Table:
    return schema.empty(table).select(list(columns)) if columns else schema.empty(table)


def _newest(batches: Sequence[pa.RecordBatch], count: int) -> pa.Table:
    start, rows = len(batches), 0
    while rows < count:
        start -= 1
        rows += len(batches[start])
    return pa.Table.from_batches(batches[start:]).slice(rows - count)


def read_open(
    files: Readable, table: str, segment: Segment, previous: Snapshot | None
) -> tuple[pa.RecordBatch, ...]:
    known: tuple[pa.RecordBatch, ...] = ()
    start = 0
    if previous and previous.files is files and segment.file in previous.open_rows:
        known, start = previous.open_rows[segment.file], previous.segments(table)[-1].bytes
    if start == segment.bytes:
        return known
    is_mapped = not start and isinstance(files, HeadsFolder)
    data = (
        files.view(segment.file)[: segment.bytes]
        if is_mapped
        else files.read(segment.file, start, segment.bytes)
    )
    try:
        fresh = streams.decode(table, data)
        for batch in fresh:
            batch.validate(full=True)
        if len(data) != segment.bytes - start:
            raise pa.ArrowInvalid("it is shorter than the manifest says")
    except (pa.ArrowInvalid, OSError) as error:
        raise HistoryError(f"{segment.file} in {files} cannot be read: {error}") from None
    return (*known, *fresh)


def in_cursor_order(rows: pa.Table) -> pa.Table:
    return rows.take(pc.sort_indices(rows["cursor"]))
