"""Single requests to the GCS, for commands and daemons. Drivers and workers go through their raylet."""

from typing import TypeVar

import grpc

from obsray.wire import messages, rpc
from obsray.wire.messages.base import Message, Refused
from obsray.wire.protos import gcs_pb2

M = TypeVar("M", bound=Message)


class GcsUnreachable(ConnectionError):
    """The GCS did not answer in time."""


class GcsRefused(ValueError):
    """The GCS refused the token or the request."""


class GcsClient:
    """A gRPC channel to the GCS, on which each call waits for its answer. Any thread may use it."""

    def __init__(self, address: str, token: str, timeout: float = 10.0) -> None:
        self._address = address
        self._metadata = rpc.metadata(token)
        self._timeout = timeout
        self._channel = rpc.channel(address)
        self._call = self._channel.unary_unary(
            "/obsray.gcs.Gcs/Call", gcs_pb2.Batch.SerializeToString, gcs_pb2.Batch.FromString
        )

    def call(self, request: Message, expected: type[M] = Message) -> M:  # type: ignore[assignment]
        """Waits, up to the time-out, for a GCS that is starting or restarting."""
        batch = gcs_pb2.Batch(messages=[messages.encode(request)])
        try:
            reply = self._call(batch, self._timeout, self._metadata, wait_for_ready=True)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise GcsRefused(
                    f"the cluster at {self._address} refused the token; set OBSRAY_TOKEN to the head's"
                ) from None
            raise GcsUnreachable(
                f"no answer from a cluster at {self._address} in {self._timeout:g} s; "
                "check the address, that the head is running, and that both sides have the same TLS settings"
            ) from error
        answer = messages.decode(reply.messages[0])
        if isinstance(answer, Refused):
            raise GcsRefused(answer.why)
        assert isinstance(answer, expected)
        return answer

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "GcsClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
