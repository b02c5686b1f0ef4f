"""Methods that write the dataset to a table, a database, or a sink of the user's own."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from obsray.data import arguments, compute
from obsray.data.api.writing import WritingMethods
from obsray.data.blocks import tables, types
from obsray.data.datasource import Datasink, SaveMode, WriteResult
from obsray.data.datasource.file_datasink import FileDatasink
from obsray.data.execution.launchers import on_my_node
from obsray.data.execution.task import written
from obsray.data.io import custom, delta, iceberg, sql as databases
from obsray.data.plan import nodes, schemas
from obsray.data.runs.upserts import UpsertDatasink
from obsray.data.work.stats import OperatorStats


class TableWritingMethods(WritingMethods):
    """The `write_*` methods whose target is no plain folder. None of them can be resumed."""

    def write_datasink(
        self,
        datasink: Datasink[Any],
        *,
        ray_remote_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Write with a subclass of `Datasink`, `RowBasedFileDatasink` or `BlockBasedFileDatasink`."""
        if not isinstance(datasink, Datasink):
            raise TypeError(f"expected a Datasink, not {type(datasink).__name__}")
        if not datasink.supports_distributed_writes:
            ray_remote_args = {**(ray_remote_args or {}), "scheduling_strategy": on_my_node()}
        how = compute.resolve(None, None, concurrency, ray_remote_args)
        if not isinstance(datasink, FileDatasink):
            self._refuse_checkpoints("write_datasink")
        self._into(datasink, self._plan, schemas.of(self._plan), how)

    def _into(
        self, datasink: Datasink[Any], plan: nodes.Node, schema: pa.Schema | None, how: compute.Compute
    ) -> None:
        datasink.on_write_start(*[schema][: len(inspect.signature(datasink.on_write_start).parameters)])
        try:
            if isinstance(datasink, FileDatasink):
                self._write_files(datasink, concurrency=how.max_tasks, ray_remote_args=how.options)
                last = self._stats.operators[-1] if self._stats else OperatorStats("")
                datasink.on_write_complete(WriteResult(last.rows, last.nbytes, []))
                return
            with self._execute(nodes.Map((plan,), custom.CustomWrite(datasink), how)) as execution:
                results = [piece.fetch() for piece in execution.uncommitted()]
                rows, nbytes = (sum(written(result)[i] for result in results) for i in (0, 1))
                returns = [one for result in results for one in custom.returned(result)]
                datasink.on_write_complete(WriteResult(rows, nbytes, returns))
                execution.finished()
        except Exception as error:
            datasink.on_write_failed(error)
            raise

    def _into_table(self, datasink: Datasink[Any], how: compute.Compute) -> None:
        """A table's files must have its schema from the start. If only running tells it, the blocks are kept."""
        plan, schema = self._plan, schemas.of(self._plan)
        if schema is None or any(pa.types.is_null(t) for kind in schema.types for t in types.within(kind)):
            pieces, kept = self._gather()
            plan = nodes.Input((), tuple(pieces), kept=kept)
            schema = tables.common_schema(piece.schema for piece in [p for p in pieces if p.rows] or pieces)
        self._into(datasink, plan, schema, how)

    def _refuse_checkpoints(self, method: str) -> None:
        if self._context.checkpoint_config is not None:
            raise NotImplementedError(
                f"{method}() cannot be resumed, so it does not support checkpoint_config"
            )

    def write_delta(
        self,
        path: Any,
        *,
        mode: SaveMode | str = SaveMode.APPEND,
        partition_by: Sequence[str] | None = None,
        storage_options: Mapping[str, str] | None = None,
        schema_mode: str = "merge",
        name: str | None = None,
        description: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Write to a Delta Lake table in one commit, making the table if need be. Needs `obsray[delta]`.

        `schema_mode` is `merge` to add columns that the table lacks, or `error`.
        """

        self._refuse_checkpoints("write_delta")
        if schema_mode not in ("merge", "error"):
            raise ValueError(f"schema_mode must be 'merge' or 'error', not {schema_mode!r}")
        if SaveMode(mode) in (SaveMode.OVERWRITE_PARTITIONS, SaveMode.UPSERT):
            raise NotImplementedError(f"write_delta() does not support mode='{mode}'")
        how = compute.resolve(None, None, concurrency, ray_remote_args)
        by = arguments.names("partition_by", partition_by) if partition_by else None
        about = {"name": name, "description": description}
        datasink = delta.DeltaDatasink(
            delta.located(path), SaveMode(mode), by, storage_options, schema_mode == "merge", about
        )
        if datasink.is_wanted:
            self._into_table(datasink, how)

    def write_iceberg(
        self,
        table_identifier: str,
        catalog_kwargs: Mapping[str, Any] | None = None,
        *,
        snapshot_properties: Mapping[str, str] | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        overwrite_filter: Any = None,
        upsert_kwargs: Mapping[str, Any] | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Write to an existing Iceberg table in one commit, adding columns that it lacks. Needs `obsray[iceberg]`.

        `mode="overwrite"` replaces the rows for which `overwrite_filter` is true, or without one all rows.
        `mode="upsert"` replaces the rows that have the same `upsert_kwargs["join_cols"]`, or identifier fields.
        """
        self._refuse_checkpoints("write_iceberg")
        if mode not in (SaveMode.APPEND, SaveMode.OVERWRITE, SaveMode.UPSERT):
            raise NotImplementedError(
                f"write_iceberg() supports mode='append', 'overwrite' and 'upsert', not {mode!r}"
            )
        if upsert_kwargs and mode != SaveMode.UPSERT:
            raise ValueError("upsert_kwargs needs mode='upsert'")
        settings = dict(upsert_kwargs or {})
        on = arguments.names("join_cols", given) if (given := settings.pop("join_cols", None)) else None
        for name, value in settings.items():
            if (name, value) not in (("case_sensitive", True), ("branch", "main")):
                raise NotImplementedError(
                    f"write_iceberg() does not support upsert_kwargs with {name}={value!r}"
                )
        if overwrite_filter is not None and mode != SaveMode.OVERWRITE:
            raise ValueError("overwrite_filter needs mode='overwrite'")
        how = compute.resolve(None, None, concurrency, ray_remote_args)
        table = iceberg.catalog_of(catalog_kwargs).load_table(table_identifier)
        properties = snapshot_properties or {}
        if mode == SaveMode.UPSERT:
            self._into_table(UpsertDatasink(table, on, properties), how)
        else:
            self._into_table(
                iceberg.IcebergDatasink(table, SaveMode(mode), overwrite_filter, properties), how
            )

    def write_sql(
        self,
        sql: str,
        connection_factory: databases.Connect,
        ray_remote_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Run a statement such as `INSERT INTO t VALUES (?, ?)` for each row, with its values in column order.

        The caller's process makes one connection and commits once, so the table gets all rows or none.
        """
        arguments.refuse("write_sql", {"ray_remote_args": ray_remote_args or None})
        arguments.optional_whole("concurrency", concurrency)
        self._refuse_checkpoints("write_sql")
        with self._execute() as execution:
            databases.write(sql, connection_factory, map(execution.fetch, execution.uncommitted()))
            execution.finished()
