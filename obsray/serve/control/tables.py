"""Each deployment's routing table, and the callers that wait for it to change."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec

from obsray.serve.context import DeploymentID
from obsray.serve.control.application import ApplicationState
from obsray.serve.wire import INGRESS, Endpoint, Table, VersionRoute

POLL_S = 60.0
"""A caller asks again this often, so that the calls of dead ones do not pile up."""


def tables_of(app: ApplicationState, actor_of: Callable[[str], Any]) -> dict[str, Table]:
    """By the deployment's name, with one for `INGRESS`. `actor_of` finds a replica's actor by its id."""
    stored, tables = app.stored, {}
    versions = [(v, v.tag, {spec.name: spec.variant for spec in v.spec.deployments}) for v in app.active]
    members = {tag: tuple(variants.values()) for _, tag, variants in versions}
    on_trial = app.candidate if stored.trial and stored.trial.began is not None else None
    for key in (*app.deployments, INGRESS):
        if (state := app.deployments.get(app.spec.ingress if key == INGRESS else key)) is None:
            state = next(iter(app.deployments.values()), None)
        if state is None:
            continue
        names = {tag: key or version.spec.ingress for version, tag, _ in versions}
        routes = [
            VersionRoute(tag, v.share, variants.get(names[tag], ""), members[tag])
            for v, tag, variants in versions
        ]
        endpoints = [
            Endpoint(r.id, actor, r.node_id, r.spec.options.max_ongoing_requests, r.models, r.ready_as)
            for name in sorted(set(names.values()) & app.deployments.keys())
            for r in app.deployments[name].serving()
            if (actor := actor_of(r.id)) is not None
        ]
        unavailable = ""
        if state.stored.deleting and (key or app.deleting):
            unavailable = f"The {state.key} has been deleted."
        elif stored.failure and not any(route.variant for route in routes):
            unavailable = f"The {state.key} failed to deploy. {stored.failure.message}"
        options, scaling = state.stored.spec.options, state.stored.spec.options.autoscaling_config
        # Calls to a deployment that the canary has not changed say nothing about it.
        judged = on_trial and (
            key in (INGRESS, on_trial.spec.ingress) or len({r.variant for r in routes}) > 1
        )
        tables[key] = Table(
            (0, 0), endpoints, unavailable, options.max_queued_requests, options.backpressure_config,
            (scaling.metrics_interval_s, scaling.look_back_period_s) if scaling else None,
            state.key.name, routes, stored.epoch, list(stored.cut_short),
            stored.trial.id if judged and stored.trial else "",
        )  # fmt: skip
    return tables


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
