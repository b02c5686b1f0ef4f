"""RLlib's algorithms, with their learning curves."""

from obsray.explain import wording
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import Block, Chart, Ref, Series, State, Table, Time
from obsray.explain.pages.page import Page, View

_CURVES = 8
_MOST_ITERATIONS = 5000


def _returns(record: Record, view: View, event: str, name: str) -> Series:
    events = view.evidence.events(record.entity_id, name=f"algorithm.{event}", limit=_MOST_ITERATIONS)
    figures = (each.attributes for each in events)
    return Series(name, [(f["env_steps"], f["return_mean"]) for f in figures if f["return_mean"] is not None])


def rllib(view: View) -> list[Block]:
    algorithms = view.evidence.records("algorithm", limit=None)[::-1]
    rows = [
        [
            Ref("algorithm", each.entity_id, each.label), State(each.state), each.attributes.get("env"),
            each.attributes.get("iteration"), each.attributes.get("env_steps"),
            None if (mean := each.attributes.get("return_mean")) is None else f"{mean:.4g}",
            Ref("trial", trial) if (trial := each.attributes.get("trial")) else None, Time(each.started),
        ]
        for each in algorithms
    ]  # fmt: skip
    series = [_returns(each, view, "iterated", wording.named(each)) for each in algorithms[:_CURVES]]
    columns = ["Algorithm", "State", "Environment", "Iterations", "Steps", "Mean return", "Trial", "Started"]
    return [
        Chart("Mean return by environment steps", series, x="number"),
        Table("Algorithms", columns, rows, empty="No algorithm has been built in this cluster."),
    ]


def _algorithm(record: Record, view: View) -> list[Block]:
    curves = (
        _returns(record, view, "iterated", "training"),
        _returns(record, view, "evaluated", "evaluation"),
    )
    events = view.evidence.events(record.entity_id, name="algorithm.iterated", limit=_MOST_ITERATIONS)
    phases = dict.fromkeys(name for event in events for name in event.attributes["seconds"])
    seconds = [
        Series(
            wording.noun(name),
            [(e.attributes["iteration"], e.attributes["seconds"].get(name, 0)) for e in events],
        )
        for name in phases
    ]
    return [
        Chart("Mean return by environment steps", [curve for curve in curves if curve.points], x="number"),
        Chart("Seconds in each iteration", seconds, x="number"),
    ]


PAGES = [Page("/rllib", "RLlib", rllib, entities=("algorithm",))]
PANELS = {"algorithm": _algorithm}
