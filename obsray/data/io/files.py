"""Reading a list of files in any format: tasks, partition columns, and errors that name the file."""

import copy
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from obsray.data.blocks import tables
from obsray.data.blocks.tables import Chunk
from obsray.data.datasource import FileShuffleConfig, Partitioning
from obsray.data.exceptions import ReadError
from obsray.data.io.paths import File
from obsray.data.io.source import ReadRequest, Source
from obsray.data.work.pieces import Work
from obsray.data.work.stages import Needed

T = TypeVar("T")

_PARTITION_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


@dataclass(frozen=True)
class Part:
    """What one task reads of a file."""

    file: File
    nbytes: int
    rows: int | None = None
    row_groups: Sequence[int] | None = None


class Format:
    """Turns one file into tables."""

    name: str
    compression: str | None = "detect"
    bytes_per_row = 0
    """For a cautious guess of the number of rows. Zero: a file may be a single row."""

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        """Raise `ReadError` without the file's name, which the caller adds."""
        raise NotImplementedError

    def joined(self, parts: Sequence[Part]) -> Sequence[Part]:
        """One task's parts, with those that are best read together made one."""
        return parts

    def own_columns(self, needed: frozenset[str], added: set[str]) -> Needed:
        """What to read, if some needed columns are `added` by the reader. A file may have them too, and then its
        own values count."""
        return None

    def beside(self, others: pa.Schema) -> "Format":
        """For reading a file, given the columns that other files of the dataset have."""
        return self


def naming(file: File, produce: Callable[[], Iterator[T]]) -> Iterator[T]:
    try:
        yield from produce()
    except (ValueError, OSError, EOFError, pa.ArrowException) as error:
        gone = isinstance(error, FileNotFoundError)
        hint = ". If a write has replaced it since it was listed, read the folder again" if gone else ""
        raise ReadError(f"{file.path}: {error}{hint}") from (None if isinstance(error, ReadError) else error)


def pruned(names: Sequence[str], needed: Needed) -> list[str]:
    """The columns to read. If one that is needed is missing, all are, so that the error can list them."""
    if needed is None or not needed.issubset(names):
        return list(names)
    return [name for name in names if name in needed] or list(names[:1])


@dataclass(frozen=True)
class Reader:
    """What each task gets."""

    format: Format
    partitioning: Partitioning | None
    partition_schema: pa.Schema
    include_paths: bool

    def decorate(self, table: pa.Table, file: File) -> pa.Table:
        if self.partitioning is not None and len(self.partition_schema):
            found = self.partitioning.parse(file.given)
            for field in self.partition_schema:
                if field.name not in table.column_names:
                    value = self.partitioning.typed(field.name, found.get(field.name), file.path)
                    table = table.append_column(
                        field.name, pa.repeat(pa.scalar(value, field.type), len(table))
                    )
        if self.include_paths:
            if "path" in table.column_names:
                raise ReadError("it has a column 'path' of its own, so include_paths=True cannot add one")
            table = table.append_column("path", pa.repeat(file.path, len(table)))
        return table

    def _tables(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        added = {*self.partition_schema.names, *(["path"] if self.include_paths else [])}
        if columns is not None and columns & added:
            columns = self.format.own_columns(columns, added)
        for table in self.format.read(part, columns, chunk_bytes):
            yield self.decorate(table, part.file)

    def read(
        self, parts: Sequence[Part], columns: Needed, chunk_bytes: int, _: list[Chunk]
    ) -> Iterator[Chunk]:
        for part in parts:
            for table in naming(part.file, functools.partial(self._tables, part, columns, chunk_bytes)):
                yield Chunk(table, (part.file.path,))


class FileSource(Source):
    """A list of files of one format, which it divides among tasks."""

    def __init__(
        self,
        format: Format,
        files: list[File],
        partitioning: Partitioning | None,
        include_paths: bool,
        shuffle: Any,
    ) -> None:
        if shuffle not in (None, False, "files") and not isinstance(shuffle, FileShuffleConfig):
            raise ValueError(f"shuffle must be None, 'files' or a FileShuffleConfig, not {shuffle!r}")
        self.name = f"Read{format.name}"
        self._files = files
        self._shuffle = shuffle
        names = (
            dict.fromkeys(name for file in files for name in partitioning.parse(file.given))
            if partitioning
            else {}
        )
        kinds = (partitioning and partitioning.field_types) or {}
        schema = pa.schema([(name, _PARTITION_TYPES[kinds.get(name, str)]) for name in names])
        self.reader = Reader(format, partitioning, schema, include_paths)

    def files(self) -> list[str]:
        return [file.path for file in self._files]

    @property
    def listed(self) -> Sequence[File]:
        return self._files

    def with_files(self, files: list[File]) -> "FileSource":
        """The same read of other files. What was found out about these is forgotten."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        other._files = files
        return other

    def rows_at_least(self) -> int:
        per_row = self.reader.format.bytes_per_row
        return self.rows() or (
            sum(file.size for file in self._files) // per_row if per_row else len(self._files)
        )

    def parts(self) -> list[Part]:
        return [Part(file, file.size) for file in self._files]

    def works(self, request: ReadRequest) -> list[Work]:
        return self.works_with(self.reader, request)

    def works_with(
        self, reader: Reader, request: ReadRequest, chosen: list[Part] | None = None
    ) -> list[Work]:
        parts = chosen or self.parts()
        if self._shuffle:
            seed = getattr(self._shuffle, "seed", None)
            random.Random(request.seed if seed is None else seed).shuffle(parts)
        groups = _balanced(parts, request.tasks_for(sum(part.nbytes for part in parts)))
        if request.limit is not None:
            groups = _enough(groups, request.limit)
        chunk_bytes = request.sizing.block_bytes if request.limit is None else request.sizing.min_block_bytes
        joined = map(reader.format.joined, groups)
        return [Work(functools.partial(reader.read, some, request.columns, chunk_bytes)) for some in joined]


def _balanced(parts: list[Part], count: int) -> list[list[Part]]:
    """Consecutive parts in `count` groups of similar size, or in a group each if there are too few."""
    groups: list[list[Part]] = []
    left = sum(part.nbytes + 1 for part in parts)
    room = 0.0
    for index, part in enumerate(parts):
        to_open = count - len(groups)
        if not groups or (to_open and (room < (part.nbytes + 1) / 2 or len(parts) - index <= to_open)):
            groups.append([])
            room = left / to_open
        groups[-1].append(part)
        room, left = room - part.nbytes - 1, left - part.nbytes - 1
    return groups


def _enough(groups: list[list[Part]], rows: int) -> list[list[Part]]:
    for index, group in enumerate(groups):
        rows -= sum(part.rows or 0 for part in group)
        if rows <= 0:
            return groups[: index + 1]
    return groups


def widened(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with the schema's columns first, each in a type that holds the values of both."""
    return tables.conform(table, tables.common_schema([schema, table.schema]))
