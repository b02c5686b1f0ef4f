"""Reads Parquet. The footers give the schema and the number of rows, and row groups are read apart."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from obsray.data.blocks import tables
from obsray.data.blocks.types import ObjectType
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.execution.pieces import Work
from obsray.data.io import files
from obsray.data.io.inferred import Agreement
from obsray.data.io.paths import File
from obsray.data.io.source import ReadRequest
from obsray.data.plan.stages import Needed


@dataclass
class Parquet(files.Format):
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
            file = pq.ParquetFile(stream)
            present = [name for name in names if name in file.schema_arrow.names] or file.schema_arrow.names[
                :1
            ]
            rows = max(1, min(chunk_bytes, 32 << 20) * part.rows // max(1, part.nbytes))
            for batch in file.iter_batches(rows, part.row_groups, present, use_threads=False):
                yield tables.conform(pa.Table.from_batches([batch]), schema).replace_schema_metadata()


def _width(kind: pa.DataType) -> int:
    """The fewest bytes that a value takes in memory, however well it is encoded in the file."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return int(kind.storage_type.list_size * _width(kind.value_type))
    return max(1, kind.bit_width // 8) if pa.types.is_primitive(kind) and not pa.types.is_null(kind) else 8


def _footer(file: File) -> Iterator[tuple[pa.Schema, list[files.Part]]]:
    with file.filesystem.open_input_file(file.path) as stream:
        opened = pq.ParquetFile(stream)
    schema, metadata = opened.schema_arrow, opened.metadata
    schema = pa.schema([(f.name, f.type) for f in schema if not f.name.startswith("__index_level_")])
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
        return super().decorate(table, file).filter(self.format.filter)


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
            if ObjectType() in schema.types and not self._format.allow_pickle:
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

    def works(self, request: ReadRequest) -> list[Work]:
        format = replace(self._format, common=self._footers[0])
        if format.filter is None:
            return self.works_with(replace(self.reader, format=format), request)
        reader = _FilteringReader(
            format, self.reader.partitioning, self.reader.partition_schema, self.reader.include_paths
        )
        return self.works_with(reader, replace(request, limit=None))
