"""The actors that trials run in, and how many of them the cluster has room for."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import obsray
from obsray.api.scheduling_strategies import PlacementGroupSchedulingStrategy
from obsray.tune.resources import PlacementGroupFactory
from obsray.tune.runner import TrialRunner
from obsray.util.placement_group import placement_group, remove_placement_group

_TRIALS_PER_CPU = 16
"""Bounds the processes of trials that ask for no resources."""
_CLOSE_SECONDS = 30


@dataclass(eq=False)
class Slot:
    """An actor that can run a trial, with the resources that it holds."""

    actor: Any
    request: PlacementGroupFactory
    group: Any = None

    @property
    def actor_id(self) -> str:
        return str(self.actor._actor_id.hex())


class Slots:
    """The actors of one search: it starts them, reuses them and ends them."""

    def __init__(self, name: str, runtime_env: dict[str, Any] | None) -> None:
        # Named after the trainable, so that its output and its calls are labelled with a name that the
        # user knows.
        self._class: Any = obsray.remote(type(name, (TrialRunner,), {"__module__": "__main__"}))
        self._options = {"runtime_env": runtime_env} if runtime_env else {}
        self._idle: list[Slot] = []
        self._total: dict[str, float] = {}
        self._counted = -1.0

    @property
    def total(self) -> dict[str, float]:
        if time.monotonic() - self._counted > 1:
            self._total, self._counted = obsray.cluster_resources(), time.monotonic()
        return self._total

    def fit(self, demands: Iterable[Mapping[str, float]]) -> bool:
        """Whether all these trials could run at once, if nothing else used the cluster."""
        wanted: Counter[str] = Counter()
        count = 0
        for count, demand in enumerate(demands, 1):  # noqa: B007
            wanted.update(demand)
        if count > _TRIALS_PER_CPU * max(self.total.get("CPU", 0), 1):
            return False
        return all(amount <= self.total.get(name, 0) + 1e-6 for name, amount in wanted.items())

    def has_idle(self, request: PlacementGroupFactory) -> bool:
        return any(slot.request == request for slot in self._idle)

    def acquire(self, request: PlacementGroupFactory) -> Slot:
        for slot in self._idle:
            if slot.request == request:
                self._idle.remove(slot)
                return slot
        own = dict(request.bundles[0])
        options: dict[str, Any] = {
            "num_cpus": own.pop("CPU", 0),
            "num_gpus": own.pop("GPU", 0),
            **self._options,
        }
        if memory := own.pop("memory", 0):
            options["memory"] = int(memory)
        group = None
        if any(request.bundles[1:]):
            group = placement_group(
                [bundle for bundle in request.bundles if bundle], strategy=request.strategy
            )
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
                group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
            )
        return Slot(self._class.options(resources=own, **options).remote(), request, group)

    def keep(self, slot: Slot) -> None:
        self._idle.append(slot)

    def release(self, slot: Slot) -> None:
        obsray.kill(slot.actor)
        if slot.group is not None:
            remove_placement_group(slot.group)

    def release_idle(self) -> None:
        """Their resources may be what another trial is waiting for."""
        while self._idle:
            slot = self._idle.pop()
            with contextlib.suppress(obsray.exceptions.RayError):
                obsray.get(slot.actor.close.remote(), timeout=_CLOSE_SECONDS)
            self.release(slot)
