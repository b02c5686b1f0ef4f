"""The raylet's session with the GCS, opened again whenever it ends."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable

import grpc

from obsray.wire import messages, rpc
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Message
from obsray.wire.protos import gcs_pb2
from obsray.wire.stream import Outgoing

_RETRY_SECONDS = 0.1


def _wait_without_polling() -> None:
    """gRPC wakes a waiting thread ten times a second, so that signals get through. Ours handles none."""
    vars(sys.modules.get("grpc._common", grpc))["MAXIMUM_WAIT_TIMEOUT"] = 10.0


class GcsLink:
    """The stream to the GCS. A thread of its own reads it, and the raylet's loop does everything else."""

    def __init__(
        self, loop: Loop, on_open: Callable[[], None], on_message: Callable[[Message], None]
    ) -> None:
        self.heard_at = time.monotonic()
        self._loop = loop
        self._on_open = on_open
        self._on_message = on_message
        self._outgoing: Outgoing | None = None

    def start(self, address: str, token: str) -> None:
        _wait_without_polling()
        threading.Thread(target=self._run, args=(address, token), name="gcs-link", daemon=True).start()

    def send(self, message: Message) -> None:
        if self._outgoing is not None:
            self._outgoing.put(messages.encode(message))

    def _run(self, address: str, token: str) -> None:
        session = rpc.channel(address).stream_stream(
            "/obsray.gcs.Gcs/Session", gcs_pb2.Batch.SerializeToString, gcs_pb2.Batch.FromString
        )
        while True:
            outgoing = Outgoing()
            self._loop.soon(self._open, outgoing)
            with contextlib.suppress(grpc.RpcError):
                for batch in session(outgoing.batches(), metadata=rpc.metadata(token), wait_for_ready=True):
                    for data in batch.messages:
                        self._loop.soon(self._receive, data)
            outgoing.close()
            time.sleep(_RETRY_SECONDS)

    def _open(self, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        self._on_open()

    def _receive(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._on_message(messages.decode(data))
