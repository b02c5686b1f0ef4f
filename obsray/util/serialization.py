"""Teaching obsray to send objects that cannot be pickled."""

from collections.abc import Callable
from typing import Any, TypeVar

from obsray.runtime.session import serialization

T = TypeVar("T")


def register_serializer(
    cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]
) -> None:
    """Applies to what this process sends. The receiver needs no registration."""
    serialization.custom[cls] = (serializer, deserializer)


def deregister_serializer(cls: type) -> None:
    """Undo `register_serializer` for this class, in this process."""
    serialization.custom.pop(cls, None)
