"""The base class of preprocessors, which learn figures from one dataset and then transform any."""

import base64
import copy
import enum
import warnings
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import pyarrow as pa

from obsray.base import stored
from obsray.data.blocks import batches

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset

__all__ = ["Preprocessor", "PreprocessorNotFittedException"]

_METHODS = {"pyarrow": "_transform_arrow", "pandas": "_transform_pandas", "numpy": "_transform_numpy"}


class PreprocessorNotFittedException(RuntimeError):
    """A preprocessor that needs `fit` was used before it."""


class Preprocessor:
    """A subclass defines `_transform_pandas`, `_transform_numpy` or `_transform_arrow`, and may define `_fit`."""

    class FitStatus(enum.StrEnum):
        NOT_FITTABLE = "NOT_FITTABLE"
        NOT_FITTED = "NOT_FITTED"
        PARTIALLY_FITTED = "PARTIALLY_FITTED"
        FITTED = "FITTED"

    _is_fittable = True
    _fitted = False
    stats_: dict[str, Any]
    """What `fit` found."""

    def fit_status(self) -> "Preprocessor.FitStatus":
        if not self._is_fittable:
            return self.FitStatus.NOT_FITTABLE
        return self.FitStatus.FITTED if self._fitted or self.has_stats() else self.FitStatus.NOT_FITTED

    def has_stats(self) -> bool:
        return bool(getattr(self, "stats_", None))

    def fit(self, ds: "Dataset") -> Self:
        if self._is_fittable:
            if self._fitted:
                warnings.warn(f"{type(self).__name__} was fitted before, and now forgets that", stacklevel=2)
            self._fitted, self.stats_ = False, {}
            self._fit(ds)
            self._fitted = True
        return self

    def _fit(self, ds: "Dataset") -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define _fit, or set _is_fittable = False")

    def fit_transform(
        self,
        ds: "Dataset",
        *,
        transform_num_cpus: float | None = None,
        transform_memory: float | None = None,
        transform_batch_size: int | None = None,
        transform_concurrency: int | None = None,
    ) -> "Dataset":
        return self.fit(ds).transform(
            ds,
            batch_size=transform_batch_size,
            num_cpus=transform_num_cpus,
            memory=transform_memory,
            concurrency=transform_concurrency,
        )

    def transform(
        self,
        ds: "Dataset",
        *,
        batch_size: int | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> "Dataset":
        """The result keeps the figures that it has now, even if it is fitted again."""
        self._check_fitted()
        return self._transform(
            ds, batch_size=batch_size, num_cpus=num_cpus, memory=memory, concurrency=concurrency
        )

    def _transform(self, ds: "Dataset", **options: Any) -> "Dataset":
        form = self._format()
        method = getattr(copy.copy(self), _METHODS[form])

        def function(batch: Any) -> Any:
            return method(batch)

        function.__name__ = type(self).__name__
        return ds.map_batches(function, batch_format=form, zero_copy_batch=form == "pyarrow", **options)

    def transform_batch(self, data: Any) -> Any:
        """Transforms a DataFrame, a dict of arrays or an Arrow table in this process, and returns the same kind."""
        self._check_fitted()
        return self._transform_batch(data)

    def _transform_batch(self, data: Any) -> Any:
        given = "pyarrow" if isinstance(data, pa.Table) else "numpy" if isinstance(data, dict) else "pandas"
        if hasattr(self, _METHODS[given]):
            return getattr(self, _METHODS[given])(data if given == "pyarrow" else data.copy())
        form, table = (
            self._format(),
            batches.from_batch(data.reset_index(drop=True) if given == "pandas" else data),
        )
        batch = batches.to_batch(table, form, writable=form != "pyarrow")
        made = batches.from_batch(getattr(self, _METHODS[form])(batch), batches.Origins(table, batch))
        result = batches.to_batch(made, given, writable=given != "pyarrow")
        return result.set_axis(data.index) if given == "pandas" and len(result) == len(data) else result

    @classmethod
    def preferred_batch_format(cls) -> str:
        return "pandas"

    def _format(self) -> str:
        for form in (self.preferred_batch_format(), *_METHODS):
            if hasattr(self, _METHODS.get(form, "")):
                return str(getattr(form, "value", form))
        raise NotImplementedError(f"{type(self).__name__} must define one of {', '.join(_METHODS.values())}")

    def _check_fitted(self) -> None:
        if self.fit_status() in (self.FitStatus.NOT_FITTED, self.FitStatus.PARTIALLY_FITTED):
            raise PreprocessorNotFittedException(
                f"call fit() or fit_transform() of {type(self).__name__} first"
            )

    def serialize(self) -> str:
        """As text, such as for a checkpoint's metadata. It is a pickle, so load only text that you trust."""
        return base64.b64encode(cloudpickle.dumps(self)).decode()

    @staticmethod
    def deserialize(serialized: str | bytes) -> "Preprocessor":
        loaded: Preprocessor = stored.loads(base64.b64decode(serialized))
        return loaded

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if "_" not in (name[0], name[-1]))
        return f"{type(self).__name__}({', '.join(shown)})"
