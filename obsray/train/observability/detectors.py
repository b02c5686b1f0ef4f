"""STRAGGLER: a rank that every other rank of its run keeps waiting for."""

import statistics
from collections.abc import Iterator

from obsray.base import formatting
from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Window, where
from obsray.explain.model import Finding

RATIO, LEAST_SECONDS, LEAST_REPORTS = 2, 0.1, 3
_SPAN = 600


def find(window: Window) -> Iterator[Finding]:
    for run in window.evidence.records("train_run", states=["RUNNING"]):
        reports = window.events("train_run.reported", _SPAN, entity_id=run.entity_id, limit=2 * SUSTAINED)
        reports = [each for each in reports[:-LEAST_REPORTS] if each.time > window.ago(SUSTAINED)] + reports[
            -LEAST_REPORTS:
        ]
        if (
            len(reports) < LEAST_REPORTS
            or reports[-1].time - reports[0].time < SUSTAINED * wording.SECOND // 2
        ):
            continue
        rank = reports[-1].attributes["straggler"]
        if rank is None or sum(each.attributes["straggler"] == rank for each in reports) < 0.9 * len(reports):
            continue
        times = [
            statistics.median(ranks)
            for ranks in zip(*(each.attributes["own_seconds"] for each in reports), strict=False)
        ]
        own = times.pop(rank)
        if own < max(RATIO * (usual := statistics.median(times)), usual + LEAST_SECONDS):
            continue
        actor, nodes = run.attributes["actors"][rank], run.attributes["nodes"]
        spent = window.spent(SUSTAINED, "actor_id", [actor])
        lacks_cpu = (
            sum(each.seconds - each.cpu_seconds - each.waiting_seconds for each in spent) > SUSTAINED / 2
        )
        on_node = lacks_cpu and len(set(nodes)) > 1 and nodes.count(nodes[rank]) == 1
        busy = where([each for each in spent if each.stack and each.stack[-1].origin != "obsray"])
        yield Finding(
            **Culprit.of(run)._replace(node_id=nodes[rank])._asdict(),
            key=f"{run.entity_id} {rank}",
            since=reports[0].time,
            summary=wording.paragraph(
                f"Rank {rank} of {wording.named(run)} works for {formatting.seconds(own)} between reports, and the "
                f"other ranks for {formatting.seconds(usual)}, so they all wait for it.",
                f"Node {wording.short(nodes[rank])} is to blame: the rank mostly waits for a CPU."
                if on_node
                else "",
                busy and f"Its time goes {busy}.",
            ),
            advice="Compare that rank's share of the data with the others', and see what else runs on its node.",
            affected=[actor],
            evidence={"rank": rank, "seconds": own, "median_seconds": usual},
        )


DETECTORS = [Detector("STRAGGLER", "stragglers", find, "train_run")]
