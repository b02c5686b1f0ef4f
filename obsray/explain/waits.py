"""Puts a wait into words, whether it is a task's, a queue's, an actor's or a placement group's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from obsray.explain import deadlock, endings, hooks, sharing, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.holders import from_history
from obsray.explain.model import Diagnosis, Link, Section

_READY = ("FINISHED", "CREATED")
"""A placement group's `ready()` is a result too."""
_MORE_CALLS = "Raise the actor's max_concurrency, or use more actors."
_NEED_THE_HEAD = ("ACTOR_NOT_READY", "PLACEMENT_GROUP", "RUNTIME_ENV")
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def in_deadlock(record: Record, evidence: Evidence) -> Diagnosis | None:
    cycle = evidence.once(deadlock.Deadlocks).cycle_through(record.entity_id)
    if not cycle:
        return None
    rest = [Link.to(step.wait.record, "DEADLOCK", str(step)) for step in cycle[1:]]
    summary = f"This is a deadlock: a cycle of {wording.count(len(cycle), 'wait')} can never end. {cycle[0]}"
    return Diagnosis(summary, "DEADLOCK", deadlock.advice(cycle), through=rest)


def lacking(task_ids: Sequence[str], evidence: Evidence) -> list[Record]:
    """Those that have not finished, the one that is most worth following first."""
    stuck = evidence.once(deadlock.Deadlocks).stuck
    found = evidence.several(task_ids)
    unfinished = [found[key] for key in task_ids if key in found and found[key].state not in _READY]
    return sorted(unfinished, key=lambda task: (task.entity_id not in stuck, task.state == "RUNNING"))


def for_results(opening: str, tasks: Sequence[Record]) -> Diagnosis:
    """A wait for other tasks. `opening` ends in `for`."""
    if len(tasks) == 1:
        return Diagnosis(f"{opening} the result of {wording.named(tasks[0])}.", "DEPENDENCY", cause=tasks[0])
    rows = [[task.entity_id, task.label, task.state] for task in tasks]
    return Diagnosis(
        f"{opening} the results of {wording.listing(map(wording.named, tasks), 3)}.",
        "DEPENDENCY",
        cause=tasks[0],
        sections=[Section("Results that it still needs", ["task", "label", "state"], rows)],
    )


def for_owners(opening: str, wait: Event) -> Diagnosis | None:
    """A wait for a value that no unfinished task makes, and that another process owns."""
    if not (owners := [wording.short(owner) for owner in wait.attributes.get("owners") or ()]):
        return None
    return Diagnosis(
        f"{opening} a value that process {' or '.join(owners[:3])} owns and has not handed over. "
        "The history shows no unfinished task that produces it.",
        "DEPENDENCY",
        advice="That process cannot answer while it is paused, unreachable, or in code that holds the GIL. "
        f"`obsray stack {owners[0]}` shows what it is doing.",
    )


def for_actor(opening: str, actor: Record, evidence: Evidence, known_busy: bool = False) -> Diagnosis | None:
    """Why calls of this actor do not start, if its state tells."""
    name = wording.named(actor)
    if actor.state == "DEAD":
        return Diagnosis(f"{opening} actor {name}, which has died.", "ACTOR_DIED", cause=actor)
    if actor.state != "ALIVE":
        verb = "restart" if actor.state == "RESTARTING" else "start"
        return Diagnosis(f"{opening} actor {name} to {verb}.", "ACTOR_NOT_READY", cause=actor)
    busy = calls_of(actor, evidence)
    slots = actor.attributes.get("max_concurrency", 1)
    full = deadlock.is_full(actor, [call.entity_id for call in busy], evidence.blocked())
    if not busy or not (known_busy or full):
        return None
    advice = f"The actor runs {wording.count(slots, 'call')} at a time. {_MORE_CALLS}"
    if evidence.live:
        advice += f" `obsray stack {wording.short(busy[0].entity_id)}` shows what it is doing."
    blocked = [call for call in busy if call.entity_id in evidence.blocked()]
    summary = f"{opening} actor {name}, which is busy with {wording.listing(map(wording.named, busy), 3)}."
    return Diagnosis(summary, "ACTOR_BUSY", "" if blocked else advice, cause=(blocked or busy)[0])


