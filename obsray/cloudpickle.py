"""cloudpickle as obsray uses it: with the serializers that the program has registered."""

import io
import pickle
from collections.abc import Callable
from pickle import PickleError, PicklingError, load, loads
from typing import IO, Any

from cloudpickle import register_pickle_by_value, unregister_pickle_by_value

from obsray.runtime.session.serialization import Pickler

CloudPickler = Pickler

__all__ = [
    "CloudPickler", "PickleError", "Pickler", "PicklingError", "dump", "dumps", "load", "loads", "pickle",
    "register_pickle_by_value", "unregister_pickle_by_value",
]  # fmt: skip


def dump(
    obj: object,
    file: IO[bytes],
    protocol: int | None = None,
    buffer_callback: Callable[..., Any] | None = None,
) -> None:
    """An `ObjectRef` inside keeps its value alive for as long as its owner lives."""
    Pickler(file, protocol, buffer_callback).dump(obj)


def dumps(
    obj: object, protocol: int | None = None, buffer_callback: Callable[..., Any] | None = None
) -> bytes:
    with io.BytesIO() as file:
        dump(obj, file, protocol, buffer_callback)
        return file.getvalue()
