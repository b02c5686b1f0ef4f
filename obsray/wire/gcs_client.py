"""Single requests to the GCS, for commands and daemons. Drivers and workers go through their raylet."""

import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc
import msgspec

from obsray.base import addresses, versions
from obsray.base.layout import HeadInfo
from obsray.wire import messages, rpc
from obsray.wire.messages.base import Message, Refused
from obsray.wire.messages.control import Elsewhere, GetHead, Head
from obsray.wire.protos import gcs_pb2

M = TypeVar("M", bound=Message)

_ASK_AGAIN_SECONDS = 0.1
_SURER_SECONDS = 1.0
"""A head that cannot reach its database may have been replaced, so the others get this long to answer."""
_ONE_TRY_SECONDS = 5.0


class GcsUnreachable(ConnectionError):
    """The GCS did not answer in time."""


class GcsRefused(ValueError):
    """The GCS refused the token or the request."""


class GcsClient:
    """Calls the GCS of whichever head is active, and waits for each answer. Any thread may use it.

    `address` may name several heads, separated by commas.
    """

    def __init__(self, address: str, token: str, timeout: float = 10.0) -> None:
        self._address = address
        self._metadata = rpc.metadata(token)
        self._timeout = timeout
        self._channels = {each: rpc.channel(each) for each in addresses.split(address)}

    def call(self, request: Message, expected: type[M] = Message) -> M:  # type: ignore[assignment]
        """Waits, up to the time-out, for a GCS that is starting, restarting or taking over."""
        deadline = time.monotonic() + self._timeout
        while True:
            several = len(self._channels) > 1
            address = self._find(deadline).address if several else next(iter(self._channels))
            try:
                answer = _answer_in(
                    self._method(address)(
                        _batch(request),
                        deadline - time.monotonic(),
                        self._metadata,
                        wait_for_ready=not several,
                    )
                )
            except grpc.RpcError as error:
                if several and error.code() == grpc.StatusCode.UNAVAILABLE:
                    continue
                raise self._error_for(error) from None
            if isinstance(answer, Refused):
                raise GcsRefused(answer.why)
            if not isinstance(answer, Elsewhere):
                assert isinstance(answer, expected)
                return answer
            self._learn(answer.address)
            if time.monotonic() > deadline:
                raise self._unreachable()

    def head(self, wanted: Callable[[HeadInfo], bool] = lambda _: True) -> HeadInfo:
        """The active head. Its `address` is the one that reached it, and `others` has all the rest."""
        return self._find(time.monotonic() + self._timeout, wanted)

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()

    def __enter__(self) -> "GcsClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, deadline: float, wanted: Callable[[HeadInfo], bool] = lambda _: True) -> HeadInfo:
        """Asks every head at once, since one that is paused or cut off never answers."""
        done: queue.SimpleQueue[str] = queue.SimpleQueue()
        calls: dict[str, Any] = {}
        not_before: dict[str, float] = {}
        refusals: dict[str, Exception] = {}
        unsure: HeadInfo | None = None
        try:
            while (now := time.monotonic()) < deadline and not refusals.keys() >= set(self._channels):
                for address in set(self._channels) - calls.keys() - refusals.keys():
                    if now >= not_before.get(address, 0):
                        calls[address] = self._ask_for_head(address)
                        calls[address].add_done_callback(lambda _, address=address: done.put(address))
                try:
                    address = done.get(timeout=_ASK_AGAIN_SECONDS)
                    not_before[address] = time.monotonic() + _ASK_AGAIN_SECONDS
                    answer = _answer_in(calls.pop(address).result())
                except queue.Empty:
                    continue
                except grpc.RpcError as error:
                    if isinstance(refusal := self._error_for(error), GcsRefused):
                        refusals[address] = refusal
                    continue
                if isinstance(answer, Refused):
                    raise GcsRefused(answer.why)
                if isinstance(answer, Elsewhere):
                    self._learn(answer.address)
                elif isinstance(answer, Head) and wanted(answer.info):
                    found = self._as_reached(answer.info, address)
                    if not answer.trouble:
                        return found
                    if unsure is None or found.epoch > unsure.epoch:
                        unsure, deadline = found, min(deadline, now + _SURER_SECONDS)
        finally:
            for call in calls.values():
                call.cancel()
        if unsure is None:
            raise next(iter(refusals.values()), self._unreachable())
        return unsure

    def _ask_for_head(self, address: str) -> Any:
        request = _batch(GetHead(versions.OBSRAY, versions.PYTHON))
        return self._method(address).future(request, _ONE_TRY_SECONDS, self._metadata, wait_for_ready=True)

    def _as_reached(self, head: HeadInfo, address: str) -> HeadInfo:
        known = dict.fromkeys([*addresses.split(self._address), *head.others])
        return msgspec.structs.replace(
            head, address=address, others=[each for each in known if each != address]
        )

    def _learn(self, address: str) -> None:
        if address not in self._channels:
            self._channels = {**self._channels, address: rpc.channel(address)}

    def _method(self, address: str) -> Any:
        return self._channels[address].unary_unary(
            "/obsray.gcs.Gcs/Call", gcs_pb2.Batch.SerializeToString, gcs_pb2.Batch.FromString
        )

    def _error_for(self, error: grpc.RpcError) -> Exception:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return GcsRefused(
                f"the cluster at {self._address} refused the token; set OBSRAY_TOKEN to the head's"
            )
        return self._unreachable()

    def _unreachable(self) -> GcsUnreachable:
        return GcsUnreachable(
            f"no answer from a cluster at {self._address} in {self._timeout:g} s; "
            "check the address, that the head is running, and that both sides have the same TLS settings"
        )


def _batch(request: Message) -> gcs_pb2.Batch:
    return gcs_pb2.Batch(messages=[messages.encode(request)])


def _answer_in(reply: gcs_pb2.Batch) -> Message:
    return messages.decode(reply.messages[0])
