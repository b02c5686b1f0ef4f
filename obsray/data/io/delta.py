"""Delta Lake tables. The `deltalake` library reads and commits the log, and tasks read and write the files."""

import datetime as dt
import decimal
import functools
import itertools
import json
import os
import re
import time
import urllib.parse
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs

from obsray.data import extras
from obsray.data.blocks import keys, storing, tables, types
from obsray.data.datasource import HIVE_NULL, Datasink, SaveMode, WriteResult
from obsray.data.datasource.datasink import TaskContext
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.expressions import analysis
from obsray.data.io import files, storage
from obsray.data.io.encoders import ParquetEncoder
from obsray.data.io.parquet import Parquet, ParquetSource
from obsray.data.io.paths import File, locate
from obsray.data.io.source import ReadRequest, Source, no_rows
from obsray.data.work.pieces import Work

Options = Mapping[str, str] | None
_WRITER_FEATURES = {"appendOnly", "invariants", "timestampNtz"}


def located(path: Any) -> str:
    text: str = os.fspath(path)
    if text.startswith("file://"):
        folder = urllib.parse.unquote(urllib.parse.urlparse(text).path)
    elif "://" in text:
        return text
    else:
        folder = os.path.abspath(os.path.expanduser(text))
    # The library follows links, and then decodes the path once too often.
    if escape := re.search("%[0-9a-fA-F]{2}", real := os.path.realpath(folder)):
        raise ValueError(
            f"deltalake cannot use the folder {real}, because it reads {escape[0]!r} as an escape and looks in "
            "another folder. Use a path without it."
        )
    return folder


def _root(uri: str, options: Options) -> tuple[pafs.FileSystem, str]:
    """A file system, and the prefix of the table's files in it."""
    if "://" not in uri:
        return locate(uri)[0], f"{uri}/"
    return pafs.PyFileSystem(extras.load("deltalake.fs", "delta").DeltaStorageHandler(uri, options)), ""


def _first_line(error: Exception) -> str:
    """The library's messages may go on with a backtrace of its Rust code."""
    return str(error).strip().partition("\n")[0]


def _has_exact_bounds(kind: pa.DataType) -> bool:
    """The log's bounds of text, times and decimals are cut short or rounded."""
    return bool(pa.types.is_integer(kind) or kind == pa.date32())


@dataclass(frozen=True)
class _LoggedFile(File):
    """A file, with the partition values that the log has for it."""

    values: tuple[pa.Scalar, ...] = ()


@dataclass(frozen=True)
class _Reader(files.Reader):
    """Adds the log's partition values, each column in its place in the table."""

    order: Sequence[str] = ()

    def decorate(self, table: pa.Table, file: File) -> pa.Table:
        assert isinstance(file, _LoggedFile)
        for name, value in zip(self.partition_schema.names, file.values, strict=True):
            table = tables.with_column(table, name, pa.repeat(value, len(table)))
        return super().decorate(
            table.select([name for name in self.order if name in table.column_names]), file
        )


