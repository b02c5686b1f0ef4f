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
from typing import Any

import msgspec

import obsray
from obsray.base import stored
from obsray.serve import admin, schema, telemetry, wire
from obsray.serve.context import DeploymentID
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.control.proxies import Proxies
from obsray.serve.control.reconciler import Changes, Reconciler, ScaleRefused
from obsray.serve.control.records import Application, Deployment, Settings
from obsray.serve.control.runner import Runner
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node
from obsray.serve.control.store import Store
from obsray.serve.control.tables import Tables, table_of
from obsray.serve.exceptions import RayServeException
from obsray.serve.schema import ApplicationStatus, ProxyStatus, ReplicaState
from obsray.serve.spec import Build, Policy
from obsray.serve.wire import Report
from obsray.telemetry.recorder import record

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


def _once_there_is_room(storing: Callable[[], None]) -> None:
    """An actor whose constructor raises is never restarted, and a full disk must not end Serve for good."""
    for attempt in itertools.count():
        try:
            return storing()
        except OSError as error:
            if attempt % 60 == 0:
                log.warning("Serve's controller cannot store its state, and will try again: %s", error)
            time.sleep(1)


class ServeController:
    """The actor that runs Serve. All of its state belongs to its event loop."""

    def __init__(self, settings: Settings) -> None:
        self._store = Store()
        self._settings = next(iter(self._store.load(Settings)), settings)
        _once_there_is_room(lambda: self._store.save(self._settings))
        self._reconciler = Reconciler(
            record, lambda: os.urandom(8).hex(), Scaler(_load_policy), self._settings.pack
        )
        self._tables = Tables()
        self._proxies = Proxies(self._settings, record, self._announce)
        self._runners: dict[str, Runner] = {}
        self._unsaved = Changes()
        self._nodes_read = 0.0
        self._closing = False
        self._wake, self._news = asyncio.Event(), asyncio.Event()
        self._reconciler.restore(self._store.load(Application), self._store.load(Deployment))
        _once_there_is_room(self._step)
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        self._server, address = await admin.listen(self._answer)
        _once_there_is_room(lambda: self._store.put(wire.ADMIN_KEY, msgspec.json.encode(address)))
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
        changes, fresh = self._unsaved, reconciler.step(now)
        changes.applications |= fresh.applications
        changes.deployments |= fresh.deployments
        if changes.applications or changes.deployments:
            self._save(changes)
            self._unsaved = Changes()
            self._proxies.set_routes(reconciler.routes())
            for state in changes.deployments.values():
                self._act(state)
            self._announce()
        self._proxies.set_nodes(reconciler.nodes)

    def _save(self, changes: Changes) -> None:
        reconciler = self._reconciler
        for name, app in changes.applications.items():
            (self._store.save if reconciler.applications.get(name) is app else self._store.remove)(app)
        for key, state in changes.deployments.items():
            (self._store.save if reconciler.deployments.get(key) is state else self._store.remove)(
                state.stored
            )
        records = [state.stored for state in reconciler.deployments.values()]
        specs = (
            s for r in records for s in (r.spec, r.good, *(replica.spec for replica in r.replicas.values()))
        )
        self._store.keep_code({spec.code for spec in specs if spec is not None})

    def _act(self, state: DeploymentState) -> None:
        moved, state.moved = state.moved, {}
        for replica in moved.values():
            if replica.state is ReplicaState.STOPPED:
                self._runners.pop(replica.id, None)
                self._reconciler.scaler.forget_sender(state.key, replica.id)
                continue
            if replica.id not in self._runners:
                self._runners[replica.id] = Runner(state, replica, functools.partial(self._touch, state.key))
            self._runners[replica.id].sync()
        self._tables.publish(state.key, None if state.gone else table_of(state, self._runners))
        _measure(state)

    def _touch(self, key: DeploymentID) -> None:
        self._reconciler.dirty.add(key)
        self._wake.set()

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

    async def deploy(self, builds: list[Build], exclusive: bool) -> str | None:
        """Returns why not, if it is refused. `exclusive` deletes the other applications of config files."""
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
        for spec in specs:
            reconciler.deploy(spec, time.time())
        self._step()
        self._wake.set()
        return None

    async def follow(self, name: str, known: tuple[str, str] | None) -> tuple[str, str] | None:
        """An application's status and message, once they differ from `known`. `None` if it is gone."""

        def current() -> tuple[str, str] | None:
            app = self._reconciler.applications.get(name)
            return None if app is None else (app.status, app.message)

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
        await self._until(
            lambda: not self._reconciler.applications and not self._reconciler.deployments, None
        )
        self._proxies.close()
        await self._until(lambda: not self._proxies.running, None)
        self._task.cancel()
        self._store.clear()
        # The caller does this, unless it has been interrupted.
        asyncio.get_running_loop().call_later(5, obsray.kill, wire.find_controller())

    async def status(self) -> schema.ServeStatus:
        return self._status()

    def _status(self) -> schema.ServeStatus:
        proxies = {node_id: proxy.status for node_id, proxy in self._proxies.running.items()}
        overviews = ((name, self._reconciler.overview(name)) for name in self._reconciler.applications)
        return schema.ServeStatus(proxies, {name: overview for name, overview in overviews if overview})

    async def proxy_urls(self) -> dict[str, str]:
        return {
            node_id: p.url for node_id, p in self._proxies.running.items() if p.status is ProxyStatus.HEALTHY
        }

    async def ingress(self, name: str) -> str | None:
        app = self._reconciler.applications.get(name)
        return app.serving if app else None

    async def exists(self, key: DeploymentID) -> bool:
        return key in self._reconciler.deployments

    async def table(self, key: DeploymentID, known: tuple[int, int] | None) -> wire.Table:
        return await self._tables.get(key, known)

    async def report(self, key: DeploymentID, report: Report) -> None:
        state = self._reconciler.deployments.get(key)
        current = state is not None and (not report.from_replica or report.sender in state.stored.replicas)
        if current and self._reconciler.scaler.report(key, report, time.time()):
            self._wake.set()

    async def hold_models(self, key: DeploymentID, replica_id: str, models: list[str]) -> None:
        state = self._reconciler.deployments.get(key)
        if state is not None and replica_id in state.stored.replicas:
            state.stored.replicas[replica_id].models = models
            self._tables.publish(key, table_of(state, self._runners))

    def _answer(self, request: admin.Request) -> tuple[int, Any]:
        if not request.deployment:
            return 200, self._status()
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
