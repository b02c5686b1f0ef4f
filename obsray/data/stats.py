"""What `Dataset.summary` computes for each column, and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from obsray.data import aggregate
from obsray.data.aggregate import Aggregation
from obsray.data.blocks import types
from obsray.data.datatype import arrow_type

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["DatasetSummary"]

Overrides = Mapping[Any, Callable[[str], Sequence[Aggregation]]]


@dataclass
class DatasetSummary:
    """Statistics of each column. Each value keeps its own type, so none is rounded."""

    dataset_schema: pa.Schema
    _values: dict[str, dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.dataset_schema.names if name in self._values]

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each statistic, and a column for each column. `None` where one does not apply."""
        return _frame(self._values)

    def get_column_stats(self, column: str) -> "pd.DataFrame":
        """The columns `statistic` and `value`."""
        if column not in self._values:
            raise ValueError(f"the summary has no column {column!r}; its columns are {self.columns}")
        return _frame({"value": self._values[column]})


def _frame(values: Mapping[str, Mapping[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    names = sorted({name for found in values.values() for name in found})
    rows = [[name, *(found.get(name) for found in values.values())] for name in names]
    return pd.DataFrame(rows, columns=["statistic", *values], dtype=object)


def aggregations_for(field: pa.Field, overrides: Overrides) -> Sequence[Aggregation]:
    name = field.name
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if own := next((make for key, make in overrides.items() if arrow_type(key) == kind), None):
        return own(name)
    found = [aggregate.Count(name), aggregate.MissingValuePercentage(name)]
    ends = [aggregate.Min(name), aggregate.Max(name)]
    if types.is_number(kind) or pa.types.is_decimal(kind) or kind == pa.bool_():
        spread = [aggregate.Std(name, ddof=0), aggregate.ApproximateQuantile(name, [0.5])]
        return [*found, *ends, aggregate.Mean(name), *spread, aggregate.ZeroPercentage(name)]
    if types.is_text(kind) or types.is_bytes(kind):
        return [*found, aggregate.ApproximateTopK(name, 10)]
    return [*found, *ends] if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else found


def summary_of(
    schema: pa.Schema, asked: Sequence[tuple[str, Aggregation]], results: Sequence[Any]
) -> DatasetSummary:
    values: dict[str, dict[str, Any]] = {}
    for (column, aggregation), result in zip(asked, results, strict=True):
        name = aggregation.name.removesuffix(f"({column})")
        items = {f"{name}[{i}]": one for i, one in enumerate(result)} if isinstance(result, list) else None
        values.setdefault(column, {}).update({name: result} if items is None else items)
    return DatasetSummary(schema, values)
