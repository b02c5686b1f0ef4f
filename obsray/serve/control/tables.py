"""Each deployment's routing table, and the callers that wait for it to change."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

import msgspec

from obsray.serve.context import DeploymentID
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.control.runner import Runner
from obsray.serve.wire import Endpoint, Table

POLL_S = 60.0
"""A caller asks again this often, so that the calls of dead ones do not pile up."""


def table_of(state: DeploymentState, runners: Mapping[str, Runner]) -> Table:
    stored, options = state.stored, state.goal.options
    unavailable = ""
    if stored.deleting:
        unavailable = f"The {state.key} has been deleted."
    elif stored.given_up and stored.good is None:
        unavailable = f"The {state.key} failed to deploy. {stored.fault}"
    endpoints = [
        Endpoint(
            replica.id, actor, replica.node_id, replica.spec.options.max_ongoing_requests, replica.models
        )
        for replica in state.serving()
        if (actor := runners[replica.id].actor) is not None
    ]
    scaling = options.autoscaling_config
    reporting = (scaling.metrics_interval_s, scaling.look_back_period_s) if scaling else None
    return Table(
        (0, 0), endpoints, unavailable, options.max_queued_requests, options.backpressure_config, reporting
    )


class Tables:
    """Numbers each change of a routing table, and wakes the callers that wait for it."""

    def __init__(self) -> None:
        self._epoch = time.time_ns()
        self._count = 0
        self._last_removal = 0
        self._tables: dict[DeploymentID, Table] = {}
        self._waiting: dict[DeploymentID, asyncio.Event] = {}

    def publish(self, key: DeploymentID, table: Table | None) -> None:
        old = self._tables.get(key)
        if (
            old is not None
            and table is not None
            and msgspec.structs.replace(table, version=old.version) == old
        ):
            return
        self._count += 1
        if table is None:
            self._tables.pop(key, None)
            self._last_removal = self._count
        else:
            table.version = self._epoch, self._count
            self._tables[key] = table
        if (waiting := self._waiting.pop(key, None)) is not None:
            waiting.set()

    def _now(self, key: DeploymentID) -> Table:
        missing = f"There is no {key}. `obsray serve status` lists those that exist."
        return self._tables.get(key) or Table((self._epoch, self._last_removal), unavailable=missing)

    async def get(self, key: DeploymentID, known: tuple[int, int] | None) -> Table:
        """At once, unless the caller already knows this version."""
        if known is not None and self._now(key).version <= known:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._waiting.setdefault(key, asyncio.Event()).wait()
        return self._now(key)
