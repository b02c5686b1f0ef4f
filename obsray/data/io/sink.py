"""The tasks' side of a write. Each attempt writes files under names of its own, and lists them.

Only files that a finished task listed are committed, so a retried task leaves no duplicate.
"""

import contextlib
import itertools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from obsray.data.blocks import keys, tables
from obsray.data.datasource import HIVE_NULL
from obsray.data.exceptions import SchemaError
from obsray.data.io import partitions, storage
from obsray.data.io.commits import Folder
from obsray.data.io.encoders import Encoder
from obsray.data.work.pieces import UNIT_BITS
from obsray.data.work.stages import Stage

_MOST_OPEN_FILES = 64
_SUFFIXES = {"gzip": ".gz", "bz2": ".bz2", "zstd": ".zst", "lz4": ".lz4", "brotli": ".br"}
_LISTING = pa.schema(
    {
        "name": pa.string(),
        "staged": pa.string(),
        "schema": pa.binary(),
        "rows": pa.int64(),
        "bytes": pa.int64(),
        "kinds": pa.list_(pa.string()),
    }
)


@dataclass
class Written:
    """A file. Its names are relative to the write's folder."""

    name: str
    staged: str
    """Where it is until the commit."""
    schema: bytes
    rows: int = 0
    bytes: int = 0
    """The size of its rows in memory."""
    kinds: list[str] = field(default_factory=list)
    """Of its partition columns: see `partitions.kind_of`."""


def listing(files: Sequence[Written]) -> pa.Table:
    return pa.Table.from_pylist(list(map(asdict, files)), _LISTING)


def listed(table: pa.Table) -> list[Written]:
    return [Written(**row) for row in table.to_pylist()]


@dataclass
class Sink:
    """Where and how the tasks of one write make their files."""

    folder: Folder
    encoder: type[Encoder]
    options: Mapping[str, Any]
    partition_columns: Sequence[str] = ()
    compression: str | None = None
    min_rows: int | None = None
    max_rows: int | None = None
    id: str = ""

    def name(self, partition: str, task: int, number: int) -> str:
        """Names sort in the order of the rows. The random part keeps attempts apart."""
        in_unit, unit = divmod(task, 1 << UNIT_BITS)
        ending = self.encoder.extension + _SUFFIXES.get(self.compression or "", "")
        return f"{partition}{self.id}_{unit:010x}_{in_unit:06}_{number:06}_{os.urandom(6).hex()}.{ending}"

    def renamed(self, name: str) -> str:
        """Another name for the same place in the order."""
        return re.sub(r"[0-9a-f]{12}(?=\.[^/]*$)", os.urandom(6).hex(), name)

    def create(self, name: str, schema: pa.Schema) -> tuple[Encoder, Written]:
        filesystem, staged = self.folder.filesystem, name
        if storage.has_rename(filesystem):
            # Without its extension, so that no pattern such as **/*.parquet finds it.
            staged = f"_writing_{self.id}/{posixpath.basename(name).partition('.')[0]}"
        elif "/" in name:
            storage.make_folder(filesystem, posixpath.dirname(self.folder.at(name)))
        try:
            stream = filesystem.open_output_stream(self.folder.at(staged), compression=self.compression)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.folder.path} is not on a file system that this node shares"
            ) from None
        return self.encoder(stream, schema, self.options), Written(
            name, staged, schema.serialize().to_pybytes()
        )


@dataclass
class _OpenFile:
    """A file that a task is still writing."""

    encoder: Encoder
    written: Written
    schema: pa.Schema


class _TaskFiles:
    """The files of one attempt, with at most one open for each partition."""

    def __init__(self, sink: Sink, task: int) -> None:
        self._sink = sink
        self._task = task
        self._open: dict[str, _OpenFile] = {}
        self.written: list[Written] = []

    def write(self, folder: str, table: pa.Table, kinds: list[str]) -> None:
        most = self._sink.max_rows
        while len(table):
            file = self._open.get(folder)
            if file is not None and not file.schema.equals(table.schema):
                with contextlib.suppress(SchemaError):
                    if tables.common_schema([file.schema, table.schema]).equals(file.schema):
                        table = tables.conform(table, file.schema)
            if file is None or file.written.rows == most or not file.schema.equals(table.schema):
                file = self._start(folder, table.schema)
                file.written.kinds = kinds
            some = table.slice(0, most - file.written.rows) if most else table
            file.encoder.write(some)
            file.written.rows += len(some)
            file.written.bytes += some.nbytes
            table = table.slice(len(some))

    def _start(self, folder: str, schema: pa.Schema) -> _OpenFile:
        if folder in self._open or len(self._open) == _MOST_OPEN_FILES:
            self._open.pop(folder if folder in self._open else next(iter(self._open))).encoder.close()
        name = self._sink.name(folder, self._task, len(self.written))
        file = self._open[folder] = _OpenFile(*self._sink.create(name, schema), schema)
        self.written.append(file.written)
        return file

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].encoder.close()


def _partitions(table: pa.Table, names: Sequence[str]) -> Iterator[tuple[str, pa.Table]]:
    if not names:
        yield "", table
        return
    table = keys.sort(table, keys.ascending(names))
    rest = table.drop_columns(list(names))
    if not rest.num_columns:
        raise SchemaError("partition_cols names every column, which leaves nothing to write")
    for start, stop in itertools.pairwise(keys.run_edges(table, names)):
        values = [table[name][start].as_py() for name in names]
        texts = [HIVE_NULL if value is None else urllib.parse.quote(str(value), safe="") for value in values]
        folders = [
            f"{urllib.parse.quote(name, safe='')}={text}/" for name, text in zip(names, texts, strict=True)
        ]
        yield "".join(folders), rest.slice(start, stop - start)


class Write(Stage):
    """Its result lists the files that the task wrote."""

    has_schema = False
    writes = True

    def __init__(self, sink: Sink) -> None:
        self.name = f"Write{sink.encoder.name}"
        self.sink = sink
        self.batch_size = sink.min_rows
        self.stands_alone = sink.min_rows is not None

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        with contextlib.closing(_TaskFiles(self.sink, task)) as files:
            for table in blocks:
                for folder, rows in _partitions(table, self.sink.partition_columns) if len(table) else ():
                    kinds = [partitions.kind_of(table[name].type) for name in self.sink.partition_columns]
                    files.write(folder, rows, kinds)
        yield listing(files.written)
