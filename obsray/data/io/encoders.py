"""Writes tables to one open file."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from obsray.data.blocks import batches, columns, types
from obsray.data.exceptions import SchemaError


class Encoder:
    name: str
    extension: str

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        self.stream = stream

    def write(self, table: pa.Table) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.stream.close()


class ParquetEncoder(Encoder):
    name, extension = "Parquet", "parquet"
    _ROW_GROUP_BYTES = 4 << 20

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        import pyarrow.parquet as pq

        super().__init__(stream, schema, options)
        options = dict(options)
        self._row_group_size = options.pop("row_group_size", None)
        self._writer = pq.ParquetWriter(stream, schema, **options)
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
            self._writer.write_table(pa.concat_tables(self._held), self._row_group_size)
            self._held, self._held_bytes = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()
        super().close()


class CsvEncoder(Encoder):
    name, extension = "CSV", "csv"

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        import pyarrow.csv as pacsv

        super().__init__(stream, schema, options)
        for field in schema:
            if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
                raise SchemaError(
                    f"the column {field.name!r} is {types.describe(field.type)}, which CSV cannot hold. "
                    "Use write_parquet or write_json."
                )
        write_options = options.get("write_options") or pacsv.WriteOptions(**options)
        self._writer = pacsv.CSVWriter(stream, schema, write_options=write_options)

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(table)

    def close(self) -> None:
        self._writer.close()
        super().close()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise SchemaError(f"JSON cannot hold a {type(value).__name__}. Use write_parquet.")


class JsonEncoder(Encoder):
    """One object a line. Floats keep every digit, times are ISO 8601, bytes are base64, NaN is null."""

    name, extension = "JSON", "json"

    def write(self, table: pa.Table) -> None:
        encoder = msgspec.json.Encoder(enc_hook=_plain)
        for start in range(0, len(table), 8192):
            self.stream.write(encoder.encode_lines(list(batches.to_rows(table.slice(start, 8192)))))


class NumpyEncoder(Encoder):
    name, extension = "Numpy", "npy"

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        self._held: list[pa.Table] = []

    def write(self, table: pa.Table) -> None:
        self._held.append(table)

    def close(self) -> None:
        np.lib.format.write_array(self.stream, columns.to_numpy(pa.concat_tables(self._held).column(0)))
        super().close()
