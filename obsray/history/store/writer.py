"""The store's one writer. A commit that fails changes nothing, and can be tried again."""

import itertools
import time
from collections import Counter

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from obsray.history.store import manifest as manifests, parquet, schema, streams
from obsray.history.store.files import Bytes, Folder
from obsray.history.store.manifest import TABLES, Manifest, Segment, Table
from obsray.history.store.snapshot import Snapshot

SEGMENT_BYTES = 32 << 20
_MOST_BATCHES = 256
"""Readers pay for each batch of an open segment, so one with this many is written again as a few."""

Batches = tuple[pa.RecordBatch, ...]


def count_names(rows: pa.Table) -> Counter[str]:
    if "entity" not in rows.column_names:
        return Counter()
    counts = pc.value_counts(rows["name"])
    return Counter(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))


def sealed(table: str, rows: pa.Table, stem: str, epoch: int) -> tuple[Segment, dict[str, Bytes]]:
    """A finished segment, and the contents of its files."""
    names, stem = dict(count_names(rows)), f"{stem}-e{epoch}" if epoch > 1 else stem
    data, groups = parquet.encode(rows, names)
    file, index = f"{table}/{stem}.parquet", f"index/{stem}.ids" if table == "events" else None
    files: dict[str, Bytes] = {file: memoryview(data)}
    if index:
        files[index] = parquet.index_of(rows)
    size = sum(map(len, files.values()))
    return replace(_describe(rows, names), file=file, bytes=size, groups=groups, index=index), files


class Store:
    """Gathers rows and commits them. One thread uses it, while it holds the store's lock."""

    def __init__(self, files: Folder) -> None:
        self.files = files
        self.snapshot = Snapshot.load(files)
        """The last commit. Any thread may read it."""
        self.next = _copy(self.snapshot.manifest)
        """The next commit, apart from staged rows. The caller changes it in place."""
        self.segment_bytes = dict.fromkeys(TABLES, SEGMENT_BYTES)
        self.is_heads = False
        """Whether a running head makes the commits, and not a reader that recovers them."""
        self._staged: dict[str, list[pa.Table]] = {table: [] for table in TABLES}
        self._delete_unnamed()

    def next_cursor(self, table: str) -> int:
        return self.next.tables[table].last + sum(map(len, self._staged[table])) + 1

    def stage(self, table: str, rows: pa.Table) -> None:
        """Add rows whose cursors count on from `next_cursor`."""
        if len(rows):
            self._staged[table].append(rows)

    def commit(self, finish: bool = False) -> None:
        """Make all changes visible in one step. With `finish`, leave only Parquet files."""
        tables, open_rows = dict(self.next.tables), {}
        for name in TABLES:
            tables[name], batches = self._write_table(name, finish)
            if batches:
                open_rows[tables[name].segments[-1].file] = batches
        manifest = replace(self.next, generation=self.next.generation + 1, tables=tables)
        if self.is_heads:
            manifest.heads = {**manifest.heads, manifest.epoch: manifest.generation}
        encoded = msgspec.json.encode(manifest)
        self.files.write(manifests.NAME, encoded)
        previous = self.snapshot
        self.snapshot = Snapshot(self.files, _copy(manifest), open_rows, previous)
        self.next.generation, self.next.tables, self.next.heads = manifest.generation, tables, manifest.heads
        self._staged = {table: [] for table in TABLES}
        for file in previous.manifest.files() - manifest.files():
            self.files.delete(file)

    def write_parquet(self, table: str, rows: pa.Table, stem: str) -> Segment:
        """Write a finished segment, which counts once a committed manifest names it."""
        segment, files = sealed(table, rows, stem, self.next.epoch)
        for name, data in files.items():
            self.files.write(name, data)
        return segment

    def _write_table(self, name: str, finish: bool) -> tuple[Table, Batches]:
        table, staged = self.next.tables[name], self._staged[name]
        current = table.segments[-1] if table.segments and table.segments[-1].is_open else None
        old = self.snapshot.open_rows[current.file] if current else ()
        if not staged and not (finish and current):
            return table, old
        closed = table.segments[:-1] if current else table.segments
        new = tuple(batch for rows in staged for batch in rows.to_batches())
        size = (current.bytes if current else 0) + sum(batch.nbytes for batch in new)
        if finish or size >= self.segment_bytes[name]:
            rows = pa.Table.from_batches([*old, *new])
            segment, batches = self.write_parquet(name, rows, f"{rows['cursor'][0].as_py():012d}"), ()
        elif current and len(old) < _MOST_BATCHES:
            segment, batches = self._append(current, new), (*old, *new)
        else:
            segment, batches = self._begin(name, (*old, *new), current.stored if current else time.time_ns())
        return Table((*closed, segment), segment.last, table.expired, table.holes), batches

    def _begin(self, table: str, batches: Batches, stored: int) -> tuple[Segment, Batches]:
        """The batches that come back are mapped from the file: the page cache holds its bytes anyway."""
        file, size = f"open/{table}-{self.next.generation + 1}.arrows", 0
        for part in itertools.chain([schema.SCHEMAS[table]], streams.packed(batches)):
            data = part.serialize()
            self.files.write_at(file, size, memoryview(data))
            size += len(data)
        mapped = tuple(streams.decode(table, self.files.view(file)))
        rows = pa.Table.from_batches(mapped)
        return replace(_describe(rows, dict(count_names(rows))), file=file, bytes=size, stored=stored), mapped

    def _append(self, segment: Segment, batches: Batches) -> Segment:
        data = b"".join([batch.serialize() for batch in batches])
        self.files.write_at(segment.file, segment.bytes, data)
        rows = pa.Table.from_batches(batches)
        added = _describe(rows, dict(Counter(segment.names) + count_names(rows)))
        return replace(
            segment,
            last=added.last,
            rows=segment.rows + added.rows,
            bytes=segment.bytes + len(data),
            earliest=min(segment.earliest, added.earliest),
            latest=max(segment.latest, added.latest),
            names=added.names,
        )

    def _delete_unnamed(self) -> None:
        """Clear away what a writer that was killed had not committed, or had not yet deleted."""
        if self.next.generation:
            named = self.next.files()
            for file in [file for folder in (*TABLES, "open", "index") for file in self.files.names(folder)]:
                if file not in named and file.endswith((".parquet", ".arrows", ".ids", ".new")):
                    self.files.delete(file)


def _describe(rows: pa.Table, names: dict[str, int]) -> Segment:
    first, last = pc.min_max(rows["cursor"]).as_py().values()
    earliest, latest = pc.min_max(rows["time"]).as_py().values()
    return Segment("", first, last, len(rows), 0, earliest, latest, time.time_ns(), names)


def _copy(manifest: Manifest) -> Manifest:
    """One that later changes to `manifest` do not reach."""
    writers = {key: replace(progress) for key, progress in manifest.sequences.writers.items()}
    return replace(
        manifest,
        tables=dict(manifest.tables),
        sequences=replace(manifest.sequences, writers=writers),
        states=dict(manifest.states),
    )
