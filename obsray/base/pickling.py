"""cloudpickle, with two repairs.

It keeps the name of the file that code came from, so that tracebacks show the user's file and line.

From Python 3.14 an annotation that names what is imported only for type checking needs no quotes, and reading
`__annotations__` raises. cloudpickle reads it.
"""

import io
import sys
from collections import ChainMap
from types import CodeType
from typing import Any, ClassVar

import cloudpickle

_own_reducers, *_other_reducers = cloudpickle.Pickler.dispatch_table.maps
_reduce_nameless_code = cloudpickle.Pickler.dispatch_table[CodeType]


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    make, fields = _reduce_nameless_code(code)
    # The file's name is the first text among the arguments of `CodeType`.
    place = next(index for index, field in enumerate(fields) if type(field) is str)
    return make, (*fields[:place], code.co_filename, *fields[place + 1 :])


class _Base(cloudpickle.Pickler):  # type: ignore[misc]
    # No longer than cloudpickle's chain, since each object that is in none of the maps is looked up in all.
    dispatch_table: ClassVar[Any] = ChainMap({**_own_reducers, CodeType: _reduce_code}, *_other_reducers)


if sys.version_info >= (3, 14):
    from types import FunctionType

    from annotationlib import Format, ForwardRef, get_annotations

    class Pickler(_Base):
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
    Pickler = _Base


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()
