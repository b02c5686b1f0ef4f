"""Serve: why a deploy failed, why a deployment has this many replicas, and why a replica is not up."""

import collections
from collections.abc import Iterable

from obsray.explain import wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section
from obsray.history.times import clock
from obsray.serve.observability.versions import versions_of

SLOW_NS = 30 * 10**9
LOOP_NS = 180 * 10**9
"""A crash loop is over when it has written no event for this long."""

_FAULTS = ("EXCEPTION", "HEALTH_CHECK_FAILED", "ACTOR_DIED")
_SERVING = ("RUNNING", "UPDATING", "RECOVERING", "PENDING_MIGRATION")
_FAILING = ("UNHEALTHY", "DEPLOY_FAILED")
_ADVICE = {
    "EXCEPTION": "Fix the error in the traceback, and deploy again.",
    "HEALTH_CHECK_FAILED": "See what check_health tests. If it is slow, raise health_check_timeout_s.",
    "CANARY_ERRORS": "`obsray events --name replica.request_failed` has examples with tracebacks.",
    "CANARY_LATENCY": "Make the new version faster, or raise the canary's max_latency_ratio.",
    "NO_ROOM": "Add a node, or ask for fewer or smaller replicas, and deploy again.",
}


def _headline(message: str | None) -> str:
    line = (message or "").partition("\n")[0].strip()
    return line if not line or line.endswith(".") else f"{line}."


def _details(message: str | None) -> list[Section]:
    rest = (message or "").partition("\n")[2].strip()
    return [Section("Traceback", text=rest)] if rest else []


def _age(record: Record, evidence: Evidence) -> int:
    return evidence.now - (record.started or evidence.now)


def replica(record: Record, evidence: Evidence) -> Diagnosis:
    name, actor = f"Replica {record.label}", record.attributes.get("actor")
    if record.state == "STARTING":
        return _starting(record, evidence)
    if record.state in _SERVING:
        node = str(record.attributes.get("node"))[:8]
        summary = f"{name} serves version {record.attributes.get('code_version')} on node {node}."
        draining = record.attributes.get("node") if record.state == "PENDING_MIGRATION" else None
        return Diagnosis(f"{summary} {_headline(record.message)}".strip(), cause=draining, trouble=False)
    stops = evidence.events(record.entity_id, name="replica.stopping")
    reason, message = (stops[-1].reason, stops[-1].message) if stops else (record.reason, record.message)
    came_up = any(step.state == "RUNNING" for step in record.transitions)
    verb = "is stopping" if record.state == "STOPPING" else "has stopped"
    killed = _headline(record.message) if stops and record.message != message else ""
    return Diagnosis(
        " ".join(
            filter(None, [f"{name} {verb if came_up else 'never came up'}.", _headline(message), killed])
        ),
        reason=reason,
        advice=_ADVICE.get(reason or "", ""),
        cause={"ACTOR_DIED": actor, "DRAINED": record.attributes.get("node")}.get(reason or ""),
        sections=_details(message) if reason != "ACTOR_DIED" else [],
        trouble=reason in _FAULTS,
    )


def _starting(record: Record, evidence: Evidence) -> Diagnosis:
    name, actor = f"Replica {record.label}", record.attributes.get("actor")
    age = _age(record, evidence)
    if actor is None:
        return Diagnosis(
            f"{name} has waited {wording.duration(age)} for a node with room under max_replicas_per_node.",
            reason="RESOURCES_BUSY",
            advice="Add a node, raise max_replicas_per_node, or ask for fewer replicas.",
            trouble=True,
        )
    placed = evidence.events(record.entity_id, name="replica.placed")
    if not placed:
        return Diagnosis(
            f"{name} has waited {wording.duration(age)} for its actor to start.", cause=actor, trouble=True
        )
    output = "\n".join(evidence.logs(actor))
    return Diagnosis(
        f"{name} has been in its constructor for {wording.duration(evidence.now - placed[-1].time)}.",
        advice=f"`obsray stack {actor[:8]}` shows what it is doing.",
        sections=[Section("Last output", text=output)] if output else [],
        trouble=age > SLOW_NS,
    )


