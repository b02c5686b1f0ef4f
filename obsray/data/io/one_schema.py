"""Gives all files of a write one schema. Tasks cannot know it in advance, so odd files are written again."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import building, tables, types
from obsray.data.blocks.tables import Chunk
from obsray.data.io import encoders, orc, sink
from obsray.data.io.sink import Sink, Written
from obsray.data.io.source import ReadRequest, Source
from obsray.data.work.pieces import Work


def odd_files(files: Sequence[Written], encoder: type[encoders.Encoder]) -> tuple[pa.Schema, list[Written]]:
    """The write's schema, and the files that would read differently. Raises if there is no such schema."""
    if not encoder.has_types:
        return pa.schema([]), []
    schemas = {
        data: pa.ipc.read_schema(pa.py_buffer(data)) for data in dict.fromkeys(f.schema for f in files)
    }
    common = tables.common_schema(schemas.values())
    first = next(iter(schemas.values()), common)
    # Text has no types, and JSON no header either.
    if issubclass(encoder, encoders.JsonEncoder) or all(schema.equals(first) for schema in schemas.values()):
        return common, []
    if encoder is encoders.CsvEncoder:
        return common, [file for file in files if schemas[file.schema].names != common.names]
    return common, [file for file in files if not schemas[file.schema].equals(common)]


@dataclass
class Rewrite(Source):
    """Its rows list the new files."""

    sink: Sink
    odd: Sequence[Written]
    common: pa.Schema
    name = "ConformFiles"

    def works(self, request: ReadRequest) -> list[Work]:
        count = min(len(self.odd), 2 * request.blocks)
        return [
            Work(functools.partial(_rewrite, self.sink, self.odd[i::count], self.common), inline=True)
            for i in range(count)
        ]

    def divisible(self, request: ReadRequest) -> bool:
        return False


def _rewrite(target: Sink, files: Sequence[Written], schema: pa.Schema, _: list[Chunk]) -> Iterator[Chunk]:
    made = []
    for file in files:
        encoder, new = target.create(target.renamed(file.name), schema)
        for table in _reloaded(target, file):
            encoder.write(tables.conform(_encoded_like(table, schema), schema))
        encoder.close()
        new.rows, new.bytes, new.kinds = file.rows, file.bytes, file.kinds
        made.append(new)
    yield Chunk(sink.listing(made))


def _encoded_like(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """A file may give the values of a dictionary plainly, and Arrow casts only text back."""
    for field in table.schema:
        if pa.types.is_dictionary(kind := schema.field(field.name).type) and not pa.types.is_dictionary(
            field.type
        ):
            table = tables.with_column(
                table, field.name, table[field.name].cast(kind.value_type).dictionary_encode()
            )
    return table


def _reloaded(target: Sink, file: Written) -> Iterator[pa.Table]:
    filesystem, path = target.folder.filesystem, target.folder.at(file.staged)
    schema = pa.ipc.read_schema(pa.py_buffer(file.schema))
    if target.encoder is encoders.ParquetEncoder:
        import pyarrow.parquet as pq

        with filesystem.open_input_file(path) as stream:
            for batch in pq.ParquetFile(stream).iter_batches(use_threads=False):
                yield pa.Table.from_batches([batch])
        return
    if target.encoder is orc.OrcEncoder:
        with filesystem.open_input_file(path) as stream:
            yield from orc.reloaded(stream, schema)
        return
    with filesystem.open_input_stream(path, compression=target.compression) as stream:
        if target.encoder is encoders.CsvEncoder:
            yield _csv(stream.read_buffer(), schema, target)
        else:
            array = np.load(io.BytesIO(stream.read()), allow_pickle=True)
            yield pa.table([building.from_stored_array(schema.names[0], array)], schema.names)


def _csv(text: pa.Buffer, schema: pa.Schema, target: Sink) -> pa.Table:
    import pyarrow.csv as pacsv

    written = target.options.get("write_options") or pacsv.WriteOptions(**target.options)

    def read(kinds: list[pa.DataType], quoted_nulls: bool) -> pa.Table:
        return pacsv.read_csv(
            text,
            pacsv.ReadOptions(
                column_names=schema.names,
                skip_rows_after_names=int(written.include_header),
                block_size=min(len(text) + 1, 1 << 30),
            ),
            pacsv.ParseOptions(delimiter=written.delimiter, newlines_in_values=True),
            pacsv.ConvertOptions(
                column_types=dict(zip(schema.names, kinds, strict=True)),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=quoted_nulls,
            ),
        )

    # A quoted empty cell is empty text, unless it starts a line of bare cells: that is a row of nulls.
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in schema.types]
    is_text = [types.is_text(kind) or types.is_bytes(kind) for kind in kinds]
    cells = read([pa.large_binary()] * len(kinds), quoted_nulls=False).columns
    of_nulls = functools.reduce(pc.and_, map(pc.is_null, cells[1:]), pc.equal(cells[0], b""))
    cells[0] = pc.if_else(of_nulls, None, cells[0])
    typed = read([pa.large_binary() if t else kind for t, kind in zip(is_text, kinds, strict=True)], True)
    made = [cells[i].cast(kinds[i]) if is_text[i] else typed.column(i) for i in range(len(kinds))]
    return pa.table(made, schema.names)