def calls_of(actor: Record, evidence: Evidence) -> list[Record]:
    return [task for task in evidence.running() if task.attributes.get("actor") == actor.entity_id]


def as_recorded(opening: str, wait: Event, evidence: Evidence) -> Diagnosis:
    """What a `waiting` event says. `opening` ends in `for`."""
    details = wait.attributes
    if wait.reason == "INFEASIBLE":
        return _with_notes(_infeasible(opening, details), wait, evidence)
    if wait.reason == "RESOURCES_BUSY":
        return _with_notes(_busy(opening, wait, evidence), wait, evidence)
    if wait.reason == "JOB_LIMIT":
        return _limited(opening, wait, evidence)
    if wait.reason == "PLACEMENT_GROUP" and (group := evidence.record(details.get("placement_group") or "")):
        return Diagnosis(f"{opening} {wording.named(group)} to be placed.", wait.reason, cause=group)
    if earlier := evidence.record(details.get("behind") or ""):
        summary = f"{opening} an earlier call, {wording.named(earlier)}. One caller's calls run in order."
        return Diagnosis(summary, wait.reason, cause=earlier)
    actor = evidence.record(details.get("actor") or "")
    if actor and (diagnosis := for_actor(opening, actor, evidence, known_busy=True)):
        return diagnosis
    awaited, advice = _PLAIN.get(wait.reason or "", ("something that the history does not name", ""))
    needs_head = wait.entity in ("actor", "placement_group") or wait.reason in _NEED_THE_HEAD
    if needs_head and (head := waiting_head(evidence)):
        return Diagnosis(f"{opening} {awaited}.", wait.reason, cause=head)
    repeats_us = wait.reason in ("RUNTIME_ENV", "WORKER_STARTING")
    summary = wording.paragraph(f"{opening} {awaited}.", "" if repeats_us else wording.sentence(wait.message))
    return Diagnosis(summary, wait.reason, advice, cause=endings.build_of(wait, "RUNNING", evidence))


_PLAIN = {
    "DEPENDENCY": ("its arguments", ""),
    "PLACEMENT_GROUP": ("its placement group to be placed", ""),
    "ACTOR_NOT_READY": ("its actor to start", ""),
    "ACTOR_BUSY": ("its actor to finish other calls", _MORE_CALLS),
    "RUNTIME_ENV": (
        "its runtime environment to be built",
        "An environment is built once on each node and then kept, so later work starts at once.",
    ),
    "WORKER_STARTING": (
        "a worker process to start",
        "If this lasts, the node is overloaded or the worker is stuck. `obsray logs` shows its output.",
    ),
    "OUT_OF_PORTS": ("a port for its worker", endings.ADVICE["OUT_OF_PORTS"]),
    "OBJECT_STORE_FULL": ("room in the object store", endings.ADVICE["OBJECT_STORE_FULL"]),
}


def _infeasible(opening: str, details: Mapping[str, Any]) -> Diagnosis:
    asked, objections = details.get("resources") or {}, details.get("ruled_out") or {}
    summary = wording.paragraph(
        f"{opening} a node that can run it. It needs {wording.resources(asked)}.", _ruled_out(objections)
    )
    short_of = [name for name in asked if any(name in objection.split() for objection in objections)]
    remedies = [f"lower {_options(short_of)}"] if short_of else []
    if any(objection.startswith("label") for objection in objections):
        remedies.append("loosen its label_selector")
    remedy = " or ".join(remedies or ["ask for less"])
    advice = f"Add a node that fits, or {remedy}. The work starts as soon as such a node joins."
    return Diagnosis(summary, "INFEASIBLE", advice, sections=[_node_table(details)])


