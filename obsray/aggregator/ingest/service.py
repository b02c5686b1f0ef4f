"""The aggregator's ingest thread. Other threads reach it only through an inbox."""

import importlib
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import msgspec

from obsray.aggregator.export import sinks
from obsray.aggregator.export.live import Export
from obsray.aggregator.ingest.relays import Relays, Shipment
from obsray.aggregator.metrics.totals import Metrics
from obsray.base import daemon, libraries, system
from obsray.base.daemon import DaemonConfig
from obsray.history import catch_up_requests, liveness
from obsray.history.archive import progress
from obsray.history.journals import JournalReader, Mark
from obsray.history.store.files import Folder
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import inference, recovery, succession
from obsray.history.writing.incoming import Batch
from obsray.history.writing.local_journals import LocalJournals
from obsray.history.writing.pipeline import Pipeline
from obsray.telemetry import catalogue, parts
from obsray.telemetry.catalogue.archive import ARCHIVE
from obsray.telemetry.records import EventRecord, Record, Writer

if TYPE_CHECKING:
    from starlette.routing import Route

_SHORT_PAUSE, _LONG_PAUSE, _IDLE_PAUSE = 0.1, 0.25, 0.5
_IDLE_AFTER = 10.0
_TRICKLE = 100
"""A commit costs milliseconds whatever its size, so only a trickle of events gets the short pause."""
_WATCH_WORK_AFTER = 8.0
"""Seconds from a cluster's first work to the start of the watcher. Little is a finding any sooner."""
_CROWD = 8
_TICK = 1.0
_RETRY = 0.5
_LAST_SHIPMENTS, _LAST_BACKLOGS = 3.0, 20.0
"""Seconds that a cluster's end waits for other nodes' next records, and for all of them."""
_LAST_EXPORTS = 35.0


class Receiver(Protocol):
    """Takes another system's records over HTTP, and gives them to `Service.submit`."""

    def route(self) -> "Route":
        """Its handler checks a secret of its own, and not the cluster's token."""

    def close(self) -> None:
        """Submit all that is still held back."""


@dataclass
class _Waiter:
    """Someone who wants everything that was written before they asked."""

    answer: Callable[[bool], None]
    round: int
    marks: list[tuple[JournalReader, Mark]]


