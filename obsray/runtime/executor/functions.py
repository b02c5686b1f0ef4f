"""The functions that a worker has been sent. Each is loaded once, and kept until every caller has let go of it."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from obsray.runtime.session import serialization


class Code:
    """One function: pickled until its first call, and loaded from then on."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self.function: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        if self.function is None:
            self.function = serialization.loads(self._pickled)
            self._pickled = b""
        return self.function


_shared: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()


class Functions:
    """What one caller has defined. Callers share a function, and with it the state in its globals."""

    def __init__(self) -> None:
        self.by_id: dict[str, Code] = {}

    def define(self, function_id: str, pickled: bytes) -> None:
        self.by_id[function_id] = _shared.setdefault(function_id, Code(pickled))

    def forget(self, function_id: str) -> None:
        function = self.by_id.pop(function_id).function
        if function_id not in _shared and hasattr(type(function), "__get__"):
            survivor = weakref.ref(function)
            del function
            if survivor() is not None:
                gc.collect()  # It refers to itself, and an idle worker would hold what it has captured for ever.
