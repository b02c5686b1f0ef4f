"""The autoscaler's node types, its workers over time, and its decisions."""

from obsray.explain import wording
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import Bar, Block, Chart, Series, Table, Time
from obsray.explain.pages.page import Page, View

_TYPE_LABEL = "obsray.io/node-type"
_DECISIONS = 10_000


def autoscaler(view: View) -> list[Block]:
    records = view.evidence.records("autoscaler")
    kinds = records[-1].attributes.get("node_types", {}) if records else {}
    workers = [node for node in view.evidence.records("node", limit=None) if not node.attributes.get("head")]
    by_kind = {
        name: [n for n in workers if n.attributes.get("labels", {}).get(_TYPE_LABEL) == name]
        for name in kinds
    }
    types = []
    for name, kind in kinds.items():
        alive, most = sum(node.ended is None for node in by_kind[name]), kind["max_workers"]
        types.append(
            [
                name,
                wording.resources(kind["resources"]),
                kind["min_workers"],
                Bar(alive, most, f"{alive} of {most}"),
            ]
        )
    events = view.evidence.events(name="autoscaler.*", limit=_DECISIONS)
    decisions = [
        [Time(e.time), e.name.partition(".")[2], e.reason, wording.first_line(e.message)]
        for e in reversed(events)
    ]
    lines = [Series(name, _counts(nodes, view.evidence.now)) for name, nodes in by_kind.items() if nodes]
    return [
        Table(
            "Node types",
            ["Type", "Resources", "Minimum", "Workers"],
            types,
            empty="This cluster has no autoscaler.",
        ),
        Chart("Workers", lines, x="time", step=True),
        Table("Decisions", ["When", "What", "Reason", "Message"], decisions, empty="None yet."),
    ]


def _counts(nodes: list[Record], now: int) -> list[tuple[float, float]]:
    changes = [(node.started, 1) for node in nodes] + [
        (node.ended, -1) for node in nodes if node.ended is not None
    ]
    count = 0
    points: list[tuple[float, float]] = [(min(changes)[0], 0)]
    for time, change in sorted(changes):
        count += change
        points.append((time, count))
    return [*points, (now, count)]


PAGES = [Page("/autoscaler", "Autoscaler", autoscaler, entities=("autoscaler",))]
