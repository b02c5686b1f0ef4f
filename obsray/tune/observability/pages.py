"""Tune's experiments, with their trials' curves."""

from collections import Counter, defaultdict

from obsray.explain import timing
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import (
    Block,
    Chart,
    Duration,
    Filters,
    Href,
    Ref,
    Series,
    State,
    Stats,
    Table,
    Time,
)
from obsray.explain.pages.page import Page, View, url
from obsray.tune.observability.explanations import ranked, shown, trials_of

_CURVES = 40
_NAMED_CURVES = 5
_PARAMETERS = 6
_MOST_RESULTS = 50_000
_CHARTS = 6


def _ref(record: Record) -> Ref:
    return Ref(record.entity, record.entity_id, record.label)


def _curves(trials: list[Record], view: View) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """For each metric and trial, its points."""
    points: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    ids = [trial.entity_id for trial in trials]
    for event in (
        view.history.events(name="trial.reported", entity_id=ids, limit=_MOST_RESULTS) if ids else ()
    ):
        for metric, value in event.attributes["metrics"].items():
            if value is not None:
                points[metric][event.entity_id or ""].append((event.attributes["iteration"], value))
    return points


def _best_so_far(experiment: Record, trials: list[Record]) -> Chart:
    better = max if experiment.attributes["mode"] == "max" else min
    points: list[tuple[float, float]] = []
    for count, trial in enumerate(trials, 1):
        if (score := trial.attributes.get("score")) is not None:
            points.append((count, better(score, points[-1][1]) if points else score))
    metric = experiment.attributes["metric"]
    return Chart(f"Best {metric}, by number of trials", [Series(metric, points)], x="number", step=True)


def _side_by_side(trials: list[Record], view: View) -> Table:
    rows = []
    for kind, title in (("config", "parameter"), ("metrics", "metric")):
        own = [trial.attributes.get(kind, {}) for trial in trials]
        for name in dict.fromkeys(name for each in own for name in each):
            values = [shown(each.get(name)) for each in own]
            rows.append([name, title, *values, State("differs", "warning") if len(set(values)) > 1 else None])
    columns = ["Name", "Kind", *(trial.label or trial.entity_id for trial in trials), ""]
    return Table("Trials compared", columns, rows, links=[Href("Clear", view.but(compare=None))])


def _experiment(experiment: Record, view: View) -> list[Block]:
    trials = trials_of(experiment, view.evidence)
    best = ranked(experiment, trials)
    ordered = best + [trial for trial in trials if trial.attributes.get("score") is None]
    chosen = view.query.get("compare", "").split()
    compared = [trial for trial in ordered if trial.entity_id in chosen]
    drawn = compared or ordered[:_CURVES]
    curves = _curves(drawn, view)
    metric = view.query.get("metric") or experiment.attributes.get("metric") or next(iter(curves), "")
    series = [
        Series(
            trial.label or "",
            curves[metric][trial.entity_id],
            None if compared or rank < _NAMED_CURVES else "quiet",
        )
        for rank, trial in enumerate(drawn)
        if curves[metric].get(trial.entity_id)
    ]
    names = list(dict.fromkeys(name for trial in trials for name in trial.attributes.get("config", {})))[
        :_PARAMETERS
    ]

    def toggle(trial: Record) -> Href:
        others = sorted({*chosen} ^ {trial.entity_id})
        return Href(
            "remove" if trial.entity_id in chosen else "compare", view.but(compare=" ".join(others) or None)
        )

    rows = [
        [
            _ref(trial),
            toggle(trial),
            State(trial.state),
            *(shown(trial.attributes.get("config", {}).get(name)) for name in names),
            trial.attributes.get("iteration"),
            shown(trial.attributes.get("metrics", {}).get(metric)),
            *map(Duration, timing.waited_and_ran(trial, view.evidence.now)),
            trial.message,
        ]
        for trial in ordered
    ]
    counts = Counter(trial.state or "" for trial in trials)
    links = [Href(name, view.but(metric=name), name == metric) for name in curves if curves[name]]
    part = f" (the best {_CURVES} of {len(trials)} trials)" if len(trials) > _CURVES and not compared else ""
    return [
        Stats(
            [
                ("Trials", len(trials)),
                *((state.title(), n) for state, n in counts.most_common()),
                *([("Best", _ref(best[0]))] if best else []),
            ]
        ),
        *([Filters([], links)] if len(links) > 1 else []),
        Chart(f"{metric or 'Results'} by iteration{part}", series, x="number"),
        *([_best_so_far(experiment, trials)] if best else []),
        *([_side_by_side(compared, view)] if compared else []),
        Table(
            f"Trials of {experiment.label}",
            ["Trial", "", "State", *names, "Iterations", metric, "Waited", "Ran", "Last decision"],
            rows,
            key="trials",
        ),
    ]


def tune(view: View) -> list[Block]:
    experiments = view.evidence.records("experiment", limit=None)[::-1]
    chosen = view.evidence.record(view.query.get("experiment", ""), "experiment") or next(
        iter(experiments), None
    )
    rows = [
        [
            Href(each.label or "", url("/tune", experiment=each.entity_id), each == chosen),
            State(each.state),
            each.attributes.get("searcher"),
            each.attributes.get("scheduler"),
            Time(each.started),
            *map(Duration, timing.waited_and_ran(each, view.evidence.now)),
            Ref("experiment", each.entity_id),
        ]
        for each in experiments
    ]
    columns = ["Experiment", "State", "Searcher", "Scheduler", "Started", "Waited", "Ran", "Id"]
    listing = Table("Experiments", columns, rows, empty="No Tuner has run in this cluster.")
    return [*(_experiment(chosen, view) if chosen else []), listing]


def _trial(trial: Record, view: View) -> list[Block]:
    curves = list(_curves([trial], view).items())[:_CHARTS]
    return [
        Chart(f"{name} by iteration", [Series(name, points[trial.entity_id])], x="number")
        for name, points in curves
    ]


PAGES = [Page("/tune", "Tune", tune, entities=("experiment",))]
PANELS = {"experiment": _experiment, "trial": _trial}
