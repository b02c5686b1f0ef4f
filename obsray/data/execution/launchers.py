"""Two ways to run an operator's work: as tasks, or on a pool of actors."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import obsray
from obsray.data.compute import ActorPoolStrategy, Compute
from obsray.data.context import DataContext
from obsray.data.exceptions import ExecutionError
from obsray.data.execution.operators import Allowance
from obsray.data.execution.stats import Wait
from obsray.data.execution.task import Assignment, MapWorker, Recipe, run_task

_BORROWED_TASKS = 2
_MESSAGES_AHEAD = 4
"""A task pauses when two blocks, each with its report, have not been taken."""


@functools.cache
def remote(target: Any) -> Any:
    return obsray.remote(target)


def _needs_text(needs: dict[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in needs.items()) or "no resources"


class Launcher:
    """Runs work as tasks."""

    def __init__(self, name: str, compute: Compute, recipe: Recipe) -> None:
        self.name = name
        self.compute = compute
        self.recipe = recipe
        self.slots, self.limited_by = 1, "CPU"
        self._shared: Any = None

    def shared_recipe(self) -> Any:
        """The recipe as an object, if it has the user's code, which may be large."""
        if self._shared is None:
            stored = any(stage.calls_user for stage in self.recipe.stages)
            self._shared = obsray.put(self.recipe) if stored else self.recipe
        return self._shared

    @property
    def kept(self) -> Any:
        """What must stay alive for the runtime to run a task again."""
        return self._shared

    @property
    def borrowing(self) -> bool:
        return self.limited_by == "borrowing"

    def can_borrow(self, allowance: Allowance) -> bool:
        cpus = self.compute.needs.get("CPU", 0)
        return allowance.may_borrow and 0 < cpus <= min(1, allowance.totals.get("CPU", 0))

    def has_room(self, running: int, allowance: Allowance) -> bool:
        needs, cap = self.compute.needs, self.compute.max_tasks
        fit, self.limited_by = allowance.room(needs, allowance.pooled)
        if self.can_borrow(allowance) and (allowance.starved or (fit < 1 and self.limited_by == "CPU")):
            self.slots, self.limited_by = min(cap or _BORROWED_TASKS, _BORROWED_TASKS), "borrowing"
            return running < self.slots
        self.slots = max(1, int(fit))
        if cap is not None and cap < self.slots:
            self.slots, self.limited_by = cap, "concurrency"
        # Twice the slots: a worker finds its next task waiting, and an autoscaler sees demand.
        return running < (cap or 2 * self.slots)

    def launch(self, assignment: Assignment, blocks: Sequence[Any], final: bool) -> Any:
        options = {"name": self.name, **self.compute.options}
        if final and not assignment.whole:
            options["_generator_backpressure_num_objects"] = _MESSAGES_AHEAD
        if self.borrowing:
            options["num_cpus"] = 0
        routing = f"{self.recipe.source_name}(route)"
        recipe = self.shared_recipe() if final else replace(self.recipe, source_name=routing, stages=())
        return remote(run_task).options(**options).remote(recipe, assignment, *blocks)

    def finished(self, stream: Any) -> None:
        """That task has ended."""

    def awaited(self) -> list[Any]:
        return []

    def receive(self, ready: Any) -> None:
        raise NotImplementedError

    def wait(self, allowance: Allowance, task_id: str | None) -> Wait:
        needs = self.compute.needs
        if allowance.room(needs, {})[0] < 1:
            return Wait(
                "INFEASIBLE", f"{self.name} needs {_needs_text(needs)}, which the cluster lacks.", task_id
            )
        return Wait("RESOURCES_BUSY", f"{self.name} waits for a worker with {_needs_text(needs)}.", task_id)

    def close(self, finished: bool) -> None:
        """Give back what it holds."""


@dataclass
class _Member:
    handle: Any
    starting: Any
    """A reference that is ready when the actor is; `None` from then on."""
    tasks: int = 0


