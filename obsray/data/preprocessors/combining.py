"""Preprocessors that join columns, run other preprocessors, or run a transform of PyTorch's."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from obsray.data import arguments
from obsray.data.blocks import building, columns as converting, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.preprocessor import Preprocessor
from obsray.data.preprocessors.base import EachColumn

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset


class Chain(Preprocessor):
    """Runs preprocessors one after another. Each is fitted on what those before it give."""

    def __init__(self, *preprocessors: Preprocessor) -> None:
        self.preprocessors = preprocessors

    def fit_status(self) -> Preprocessor.FitStatus:
        states = {one.fit_status() for one in self.preprocessors} - {self.FitStatus.NOT_FITTABLE}
        return (
            self.FitStatus.PARTIALLY_FITTED
            if len(states) > 1
            else next(iter(states), self.FitStatus.NOT_FITTABLE)
        )

    def _fit(self, ds: "Dataset") -> None:
        for one in self.preprocessors:
            ds = one.fit_transform(ds)

    def _transform(self, ds: "Dataset", **options: Any) -> "Dataset":
        for one in self.preprocessors:
            ds = one.transform(ds, **options)
        return ds

    def _transform_batch(self, data: Any) -> Any:
        for one in self.preprocessors:
            data = one.transform_batch(data)
        return data


class Concatenator(Preprocessor):
    """Replaces the columns with one tensor column. With `flatten`, columns of arrays give all their numbers."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        output_column_name: str = "concat_out",
        dtype: Any = None,
        raise_if_missing: bool = False,
        flatten: bool = False,
    ) -> None:
        self.columns = arguments.names("columns", columns)
        self.output_column_name, self.dtype = output_column_name, dtype
        self.raise_if_missing, self.flatten = raise_if_missing, flatten

    def get_input_columns(self) -> list[str]:
        return self.columns

    def get_output_columns(self) -> list[str]:
        return [self.output_column_name]

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        present = [name for name in self.columns if name in table.column_names]
        tables.require(table.schema, present if present and not self.raise_if_missing else self.columns)
        arrays = [self._array(name, table[name]) for name in present]
        if self.flatten:
            arrays = [array.reshape(len(table), -1) for array in arrays]
        elif len({array.shape for array in arrays}) > 1:
            raise SchemaError(
                f"the columns {present} differ in shape: set flatten=True to join their numbers"
            )
        dtype = self.dtype or np.result_type(*arrays)
        for name, array in zip(present, arrays, strict=True) if self.dtype is None else ():
            if array.dtype.kind in "iu" and (array.astype(dtype).astype(array.dtype) != array).any():
                raise SchemaError(
                    f"the column {name!r} has whole numbers that {dtype} would round: set dtype to allow it"
                )
        joined = (np.concatenate if self.flatten else np.stack)(arrays, axis=1, dtype=dtype, casting="unsafe")
        made = tables.with_column(table, self.output_column_name, converting.from_numpy(joined))
        return made.drop_columns([name for name in present if name != self.output_column_name])

    def _array(self, name: str, column: pa.ChunkedArray) -> Any:
        array = converting.to_numpy(column)
        if (types.is_list(column.type) or types.is_tensor(column.type)) and array.dtype == object:
            if column.null_count or len({row.shape for row in array}) > 1:
                raise SchemaError(f"the rows of the column {name!r} differ in shape")
            array = np.stack(list(array))
        if array.dtype.kind not in "biuf" and not (pa.types.is_decimal(column.type) and self.dtype):
            raise SchemaError(
                f"the column {name!r} is {types.describe(column.type)}, which a tensor cannot hold"
            )
        if column.null_count and np.dtype(self.dtype).kind != "f":
            raise SchemaError(f"the column {name!r} has nulls, which {np.dtype(self.dtype)} cannot hold")
        if array.size and np.dtype(self.dtype).kind in "iu":
            limits, ends = np.iinfo(self.dtype), np.array([array.min(), array.max()]).tolist()
            if not limits.min <= ends[0] <= ends[1] <= limits.max:
                raise SchemaError(f"the column {name!r} has values that {limits.dtype} cannot hold")
        return array


class TorchVisionPreprocessor(EachColumn):
    """Applies a transform to each image, or with `batched` to a batch of them. It gets tensors, or else arrays."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        transform: Callable[[Any], Any],
        output_columns: Sequence[str] | None = None,
        batched: bool = False,
    ) -> None:
        super().__init__(columns, output_columns)
        self.torchvision_transform, self.batched = transform, batched

    def _applied(self, array: Any) -> Any:
        import torch

        try:
            made = self.torchvision_transform(torch.from_numpy(np.array(array)))
        except TypeError:
            # Such as ToTensor, which takes only arrays.
            made = self.torchvision_transform(np.array(array))
        return made.detach().numpy() if isinstance(made, torch.Tensor) else np.asarray(made)

    def _column(self, name: str, values: pa.Array) -> Any:
        images = converting.to_numpy(values)
        if self.batched:
            return converting.from_numpy(self._applied(images))
        return building.from_values(
            name, [None if image is None else self._applied(image) for image in images]
        )
