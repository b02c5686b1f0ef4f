"""The result of `Dataset.groupby`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from obsray.data import arguments
from obsray.data.aggregate import Aggregation, Count, Max, Mean, Min, Std, Sum
from obsray.data.blocks import batches, keys, types
from obsray.data.exchange import exchanges
from obsray.data.exchange.combiner import Combine, Combiner
from obsray.data.expressions import Expr
from obsray.data.plan import nodes
from obsray.data.runs.base import Base
from obsray.data.work import stages, udf_stages
from obsray.data.work.udf_stages import Function, user_function

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset

On = str | Sequence[str] | None


def columns_to_aggregate(dataset: Base, on: On, but: Sequence[str] = (), ordered: bool = False) -> list[str]:
    """Those named, or else every column that the aggregation can take."""
    if on is not None:
        return arguments.names("on", on)
    schema = dataset._derive(dataset._plan).schema()

    def fits(kind: pa.DataType) -> bool:
        if ordered:
            return not pa.types.is_nested(kind) and not isinstance(kind, pa.BaseExtensionType)
        return types.is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind)

    return [
        field.name
        for field in (schema.base_schema if schema else ())
        if field.name not in but and fits(field.type)
    ]


class GroupedData:
    """Results have one row for each key, in the keys' order. Null is a key like any other."""

    def __init__(self, dataset: Base, by: Sequence[str], partitions: int | None) -> None:
        self._dataset = dataset
        self._by = by
        self._partitions = partitions

    def __repr__(self) -> str:
        return f"GroupedData(dataset={self._dataset!r}, key={list(self._by)!r})"

    def aggregate(self, *aggs: Aggregation) -> "Dataset":
        if not aggs and not self._by:
            raise ValueError("give at least one aggregation, such as Sum('x')")
        combiner = Combiner(self._by, aggs)
        combined = nodes.Map((self._dataset._plan,), Combine(combiner))
        return self._dataset._derive(
            nodes.AllToAll((combined,), exchanges.Aggregate(combiner, self._partitions))
        )

    def map_groups(
        self,
        fn: Function,
        *,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        **options: Any,
    ) -> "Dataset":
        """Replace each group, given whole as a batch, with what `fn` returns. It must fit in memory."""
        udf, how = user_function(fn, options)
        group = exchanges.Sort(
            keys.ascending(self._by), partitions=self._partitions, whole=True, name="Group"
        )
        stage = udf_stages.MapGroups(udf, batches.check_format(batch_format), not zero_copy_batch, self._by)
        return self._dataset._derive(nodes.Map((nodes.AllToAll((self._dataset._plan,), group),), stage, how))

    def with_column(self, column_name: str, expr: Expr, **options: Any) -> "Dataset":
        """Add or replace a column with an expression, whose functions get one whole group at a time."""
        stage = stages.WithColumn(column_name, expr)
        return self.map_groups(stage.apply, batch_format="pyarrow", **options)

    def _each(self, kind: type[Aggregation], on: On, **options: Any) -> "Dataset":
        names = columns_to_aggregate(self._dataset, on, self._by, issubclass(kind, Min))
        return self.aggregate(*(kind(name, **options) for name in names))

    def count(self) -> "Dataset":
        return self.aggregate(Count())

    def sum(self, on: On = None, ignore_nulls: bool = True) -> "Dataset":
        return self._each(Sum, on, ignore_nulls=ignore_nulls)

    def min(self, on: On = None, ignore_nulls: bool = True) -> "Dataset":
        return self._each(Min, on, ignore_nulls=ignore_nulls)

    def max(self, on: On = None, ignore_nulls: bool = True) -> "Dataset":
        return self._each(Max, on, ignore_nulls=ignore_nulls)

    def mean(self, on: On = None, ignore_nulls: bool = True) -> "Dataset":
        return self._each(Mean, on, ignore_nulls=ignore_nulls)

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> "Dataset":
        return self._each(Std, on, ddof=ddof, ignore_nulls=ignore_nulls)