class Service:
    """Takes records in, stores them, counts them in the metrics and wakes the export, in that order.

    Whoever makes one must hold the store's lock. That thread calls `run`, `finish` and `close`, and any other
    thread may call the rest.
    """

    def __init__(self, config: DaemonConfig) -> None:
        self.config, self.folder = config, config.folder
        self.has_archive = ARCHIVE.is_set()
        self.must_restart = False
        """The archive has come back with a history that this one lacks, which a new aggregator will take on."""
        damaged = succession.carry_on(self.folder, config.head.epoch)
        self._pipeline = Pipeline(Folder(self.folder.history), config.head.cluster_id)
        self._pipeline.store.is_heads = True
        succession.report(self._pipeline, self.has_archive, damaged)
        self._pipeline.store.next.infers, self._pipeline.store.next.ended = not config.ingest_only, None
        self._pipeline.before_commit = self._count
        self._readers = LocalJournals(
            self.folder, config.node_id, self._pipeline.sequences, config.head.shared
        )
        self._pipeline.own_nodes = self._readers.own_nodes
        self._pipeline.has_all_since_end_of = self._has_all_since_end_of
        self._pipeline.entities.has_backlog = self._has_backlog
        self._heard_since: dict[str, bool] = {}
        self._relays = Relays(time.time_ns())
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiters: list[_Waiter] = []
        self._after_commit: list[Callable[[], None]] = []
        self._new_round = threading.Condition()
        self._counts = self._pipeline.counts()
        self.is_stopping = self._finished = self._unsettled = False
        self._failure: OSError | None = None
        self._ticked_at, self._shipped_at, self._active_at = 0.0, 0.0, time.monotonic()
        self._no_work_at = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._wakeup = system.Wakeup()
        self._selector.register(self._wakeup.fd, selectors.EVENT_READ, self._wakeup.clear)
        self._requests = catch_up_requests.Inbox(self.folder, self._wakeup.wake)
        self.metrics = Metrics(
            self.snapshot,
            lambda: self._counts,
            lambda: self._export.accounts(),
            lambda: progress.account_of(self.folder, self.snapshot().manifest),
        )
        self._export = Export(config, sinks.configured(), self.snapshot, self.metrics.otlp)
        self.delivery = self._export.delivery
        self.receivers: list[Receiver] = []
        for library, module in libraries.registered("receiver").items():
            with parts.guarded(f"{library} receiver"):
                self.receivers += filter(None, [importlib.import_module(module).create(self)])

    def snapshot(self) -> Snapshot:
        return self._pipeline.store.snapshot

    def archived(self) -> int:
        """The generation of the last commit that outlives this machine. Without an archive, each counts as such."""
        if not self.has_archive:
            return self.snapshot().manifest.generation
        reached = progress.load(self.folder)
        return reached.generation if reached and reached.epoch == self.config.head.epoch else 0

    def catch_up(self, timeout: float = 10.0) -> bool:
        """Wait until what every node has written so far is stored."""
        done: Future[bool] = Future()
        self._post(lambda: self._add_waiter(done.set_result))
        try:
            return done.result(timeout)
        except TimeoutError:
            return False

    def submit(
        self, writer: Writer, records: Sequence[Record], inferred: bool = False, lost: int = 0
    ) -> None:
        """Store records that come from no journal. Returns once they are committed, or raises `OSError`."""
        self._store(lambda: self._pipeline.incoming.submit(writer, records, inferred, lost))

    def infer(self, events: Sequence[EventRecord]) -> None:
        """Like `submit`, for inferred events of the aggregator's own."""
        self._store(lambda: self._pipeline.incoming.write(events, inferred=True))

    def receive(self, shipment: Shipment) -> None:
        """Like `submit`, for what a relay has sent."""
        node_id, last = shipment.node_id, shipment.last

        def take() -> None:
            self._pipeline.incoming.take_shipment(shipment.chunks, shipment.block)
            self._readers.shipped(node_id, shipment.present, last)

        def heard() -> None:
            self._relays.heard(node_id, shipment.shipped_round, last, now := time.monotonic())
            if shipment.chunks:
                self._shipped_at = now

        self._store(take, heard, at_once=shipment.is_urgent or bool(self._waiters) or not self.is_crowded())

    def is_crowded(self) -> bool:
        """With this many nodes, their shipments wait for the next cycle, and so share one commit."""
        return len(self._pipeline.entities.open.get("node", ())) > _CROWD

    def round_after(self, known: int, seconds: float) -> int:
        """The round that relays should ship. Waits up to `seconds` for a reader to begin a new one."""
        with self._new_round:
            self._new_round.wait_for(lambda: self._relays.round != known, seconds)
            return self._relays.round

    def when_called(self, listener: socket.socket, start: Callable[[], object]) -> None:
        """Run `start` once, when a first connection waits. Servers cost nothing until they are wanted."""

        def called() -> None:
            self._selector.unregister(listener)
            start()

        self._selector.register(listener, selectors.EVENT_READ, called)

    def stop(self) -> None:
        self.is_stopping = True
        self._wakeup.wake()

    def run(self, abandoned: Callable[[], bool]) -> None:
        """Until `stop`, or until `abandoned` or `must_restart` is true."""
        while not self.is_stopping and not abandoned() and not self.must_restart:
            self._wait(self._cycle())
            self.must_restart = self.has_archive and progress.fetched(self.folder).exists()

    def finish(self) -> list[str]:
        """Store what is left, let the sinks have it, and return what the user should be told."""
        self._await_last_shipments()
        for receiver in self.receivers:
            self._cycle_during("receivers' last records", receiver.close)
        self._finished = True
        self._attempt(self._end_cluster)
        with parts.guarded("metrics"):
            self.metrics.store_rows()
        self._next_round()  # No relay need wait any longer for its receipt.
        if self._export.sinks:
            self._cycle_during("last export", lambda: self._export.finish(self.catch_up))
            deadline = time.monotonic() + _LAST_EXPORTS
            while self.snapshot().manifest.ended and time.monotonic() < deadline:
                if not any(writer.source == "exporter" for writer in self._live_writers()):
                    break
                self._add_waiter(lambda stored: None)  # This makes the cycle find out who has ended.
                self._wait(min(self._cycle(), 0.02))
        return self._export.conclude()

    def close(self) -> str | None:
        """The last commit, once this process's own journal is closed. Returns a note if it failed."""

        def last_commit() -> None:
            self._drain()
            self._readers.forget_own_dead()
            self._pipeline.commit(finish=True)
            self._pipeline.apply_limits()
            if self._pipeline.incoming.changed:
                self._pipeline.commit(finish=True)

        self._attempt(last_commit)
        if self._failure is None or not self.folder.history.is_dir():
            return None
        return (
            f"obsray could not store all of this cluster's history: {self._failure}. "
            f"The rest is still in {self.folder.history / 'journals'}, and `obsray events` reads it."
        )

    def _drain(self) -> None:
        """A head that comes after this one may need the journals again, unless the cluster has ended."""
        is_over = self.snapshot().manifest.ended is not None
        recovery.drain(self._pipeline, list(self._readers), release=is_over or not self.has_archive)
        for reader in self._readers if is_over else ():
            reader.release()  # Also what waited for the archive.

    def _cycle_during(self, name: str, work: Callable[[], None]) -> None:
        """Go on storing while another thread does work that waits for the store."""
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(parts.guarded(name)(work))
            running.add_done_callback(lambda _: self._wakeup.wake())
            while not running.done():
                self._wait(self._cycle())

    def _live_writers(self) -> list[Writer]:
        return [writer for reader in self._readers for writer in reader.live_writers()]

    def _store(
        self, take: Callable[[], None], then: Callable[[], None] = lambda: None, at_once: bool = True
    ) -> None:
        """Run `take` on the ingest thread, and `then` once what it took is committed."""
        if self._finished:
            raise OSError("the aggregator has stopped")
        done: Future[None] = Future()

        def answer() -> None:
            if self._failure is not None:
                return done.set_exception(self._failure)
            then()
            done.set_result(None)

        def begin() -> None:
            if self._failure is not None:
                return answer()
            take()
            self._after_commit.append(answer)

        (self._post if at_once else self._inbox.put)(begin)
        done.result(liveness.CATCH_UP_SECONDS)

    def _next_round(self) -> int:
        with self._new_round:
            self._new_round.notify_all()
            return self._relays.next_round()

    def _post(self, work: Callable[[], None]) -> None:
        self._inbox.put(work)
        self._wakeup.wake()

    def _wait(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()

    def _add_waiter(self, answer: Callable[[bool], None]) -> None:
        marks = [(reader, reader.mark()) for reader in self._readers]
        self._waiters.append(_Waiter(answer, self._next_round(), marks))

    def _has_backlog(self, node_id: str) -> bool:
        if reader := self._readers.of(node_id):
            return reader.behind
        return not self._finished and self._relays.is_sending(node_id, time.monotonic())

    def _has_all_since_end_of(self, writer_id: str) -> bool:
        def heard(stored: bool) -> None:
            self._heard_since[writer_id] = self._unsettled = True

        if self._finished:
            return True
        if any(map(self._has_backlog, self._pipeline.entities.dead_nodes)):
            return False
        if not self._other_nodes() and not any(reader.behind for reader in self._readers):
            return True
        if writer_id not in self._heard_since:
            keepers = self._pipeline.tasks.keepers
            self._heard_since = {key: known for key, known in self._heard_since.items() if key in keepers}
            self._heard_since[writer_id] = False
            self._add_waiter(heard)
        return self._heard_since[writer_id]

    def _cycle(self) -> float:
        """One pass. Returns how long to wait before the next."""
        before, now = self.snapshot(), time.monotonic()
        ticks = now - self._ticked_at >= _TICK and not self._finished
        if requests := self._requests.new_requests():
            self._add_waiter(lambda stored: self._requests.answer(requests, stored))
        while not self._inbox.empty():
            self._inbox.get()()
        self._readers.forget_shipped()
        stored = self._attempt(lambda: self._ingest(now, ticks))
        for callback in self._after_commit:
            callback()
        self._after_commit.clear()
        if ticks:
            self._ticked_at = now
            with parts.guarded("metrics"):
                self.metrics.tick(self._pipeline.entities.open)
            self.delivery.report()
            if not self.config.ingest_only and self._wants_watcher(before, now):
                daemon.tell_supervisor(self.config, "wanted", "watcher")
        self._answer_waiters(stored, now)
        if not stored:
            return _RETRY
        if any(reader.behind for reader in self._readers):
            return 0
        if self.is_crowded():
            return _LONG_PAUSE
        if added := self.snapshot().last("events") - before.last("events"):
            self._active_at = now
            return _SHORT_PAUSE if added < _TRICKLE else _LONG_PAUSE
        return _IDLE_PAUSE if now - self._active_at > _IDLE_AFTER and not self._waiters else _LONG_PAUSE

    def _wants_watcher(self, snapshot: Snapshot, now: float) -> bool:
        if not catalogue.listed("WORK_EVENTS") & snapshot.names.keys():
            self._no_work_at = now
        is_due = now - self._no_work_at >= _WATCH_WORK_AFTER
        return is_due or bool(catalogue.listed("WATCHED_EVENTS") & snapshot.names.keys())

    def _ingest(self, now: float, ticks: bool) -> None:
        pipeline = self._pipeline
        pipeline.commit()  # After a failure, read nothing more until that has been stored.
        for reader in self._readers.follow_the_dead(pipeline.entities.dead_nodes):
            for waiter in self._waiters:
                waiter.marks.append((reader, reader.mark()))
        for reader in self._readers:
            for chunk in reader.poll(thorough=ticks or bool(self._waiters)):
                pipeline.incoming.take(chunk)
        pipeline.commit()
        stored, archived = self.snapshot().manifest.generation, self.archived()
        for reader in self._readers:
            reader.release(stored, archived)
        if ticks or (self._waiters and self._unsettled and not self._finished):
            self._unsettled = False
            pipeline.settle(now)
        if ticks:
            self._readers.forget_own_dead()
            pipeline.maintain(now)
        pipeline.commit()

    def _attempt(self, work: Callable[[], None]) -> bool:
        """Do something that commits. A full disk is waited out, while journals count their drops."""
        before = self.snapshot()
        try:
            work()
            self._failure = None
        except OSError as error:
            if self._failure is None:
                parts.log(f"cannot write {self.folder.history}: {error}; trying again")
            self._failure = error
        if self.snapshot() is not before:
            self._counts = self._pipeline.counts()
            self.delivery.wake()
        return self._failure is None

    def _count(self, batch: Batch) -> None:
        """The metrics' totals are committed in one step with the batch that changed them."""
        self._unsettled = True
        for block in batch.blocks:
            block.stored_at(block.first, block.first + len(block.rows) - 1)
        with parts.guarded("metrics"):
            self.metrics.ingest(batch)
            if (state := self.metrics.state()) is not None:
                self._pipeline.store.next.states["metrics"] = msgspec.Raw(state)

    def _other_nodes(self) -> list[str]:
        if self.config.ingest_only:
            return []
        nodes = self._pipeline.entities.open["node"]
        return list(nodes.keys() - self._readers.own_nodes())

    def _answer_waiters(self, stored: bool, now: float) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if stored and not self._has_caught_up(waiter, now):
                self._waiters.append(waiter)
            else:
                waiter.answer(stored)

    def _has_caught_up(self, waiter: _Waiter, now: float) -> bool:
        awaited = set(self._relays.awaited(self._other_nodes(), waiter.round, now))
        adopted = awaited & self._pipeline.entities.dead_nodes.keys()
        heard = self._finished or awaited == adopted
        return heard and all(reader.reached(mark) for reader, mark in waiter.marks)

    def _await_last_shipments(self) -> None:
        """Nodes on this machine are read directly, so only those elsewhere are waited for."""
        self._readers.adopt_all()
        wanted, began = self._next_round(), time.monotonic()
        while True:
            self._cycle()
            now = time.monotonic()
            awaited = self._relays.awaited(self._other_nodes(), wanted, now)
            deadline = min(max(began, self._shipped_at) + _LAST_SHIPMENTS, began + _LAST_BACKLOGS)
            if now >= deadline or all(self.folder.journals(node_id).is_dir() for node_id in awaited):
                return
            self._wait(0.05)

    def _end_cluster(self) -> None:
        pipeline = self._pipeline
        self._drain()
        live = self._live_writers()
        if pipeline.entities.shut_down or self.config.ingest_only:
            pipeline.end_cluster(inference.SHUTDOWN, {writer.id for writer in live})
        elif not (self.config.head.resumable or any(writer.source == "gcs" for writer in live)):
            pipeline.end_cluster(inference.CLUSTER_LOST, {writer.id for writer in live})
        pipeline.commit()
        for waiter in self._waiters:
            waiter.answer(True)
        self._waiters.clear()
