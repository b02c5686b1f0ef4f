"""STALLED: a call that waits in one place, and that nothing wakes.

The sampler says how long a thread has not run at all. A sleep does not count, since it ends by itself, and
neither does a wait inside obsray, which `why` follows to its cause.
"""

from collections.abc import Iterator

import pyarrow.compute as pc

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Thread, Window, where
from obsray.explain.model import Finding, Remark
from obsray.explain.profiles import stacks
from obsray.explain.profiles.usage import Process
from obsray.explain.wording import SECOND
from obsray.history.store.selection import one_of
from obsray.telemetry.profiling.frames import OWN, PYTHON, USER

_BUSY_CORES = 0.05
_LONGEST_PAUSE = 24 * 3600
_WAITS_FOR_THREADS = ("threading.py", "concurrent/", "queue.py", "multiprocessing/pool.py")
_KEEPS_A_DRIVER_ALIVE = ("selectors.py", "subprocess.py", "multiprocessing/")


def _is_work(thread: Thread) -> bool:
    """Code that obsray has called, unlike a driver or a thread that the user started to wait for ever."""
    origins = [frame.origin for frame in thread.stack if frame.origin != PYTHON]
    if not origins or origins[-1] == OWN:
        return False
    if thread.task_id and thread.thread == "event loop":
        return True
    return origins[0] == OWN and bool(thread.task_id or (thread.actor_id and USER in origins))


def _others_work_for_it(thread: Thread, process: Process, window: Window) -> bool:
    """Child processes, a GPU or other threads may be doing what it waits for."""
    lately = Process(
        process.node_id,
        [row for row in process.rows if row.time > window.ago(SUSTAINED / 2)] or [process.last],
    )
    if any(row.gpu_utilization for row in lately.rows):
        return True
    on_threads = _ends_in(thread, _WAITS_FOR_THREADS)
    on_threads |= thread.thread == "event loop" and thread.stack[-1].origin == USER
    is_alone = process.last.task_id is not None and process.last.task_id == thread.task_id
    if (is_alone or process.last.children) and (lately.rate("cpu_seconds") or 0) > _BUSY_CORES:
        return True
    return on_threads and any(
        not other.stuck_seconds
        and other.time > thread.time - 3 * SECOND
        and other.thread != thread.thread
        and other.task_id in (None, thread.task_id)
        and not stacks.ends_in_obsray(other.stack)
        and other.thread != "MainThread"
        for other in window.threads([thread.worker_id])
    )


def find(window: Window) -> Iterator[Finding | Remark]:
    processes = {process.last.worker_id: process for process in window.processes}
    stuck = [each for each in window.stuck_threads if _is_work(each)]
    records = window.evidence.several({key for each in stuck for key in (each.task_id, each.actor_id) if key})
    stalled = set()
    for thread in sorted(stuck, key=lambda each: -each.stuck_seconds):
        record, process = (
            records.get(thread.task_id or thread.actor_id or ""),
            processes.get(thread.worker_id),
        )
        if not (record and record.open and process) or (thread.task_id and record.attempt != thread.attempt):
            continue
        if _others_work_for_it(thread, process, window):
            continue
        stalled.add(thread.worker_id)
        if thread.stuck_seconds < SUSTAINED:
            waited = wording.duration(thread.stuck_seconds * SECOND)
            yield Remark(
                f"{wording.titled(record)} has waited {waited} in {thread.place}, too short a time to judge."
            )
            continue
        yield _stall(Culprit.of(record)._replace(node_id=thread.node_id), thread, process, window)
    yield from _long_waits([each for each in window.processes if each.last.worker_id not in stalled], window)


def _stall(culprit: Culprit, thread: Thread, process: Process, window: Window) -> Finding:
    innermost = stacks.describe(stacks.folded(thread.stack)[-1])
    inside = "" if innermost == thread.place else f", inside {innermost}"
    helper = _stuck_helper(thread, window)
    is_driver = culprit.entity == "job"
    return Finding(
        **culprit._asdict(),
        key=f"{culprit.label} {thread.place}",
        since=thread.time - int(thread.stuck_seconds * SECOND),
        summary=wording.paragraph(
            f"{culprit} is stuck in {thread.place}{inside}. It has waited there for "
            f"{wording.duration(thread.stuck_seconds * SECOND)} without running once.",
            f"Its thread {helper.thread} is stuck in {helper.place}." if helper else "",
        ),
        advice=wording.paragraph(
            "Check what that line waits for, such as a peer, a lock or a pipe, and give the wait a time-out.",
            "" if is_driver else f"`obsray stack {wording.short(culprit.entity_id)}` shows its whole stack.",
        ),
        affected=[key for key in (thread.actor_id, thread.worker_id) if key],
        evidence={
            "frame": thread.place,
            "stuck_seconds": round(thread.stuck_seconds),
            "pid": process.last.pid,
        },
    )


