"""Two ways to run an operator's work: as tasks, or on a pool of actors.

The runtime is told never to retry or rebuild either: it could not know whether a task gave the same rows again.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import obsray
from obsray.api.scheduling_strategies import NodeAffinitySchedulingStrategy
from obsray.base.exceptions import RayActorError
from obsray.data.compute import ActorPoolStrategy, Compute
from obsray.data.context import DataContext
from obsray.data.exceptions import ExecutionError, UserCodeException
from obsray.data.execution import failures
from obsray.data.execution.operators import Allowance
from obsray.data.execution.task import Assignment, MapWorker, Recipe, run_task
from obsray.data.work.stats import Wait

_RETRY_OPTIONS = ("max_retries", "max_task_retries", "retry_exceptions", "max_restarts")
_BORROWED_TASKS = 2
_MESSAGES_AHEAD = 4
"""A task pauses when two blocks, each with its report, have not been taken."""


@functools.cache
def remote(target: Any) -> Any:
    return obsray.remote(target)


def beside_me() -> NodeAffinitySchedulingStrategy:
    """For an actor that ends with its creator anyway: the loss of another node then does not touch it."""
    return NodeAffinitySchedulingStrategy(obsray.get_runtime_context().get_node_id(), soft=True)


def on_my_node() -> NodeAffinitySchedulingStrategy:
    if not obsray.is_initialized():
        obsray.init()
    return NodeAffinitySchedulingStrategy(obsray.get_runtime_context().get_node_id(), soft=False)


def _needs_text(needs: dict[str, float]) -> str:
    return ", ".join(f"{name}: {amount:g}" for name, amount in needs.items()) or "no resources"


@dataclass(frozen=True, eq=False)
class Job:
    """All that is needed to run an operator's tasks, also after it has ended or in another process."""

    name: str
    compute: Compute
    recipe: Recipe
    context: DataContext

    def launcher(self) -> "Launcher":
        return PoolLauncher(self) if self.compute.pool else Launcher(self)


class Launcher:
    """Runs work as tasks."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.name, self.compute, self.recipe = job.name, job.compute, job.recipe
        self._options = {k: v for k, v in job.compute.options.items() if k not in _RETRY_OPTIONS}
        self.slots, self.limited_by = 1, "CPU"
        self._shared: Any = None

    def shared_recipe(self) -> Any:
        """The recipe as an object, if it has the user's code, which may be large."""
        if self._shared is None:
            stored = any(stage.calls_user or stage.holds_user_code for stage in self.recipe.stages)
            self._shared = obsray.put(self.recipe) if stored else self.recipe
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
        options = {"name": self.name, **self._options, "max_retries": 0}
        if final and not assignment.whole:
            options["_generator_backpressure_num_objects"] = _MESSAGES_AHEAD
        if self.borrowing:
            options["num_cpus"] = 0
        routing = f"{self.recipe.source_name}(route)"
        recipe = self.shared_recipe() if final else replace(self.recipe, source_name=routing, stages=())
        return remote(run_task).options(**options).remote(recipe, assignment, *blocks)

    def finished(self, stream: Any) -> None:
        """That task has ended."""

    def failed(self, stream: Any, error: Exception) -> None:
        """That task has ended with an error."""

    def rest(self) -> None:
        """Give back what it holds until it is next asked for room. No task of its own may be running."""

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


@dataclass(eq=False)
class _Member:
    """One actor of a pool, and the tasks that it has been given."""

    handle: Any
    starting: Any
    """A reference that is ready when the actor is; `None` from then on."""
    restarts: int = 0
    tasks: int = 0


class PoolLauncher(Launcher):
    """Starts its actors at its first work, so that earlier operators have theirs already.

    It uses whichever actors are ready, and so finishes even if the cluster has room for only one.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        compute, context = job.compute, job.context
        assert compute.pool is not None
        self.strategy: ActorPoolStrategy = compute.pool
        self.members: list[_Member] = []
        self.limited_by = "actors"
        self._context = context
        self._started = 0.0
        self._running_on: dict[Any, _Member] = {}
        self._max_restarts = compute.options.get("max_restarts", context.max_actor_restarts)
        self._constructor_failures = 0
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

    def _add(self, restarts: int = 0) -> None:
        options = {"num_cpus": 1, **self._options, "max_restarts": 0, "max_task_retries": 0}
        handle = remote(MapWorker).options(**options).remote(self.shared_recipe())
        self.members.append(_Member(handle, handle.ready.remote(), restarts))

    def _replace(self, member: _Member, error: Exception, spent: int) -> None:
        if member in self.members:
            if 0 <= self._max_restarts < member.restarts + spent:
                raise error
            self.members.remove(member)
            obsray.kill(member.handle)
            self._started = time.monotonic()
            self._add(member.restarts + spent)

    def launch(self, assignment: Assignment, blocks: Sequence[Any], final: bool) -> Any:
        member = min((m for m in self.members if m.starting is None), key=lambda m: m.tasks)
        options = {"name": self.name, "_generator_backpressure_num_objects": _MESSAGES_AHEAD}
        stream = member.handle.run.options(**options).remote(assignment, *blocks)
        member.tasks += 1
        self._running_on[stream] = member
        return stream

    def finished(self, stream: Any) -> None:
        self._running_on.pop(stream).tasks -= 1

    def failed(self, stream: Any, error: Exception) -> None:
        member = self._running_on[stream]
        self.finished(stream)
        if failures.is_crash(error):
            # Looking for the row that crashes it costs actors, and `max_bad_rows` bounds that.
            self._replace(member, error, spent=self._context.bad_rows_path is None)

    def rest(self) -> None:
        self.close(finished=True)

    def awaited(self) -> list[Any]:
        return [member.starting for member in self.members if member.starting is not None]

    def receive(self, ready: Any) -> None:
        member = next((member for member in self.members if member.starting == ready), None)
        if member is None:
            return
        try:
            obsray.get(ready)
            member.starting = None
        except UserCodeException as error:
            self._constructor_failures += 1
            most = self._context.actor_init_max_retries if self._context.actor_init_retry_on_errors else 0
            if 0 <= most < self._constructor_failures:
                raise
            self._replace(member, error, spent=0)
        except RayActorError as error:
            if not failures.is_crash(error):
                raise
            self._replace(member, error, spent=1)

    def wait(self, allowance: Allowance, task_id: str | None) -> Wait:
        needs = self.compute.needs
        cause = task_id or next((member.handle._actor_id.hex() for member in self.members), None)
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
