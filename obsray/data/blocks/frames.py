"""Columns to pandas and back, and what becomes of a DataFrame's index."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from obsray.data.blocks import building, columns, snapshots, times, types

if TYPE_CHECKING:
    import pandas as pd


def to_series(column: pa.ChunkedArray) -> "pd.Series[Any]":
    import pandas as pd

    kind = column.type
    series: pd.Series[Any]
    if pa.types.is_floating(kind):
        series = pd.Series(columns.to_floats(columns.single(column)), copy=False)
    elif column.null_count and pa.types.is_integer(kind):
        # As floats, which is Arrow's default, large integers would change.
        dtype = pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
        series = column.to_pandas(types_mapper=lambda _: dtype)
    elif pa.types.is_dictionary(kind):
        series = _categories(columns.single(column))
    elif pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        times.refuse_not_a_time(columns.single(column))
        series = column.to_pandas()
    elif pa.types.is_integer(kind) or kind == pa.bool_() or types.is_text(kind) or _is_pandas_own(kind):
        series = column.to_pandas()
    else:
        series = pd.Series(columns.cells(column), dtype=object, copy=False)
    return series


def _is_pandas_own(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name.startswith("pandas.")


def _categories(array: pa.Array) -> "pd.Series[Any]":
    import pandas as pd

    # pandas takes no category that is missing, repeated or a list.
    with contextlib.suppress(ValueError, TypeError):
        categories = pd.Index(to_series(pa.chunked_array([array.dictionary])))
        codes = columns.to_numpy(array.indices.cast(pa.int64()).fill_null(-1))
        return pd.Series(pd.Categorical.from_codes(codes, categories, array.type.ordered))
    return to_series(pa.chunked_array([columns.decoded(array)]))


def from_series(name: str, series: "pd.Series[Any]", like: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """The result shares no memory that a later change to the series would reach."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "Oc":
        cells = series.to_numpy(object, copy=True)
        cells[series.isna().to_numpy()] = None
        return building.from_array(name, cells, like)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f":
        return columns.from_floats(series.to_numpy(series.dtype.newbyteorder("="), copy=True))
    if series.dtype == "category":
        values = from_series(name, series.cat.categories.to_series(), getattr(like, "value_type", like))
        codes = series.cat.codes.to_numpy(copy=True)
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, columns.single(values), ordered=series.cat.ordered)
    array = pa.array(series.copy(), from_pandas=True)
    if hasattr(series.dtype, "pyarrow_dtype"):
        array = snapshots.of_column(array, ())
    # pandas stores text as large_string; every other source gives string.
    if array.type == pa.large_string() and array.nbytes < 1 << 30:
        return array.cast(like if types.is_text(like) else pa.string())
    return array


def index_name(name: Any, level: int, taken: Collection[Any]) -> str:
    """The column for a level of an index."""
    chosen = str(name) if name is not None else f"level_{level}" if level else "index"
    while chosen in taken:
        chosen += "_"
    return chosen


def all_series(frame: "pd.DataFrame") -> dict[Any, "pd.Series[Any]"]:
    """The levels of the index, then the columns. Whole numbers without a name only number the rows."""
    if not frame.columns.is_unique:
        raise ValueError(f"the DataFrame has two columns of one name: {list(frame.columns)}")
    own = dict(frame.items())
    found: dict[Any, pd.Series[Any]] = {}
    for level, name in enumerate(frame.index.names):
        labels = frame.index.get_level_values(level)
        if name is None and (labels.dtype.kind in "iu" or (labels.dtype == object and not len(labels))):
            continue
        series = labels.to_series(index=frame.index)
        if name not in own or not series.equals(own[name]):
            found[index_name(name, level, {*own, *found})] = series
    return found | own


@dataclass(frozen=True)
class Index:
    """The index that some DataFrames had, and the names of their own columns."""

    labels: "pd.Index[Any]"
    beside: frozenset[str]

    @staticmethod
    def of(given: Sequence["pd.DataFrame"]) -> "Index | None":
        """`None` if each only counts its rows from 0."""
        import pandas as pd

        indexes = [frame.index for frame in given]
        if all(index.name is None and index.equals(pd.RangeIndex(len(index))) for index in indexes):
            return None
        beside = frozenset(str(name) for frame in given for name in frame.columns)
        return Index(indexes[0].append(indexes[1:]).copy(deep=True), beside)

    def restore(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        return frame[[name for name in frame.columns if name in self.beside]].set_axis(self.labels.copy())
