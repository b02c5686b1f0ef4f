"""What actors and placement groups have reserved. They hold it whether or not they are busy."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pyarrow.compute as pc

from obsray.explain.accounting.charges import Charge, Period
from obsray.explain.accounting.processes import Processes
from obsray.history.readers.history import History
from obsray.history.store.selection import Selection, Test

_COLUMNS = ["time", "name", "entity_id", "label", "job_id", "attributes"]
_CONSTRUCTOR = Test(["label"], lambda rows: pc.ends_with(rows["label"], ".__init__"))

Step = dict[str, Any]


def actors(history: History, period: Period, processes: Processes) -> Iterator[Charge]:
    """From the start of its constructor to the loss of its process, for each of its lives."""
    names = ["actor.pending", "actor.alive", "actor.restarting", "actor.dead"]
    lives = _by_entity(history, Selection(names))
    for steps in _by_entity(history, Selection(["task.submitted"], tests=[_CONSTRUCTOR])).values():
        for step in steps:
            if (actor_id := step["attributes"].get("actor")) in lives and "queue" not in step["attributes"]:
                lives[actor_id].append(step)
    for actor_id, steps in lives.items():
        asked, seconds, began = steps[0], 0.0, None
        for step in sorted(steps, key=lambda step: step["time"]):
            if step["name"] in ("task.submitted", "actor.alive"):
                began = began or step["time"]
            elif began is not None:
                seconds, began = seconds + period.seconds_of(began, step["time"]), None
            if step["name"] == "actor.dead":
                break
        seconds += 0.0 if began is None else period.seconds_of(began, None)
        if seconds:
            cpus, gpus = _amounts(asked["attributes"].get("resources"))
            used, group = processes.of_actor(actor_id), asked["attributes"].get("placement_group")
            yield Charge(asked["job_id"], asked["label"], cpus * seconds, gpus * seconds, used, group)


def groups(history: History, period: Period) -> dict[str, Charge]:
    """By id. A bundle is held from when it is placed until its node dies, it is placed anew or it is removed."""
    deaths = {key: steps[0]["time"] for key, steps in _by_entity(history, Selection(["node.dead"])).items()}
    names = [f"placement_group.{state}" for state in ("pending", "created", "removed")]
    found = {}
    for group_id, steps in _by_entity(history, Selection(names)).items():
        asked, cpu, gpu = steps[0], 0.0, 0.0
        for step, until in zip(steps, [*(step["time"] for step in steps[1:]), period.now], strict=True):
            nodes = step["attributes"].get("bundle_nodes") or ()
            for bundle, node_id in zip(asked["attributes"].get("bundles") or (), nodes, strict=False):
                seconds = period.seconds_of(step["time"], min(until, deaths.get(node_id, until)))
                cpus, gpus = _amounts(bundle)
                cpu, gpu = cpu + cpus * seconds, gpu + gpus * seconds
        found[group_id] = Charge(asked["job_id"], asked["label"] or "placement group", cpu, gpu)
    return found


def _by_entity(history: History, selection: Selection) -> dict[str, list[Step]]:
    """Each one's events, oldest first."""
    found = collections.defaultdict(list)
    for step in history.snapshot.collect("events", selection, _COLUMNS).sort_by("time").to_pylist():
        step["attributes"] = msgspec.json.decode(step["attributes"] or "{}")
        found[step["entity_id"]].append(step)
    return dict(found)


def _amounts(resources: Mapping[str, float] | None) -> tuple[float, float]:
    return (resources or {}).get("CPU", 0.0), (resources or {}).get("GPU", 0.0)
