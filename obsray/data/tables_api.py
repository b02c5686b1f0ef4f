"""Functions that make a dataset from a table, a database, or a source of the user's own.

Beside their own options they take `concurrency`, `override_num_blocks`, and resources such as `num_cpus`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from obsray.data import arguments, compute, read_api
from obsray.data.context import DataContext
from obsray.data.dataset import Dataset
from obsray.data.datasource import Datasource, FileBasedDatasource
from obsray.data.execution.launchers import on_my_node
from obsray.data.expressions import Expr
from obsray.data.io import custom, delta, iceberg, lance, sql as databases
from obsray.data.io.files import FileSource
from obsray.data.io.source import Source
from obsray.data.plan import nodes


def reader(
    *, override_num_blocks: int | None = None, parallelism: int = -1, **options: Any
) -> Callable[[Source], Dataset]:
    """Checks the options before any table is opened."""
    how, blocks = compute.resolve(**options), arguments.block_count(override_num_blocks, parallelism)
    return lambda source: Dataset(nodes.Read((), source, how, blocks))


def read_datasource(datasource: Datasource, **options: Any) -> Dataset:
    """Read with a subclass of `Datasource` or `FileBasedDatasource`."""
    if not isinstance(datasource, Datasource):
        raise TypeError(f"expected a Datasource, not {type(datasource).__name__}")
    if not datasource.supports_distributed_reads:
        options["scheduling_strategy"] = on_my_node()
    if isinstance(datasource, FileBasedDatasource):
        return read_api.read_files(
            FileSource, custom.CustomFormat(datasource), **datasource.file_options, **options
        )
    return reader(**options)(custom.CustomSource(datasource, DataContext.get_current().copy()))


def read_sql(
    sql: str,
    connection_factory: databases.Connect,
    *,
    sql_params: Any = None,
    shard_keys: Sequence[str] | None = None,
    shard_hash_fn: str = "MD5",
    **options: Any,
) -> Dataset:
    """Read a query's rows through a DB-API connection, which each task makes with `connection_factory()`.

    One task reads them, unless one of `shard_keys` is a whole number: then each task reads a range of it.
    """
    if not callable(connection_factory):
        raise TypeError("connection_factory must be a function that makes a connection, and not a connection")
    by = arguments.names("shard_keys", shard_keys) if shard_keys else []
    return reader(**options)(databases.SqlSource(sql, connection_factory, sql_params, by))


def read_delta(
    path: Any,
    version: int | None = None,
    *,
    storage_options: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    partition_filters: Any = None,
    include_paths: bool = False,
    shuffle: Any = None,
    **options: Any,
) -> Dataset:
    """Read a Delta Lake table, as it is now or was at `version`. Needs `obsray[delta]`."""

    read = reader(**options)
    source = delta.DeltaSource(
        delta.located(path), version, storage_options, partition_filters, include_paths, shuffle
    )
    dataset = read(source)
    return dataset if columns is None else dataset.select_columns([*columns, *["path"] * include_paths])


def read_iceberg(
    *,
    table_identifier: str,
    row_filter: Any = None,
    selected_fields: Sequence[str] = ("*",),
    snapshot_id: int | None = None,
    scan_kwargs: Mapping[str, Any] | None = None,
    catalog_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Read an Iceberg table, as it is now or was at `snapshot_id`. Needs `obsray[iceberg]`.

    `catalog_kwargs` go to pyiceberg's `load_catalog`. `row_filter` is an expression, or a filter of pyiceberg's.
    """
    read = reader(**options)
    scan = {"selected_fields": tuple(selected_fields), "snapshot_id": snapshot_id, **(scan_kwargs or {})}
    limit = scan.pop("limit", None)
    if row_filter is not None and not isinstance(row_filter, Expr):
        scan["row_filter"] = row_filter
    elif row_filter is not None:
        scan["selected_fields"] = ("*",)
    table = iceberg.catalog_of(catalog_kwargs).load_table(table_identifier)
    dataset = read(iceberg.IcebergSource(table, scan))
    if isinstance(row_filter, Expr):
        dataset = dataset.filter(expr=row_filter)
        dataset = dataset if "*" in selected_fields else dataset.select_columns(list(selected_fields))
    return dataset if limit is None else dataset.limit(limit)


def read_lance(
    uri: Any,
    *,
    version: int | str | None = None,
    columns: Sequence[str] | None = None,
    filter: str | None = None,
    storage_options: Mapping[str, str] | None = None,
    scanner_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Read a Lance dataset, or a list of them, as it is now or was at `version`. Needs `obsray[lance]`.

    `filter` is a condition in Lance's SQL, and `scanner_options` go to its scanner.
    """
    read, uris = reader(**options), list(uri) if isinstance(uri, list | tuple) else [uri]
    if not uris:
        raise ValueError("uri must name at least one dataset")
    scan = dict(scanner_options or {})
    scan |= {name: value for name, value in (("columns", columns), ("filter", filter)) if value is not None}
    first, *others = (
        read(lance.LanceSource(_absolute(os.fspath(one)), version, storage_options, scan)) for one in uris
    )
    return first.union(*others) if others else first


def _absolute(uri: str) -> str:
    return uri if "://" in uri else os.path.abspath(os.path.expanduser(uri))
