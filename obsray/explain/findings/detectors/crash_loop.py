"""CRASH_LOOP: an actor, or the worker of one task, that dies again and again."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from obsray.explain import wording
from obsray.explain.evidence import Event
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Window
from obsray.explain.model import Finding
from obsray.explain.wording import SECOND

LEAST_CRASHES = 3
SPAN = 600
_CRASHES = ("WORKER_DIED", "OUT_OF_MEMORY")
_MOST_READ = 500


def still_looping(times: Sequence[int], now: int) -> bool:
    """Whether there were enough crashes, and the next is not long overdue."""
    last = times[-LEAST_CRASHES:]
    longest_gap = max((after - before for before, after in itertools.pairwise(last)), default=0)
    return len(last) == LEAST_CRASHES and now - last[-1] < max(2 * longest_gap, SUSTAINED * SECOND * 3 // 4)


def exit_of(death: Event, window: Window) -> str:
    """How a process ended, with the last line that it wrote to standard error."""
    worker = window.evidence.event(death.caused_by)
    lines = str((worker.attributes.get("stderr") if worker else None) or "").strip().splitlines()
    last_words = f"Its last output was: {wording.first_line(lines[-1], 200)}" if lines else ""
    return wording.paragraph(wording.sentence(death.message), last_words)


def _in_a_row(deaths: list[Event], window: Window) -> list[Event]:
    """The deaths of one entity, or else of actors that were each made to replace the one before."""
    same = collections.Counter(death.entity_id for death in deaths).most_common(1)[0]
    if same[1] >= LEAST_CRASHES or deaths[0].entity == "task":
        return [death for death in deaths if death.entity_id == same[0]]
    actors, chain = window.evidence.several([death.entity_id or "" for death in deaths]), deaths[:1]
    for death in deaths[1:]:
        if (actor := actors.get(death.entity_id or "")) and actor.started > chain[-1].time:
            chain.append(death)
    return chain


def find(window: Window) -> Iterator[Finding]:
    groups = collections.defaultdict(list)
    names = ["actor.restarting", "actor.dead", "task.failed"]
    for death in window.events(names, SPAN, reason=_CRASHES, limit=_MOST_READ):
        if death.entity == "actor" or not death.attributes.get("actor"):
            groups[death.entity, death.job_id, death.label].append(death)
    for all_deaths in (group for group in groups.values() if len(group) >= LEAST_CRASHES):
        deaths = _in_a_row(all_deaths, window)
        last = deaths[-1]
        if not still_looping([death.time for death in deaths], window.now):
            continue
        # A task that has finished after all, or has failed for good, is in no loop.
        if last.entity == "task" and not (
            (task := window.evidence.record(last.entity_id or "")) and task.open
        ):
            continue
        verb = "has lost its worker" if last.entity == "task" else "has crashed"
        memory = last.reason == "OUT_OF_MEMORY"
        yield Finding(
            **Culprit.of(last)._asdict(),
            key=f"{last.entity} {last.label}",
            severity="error",
            since=deaths[0].time,
            summary=f"{wording.titled(last)} {verb} {len(deaths)} times in "
            f"{wording.duration(last.time - deaths[0].time)}. "
            f"The last exit was this: {exit_of(last, window)}",
            advice=(
                "Make it use less memory, or give it a larger node."
                if memory
                else "Restarting does not cure it. Fix what ends the process."
            )
            + f" `obsray logs --for {wording.short(last.entity_id or '')}` shows its output.",
            affected=list(dict.fromkeys(death.entity_id or "" for death in reversed(all_deaths))),
            evidence={"crashes": len(deaths), "reason": last.reason, "exit": last.message},
        )


DETECTORS = [Detector("CRASH_LOOP", "crash loops", find, "worker")]
