"""SKEW: one key has so many rows that the task which gets them does most of an operator's work."""

from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.window import SUSTAINED, Window
from obsray.explain.model import Finding

LEAST_ROWS = 10_000
TIMES_THE_NEXT = 4
"""Two or three keys of much the same size are few keys, and not a heavy one."""
_SPAN = 24 * 3600


def find(window: Window) -> Iterator[Finding]:
    for event in reversed(window.events("operator.skewed", _SPAN, limit=20)):
        figures = event.attributes
        share, partitions = figures["share"], figures["partitions"]
        if figures["rows"] < LEAST_ROWS or share < max(
            min(3 / partitions, 0.5), TIMES_THE_NEXT * figures["next_share"]
        ):
            continue
        if (dataset := window.evidence.record(figures["dataset"], "dataset")) is None:
            continue
        # The same dataset is often run again soon, and then it is the same finding.
        is_over = dataset.ended is not None and dataset.ended < window.ago(SUSTAINED)
        columns = ", ".join(figures["columns"])
        yield Finding(
            key=f"{event.label} {columns} {figures['key']}",
            entity="operator",
            entity_id=event.entity_id or "",
            label=event.label,
            job_id=event.job_id,
            since=event.time,
            until=dataset.ended if is_over else None,
            summary=f"In {wording.named(event)}, the key {figures['key']} of {columns} has {share:.0%} of the "
            f"{figures['rows']:,} rows, and the next key {figures['next_share']:.1%}. One task gets all of its rows, "
            f"however many partitions there are.",
            advice="Filter that key out if it stands for missing values. Otherwise treat it apart, add a second column "
            "to the key, or use aggregate, which combines rows before it moves them.",
            affected=[dataset.entity_id],
            evidence={name: figures[name] for name in ("key", "share", "next_share", "rows", "partitions")},
        )
