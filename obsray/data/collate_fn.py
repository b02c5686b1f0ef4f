"""Base classes by which a `collate_fn` of `iter_torch_batches` says which kind of batch it takes."""

from typing import Any

__all__ = ["ArrowBatchCollateFn", "CollateFn", "NumpyBatchCollateFn", "PandasBatchCollateFn"]


class CollateFn:
    """Subclass one of its subclasses with `__call__`."""

    batch_format = "numpy"

    def __call__(self, batch: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, batch)")


class NumpyBatchCollateFn(CollateFn):
    """Gets a dict of arrays, as a plain function does."""


class ArrowBatchCollateFn(CollateFn):
    """Gets a pyarrow Table."""

    batch_format = "pyarrow"


class PandasBatchCollateFn(CollateFn):
    """Gets a DataFrame."""

    batch_format = "pandas"
