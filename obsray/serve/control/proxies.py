"""One HTTP proxy for each node, kept alive and told the routes."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import obsray
from obsray.api.scheduling_strategies import NodeAffinitySchedulingStrategy
from obsray.base.backoff import Backoff
from obsray.serve import wire
from obsray.serve.control.records import Settings, recorder
from obsray.serve.control.runner import UNLIMITED, ask
from obsray.serve.control.scheduling import Node
from obsray.serve.proxy.actor import CLOSE_TIMEOUT_S, ServeProxy
from obsray.serve.schema import ProxyStatus
from obsray.serve.spec import digest

RESTART = Backoff(0.1, 10.0)
STOP_TIMEOUT_S = 20 * CLOSE_TIMEOUT_S

_Actor: Any = obsray.remote(max_concurrency=UNLIMITED, enable_task_events=False)(ServeProxy)


def _name(node_id: str) -> str:
    return f"SERVE_PROXY_ACTOR-{node_id}"


def _find(node_id: str) -> Any:
    try:
        return obsray.get_actor(_name(node_id), namespace=wire.NAMESPACE)
    except ValueError:
        return None


class Proxy:
    """Keeps one node's proxy actor running, on the controller's event loop."""

    def __init__(self, node: Node, owner: "Proxies") -> None:
        self.node = node
        self.status = ProxyStatus.STARTING
        self.message = ""
        self.routes: list[wire.Route] | None = None
        """Those that it has confirmed."""
        self.stale = asyncio.Event()
        self._owner = owner
        self._port = owner.settings.http.port
        self._actor: Any = None
        self._changes = (
            time.time_ns() // 1_000_000
        )  # Not stored, so it must start above any earlier controller's.
        settings = owner.settings
        # A proxy that has been recorded as stopped never comes back, so a later one has another id.
        new_id = digest(
            settings.id, node.id, *([settings.stopped_proxies] if settings.stopped_proxies else [])
        )
        self.inherited = node.id in settings.proxies
        """An earlier controller started it, so it may be serving before this one has heard from it."""
        self._id = settings.proxies.setdefault(node.id, new_id)
        self._write("proxy.starting")
        self.task = asyncio.create_task(self._live())

    @property
    def url(self) -> str:
        http = self._owner.settings.http
        host = self.node.host if http.host in ("0.0.0.0", "::") else http.host or ""
        scheme = "https" if http.ssl_certfile else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self._port}"

    async def _live(self) -> None:
        failures = 1
        while True:
            began = time.monotonic()
            try:
                fault = await self._serve()
            except Exception as error:
                fault, self._actor = f"The proxy died: {error}", None
            self._move(ProxyStatus.UNHEALTHY, fault)
            failures = 1 if time.monotonic() - began > RESTART.longest else failures + 1
            await asyncio.sleep(RESTART.delay(failures))

    async def _serve(self) -> str:
        http = self._owner.settings.http
        self._actor = self._actor or _Actor.options(
            name=_name(self.node.id),
            namespace=wire.NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=http.num_cpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node.id, False),
        ).remote(http)
        routes = self._owner.routes
        port, fault = await ask(self._actor, "listen", self._port, routes)
        if fault:
            self._port = http.port
            return str(fault)
        self._port, self.routes = port, routes
        self._move(ProxyStatus.HEALTHY)
        updates = asyncio.create_task(self._send_routes())
        try:
            await ask(self._actor, "wait_for_exit")
        finally:
            updates.cancel()
        obsray.kill(self._actor)
        self._actor = None
        return "Its HTTP server stopped."

    async def _send_routes(self) -> None:
        with contextlib.suppress(obsray.exceptions.RayError):
            while True:
                self.stale.clear()
                if (routes := self._owner.routes) != self.routes:
                    await ask(self._actor, "set_routes", routes)
                    self.routes = routes
                    self._owner.changed()
                await self.stale.wait()

    def leave(self, reason: str) -> None:
        if self.status is not ProxyStatus.DRAINING:
            self.task.cancel()
            if reason == "DRAINED":
                self._move(ProxyStatus.DRAINING)
            self.status = ProxyStatus.DRAINING
            self.task = asyncio.create_task(self._stop(reason))

    async def _stop(self, reason: str) -> None:
        with contextlib.suppress(obsray.exceptions.RayError, TimeoutError):
            if reason != "NODE_DIED" and (actor := self._actor or _find(self.node.id)) is not None:
                try:
                    async with asyncio.timeout(STOP_TIMEOUT_S):
                        await actor.stop.remote(reason == "DRAINED")
                finally:
                    obsray.kill(actor)
        self._owner.running.pop(self.node.id, None)
        self._owner.note_stopped(self.node.id, reason)
        self._owner.changed()

    def _move(self, status: ProxyStatus, message: str = "") -> None:
        if (status, message) != (self.status, self.message):
            self.status, self.message = status, message
            self._write(f"proxy.{status.lower()}", message=message or None)
            self._owner.changed()

    def _write(self, name: str, **fields: Any) -> None:
        self._changes += 1
        actor = self._actor._actor_id.hex() if self._actor is not None else None
        attributes = {"version": self._changes, "url": self.url if self._port else None, "actor": actor}
        label = f"proxy#{self.node.id[:8]}"
        self._owner.record(name, self._id, label=label, attributes=attributes, node_id=self.node.id, **fields)


class Proxies:
    """Decides which nodes have a proxy, and holds the routes that each must be told."""

    def __init__(self, settings: Settings, new_id: Callable[[], str], changed: Callable[[], None]) -> None:
        self.settings = settings
        self.record = recorder(settings.unwritten, new_id)
        self.changed = changed
        self.routes: list[wire.Route] = []
        self.running: dict[str, Proxy] = {}
        self._seen: set[str] = set()
        self._closed = False

    def set_routes(self, routes: list[wire.Route]) -> None:
        if routes != self.routes:
            self.routes = routes
            for proxy in self.running.values():
                proxy.stale.set()

    def known(self) -> bool:
        """Whether it has heard from each proxy that an earlier controller left."""
        return not any(p.inherited and p.status is ProxyStatus.STARTING for p in self.running.values())

    def current(self) -> bool:
        healthy = (p for p in self.running.values() if p.status is ProxyStatus.HEALTHY)
        return self.known() and all(p.routes == self.routes for p in healthy)

    def set_nodes(self, nodes: Mapping[str, Node]) -> None:
        http = self.settings.http
        for node in sorted(nodes.values(), key=lambda node: not node.head):
            if self._closed or node.id in self.running or http.location == "Disabled":
                continue
            # Nodes that share a machine cannot share a port.
            taken = http.port and any(proxy.node.host == node.host for proxy in self.running.values())
            wanted = not node.draining and not taken and (node.head or http.location == "EveryNode")
            if wanted or (node.id not in self._seen and _find(node.id) is not None):
                self.running[node.id] = Proxy(node, self)
        self._seen = set(nodes)
        for node_id in self.settings.proxies.keys() - self.running.keys():  # Lost while no controller ran.
            self.note_stopped(node_id, "DRAINED" if node_id in nodes else "NODE_DIED")
        for node_id, proxy in self.running.items():
            if node_id not in nodes or nodes[node_id].draining:
                proxy.leave("DRAINED" if node_id in nodes else "NODE_DIED")

    def note_stopped(self, node_id: str, reason: str) -> None:
        self.settings.stopped_proxies += 1
        entity_id, label = self.settings.proxies.pop(node_id), f"proxy#{node_id[:8]}"
        self.record("proxy.stopped", entity_id, label=label, reason=reason, attributes={}, node_id=node_id)

    def close(self) -> None:
        self._closed = True
        for proxy in self.running.values():
            proxy.leave("SHUTDOWN")