def _ends_in(thread: Thread, files: tuple[str, ...]) -> bool:
    return thread.stack[-1].origin == PYTHON and thread.stack[-1].file.startswith(files)


def _stuck_helper(thread: Thread, window: Window) -> Thread | None:
    """If it waits for other threads, one of them that is stuck on something else."""
    if not _ends_in(thread, _WAITS_FOR_THREADS):
        return None
    for other in window.stuck_threads:
        is_beside = other.worker_id == thread.worker_id and other.task_id == thread.task_id
        if is_beside and _is_users_wait(other) and not _ends_in(other, _WAITS_FOR_THREADS):
            return other
    return None


def _is_users_wait(thread: Thread) -> bool:
    return any(frame.origin == USER for frame in thread.stack) and not stacks.ends_in_obsray(thread.stack)


def _hangs(thread: Thread, process: Process, window: Window) -> bool:
    """Of a driver's main thread. Many wait for ever on purpose: on an event, a server or a child process."""
    if not _is_users_wait(thread) or _others_work_for_it(thread, process, window):
        return False
    if _ends_in(thread, _WAITS_FOR_THREADS):
        for_pool = any(
            frame.origin == PYTHON and frame.file.startswith("concurrent/") for frame in thread.stack
        )
        return for_pool and _stuck_helper(thread, window) is not None
    return not _ends_in(thread, _KEEPS_A_DRIVER_ALIVE)


def _drivers(window: Window) -> Iterator[Finding | Remark]:
    drivers = {each.last.worker_id: each for each in window.processes if each.last.role == "driver"}
    for thread in window.stuck_threads:
        process = drivers.get(thread.worker_id)
        if not process or thread.thread != "MainThread" or thread.stuck_seconds < SUSTAINED:
            continue
        driver = Culprit.of_process(process, window)
        if _hangs(thread, process, window):
            yield _stall(driver, thread, process, window)
        elif thread.stack and not stacks.ends_in_obsray(thread.stack):
            waited = wording.duration(thread.stuck_seconds * SECOND)
            yield Remark(f"{driver} has waited {waited} in {thread.place}, which may be intended.")


def _paused(window: Window) -> Iterator[Finding]:
    """A process that has stopped as a whole, with its sampler. Its last stack says where."""
    for process in window.processes:
        row = process.last
        is_same = row.task_id and all(each.task_id == row.task_id for each in process.rows)
        if not is_same or process.rate("cpu_seconds") or not window.has_watched(process):
            continue
        seen = window.rows("samples", _LONGEST_PAUSE, ["time"], one_of("worker_id", [row.worker_id or ""]))
        if not len(seen) or (last := pc.max(seen["time"]).as_py()) > window.ago(SUSTAINED):
            continue
        culprit = Culprit.of_process(process, window)
        before = where(window.spent((window.now - last) / SECOND + 1, "task_id", [row.task_id or ""]))
        yield Finding(
            **culprit._asdict(),
            key=f"{culprit.label} paused",
            since=last,
            summary=wording.paragraph(
                f"{culprit} has not run for {wording.duration(window.now - last)}, and neither has any other "
                f"thread of process {row.pid}.",
                before and f"Just before, its time went {before}.",
            ),
            advice=f"The process has been paused, by a signal or a debugger. On its node, `kill -CONT {row.pid}` "
            "lets it go on.",
            affected=[key for key in (row.actor_id, row.worker_id) if key],
            evidence={"stuck_seconds": (window.now - last) // SECOND, "pid": row.pid},
        )


def _long_waits(processes: list[Process], window: Window) -> Iterator[Remark]:
    """A call that sleeps or polls may be doing just what it should."""
    waiting = {
        process.last.label: process
        for process in processes
        if process.last.task_id and all(row.task_id == process.last.task_id for row in process.rows)
        and window.has_watched(process) and (process.rate("cpu_seconds") or 0) < _BUSY_CORES
    }  # fmt: skip
    for process in list(waiting.values())[:3]:
        spent = window.spent(SUSTAINED, "task_id", [process.last.task_id or ""])
        if spent and not stacks.ends_in_obsray(max(spent, key=lambda each: each.seconds).stack):
            yield Remark(
                f"{Culprit.of_process(process, window)} has hardly run lately, which may be intended: {where(spent)}."
            )


DETECTORS = [
    Detector("STALLED", "stalled calls", find, "task", needs="samples"),
    Detector("STALLED", "stalled calls", _drivers, "job", needs="samples"),
    Detector("STALLED", "stalled calls", _paused, "task", needs="usage"),
]
