"""Preprocessors of categories, and of missing values."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.aggregate import Mean, TopKUnique, Unique
from obsray.data.aggregate.values import hashable, in_order
from obsray.data.blocks import building, casting, columns as converting, tables, types
from obsray.data.preprocessors.base import EachColumn

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset


def _items(values: pa.Array) -> tuple[pa.Array, NDArray[Any]] | None:
    """The items of a column of lists or flat arrays, and each row's edges among them."""
    if types.is_tensor(values.type):
        values = pa.array([None if row is None else row.tolist() for row in converting.to_values(values)])
    return converting.items_of(values) if types.is_list(values.type) else None


class _Encoder(EachColumn):
    """Numbers each column's distinct values in their order. A null is an error, and a new value has no number."""

    _of_items = False
    _takes_nulls = False
    max_categories: Mapping[str, int] | None = None

    def _fit(self, ds: "Dataset") -> None:
        most = self.max_categories or {}
        if unknown := set(most) - set(self.columns):
            raise ValueError(f"max_categories names {sorted(unknown)}, which are not among the columns")
        found = ds.aggregate(*(
            TopKUnique(name, most[name], encode_lists=self._of_items) if name in most
            else Unique(name, self._takes_nulls, encode_lists=self._of_items)
            for name in self.columns
        ))  # fmt: skip
        for name, values in zip(self.columns, found.values(), strict=True):
            ordered = in_order(map(hashable, values or ()))
            self._refuse_nulls(name, None in ordered)
            self.stats_[f"unique_values({name})"] = {value: number for number, value in enumerate(ordered)}

    def _refuse_nulls(self, name: str, any_null: Any) -> None:
        if any_null and not self._takes_nulls:
            raise ValueError(
                f"the column {name!r} has null values: fill them first, such as with SimpleImputer"
            )

    def _numbers(self, name: str, values: pa.Array) -> pa.Array:
        known = self.stats_[f"unique_values({name})"]
        self._refuse_nulls(name, values.is_null(nan_is_null=True).true_count)
        if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
            return pa.array(
                [known.get(hashable(value)) for value in converting.to_values(values)], pa.int64()
            )
        encoded = values.dictionary_encode()
        distinct = [known.get(value) for value in converting.to_values(encoded.dictionary)]
        return pa.array(distinct, pa.int64()).take(encoded.indices)

    def _counts(self, name: str, rows: NDArray[Any], items: pa.Array, size: int, dtype: Any) -> pa.Array:
        matrix = np.zeros((size, len(self.stats_[f"unique_values({name})"])), dtype)
        numbers = self._numbers(name, items)
        np.add.at(
            matrix,
            (rows[converting.to_numpy(numbers.is_valid())], converting.to_numpy(numbers.drop_null())),
            1,
        )
        return converting.from_numpy(matrix)


