"""The store's files, read through the aggregator from another machine.

That is by HTTP, so that workers need no gRPC; but by gRPC when TLS is on, since only that port has it.
"""

import contextlib
import http.client
import time
import urllib.parse
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from obsray.base import layout
from obsray.base.layout import HeadInfo
from obsray.history.model import HistoryError
from obsray.telemetry.catalogue.remote import RECONNECT_TIMEOUT
from obsray.wire import head_port, tls
from obsray.wire.messages.base import Message, Refused
from obsray.wire.messages.control import Blob, Flag
from obsray.wire.messages.remote import CatchUpHistory, ReadHistory

T = TypeVar("T")

_PIECE_BYTES = 2 << 20
_CALL_SECONDS = 70.0
_PATIENCE = 10.0
"""An aggregator that was killed is back well within this."""
_TAKEOVER_PATIENCE, _PIECE_SECONDS = 40.0, 5.0
"""Where another head may take over: how long to wait for it, and for a head that may only be paused."""
_CACHE_BYTES = 64 << 20


class RemoteStore(ABC):
    """Reads a store's files through its aggregator, and caches those that never change."""

    _patience = _PATIENCE

    def __init__(self, head: HeadInfo, token: str) -> None:
        self.head, self._token = head, token
        self._cache: dict[str, bytes] = {}

    def __str__(self) -> str:
        return f"the cluster at {self.head.address}"

    @abstractmethod
    def _piece(self, name: str, start: int, end: int) -> bytes: ...

    @abstractmethod
    def _catch_up(self, timeout: float) -> bool: ...

    def catch_up(self, timeout: float) -> bool:
        return self._patiently(lambda: self._catch_up(timeout))

    def audit(self) -> dict[str, Any]:
        return msgspec.json.decode(self.read("audit"), type=dict[str, Any])

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        pieces, stop = [], 2**61 if end is None else end
        while True:
            pieces.append(self._patiently(lambda: self._piece(name, start, stop)))  # noqa: B023
            start += len(pieces[-1])
            if len(pieces[-1]) != _PIECE_BYTES or start >= stop or "/" not in name:
                return b"".join(pieces)

    def view(self, name: str) -> bytes:
        if (data := self._cache.get(name)) is None:
            data = self.read(name)
            if sum(map(len, list(self._cache.values()))) > _CACHE_BYTES:
                self._cache = {}
            self._cache[name] = data
        return data

    def await_next_head(self) -> bool:
        deadline = time.monotonic() + _TAKEOVER_PATIENCE
        while not (found := self._move_to_next_head()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return found

    def _move_to_next_head(self) -> bool:
        """A node of this machine knows the active head. Without one, the heads are asked."""
        heads = [node.head for node in layout.running_nodes() if node.head.cluster_id == self.head.cluster_id]
        if not heads and self.head.shared:
            from obsray.wire.gcs_client import GcsClient, GcsRefused

            with (
                contextlib.suppress(GcsRefused, ConnectionError),
                GcsClient(self.head.addresses, self._token, 2) as gcs,
            ):
                heads = [head for head in [gcs.head()] if head.cluster_id == self.head.cluster_id]
        newest = max([self.head, *heads], key=lambda head: head.epoch)
        moved, self.head = newest is not self.head, newest
        return moved

    def _piece_seconds(self, name: str) -> float:
        return _PIECE_SECONDS if self.head.shared and name != "audit" else _CALL_SECONDS

    def _patiently(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + max(self._patience, _TAKEOVER_PATIENCE if self.head.shared else 0)
        while True:
            try:
                return call()
            except ConnectionError as error:
                if self.head.resumable and self._move_to_next_head():
                    deadline = time.monotonic() + _TAKEOVER_PATIENCE
                if time.monotonic() > deadline:
                    raise HistoryError(
                        f"the aggregator of {self} does not answer ({error}). "
                        "If the cluster has ended, read its history on the head's machine."
                    ) from None
                time.sleep(0.2)

    def _refused(self) -> HistoryError:
        return HistoryError(f"{self} refused the token. Set OBSRAY_TOKEN to the head's.")


class _OverHttp(RemoteStore):
    def _piece(self, name: str, start: int, end: int) -> bytes:
        query = urllib.parse.urlencode({"name": name, "start": start, "end": end})
        return self._get(f"read?{query}", name, self._piece_seconds(name))

    def _catch_up(self, timeout: float) -> bool:
        return self._get("catch-up", "catch-up", timeout) == b"stored"

    def _get(self, path: str, name: str, timeout: float) -> bytes:
        connection = http.client.HTTPConnection(
            urllib.parse.urlsplit(self.head.metrics_url or "").netloc, timeout=timeout
        )
        try:
            connection.request(
                "GET", f"/api/history/{path}", headers={"Authorization": f"Bearer {self._token}"}
            )
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(str(error)) from None
        finally:
            connection.close()
        if response.status == 401:
            raise self._refused()
        if response.status == 404:
            raise FileNotFoundError(2, "no such file", name)
        if response.status != 200:
            raise ConnectionError(f"HTTP {response.status}")
        return body


class _OverGrpc(RemoteStore):
    def _piece(self, name: str, start: int, end: int) -> bytes:
        data: bytes = self._call("Read", self._piece_seconds(name), name=name, start=start, end=end).data
        return data

    def _catch_up(self, timeout: float) -> bool:
        return bool(self._call("CatchUp", timeout).stored)

    def _call(self, method: str, timeout: float, **fields: Any) -> Any:
        import grpc

        from obsray.wire import rpc
        from obsray.wire.protos import events_pb2, events_pb2_grpc

        request = getattr(events_pb2, f"{method}Request")(**fields)
        with rpc.channel(self.head.aggregator_address) as channel:
            stub = events_pb2_grpc.AggregatorStub(channel)  # type: ignore[no-untyped-call]
            try:
                return getattr(stub, method)(request, timeout, rpc.metadata(self._token))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise self._refused() from None
                if error.code() == grpc.StatusCode.NOT_FOUND:
                    raise FileNotFoundError(2, "no such file", fields.get("name")) from None
                raise ConnectionError(error.details()) from None


class ThroughGateway(RemoteStore):
    """For a machine that can reach only the head's own port."""

    def __init__(self, head: HeadInfo, token: str, address: str) -> None:
        super().__init__(head, token)
        self._address, self._patience = address, RECONNECT_TIMEOUT.get()
        self._idle: list[head_port.Gateway] = []
        weakref.finalize(self, _close_all, self._idle)

    def _piece(self, name: str, start: int, end: int) -> bytes:
        data: bytes | None = self._ask(ReadHistory(name, start, end), self._piece_seconds(name)).value
        if data is None:
            raise FileNotFoundError(2, "no such file", name)
        return data

    def _catch_up(self, timeout: float) -> bool:
        return bool(self._ask(CatchUpHistory(timeout), timeout + _CALL_SECONDS).value)

    def _move_to_next_head(self) -> bool:
        return False  # Each new connection finds the active head.

    def _ask(self, request: Message, timeout: float) -> Any:
        with contextlib.suppress(
            IndexError, ConnectionError
        ):  # An idle connection may have broken meanwhile.
            return self._ask_on(self._idle.pop(), request, timeout)
        return self._ask_on(head_port.Gateway.first_of(self._address, self._token)[0], request, timeout)

    def _ask_on(self, gateway: head_port.Gateway, request: Message, timeout: float) -> Any:
        try:
            answer = gateway.ask(request, timeout)
        except BaseException:
            gateway.close()
            raise
        self._idle.append(gateway)
        return answer


def answer_for(request: ReadHistory | CatchUpHistory, head: HeadInfo, token: str) -> Message:
    """The gateway's end of `ThroughGateway`. A reader that is refused asks again."""
    store = connect(head, token)
    try:
        if isinstance(request, CatchUpHistory):
            return Flag(store._catch_up(request.timeout))
        return Blob(store._piece(request.name, request.start, request.end))
    except FileNotFoundError:
        return Blob(None)
    except ConnectionError as error:
        return Refused(str(error))


def _close_all(gateways: list[head_port.Gateway]) -> None:
    for gateway in gateways:
        gateway.close()


def head_behind(address: str, token: str) -> HeadInfo | None:
    """The head whose HTTP port this is; `None` if it is not one. With TLS on, the token is never sent over HTTP."""
    connection = http.client.HTTPConnection(address, timeout=5)
    try:
        connection.request("GET", "/api/history/read?name=head")
        if connection.getresponse().status != 401:
            return None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    if tls.files():
        raise HistoryError(
            f"{address} is the head's HTTP port, which has no TLS. Give the address that nodes join."
        )
    store = _OverHttp(HeadInfo("", "", address, "", metrics_url=f"http://{address}"), token)
    return msgspec.json.decode(store.read("head"), type=HeadInfo)


def connect(head: HeadInfo, token: str) -> RemoteStore:
    return _OverGrpc(head, token) if tls.files() or not head.metrics_url else _OverHttp(head, token)
