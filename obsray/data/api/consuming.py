"""Methods that run the dataset and bring a result to the caller."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import obsray
from obsray.data import arguments, stats
from obsray.data.aggregate import Aggregation, Count, CountDistinct, Max, Mean, Min, Std, Sum
from obsray.data.blocks import batches, columns, tables
from obsray.data.blocks.batches import Row
from obsray.data.exceptions import SchemaError
from obsray.data.exchange.combiner import Combine, Combiner
from obsray.data.execution.losses import Losses
from obsray.data.grouped_data import GroupedData, On, columns_to_aggregate
from obsray.data.iterator import DataIterator, DatasetIterator
from obsray.data.plan import nodes, schemas
from obsray.data.runs.base import Base
from obsray.data.runs.execution import Execution
from obsray.data.tensorflow_batches import Columns
from obsray.data.work.stages import Conform

if TYPE_CHECKING:
    import pandas as pd


def _value_of(block: Any) -> Any:
    """obsray's scheduler for Dask has already fetched it. Dask's own schedulers have not."""
    return obsray.get(block) if isinstance(block, obsray.ObjectRef) else block


class ConsumingMethods(Base):
    """Methods that run the dataset, and give its rows or figures about them."""

    def _tables(self, plan: nodes.Node) -> list[pa.Table]:
        with self._execute(plan) as execution:
            return list(execution.tables())

    def _first(self, rows: int) -> list[pa.Table]:
        return self._tables(nodes.Limit((self._plan,), rows))

    def _all(self, limit: int | None) -> list[pa.Table]:
        found = (
            self._tables(self._plan) if limit is None else self._first(arguments.whole("limit", limit, 0) + 1)
        )
        if limit is not None and sum(map(len, found)) > limit:
            raise ValueError(
                f"the dataset has more than {limit} rows: raise the limit, or use limit({limit})"
            )
        return found

    def take(self, limit: int = 20) -> list[Row]:
        """The first rows."""
        return _rows(self._first(arguments.whole("limit", limit, 0)))

    def take_all(self, limit: int | None = None) -> list[Row]:
        """All rows, in order. More than `limit` of them is an error."""
        return _rows(self._all(limit))

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        """The first rows, as a batch."""
        batch_format = batches.check_format(batch_format)
        table = tables.concat(self._first(arguments.whole("batch_size", batch_size)))
        if not len(table):
            raise ValueError("The dataset is empty.")
        return batches.to_batch(table, batch_format, writable=True)

    def show(self, limit: int = 20) -> None:
        for row in self.take(limit):
            print(row)

    def to_pandas(self, limit: int | None = None) -> "pd.DataFrame":
        """All rows, in order. More than `limit` of them is an error."""
        frame = batches.to_pandas(tables.concat(self._all(limit)))
        return frame if self._index is None else self._index.restore(frame)

    def _refs(self, convert: Callable[[pa.Table], Any]) -> list[Any]:
        with self._execute() as execution:
            return [obsray.put(convert(table)) for table in execution.tables()]

    def to_arrow_refs(self) -> list[Any]:
        """A reference to each block, in order. They are copies that this process owns, and are never rebuilt."""
        return self._refs(lambda table: table)

    def to_pandas_refs(self) -> list[Any]:
        """As `to_arrow_refs`, with a DataFrame for each block."""
        return self._refs(batches.to_pandas)

    def to_numpy_refs(self, *, column: str | None = None) -> list[Any]:
        """As `to_arrow_refs`, with a dict of arrays for each block, or one column's array."""
        if column is None:
            return self._refs(lambda table: batches.to_batch(table, "numpy"))
        return (
            self._derive(self._plan)
            .select_columns([column])
            ._refs(lambda table: columns.to_numpy(table.column(0)) if table.num_columns else np.empty(0))
        )

    def to_dask(self, meta: Any = None, verify_meta: bool = True) -> Any:
        """A Dask data frame with a partition for each block. `meta` and `verify_meta` go to Dask's `from_delayed`."""
        import dask.dataframe

        refs = self.to_pandas_refs() or [obsray.put(self.to_pandas())]
        meta = obsray.get(refs[0]).iloc[:0] if meta is None else meta
        return dask.dataframe.from_delayed(
            list(map(dask.delayed(_value_of), refs)), meta, verify_meta=verify_meta
        )

    def to_modin(self) -> Any:
        """A Modin data frame with a row partition for each block. Modin must use its Ray engine, under `obsray run`."""
        from modin.distributed.dataframe.pandas import from_partitions

        return from_partitions(self.to_pandas_refs() or [obsray.put(self.to_pandas())], axis=0).reset_index(
            drop=True
        )

    def to_daft(self) -> Any:
        """A Daft data frame. The rows pass through this process, whichever runner Daft uses."""
        import daft

        return daft.from_arrow(tables.concat(self._all(None)))

    def count(self) -> int:
        """The number of rows: from metadata where that has it, and else by running the dataset."""
        context, steps = self._context, (n for n in nodes.walk(self._plan) if isinstance(n, nodes.Map))
        sets_aside = context.bad_rows_path is not None and any(n.stage.may_fail_on_a_row for n in steps)
        known = None if context.max_errored_blocks or sets_aside else nodes.known_rows(self._plan)
        return known if known is not None else int(self.aggregate(Count())["count()"])

    def aggregate(self, *aggs: Aggregation) -> dict[str, Any]:
        """Each aggregation's result, by its name. With no rows, counts are 0 and the rest `None`."""
        if not aggs:
            raise ValueError("give at least one aggregation, such as Sum('x')")
        combiner = Combiner([], aggs)
        states = tables.concat(self._tables(nodes.Map((self._plan,), Combine(combiner))))
        none = {
            name: 0 if isinstance(agg, Count | CountDistinct) else None
            for name, agg in zip(combiner.names, aggs, strict=True)
        }
        return next(batches.to_rows(combiner.finish(states)), none)

    def summary(
        self, columns: Sequence[str] | None = None, override_dtype_agg_mapping: stats.Overrides | None = None
    ) -> stats.DatasetSummary:
        """Statistics that suit each column's type. If the types are unknown, a first run finds them.

        `override_dtype_agg_mapping` has, for some types, a function from a column's name to other aggregations.
        """
        chosen = None if columns is None else arguments.names("columns", columns)
        schema, dataset = schemas.of(self._plan), self
        if schema is None or pa.null() in schema.types:
            schema = self._schema_of_all(chosen)
            used = pa.schema([field for field in schema if chosen is None or field.name in chosen])
            dataset = self._derive(nodes.Map((self._plan,), Conform(used)))
        if not len(schema):
            raise ValueError("The dataset is empty, and has no columns to summarise.")
        names = schema.names if chosen is None else chosen
        tables.require(schema, names)
        asked = [
            (name, aggregation)
            for name in names
            for aggregation in stats.aggregations_for(schema.field(name), override_dtype_agg_mapping or {})
        ]
        results = dataset.aggregate(*(one for _, one in asked))
        self._stats = dataset._stats
        return stats.summary_of(schema, asked, list(results.values()))

    def _schema_of_all(self, chosen: Sequence[str] | None) -> pa.Schema:
        """The columns of every block: one may lack some, or have only nulls there. Only the chosen must agree."""
        # The second run will meet the same bad rows, and keep them.
        losses = Losses(self._context, keeps_rows=False)
        with Execution(self._plan, self._context, self._name, losses=losses) as execution:
            each = ((piece.schema, bool(piece.rows)) for piece in execution.pieces())
            found = [one for one, _ in itertools.groupby(each)]
        seen = [schema for schema, has_rows in found if has_rows] or [schema for schema, _ in found]
        first = {field.name: field for schema in reversed(seen) for field in schema}
        return tables.common_schema(
            pa.schema([f if chosen is None or f.name in chosen else first[f.name] for f in schema])
            for schema in seen
        )

    def _reduce(self, kind: type[Aggregation], on: On, **options: Any) -> Any:
        names = columns_to_aggregate(self, on, ordered=issubclass(kind, Min))
        results = self.aggregate(*(kind(name, **options) for name in names)) if names else {"": None}
        return next(iter(results.values())) if len(results) == 1 else results

    def sum(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """For one column its sum; for several, a dict such as `{"sum(a)": ..., "sum(b)": ...}`."""
        return self._reduce(Sum, on, ignore_nulls=ignore_nulls)

    def min(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._reduce(Min, on, ignore_nulls=ignore_nulls)

    def max(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._reduce(Max, on, ignore_nulls=ignore_nulls)

    def mean(self, on: On = None, ignore_nulls: bool = True) -> Any:
        return self._reduce(Mean, on, ignore_nulls=ignore_nulls)

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> Any:
        return self._reduce(Std, on, ddof=ddof, ignore_nulls=ignore_nulls)

    def unique(self, column: str, ignore_nulls: bool = False) -> list[Any]:
        """The column's distinct values, in order."""
        groups = self._tables(GroupedData(self, arguments.names("column", column), None).aggregate()._plan)
        values = [value for table in groups if len(table) for value in columns.to_values(table.column(0))]
        return [value for value in values if value is not None] if ignore_nulls else values

    def iterator(self) -> DataIterator:
        return DatasetIterator(self._derive(self._plan), self)

    def iter_rows(self) -> Iterable[Row]:
        return self.iterator().iter_rows()

    def iter_batches(self, **options: Any) -> Iterable[Any]:
        """See `DataIterator.iter_batches`."""
        return self.iterator().iter_batches(**options)

    def iter_torch_batches(self, **options: Any) -> Iterable[Any]:
        """See `DataIterator.iter_torch_batches`."""
        return self.iterator().iter_torch_batches(**options)

    def to_tf(self, feature_columns: Columns, label_columns: Columns, **options: Any) -> Any:
        """See `DataIterator.to_tf`."""
        return self.iterator().to_tf(feature_columns, label_columns, **options)


def _rows(found: list[pa.Table]) -> list[Row]:
    # Blocks that can share a schema do, so that a row does not depend on which block it was in.
    with contextlib.suppress(SchemaError):
        found = [tables.concat(found)]
    return [row for table in found for row in batches.to_rows(table)]
