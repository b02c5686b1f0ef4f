"""STORE_HELD: objects that nobody releases have filled a node's store, or soon will."""

import itertools
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Window
from obsray.explain.model import Finding
from obsray.explain.profiles import stored_objects
from obsray.explain.wording import SECOND

FULL = 0.8
SOON_SECONDS = 900
_GAUGE = "obsray_object_store_bytes"
_OLD_SECONDS = 15


def _pressure(window: Window, node_id: str, capacity: float) -> tuple[float, float | None] | None:
    """The bytes that it holds and, unless it is full already, the seconds until it is."""
    levels = [
        sum(window.level(_GAUGE, ago, node_id=node_id, state=state) for state in ("used", "spilled"))
        for ago in (SUSTAINED, SUSTAINED * 2 / 3, SUSTAINED / 3, 0)
    ]
    if min(levels[-2:]) >= FULL * capacity:
        return levels[-1], None
    rate = (levels[-1] - levels[0]) / SUSTAINED
    is_steady = rate > 0 and all(b - a > rate * SUSTAINED / 12 for a, b in itertools.pairwise(levels))
    left = max(capacity - levels[-1], 0) / rate if is_steady else SOON_SECONDS
    return (levels[-1], left) if left < SOON_SECONDS else None


def find(window: Window) -> Iterator[Finding]:
    for store in window.levels(_GAUGE, state="capacity"):
        node_id, capacity = store.labels["node_id"], store.level or 0
        if not (capacity and (pressure := _pressure(window, node_id, capacity))):
            continue
        held, left = pressure
        # What a library stores for itself has no line of the user's, and the library bounds it.
        sites = (
            site
            for site in window.evidence.once(stored_objects.call_sites)
            if site.call_site and site.holders
        )
        site = next((site for site in sites if not (site.call_site or "").startswith("obsray/")), None)
        if site is None or site.bytes < held / 3 or site.oldest > window.ago(_OLD_SECONDS):
            continue
        holder = site.holders[0]
        entity = "job" if holder.entity == "driver" else holder.entity
        record = window.evidence.record(holder.entity_id)
        who = f"{'the driver of ' if entity == 'job' else ''}{entity} {wording.named(holder)}"
        state = "is full" if held >= capacity else "is nearly full"
        spilled = window.level(_GAUGE, node_id=node_id, state="spilled")
        summary = wording.paragraph(
            f"The object store of node {wording.short(node_id)} "
            + (f"{state}." if left is None else f"will be full in {wording.duration(left * SECOND)}."),
            f"It holds {wording.size(held)}, and has room for {wording.size(capacity)}.",
            f"{wording.size(spilled)} of that is spilled to disk." if spilled else "",
            f"{site.call_site} made {wording.count(site.objects, 'object')} ({wording.size(site.bytes)}) that "
            f"{who} still holds, the oldest for {wording.duration(window.now - site.oldest)}.",
        )
        yield Finding(
            key=f"{site.call_site} {holder.label}",
            summary=summary,
            since=site.oldest,
            entity=entity,
            entity_id=holder.entity_id,
            label=holder.label,
            node_id=node_id,
            job_id=holder.entity_id if entity == "job" else record.job_id if record else None,
            advice="An object is freed when its last reference goes. Delete the references that are no longer "
            "needed, or raise object_store_memory. `obsray memory` lists every holder.",
            evidence={
                "call_site": site.call_site,
                "objects": site.objects,
                "bytes": site.bytes,
                "capacity": capacity,
                "seconds_left": left and round(left),
            },
        )


DETECTORS = [Detector("STORE_HELD", "held objects", find, "object")]
