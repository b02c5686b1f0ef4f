"""Makes one replica's actor do what its record says, and reports what comes of it."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import obsray
from obsray.api import scheduling_strategies
from obsray.api.calls import kill_because
from obsray.serve import telemetry, wire
from obsray.serve.context import ReplicaID
from obsray.serve.control import store
from obsray.serve.control.application import ApplicationState
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.control.records import Replica
from obsray.serve.replica.actor import CONTROL, ServeReplica
from obsray.serve.schema import ReplicaState
from obsray.util.placement_group import get_placement_group, placement_group, remove_placement_group

HEALTH_FAILURES = 3
MIN_FINISH_S = 1.0
"""Even an idle replica needs a moment to answer."""
UNLIMITED = 1_000_000

_Actor: Any = obsray.remote(
    max_concurrency=UNLIMITED, concurrency_groups={CONTROL: UNLIMITED}, enable_task_events=False
)(ServeReplica)


async def ask(actor: Any, method: str, *args: Any) -> Any:
    """For calls that may be repeated. An unreachable actor comes back, or is declared dead."""
    while True:
        try:
            return await getattr(actor, method).remote(*args)
        except obsray.exceptions.ActorUnavailableError:
            await asyncio.sleep(0.2)


def _details(reason: str, message: str) -> dict[str, Any]:
    """How a replica's process ended, or what its code raised, as an event's attributes."""
    if reason != "ACTOR_DIED":
        found = re.search(r" raised (\w+): ", message)
        return {"error_type": found[1]} if found else {}
    if found := re.search(r"exited with code (\d+)", message):
        return {"exit_code": int(found[1])}
    return {"signal": found[0]} if (found := re.search(r"\bSIG[A-Z0-9]+", message)) else {}


async def finish_version(actors: Mapping[str, Any], digest: str, epoch: int, timeout: float) -> list[str]:
    """Close a version at these replicas, and wait for its requests. Returns the ids of those that stay busy."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + max(timeout, MIN_FINISH_S)

    async def finishes(actor: Any, background: bool) -> bool:
        try:
            async with asyncio.timeout_at(deadline):
                await ask(actor, "finish_version", digest, epoch, background, deadline - loop.time() + 1)
        except TimeoutError:
            return False
        except obsray.exceptions.RayError:
            pass
        return True

    # A call that nobody awaits may reach a replica which has already answered, so the last round is repeated.
    for background in (False, True, True):
        done = await asyncio.gather(*(finishes(actor, background) for actor in actors.values()))
        if not all(done):
            return [replica_id for replica_id, idle in zip(actors, done, strict=True) if not idle]
    return []


