"""Training runs, with what they report and each rank's pace."""

from collections.abc import Sequence
from typing import Any

from obsray.explain import timing, wording
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import Block, Chart, Duration, Ref, Series, State, Table, Time
from obsray.explain.pages.page import Page, View

_COMPARED = 8
_CHARTS = 12
_RANKS = 16
_MOST_REPORTS = 20_000


def _reports(run: Record, view: View, most: int) -> list[dict[str, Any]]:
    return [
        event.attributes
        for event in view.evidence.events(run.entity_id, name="train_run.reported", limit=most)
    ]


def _curves(runs: Sequence[tuple[str, list[dict[str, Any]]]]) -> list[Chart]:
    """A chart for each metric, with a line for each run."""
    runs = [
        (run, [each for last in reports for each in (*(last.get("earlier") or ()), last)])
        for run, reports in runs
    ]
    names = dict.fromkeys(name for _, reports in runs for each in reports[::-1] for name in each["metrics"])
    return [
        Chart(
            f"{name} by report",
            [
                Series(run, [(each["reports"], each["metrics"].get(name)) for each in reports])
                for run, reports in runs
            ],
            x="number",
        )
        for name in list(names)[:_CHARTS]
    ]


def train(view: View) -> list[Block]:
    runs = view.evidence.records("train_run", limit=None)[::-1]
    rows = [
        [
            Ref("train_run", run.entity_id, run.label), State(run.state), run.attributes.get("workers"),
            run.attributes.get("reports"), run.attributes.get("index"), run.attributes.get("restarts"),
            Time(run.started), *map(Duration, timing.waited_and_ran(run, view.evidence.now)),
        ]
        for run in runs
    ]  # fmt: skip
    columns = [
        "Run",
        "State",
        "Workers",
        "Reports",
        "Latest checkpoint",
        "Restarts",
        "Started",
        "Waited",
        "Ran",
    ]
    note = f"The charts compare the latest {_COMPARED} runs." if len(runs) > _COMPARED else ""
    return [
        Table("Training runs", columns, rows, empty="No trainer has run in this cluster.", note=note),
        *_curves([(wording.named(run), _reports(run, view, _MOST_REPORTS // 4)) for run in runs[:_COMPARED]]),
    ]


def _run(record: Record, view: View) -> list[Block]:
    if not (reports := _reports(record, view, _MOST_REPORTS)):
        return []
    paces = [
        Series(
            f"rank {rank}",
            [(each["reports"], each["own_seconds"][rank]) for each in reports if each["own_seconds"][rank:]],
        )
        for rank in range(min(len(reports[-1]["own_seconds"]), _RANKS))
    ]
    return [
        *_curves([(wording.named(record), reports)]),
        Chart("Each rank's own work in a step", paces, x="number", unit="seconds"),
    ]


PAGES = [Page("/train", "Train", train, entities=("train_run",))]
PANELS = {"train_run": _run}
