"""IDLE_RESERVATION: GPUs that are held and unused, or CPUs that are while other work waits for them."""

from collections.abc import Iterator, Mapping

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Waiter, Window, where
from obsray.explain.model import Finding
from obsray.explain.profiles import stacks
from obsray.explain.profiles.usage import Process

IDLE = 0.05
"""Of a CPU, or of a GPU's time."""


def _wants(waiter: Waiter, held: Mapping[str, float], node_id: str | None) -> bool:
    asked = waiter.wait.attributes
    objection = (asked.get("nodes") or {}).get(node_id, "busy")
    return objection.endswith("busy") and any(
        amount
        and name in (asked.get("resources") or {})
        and (objection == "busy" or name in objection.split())
        for name, amount in held.items()
    )


def _waiting(waiter: Waiter | None, window: Window) -> str:
    if waiter is None:
        return ""
    who = (
        f"Task {wording.named(waiter.record)}"
        if waiter.record.entity == "queue"
        else wording.titled(waiter.record)
    )
    asked = wording.resources(waiter.wait.attributes.get("resources"))
    return f"{who} has waited {wording.duration(window.now - waiter.since)} for {asked}."


def _unused(process: Process) -> dict[str, float]:
    """The CPUs and GPUs that it has held all through its rows, and hardly used."""
    rows = process.rows
    is_quiet = (process.rate("cpu_seconds") or 0) + (process.rate("runnable_seconds") or 0) / 10 < IDLE
    has_calls = any(row.calls for row in rows[1:])
    gpu_use = [row.gpu_utilization for row in rows if row.gpu_utilization is not None]
    gpu_is_idle = max(gpu_use) < IDLE if gpu_use else is_quiet and not has_calls
    return {
        "CPU": min(row.cpus_reserved for row in rows) if is_quiet and not has_calls else 0,
        "GPU": min(row.gpus_reserved for row in rows) if gpu_is_idle else 0,
    }


def _processes(window: Window) -> Iterator[Finding]:
    for process in window.processes:
        unused = _unused(process)
        if not (unused["GPU"] or (unused["CPU"] and window.waiters)) or not window.has_watched(process):
            continue
        culprit = Culprit.of_process(process, window)
        record = window.evidence.record(culprit.entity_id)
        if (
            record is None
            or record.state not in ("ALIVE", "RUNNING")
            or record.transitions[-1].time > window.ago(SUSTAINED - 2)
        ):
            continue
        group = record.attributes.get("placement_group")
        rivals = (each for each in window.waiters if each.wait.attributes.get("placement_group") == group)
        waiter = next((each for each in rivals if _wants(each, unused, process.node_id)), None)
        if waiter is None and not unused["GPU"]:
            continue
        worker_id = process.last.worker_id or ""
        spent = window.spent(SUSTAINED, "worker_id", [worker_id]) if process.last.running else []
        # Such a call has a cause of its own, which `why` gives: a stall, or the work that it waits for.
        is_stuck = any(each.worker_id == worker_id and each.task_id for each in window.stuck_threads)
        if not unused["GPU"] and (is_stuck or any(stacks.ends_in_obsray(each.stack) for each in spent)):
            continue
        busy = where(spent)
        doing = busy and f"Its time goes {busy}." if process.last.running else "It gets no calls."
        yield Finding(
            **culprit._asdict(),
            key=f"{culprit.entity} {culprit.label}",
            since=window.ago(SUSTAINED),
            summary=wording.paragraph(
                f"{culprit} holds {wording.resources(unused)}, unused for {SUSTAINED} s or more.",
                doing,
                _waiting(waiter, window),
            ),
            advice="Give it a lower num_cpus or num_gpus, or do the waiting in a task that holds none."
            if process.last.running
            else "Kill the actor when it is done, or give it a lower num_cpus or num_gpus.",
            affected=[waiter.record.entity_id] if waiter else [],
            evidence={
                "cpus": unused["CPU"],
                "gpus": unused["GPU"],
                "cpus_used": round(process.rate("cpu_seconds") or 0, 3),
            },
        )


def _empty_groups(window: Window) -> Iterator[Finding]:
    """A placement group in which nothing runs."""
    evidence = window.evidence
    holds_gpus = any(point.level for point in window.levels("obsray_resources", resource="GPU", state="used"))
    groups = window.records("placement_group", "CREATED") if window.waiters or holds_gpus else []
    if not (groups := [group for group in groups if group.transitions[-1].time <= window.ago(SUSTAINED)]):
        return
    starts = window.events("task.submitted", SUSTAINED, limit=1000)
    working = {
        key for each in window.processes for row in each.rows for key in (row.actor_id, row.task_id) if key
    }
    details = [each.attributes for each in starts] + [
        each.attributes for each in evidence.several(working).values()
    ]
    used = {each.get("placement_group") for each in details}
    for group in (group for group in groups if group.entity_id not in used):
        bundles = list(
            zip(
                group.attributes.get("bundle_nodes") or (),
                group.attributes.get("bundles") or (),
                strict=False,
            )
        )
        held = {name: sum(bundle.get(name, 0) for _, bundle in bundles) for name in ("CPU", "GPU")}
        waiter = next(
            (w for w in window.waiters for node_id, bundle in bundles if _wants(w, bundle, node_id)), None
        )
        if (waiter and any(held.values())) or held["GPU"]:
            yield Finding(
                **Culprit.of(group)._replace(node_id=None)._asdict(),
                key=f"group {group.label}",
                since=window.ago(SUSTAINED),
                summary=wording.paragraph(
                    f"{wording.titled(group)} holds {wording.resources(held)}, and nothing runs in it.",
                    _waiting(waiter, window),
                ),
                advice="Call remove_placement_group when its work is done, or run the waiting work inside it.",
                affected=[waiter.record.entity_id] if waiter else [],
                evidence={"cpus": held["CPU"], "gpus": held["GPU"]},
            )


DETECTORS = [
    Detector("IDLE_RESERVATION", "unused reservations", _processes, needs="usage"),
    Detector("IDLE_RESERVATION", "unused reservations", _empty_groups, "placement_group"),
]