class DeltaSource(Source):
    """One version of a table. The log's statistics rule out files before any is opened."""

    name = "ReadDelta"

    def __init__(
        self,
        uri: str,
        version: Any,
        options: Options,
        partition_filters: Any,
        include_paths: bool,
        shuffle: Any,
    ) -> None:
        library = extras.load("deltalake", "delta")
        try:
            table = library.DeltaTable(uri, version, storage_options=options)
            # It also refuses the tables whose files are not the whole truth, as with deletion vectors.
            dataset = table.to_pyarrow_dataset(file_pruning_predicate=partition_filters)
        except library.exceptions.DeltaError as error:
            raise ReadError(f"{uri}: {_first_line(error)}") from error
        self._table_schema = pa.schema([(field.name, field.type) for field in dataset.schema])
        self._by = pa.schema([self._table_schema.field(name) for name in table.metadata().partition_columns])
        self._include_paths, self._shuffle = include_paths, shuffle
        self._files: list[File] = []
        self._bounds, self._rows = tables.nothing(), 0
        if dataset.files:
            self._list(
                pa.table(table.get_add_actions(flatten=False)), set(dataset.files), *_root(uri, options)
            )

    def _list(self, log: pa.Table, wanted: set[str], filesystem: pafs.FileSystem, prefix: str) -> None:
        names = pa.array(map(urllib.parse.unquote, log["path"].to_pylist()), pa.string())
        log = tables.with_column(log, "path", names)
        log = tables.where(log, pc.is_in(names, pa.array(wanted, pa.string())))
        if len(log) != len(wanted) or any("://" in name for name in wanted):
            raise ReadError(
                f"{prefix or 'the table'} has files outside its own folder, as a shallow clone does"
            )
        log = keys.sort(log, keys.ascending(["modification_time", "path"]))
        parts = [tables.cast(f.name, pc.struct_field(log["partition"], [f.name]), f.type) for f in self._by]
        for row, (name, size) in enumerate(
            zip(log["path"].to_pylist(), log["size_bytes"].to_pylist(), strict=True)
        ):
            self._files.append(
                _LoggedFile(filesystem, prefix + name, size, name, None, tuple(p[row] for p in parts))
            )
        bounds = {"file": log["path"]}
        for name, values in zip(self._by.names, parts, strict=True):
            bounds[f"min:{name}"] = bounds[f"max:{name}"] = values
        both = {"min", "max"} <= {*log.column_names}
        for field in log["min"].type if both else ():
            if (
                _has_exact_bounds(field.type)
                and field.name in log["max"].type.names
                and field.name not in self._by.names
            ):
                bounds |= {
                    f"{end}:{field.name}": pc.struct_field(log[end], [field.name]) for end in ("min", "max")
                }
        self._bounds, self._rows = pa.table(bounds), pc.sum(log["num_records"]).as_py() or 0

    def schema(self) -> pa.Schema:
        return (
            self._table_schema.append(pa.field("path", pa.string()))
            if self._include_paths
            else self._table_schema
        )

    def rows_at_least(self) -> int:
        return self._rows

    def files(self) -> list[str]:
        return [file.path for file in self._files]

    def works(self, request: ReadRequest) -> list[Work]:
        chosen = self._files
        if chosen and not self._shuffle and request.hints is not None and request.hints.condition is not None:
            chosen = list(
                itertools.compress(chosen, analysis.may_match(request.hints.condition, self._bounds))
            )
        if not chosen:
            return [Work(functools.partial(no_rows, self.schema()))]
        stored = pa.schema([field for field in self._table_schema if field.name not in self._by.names])
        source = ParquetSource(Parquet(None, stored), chosen, None, self._include_paths, self._shuffle)
        source.reader = _Reader(
            source.reader.format, None, self._by, self._include_paths, self._table_schema.names
        )
        return source.works(request)


def _partition_text(name: str, value: Any) -> str | None:
    if value == "" or isinstance(value, bytes | float):
        raise SchemaError(f"Delta Lake cannot keep {value!r} as a value of the partition column {name!r}")
    if isinstance(value, dt.datetime):
        return value.replace(tzinfo=None).isoformat(" ", "microseconds")
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _statistics(table: pa.Table) -> str:
    flat = [field for field in table.schema if not pa.types.is_nested(field.type)][:32]
    ends = {f.name: pc.min_max(table[f.name]).as_py() for f in flat if _has_exact_bounds(f.type)}
    known = {
        f"{end}Values": {name: pair[end] for name, pair in ends.items() if pair[end] is not None}
        for end in ("min", "max")
    }
    nulls = {field.name: table[field.name].null_count for field in flat}
    return json.dumps({"numRecords": len(table), **known, "nullCount": nulls}, default=str)


