"""Datasets, their operators, and what limits each."""

from obsray.data.observability.explanations import is_waiting, operators_of, setbacks
from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import Bar, Block, Chart, Duration, Ref, Series, State, Stats, Table, Time
from obsray.explain.pages.page import Page, View

SHOWN = 50
DETAILED = 3


def _ref(record: Record) -> Ref:
    return Ref(record.entity, record.entity_id, record.label)


def _operators(dataset: Record, evidence: Evidence, title: str) -> Table:
    operators = operators_of(dataset, evidence)
    total = sum(op.attributes.get("busy_seconds", 0) for op in operators) or 1
    rows = []
    for op in operators:
        facts, busy = op.attributes, op.attributes.get("busy_seconds", 0)
        limits = op.entity_id == dataset.attributes.get("bottleneck_operator")
        rows.append(
            [
                _ref(op),
                State(op.reason if is_waiting(op) else op.state),
                facts.get("rows", 0),
                wording.size(facts.get("bytes", 0)),
                facts.get("tasks", 0),
                Bar(busy, total, wording.duration(int(busy * 1e9))),
                Duration(facts.get("held_back_seconds", 0) * 1e9),
                State("BOTTLENECK", "warning") if limits else "",
            ]
        )
    note = wording.paragraph(
        setbacks(dataset), dataset.attributes.get("finding") or "", dataset.attributes.get("advice") or ""
    )
    columns = ["Operator", "State", "Rows", "Size", "Tasks", "Task time", "Held back", ""]
    return Table(title, columns, rows, note=note)


def data(view: View) -> list[Block]:
    evidence = view.evidence
    counts = evidence.history.count("dataset")
    running = evidence.records("dataset", states=["RUNNING"], limit=SHOWN)[::-1]
    latest = evidence.records("dataset", limit=SHOWN)[::-1]
    listed = list({record.entity_id: record for record in [*running, *latest]}.values())
    rows = [
        [
            _ref(d),
            State(d.state),
            Time(d.started),
            Duration((d.ended or evidence.now) - (d.started or 0)),
            d.attributes.get("rows", 0),
            wording.size(d.attributes.get("bytes", 0)),
            d.attributes.get("bottleneck"),
        ]
        for d in listed
    ]
    return [
        Stats(
            [
                (state.capitalize(), counts.get((state,), 0))
                for state in ("RUNNING", "FINISHED", "FAILED", "STOPPED")
            ]
        ),
        *(_operators(d, evidence, f"Operators of {d.label}") for d in running[:DETAILED] or latest[:1]),
        Table("Executions", ["Dataset", "State", "Started", "Took", "Rows", "Size", "Bottleneck"], rows),
    ]


def _dataset(record: Record, view: View) -> list[Block]:
    series = []
    for op in operators_of(record, view.evidence):
        events = view.evidence.events(op.entity_id)
        series.append(
            Series(
                op.label or "",
                [
                    (e.time, float(e.attributes.get("rows", 0)))
                    for e in events
                    if "rows" in e.attributes or e.name == "operator.pending"
                ],
            )
        )
    return [Chart("Rows given", series, x="time"), _operators(record, view.evidence, "Task time by operator")]


PAGES = [Page("/data", "Data", data, entities=("dataset",))]
PANELS = {"dataset": _dataset}
