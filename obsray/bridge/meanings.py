"""What Ray's ids, reasons and error texts come to in our terms."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from obsray.bridge.envelopes import Cause
from obsray.telemetry.recorder import clip

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_IN_GROUP = re.compile(r"_group_(\d{1,9}_)?[0-9a-f]{36}$")
_EXCEPTION_LINE = re.compile(r"^(?!Traceback )([A-Za-z_][\w.]*)(?:\([\w.]+\))?(?:: |$)", re.MULTILINE)

_TASK_ERRORS = {
    "TASK_EXECUTION_EXCEPTION": "EXCEPTION", "TASK_CANCELLED": "CANCELLED", "OUT_OF_MEMORY": "OUT_OF_MEMORY",
    "WORKER_DIED": "WORKER_DIED", "WORKER_STARTUP_FAILED": "WORKER_DIED", "OWNER_DIED": "OWNER_DIED",
    "ACTOR_DIED": "ACTOR_DIED", "ACTOR_UNAVAILABLE": "ACTOR_DIED", "ACTOR_CREATION_FAILED": "ACTOR_DIED",
    "NODE_DIED": "NODE_DIED", "LOCAL_RAYLET_DIED": "NODE_DIED", "RUNTIME_ENV_SETUP_FAILED": "RUNTIME_ENV",
    "TASK_PLACEMENT_GROUP_REMOVED": "KILLED", "ACTOR_PLACEMENT_GROUP_REMOVED": "KILLED",
    "TASK_UNSCHEDULABLE_ERROR": "UNSCHEDULABLE", "ACTOR_UNSCHEDULABLE_ERROR": "UNSCHEDULABLE",
    "DEPENDENCY_RESOLUTION_FAILED": "DEPENDENCY_FAILED",
}  # fmt: skip
_ACTOR_DEATHS = {
    "creationTaskFailureContext": "EXCEPTION", "runtimeEnvFailedContext": "RUNTIME_ENV",
    "actorUnschedulableContext": "UNSCHEDULABLE", "oomContext": "OUT_OF_MEMORY",
    "WORKER_DIED": "WORKER_DIED", "OWNER_DIED": "OWNER_DIED", "NODE_DIED": "NODE_DIED", "RAY_KILL": "KILLED",
    "OUT_OF_SCOPE": "OUT_OF_SCOPE", "REF_DELETED": "OUT_OF_SCOPE",
}  # fmt: skip
ACTOR_RESTARTS = {"ACTOR_FAILURE": "WORKER_DIED", "NODE_PREEMPTION": "PREEMPTED"}
NODE_DEATHS = {
    "EXPECTED_TERMINATION": "SHUTDOWN", "UNEXPECTED_TERMINATION": "NODE_DIED",
    "AUTOSCALER_DRAIN_PREEMPTED": "PREEMPTED", "AUTOSCALER_DRAIN_IDLE": "DRAINED",
}  # fmt: skip
WORKER_CRASHES = {
    "SYSTEM_ERROR": "WORKER_DIED",
    "USER_ERROR": "EXCEPTION",
    "NODE_OUT_OF_MEMORY": "OUT_OF_MEMORY",
}
INTENDED = ("KILLED", "OUT_OF_SCOPE", "SHUTDOWN", "DRAINED", "CANCELLED", "JOB_ENDED")


class Failure(NamedTuple):
    reason: str | None
    message: str | None
    attributes: dict[str, Any]


class Ids:
    """Ids in hex, as Ray's Python API gives them.

    Every Ray cluster numbers its jobs from 1 and derives other ids from them, so those of any cluster
    but the first get a suffix.
    """

    def __init__(self, suffix: str = "") -> None:
        self._suffix = suffix

    @staticmethod
    def random(raw: bytes) -> str | None:
        """A node's or a worker's. Ray writes all ones for none."""
        return raw.hex() if raw.strip(b"\xff") else None

    def derived(self, raw: bytes) -> str | None:
        return raw.hex() + self._suffix if raw.strip(b"\xff") else None

    def task(self, raw: bytes) -> str | None:
        """`None` also for the task that stands for a driver."""
        return self.derived(raw) if raw[:20].strip(b"\xff") else None


def constructor_of(actor_id: str) -> str:
    return "f" * 16 + actor_id


def constructs(task_id: str) -> str | None:
    return task_id[16:] if task_id.startswith("f" * 16) else None


def digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()


def resources(required: Mapping[str, float]) -> dict[str, float]:
    """Inside a placement group, Ray renames each resource after the group, and adds one for the bundle."""
    renamed = ((_IN_GROUP.sub("", name), name, amount) for name, amount in required.items())
    return {short: amount for short, name, amount in renamed if short == name or short != "bundle"}


def plain(text: str) -> str | None:
    return clip(_COLOURS.sub("", text)).strip() or None


def raised(text: str) -> Failure:
    """From a traceback as Ray prints it."""
    traceback = (plain(text) or "").removeprefix("User exception:\n")
    frames_end = traceback.rfind("\n  File ") + 1
    if line := _EXCEPTION_LINE.search(traceback, frames_end):
        return Failure(
            "EXCEPTION", traceback[line.start() :], {"error_type": line[1], "traceback": traceback}
        )
    return Failure("EXCEPTION", traceback.rpartition("\n")[2] or None, {"traceback": traceback})


def task_failure(error: Cause | None) -> Failure:
    if error is None:
        return Failure(None, "Ray did not say why it failed", {})
    # Protobuf's JSON may leave out the first value of an enum.
    kind = error.error_type[:100] or "WORKER_DIED"
    reason = _TASK_ERRORS.get(kind, "DEPENDENCY_FAILED" if kind.startswith("OBJECT_") else None)
    if reason == "EXCEPTION":
        return raised(error.error_message)
    return Failure(reason, plain(error.error_message) or f"Ray reports {kind}", {})


def actor_failure(causes: Mapping[str, Cause]) -> Failure:
    for name, cause in causes.items():
        reason = _ACTOR_DEATHS.get(name) or _ACTOR_DEATHS.get(cause.reason)
        if reason == "EXCEPTION":
            _, message, details = raised(cause.formatted_exception_string)
            return Failure(reason, message, {"traceback": details["traceback"]})
        return Failure(reason, plain(cause.error_message), {})
    return Failure(None, None, {})


class Node(NamedTuple):
    resources: Mapping[str, float]
    labels: Mapping[str, str]


def why_unplaced(details: Mapping[str, Any], nodes: Mapping[str, Node]) -> Failure:
    """Ray says only that something has no node yet. The nodes' totals show whether it could ever have one."""
    resources = details.get("resources") or {}
    objections = {node_id: _objection(details, node) for node_id, node in nodes.items()}
    if nodes and all(objections.values()) and not details.get("placement_group"):
        counts = dict(Counter(objections.values()))
        return Failure(
            "INFEASIBLE",
            "no node of the Ray cluster could run it",
            {"resources": resources, "ruled_out": counts},
        )
    message = "Ray has not placed it yet: what it needs is in use, or a worker is starting"
    return Failure("RESOURCES_BUSY", message, {"resources": resources})


def _objection(details: Mapping[str, Any], node: Node) -> str | None:
    for name, amount in (details.get("resources") or {}).items():
        if (total := node.resources.get(name, 0)) < amount:
            return f"too little {name}" if total else f"no {name}"
    for key, wanted in (details.get("label_selector") or {}).items():
        values = wanted.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
        if (node.labels.get(key) in [value.strip() for value in values]) == wanted.startswith("!"):
            return f"label {key}"
    return None
