"""The classes from which users make a writer of their own file format. Such a write is a transaction."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from obsray.data.block import BlockAccessor
from obsray.data.datasource.datasink import Datasink, TaskContext
from obsray.data.datasource.partitioning import SaveMode


class FileDatasink(Datasink[None]):
    """Says where the files go. obsray opens, names and commits them, as for `write_parquet`."""

    def __init__(
        self,
        path: Any,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        open_stream_args: Mapping[str, Any] | None = None,
        file_format: str | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        self.path = path
        self.file_format = file_format
        self.file_options: dict[str, Any] = {
            "filesystem": filesystem, "try_create_dir": try_create_dir, "arrow_open_stream_args": open_stream_args,
            "mode": mode,
        }  # fmt: skip

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> None:
        raise TypeError("a file sink's files are written by Dataset.write_datasink")


class RowBasedFileDatasink(FileDatasink):
    """Subclass it with `write_row_to_file`. Each row gets a file."""

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define write_row_to_file(self, row, file)")


class BlockBasedFileDatasink(FileDatasink):
    """Subclass it with `write_block_to_file`. Each task's rows get a file."""

    def __init__(self, path: Any, *, min_rows_per_file: int | None = None, **options: Any) -> None:
        super().__init__(path, **options)
        self.file_options["min_rows_per_file"] = min_rows_per_file

    def write_block_to_file(self, block: BlockAccessor, file: pa.NativeFile) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define write_block_to_file(self, block, file)")
