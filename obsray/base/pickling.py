"""cloudpickle, for code whose annotations name what is imported only for type checking.

From Python 3.14 such a name needs no quotes, and reading `__annotations__` raises. cloudpickle reads it.
"""

import io
import sys

import cloudpickle

if sys.version_info >= (3, 14):
    from types import FunctionType
    from typing import Any

    from annotationlib import Format, ForwardRef, get_annotations

    class Pickler(cloudpickle.Pickler):
        """Pickles an annotation that cannot be evaluated as its text, as if it had been quoted."""

        def reducer_override(self, value: Any) -> Any:
            if type(value) is ForwardRef:  # It holds its module's globals.
                return ForwardRef, (value.__forward_arg__,)
            try:
                return super().reducer_override(value)
            except (NameError, AttributeError):
                if type(value) is not FunctionType:
                    raise
            value.__annotations__ = {
                name: found.__forward_arg__ if type(found) is ForwardRef else found
                for name, found in get_annotations(value, format=Format.FORWARDREF).items()
            }
            return super().reducer_override(value)

else:
    Pickler = cloudpickle.Pickler


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()
