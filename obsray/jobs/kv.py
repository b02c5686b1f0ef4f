"""The cluster's packages, for a process that is neither driver nor worker."""

from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import Blob, Keys, KvDelete, KvGet, KvKeys, KvPut

_NAMESPACE = "runtime_env"


class GcsKeyValue:
    def __init__(self, gcs: GcsClient) -> None:
        self._gcs = gcs

    def get(self, key: bytes) -> bytes | None:
        return self._gcs.call(KvGet(_NAMESPACE, key), Blob).value

    def put(self, key: bytes, value: bytes) -> None:
        self._gcs.call(KvPut(_NAMESPACE, key, value))

    def exists(self, key: bytes) -> bool:
        return key in self._gcs.call(KvKeys(_NAMESPACE, key), Keys).keys

    def delete(self, key: bytes) -> None:
        self._gcs.call(KvDelete(_NAMESPACE, key))
