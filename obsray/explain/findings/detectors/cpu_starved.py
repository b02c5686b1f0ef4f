"""CPU_STARVED: work that wants more CPUs than it has.

It is judged by *demand*: how many threads were running or ready to run, on average. Other programs on the machine
change how much of that demand is met, but not the demand, so a busy machine alone opens no finding.
"""

import collections
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Window, where
from obsray.explain.model import Finding, Remark
from obsray.explain.profiles.usage import Process

_SPARE_THREADS = 1.5
"""obsray's own threads also wait for a CPU on a busy machine."""
_ALWAYS_READY = 0.85
_CROWDED, _OVERSOLD, _THROTTLED = 1.9, 2.9, 0.25


def _demand(process: Process) -> float:
    """The median, so that a burst does not count."""
    rates = sorted(
        (row.cpu_seconds + (row.runnable_seconds or 0)) / row.seconds for row in process.rows if row.seconds
    )
    return rates[len(rates) // 2] if rates else 0.0


def _reserved(process: Process) -> float:
    return max(row.cpus_reserved for row in process.rows)


def _finding(
    process: Process, window: Window, key: str, summary: str, advice: str, **evidence: float
) -> Finding:
    culprit = Culprit.of_process(process, window)
    busy = where(window.spent(SUSTAINED, "worker_id", [process.last.worker_id or ""]))
    return Finding(
        **culprit._asdict(),
        key=f"{key} {culprit.label}",
        since=window.ago(SUSTAINED),
        advice=advice,
        summary=wording.paragraph(f"{culprit} {summary}", busy and f"Its time goes {busy}."),
        evidence={name: round(figure, 2) for name, figure in evidence.items()},
    )


def _too_many_threads(busy: list[Process], window: Window) -> Iterator[Finding]:
    for process in busy:
        demand, reserved, lacking = (
            _demand(process),
            _reserved(process),
            process.rate("runnable_seconds") or 0,
        )
        if demand < max(1.5 * reserved, max(reserved, 1) + _SPARE_THREADS) or lacking < 0.5:
            continue
        kind = "threads and child processes" if process.last.children else "threads"
        others = {each.last.label for each in busy if each.last.label != process.last.label} - {None}
        summary = wording.paragraph(
            f"keeps {demand:.0f} {kind} busy, but has num_cpus={reserved:g}. On average {lacking:.1f} of them "
            "wait for a CPU.",
            f"They take CPU time from {wording.listing(sorted(map(str, others)))}." if others else "",
        )
        advice = "Raise its num_cpus, or start fewer threads: see OMP_NUM_THREADS, torch.set_num_threads and n_jobs."
        yield _finding(
            process,
            window,
            "threads",
            summary,
            advice,
            threads=demand,
            num_cpus=reserved,
            waiting_threads=lacking,
        )


def _too_many_processes(busy: list[Process], node_id: str, window: Window) -> Iterator[Finding]:
    """Each has one busy thread, and the node has too few CPUs for them all."""
    offered = window.level("obsray_resources", node_id=node_id, resource="CPU", state="total")
    usable = window.level("obsray_node_cpus", node_id=node_id)
    label, number = collections.Counter(process.last.label for process in busy).most_common(1)[0]
    first = next(process for process in busy if process.last.label == label)
    node, reserved = f"node {wording.short(node_id)}", sum(map(_reserved, busy))
    used, throttled = (
        sum(each.rate("cpu_seconds") or 0 for each in busy),
        first.rate("throttled_seconds") or 0,
    )
    if used > 0.7 * len(busy):
        return
    crowd = (
        f"is one of {len(busy)} busy processes on {node}, {number} of them {label}. They get {used:.1f} CPUs."
    )
    figures = {"processes": len(busy), "cpus_used": used, "cpus_reserved": reserved, "cpus_usable": usable}
    if (
        throttled >= _THROTTLED
        and (used > 0.6 * usable or throttled > 2 * _THROTTLED)
        and len(busy) >= usable
    ):
        summary = f"is held back by a cgroup's CPU limit for {min(throttled, 1):.0%} of the time. It {crowd}"
        advice = "Raise the container's CPU limit, or start the node with a num_cpus that is within it."
        yield _finding(first, window, "limit", summary, advice, throttled=throttled, **figures)
    elif len(busy) >= max(_CROWDED * max(offered, reserved, usable), 3) and reserved <= len(busy) / 2:
        summary = (
            f"{crowd} They have reserved only {reserved:g}, so more of them run than there are CPUs for."
        )
        yield _finding(
            first, window, "crowd", summary, "Give each of them num_cpus=1, or run fewer.", **figures
        )
    elif usable and len(busy) >= _OVERSOLD * usable:
        summary = f"{crowd} The node offers {offered:g} CPUs, but its machine has {usable:g}."
        advice = f"Start the node with num_cpus={usable:g}, or use a larger machine."
        yield _finding(first, window, "oversold", summary, advice, **figures)


def find(window: Window) -> Iterator[Finding | Remark]:
    by_node = collections.defaultdict(list)
    for process in sorted(window.processes, key=_demand, reverse=True):
        if (
            process.last.role != "driver"
            and _demand(process) >= _ALWAYS_READY
            and window.has_watched(process)
        ):
            by_node[process.node_id].append(process)
    for node_id, busy in by_node.items():
        found = list(_too_many_threads(busy, window)) or list(_too_many_processes(busy, node_id, window))
        yield from found
        got = sum(each.rate("cpu_seconds") or 0 for each in busy) / sum(map(_demand, busy))
        if not found and got < 0.6:
            yield Remark(
                f"Work on node {wording.short(node_id)} gets {got:.0%} of the CPU time that it could use. "
                "Its machine is busy with other programs, or has fewer CPUs than the node offers."
            )


DETECTORS = [Detector("CPU_STARVED", "lack of CPU", find, needs="usage")]
