"""Carrying messages on a gRPC stream: whatever has piled up goes as one batch."""

import queue
from collections.abc import Iterator

from obsray.wire.protos import gcs_pb2

_BATCH_BYTES = 1 << 20


class Outgoing:
    """Messages that wait for a gRPC stream. Any thread may add them, and gRPC's thread takes them."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def put(self, message: bytes) -> None:
        self._queue.put(message)

    def close(self) -> None:
        self._queue.put(None)

    def batches(self) -> Iterator[gcs_pb2.Batch]:
        while (message := self._queue.get()) is not None:
            batch, size = [message], len(message)
            while size < _BATCH_BYTES and not self._queue.empty():
                if (message := self._queue.get()) is None:
                    self.close()
                    break
                batch.append(message)
                size += len(message)
            yield gcs_pb2.Batch(messages=batch)
