"""A process's tie to the controller: one background loop that keeps its routers current and reports load."""

import asyncio
import collections
import contextlib
import contextvars
import os
import threading
from collections.abc import Coroutine
from typing import Any, ClassVar

import obsray
from obsray.base.backoff import Backoff
from obsray.base.event_loops import new_event_loop
from obsray.serve import wire
from obsray.serve.context import DeploymentID
from obsray.serve.exceptions import RayServeException
from obsray.serve.routing.router import Router
from obsray.serve.wire import Report

RETRY_BACKOFF = Backoff(0.05, 0.5)
COUNT_S = 0.25
"""How often a caller sends its figures while a canary is on trial."""
NOT_RUNNING = "Serve is not running on this cluster."


def _session() -> tuple[int, str] | None:
    return (os.getpid(), obsray.get_runtime_context().get_worker_id()) if obsray.is_initialized() else None


class ControllerLink:
    """Holds this process's routers and the thread that updates them. Any thread may call it."""

    _current: ClassVar["ControllerLink | None"] = None
    _guard: ClassVar[threading.Lock] = threading.Lock()

    @classmethod
    def current(cls) -> "ControllerLink":
        if (session := _session()) is None:
            raise RayServeException("This process is not connected to a cluster. Call obsray.init() first.")
        with cls._guard:
            if cls._current is None or cls._current._closed or cls._current._session != session:
                cls._current = ControllerLink(session)
            return cls._current

    @classmethod
    def close_current(cls) -> None:
        if (link := cls._current) is not None:
            link.close()
            link._thread.join(10)

    def __init__(self, session: tuple[int, str]) -> None:
        self.id = session[1]
        self.loop = new_event_loop()
        self._session = session
        self._closed = False
        self._end = asyncio.Event()
        self._lock = threading.Lock()
        self._routers: dict[DeploymentID, Router] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._controller: Any = None
        self._thread = threading.Thread(target=self._run, name="obsray-serve-link", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            self.spawn(self._renew_streams())
            runner.run(self._end.wait())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for router in self._routers.values():
                router.close(NOT_RUNNING)
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._end.set)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run on the link's loop, outside the request or task that happens to ask."""

        def start() -> None:
            task = self.loop.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        try:
            self.loop.call_soon_threadsafe(start, context=contextvars.Context())
        except RuntimeError:
            work.close()

    def router(self, key: DeploymentID, prefer_local: bool = False) -> Router:
        with self._lock:
            if key not in self._routers:
                home = obsray.get_runtime_context().get_node_id() if prefer_local else None
                self._routers[key] = _TableUpdater(self, key, home).router
                if self._closed:
                    self._routers[key].close(NOT_RUNNING)
            return self._routers[key]

    async def ask(self, method: str, *args: Any) -> Any:
        """Call the controller, through its restarts. `None` if there is none, or we have disconnected."""
        failures = 0
        while _session() == self._session:
            try:
                self._controller = self._controller or wire.find_controller()
                if self._controller is None:
                    return None
                return await getattr(self._controller, method).remote(*args)
            except obsray.exceptions.RayTaskError:
                raise
            except Exception:
                self._controller, failures = None, failures + 1
            if _session() == self._session:
                await asyncio.sleep(RETRY_BACKOFF.delay(failures))
        self.close()
        return None

    async def _renew_streams(self) -> None:
        while True:
            await asyncio.sleep(wire.STREAM_LEASE_S / 6)
            if _session() != self._session:
                return self.close()
            calls = collections.defaultdict(list)
            for router in list(self._routers.values()):
                for call_id, actor in list(router.streams.items()):
                    calls[actor].append(call_id)
            for actor, call_ids in calls.items():
                actor.renew.remote(call_ids)


class _TableUpdater:
    """Keeps one router current."""

    def __init__(self, link: ControllerLink, key: DeploymentID, home: str | None) -> None:
        self.router = Router(key, home, link.loop, self._on_no_replica)
        self._link = link
        self._id = f"{link.id}/{key.name}"
        self._listening = self._counting = self._reporting = self._asking = self._again = False
        self._reported_load = False
        link.spawn(self._listen())

    def _apply(self, table: wire.Table) -> None:
        self.router.update(table)
        if table.reporting and not self._reporting:
            self._reporting = True
            self._link.spawn(self._keep_reporting())
        if table.trial and not self._counting:
            self._counting = True
            self._link.spawn(self._keep_counting())

    async def _listen(self) -> None:
        if self._listening:
            return
        self._listening = True
        try:
            while table := await self._link.ask("table", self.router.key, self.router.table.version):
                self._apply(table)
            # Replicas outlive a controller that was killed for good, and a new one may take over.
            if self.router.table.endpoints:
                self._link.loop.call_later(5, lambda: self._link.spawn(self._listen()))
        finally:
            self._listening = False

    def _on_no_replica(self) -> None:
        self._again = True
        if not self._asking:
            self._asking = True
            self._link.spawn(self._ask_for_replica())

    async def _ask_for_replica(self) -> None:
        """Requests wait and there is no replica: ask for one, or fail them if none will come.

        The table that we hold may be stale, so only a fresh one can fail a request.
        """
        router = self.router
        while self._again and not router.closed:
            self._again = False
            if not (tickets := router.without_replica()):
                break
            askers = list({name for t in tickets for name in (t.origin.tag, t.origin.variant) if name})
            table = await self._link.ask("table_for_waiting", router.key, askers)
            if table is None or (table.unavailable and not table.endpoints):
                router.give_up(tickets, table.unavailable if table else NOT_RUNNING)
            if table is not None:
                self._apply(table)
                router.note_fresh(askers)
                self._link.spawn(self._listen())
                await self._report()
            await asyncio.sleep(0.05 if table is None or table.unavailable else 0.5)
        self._asking = False
        if self._again and not router.closed:
            self._on_no_replica()

    async def _keep_counting(self) -> None:
        while (figures := self.router.tallies()) is not None:
            if figures[1]:
                await self._link.ask("count", self.router.key, figures[0], self._id, figures[1])
            await asyncio.sleep(COUNT_S)
        self._counting = False

    async def _keep_reporting(self) -> None:
        while reporting := self.router.table.reporting:
            await asyncio.sleep(reporting[0])
            await self._report()
        self._reporting = False

    async def _report(self) -> None:
        """An idle caller says so once, and then nothing."""
        if (load := self.router.load()) is not None:
            loaded = any(value for points in load for _, value in points)
            if loaded or self._reported_load:
                self._reported_load = loaded
                await self._link.ask("report", self.router.key, Report(self._id, False, *load))
