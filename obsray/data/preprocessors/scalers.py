"""Preprocessors of numbers. Nulls and NaN stay what they are, and count for nothing in `fit`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from obsray.data.aggregate import AbsMax, ApproximateQuantile, Max, Mean, Min, Std
from obsray.data.blocks import batches, casting, tables
from obsray.data.preprocessors.base import EachColumn, floats, like

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset


class _Scaler(EachColumn):
    """Subtracts one figure and divides by another. A column that had one value is not divided."""

    def _figures(self, name: str) -> tuple[Any, Any]:
        raise NotImplementedError

    def _column(self, name: str, values: pa.Array) -> Any:
        numbers, (centre, width) = floats(name, values), self._figures(name)
        if centre is None or width is None:
            return pa.nulls(len(values), pa.float64())
        with np.errstate(all="ignore"):
            return like((numbers - float(centre)) / (float(width) or 1), values)


class StandardScaler(_Scaler):
    """Gives each column a mean of 0 and a standard deviation of 1."""

    def _fit(self, ds: "Dataset") -> None:
        self.stats_ = ds.aggregate(
            *(one for c in self.columns for one in (Mean(c), Std(c, 0), Min(c), Max(c)))
        )
        for name in self.columns:
            # Rounding leaves a constant column a tiny deviation, by which its rounding errors would be divided.
            if self.stats_.pop(f"min({name})") == (only := self.stats_.pop(f"max({name})")) is not None:
                self.stats_ |= {f"mean({name})": float(only), f"std({name})": 0.0}

    def _figures(self, name: str) -> tuple[Any, Any]:
        return self.stats_[f"mean({name})"], self.stats_[f"std({name})"]


class MinMaxScaler(_Scaler):
    """Brings each column between 0 and 1."""

    def _fit(self, ds: "Dataset") -> None:
        self.stats_ = ds.aggregate(*(kind(name) for name in self.columns for kind in (Min, Max)))

    def _figures(self, name: str) -> tuple[Any, Any]:
        low, high = self.stats_[f"min({name})"], self.stats_[f"max({name})"]
        return low, None if low is None else high - low


class MaxAbsScaler(_Scaler):
    """Divides each column by its greatest absolute value."""

    def _fit(self, ds: "Dataset") -> None:
        self.stats_ = ds.aggregate(*map(AbsMax, self.columns))

    def _figures(self, name: str) -> tuple[Any, Any]:
        return 0, self.stats_[f"abs_max({name})"]


class RobustScaler(_Scaler):
    """Subtracts each column's median, and divides by the distance between two of its quantiles."""

    def __init__(
        self,
        columns: Sequence[str],
        quantile_range: tuple[float, float] = (0.25, 0.75),
        output_columns: Sequence[str] | None = None,
        quantile_precision: int = 800,
    ) -> None:
        super().__init__(columns, output_columns)
        self.quantile_range, self.quantile_precision = quantile_range, quantile_precision

    def _fit(self, ds: "Dataset") -> None:
        (low, high), precision = self.quantile_range, self.quantile_precision
        found = ds.aggregate(
            *(ApproximateQuantile(name, [low, 0.5, high], precision) for name in self.columns)
        )
        for name, values in zip(self.columns, found.values(), strict=True):
            labels = (f"{label}({name})" for label in ("low_quantile", "median", "high_quantile"))
            self.stats_ |= zip(labels, values or [None] * 3, strict=True)

    def _figures(self, name: str) -> tuple[Any, Any]:
        low, high = self.stats_[f"low_quantile({name})"], self.stats_[f"high_quantile({name})"]
        # Where the quantiles are equal, every value becomes 0.
        return self.stats_[f"median({name})"], None if low is None else high - low or np.inf


