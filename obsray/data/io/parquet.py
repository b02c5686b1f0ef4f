"""Reads Parquet. The footers give the schema and the number of rows, and row groups are read apart."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from obsray.data.blocks import frames, tables, types
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.expressions import Expr, analysis
from obsray.data.io import files, row_groups
from obsray.data.io.inferred import Agreement
from obsray.data.io.paths import File
from obsray.data.io.source import Hints, ReadRequest
from obsray.data.work.pieces import Work
from obsray.data.work.stages import Needed

_INDEX = "__index_level_"


@dataclass
class Parquet(files.Format):
    """The Parquet format, with the filter and the schema of one read."""

    filter: Any = None
    given_schema: pa.Schema | None = None
    allow_pickle: bool = False
    common: pa.Schema | None = None
    """The schema that every file is brought to."""
    name = "Parquet"

    def read(self, part: files.Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        assert self.common is not None
        names = files.pruned(self.common.names, columns if self.filter is None else None)
        schema = pa.schema([self.common.field(name) for name in names])
        if not part.rows:
            yield tables.empty(schema)
            return
        with part.file.filesystem.open_input_file(part.file.path) as stream:
            yield from self._tables(_File(part.file, stream), part, schema, chunk_bytes)

    def _tables(
        self, file: "_File", part: files.Part, schema: pa.Schema, chunk_bytes: int
    ) -> Iterator[pa.Table]:
        for table in file.tables(part, schema, chunk_bytes):
            yield tables.conform(table, schema).replace_schema_metadata()

    def own_columns(self, needed: frozenset[str], added: set[str]) -> Needed:
        assert self.common is not None
        return needed - added.difference(self.common.names)


@dataclass
class _Hinted(Parquet):
    """Skips the row groups that cannot have a wanted row, and leaves text in its dictionaries where it may."""

    hints: Hints = field(default_factory=Hints)

    def joined(self, parts: Sequence[files.Part]) -> Sequence[files.Part]:
        """A footer is then parsed once for each task, and not for each row group."""
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: id(part.file))]
        return [
            files.Part(
                run[0].file,
                sum(part.nbytes for part in run),
                sum(part.rows or 0 for part in run),
                [group for part in run if part.rows for group in part.row_groups or ()],
            )
            for run in runs
        ]

    def _tables(
        self, file: "_File", part: files.Part, schema: pa.Schema, chunk_bytes: int
    ) -> Iterator[pa.Table]:
        assert self.common is not None
        groups, condition = list(part.row_groups or ()), self.hints.condition
        # Only where the file has the very type that the dataset has.
        own = {f.name: f.type for f in self.common if file.stores(f)}
        if condition is not None:
            kinds = {name: own[name] for name in condition.columns if name in own}
            wanted = analysis.may_match(condition, row_groups.bounds(file.metadata, groups, kinds))
            groups = list(itertools.compress(groups, wanted))
        if not groups:
            yield tables.empty(schema)
            return
        names = [name for name in schema.names if name in own and name in self.hints.encoded]
        encoded = row_groups.with_few_values(file.metadata, groups[0], names) if names else []
        kinds = {f.name: pa.dictionary(pa.int32(), f.type) if f.name in encoded else f.type for f in schema}
        for table in file.tables(replace(part, row_groups=groups), schema, chunk_bytes, encoded):
            yield tables.conform(table, pa.schema(kinds)).replace_schema_metadata()


class _File:
    """One open file, with the index that pandas stored in it shown as columns."""

    def __init__(self, file: File, stream: pa.NativeFile) -> None:
        self._stream = stream
        self._is_remote = file.filesystem.type_name != "local"
        self._file = pq.ParquetFile(stream, pre_buffer=self._is_remote)
        self.metadata = self._file.metadata
        stored = self._file.schema_arrow
        if len(set(stored.names)) < len(stored):
            raise ReadError(f"two of its columns have one name: {stored.names}.")
        self._stored_names = {name: name for name in stored.names if not name.startswith(_INDEX)}
        self._ranges: dict[str, range] = {}
        self._add_index(stored)
        shown = [(name, stored.field(own).type) for name, own in self._stored_names.items()]
        self.schema = pa.schema([*shown, *((name, pa.int64()) for name in self._ranges)])

    def _add_index(self, stored: pa.Schema) -> None:
        about = stored.pandas_metadata or {}
        labels = {column.get("field_name"): column["name"] for column in about.get("columns", ())}
        for level, own in enumerate(name for name in stored.names if name.startswith(_INDEX)):
            label = None if labels.get(own) == own else labels.get(own)
            self._stored_names[frames.index_name(label, level, self._stored_names)] = own
        for index in about.get("index_columns", ()):
            if isinstance(index, dict) and index["name"] is not None:
                numbers = range(index["start"], index["stop"], index["step"])
                # pandas copies this note into files that hold only some of the rows.
                if len(numbers) == self.metadata.num_rows and str(index["name"]) not in self._stored_names:
                    self._ranges[str(index["name"])] = numbers

    def stores(self, field: pa.Field) -> bool:
        return bool(
            self._stored_names.get(field.name) == field.name
            and self.schema.field(field.name).type == field.type
        )

    def tables(
        self, part: files.Part, wanted: pa.Schema, chunk_bytes: int, encoded: Sequence[str] = ()
    ) -> Iterator[pa.Table]:
        names = [name for name in wanted.names if name in self._stored_names] or list(self._stored_names)[:1]
        stored = [self._stored_names[name] for name in names]
        groups = part.row_groups or [0]
        rows = max(1, min(chunk_bytes, 32 << 20) * (part.rows or 0) // max(1, part.nbytes))
        unit = "us" if self._needs_coarse_times(groups, wanted) else None
        file = self._reopened(unit, encoded) if unit or encoded else self._file
        for group in groups:
            first = sum(self.metadata.row_group(i).num_rows for i in range(group)) if self._ranges else 0
            for batch in file.iter_batches(rows, [group], stored, use_threads=False):
                table = pa.Table.from_batches([batch]).select(stored).rename_columns(names)
                for name, numbers in self._ranges.items():
                    some = numbers[first : first + len(table)]
                    table = table.append_column(name, pa.array(np.arange(some.start, some.stop, some.step)))
                first += len(table)
                yield table

    def _reopened(self, unit: str | None, encoded: Sequence[str] = ()) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._stream,
            metadata=self.metadata,
            pre_buffer=self._is_remote,
            coerce_int96_timestamp_unit=unit,
            read_dictionary=encoded or None,
        )

    def _needs_coarse_times(self, groups: Sequence[int], wanted: pa.Schema) -> bool:
        """Arrow reads the INT96 times of Spark and Hive as nanoseconds, which wrap around after 2262."""
        roots = {leaf.path.split(".")[0] for leaf in self._file.schema if leaf.physical_type == "INT96"}
        names = [name for name in wanted.names if name in roots]
        if not names:
            return False
        coarse = self._reopened("us")
        fine = [name for name in names if any(map(_is_in_nanoseconds, types.within(wanted.field(name).type)))]
        for name, group in itertools.product(fine, groups):
            try:
                tables.conform(coarse.read_row_group(group, [name]), pa.schema([wanted.field(name)]))
            except SchemaError:
                raise ReadError(
                    f"the column {name!r} has times outside the years 1677 to 2262. Set schema= with "
                    "pa.timestamp('us') for its times."
                ) from None
        return not fine


def _is_in_nanoseconds(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.unit == "ns")


def _width(kind: pa.DataType) -> int:
    """The fewest bytes that a value takes in memory, however well it is encoded in the file."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return int(kind.storage_type.list_size * _width(kind.value_type))
    return max(1, kind.bit_width // 8) if pa.types.is_primitive(kind) and not pa.types.is_null(kind) else 8


def _footer(file: File) -> Iterator[tuple[pa.Schema, list[files.Part]]]:
    with file.filesystem.open_input_file(file.path) as stream:
        opened = _File(file, stream)
    schema, metadata = opened.schema, opened.metadata
    width = sum(map(_width, schema.types))
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    parts = [
        files.Part(file, max(group.total_byte_size, width * group.num_rows), group.num_rows, [index])
        for index, group in enumerate(groups)
    ]
    yield schema, parts or [files.Part(file, 0, 0, [])]


@dataclass(frozen=True)
class _FilteringReader(files.Reader):
    """Filters after the partition columns are added, so that the filter may name them."""

    def decorate(self, table: pa.Table, file: File) -> pa.Table:
        assert isinstance(self.format, Parquet)
        return tables.where(super().decorate(table, file), self.format.filter)


class ParquetSource(files.FileSource):
    @property
    def _format(self) -> Parquet:
        assert isinstance(self.reader.format, Parquet)
        return self.reader.format

    @functools.cached_property
    def _footers(self) -> tuple[pa.Schema, Sequence[files.Part]]:
        def read(file: File) -> tuple[pa.Schema, list[files.Part]]:
            return next(files.naming(file, functools.partial(_footer, file)))

        if self._files[0].filesystem.type_name == "local":
            footers = list(map(read, self._files))
        else:
            with ThreadPoolExecutor(16) as pool:
                footers = list(pool.map(read, self._files))
        agreement = Agreement(lambda _: "Set schema= to the types that all files are to be cast to.")
        for file, (schema, _) in zip(self._files, footers, strict=True):
            if self._format.given_schema is None:
                agreement(file.path, schema)
            if any(map(types.holds_pickles, schema.types)) and not self._format.allow_pickle:
                raise ReadError(
                    f"{file.path}: it holds pickled Python objects. Set allow_pickle=True if you trust it."
                )
        common = self._format.given_schema or agreement.schema
        stored = {name for schema, _ in footers for name in schema.names}
        common = pa.schema(
            [f for f in common if f.name in stored or f.name not in self.reader.partition_schema.names]
        )
        if not len(common):
            raise SchemaError(f"{self._files[0].path} has no columns")
        return common, [part for _, parts in footers for part in parts]

    def parts(self) -> list[files.Part]:
        return list(self._footers[1])

    def rows(self) -> int | None:
        return sum(part.rows or 0 for part in self._footers[1]) if self._format.filter is None else None

    def schema(self) -> pa.Schema:
        return self.reader.decorate(tables.empty(self._footers[0]), self._files[0]).schema

    def _wanted_parts(self, condition: Expr | None, columns: Needed) -> list[files.Part]:
        """Those of the partitions that can have a wanted row, each with the size of the needed columns."""
        parts, common = self.parts(), self._footers[0]
        added = [name for name in self.schema().names if name not in common.names]
        usable = (
            [one for one in analysis.parts(condition) if one.columns <= {*added}]
            if condition is not None
            else []
        )
        if usable and added:
            one_row = pa.table({common.names[0]: pa.nulls(1)})
            values = tables.concat([self.reader.decorate(one_row, file) for file in self._files])
            # A condition that fails is left to the filter, which says so.
            with contextlib.suppress(*analysis.FAILURES):
                passes = analysis.all_of(usable).evaluate(values).to_pylist()
                wanted = {id(file) for file in itertools.compress(self._files, passes)}
                # Shuffled files keep their places, so that a seed gives the same order with any filter.
                parts = [
                    part if id(part.file) in wanted else files.Part(part.file, 0, 0, [])
                    for part in parts
                    if self._shuffle or id(part.file) in wanted
                ] or [files.Part(self._files[0], 0, 0, [])]
        if columns is None or not parts[0].rows:
            return parts
        try:
            with parts[0].file.filesystem.open_input_file(parts[0].file.path) as stream:
                sizes = row_groups.sizes(pq.read_metadata(stream))
        except (OSError, pa.ArrowException):
            # The task that reads it may retry, or else says what is wrong.
            return parts
        # Other files may be unlike this one, hence the floor.
        share = max(1 / 8, sum(sizes.get(name, 0) for name in columns) / max(1, sum(sizes.values())))
        return [replace(part, nbytes=int(part.nbytes * share)) for part in parts]

    def works(self, request: ReadRequest) -> list[Work]:
        format = replace(self._format, common=self._footers[0])
        if format.filter is None and request.hints is not None:
            hinted = replace(self.reader, format=_Hinted(**vars(format), hints=request.hints))
            parts = self._wanted_parts(request.hints.condition, request.columns)
            if request.hints.joined and not request.exact:
                # A task costs about as much as reading a megabyte or two.
                size, width = sum(part.nbytes for part in parts), request.sizing.parallelism
                worth = max(min(width, 1 + (size >> 22)), width * (size // (width << 26)))
                request = replace(request, blocks=min(request.blocks, worth))
            return self.works_with(hinted, request, parts)
        if format.filter is None:
            return self.works_with(replace(self.reader, format=format), request)
        reader = _FilteringReader(
            format, self.reader.partitioning, self.reader.partition_schema, self.reader.include_paths
        )
        return self.works_with(reader, replace(request, limit=None))