class Runner:
    """Starts, checks, reconfigures and stops one replica's actor, on the controller's event loop."""

    def __init__(
        self, app: ApplicationState, state: DeploymentState, replica: Replica, changed: Callable[[], None]
    ) -> None:
        self._app = app
        self.actor: Any = None
        self._state = state
        self._replica = replica
        self._changed = changed
        self._name = f"SERVE_REPLICA::{state.key.app_name}#{state.key.name}#{replica.id}"
        self._tasks: dict[str, asyncio.Task[None]] = {}
        if replica.actor_id is not None or replica.state is not ReplicaState.STARTING:
            with contextlib.suppress(ValueError):
                self.actor = obsray.get_actor(self._name, namespace=wire.NAMESPACE)

    def sync(self) -> None:
        state = self._replica.state
        if state is ReplicaState.STOPPING:
            for name, task in self._tasks.items():
                if name != "stop":
                    task.cancel()
            self._begin("stop", self._stop)
        elif self._replica.launched and state is not ReplicaState.STOPPED:
            self._begin("live", self._live)
            if state is ReplicaState.UPDATING:
                self._begin("update", self._update)

    def _begin(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = asyncio.create_task(self._guarded(work))

    async def _guarded(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await work()
        except Exception as error:
            died = wire.actor_is_lost(error, self.actor)
            self._fail(
                "ACTOR_DIED" if died else "EXCEPTION", f"{'It died' if died else 'It failed'}: {error}"
            )
        self._changed()

    def _fail(self, reason: str, message: str) -> None:
        if self._replica.state is not ReplicaState.STOPPING:
            telemetry.replica_failures.add(1, telemetry.labels(self._state.key))
            self._state.failed(self._replica, reason, message, time.time(), _details(reason, message))

    def _launch(self) -> Any:
        replica, options = self._replica, self._replica.spec.options
        strategy: Any = "DEFAULT"
        if options.placement_group_bundles is not None:
            group = self._group() or placement_group(
                options.placement_group_bundles,
                options.placement_group_strategy or "PACK",
                self._name,
                "detached",
            )
            strategy = scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)
        elif replica.planned_node is not None:
            soft = options.max_replicas_per_node is None
            strategy = scheduling_strategies.NodeAffinitySchedulingStrategy(
                replica.planned_node, soft, _spill_on_unavailable=soft
            )
        return _Actor.options(
            **{**options.ray_actor_options, "num_cpus": options.resources().get("CPU", 0)},
            name=self._name,
            namespace=wire.NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            scheduling_strategy=strategy,
        ).remote(
            ReplicaID(replica.id, self._state.key),
            replica.rank,
            self._state.stored.wanted,
            replica.spec.version,
        )

    def _group(self) -> Any:
        try:
            return get_placement_group(self._name)
        except ValueError:
            return None

    async def _live(self) -> None:
        replica, state = self._replica, self._state
        if replica.state is ReplicaState.STARTING:
            self.actor = self.actor or self._launch()
            state.launched(replica, self.actor._actor_id.hex())
            self._changed()
            state.placed(replica, *await ask(self.actor, "locate"))
            self._changed()
            if fault := await ask(self.actor, "start", replica.spec, store.code_key(replica.spec.code)):
                return self._fail("EXCEPTION", fault)
            state.ready(replica)
        elif self.actor is None:
            return self._fail("ACTOR_DIED", "It died while the controller was down.")
        elif replica.state is ReplicaState.RECOVERING:
            await ask(self.actor, "locate")
            state.ready(replica)
        self._changed()
        self._begin("health", self._check_health)
        await ask(self.actor, "wait_for_exit")

    async def _check_health(self) -> None:
        failures, fault = 0, None
        while failures < HEALTH_FAILURES:
            options = self._replica.spec.options
            await asyncio.sleep(options.health_check_period_s)
            try:
                async with asyncio.timeout(options.health_check_timeout_s):
                    fault = await ask(self.actor, "check_health")
            except TimeoutError:
                fault = f"It did not answer within {options.health_check_timeout_s:g} s."
            failures = failures + 1 if fault else 0
        self._fail("HEALTH_CHECK_FAILED", f"It failed {failures} health checks in a row. {fault}")

    async def _update(self) -> None:
        replica = self._replica
        if self.actor is None:
            return
        if fault := await ask(self.actor, "reconfigure", replica.spec, self._state.stored.wanted):
            self._state.reconfigure_failed(replica, fault, time.time(), self._app.candidate is not None)
        else:
            self._state.ready(replica)

    async def _stop(self) -> None:
        options, note = self._replica.spec.options, None
        if self.actor is not None:
            why = "Serve stopped this replica"
            if self._replica.served:
                try:
                    async with asyncio.timeout(options.graceful_shutdown_timeout_s):
                        answered = await self.actor.drain.remote(options.graceful_shutdown_wait_loop_s)
                    # A caller whose table is late may send to it until it is dead, and must know to try another.
                    why = wire.DRAINED if answered else why
                except TimeoutError:
                    note = f"It was killed, still busy, after {options.graceful_shutdown_timeout_s:g} s."
                except obsray.exceptions.RayError:
                    pass
            await _persist(kill_because, self.actor, why)
        if options.placement_group_bundles is not None and (group := await _persist(self._group)):
            await _persist(remove_placement_group, group)
        self._state.stopped(self._replica, note)


async def _persist(action: Callable[..., Any], *args: Any) -> Any:
    """Giving up would leave a detached actor behind. A node that loses the GCS for good ends this process."""
    while True:
        try:
            return action(*args)
        except (obsray.exceptions.RayError, OSError):
            await asyncio.sleep(1)
