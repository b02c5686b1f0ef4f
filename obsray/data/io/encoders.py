"""Writes tables to one open file."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data import arguments
from obsray.data.blocks import batches, columns, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.io import csv_lines


@contextlib.contextmanager
def _naming(format: str, field: pa.Field) -> Iterator[None]:
    try:
        yield
    except columns.CONVERSION_ERRORS as error:
        remedy = "" if format == "Parquet" else " Use write_parquet."
        raise SchemaError(
            f"{format} cannot hold the column {field.name!r} ({types.describe(field.type)}): {error}.{remedy}"
        ) from None


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    array = columns.decoded(array.storage if isinstance(array, pa.ExtensionArray) else array)
    if pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from _leaves(member)
    elif types.is_list(array.type) or pa.types.is_map(array.type):
        yield from _leaves(columns.items_of(array)[0])
    else:
        yield array


def _check_seconds(array: pa.Array) -> None:
    """Parquet has no unit of seconds."""
    for leaf in _leaves(array):
        if pa.types.is_timestamp(leaf.type) and leaf.type.unit == "s":
            leaf.cast(pa.timestamp("ms", leaf.type.tz))


class Encoder:
    """Writes tables to one open file, in one format."""

    name: str
    extension: str
    takes_options = False
    has_types = True
    """Whether the files of one write must agree on a schema."""

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        self.stream = stream

    @classmethod
    def check(cls, method: str, options: Mapping[str, Any]) -> None:
        """Raises for an option that it does not take, before anything is computed."""
        if not cls.takes_options:
            arguments.refuse(method, options)
        elif options:
            cls(pa.BufferOutputStream(), pa.schema({"x": pa.int64()}), options)

    def write(self, table: pa.Table) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.stream.close()


class ParquetEncoder(Encoder):
    """Writes one Parquet file."""

    name, extension = "Parquet", "parquet"
    takes_options = True
    _ROW_GROUP_BYTES = 4 << 20

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        import pyarrow.parquet as pq

        super().__init__(stream, schema, options)
        options = dict(options)
        self._row_group_size = options.pop("row_group_size", None)
        try:
            self._writer = pq.ParquetWriter(stream, schema, **options)
        except pa.ArrowNotImplementedError as error:
            for field in schema:
                with _naming("Parquet", field):
                    pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
            raise error
        self._held: list[pa.Table] = []
        self._held_bytes = 0

    def write(self, table: pa.Table) -> None:
        # Each write is a row group, and small ones make a file slow to read.
        self._held.append(table)
        self._held_bytes += table.nbytes
        if self._held_bytes >= self._ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._held:
            table = pa.concat_tables(self._held)
            self._held, self._held_bytes = [], 0
            for field in table.schema:
                if any(getattr(part, "unit", None) == "s" for part in types.within(field.type)):
                    with _naming("Parquet", field):
                        _check_seconds(columns.single(table[field.name]))
            self._writer.write_table(table, self._row_group_size)

    def close(self) -> None:
        self._flush()
        self._writer.close()
        super().close()


class CsvEncoder(Encoder):
    """Writes one CSV file, with its header."""

    name, extension = "CSV", "csv"
    takes_options = True

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        import pyarrow.csv as pacsv

        super().__init__(stream, schema, options)
        for field in schema:
            if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
                raise SchemaError(
                    f"the column {field.name!r} is {types.describe(field.type)}, which CSV cannot hold. "
                    "Use write_parquet or write_json."
                )
        self._options = options.get("write_options") or pacsv.WriteOptions(**options)
        names = pa.schema([(name, pa.string()) for name in schema.names])
        pacsv.write_csv(tables.empty(names), stream, self._options)

    def write(self, table: pa.Table) -> None:
        for part in tables.cut_to_size(table, 1 << 20) if len(table) else ():
            self.stream.write(csv_lines.of(part, self._options))


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        raise ValueError(f"{value} is out of the range of ISO 8601")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it has a {type(value).__name__}")


def _floats(column: pa.ChunkedArray) -> Iterator[pa.Array]:
    if types.holds_pickles(column.type):
        values = msgspec.to_builtins(columns.to_values(column), enc_hook=_plain)
        yield pa.array(list(_not_finite(values)), pa.float64())
    else:
        leaves = _leaves(columns.single(column))
        yield from (leaf.cast(pa.float64()) for leaf in leaves if pa.types.is_floating(leaf.type))


def _not_finite(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _not_finite(item)
    elif isinstance(value, float) and not math.isfinite(value):
        yield value


class JsonEncoder(Encoder):
    """One object a line. Floats keep every digit, times are ISO 8601, and bytes are base64."""

    name, extension = "JSON", "json"

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        self._nan_as_null = options.get("nan_as_null", False)

    def write(self, table: pa.Table) -> None:
        encoder = msgspec.json.Encoder(enc_hook=_plain)
        for start in range(0, len(table), 8192):
            part = table.slice(start, 8192)
            for field, column in zip(part.schema, part.columns, strict=True):
                with _naming("JSON", field):
                    for floats in _floats(column):
                        if pc.is_inf(floats).true_count:
                            raise ValueError("it has an infinite number")
                        if not self._nan_as_null and pc.is_nan(floats).true_count:
                            raise ValueError("it has NaN, which only nan_as_null=True writes, as null")
            try:
                lines = encoder.encode_lines(list(batches.to_rows(part)))
            except columns.CONVERSION_ERRORS:
                for field, column in zip(part.schema, part.columns, strict=True):
                    with _naming("JSON", field):
                        encoder.encode(columns.to_values(column))
                raise
            self.stream.write(self._escaped(lines))

    def _escaped(self, lines: bytes) -> bytes:
        return lines


class AsciiJsonEncoder(JsonEncoder):
    def _escaped(self, lines: bytes) -> bytes:
        return re.sub(r"[^\x00-\x7f]+", lambda text: json.dumps(text[0])[1:-1], lines.decode()).encode()


class NumpyEncoder(Encoder):
    """Writes one column as one `.npy` file."""

    name, extension = "Numpy", "npy"

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        self._held: list[pa.Table] = []

    def write(self, table: pa.Table) -> None:
        field = table.schema.field(0)
        column = columns.decoded(columns.single(table.column(0)))
        with _naming("A .npy file", field):
            if pa.types.is_integer(column.type) and column.null_count:
                raise ValueError("it has nulls")
            if getattr(column.type, "tz", None):
                raise ValueError("it has a time zone")
        self._held.append(table)

    def close(self) -> None:
        if self._held:
            table = pa.concat_tables(self._held)
            column = columns.decoded(columns.single(table.column(0)))
            if pa.types.is_floating(column.type) and column.null_count:
                array = columns.to_stored_floats(column)
            else:
                (array,) = batches.to_batch(table, "numpy").values()
            np.lib.format.write_array(self.stream, array)
        super().close()