def _limited(opening: str, wait: Event, evidence: Evidence) -> Diagnosis:
    details = wait.attributes
    limits = details.get("max_resources") or {}
    asked = details.get("resources") or {}
    recorded = details.get("holders")
    if recorded is None:
        recorded = from_history({"resources": limits}, evidence, wait.job_id)
    holders = [_at_work(holder, evidence) for holder in recorded]
    summary = wording.paragraph(
        f"{opening} {wording.resources(asked) if asked else 'the CPU that it gave up while it waited for a result'}.",
        f"Its job's max_resources allows {sharing.as_limits(limits)}.",
        f"The job holds {wording.resources(details['held'])}." if details.get("held") else "",
        _held_by(holders, limits) if holders else "",
        "Earlier work of the job waits too." if details.get("in_line") else "",
        "The GCS has yet to say how much the job holds: it is away, or waits to hear from a node."
        if asked and not (details.get("in_line") or "held" in details)
        else "",
    )
    advice = sharing.limit_advice(holders)
    if not asked:
        advice += " A task that only coordinates others can have num_cpus=0."
    cause = holders[0]["entity_id"] if holders else None
    return Diagnosis(summary, "JOB_LIMIT", advice, cause=cause, sections=[_holder_table(holders)])


def _busy(opening: str, wait: Event, evidence: Evidence) -> Diagnosis:
    details = wait.attributes
    asked = details.get("resources") or {}
    recorded = from_history(details, evidence) if details.get("in_line") else details.get("holders")
    kept_for = [each["label"] for each in details.get("kept_for") or ()]
    holders = sorted(
        (_at_work(holder, evidence) for holder in recorded or ()),
        key=lambda holder: -sum(holder["resources"].get(name, 0) for name in asked),
    )
    where = " in its placement group" if details.get("placement_group") else ""
    summary = wording.paragraph(
        f"{opening} {wording.resources(asked)}{where}.",
        _ruled_out(details.get("ruled_out") or {}),
        _held_by(holders, asked) if holders or not kept_for else "",
        sharing.other_jobs(details, holders, wait.job_id, evidence),
        f"What is free is reserved for {wording.listing(kept_for)}, whose turn it is." if kept_for else "",
        "Earlier work waits for the same resources." if details.get("in_line") else "",
    )
    kinds = {holder["entity"] for holder in holders}
    if "actor" in kinds:
        remedy = "An actor keeps its resources until it ends. Kill an actor, give the actors less,"
    elif "placement_group" in kinds:
        remedy = "A placement group keeps its resources until it is removed. Remove it, run inside it,"
    else:
        remedy = "The work will start when running tasks end. To start it sooner,"
    return Diagnosis(
        summary,
        "RESOURCES_BUSY",
        wording.paragraph(sharing.advice(details), f"{remedy} lower {_options(list(asked))}, or add a node."),
        cause=holders[0]["entity_id"] if holders else None,
        sections=[_holder_table(holders), _node_table(details)],
    )


def _holder_table(holders: Sequence[Mapping[str, Any]]) -> Section:
    rows = [
        [
            each["entity_id"],
            each["entity"],
            each["label"],
            wording.resources(each["resources"]),
            each["node_id"],
        ]
        for each in holders
    ]
    return Section("Who holds the resources", ["id", "entity", "label", "holds", "node"], rows)


def _at_work(holder: Mapping[str, Any], evidence: Evidence) -> dict[str, Any]:
    """A worker stands for the task that it runs now."""
    known = {"label": None, "node_id": None, **holder, "resources": holder.get("resources") or {}}
    if holder["entity"] == "worker" and (task := evidence.running_on(holder["entity_id"])):
        return {**known, "entity": "task", "entity_id": task.entity_id, "label": task.label}
    # The actor that holds a submitted job's entrypoint resources has that job's id as its name.
    if holder["entity"] == "actor" and (job := evidence.record(known["label"] or "", "job")):
        return {**known, "label": f"for the command of job {job.label}"}
    return known