class PoolLauncher(Launcher):
    """Starts its actors at its first work, so that earlier operators have theirs already.

    It uses whichever actors are ready, and so finishes even if the cluster has room for only one.
    """

    def __init__(self, name: str, compute: Compute, recipe: Recipe, context: DataContext) -> None:
        super().__init__(name, compute, recipe)
        assert compute.pool is not None
        self.strategy: ActorPoolStrategy = compute.pool
        self.members: list[_Member] = []
        self.limited_by = "actors"
        self._context = context
        self._started = 0.0
        self._running_on: dict[Any, _Member] = {}
        self._threads = compute.options.get("max_concurrency", 1)

    def can_borrow(self, allowance: Allowance) -> bool:
        return False

    def has_room(self, running: int, allowance: Allowance) -> bool:
        if not self.members:
            self._started = time.monotonic()
            for _ in range(self.strategy.initial_size):
                self._add()
        ready = [member for member in self.members if member.starting is None]
        self.slots = max(1, len(ready) * self._threads)
        if not ready and 0 <= self._context.wait_for_min_actors_s < time.monotonic() - self._started:
            raise ExecutionError(
                f"{self.wait(allowance, None).message} None started in "
                f"{self._context.wait_for_min_actors_s:g} s (DataContext.wait_for_min_actors_s)."
            )
        depth = max(self.strategy.max_tasks_in_flight_per_actor, self._threads)
        may_grow = len(self.members) != self.strategy.max_size
        busy = all(member.tasks for member in ready) and len(ready) == len(self.members)
        if (
            busy
            and may_grow
            and allowance.room(self.compute.needs or {"CPU": 1}, self._taken(allowance))[0] >= 1
        ):
            self._add()
        return any(member.tasks < depth for member in ready)

    def _taken(self, allowance: Allowance) -> dict[str, float]:
        return allowance.promised if self.compute.needs else {"CPU": len(self.members)}

    def _add(self) -> None:
        options = {"num_cpus": 1, "max_restarts": self._context.max_actor_restarts, "max_task_retries": 3}
        options |= {k: v for k, v in self.compute.options.items() if k != "retry_exceptions"}
        handle = remote(MapWorker).options(**options).remote(self.shared_recipe())
        self.members.append(_Member(handle, handle.ready.remote()))

    def launch(self, assignment: Assignment, blocks: Sequence[Any], final: bool) -> Any:
        member = min((m for m in self.members if m.starting is None), key=lambda m: m.tasks)
        options = {"name": self.name, "_generator_backpressure_num_objects": _MESSAGES_AHEAD}
        if "retry_exceptions" in self.compute.options:
            options["retry_exceptions"] = self.compute.options["retry_exceptions"]
        stream = member.handle.run.options(**options).remote(assignment, *blocks)
        member.tasks += 1
        self._running_on[stream] = member
        return stream

    def finished(self, stream: Any) -> None:
        self._running_on.pop(stream).tasks -= 1

    def awaited(self) -> list[Any]:
        return [member.starting for member in self.members if member.starting is not None]

    def receive(self, ready: Any) -> None:
        obsray.get(ready)
        next(member for member in self.members if member.starting == ready).starting = None

    def wait(self, allowance: Allowance, task_id: str | None) -> Wait:
        needs = self.compute.needs
        cause = task_id or self.members[0].handle._actor_id.hex()
        if allowance.room(needs, {})[0] < 1:
            message = f"Each actor of {self.name} needs {_needs_text(needs)}, which the cluster lacks."
            return Wait("INFEASIBLE", message, cause)
        return Wait(
            "ACTOR_NOT_READY", f"{self.name} waits for an actor with {_needs_text(needs)} to start.", cause
        )

    def close(self, finished: bool) -> None:
        members, self.members = self.members, []
        self._running_on.clear()
        for member in members:
            # An idle actor ends when its handle goes, and runs the user's destructors.
            if not finished or member.starting is not None:
                obsray.kill(member.handle)
