"""What the next head must know of submitted jobs, for a cluster whose heads do not share a disk.

It is in the GCS's key-value data, under the name of the job's folder:

state/NAME    `State`, as JSON. It is stored here before anything else shows the change.
stop/NAME     Someone has asked for the job to be stopped.
output/NAME   The latest output, after its offset in 8 bytes.

With one head, the job's folder is as lasting as the GCS's own file, and nothing is stored here.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from obsray.base.daemon import DaemonConfig
from obsray.jobs import output
from obsray.wire.gcs_client import GcsClient, GcsRefused
from obsray.wire.gcs_kv import GcsKeyValue

T = TypeVar("T")

NAMESPACE = "jobs"
OUTPUT_BYTES = 256 << 10
_CALL_SECONDS, _RETRY_SECONDS = 5.0, 0.2


class HeadEnded(ConnectionError):
    """This head can change nothing any more."""


class Registry:
    """Any thread may use it. A call waits for as long as this head runs, since the database may be away."""

    def __init__(self, config: DaemonConfig) -> None:
        self._config = config
        self._values = GcsKeyValue(
            GcsClient(config.head.address, config.token, _CALL_SECONDS).call, NAMESPACE
        )

    def names(self, kind: str) -> list[str]:
        keys = self._patiently(lambda: self._values.keys(f"{kind}/".encode()))
        return [key.decode().partition("/")[2] for key in keys]

    def get(self, kind: str, folder: Path) -> bytes | None:
        return self._patiently(lambda: self._values.get(f"{kind}/{folder.name}".encode()))

    def put(self, kind: str, folder: Path, value: bytes) -> None:
        self._patiently(lambda: self._values.put(f"{kind}/{folder.name}".encode(), value))

    def forget(self, folder: Path) -> None:
        keys = [f"{kind}/{folder.name}".encode() for kind in ("output", "stop", "state")]
        self._patiently(lambda: [self._values.delete(key) for key in keys])

    def save_output(self, folder: Path) -> None:
        start, data = output.latest(folder, OUTPUT_BYTES)
        if data:
            self.put("output", folder, start.to_bytes(8) + data)

    def restore_output(self, folder: Path) -> None:
        if stored := self.get("output", folder):
            output.add(folder, int.from_bytes(stored[:8]), stored[8:])

    def _patiently(self, call: Callable[[], T]) -> T:
        while True:
            ending = self._config.head_ending()
            if ending != "head":
                with contextlib.suppress(OSError, GcsRefused):
                    return call()
            if ending:
                raise HeadEnded("this head is ending")
            time.sleep(_RETRY_SECONDS)


def of(config: DaemonConfig) -> Registry | None:
    return Registry(config) if config.head.shared else None