def _held_by(holders: Sequence[Mapping[str, Any]], asked: Mapping[str, float]) -> str:
    if not holders:
        return "The history does not say who holds them."
    numbers = Counter((holder["entity"], holder["label"]) for holder in holders)
    held: dict[tuple[str, str | None], dict[str, float]] = defaultdict(lambda: dict.fromkeys(asked, 0.0))
    for holder in holders:
        for name in asked:
            held[holder["entity"], holder["label"]][name] += holder["resources"].get(name, 0)
    parts = []
    for (entity, label), number in numbers.items():
        kind = wording.noun(entity)
        several = wording.count(number, wording.paragraph(label, kind))
        who = several if number > 1 else wording.paragraph(kind, label)
        parts.append(f"{who} ({wording.resources(held[entity, label])})")
    return f"The resources are held by {wording.listing(parts)}."


def _ruled_out(objections: Mapping[str, int]) -> str:
    if not objections:
        return ""
    total = sum(objections.values())
    if total == 1:
        return f"The only node {_objection(next(iter(objections)), 1)}."
    if len(objections) == 1:
        return f"All {total:,} nodes {_objection(next(iter(objections)), total)}."
    parts = [f"{number:,} {_objection(text, number)}" for text, number in Counter(objections).most_common()]
    return f"Of {total:,} nodes, {wording.listing(parts, 8)}."


def _objection(text: str, nodes: int) -> str:
    be, have, do = ("is", "has", "does") if nodes == 1 else ("are", "have", "do")
    if text.startswith(("no ", "too ")):
        return f"{have} {text}"
    if text.startswith("label "):
        return f"{do} not match {text}"
    if text.startswith("has "):
        return f"{have} {text.removeprefix('has ')}"
    if text.endswith(" busy"):
        return f"{have} too little {text.removesuffix(' busy')} free"
    return f"{be} {text}" if text in ("draining", "busy") else f"{be} ruled out ({text})"


def _options(resources: Sequence[str]) -> str:
    return " or ".join(_OPTIONS.get(name, f'resources["{name}"]') for name in resources) or "what it asks for"


def _node_table(details: Mapping[str, Any]) -> Section:
    nodes = details.get("nodes") or {}
    differ = len(set(nodes.values())) > 1
    rows = [[node, _objection(text, 1)] for node, text in nodes.items() if differ]
    return Section("Why each node cannot take it", ["node", "problem"], rows)


def _with_notes(diagnosis: Diagnosis, wait: Event, evidence: Evidence) -> Diagnosis:
    for hook in hooks.declared("on_placement"):
        if note := hook(wait, evidence):
            diagnosis.summary = wording.paragraph(diagnosis.summary, note.summary)
            diagnosis.advice = note.advice or diagnosis.advice
    return diagnosis


def waiting_head(evidence: Evidence) -> Record | None:
    """The head, while it cannot reach its database."""
    found = evidence.records("head", states=["WAITING"]) if evidence.has("head.waiting") else []
    return found[0] if found else None


def unexplained(subject: Record, evidence: Evidence) -> Diagnosis:
    waited = wording.duration(evidence.now - began(subject))
    if head := waiting_head(evidence):
        summary = f"{wording.titled(subject)} has waited {waited}, and the head can place nothing at present."
        return Diagnosis(summary, "STATE_UNREACHABLE", cause=head)
    return Diagnosis(
        f"{wording.titled(subject)} has waited {waited}. The history gives no reason yet: one is "
        "recorded only after the work has made no progress for a moment.",
        reason="",
        advice="Ask again in a second. If no reason comes, `obsray audit` shows whether events were lost.",
        trouble=False,
    )


def began(record: Record) -> int:
    """When it entered its present state."""
    since = takewhile(lambda step: step.state == record.state, reversed(record.transitions))
    return min((step.time for step in since), default=record.started or 0)


def opening(record: Record, evidence: Evidence) -> str:
    return f"{wording.titled(record)} has waited {wording.duration(evidence.now - began(record))} for"