class DeltaDatasink(Datasink[list[dict[str, Any]]]):
    """Tasks write files that no reader sees until one commit adds them all."""

    def __init__(
        self,
        uri: str,
        mode: SaveMode,
        by: Sequence[str] | None,
        options: Options,
        merges: bool,
        about: dict[str, Any],
    ) -> None:
        self._uri, self._mode, self._options, self._merges, self._about = uri, mode, options, merges, about
        library = extras.load("deltalake", "delta")
        exists = library.DeltaTable.is_deltatable(uri, options)
        self._table = library.DeltaTable(uri, storage_options=options) if exists else None
        self._by = list(self._table.metadata().partition_columns if self._table else by or ())
        self._schema = pa.schema(self._table.schema().to_arrow() if self._table else [])
        self._added: list[pa.Field] = []
        self._id = f"{time.time_ns() // 1000:014x}"
        if self._table and mode in (SaveMode.ERROR, SaveMode.CREATE):
            raise ValueError(f"{uri} exists already; set mode='append' or mode='overwrite'")
        if self._table and by is not None and list(by) != self._by:
            raise ValueError(f"partition_by is {list(by)}, and the table is partitioned by {self._by}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    @property
    def is_wanted(self) -> bool:
        return not (self._table and self._mode == SaveMode.IGNORE)

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        assert schema is not None
        library = extras.load("deltalake", "delta")
        if self._table and (rule := self._unkept_rule()):
            raise NotImplementedError(f"write_delta() cannot write to {self._uri}, since it has {rule}")
        self._added = [
            storing.plain_field("Delta Lake", f) for f in schema if f.name not in self._schema.names
        ]
        if self._added and self._table and not self._merges:
            raise SchemaError(
                f"the table lacks the column {self._added[0].name!r}; set schema_mode='merge' to add it"
            )
        for field in self._added:
            try:
                if any(map(pa.types.is_null, types.within(field.type))):
                    raise ValueError("it has only nulls, so give it a type")
                library.Schema.from_arrow(pa.schema([field]))
            except Exception as error:
                raise storing.cannot_hold("Delta Lake", field, _first_line(error)) from None
        self._schema = pa.schema([*self._schema, *self._added])
        if len({name.lower() for name in self._schema.names}) < len(self._schema):
            raise SchemaError(f"Delta Lake cannot tell names apart by case alone: {self._schema.names}")
        tables.require(self._schema, self._by)
        if len(self._by) == len(self._schema):
            raise SchemaError("the dataset has no column to write, beside those of partition_by")

    def _unkept_rule(self) -> str | None:
        """What the table asks of its writers, that this one does not do."""
        assert self._table is not None
        protocol, settings = self._table.protocol(), self._table.metadata().configuration
        notes = {note for field in self._table.schema().fields for note in field.metadata}
        rules = [
            *(name for name in protocol.writer_features or () if name not in _WRITER_FEATURES),
            *(name for name in settings if name.startswith("delta.constraints.")),
            *(
                name
                for name in notes
                if name.startswith(
                    ("delta.invariants", "delta.generation", "delta.identity", "delta.columnMapping")
                )
            ),
        ]
        return rules[0] if rules else None

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> list[dict[str, Any]]:
        added = []
        for number, table in enumerate(
            tables.gathered(storing.exactly(block, self._schema) for block in blocks)
        ):
            table = keys.sort(table, keys.ascending(self._by)) if self._by else table
            for start, stop in itertools.pairwise(keys.run_edges(table, self._by)):
                added.append(self._file(table.slice(start, stop - start), f"{ctx.task_idx:08}-{number:05}"))
        return added

    def _file(self, table: pa.Table, place: str) -> dict[str, Any]:
        values = {name: _partition_text(name, table[name][0].as_py()) for name in self._by}
        quote = functools.partial(urllib.parse.quote, safe="")
        folder = "".join(f"{quote(n)}={HIVE_NULL if v is None else quote(v)}/" for n, v in values.items())
        name = f"{folder}part-{self._id}-{place}-{uuid.uuid4().hex}.parquet"
        (filesystem, prefix), table = _root(self._uri, self._options), table.drop_columns(self._by)
        if prefix:
            storage.make_folder(filesystem, prefix + folder)
        encoder = ParquetEncoder(filesystem.open_output_stream(prefix + name), table.schema, {})
        encoder.write(table)
        encoder.close()
        size = filesystem.get_file_info(prefix + name).size
        return {"path": name, "size": size, "partition_values": values, "stats": _statistics(table)}

    def on_write_complete(self, write_result: WriteResult[list[dict[str, Any]]]) -> None:
        library, commits = extras.load("deltalake", "delta"), extras.load("deltalake.transaction", "delta")
        now, schema = time.time_ns() // 10**6, library.Schema.from_arrow(self._schema)
        actions = [
            commits.AddAction(**file, modification_time=now, data_change=True)
            for added in write_result.write_returns
            for file in added
        ]
        if self._table is None:
            commits.create_table_with_add_actions(
                self._uri, schema, actions, "error", self._by, storage_options=self._options, **self._about
            )
            return
        if self._added:
            self._table.alter.add_columns(library.Schema.from_arrow(pa.schema(self._added)).fields)
        mode = "overwrite" if self._mode == SaveMode.OVERWRITE else "append"
        self._table.create_write_transaction(actions, mode, self._table.schema(), self._by)
