"""Functions that make a dataset from files. Paths are listed at once; files are read when rows are needed.

Beside their own options they all take those of `read_files`, and resources such as `num_cpus`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from obsray.data import arguments, compute
from obsray.data.dataset import Dataset
from obsray.data.datasource import Partitioning
from obsray.data.io import decoding, formats, orc, paths as finding, records, web_datasets
from obsray.data.io.files import FileSource, Format
from obsray.data.io.inferred import HeaderedSource, InferredSource, TfRecordsSource, TypedSource
from obsray.data.io.parquet import Parquet, ParquetSource
from obsray.data.io.paths import Paths
from obsray.data.plan import nodes

_HIVE = Partitioning("hive")
_COMMON = compute.REMOTE_OPTIONS | {
    "filesystem", "partition_filter", "partitioning", "include_paths", "ignore_missing_paths", "shuffle",
    "file_extensions", "arrow_open_stream_args", "concurrency", "override_num_blocks", "parallelism",
    "ray_remote_args",
}  # fmt: skip


def read_files(
    source: type[FileSource],
    format: Format,
    paths: Paths,
    *,
    filesystem: Any = None,
    partition_filter: Callable[[list[str]], list[str]] | None = None,
    partitioning: Partitioning | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Any = None,
    file_extensions: Sequence[str] | None = None,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    parallelism: int = -1,
    **resources: Any,
) -> Dataset:
    how = compute.resolve(concurrency=concurrency, **resources)
    blocks = arguments.block_count(override_num_blocks, parallelism)
    format.compression = arguments.compression(arrow_open_stream_args, "detect")
    files = finding.find(paths, filesystem, file_extensions, ignore_missing_paths)
    if partition_filter is not None:
        kept = set(partition_filter([file.given for file in files]))
        files = [file for file in files if file.given in kept]
        if not kept:
            raise ValueError("partition_filter leaves no file to read")
    return Dataset(nodes.Read((), source(format, files, partitioning, include_paths, shuffle), how, blocks))


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    filter: Any = None,
    schema: pa.Schema | None = None,
    allow_pickle: bool = False,
    merge_schema: bool = True,
    **options: Any,
) -> Dataset:
    """Read Parquet files. `filter` is a `pyarrow.compute` expression. Files' schemas are always merged."""

    for tuning in ("use_threads", "batch_size"):
        options.pop(tuning, None)
    options = {"partitioning": _HIVE, "file_extensions": ["parquet", "parq", "pq"], **options}
    dataset = read_files(ParquetSource, Parquet(filter, schema, allow_pickle), paths, **options)
    if columns is None:
        return dataset
    return dataset.select_columns(
        [*columns, *(["path"] if options.get("include_paths") and "path" not in columns else [])]
    )


def read_csv(paths: Paths, **options: Any) -> Dataset:
    """Read CSV files, finding each one's delimiter, header and types.

    Where a file could be read in two ways, a `ReadError` names the option to set: those of
    `CsvOptions`, or pyarrow's `read_options`, `parse_options` and `convert_options`.
    """
    from obsray.data.io.csv import Csv
    from obsray.data.io.csv_options import CsvOptions

    own = CsvOptions.of({name: options.pop(name) for name in list(options) if name not in _COMMON})
    return read_files(HeaderedSource, Csv(own), paths, **{"partitioning": _HIVE, **options})


def read_json(
    paths: Paths,
    *,
    lines: bool = False,
    encoding: str | None = None,
    column_types: Mapping[str, Any] | pa.Schema | None = None,
    parse_options: Any = None,
    read_options: Any = None,
    **options: Any,
) -> Dataset:
    """Read files with an object a line, or with an array of objects; `lines` need not say which."""
    from obsray.data.io import csv_options
    from obsray.data.io.json import Json

    kinds = csv_options.column_types(getattr(parse_options, "explicit_schema", None))
    if getattr(parse_options, "unexpected_field_behavior", "infer") != "infer":
        arguments.refuse("read_json", {"unexpected_field_behavior": True})
    format = Json(encoding, kinds | csv_options.column_types(column_types))
    options = {"partitioning": _HIVE, "file_extensions": ["json", "jsonl", "ndjson"], **options}
    return read_files(InferredSource, format, paths, **options)


def read_text(
    paths: Paths, *, encoding: str | None = None, drop_empty_lines: bool = True, **options: Any
) -> Dataset:
    """Read each line as a row, in the column `text`."""
    return read_files(
        FileSource, formats.Text(decoding.check_encoding(encoding), drop_empty_lines), paths, **options
    )


def read_numpy(paths: Paths, *, allow_pickle: bool = False, **options: Any) -> Dataset:
    """Read `.npy` files along their first axis, into the column `data`."""
    return read_files(
        FileSource, formats.Numpy(allow_pickle), paths, **{"file_extensions": ["npy"], **options}
    )


def read_binary_files(paths: Paths, **options: Any) -> Dataset:
    """Read each file as a row, in the column `bytes`."""
    return read_files(FileSource, formats.Binary(), paths, **options)


def read_images(
    paths: Paths, *, size: tuple[int, int] | None = None, mode: str | None = None, **options: Any
) -> Dataset:
    """Read each image as a row, in the column `image`. `size` is (height, width); `mode` is Pillow's."""
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise ValueError(f"size must be (height, width), both positive, not {size!r}")
    extensions = ["png", "jpg", "jpeg", "tif", "tiff", "bmp", "gif", "webp"]
    return read_files(
        FileSource, formats.Images(size, mode), paths, **{"file_extensions": extensions, **options}
    )


def read_orc(paths: Paths, *, merge_schema: bool = True, **options: Any) -> Dataset:
    """Read ORC files. Files' schemas are always merged."""
    return read_files(TypedSource, orc.Orc(), paths, **{"file_extensions": ["orc"], **options})


def read_avro(paths: Paths, **options: Any) -> Dataset:
    """Read Avro container files. Needs `obsray[avro]`."""
    return read_files(TypedSource, records.Avro(), paths, **options)


def read_tfrecords(paths: Paths, *, lists: Sequence[str] = (), **options: Any) -> Dataset:
    """Read files of `tf.train.Example`s. The features in `lists` are lists even where each has one value.

    Needs `obsray[tfrecords]`.
    """
    arguments.refuse("read_tfrecords", {"tf_schema": options.pop("tf_schema", None)})
    return read_files(
        TfRecordsSource, records.TfRecords(arguments.names("lists", lists) if lists else ()), paths, **options
    )


def read_webdataset(
    paths: Paths,
    *,
    decoder: Any = True,
    fileselect: Callable[[str], bool] | None = None,
    filerename: Callable[[str], str] | None = None,
    suffixes: Sequence[str] | None = None,
    expand_json: bool = False,
    verbose_open: bool = False,
    **options: Any,
) -> Dataset:
    """Read tar files whose members `NAME.jpg`, `NAME.cls` and so on make one row. Needs `obsray[webdataset]`.

    `decoder` is true to decode by extension, false to keep bytes, a function of a row, or a list of those.
    """
    for name, function in (("fileselect", fileselect), ("filerename", filerename)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of a member's name, not {function!r}")
    wanted = None if suffixes is None else arguments.names("suffixes", suffixes)
    format = web_datasets.WebDataset(
        arguments.codec("decoder", decoder), fileselect, filerename, wanted, expand_json
    )
    return read_files(FileSource, format, paths, **options)
