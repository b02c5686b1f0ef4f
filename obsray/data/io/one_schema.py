"""Gives all files of a write one schema. Tasks cannot know it in advance, so odd files are written again."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from obsray.data.blocks import columns, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.execution.pieces import Work
from obsray.data.io import encoders, sink
from obsray.data.io.sink import Sink, Written
from obsray.data.io.source import ReadRequest, Source


def odd_files(files: Sequence[Written], encoder: type[encoders.Encoder]) -> tuple[pa.Schema, list[Written]]:
    """The write's schema, and the files that would read differently. Raises if there is no such schema."""
    schemas = {
        data: pa.ipc.read_schema(pa.py_buffer(data)) for data in dict.fromkeys(f.schema for f in files)
    }
    common = tables.common_schema(schemas.values())
    first = next(iter(schemas.values()), common)
    # Text has no types, and JSON no header either.
    if encoder is encoders.JsonEncoder or all(schema.equals(first) for schema in schemas.values()):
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
            encoder.write(tables.conform(table, schema))
        encoder.close()
        new.rows, new.bytes = file.rows, file.bytes
        made.append(new)
    yield Chunk(sink.listing(made))


def _reloaded(target: Sink, file: Written) -> Iterator[pa.Table]:
    filesystem, path = target.folder.filesystem, target.folder.at(file.staged)
    schema = pa.ipc.read_schema(pa.py_buffer(file.schema))
    if target.encoder is encoders.ParquetEncoder:
        import pyarrow.parquet as pq

        with filesystem.open_input_file(path) as stream:
            for batch in pq.ParquetFile(stream).iter_batches(use_threads=False):
                yield pa.Table.from_batches([batch])
        return
    with filesystem.open_input_stream(path, compression=target.compression) as stream:
        if target.encoder is encoders.CsvEncoder:
            yield _csv(stream.read_buffer(), schema, target)
        else:
            array = np.load(io.BytesIO(stream.read()), allow_pickle=True)
            yield pa.table([columns.from_numpy(array)], schema.names)


def _csv(text: pa.Buffer, schema: pa.Schema, target: Sink) -> pa.Table:
    import pyarrow.csv as pacsv

    written = target.options.get("write_options") or pacsv.WriteOptions(**target.options)

    def read(names: list[str], is_text: bool) -> pa.Table:
        return pacsv.read_csv(
            text,
            pacsv.ReadOptions(
                column_names=schema.names,
                skip_rows_after_names=int(written.include_header),
                block_size=min(len(text) + 1, 1 << 30),
            ),
            pacsv.ParseOptions(
                delimiter=written.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pacsv.ConvertOptions(
                column_types={
                    f.name: f.type.value_type if pa.types.is_dictionary(f.type) else f.type for f in schema
                },
                include_columns=names,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=not is_text,
            ),
        )

    # A quoted empty cell is empty text in a column of text. In any other it marks a row of nulls.
    table = read(schema.names, is_text=False)
    texts = [f.name for f in table.schema if pa.types.is_string(f.type) or pa.types.is_large_string(f.type)]
    for name, column in zip(texts, read(texts, is_text=True).columns if texts else (), strict=True):
        table = tables.with_column(table, name, column)
    return table