class OrdinalEncoder(_Encoder):
    """Replaces each value with its number. With `encode_lists`, each item of a list gets its own."""

    def __init__(
        self,
        columns: Sequence[str],
        *,
        encode_lists: bool = True,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.encode_lists = self._of_items = encode_lists

    def _column(self, name: str, values: pa.Array) -> Any:
        if self._of_items and (found := _items(values)):
            self._refuse_nulls(name, values.null_count)
            return pa.ListArray.from_arrays(found[1], self._numbers(name, found[0]))
        return self._numbers(name, values)


class OneHotEncoder(_Encoder):
    """Replaces each value with an array that has a 1 at its number. `max_categories` keeps the commonest."""

    def __init__(
        self,
        columns: Sequence[str],
        *,
        max_categories: Mapping[str, int] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.max_categories = max_categories

    def _column(self, name: str, values: pa.Array) -> Any:
        return self._counts(name, np.arange(len(values)), values, len(values), np.uint8)


class MultiHotEncoder(OneHotEncoder):
    """Replaces each list with an array that says how often each value is in it."""

    _of_items = True

    def _column(self, name: str, values: pa.Array) -> Any:
        self._refuse_nulls(name, values.null_count)
        items, edges = _items(values) or (values, np.arange(len(values) + 1))
        return self._counts(
            name, np.repeat(np.arange(len(values)), np.diff(edges)), items, len(values), np.int64
        )


class LabelEncoder(_Encoder):
    """Replaces each label with its number, and can turn the numbers back."""

    def __init__(self, label_column: str, *, output_column: str | None = None) -> None:
        super().__init__([label_column], [output_column or label_column])
        self.label_column, self.output_column = label_column, output_column or label_column

    def _column(self, name: str, values: pa.Array) -> Any:
        return self._numbers(name, values)

    def inverse_transform(self, ds: "Dataset") -> "Dataset":
        self._check_fitted()
        name, output = self.label_column, self.output_column
        labels = building.from_values(name, list(self.stats_[f"unique_values({name})"]))

        def inverse(table: pa.Table) -> pa.Table:
            tables.require(table.schema, [output])
            return tables.with_column(table, name, labels.take(table[output].cast(pa.int64())))

        return ds.map_batches(inverse, batch_format="pyarrow")


class Categorizer(_Encoder):
    """Makes each column a dictionary, which is a `category` in pandas, with the same values in every block."""

    _takes_nulls = True

    def __init__(
        self,
        columns: Sequence[str],
        dtypes: Mapping[str, Any] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.dtypes = dict(dtypes or {})

    def _fit(self, ds: "Dataset") -> None:
        import pandas as pd

        if set(self.columns) - set(self.dtypes):
            super()._fit(ds)
        for name in self.columns:
            key = f"unique_values({name})"
            self.stats_[name] = self.dtypes.get(name) or pd.CategoricalDtype(list(self.stats_[key]))
            self.stats_[key] = {value: number for number, value in enumerate(self.stats_[name].categories)}

    def _column(self, name: str, values: pa.Array) -> Any:
        known = building.from_values(name, list(self.stats_[f"unique_values({name})"]), values.type)
        numbers = self._numbers(name, values).cast(pa.int32())
        return pa.DictionaryArray.from_arrays(numbers, known, ordered=bool(self.stats_[name].ordered))


class SimpleImputer(EachColumn):
    """Replaces nulls and NaN with the column's `mean`, its `most_frequent` value, or the `constant` `fill_value`."""

    def __init__(
        self,
        columns: Sequence[str],
        strategy: str = "mean",
        fill_value: Any = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if strategy not in ("mean", "most_frequent", "constant"):
            raise ValueError(f"strategy must be 'mean', 'most_frequent' or 'constant', not {strategy!r}")
        if (strategy == "constant") != (fill_value is not None):
            raise ValueError("give fill_value with strategy='constant', and only with that")
        self.strategy, self.fill_value, self._is_fittable = strategy, fill_value, strategy != "constant"

    def _fit(self, ds: "Dataset") -> None:
        if self.strategy == "mean":
            self.stats_ = ds.aggregate(*map(Mean, self.columns))
            return
        found = ds.aggregate(*(TopKUnique(name, 1, True, f"most_frequent({name})") for name in self.columns))
        self.stats_ = {label: values[0] if values else None for label, values in found.items()}

    def _results(self, table: pa.Table) -> list[Any]:
        for name in set(self.columns) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table)))
        return super()._results(table)

    def _column(self, name: str, values: pa.Array) -> Any:
        fill = self.stats_[f"{self.strategy}({name})"] if self._is_fittable else self.fill_value
        if fill is None:
            raise ValueError(
                f"the column {name!r} had no value in fit(), so there is nothing to fill it with"
            )
        if self.strategy == "mean" and not pa.types.is_floating(values.type):
            # Whole numbers that a float would round are an error.
            values = casting.cast(name, values, pa.float64())
        filler = (
            pa.array([fill], values.type)
            if self.strategy == "mean"
            else building.from_values(name, [fill], values.type)
        )
        kind = casting.common_type(name, values.type, filler.type)
        missing = values.is_null(nan_is_null=True)
        return pc.if_else(missing, casting.cast(name, filler, kind)[0], casting.cast(name, values, kind))
