"""The GCS's key-value data, over any blocking way to ask the GCS."""

from collections.abc import Callable
from typing import TypeVar

from obsray.wire.messages import control
from obsray.wire.messages.base import Message, Refused

M = TypeVar("M", bound=Message)

RUNTIME_ENV_NAMESPACE = "runtime_env"


class GcsKeyValue:
    """One namespace of the key-value data. Any thread that may call `ask` may use it."""

    def __init__(self, ask: Callable[[Message], Message], namespace: str) -> None:
        self._ask = ask
        self._namespace = namespace

    def get(self, key: bytes) -> bytes | None:
        return self._call(control.KvGet(self._namespace, key), control.Blob).value

    def put(self, key: bytes, value: bytes, overwrite: bool = True) -> bool:
        """Whether the key was there already."""
        return self._call(control.KvPut(self._namespace, key, value, overwrite), control.Flag).value

    def exists(self, key: bytes) -> bool:
        return key in self.keys(key)

    def keys(self, prefix: bytes) -> list[bytes]:
        return self._call(control.KvKeys(self._namespace, prefix), control.Keys).keys

    def delete(self, key: bytes, by_prefix: bool = False) -> int:
        return len(self._call(control.KvDelete(self._namespace, key, by_prefix), control.Keys).keys)

    def _call(self, request: Message, expected: type[M]) -> M:
        answer = self._ask(request)
        if isinstance(answer, Refused):
            raise OSError(answer.why)
        assert isinstance(answer, expected)
        return answer