def _why_this_many(scalings: list[Event], evidence: Evidence) -> str:
    if not scalings:
        return "Its target is 0, as deployed."
    last = scalings[-1]
    figures, held = last.attributes, last.attributes.get("held_s")
    text = (
        f"Its target went from {figures['from']} to {figures['to']} "
        f"{wording.duration(evidence.now - last.time)} ago. {last.message}"
    )
    return f"{text} That had held for {wording.duration(int(held * 1e9))}." if held else text


def _is_looping(loop: Event, evidence: Evidence) -> bool:
    return evidence.now - loop.time < LOOP_NS and not _deployed_since(loop, evidence)


def _deployed_since(event: Event, evidence: Evidence) -> bool:
    """Whether a later deploy has succeeded in the event's application."""
    application_id = event.attributes.get("application", event.entity_id)
    return any(
        e.time > event.time for e in evidence.events(application_id, name="application.promoted", limit=1)
    )


def deployment(record: Record, evidence: Evidence) -> Diagnosis:
    name = f"Deployment {record.label} of application {record.attributes.get('application_name')}"
    replicas = evidence.records("replica", attributes={"deployment": record.entity_id})
    live = [each for each in replicas if each.state != "STOPPED"]
    scalings = evidence.events(record.entity_id, name="deployment.scaled", limit=20)
    states = [e for e in evidence.events(record.entity_id, limit=200) if e.state is not None]
    message, failed = (
        (states[-1].message, states[-1].attributes.get("replica")) if states else (record.message, None)
    )
    counts = collections.Counter(each.state for each in live)
    census = ", ".join(f"{count} {state}" for state, count in counts.items()) or "none"
    if record.state == "STOPPED":
        parts = [f"{name} has stopped.", _headline(record.message), _why_this_many(scalings, evidence)]
    else:
        parts = [
            f"{name} {wording.state(record.state)}. Replicas: {census}.",
            _why_this_many(scalings, evidence),
        ]
        # A failed replica tells its own story, further down the chain.
        parts.append(_headline(message).partition(" Its ")[0] if failed else _headline(message))
    loops = evidence.events(record.entity_id, name="deployment.crash_looping", limit=1)
    looping = bool(loops) and record.state in ("HEALTHY", "UNHEALTHY") and _is_looping(loops[0], evidence)
    if looping:
        count, failed = loops[0].attributes["failures_in_a_row"], failed or loops[0].attributes["replica"]
        parts.append(
            f"It is in a crash loop: {count} or more replicas in a row failed soon after they started."
        )
    last = evidence.events(record.entity_id, name="deployment.policy_failed", limit=1)
    policy_fails = (
        bool(last) and record.state != "STOPPED" and not (scalings and scalings[-1].time > last[0].time)
    )
    if policy_fails:
        parts.append(_headline(last[0].message))
    waiting = next((each for each in live if each.state == "STARTING"), None)
    capped = bool(scalings) and scalings[-1].attributes.get("desired", 0) > scalings[-1].attributes["to"] == (
        scalings[-1].attributes.get("max_replicas")
    )
    cause = failed if (looping or record.state in _FAILING) and failed else waiting and waiting.entity_id
    return Diagnosis(
        " ".join(filter(None, parts)),
        reason=states[-1].reason
        if states and states[-1].reason
        else scalings[-1].reason
        if scalings
        else None,
        advice="Raise max_replicas if requests wait too long." if capped and not cause else "",
        cause=cause,
        sections=_deployment_sections(scalings, replicas[-20:]),
        trouble=record.state in _FAILING
        or policy_fails
        or looping
        or bool(waiting and _age(waiting, evidence) > SLOW_NS),
    )