class Normalizer(EachColumn):
    """Divides each row's values in these columns by their `l1`, `l2` or `max` norm. A row of zeros stays."""

    _is_fittable = False

    def __init__(
        self, columns: Sequence[str], norm: str = "l2", *, output_columns: Sequence[str] | None = None
    ) -> None:
        super().__init__(columns, output_columns)
        if norm not in ("l1", "l2", "max"):
            raise ValueError(f"norm must be 'l1', 'l2' or 'max', not {norm!r}")
        self.norm = norm

    def _results(self, table: pa.Table) -> list[Any]:
        tables.require(table.schema, self.columns)
        given = [casting.computable(table[name]) for name in self.columns]
        matrix = np.stack(list(map(floats, self.columns, given)))
        # `hypot` squares nothing, so it holds for very large and very small values.
        combine: Any = {"l1": np.add, "l2": np.hypot, "max": np.maximum}[self.norm]
        norms = combine.reduce(np.where(np.isnan(matrix), 0, np.abs(matrix)), axis=0)
        return list(map(like, matrix / np.where(norms, norms, 1), given))


class PowerTransformer(EachColumn):
    """Applies the transformation of Yeo and Johnson, or of Box and Cox, with the given power."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        power: float,
        method: str = "yeo-johnson",
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if method not in ("yeo-johnson", "box-cox"):
            raise ValueError(f"method must be 'yeo-johnson' or 'box-cox', not {method!r}")
        self.power, self.method = power, method

    def _column(self, name: str, values: pa.Array) -> Any:
        def raised(logarithms: Any, power: float) -> Any:
            return np.expm1(power * logarithms) / power if power else logarithms

        x = floats(name, values)
        with np.errstate(all="ignore"):
            if self.method == "box-cox":
                return like(raised(np.log(x), self.power), values)
            return like(
                np.where(x >= 0, raised(np.log1p(x), self.power), -raised(np.log1p(-x), 2 - self.power)),
                values,
            )


class CustomKBinsDiscretizer(EachColumn):
    """Replaces each value with the number of its bin, as `pandas.cut` finds it. Outside all bins it is null."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        bins: Any,
        *,
        right: bool = True,
        include_lowest: bool = False,
        duplicates: str = "raise",
        dtypes: Mapping[str, Any] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if isinstance(bins, Mapping) and (missing := set(self.columns) - set(bins)):
            raise ValueError(f"bins has nothing for {sorted(missing)}")
        self.bins, self.right, self.include_lowest = bins, right, include_lowest
        self.duplicates, self.dtypes = duplicates, dtypes
        if not self._is_fittable and any(isinstance(self._bins(name), int) for name in self.columns):
            raise ValueError("bins must be edges; for a number of bins, use UniformKBinsDiscretizer")

    def _bins(self, name: str) -> Any:
        return self.bins[name] if isinstance(self.bins, Mapping) else self.bins

    def _edges(self, name: str) -> Any:
        return self._bins(name)

    def _column(self, name: str, values: pa.Array) -> Any:
        import pandas as pd

        dtype: Any = (self.dtypes or {}).get(name)
        categories = isinstance(dtype, pd.CategoricalDtype)
        options: dict[str, Any] = {"include_lowest": self.include_lowest, "duplicates": self.duplicates}
        options |= {"labels": dtype.categories, "ordered": dtype.ordered} if categories else {"labels": False}
        found = pd.cut(pd.Series(floats(name, values)), self._edges(name), self.right, **options)
        if categories:
            return batches.to_column(name, found)
        return pa.array(found, from_pandas=True).cast(pa.from_numpy_dtype(dtype or np.int64))


class UniformKBinsDiscretizer(CustomKBinsDiscretizer):
    """As `CustomKBinsDiscretizer`, with `bins` bins of one width between each column's least and greatest."""

    _is_fittable = True

    def _fit(self, ds: "Dataset") -> None:
        import pandas as pd

        ends = ds.aggregate(*(kind(name) for name in self.columns for kind in (Min, Max)))
        for name in self.columns:
            if ends[f"min({name})"] is None:
                raise ValueError(f"the column {name!r} has no value to make bins from")
            span = [float(ends[f"{end}({name})"]) for end in ("min", "max")]
            self.stats_[name] = pd.cut(span, int(self._bins(name)), self.right, retbins=True)[1]

    def _edges(self, name: str) -> Any:
        return self.stats_[name]
