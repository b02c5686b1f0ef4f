"""The controller's records in the cluster's key-value store."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import msgspec

from obsray.experimental import internal_kv
from obsray.serve import wire
from obsray.serve.control.records import FORMAT, Application, Deployment, Settings
from obsray.serve.exceptions import RayServeException

R = TypeVar("R", Application, Deployment, Settings)

_PREFIXES = {Application: b"application/", Deployment: b"deployment/", Settings: b"settings/"}


class _Versioned(msgspec.Struct):
    format: int


def decode(data: bytes, kind: type[R]) -> R:
    if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
        raise RayServeException(
            f"Serve's state is stored in format {found}; this obsray reads format {FORMAT}."
        )
    return msgspec.json.decode(data, type=kind)


def code_key(code: str) -> bytes:
    return b"code/" + code.encode()


class Store:
    """Reads and writes records and code. It skips a write that would change nothing."""

    def __init__(self) -> None:
        self._written: dict[bytes, int] = {}
        self._code = set(self._keys(b"code/"))

    def _keys(self, prefix: bytes) -> list[bytes]:
        return list(internal_kv._internal_kv_list(prefix, namespace=wire.NAMESPACE))

    def put(self, key: bytes, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, overwrite=True, namespace=wire.NAMESPACE)

    def _delete(self, key: bytes) -> None:
        internal_kv._internal_kv_del(key, namespace=wire.NAMESPACE)

    def load(self, kind: type[R]) -> list[R]:
        values = (
            internal_kv._internal_kv_get(key, namespace=wire.NAMESPACE) for key in self._keys(_PREFIXES[kind])
        )
        return [decode(value, kind) for value in values if value is not None]

    def save(self, record: R) -> None:
        key, data = _PREFIXES[type(record)] + record.id.encode(), msgspec.json.encode(record)
        if self._written.get(key) != hash(data):
            self.put(key, data)
            self._written[key] = hash(data)

    def remove(self, record: R) -> None:
        key = _PREFIXES[type(record)] + record.id.encode()
        self._delete(key)
        self._written.pop(key, None)

    def add_code(self, code: Mapping[str, bytes]) -> None:
        for name, pickled in code.items():
            if code_key(name) not in self._code:
                self.put(code_key(name), pickled)
                self._code.add(code_key(name))

    def keep_code(self, used: Collection[str]) -> None:
        for key in self._code - set(map(code_key, used)):
            self._delete(key)
            self._code.remove(key)

    def clear(self) -> None:
        for key in self._keys(b""):
            self._delete(key)
