"""Aggregations, for `Dataset.aggregate` and `GroupedData.aggregate`.

Each block is reduced to a few columns of state for each group, and only those travel. The built-in
aggregations say how in terms of Arrow's kernels; `AggregateFn` and `AggregateFnV2` do it in Python.
"""

from obsray.data.aggregate.arrow import AbsMax, Aggregation, Count, Max, Mean, Min, Std, Sum
from obsray.data.aggregate.custom import AggregateFn, AggregateFnV2
from obsray.data.aggregate.values import (
    ApproximateQuantile,
    ApproximateTopK,
    AsList,
    CountDistinct,
    MissingValuePercentage,
    Quantile,
    TopKUnique,
    Unique,
    ValueCounter,
    ZeroPercentage,
)

__all__ = [
    "AbsMax", "AggregateFn", "AggregateFnV2", "Aggregation", "ApproximateQuantile", "ApproximateTopK", "AsList",
    "Count", "CountDistinct", "Max", "Mean", "Min", "MissingValuePercentage", "Quantile", "Std", "Sum", "TopKUnique",
    "Unique", "ValueCounter", "ZeroPercentage",
]  # fmt: skip
