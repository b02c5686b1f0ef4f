"""Methods that write the dataset as a folder of files, all of which appear at the end or not at all.

Beside their own options they take `filesystem`, `mode`, `resume`, `min_rows_per_file`, `max_rows_per_file`,
`try_create_dir`, `arrow_open_stream_args`, `concurrency` and `ray_remote_args`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from obsray.data import arguments, compute
from obsray.data.datasource import RowBasedFileDatasink, SaveMode
from obsray.data.datasource.file_datasink import FileDatasink
from obsray.data.io import custom, encoders, orc, paths, records, web_datasets
from obsray.data.io.commits import Folder
from obsray.data.io.sink import Sink
from obsray.data.runs.base import Base
from obsray.data.runs.writer import Writer

_UNSUPPORTED = ("filename_provider", "catalog", "min_bytes_per_file", "pandas_json_args_fn")


class WritingMethods(Base):
    """The `write_*` methods of a dataset."""

    def write_parquet(
        self, path: paths.Path, *, partition_cols: Sequence[str] | None = None, **options: Any
    ) -> None:
        """`partition_cols` make folders such as `year=2024`. Other options go to `ParquetWriter`."""
        self._write(encoders.ParquetEncoder, path, partition_cols=partition_cols, **options)

    def write_csv(self, path: paths.Path, **options: Any) -> None:
        """Other options go to pyarrow's `WriteOptions`, or are `write_options` itself."""
        self._write(encoders.CsvEncoder, path, **options)

    def write_json(
        self, path: paths.Path, *, force_ascii: bool = False, nan_as_null: bool = False, **options: Any
    ) -> None:
        """One object a line, in UTF-8. `force_ascii` escapes all other characters.

        JSON has no NaN, so it is an error unless `nan_as_null` is set.
        """
        for name, only in (("orient", "records"), ("lines", True), ("date_format", "iso")):
            if options.pop(name, only) != only:
                raise NotImplementedError(f"write_json() supports only {name}={only!r}")
        encoder = encoders.AsciiJsonEncoder if force_ascii else encoders.JsonEncoder
        self._write(encoder, path, {"nan_as_null": True} if nan_as_null else None, **options)

    def write_numpy(self, path: paths.Path, *, column: str, **options: Any) -> None:
        """One column, as `.npy` files."""
        selected = self._derive(self._plan).select_columns([column])
        selected._write(encoders.NumpyEncoder, path, **options)
        self._stats = selected._stats

    def write_orc(self, path: paths.Path, **options: Any) -> None:
        """Other options go to pyarrow's `ORCWriter`."""
        self._write(orc.OrcEncoder, path, **options)

    def write_tfrecords(self, path: paths.Path, **options: Any) -> None:
        """A `tf.train.Example` for each row. Needs `obsray[tfrecords]`."""
        self._write(records.TfRecordsEncoder, path, **options)

    def write_webdataset(self, path: paths.Path, *, encoder: Any = True, **options: Any) -> None:
        """Tar files with a member for each value, named by `__key__` and the column. Needs `obsray[webdataset]`."""
        self._write(
            web_datasets.WebDatasetEncoder, path, {"encoder": arguments.codec("encoder", encoder)}, **options
        )

    def write_images(self, path: paths.Path, column: str, file_format: str = "png", **options: Any) -> None:
        """One column's arrays, each as an image file."""
        self._write_files(custom.ImagesDatasink(path, column, file_format), **options)

    def _write_files(self, datasink: FileDatasink, **options: Any) -> None:
        each_row = {"max_rows_per_file": 1} if isinstance(datasink, RowBasedFileDatasink) else {}
        options = datasink.file_options | options | each_row
        self._write(custom.encoder_for(datasink), datasink.path, {"datasink": datasink}, **options)

    def _write(
        self,
        encoder: type[encoders.Encoder],
        path: paths.Path,
        own: Mapping[str, Any] | None = None,
        /,
        *,
        partition_cols: Sequence[str] | None = None,
        filesystem: Any = None,
        mode: SaveMode | str = SaveMode.APPEND,
        resume: bool | None = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Mapping[str, Any] | None = None,
        min_rows_per_file: int | None = None,
        max_rows_per_file: int | None = None,
        num_rows_per_file: int | None = None,
        concurrency: int | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        method = f"write_{encoder.name.lower()}"
        arguments.refuse(method, {name: options.pop(name, None) for name in _UNSUPPORTED})
        for name in ("arrow_parquet_args_fn", "arrow_csv_args_fn", "arrow_orc_args_fn"):
            options |= (options.pop(name, None) or dict)()
        encoder.check(method, options)
        options |= own or {}
        least = arguments.optional_whole("min_rows_per_file", min_rows_per_file or num_rows_per_file)
        most = arguments.optional_whole(
            "max_rows_per_file", max_rows_per_file or num_rows_per_file, least or 1
        )
        compression = arguments.compression(arrow_open_stream_args, None)
        if compression and encoder in (encoders.ParquetEncoder, orc.OrcEncoder):
            options, compression = {"compression": compression, **options}, None
        by = arguments.names("partition_cols", partition_cols) if partition_cols else []
        if SaveMode(mode) == SaveMode.OVERWRITE_PARTITIONS and not by:
            raise ValueError("mode='overwrite_partitions' needs partition_cols, which write_parquet takes")
        if SaveMode(mode) == SaveMode.UPSERT:
            raise NotImplementedError(f"{method}() does not support mode='upsert', which write_iceberg() has")
        sink = Sink(Folder(*paths.locate(path, filesystem)), encoder, options, by, compression, least, most)
        how = compute.resolve(None, None, concurrency, ray_remote_args)
        started = functools.partial(setattr, self, "_stats")
        writer = Writer(self._plan, self._context, self._name, sink, how, SaveMode(mode), started)
        writer.run(self._context.checkpoint_config is not None if resume is None else resume, try_create_dir)
