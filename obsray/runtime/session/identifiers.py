"""Ids as Ray's API gives them. Inside obsray they are plain strings."""

from typing import Self


class BaseID:
    """An id that never changes, and that can be read as hex or as bytes."""

    __slots__ = ("_hex",)

    def __init__(self, value: bytes | str) -> None:
        self._hex = value if isinstance(value, str) else value.hex()

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls(bytes.fromhex(text))

    @classmethod
    def nil(cls) -> Self:
        return cls("")

    def hex(self) -> str:
        return self._hex

    def binary(self) -> bytes:
        return bytes.fromhex(self._hex)

    def is_nil(self) -> bool:
        return not self._hex

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and other._hex == self._hex

    def __hash__(self) -> int:
        return hash(self._hex)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hex})"


class TaskID(BaseID):
    """The id of a task."""

    __slots__ = ()


class ActorID(BaseID):
    """The id of an actor."""

    __slots__ = ()


class JobID(BaseID):
    """The id of a job."""

    __slots__ = ()


class NodeID(BaseID):
    """The id of a node."""

    __slots__ = ()


class WorkerID(BaseID):
    """The id of a worker."""

    __slots__ = ()


class PlacementGroupID(BaseID):
    """The id of a placement group."""

    __slots__ = ()
