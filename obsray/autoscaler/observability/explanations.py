"""What the autoscaler is doing, and what that means for work that waits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from obsray.explain import endings, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Note, Section

_ADVICE = {
    "MAX_WORKERS": "Raise max_workers in the cluster file and run `obsray up` again, or wait.",
    "NO_NODE_TYPE": "Add a large enough node type to the cluster file, or ask for less.",
    "GPU_NODES_ONLY": "Add a node type without GPUs to the cluster file, or wait for running work to end.",
    "BACKING_OFF": "Fix what makes the launches fail. `obsray why autoscaler` lists the failures.",
    "UPSCALING_SPEED": "Wait for the launching nodes, or raise upscaling_speed.",
}
_WAIT = "Wait for the new node to join. `obsray why autoscaler` shows the autoscaler's decisions."


def autoscaler(record: Record, evidence: Evidence) -> Diagnosis:
    events = evidence.events(record.entity_id)
    launching, blocked = _launching(events), _blocked(evidence)
    failing = _failing(events)
    rows = [
        [wording.clock(e.time), e.name.partition(".")[2], wording.first_line(e.message)] for e in events[-20:]
    ]
    sections = [Section("Latest decisions", ["time", "event", "message"], rows)]
    if record.ended is not None:
        return Diagnosis("The autoscaler ended with its cluster.", sections=sections, trouble=False)
    serious = [entry for entry in blocked if entry["reason"] not in ("UPSCALING_SPEED", "GPU_NODES_ONLY")]
    summary = wording.paragraph(
        f"The autoscaler may run up to {wording.count(record.attributes.get('max_workers', 0), 'worker node')}.",
        _launching_sentence(launching, events, evidence.now),
        *(
            wording.sentence(
                f"It adds no node for work that needs {wording.resources(entry['resources'])}: {entry['why']}"
            )
            for entry in blocked[:3]
        ),
        wording.sentence(f"Its last attempt failed: {failing.message}") if failing and not serious else "",
        "" if launching or blocked or failing else "No work is waiting for a new node.",
    )
    reason = serious[0]["reason"] if serious else (failing and failing.reason) or ""
    sections += endings.text_section("Last failure", failing.message if failing else None)
    return Diagnosis(
        summary, reason, _ADVICE.get(reason, ""), sections=sections, trouble=bool(serious or failing)
    )


def on_placement(wait: Event, evidence: Evidence) -> Note | None:
    running = evidence.records("autoscaler")
    if not running:
        return None
    asked = wait.attributes.get("resources") or {}
    group = wait.entity_id if wait.entity == "placement_group" else None
    if wait.attributes.get("placement_group") and not group:
        return None
    events = evidence.events(running[-1].entity_id)
    launching = {
        machine: event
        for machine, event in _launching(events).items()
        if any(_is(demand, asked, group) for demand in event.attributes["demand"])
        or (
            not group
            and all(event.attributes["node_resources"].get(name, 0) >= n for name, n in asked.items())
        )
    }
    sentence = _launching_sentence(launching, events, evidence.now)
    if entry := next((entry for entry in _blocked(evidence) if _is(entry, asked, group)), None):
        adds = "no further node" if launching else "no node"
        why_not = wording.sentence(f"The autoscaler adds {adds} for it: {entry['why']}")
        return Note(wording.paragraph(sentence, why_not), _ADVICE[entry["reason"]])
    if not launching and (failing := _failing(events)):
        return Note(
            wording.sentence(f"The autoscaler's last attempt failed: {failing.message}"),
            _ADVICE["BACKING_OFF"],
        )
    return Note(sentence, _WAIT) if launching else None


def may_add_nodes(evidence: Evidence) -> bool | None:
    """True unless the autoscaler's last decision was that it can add nothing."""
    decisions = evidence.events(name="autoscaler.*", limit=1) if evidence.has("autoscaler.") else []
    return decisions[-1].name != "autoscaler.blocked" if decisions else None


def attention(evidence: Evidence) -> Iterable[Record]:
    running = evidence.records("autoscaler", states=["RUNNING"])
    return [record for record in running if autoscaler(record, evidence).trouble]


def _is(demand: Mapping[str, Any], asked: Mapping[str, float], group: str | None) -> bool:
    if group or demand["source"] != "work":
        return group is not None and demand.get("entity_id") == group
    # An ordinary actor takes nothing, but needs a node with a CPU.
    return demand["resources"] in ({name: n for name, n in asked.items() if n}, {"CPU": 1, **asked})


def _launching(events: Sequence[Event]) -> dict[str, Event]:
    """Machines that have neither joined nor failed, each with the decision that launched it."""
    machines: dict[str, Event] = {}
    for event in events:
        if event.name == "autoscaler.scaled_up":
            machines |= dict.fromkeys(event.attributes["machines"], event)
        elif event.name == "autoscaler.running" and not event.attributes.get("reread"):
            machines.clear()
        elif event.name != "autoscaler.launch_waiting":
            machines.pop(event.attributes.get("machine", ""), None)
    return machines


def _launching_sentence(launching: Mapping[str, Event], events: Sequence[Event], now: int) -> str:
    if not launching:
        return ""
    kinds = wording.listing(sorted({event.attributes["node_type"] for event in launching.values()}))
    age = wording.duration(now - min(event.time for event in launching.values()))
    subject = (
        f"A node of type {kinds} has"
        if len(launching) == 1
        else f"{len(launching)} nodes of type {kinds} have"
    )
    held = [
        e for e in events if e.name == "autoscaler.launch_waiting" and e.attributes["machine"] in launching
    ]
    cause = wording.sentence(f"A machine has not started: {held[-1].attributes['cause']}") if held else ""
    return wording.paragraph(f"{subject} been launching for {'up to ' * (len(launching) > 1)}{age}.", cause)


def _blocked(evidence: Evidence) -> list[Mapping[str, Any]]:
    latest = evidence.events(name="autoscaler.*blocked", limit=1)
    return list(latest[-1].attributes.get("demand") or ()) if latest else []


def _failing(events: Sequence[Event]) -> Event | None:
    """The last failure, unless something has gone well since."""
    for event in reversed(events):
        if event.name in (
            "autoscaler.launch_failed",
            "autoscaler.provider_failed",
            "autoscaler.file_rejected",
        ):
            return event
        if event.name in ("autoscaler.node_joined", "autoscaler.running"):
            return None
    return None


EXPLAINERS = {"autoscaler": autoscaler}
