"""OTLP over HTTP and gRPC.

The SDK's exporters are not used: they cannot tell a failure that is to be retried from one that is not,
and count a partial success as a whole one.
"""

import time
from collections.abc import Mapping
from typing import Protocol

from obsray.events.exporter import Batch, Exporter, Signal, TooLarge, Unavailable
from obsray_exporters.otlp.settings import Destination, destinations

MAX_REQUEST = (4 << 20) - 1024
"""Where gRPC servers stop, unless they are told otherwise."""

_SENT_AS: dict[Signal, str] = {
    "events": "logs",
    "logs": "logs",
    "spans": "traces",
    "metrics": "metrics",
    "profiles": "profiles",
}


class _Sender(Protocol):
    def send(self, request: bytes, timeout: float | None) -> None: ...

    def close(self) -> None: ...


def _sender(destination: Destination) -> _Sender:
    if destination.protocol == "grpc":
        from obsray_exporters.otlp.over_grpc import GrpcSender

        return GrpcSender(destination)
    from obsray_exporters.otlp.over_http import HttpSender

    return HttpSender(destination)


class OtlpExporter(Exporter):
    """Keeps a sender and a time-out for each signal. Only that signal's thread uses them."""

    def __init__(self, by_kind: Mapping[str, Destination]) -> None:
        self._destinations = {signal: by_kind[kind] for signal, kind in _SENT_AS.items() if kind in by_kind}
        self._senders: dict[Signal, _Sender] = {}
        self._timeouts = {signal: each.timeout for signal, each in self._destinations.items()}
        self.signals = tuple(self._destinations)

    def export(self, batch: Batch) -> None:
        request = batch.otlp()
        if len(request) > MAX_REQUEST:
            raise TooLarge("over 4 MiB as OTLP")
        if batch.signal not in self._senders:
            self._senders[batch.signal] = _sender(self._destinations[batch.signal])
        began, timeout = time.monotonic(), self._timeouts[batch.signal]
        try:
            self._senders[batch.signal].send(request, timeout)
        except Unavailable:
            if timeout and time.monotonic() - began >= timeout * 0.9:
                self._timeouts[batch.signal] = self._destinations[batch.signal].timeout_after(timeout)
            raise

    def close(self) -> None:
        for sender in list(self._senders.values()):
            sender.close()


def create(url: str, env: Mapping[str, str]) -> Exporter:
    return OtlpExporter(destinations(url, env))
