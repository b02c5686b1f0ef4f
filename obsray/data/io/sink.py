"""Writing a dataset.

Tasks write to a hidden staging folder, each attempt under names of its own, and report what they
wrote. Once all are done, the reported files are moved into place. So a retried task leaves no
duplicate, a reader sees no half-written file, and a failed write leaves the folder as it was.
"""

import contextlib
import itertools
import os
import posixpath
import time
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from obsray.data.blocks import tables
from obsray.data.datasource import HIVE_NULL, SaveMode
from obsray.data.exceptions import SchemaError
from obsray.data.exchange import keys
from obsray.data.io.encoders import Encoder
from obsray.data.plan.stages import Stage

_MOST_OPEN_FILES = 64
_SUFFIXES = {"gzip": ".gz", "bz2": ".bz2", "zstd": ".zst", "lz4": ".lz4", "brotli": ".br"}


@dataclass
class Sink:
    filesystem: pafs.FileSystem
    folder: str
    encoder: type[Encoder]
    options: Mapping[str, Any]
    partition_columns: Sequence[str] = ()
    compression: str | None = None
    min_rows: int | None = None
    max_rows: int | None = None
    # The time comes first so that appended files sort after the earlier ones.
    id: str = field(default_factory=lambda: f"{time.time_ns() // 1000:014x}{os.urandom(3).hex()}")

    @property
    def staging(self) -> str:
        return posixpath.join(self.folder, f"_writing_{self.id}")

    def _entries(self) -> list[pafs.FileInfo]:
        entries = self.filesystem.get_file_info(pafs.FileSelector(self.folder, allow_not_found=True))
        return [entry for entry in entries if not entry.base_name.startswith("_writing_")]

    def begin(self, mode: SaveMode, create: bool) -> bool:
        """False if there is nothing to do."""
        kind = self.filesystem.get_file_info(self.folder).type
        if kind == pafs.FileType.File:
            raise NotADirectoryError(
                f"{self.folder} is a file, and a dataset is written as a folder of files"
            )
        if mode in (SaveMode.IGNORE, SaveMode.ERROR, SaveMode.CREATE) and self._entries():
            if mode == SaveMode.IGNORE:
                return False
            raise ValueError(f"{self.folder} exists already; set mode='append' or mode='overwrite'")
        if not create and kind == pafs.FileType.NotFound and self.filesystem.type_name == "local":
            raise FileNotFoundError(f"{self.folder} does not exist, and try_create_dir is false")
        self.filesystem.create_dir(self.staging, recursive=True)
        return True

    def commit(self, written: Sequence[Mapping[str, str]], mode: SaveMode) -> None:
        old = []
        if mode == SaveMode.OVERWRITE:
            for entry in self._entries():
                selector = pafs.FileSelector(entry.path, recursive=True)
                old += [entry, *([] if entry.is_file else self.filesystem.get_file_info(selector))]
        targets = [posixpath.join(self.folder, file["name"]) for file in written]
        for folder in set(map(posixpath.dirname, targets)):
            self.filesystem.create_dir(folder, recursive=True)
        with ThreadPoolExecutor(1 if self.filesystem.type_name == "local" else 16) as pool:
            list(pool.map(self.filesystem.move, (file["staged"] for file in written), targets))
        # Last, so that a crash leaves too much rather than nothing. Folders come after their files.
        for entry in sorted(old, key=lambda entry: entry.path, reverse=True):
            if entry.is_file:
                self.filesystem.delete_file(entry.path)
            elif not any(target.startswith(entry.path + "/") for target in targets):
                self.filesystem.delete_dir(entry.path)

    def clean_up(self) -> None:
        # A task that is being cancelled may add a file while the folder is deleted.
        for _ in range(5):
            with contextlib.suppress(OSError):
                self.filesystem.delete_dir(self.staging)
                return


@dataclass
class _OpenFile:
    encoder: Encoder
    schema: pa.Schema
    rows: int = 0


class _TaskFiles:
    def __init__(self, sink: Sink, task: int) -> None:
        self._sink = sink
        self._task = task
        self._attempt = os.urandom(6).hex()
        self._open: dict[str, _OpenFile] = {}
        self.written: list[dict[str, str]] = []

    def write(self, folder: str, table: pa.Table) -> None:
        most = self._sink.max_rows
        while len(table):
            file = self._open.get(folder)
            if file is not None and not file.schema.equals(table.schema):
                with contextlib.suppress(SchemaError):
                    if tables.common_schema([file.schema, table.schema]).equals(file.schema):
                        table = tables.conform(table, file.schema)
            if file is None or file.rows == most or not file.schema.equals(table.schema):
                file = self._start(folder, table.schema)
            some = table.slice(0, most - file.rows) if most else table
            file.encoder.write(some)
            file.rows += len(some)
            table = table.slice(len(some))

    def _start(self, folder: str, schema: pa.Schema) -> _OpenFile:
        sink, number = self._sink, len(self.written)
        if folder in self._open or len(self._open) == _MOST_OPEN_FILES:
            self._open.pop(folder if folder in self._open else next(iter(self._open))).encoder.close()
        staged = f"{sink.staging}/{self._task}_{self._attempt}_{number}"
        suffix = _SUFFIXES.get(sink.compression or "", "")
        name = f"{folder}{sink.id}_{self._task:06}_{number:06}.{sink.encoder.extension}{suffix}"
        try:
            stream = sink.filesystem.open_output_stream(staged, compression=sink.compression)
        except FileNotFoundError:
            raise FileNotFoundError(f"{sink.folder} is not on a file system that this node shares") from None
        self._open[folder] = _OpenFile(sink.encoder(stream, schema, sink.options), schema)
        self.written.append({"staged": staged, "name": name})
        return self._open[folder]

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

    def __init__(self, sink: Sink) -> None:
        self.name = f"Write{sink.encoder.name}"
        self.sink = sink
        self.batch_size = sink.min_rows
        self.stands_alone = sink.min_rows is not None

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        with contextlib.closing(_TaskFiles(self.sink, task)) as files:
            for table in blocks:
                for folder, rows in _partitions(table, self.sink.partition_columns) if len(table) else ():
                    files.write(folder, rows)
        yield pa.Table.from_pylist(files.written)
