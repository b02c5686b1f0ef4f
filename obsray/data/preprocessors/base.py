"""What the preprocessors that transform each column by itself share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obsray.data import arguments
from obsray.data.blocks import casting, columns, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.preprocessor import Preprocessor


class EachColumn(Preprocessor):
    """Replaces each of its columns, or puts the results in `output_columns`."""

    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None = None) -> None:
        self.columns = arguments.names("columns", columns)
        self.output_columns = arguments.names("output_columns", output_columns or self.columns)
        if len(self.output_columns) != len(self.columns):
            raise ValueError(
                f"output_columns has {len(self.output_columns)} names for {len(self.columns)} columns"
            )

    def get_input_columns(self) -> list[str]:
        return self.columns

    def get_output_columns(self) -> list[str]:
        return self.output_columns

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        for name, column in zip(self.output_columns, self._results(table), strict=True):
            table = tables.with_column(table, name, column)
        return table

    def _results(self, table: pa.Table) -> list[Any]:
        tables.require(table.schema, self.columns)
        return [self._column(name, columns.single(casting.computable(table[name]))) for name in self.columns]

    def _column(self, name: str, values: pa.Array) -> Any:
        raise NotImplementedError


def floats(name: str, values: Any) -> NDArray[Any]:
    """Nulls become NaN."""
    kind = values.type
    if not (types.is_number(kind) or pa.types.is_decimal(kind) or kind in (pa.bool_(), pa.null())):
        raise SchemaError(f"the column {name!r} must have numbers, and is {types.describe(kind)}")
    return np.asarray(columns.single(values).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def like(result: NDArray[Any], values: Any) -> pa.Array:
    """Null where the values were, and of 32 bits if they were."""
    narrow = result.astype(np.float32) if values.type == pa.float32() else result
    return pa.array(narrow, mask=columns.to_numpy(values.is_null()))
