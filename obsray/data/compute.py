"""Where a function runs: in tasks or in a pool of actors, and with which resources."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from obsray.data import arguments

Concurrency = int | tuple[int, int] | tuple[int, int, int] | None

REMOTE_OPTIONS = frozenset({
    "num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector", "fallback_strategy",
    "runtime_env", "scheduling_strategy", "max_calls", "max_retries", "retry_exceptions", "max_restarts",
    "max_task_retries", "max_concurrency", "enable_task_events",
})  # fmt: skip
_ACTORS_ONLY = ("max_restarts", "max_task_retries", "max_concurrency")
_TASKS_ONLY = ("max_calls", "max_retries")
_POOL_TUNING = frozenset({
    "max_num_output_bytes_per_actor", "max_num_outputs_per_actor", "max_input_bytes_per_actor",
})  # fmt: skip


class TaskPoolStrategy:
    """Run in tasks, at most `size` at once."""

    def __init__(self, size: int | None = None) -> None:
        self.size = arguments.optional_whole("size", size)


class ActorPoolStrategy:
    """Run in `size` actors, or in a pool that grows from `min_size` to `max_size` while blocks wait."""

    def __init__(
        self,
        *,
        size: int | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        initial_size: int | None = None,
        max_tasks_in_flight_per_actor: int | None = None,
        **tuning: Any,
    ) -> None:
        arguments.refuse("ActorPoolStrategy", {k: v for k, v in tuning.items() if k not in _POOL_TUNING})
        if size is not None:
            if (min_size, max_size, initial_size) != (None, None, None):
                raise ValueError("size cannot be given together with min_size, max_size or initial_size")
            min_size = max_size = arguments.whole("size", size)
        self.min_size = arguments.optional_whole("min_size", min_size) or 1
        self.max_size = arguments.optional_whole("max_size", max_size, self.min_size)
        self.initial_size = (
            arguments.optional_whole("initial_size", initial_size, self.min_size) or self.min_size
        )
        if self.max_size is not None and self.initial_size > self.max_size:
            raise ValueError(f"initial_size {initial_size} is more than max_size {max_size}")
        self.max_tasks_in_flight_per_actor = (
            arguments.optional_whole("max_tasks_in_flight_per_actor", max_tasks_in_flight_per_actor) or 2
        )


@dataclass(frozen=True)
class Compute:
    """The checked choice of tasks or actors for one operator, with the resources of each."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """For `.options()` of the task or actor."""
    max_tasks: int | None = None
    pool: ActorPoolStrategy | None = None

    @property
    def needs(self) -> dict[str, float]:
        """The resources of one task or actor."""
        asked = {
            "CPU": self.options.get("num_cpus", 1),
            "GPU": self.options.get("num_gpus", 0),
            "memory": self.options.get("memory", 0),
            **self.options.get("resources", {}),
        }
        return {name: amount for name, amount in asked.items() if amount}


def resolve(
    fn: Any = None,
    compute: TaskPoolStrategy | ActorPoolStrategy | str | None = None,
    concurrency: Concurrency = None,
    ray_remote_args: Mapping[str, Any] | None = None,
    **options: Any,
) -> Compute:
    """Check a method's `compute`, `concurrency` and resource arguments, and make one thing of them."""
    options = {k: v for k, v in {**(ray_remote_args or {}), **options}.items() if v is not None}
    if unknown := sorted(set(options) - REMOTE_OPTIONS):
        raise TypeError(f"the option {unknown[0]} is not supported")
    if options.get("num_cpus") == 1:
        del options["num_cpus"]
    if compute is not None and concurrency is not None:
        raise ValueError("give compute or concurrency, not both")
    is_class = inspect.isclass(fn)
    strategy = _strategy(compute, concurrency, is_class)
    in_pool = isinstance(strategy, ActorPoolStrategy)
    if misplaced := [name for name in (_TASKS_ONLY if in_pool else _ACTORS_ONLY) if name in options]:
        where = ("tasks", "actors") if in_pool else ("actors", "tasks")
        raise ValueError(f"the option {misplaced[0]} is for {where[0]}, and this step runs in {where[1]}")
    if isinstance(strategy, ActorPoolStrategy):
        return Compute(options, pool=strategy)
    if is_class:
        raise ValueError(f"the class {fn.__name__} runs in actors: give compute=ActorPoolStrategy(...)")
    return Compute(options, max_tasks=strategy.size)


def _strategy(compute: Any, concurrency: Concurrency, is_class: bool) -> TaskPoolStrategy | ActorPoolStrategy:
    if isinstance(compute, TaskPoolStrategy | ActorPoolStrategy):
        return compute
    if compute not in (None, "tasks", "actors"):
        raise ValueError(f"compute must be a TaskPoolStrategy or an ActorPoolStrategy, not {compute!r}")
    if isinstance(concurrency, tuple):
        if not is_class or len(concurrency) not in (2, 3):
            raise ValueError("concurrency=(min, max) or (min, max, initial) is for a class; give a number")
        return ActorPoolStrategy(
            **dict(zip(("min_size", "max_size", "initial_size"), concurrency, strict=False))
        )
    size = arguments.optional_whole("concurrency", concurrency)
    in_actors = compute == "actors" or (compute is None and is_class)
    return ActorPoolStrategy(size=size) if in_actors else TaskPoolStrategy(size)
