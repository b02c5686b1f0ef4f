"""Values that arrive as the receiver's own copy, as they do with `multiprocessing`."""

import io
import pickle
from typing import Any

from obsray.runtime.session import serialization


class _Pickler(serialization.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind, reduced = type(value), super().reducer_override(value)
        is_array = kind.__module__ == "numpy" and kind.__name__ == "ndarray"
        if reduced is NotImplemented and is_array and not value.flags.writeable:
            return value.__reduce__()  # Unlike protocol 5, this does not keep the array read-only.
        return reduced


class Copied:
    """Is unpickled as its value, with arrays that may be changed in place of views of shared memory."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO(), 5).dump(self._value)
        return pickle.loads, (file.getvalue(),)
