"""Reads and writes ORC, with pyarrow."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from obsray.data.blocks import storing, tables
from obsray.data.exceptions import ReadError
from obsray.data.io import files
from obsray.data.io.encoders import Encoder
from obsray.data.work.stages import Needed


def _stripes(stream: pa.NativeFile, needed: Needed) -> Iterator[pa.Table]:
    import pyarrow.orc as orc

    file = orc.ORCFile(stream)
    if len(set(file.schema.names)) < len(file.schema):
        raise ReadError(f"two of its columns have one name: {file.schema.names}.")
    names = files.pruned(file.schema.names, needed)
    # ORC takes a dot in a name for a path into a struct, and counts nested fields in an index.
    chosen = None if any("." in name for name in names) else names
    yield tables.empty(pa.schema([file.schema.field(name) for name in names]))
    for stripe in range(file.nstripes):
        yield pa.Table.from_batches([file.read_stripe(stripe, chosen)]).select(names)


class Orc(files.Format):
    name = "ORC"
    bytes_per_row = 500

    def read(self, part: files.Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.filesystem.open_input_file(part.file.path) as stream:
            yield from _stripes(stream, columns)


class OrcEncoder(Encoder):
    """Writes one ORC file. A column of nulls only, for which ORC has no type, is stored as text."""

    name, extension = "ORC", "orc"
    takes_options = True

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        import pyarrow.orc as orc

        super().__init__(stream, schema, options)
        fields = [f.with_type(pa.string()) if pa.types.is_null(f.type) else f for f in schema]
        self._schema = pa.schema([storing.plain_field("ORC", field, "ns") for field in fields])
        for field in self._schema:
            try:
                orc.write_table(tables.empty(pa.schema([field])), pa.BufferOutputStream())
            except pa.ArrowException as error:
                raise storing.cannot_hold("ORC", field, error) from None
        self._writer = orc.ORCWriter(stream, **options)

    def write(self, table: pa.Table) -> None:
        self._writer.write(storing.exactly(table, self._schema))

    def close(self) -> None:
        self._writer.close()
        super().close()


def reloaded(stream: pa.NativeFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows of a file that was written from this schema."""
    for table in filter(len, _stripes(stream, None)):
        for name in (field.name for field in schema if pa.types.is_null(field.type)):
            table = tables.with_column(table, name, pa.nulls(len(table)))
        yield table
