"""Ships one node's journals to the aggregator. A file is deleted only once its records have a receipt.

With an archive it is kept until they are in that too, so that a new head can be sent what the old one took with it.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import grpc
import msgspec

from obsray.base import system
from obsray.history.journals import Chunk, JournalReader, Mark
from obsray.telemetry import parts
from obsray.wire import rpc
from obsray.wire.protos import events_pb2, events_pb2_grpc

if TYPE_CHECKING:
    from obsray.aggregator.export.errands import Outcome
    from obsray.aggregator.ingest.preparing import Preparer

_CALL_SECONDS = 30.0
_RETRY = 0.25
_THOROUGH_EVERY = 1.0
_SIGN_OFF_SECONDS = 1.0
_REPORT_SECONDS = 4.0
_WORTH_PREPARING = 100
"""Records in a shipment. The head deals with fewer more cheaply if they come as they are."""
_TRIM_EVERY = 10.0
_LAST_SECONDS = 10.0
"""After being told to stop, how long the relay goes on without a receipt."""
_ARCHIVE_SECONDS = 3.0
"""And how long it then waits for the archive."""


def _message(chunk: Chunk) -> events_pb2.Chunk:
    fields = msgspec.structs.asdict(chunk)
    return events_pb2.Chunk(**{**fields, "writer": events_pb2.Writer(**msgspec.structs.asdict(chunk.writer))})


class Relay:
    """Reads a node's journals and ships them, one shipment at a time, on one thread."""

    def __init__(
        self, journals: Path, cluster_id: str, node_id: str, address: Callable[[], str], token: str
    ) -> None:
        self._cluster_id = cluster_id
        self._preparer: Preparer | None = None
        self._reader = JournalReader(journals)
        self._node_id, self._current_address = node_id, address
        self._connect()
        self._receipt: events_pb2.Receipt | None = None
        self._metadata = rpc.metadata(token)
        self._stopping = False
        self._deadline = float("inf")
        self._known_round = self._shipped_round = 0
        self._target: tuple[int, Mark] | None = None
        self._thorough_at = self._trimmed_at = 0.0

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
            if self._preparer:
                self._preparer.finish()
            self._reader.close()
            self._channel.close()

    def _finish(self, shipment: events_pb2.Shipment, is_read_directly: Callable[[], bool]) -> bool:
        mark, shipment.more = self._reader.mark(), True
        while True:
            self._deadline = time.monotonic() + _LAST_SECONDS
            if not self._deliver(shipment, lambda: time.monotonic() > self._deadline or is_read_directly()):
                return is_read_directly()
            if self._receipt is None:
                mark = self._reader.mark()
            elif shipment.last and self._await_archive(is_read_directly):
                self._sign_off(shipment)
                return True
            elif shipment.last:
                mark = self._reader.mark()
            self._thorough_at = 0
            shipment = self._pack()
            shipment.last, shipment.more = self._reader.reached(mark), True

    def _connect(self) -> None:
        self._address = self._current_address()
        self._channel = rpc.channel(self._address)
        self._aggregator = events_pb2_grpc.AggregatorStub(self._channel)  # type: ignore[no-untyped-call]

    def _await_archive(self, is_read_directly: Callable[[], bool]) -> bool:
        """False if a new head wants the files again. Those that the archive has not taken in time are left."""
        deadline = time.monotonic() + _ARCHIVE_SECONDS
        while self._reader.waits_for_archive():
            question = self._shipment([])
            question.last = True
            if not self._deliver(question, lambda: time.monotonic() > deadline or is_read_directly()):
                break
            time.sleep(_RETRY / 5)
        return self._receipt is not None

    def _sign_off(self, last: events_pb2.Shipment) -> None:
        """Say that the shipped files are gone, so that the aggregator can stop guarding against repeats."""
        for name in ("chunks", "events", "attempts", "sinks"):
            last.ClearField(name)
        last.present[:] = self._reader.writers()
        with contextlib.suppress(grpc.RpcError):
            self._aggregator.Ship(last, _SIGN_OFF_SECONDS, self._metadata)

    def _pack(self) -> events_pb2.Shipment:
        if self._target is None and self._known_round != self._shipped_round:
            self._target = (self._known_round, self._reader.mark())
        now = time.monotonic()
        thorough = self._target is not None or now - self._thorough_at >= _THOROUGH_EVERY
        self._thorough_at = now if thorough else self._thorough_at
        chunks = self._reader.poll(thorough)
        if self._target is not None and self._reader.reached(self._target[1]):
            self._shipped_round, self._target = self._target[0], None
        if self._preparer and now - self._trimmed_at >= _TRIM_EVERY:
            self._trimmed_at = now
            system.give_back_freed_memory()
        if sum(len(chunk.records) for chunk in chunks) < _WORTH_PREPARING:
            return self._shipment(chunks)
        if self._preparer is None:
            from obsray.aggregator.ingest.preparing import Preparer

            self._preparer = Preparer(self._cluster_id, self._report)
        chunks, shipment = self._preparer.prepare(chunks, self._reader.behind)
        shipment.MergeFrom(self._shipment(chunks))
        return shipment

    def _report(self, outcomes: "list[Outcome]") -> None:
        """On an export's thread. If the report does not arrive, the head sends the records again."""
        report = events_pb2.ExportReport(node_id=self._node_id, outcomes=msgspec.msgpack.encode(outcomes))
        with contextlib.suppress(
            grpc.RpcError, ValueError
        ):  # The second is for a channel that has been closed.
            self._aggregator.Report(report, _REPORT_SECONDS, self._metadata)

    def _shipment(self, chunks: list[Chunk]) -> events_pb2.Shipment:
        return events_pb2.Shipment(
            node_id=self._node_id, chunks=map(_message, chunks), present=self._reader.writers(),
            known_round=self._known_round, shipped_round=self._shipped_round,
            more=self._reader.behind or self._shipped_round != self._known_round,
            began=None if self._receipt is None else self._receipt.began,
        )  # fmt: skip

    def _deliver(self, shipment: events_pb2.Shipment, give_up: Callable[[], bool]) -> bool:
        complained = False
        while not give_up():
            if self._current_address() != self._address:
                self._channel.close()
                self._connect()
            answered = threading.Event()
            call = self._aggregator.Ship.future(shipment, _CALL_SECONDS, self._metadata, wait_for_ready=True)
            call.add_done_callback(lambda _, answered=answered: answered.set())
            while not answered.wait(_RETRY):
                if give_up():
                    call.cancel()
                    return False
                if self._current_address() != self._address:  # The old head may only be paused.
                    call.cancel()
            try:
                receipt = call.result()
            except grpc.FutureCancelledError:
                continue
            except grpc.RpcError as error:
                if not complained:
                    parts.log(f"the aggregator at {self._address}: {error.details()}; trying again")
                complained = True
                time.sleep(_RETRY)
            else:
                self._take(receipt)
                return True
        return False

    def _take(self, receipt: events_pb2.Receipt) -> None:
        self._known_round = receipt.round
        if self._preparer:
            self._preparer.run_errands(receipt)
        if self._receipt is None or self._receipt.began == receipt.began:
            self._receipt = receipt
            self._reader.release(receipt.stored, receipt.archived)
        else:
            self._reader.close()
            self._reader = JournalReader(self._reader.folder)
            self._receipt, self._target, self._shipped_round = None, None, 0
