"""What a replica tells the controller unasked: its load, its own statistics, and the models that it holds."""

import asyncio
import collections
import time

from obsray.serve import context
from obsray.serve.config import AutoscalingConfig
from obsray.serve.context import ReplicaID
from obsray.serve.replica.observer import log
from obsray.serve.replica.servable import Servable
from obsray.serve.replica.slots import Slots
from obsray.serve.routing.link import ControllerLink
from obsray.serve.series import Series
from obsray.serve.wire import Report

HOOK = "record_autoscaling_stats"
HOOK_TIMEOUT_S = 10.0


class Reporter:
    """Sends an autoscaled replica's load to the controller, from the controller link's thread."""

    def __init__(self, replica: ReplicaID, slots: Slots, servable: Servable) -> None:
        self._replica = replica
        self._slots = slots
        self._servable = servable
        self._config: AutoscalingConfig | None = None
        self._running = False
        self._samples: dict[str, collections.deque[tuple[float, float]]] = {}

    def configure(self, config: AutoscalingConfig | None) -> None:
        self._config = config
        if config is not None and not self._running:
            self._running = True
            link = ControllerLink.current()
            link.spawn(self._run(link, asyncio.get_running_loop()))

    async def _run(self, link: ControllerLink, user_loop: asyncio.AbstractEventLoop) -> None:
        was_loaded = False
        while (config := self._config) is not None:
            await asyncio.sleep(config.metrics_interval_s)
            custom = await self._custom(user_loop, config) if self._servable.has(HOOK) else {}
            running = self._slots.load()
            loaded = bool(custom) or any(value for _, value in running)
            if loaded or was_loaded:
                report = Report(self._replica.unique_id, True, running, custom=custom)
                await link.ask("report", self._replica.deployment_id, report)
            was_loaded = loaded
        self._running = False

    async def _custom(
        self, user_loop: asyncio.AbstractEventLoop, config: AutoscalingConfig
    ) -> dict[str, Series]:
        try:
            asked = asyncio.run_coroutine_threadsafe(self._servable.call_hook(HOOK), user_loop)
            values = await asyncio.wait_for(asyncio.wrap_future(asked), HOOK_TIMEOUT_S)
            for name, value in values.items():
                self._samples.setdefault(str(name), collections.deque()).append(
                    (time.monotonic(), float(value))
                )
        except Exception:
            log.exception("%s must return a dict of numbers within %.0f s", HOOK, HOOK_TIMEOUT_S)
        now = time.monotonic()
        for samples in self._samples.values():
            while samples and samples[0][0] < now - config.look_back_period_s:
                samples.popleft()
        self._samples = {name: samples for name, samples in self._samples.items() if samples}
        return {name: [(at - now, value) for at, value in samples] for name, samples in self._samples.items()}


def announce_models(models: list[str]) -> None:
    """So that every caller learns where a model is loaded."""
    if context.replica is not None:
        link, replica = ControllerLink.current(), context.replica.replica_id
        link.spawn(link.ask("hold_models", replica.deployment_id, replica.unique_id, models))
