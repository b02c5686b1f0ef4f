"""The class from which users make a reader of their own file format."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from obsray.data.datasource.datasource import Datasource


class FileBasedDatasource(Datasource):
    """Subclass it with `_read_stream`. Files are found and divided as for `read_csv`, with the same options."""

    _FILE_EXTENSIONS: ClassVar[Sequence[str] | None] = None

    def __init__(
        self,
        paths: Any,
        *,
        filesystem: Any = None,
        open_stream_args: Mapping[str, Any] | None = None,
        partition_filter: Any = None,
        partitioning: Any = None,
        ignore_missing_paths: bool = False,
        shuffle: Any = None,
        include_paths: bool = False,
        file_extensions: Sequence[str] | None = None,
    ) -> None:
        self.file_options = {
            "paths": paths, "filesystem": filesystem, "arrow_open_stream_args": open_stream_args,
            "partition_filter": partition_filter, "partitioning": partitioning, "shuffle": shuffle,
            "ignore_missing_paths": ignore_missing_paths, "include_paths": include_paths,
            "file_extensions": file_extensions,
        }  # fmt: skip

    def _read_stream(self, f: pa.NativeFile, path: str) -> Iterator[Any]:
        """Yields the blocks of one open file."""
        raise NotImplementedError(f"{type(self).__name__} must define _read_stream(self, f, path)")
