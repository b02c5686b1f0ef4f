"""Runs users' own sources and sinks."""

import copy
import functools
import inspect
import io
import itertools
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import pyarrow as pa

from obsray.data.block import BlockAccessor
from obsray.data.blocks import batches, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.context import DataContext
from obsray.data.datasource import Datasink, Datasource, FileBasedDatasource, ReadTask, RowBasedFileDatasink
from obsray.data.datasource.datasink import TaskContext
from obsray.data.datasource.file_datasink import FileDatasink
from obsray.data.exceptions import SchemaError
from obsray.data.io.encoders import Encoder
from obsray.data.io.files import Format, Part
from obsray.data.io.source import ReadRequest, Source
from obsray.data.work.pieces import Work
from obsray.data.work.stages import Needed, Stage


def _as_table(block: Any) -> pa.Table:
    """A copy, since the user's code may fill the same array again."""
    return batches.from_batch(block, batches.Origins())


def _read(task: ReadTask, _: list[Chunk]) -> Iterator[Chunk]:
    files = tuple(getattr(task.metadata, "input_files", None) or ())[: tables.MAX_FILES]
    left = task.per_task_row_limit
    for table in map(_as_table, task()):
        yield Chunk(table.slice(0, left), files)
        if left is not None and (left := left - len(table)) <= 0:
            return


@dataclass
class CustomSource(Source):
    """A `Datasource`. Its tasks' row counts and schemas are the user's guesses, so no result rests on them."""

    datasource: Datasource
    context: DataContext

    def __post_init__(self) -> None:
        self.name = f"Read{self.datasource.get_name()}"

    def works(self, request: ReadRequest) -> list[Work]:
        make = self.datasource.get_read_tasks
        offered: dict[str, Any] = {"per_task_row_limit": request.limit, "data_context": self.context}
        taken = {name: value for name, value in offered.items() if name in inspect.signature(make).parameters}
        tasks = make(request.tasks_for(self.datasource.estimate_inmemory_data_size() or 0), **taken)
        works = []
        for task in tasks:
            if not isinstance(task, ReadTask):
                raise TypeError(
                    f"get_read_tasks() of {self.name} gave a {type(task).__name__}, not a ReadTask"
                )
            works.append(Work(functools.partial(_read, task)))
        return works or [Work(iter)]


class CustomFormat(Format):
    """The format that a `FileBasedDatasource` reads."""

    def __init__(self, datasource: FileBasedDatasource) -> None:
        self.name = datasource.get_name()
        self._datasource = copy.copy(datasource)
        # Its list of paths would go to every task.
        self._datasource.file_options = {}

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            yield from map(_as_table, self._datasource._read_stream(stream, part.file.path))


class CustomWrite(Stage):
    """Calls a `Datasink`. Its result is one row, with what the call returned."""

    has_schema = False
    writes = holds_user_code = True

    def __init__(self, datasink: Datasink[Any]) -> None:
        self.name = f"Write{datasink.get_name()}"
        self.datasink = datasink
        self.batch_size = datasink.min_rows_per_write
        self.stands_alone = self.batch_size is not None

    def run(self, blocks: Iterator[pa.Table], task: int) -> Iterator[pa.Table]:
        sizes: list[tuple[int, int]] = []
        failures: list[Exception] = []

        def counted() -> Iterator[pa.Table]:
            try:
                for table in filter(len, blocks):
                    sizes.append((len(table), table.nbytes))
                    yield table
            except Exception as error:
                failures.append(error)
                raise

        given = counted()
        returned = []
        if first := list(itertools.islice(given, 1)):
            result = self.datasink.write(itertools.chain(first, given), TaskContext(task, self.name))
            returned.append(cloudpickle.dumps(result))
        if failures:
            # The sink caught the error of an earlier stage, and so has only some of the rows.
            raise failures[0]
        totals = [[sum(size[i] for size in sizes)] * len(returned) for i in (0, 1)]
        yield pa.table([*totals, returned], schema=_RESULT)


_RESULT = pa.schema({"rows": pa.int64(), "bytes": pa.int64(), "returned": pa.large_binary()})


def returned(result: pa.Table) -> list[Any]:
    return list(map(pickle.loads, result["returned"].to_pylist()))


class _CustomEncoder(Encoder):
    """Gives one file's rows to the `FileDatasink` in its options."""

    has_types = False

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        self._datasink = options["datasink"]
        self._held: list[pa.Table] = []

    def write(self, table: pa.Table) -> None:
        self._held.append(table)

    def close(self) -> None:
        table = tables.concat(self._held)
        if isinstance(self._datasink, RowBasedFileDatasink):
            self._datasink.write_row_to_file(next(batches.to_rows(table)), self.stream)
        else:
            self._datasink.write_block_to_file(BlockAccessor(table), self.stream)
        super().close()


class ImagesDatasink(RowBasedFileDatasink):
    """Saves one column's arrays with Pillow."""

    def __init__(self, path: Any, column: str, file_format: str) -> None:
        from PIL import Image

        super().__init__(path, file_format=file_format)
        self._column, self._format = column, Image.registered_extensions().get(f".{file_format.lower()}")
        if self._format is None:
            raise ValueError(
                f"file_format must be one that Pillow writes, such as 'png', not {file_format!r}"
            )

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        from PIL import Image

        if not hasattr(row.get(self._column), "shape"):
            raise SchemaError(
                f"the column {self._column!r} must have an array in each row; the columns are {list(row)}"
            )
        buffer = io.BytesIO()
        Image.fromarray(row[self._column]).save(buffer, self._format)
        file.write(buffer.getvalue())


def encoder_for(datasink: FileDatasink) -> type[Encoder]:
    extension = (datasink.file_format or "bin").lstrip(".")
    if not extension.replace(".", "").isalnum():
        raise ValueError(f"file_format must be an extension such as 'png', not {datasink.file_format!r}")
    return type("CustomEncoder", (_CustomEncoder,), {"name": datasink.get_name(), "extension": extension})
