"""Training runs, with what they report and each rank's pace."""

from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import Block, Chart, Ref, Series, State, Table, Time
from obsray.explain.pages.page import Page, View

_ROWS = 100
_CHARTS = 6
_RANKS = 16
_MOST_REPORTS = 5000


def train(view: View) -> list[Block]:
    rows = [
        [
            Ref("train_run", run.entity_id, run.label), State(run.state), run.attributes.get("workers"),
            run.attributes.get("reports"), run.attributes.get("index"), run.attributes.get("restarts"),
            Time(run.started),
        ]
        for run in view.evidence.records("train_run", limit=_ROWS)[::-1]
    ]  # fmt: skip
    columns = ["Run", "State", "Workers", "Reports", "Latest checkpoint", "Restarts", "Started"]
    return [Table("Training runs", columns, rows, empty="No trainer has run in this cluster.")]


def _run(record: Record, view: View) -> list[Block]:
    events = view.evidence.events(record.entity_id, name="train_run.reported", limit=_MOST_REPORTS)
    reports = [event.attributes for event in events]
    if not reports:
        return []

    def curve(name: str) -> Series:
        points = ((each["reports"], each["metrics"].get(name)) for each in reports)
        return Series(name, [(x, y) for x, y in points if y is not None])

    paces = [
        Series(f"rank {rank}", [(each["reports"], each["own_seconds"][rank]) for each in reports])
        for rank in range(min(len(reports[-1]["own_seconds"]), _RANKS))
    ]
    names = list(reports[-1]["metrics"])[:_CHARTS]
    return [
        *(Chart(f"{name} by report", [curve(name)], x="number") for name in names),
        Chart("Seconds of each rank's own work in a step", paces, x="number"),
    ]


PAGES = [Page("/train", "Train", train, entities=("train_run",))]
PANELS = {"train_run": _run}
