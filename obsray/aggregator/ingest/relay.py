"""Ships one node's journals to the aggregator. A file is deleted only once its records have a receipt."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

import grpc
import msgspec

from obsray.history.journals import Chunk, JournalReader, Mark
from obsray.telemetry import parts
from obsray.wire import rpc
from obsray.wire.protos import events_pb2, events_pb2_grpc

_CALL_SECONDS = 30.0
_RETRY = 0.25
_THOROUGH_EVERY = 1.0
_SIGN_OFF_SECONDS = 1.0
_LAST_SECONDS = 10.0
"""After being told to stop, how long the relay goes on without a receipt."""


def _message(chunk: Chunk) -> events_pb2.Chunk:
    fields = msgspec.structs.asdict(chunk)
    return events_pb2.Chunk(**{**fields, "writer": events_pb2.Writer(**msgspec.structs.asdict(chunk.writer))})


class Relay:
    """Reads a node's journals and ships them, one shipment at a time, on one thread."""

    def __init__(self, journals: Path, node_id: str, address: str, token: str) -> None:
        self._reader = JournalReader(journals)
        self._node_id, self._address = node_id, address
        self._channel = rpc.channel(address)
        self._ship = events_pb2_grpc.AggregatorStub(self._channel).Ship  # type: ignore[no-untyped-call]
        self._metadata = rpc.metadata(token)
        self._stopping = False
        self._deadline = float("inf")
        self._known_round = self._shipped_round = 0
        self._target: tuple[int, Mark] | None = None
        self._thorough_at = 0.0

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True

    def run(self, should_stop: Callable[[], bool], is_read_directly: Callable[[], bool]) -> bool:
        """Ship until told to stop, then ship the rest. Returns whether all of it was received.

        `is_read_directly` says that the cluster has ended and that its readers will find these journals.
        """

        def interrupted() -> bool:
            return self._stopping or should_stop()

        try:
            shipment = self._pack()
            while self._deliver(shipment, interrupted):
                shipment = self._pack()
            return self._finish(shipment, is_read_directly)
        finally:
            self._reader.close()
            self._channel.close()

    def _finish(self, shipment: events_pb2.Shipment, is_read_directly: Callable[[], bool]) -> bool:
        mark, shipment.more = self._reader.mark(), True
        while True:
            self._deadline = time.monotonic() + _LAST_SECONDS
            if not self._deliver(shipment, lambda: time.monotonic() > self._deadline or is_read_directly()):
                return is_read_directly()
            if shipment.last:
                self._sign_off(shipment)
                return True
            self._thorough_at = 0
            shipment = self._pack()
            shipment.last, shipment.more = self._reader.reached(mark), True

    def _sign_off(self, last: events_pb2.Shipment) -> None:
        """Say that the shipped files are gone, so that the aggregator can stop guarding against repeats."""
        del last.chunks[:]
        last.present[:] = self._reader.writers()
        with contextlib.suppress(grpc.RpcError):
            self._ship(last, _SIGN_OFF_SECONDS, self._metadata)

    def _pack(self) -> events_pb2.Shipment:
        if self._target is None and self._known_round != self._shipped_round:
            self._target = (self._known_round, self._reader.mark())
        now = time.monotonic()
        thorough = self._target is not None or now - self._thorough_at >= _THOROUGH_EVERY
        self._thorough_at = now if thorough else self._thorough_at
        chunks = self._reader.poll(thorough)
        if self._target is not None and self._reader.reached(self._target[1]):
            self._shipped_round, self._target = self._target[0], None
        return events_pb2.Shipment(
            node_id=self._node_id, chunks=map(_message, chunks), present=self._reader.writers(),
            known_round=self._known_round, shipped_round=self._shipped_round,
            more=self._reader.behind or self._shipped_round != self._known_round,
        )  # fmt: skip

    def _deliver(self, shipment: events_pb2.Shipment, give_up: Callable[[], bool]) -> bool:
        complained = False
        while not give_up():
            answered = threading.Event()
            call = self._ship.future(shipment, _CALL_SECONDS, self._metadata, wait_for_ready=True)
            call.add_done_callback(lambda _, answered=answered: answered.set())
            while not answered.wait(_RETRY):
                if give_up():
                    call.cancel()
                    return False
            try:
                self._known_round = call.result().round
            except grpc.RpcError as error:
                if not complained:
                    parts.log(f"the aggregator at {self._address}: {error.details()}; trying again")
                complained = True
                time.sleep(_RETRY)
            else:
                self._reader.release()
                return True
        return False
