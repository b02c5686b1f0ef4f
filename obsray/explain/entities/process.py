"""Workers, nodes and jobs: where most chains end."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from obsray.explain import endings, sharing, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section

_NATIVE_CRASH = (
    "Native code crashed, in an extension module or a library that it calls. The worker's last lines on "
    "standard error show the Python call that it was in."
)
_CUT_OFF_ADVICE = "End its threads sooner, make them daemon threads, or raise OBSRAY_EXIT_DEADLINE."
_SIGNALS = {
    **dict.fromkeys(("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"), _NATIVE_CRASH),
    "SIGKILL": "The history does not say who sent SIGKILL, but it was not obsray's memory monitor. "
    "Run `dmesg` on that node to see whether the kernel killed it for lack of memory.",
}


def worker(record: Record, evidence: Evidence) -> Diagnosis:
    details = record.attributes
    title = wording.titled(record)
    death = endings.last_named(evidence.events(record.entity_id), "worker.dead")
    if death is None:
        task = evidence.running_on(record.entity_id)
        doing = f"running {wording.named(task)}" if task else "and idle"
        return Diagnosis(f"{title} is alive, {doing}.", reason="", cause=task, trouble=False)
    used = details.get("memory")
    memory = f"The worker was using {wording.size(used)} of memory when it was last seen." if used else ""
    stderr = endings.text_section("Last lines on standard error", details.get("stderr"))
    if death.reason == "OUT_OF_MEMORY":
        return _out_of_memory(title, details, memory, stderr)
    if death.reason == "TIMEOUT":
        return Diagnosis(wording.sentence(death.message), death.reason, endings.ADVICE["TIMEOUT"])
    if death.reason not in (None, "WORKER_DIED"):
        cut_off = bool(details.get("cut_off"))
        return Diagnosis(
            wording.paragraph(
                f"{title} ended{endings.because(death.reason)}",
                "It was killed while its threads or atexit functions still ran." if cut_off else "",
                endings.inferred(record),
            ),
            advice=_CUT_OFF_ADVICE if cut_off else endings.ADVICE.get(death.reason or "", ""),
            cause=endings.cause_of(death, evidence),
            sections=stderr if cut_off else [],
            trouble=cut_off or death.reason not in endings.INTENDED,
        )
    if signal := details.get("signal"):
        how = f"was killed by {signal}."
        advice = _SIGNALS.get(signal, f"The history does not say who sent {signal}.")
    elif details.get("exit_code") is not None:
        how = f"exited with code {details['exit_code']}."
        advice = (
            "Its own code ended the process, with os._exit or in a native library. Raise an error instead."
        )
    else:
        how = wording.paragraph(
            "died, and the history has no signal or exit code.", wording.sentence(death.message)
        )
        advice = f"`obsray logs --for {wording.short(record.entity_id)}` shows its last output."
    return Diagnosis(wording.paragraph(f"{title} {how}", memory), "WORKER_DIED", advice, sections=stderr)


def _out_of_memory(title: str, details: Mapping[str, Any], memory: str, stderr: list[Section]) -> Diagnosis:
    used, limit = details.get("memory_used"), details.get("memory_limit")
    figures = f", with {wording.size(used)} of {wording.size(limit)} in use" if used and limit else ""
    rows = [
        [each.get("pid"), each.get("label"), wording.size(each["memory"])]
        for each in details.get("largest") or ()
    ]
    return Diagnosis(
        wording.paragraph(f"{title} was killed because its node ran short of memory{figures}.", memory),
        "OUT_OF_MEMORY",
        "Use less memory in each task, or run fewer at once by raising their `memory` or `num_cpus` option. "
        "OBSRAY_MEMORY_THRESHOLD sets how full a node's memory may get before a worker is killed.",
        sections=[Section("Largest processes", ["pid", "label", "memory"], rows), *stderr],
    )


def node(record: Record, evidence: Evidence) -> Diagnosis:
    title, events = wording.titled(record), evidence.events(record.entity_id)
    drain = endings.last_named(events, "node.draining")
    given = drain and drain.attributes.get("drain_reason")
    why_drained = wording.sentence(f"It was drained for this reason: {given}") if given else ""
    sections = [_remaining(record, evidence), _warnings(events)]
    if record.state == "ALIVE":
        total = wording.resources(record.attributes.get("resources"))
        running = sum(task.node_id == record.entity_id for task in evidence.running())
        summary = f"{title} is alive, and runs {wording.count(running, 'task')}. It has {total}."
        return Diagnosis(summary, reason="", sections=sections, trouble=False)
    if record.state == "DRAINING":
        deadline = record.attributes.get("deadline")
        left = (
            f"What still runs there will be stopped in {wording.duration(deadline - evidence.now)}."
            if deadline
            else ""
        )
        advice = (
            "It takes no new work. Actors, and processes that own objects, keep it up until the deadline."
        )
        return Diagnosis(
            wording.paragraph(f"{title} is draining.", why_drained, left), advice=advice, sections=sections
        )
    what, advice = _NODE_ENDINGS.get(record.reason or "", ("", endings.ADVICE.get(record.reason or "", "")))
    if record.attributes.get("head") and record.reason == "PREEMPTED":
        what, advice = (
            "was stopped.",
            "Work that has retries or restarts moved, and used none up. Other work failed. See `obsray why head`.",
        )
    summary = wording.paragraph(
        f"{title} {what}" if what else f"{title} has gone{endings.because(record.reason)}",
        why_drained if drain else wording.sentence(record.message) if record.reason != "SHUTDOWN" else "",
        endings.inferred(record),
    )
    return Diagnosis(summary, advice=advice, sections=sections, trouble=record.reason not in endings.INTENDED)


_NODE_ENDINGS = {
    "DRAINED": ("finished draining, and left in good order.", ""),
    "SHUTDOWN": ("was shut down.", ""),
    "PREEMPTED": (
        "was preempted: its drain reached the deadline with work still on it.",
        "Give drains a longer deadline, or set max_retries and max_restarts so that work moves to another node.",
    ),
    "HEARTBEAT_LOST": (
        "stopped sending heartbeats, and was declared dead.",
        "The history does not say whether the machine, its processes or the network failed. "
        "With max_retries and max_restarts, work moves to another node.",
    ),
    "NODE_DIED": (
        "died.",
        "Look at that machine. With max_retries and max_restarts, work moves to another node.",
    ),
}


def work_left_on(node: Record, evidence: Evidence) -> list[tuple[str, str, str | None]]:
    """The id, entity and label of what a draining node waits for now, or of what its deadline stopped."""
    if node.state != "DRAINING":
        stopped = node.attributes.get("remaining") if node.reason == "PREEMPTED" else None
        return [(each["entity_id"], each["entity"], each.get("label")) for each in stopped or ()]
    here = node.entity_id
    actors = evidence.records("actor", states=["ALIVE"], node_id=here, limit=None)
    hosted = {actor.entity_id for actor in actors}
    tasks = [task for task in evidence.running() if task.node_id == here]
    jobs = evidence.records("job", states=["RUNNING"], node_id=here, limit=None)
    busy = {each.worker_id for each in (*actors, *tasks, *jobs)}
    # An idle worker is stopped at once, unless it owns objects or tasks.
    owners = [
        w
        for w in evidence.records("worker", states=["ALIVE"], node_id=here, limit=None)
        if w.entity_id not in busy
    ]
    tasks = [task for task in tasks if task.attributes.get("actor") not in hosted]
    return [(each.entity_id, each.entity, each.label) for each in (*jobs, *actors, *tasks, *owners)]


def _remaining(node: Record, evidence: Evidence) -> Section:
    title = "Work still on the node" if node.state == "DRAINING" else "Work that the deadline stopped"
    return Section(title, ["id", "entity", "label"], [list(each) for each in work_left_on(node, evidence)])


def _warnings(events: Sequence[Event]) -> Section:
    rows = [[wording.clock(event.time), event.name, event.message] for event in events if event.state is None]
    return Section("Warnings", ["time", "event", "message"], rows[-10:])


def job(record: Record, evidence: Evidence) -> Diagnosis:
    title = wording.titled(record)
    lasted = wording.duration(evidence.lasted(record))
    if (record.open or record.reason == "SHUTDOWN") and (away := disconnection(record, evidence)):
        return _driver_is_away(record, away, evidence)
    if record.state != "FAILED":
        summary = {
            "PENDING": f"{title} has waited {lasted} for its driver to start.",
            "RUNNING": f"{title} has been running for {lasted}.",
            "SUCCEEDED": f"{title} succeeded after {lasted}.",
        }.get(record.state or "", f"{title} was stopped after {lasted}.")
        said = wording.sentence(record.message) if record.state in ("PENDING", "STOPPED") else ""
        advice = "`obsray why` shows what waits or has failed, and `obsray timeline` where the time went."
        summary = wording.paragraph(summary, said, sharing.terms_of(record))
        held_up = sharing.held_up(summary, [record.entity_id], evidence) if record.open else None
        return held_up or Diagnosis(summary, advice=advice, trouble=False)
    traceback = record.attributes.get("traceback") or ""
    sections = endings.text_section("Traceback", traceback)
    if record.reason == "EXCEPTION" or traceback:
        failed = evidence.failed_during(record)
        cause = endings.quoted_failure(f"{record.message}\n{traceback}", failed)
        advice = "" if cause else "The error came from the driver's own code. The traceback shows where."
        summary = wording.paragraph(
            f"{title} failed after {lasted}: its driver raised an exception.",
            wording.sentence(record.message),
        )
        return Diagnosis(summary, advice=advice, cause=cause, sections=sections)
    ending = endings.last_named(evidence.events(record.entity_id), "job.failed")
    cause = endings.cause_of(ending, evidence) if ending and record.reason != "DRIVER_DIED" else None
    advice = endings.ADVICE.get(record.reason or "", "")
    if record.reason == "DRIVER_DIED" and disconnection(record, evidence):
        summary = f"{title} failed after {lasted}: it lost its remote driver."
        advice = (
            "The history does not say whether the driver ended, its machine slept or the network failed. To outlast "
            "longer breaks, raise OBSRAY_RECONNECT_TIMEOUT on that machine, or use `obsray job submit`."
        )
        return Diagnosis(wording.paragraph(summary, wording.sentence(record.message)), advice=advice)
    if record.reason == "DRIVER_DIED":
        advice = (
            "obsray did not start the driver, so it has no signal or exit code. Look at whatever started it."
        )
    summary = wording.paragraph(
        f"{title} failed after {lasted}"
        + (": its driver died." if record.reason == "DRIVER_DIED" else endings.because(record.reason)),
        wording.sentence(record.message),
        endings.inferred(record),
    )
    return Diagnosis(summary, advice=advice, cause=cause)


def disconnection(job: Record, evidence: Evidence) -> Event | None:
    """The break in a remote driver's connection that it has not come back from."""
    if "remote_host" not in job.attributes:
        return None
    changes = [e for e in evidence.events(job.entity_id) if e.name in ("job.disconnected", "job.reconnected")]
    last = max(changes, key=lambda event: event.cursor, default=None)
    return last if last and last.name == "job.disconnected" else None


def _driver_is_away(job: Record, away: Event, evidence: Evidence) -> Diagnosis:
    title, lasted = wording.titled(job), wording.duration((job.ended or evidence.now) - away.time)
    summary = (
        f"{title} has been without its remote driver for {lasted}: {away.message}. "
        f"Its work goes on. The job ends after {away.attributes['timeout']:g} s of silence."
    )
    if not job.open:
        summary = f"{title} had been without its remote driver for {lasted} when the cluster was shut down."
    advice = "A remote driver reconnects by itself. Check that it still runs, and that it can reach the head's port."
    return Diagnosis(summary, "DRIVER_DISCONNECTED", advice)


def attention(evidence: Evidence) -> Iterable[Record]:
    jobs = evidence.records("job", states=["RUNNING"])
    return [
        *evidence.records("node", states=["DRAINING"]),
        *(job for job in jobs if disconnection(job, evidence)),
    ]


EXPLAINERS = {"worker": worker, "node": node, "job": job}
