"""Users' own functions in expressions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from obsray.data.blocks import batches, casting
from obsray.data.datatype import arrow_type
from obsray.data.expressions.tree import Call, Expr, lit


class _Function:
    """A function, or a class of which each task or actor makes one instance."""

    def __init__(self, fn: Any, kind: pa.DataType, constructor: Any = None) -> None:
        self._fn, self._kind, self._constructor = fn, kind, constructor
        self.name: str = fn.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Expr:
        operands = tuple(x if isinstance(x, Expr) else lit(x) for x in (*args, *kwargs.values()))
        return Call(self.name, functools.partial(self._compute, tuple(kwargs)), operands, is_users=True)

    def _compute(self, names: tuple[str, ...], *values: Any) -> Any:
        if self._constructor is not None:
            self._fn, self._constructor = self._fn(*self._constructor[0], **self._constructor[1]), None
        given = [value.as_py() if isinstance(value, pa.Scalar) else value for value in values]
        count = len(given) - len(names)
        result = self._fn(*given[:count], **dict(zip(names, given[count:], strict=True)))
        return casting.cast(self.name, batches.to_column(self.name, result, batches.Origins()), self._kind)


def udf(return_dtype: Any) -> Callable[[Any], Callable[..., Any]]:
    """Decorates a function or a class that gets Arrow columns and returns one, for use in expressions."""
    kind = arrow_type(return_dtype)

    def decorate(fn: Any) -> Callable[..., Any]:
        if inspect.isclass(fn):
            return lambda *args, **kwargs: _Function(fn, kind, (args, kwargs))
        return _Function(fn, kind)

    return decorate


pyarrow_udf = udf