def _deployment_sections(scalings: list[Event], replicas: list[Record]) -> list[Section]:
    scaled = [[clock(e.time), e.attributes["from"], e.attributes["to"], e.message or ""] for e in scalings]
    members = [
        [
            r.entity_id[:8],
            r.state or "",
            r.attributes.get("code_version", ""),
            str(r.attributes.get("node") or "")[:8],
            r.reason or "",
        ]
        for r in replicas
    ]
    sections = [
        Section("Scaling", columns=["time", "from", "to", "because"], rows=scaled),
        Section("Replicas", columns=["id", "state", "version", "node", "reason"], rows=members),
    ]
    return sections


def application(record: Record, evidence: Evidence) -> Diagnosis:
    deployments = evidence.records("deployment", attributes={"application": record.entity_id})
    unsettled = [each for each in deployments if each.state not in ("HEALTHY", "STOPPED")]
    cause = next((each for each in unsettled if each.state in _FAILING), next(iter(unsettled), None))
    prefix = record.attributes.get("route_prefix")
    rows = [[each.label or "", each.entity_id[:8], each.state or ""] for each in deployments]
    versions = versions_of(record.entity_id, evidence)[-20:]
    history = [[v.number, clock(v.time), v.state, v.changes] for v in versions]
    parts = [f"Application {record.label}{f' (route {prefix})' if prefix else ''} {_state(record)}."]
    parts += [f"Version {v.number} is the current one." for v in versions if v.state == "CURRENT"]
    # If a deployment is the cause, it tells its own story further down the chain.
    own_story = record.state == "DEPLOY_FAILED" and not record.attributes.get("deployment")
    if own_story or (record.state == "DEPLOYING" and (record.message or "").startswith("Version ")):
        parts.append(_headline(record.message))
    return Diagnosis(
        " ".join(parts),
        reason=record.reason if own_story else None,
        advice=_ADVICE.get(record.reason or "", "") if own_story else "",
        cause=cause.entity_id if cause and record.state != "RUNNING" and not own_story else None,
        sections=[
            Section("Deployments", columns=["name", "id", "state"], rows=rows),
            Section("Versions", columns=["version", "time", "state", "changes"], rows=history),
        ],
        trouble=record.state in _FAILING,
    )


def _state(application: Record) -> str:
    return (
        "failed its last deploy" if application.state == "DEPLOY_FAILED" else wording.state(application.state)
    )


def proxy(record: Record, evidence: Evidence) -> Diagnosis:
    url, failing = record.attributes.get("url"), record.state == "UNHEALTHY"
    where = f"on node {str(record.node_id)[:8]}{f' ({url})' if url else ''}"
    summary = f"The HTTP proxy {where} {wording.state(record.state)}."
    return Diagnosis(
        f"{summary} {_headline(record.message)}".strip(),
        advice="Free that port, or start Serve on another."
        if "cannot listen" in (record.message or "")
        else "",
        cause=record.attributes.get("actor") if record.state == "STARTING" else None,
        trouble=failing,
    )


def attention(evidence: Evidence) -> Iterable[Record]:
    yield from evidence.records("deployment", states=list(_FAILING))
    failed = evidence.records("application", states=["DEPLOY_FAILED"])
    yield from (record for record in failed if not record.attributes.get("deployment"))
    yield from evidence.records("proxy", states=["UNHEALTHY"])
    yield from (r for r in evidence.records("replica", states=["STARTING"]) if _age(r, evidence) > SLOW_NS)


def is_resolved(event: Event, evidence: Evidence) -> bool:
    """A failed deploy is no longer a problem once a later one has succeeded."""
    if event.name == "replica.stopping":
        of_a_deploy = not event.attributes.get("came_up", event.reason == "ACTOR_DIED")
    else:  # `replica.running` is an error when `reconfigure` has raised.
        of_a_deploy = event.name in (
            "application.deploy_failed",
            "deployment.deploy_failed",
            "replica.running",
        )
    return of_a_deploy and _deployed_since(event, evidence)


EXPLAINERS = {"application": application, "deployment": deployment, "replica": replica, "proxy": proxy}
STATES = {"DEPLOY_FAILED": "failed to start", "PENDING_MIGRATION": "is waiting to move to another node"}
