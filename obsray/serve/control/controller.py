"""The controller actor: feeds the reconciler, stores what changed, and only then acts on it.

It is on no request's path. If it dies, the runtime restarts it and it reads its records back.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import inspect
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

import obsray
from obsray import events
from obsray.base import current, stored
from obsray.base.backoff import Backoff
from obsray.serve import admin, schema, telemetry, wire
from obsray.serve.canary import Tally
from obsray.serve.context import DeploymentID
from obsray.serve.control import details
from obsray.serve.control.application import ApplicationState
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.control.proxies import Proxies
from obsray.serve.control.reconciler import Change, Reconciler, ScaleRefused
from obsray.serve.control.records import PendingEvent, Settings, Version
from obsray.serve.control.runner import Runner, finish_version
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node
from obsray.serve.control.store import ClusterKeyValues, Store
from obsray.serve.control.tables import Tables, tables_of
from obsray.serve.exceptions import RayServeException
from obsray.serve.schema import ApplicationStatus, ProxyStatus, ReplicaState
from obsray.serve.spec import Build, Policy
from obsray.serve.wire import Report

T = TypeVar("T")

HISTORY_BACKOFF = Backoff(0.5, 30.0)
NODE_POLL_S = 0.5
ROUTES_TIMEOUT_S = 10.0

log = logging.getLogger("obsray.serve")


def read_nodes() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(
            node["NodeID"], node["Resources"], node["Available"], node["Head"], node["NodeManagerAddress"],
            node["Labels"], node["State"] == "DRAINING", node["DrainDeadline"],
        )
        for node in obsray.nodes()
        if node["State"] != "DEAD"
    }  # fmt: skip


def _load_policy(policy: Policy) -> Callable[[Any], Any]:
    sys.path.extend(path for path in policy.sys_path if path not in sys.path)
    function, kwargs = stored.loads(policy.pickled)
    ready: Any = function(**kwargs) if inspect.isclass(function) else functools.partial(function, **kwargs)
    return ready  # type: ignore[no-any-return]


def _once_there_is_room(storing: Callable[[], T]) -> T:
    """An actor whose constructor raises is never restarted, and a full disk must not end Serve for good."""
    for attempt in itertools.count():
        try:
            return storing()
        except OSError as error:
            if attempt % 60 == 0:
                log.warning("Serve's controller cannot store its state, and will try again: %s", error)
            time.sleep(1)
    raise AssertionError


def _new_id() -> str:
    return os.urandom(8).hex()


def _in_history(pending: list[PendingEvent]) -> set[str]:
    """Which of these events have been written. It waits until the history has all that the nodes hold."""
    events.flush()
    entities, names = {event.entity_id for event in pending}, sorted({event.name for event in pending})
    found = events.query(entity_id=entities, name=names)
    return {str(event.attributes.get("change")) for event in found}


class ServeController:
    """The actor that runs Serve. All of its state belongs to its event loop."""

    def __init__(self, settings: Settings) -> None:
        self._store = Store(ClusterKeyValues(), events.record)
        self._settings, applications = _once_there_is_room(lambda: self._store.load(settings))
        self._reconciler = Reconciler(_new_id, Scaler(_load_policy), self._settings.pack)
        self._tables = Tables()
        self._proxies = Proxies(self._settings, _new_id, self._on_proxy_change)
        self._runners: dict[str, Runner] = {}
        self._finishing: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._unsaved: list[Change] = []
        self._nodes_read = 0.0
        self._closing = False
        self._wake, self._news = asyncio.Event(), asyncio.Event()
        self._reconciler.restore(applications, time.time())
        _once_there_is_room(self._step)
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._settling = asyncio.create_task(self._settle_doubts(), context=contextvars.Context())

    async def _settle_doubts(self) -> None:
        for failures in itertools.count(1):
            if not self._store.in_doubt:
                return
            try:
                self._store.settle_doubts(await asyncio.to_thread(_in_history, self._store.in_doubt))
            except Exception as error:
                log.warning(
                    "Serve's controller cannot yet tell which of its last events were written: %s", error
                )
                await asyncio.sleep(HISTORY_BACKOFF.delay(failures))

    async def _run(self) -> None:
        self._server, address = await admin.listen(self._answer, current.require_session().node.ports)
        _once_there_is_room(lambda: self._store.values.put(wire.ADMIN_KEY, msgspec.json.encode(address)))
        while True:
            due, now = self._reconciler.next_due(), time.time()
            timer = asyncio.get_running_loop().call_later(
                NODE_POLL_S if due is None else min(NODE_POLL_S, max(0.01, due - now)), self._wake.set
            )
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            try:
                self._step()
            except Exception:
                log.exception("Serve's controller could not finish a step, and will try again")
                await asyncio.sleep(1)

    def _step(self) -> None:
        reconciler, now = self._reconciler, time.time()
        # Placing a replica needs to know what is free now.
        if reconciler.dirty or not 0 <= now - self._nodes_read < NODE_POLL_S / 2:
            reconciler.set_nodes(read_nodes())
            self._nodes_read = now
        self._unsaved += reconciler.step(now)
        if changes := self._unsaved:
            for change in changes:
                self._store.commit(change.app.stored)
            self._store.keep_code(reconciler.code_in_use())
            self._unsaved = []
            self._proxies.set_routes(reconciler.routes())
            for change in changes:
                self._act(*change)
            self._announce()
        self._proxies.set_nodes(reconciler.nodes)
        self._store.commit(self._settings)

    def _act(self, app: ApplicationState, deployments: list[DeploymentState]) -> None:
        name = app.stored.name
        for state in deployments:
            moved, state.moved = state.moved, {}
            for replica in moved.values():
                if replica.state is ReplicaState.STOPPED:
                    self._runners.pop(replica.id, None)
                    self._reconciler.scaler.forget_sender(state.key, replica.id)
                    continue
                if replica.id not in self._runners:
                    self._runners[replica.id] = Runner(
                        app, state, replica, functools.partial(self._touch, name)
                    )
                self._runners[replica.id].sync()
            if state.gone:
                self._tables.publish(state.key, None)
            _measure(state)
        self._publish(app)
        for version in app.active:
            if (
                version.closed_at is not None
                and (key := (app.stored.id, version.closed_at)) not in self._finishing
            ):
                self._finishing[key] = asyncio.create_task(self._finish(app, version, version.closed_at))

    def _actor_of(self, replica_id: str) -> Any:
        return self._runners[replica_id].actor if replica_id in self._runners else None

    def _publish(self, app: ApplicationState) -> None:
        for name, table in {wire.INGRESS: None, **tables_of(app, self._actor_of)}.items():
            self._tables.publish(DeploymentID(name, app.stored.name), table)

    async def _finish(self, app: ApplicationState, version: Version, epoch: int) -> None:
        actors = {
            replica.id: actor
            for state in app.deployments.values()
            for replica in state.stored.replicas.values()
            if replica.served and (actor := self._actor_of(replica.id)) is not None
        }
        timeout = max(spec.options.graceful_shutdown_timeout_s for spec in version.spec.deployments)
        try:
            app.drained(version.number, epoch, await finish_version(actors, version.digest, epoch, timeout))
        finally:
            del self._finishing[app.stored.id, epoch]
            self._touch(app.stored.name)

    def _touch(self, name: str) -> None:
        self._reconciler.dirty.add(name)
        self._wake.set()

    def _on_proxy_change(self) -> None:
        with contextlib.suppress(OSError):  # The next step stores it.
            self._store.commit(self._settings)
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _until(self, condition: Callable[[], object], timeout: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._news.wait()

    async def ready(self) -> tuple[Settings, str]:
        """The settings in force, and why the head's proxy does not listen, if it does not."""
        proxies = self._proxies.running
        await self._until(lambda: all(p.status is not ProxyStatus.STARTING for p in proxies.values()), 120)
        return self._settings, "".join(proxy.message for proxy in proxies.values() if proxy.node.head)

    async def deploy(self, builds: list[Build], exclusive: bool) -> dict[str, int] | str:
        """Each application's version, or why not. `exclusive` deletes the other applications of config files."""
        reconciler, specs = self._reconciler, [build.spec for build in builds]
        names = {spec.name for spec in specs}
        leaving = [
            n
            for n, app in reconciler.applications.items()
            if exclusive and app.spec.source and n not in names
        ]
        if self._closing:
            return "Serve is shutting down."
        try:
            reconciler.check_routes(specs, leaving)
        except RayServeException as error:
            return str(error)
        for build in builds:
            self._store.add_code(build.code)
        for name in leaving:
            reconciler.delete(name)
        numbers = {spec.name: reconciler.deploy(spec, time.time()) for spec in specs}
        self._step()
        self._wake.set()
        return numbers

    async def roll_back(self, name: str, number: int | None, request_id: str) -> int | str:
        """The new version's number, or why not."""
        try:
            number = self._reconciler.roll_back(name, number, time.time(), request_id)
        except RayServeException as error:
            return str(error)
        self._step()
        self._wake.set()
        return number

    async def versions(self, name: str) -> list[schema.VersionOverview] | str:
        try:
            return [
                schema.VersionOverview(v.number, v.state, v.deployed, v.share, v.changes, v.message)
                for v in self._reconciler.named(name).stored.versions
            ]
        except RayServeException as error:
            return str(error)

    async def follow(
        self, name: str, number: int | None, known: tuple[str, str] | None
    ) -> tuple[str, str] | None:
        """A version's status and message, once they differ from `known`. `None` if its application is gone."""

        def current() -> tuple[str, str] | None:
            app = self._reconciler.applications.get(name)
            return None if app is None else app.outcome(number)

        await self._until(lambda: current() != known or known is None, 30)
        if (found := current()) is None or found[0] is ApplicationStatus.RUNNING:
            await self._until(self._proxies.current, ROUTES_TIMEOUT_S)
        return found

    async def delete(self, name: str) -> None:
        self._reconciler.delete(name)
        self._step()

    async def shutdown(self) -> None:
        self._closing = True
        for name in self._reconciler.applications:
            self._reconciler.delete(name)
        self._step()
        await self._until(lambda: not self._reconciler.applications, None)
        self._proxies.close()
        await self._until(lambda: not self._proxies.running, None)
        await asyncio.wait([self._settling], timeout=60)
        self._settling.cancel()
        self._task.cancel()
        self._store.clear()
        # The caller does this, unless it has been interrupted.
        asyncio.get_running_loop().call_later(5, obsray.kill, wire.find_controller())

    async def status(self) -> schema.ServeStatus:
        proxies = {node_id: proxy.status for node_id, proxy in self._proxies.running.items()}
        overviews = {name: app.overview() for name, app in self._reconciler.applications.items()}
        return schema.ServeStatus(proxies, overviews)

    async def proxy_urls(self) -> dict[str, str]:
        await self._until(self._proxies.known, ROUTES_TIMEOUT_S)
        return {
            node_id: p.url for node_id, p in self._proxies.running.items() if p.status is ProxyStatus.HEALTHY
        }

    async def ingress(self, name: str) -> str | None:
        app = self._reconciler.applications.get(name)
        return app.spec.ingress if app else None

    async def exists(self, key: DeploymentID) -> bool:
        return key.name != wire.INGRESS and self._reconciler.deployment(key) is not None

    async def table(self, key: DeploymentID, known: tuple[int, int] | None) -> wire.Table:
        return await self._tables.get(key, known)

    async def table_for_waiting(self, key: DeploymentID, askers: list[str]) -> wire.Table:
        """The table as it is now, for a caller whose requests have no replica."""
        if (state := self._reconciler.deployment(key)) is not None:
            self._reconciler.applications[key.app_name].waited_for(state.key.name, askers)
        return await self._tables.get(key, None)

    async def report(self, key: DeploymentID, report: Report) -> None:
        state = self._reconciler.deployment(key)
        if state is None or (report.from_replica and report.sender not in state.stored.replicas):
            return
        app = self._reconciler.applications[key.app_name]
        names = {v.spec.ingress for v in app.active} if key.name == wire.INGRESS else {key.name}
        for name in names:
            if self._reconciler.scaler.report(DeploymentID(name, key.app_name), report, time.time()):
                self._wake.set()

    async def count(self, key: DeploymentID, trial_id: str, caller: str, tallies: dict[str, Tally]) -> None:
        if (state := self._reconciler.deployment(key)) is not None:
            self._reconciler.applications[key.app_name].count(trial_id, state.key.name, caller, tallies)

    async def hold_models(self, key: DeploymentID, replica_id: str, models: list[str]) -> None:
        state = self._reconciler.deployment(key)
        if state is not None and replica_id in state.stored.replicas:
            state.stored.replicas[replica_id].models = models
            self._touch(key.app_name)

    def _answer(self, request: admin.Request) -> tuple[int, Any]:
        if not request.deployment:
            return 200, details.of_instance(self._settings, self._reconciler, self._proxies)
        try:
            self._reconciler.scale(DeploymentID(request.deployment, request.application), request.replicas)
        except ScaleRefused as refusal:
            return refusal.status, {"error": str(refusal)}
        self._step()
        return 200, {"message": f"The target is now {request.replicas}. Replicas follow in a moment."}


def _measure(state: DeploymentState) -> None:
    counts = collections.Counter(replica.state for replica in state.stored.replicas.values())
    labels = telemetry.labels(state.key)
    for name in ReplicaState:
        series = {**labels, "state": name.value}
        if counts[name] or (name is ReplicaState.RUNNING and not state.gone):
            telemetry.replicas.set(counts[name], series)
        else:
            telemetry.replicas.remove(series)
    if state.gone:
        telemetry.target_replicas.remove(labels)
    else:
        telemetry.target_replicas.set(state.stored.wanted, labels)
        telemetry.replica_failures.add(0, labels)
