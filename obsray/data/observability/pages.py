"""Datasets, their operators, and what limits each."""

from obsray.data.observability.explanations import is_waiting, operators_of, setbacks
from obsray.explain import timing, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import (
    Bar,
    Block,
    Chart,
    Duration,
    Ref,
    Series,
    Size,
    State,
    Stats,
    Table,
    Time,
)
from obsray.explain.pages.page import Page, View

DETAILED = 3
_MOST_EVENTS = 20_000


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
                Size(facts.get("bytes", 0)),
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
    return Table(title, columns, rows, lead=note)


def data(view: View) -> list[Block]:
    evidence = view.evidence
    counts = evidence.history.count("dataset")
    latest = evidence.records("dataset", limit=None)[::-1]
    running = [record for record in latest if record.state == "RUNNING"]
    listed = sorted(latest, key=lambda record: record.state != "RUNNING")
    rows = [
        [
            _ref(d),
            State(d.state),
            Time(d.started),
            *map(Duration, timing.waited_and_ran(d, evidence.now)),
            d.attributes.get("rows", 0),
            Size(d.attributes.get("bytes", 0)),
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
        *(chart for d in (running or latest)[:1] for chart in _progress(d, evidence)),
        Table(
            "Executions", ["Dataset", "State", "Started", "Waited", "Ran", "Rows", "Size", "Bottleneck"], rows
        ),
    ]


def _progress(dataset: Record, evidence: Evidence) -> list[Chart]:
    lives = [
        (op.label or "", evidence.events(op.entity_id, limit=_MOST_EVENTS))
        for op in operators_of(dataset, evidence)
    ]

    def curves(figure: str) -> list[Series]:
        return [
            Series(
                name,
                [
                    (e.time, e.attributes.get(figure, 0))
                    for e in events
                    if figure in e.attributes or e.name == "operator.pending"
                ],
            )
            for name, events in lives
        ]

    return [
        Chart("Rows given", curves("rows")),
        Chart("Task time so far", curves("busy_seconds"), unit="seconds"),
    ]


def _dataset(record: Record, view: View) -> list[Block]:
    return [_operators(record, view.evidence, "Task time by operator"), *_progress(record, view.evidence)]


PAGES = [Page("/data", "Data", data, entities=("dataset",))]
PANELS = {"dataset": _dataset}
