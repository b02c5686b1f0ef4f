"""IDLE_RESERVATION: an actor, such as a trainer, that holds CPUs or GPUs and mostly waits for its next batch."""

from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.window import SUSTAINED, Culprit, Window
from obsray.explain.model import Finding
from obsray.explain.profiles import stacks
from obsray.explain.profiles.model import Spent
from obsray.telemetry.profiling.frames import PYTHON, USER

LEAST_SHARE = 0.7
_QUIET_CORES = 0.3


def _asks_for_data(spent: Spent) -> bool:
    """Whether the user's code is inside a call of a dataset's iterator."""
    users = [index for index, frame in enumerate(spent.stack) if frame.origin == USER]
    inner = [frame for frame in spent.stack[users[-1] + 1 :] if frame.origin != PYTHON] if users else []
    return any(frame.file.startswith("obsray/data/") for frame in inner)


def find(window: Window) -> Iterator[Finding]:
    datasets = (
        window.evidence.records("dataset", states=["RUNNING"]) if window.count("dataset.*", SUSTAINED) else []
    )
    for process in window.processes if datasets else ():
        row = process.last
        if not (row.actor_id and row.running) or not window.has_watched(process):
            continue
        actor = window.evidence.record(row.actor_id)
        held = (
            {name: (actor.attributes.get("resources") or {}).get(name, 0) for name in ("CPU", "GPU")}
            if actor
            else {}
        )
        if not any(held.values()) or (process.rate("cpu_seconds") or 0) > _QUIET_CORES:
            continue
        asking = [
            each
            for each in window.spent(SUSTAINED, "worker_id", [row.worker_id or ""])
            if _asks_for_data(each)
        ]
        if (share := min(sum(each.waiting_seconds for each in asking) / SUSTAINED, 1.0)) < LEAST_SHARE:
            continue
        place = stacks.describe(stacks.users_frame(max(asking, key=lambda each: each.seconds).stack))
        dataset = max(
            datasets,
            key=lambda each: (each.worker_id == row.worker_id, each.job_id == row.job_id, each.started),
        )
        culprit, slowest = Culprit.of_process(process, window), dataset.attributes.get("bottleneck")
        yield Finding(
            **culprit._asdict(),
            key=f"actor {culprit.label} data",
            since=window.ago(SUSTAINED),
            summary=wording.paragraph(
                f"{culprit} holds {wording.resources(held)}, and waits for data {share:.0%} of the time, in {place}.",
                f"The slowest part of dataset {wording.named(dataset)} is {slowest}." if slowest else "",
                dataset.attributes.get("finding"),
            ),
            advice=dataset.attributes.get("advice")
            or "Give the dataset more CPUs, or materialize it before the loop.",
            affected=[dataset.entity_id],
            evidence={
                "cpus": held["CPU"],
                "gpus": held["GPU"],
                "waiting_share": round(share, 2),
                "bottleneck": slowest,
            },
        )
