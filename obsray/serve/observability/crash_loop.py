"""CRASH_LOOP: a deployment whose replicas die, or fail their health checks, one after another."""

import collections
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.detectors import crash_loop
from obsray.explain.findings.window import Window
from obsray.explain.model import Finding
from obsray.serve.observability import traffic


def find(window: Window) -> Iterator[Finding]:
    groups = collections.defaultdict(list)
    deployed_at = {
        each.entity_id: each.time for each in window.events("application.promoted", crash_loop.SPAN)
    }
    for stop in window.events("replica.stopping", crash_loop.SPAN, severity="error", limit=500):
        if stop.time > deployed_at.get(stop.attributes.get("application"), 0):
            groups[stop.attributes.get("deployment")].append(stop)
    for deployment_id, stops in groups.items():
        replicas = window.evidence.several([stop.entity_id or "" for stop in stops])
        in_a_row = stops[:1]
        for stop in stops[1:]:  # Replicas that fail together, as with their node, count once.
            if replicas[stop.entity_id or ""].started > in_a_row[-1].time - wording.SECOND // 10:
                in_a_row.append(stop)
        record = window.evidence.record(deployment_id or "", "deployment")
        if record is None or record.state in ("STOPPED", "DEPLOY_FAILED"):
            continue
        if not crash_loop.still_looping([stop.time for stop in in_a_row], window.now):
            continue
        last, actors = (
            stops[-1],
            [each.attributes["actor"] for each in replicas.values() if each.attributes.get("actor")],
        )
        actor = replicas[last.entity_id or ""].attributes.get("actor")
        deaths = (
            window.evidence.events(actor, name="actor.dead") if actor and last.reason == "ACTOR_DIED" else []
        )
        how = crash_loop.exit_of(deaths[-1], window) if deaths else wording.sentence(last.message)
        yield Finding(
            **traffic.culprit(record),
            severity="error",
            since=in_a_row[0].time,
            summary=f"{traffic.titled(record)} has lost {len(stops)} replicas in "
            f"{wording.duration(last.time - stops[0].time)}. "
            f"The last, {last.label}, ended like this: {how}",
            advice=f"New replicas do not cure it. `obsray why {wording.short(last.entity_id or '')}` shows "
            "more of the last one.",
            affected=[*reversed(actors), last.entity_id or ""],
            evidence={"crashes": len(stops), "reason": last.reason, "exit": wording.first_line(last.message)},
        )
