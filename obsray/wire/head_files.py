"""A small JSON file of one of the head's daemons, which the same daemon on the next head must find."""

from typing import TypeVar

import msgspec

from obsray.base import layout
from obsray.base.daemon import DaemonConfig
from obsray.wire.gcs_client import GcsClient, GcsRefused
from obsray.wire.gcs_kv import GcsKeyValue

T = TypeVar("T")

NAMESPACE = "head_files"


class HeadFile:
    """In the cluster's private folder or, if heads do not share a disk, in the GCS. Failures are `OSError`s."""

    def __init__(self, config: DaemonConfig, name: str) -> None:
        self._path, self._key = config.folder.private / name, name.encode()
        self._values: GcsKeyValue | None = None
        if config.head.shared:
            self._values = GcsKeyValue(GcsClient(config.head.address, config.token, 5).call, NAMESPACE)

    def read(self, kind: type[T]) -> T | None:
        if self._values is None:
            return layout.read_json(self._path, kind)
        try:
            stored = self._values.get(self._key)
        except GcsRefused as refusal:
            raise OSError(str(refusal)) from None
        return None if stored is None else msgspec.json.decode(stored, type=kind)

    def write(self, value: object) -> None:
        if self._values is None:
            return layout.write_json(self._path, value)
        try:
            self._values.put(self._key, msgspec.json.encode(value))
        except GcsRefused as refusal:
            raise OSError(str(refusal)) from None
