"""The first page: what needs attention, then what the cluster has been doing."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from obsray.base import settings
from obsray.dashboard import usage
from obsray.events import QueryError
from obsray.explain import survey, wording
from obsray.explain.evidence import Evidence
from obsray.explain.pages.blocks import Attention, Bar, Block, Chart, Heading, Href, Series, Stats, Table
from obsray.explain.pages.page import Page, View, url

_WINDOWS = ("5m", "1h", "1d")
_TASK_STATES = ("PENDING", "RUNNING", "FINISHED", "FAILED", "CANCELLED")
_MOST_LABELS = 12


def overview(view: View) -> list[Block]:
    window = view.query.get("window")
    windows = [Href(name or "all", view.but(window=name), name == window) for name in (*_WINDOWS, None)]
    by_label = view.history.count("task", by=("label", "state"))
    return [
        Heading("Overview", beside=windows),
        Attention(survey.survey(view.evidence)),
        _figures(view, by_label),
        *_charts(view.evidence, window),
        *_resources(view.evidence),
        _labels(by_label),
    ]


def _figures(view: View, by_label: dict[tuple[str, ...], int]) -> Stats:
    tasks: Counter[str] = Counter()
    for (_, state), number in by_label.items():
        tasks[state] += number
    items: list[tuple[str, object, str]] = [
        (f"Tasks {state.lower()}", tasks[state], url("/tasks", state=state)) for state in _TASK_STATES[:4]
    ]
    for entity in ("actor", "node"):
        states = view.history.count(entity)
        if view.evidence.live:
            items.append((f"{entity.title()}s alive", states.get(("ALIVE",), 0), f"/{entity}s?state=ALIVE"))
        else:
            items.append((f"{entity.title()}s", sum(states.values()), f"/{entity}s"))
    return Stats(items)


def _charts(evidence: Evidence, window: str | None) -> list[Block]:
    history = evidence.history
    start = min(
        (event.time for event in history.events(after=history.snapshot.expired("events"), limit=20)),
        default=evidence.now,
    )
    try:
        start = max(start, evidence.now - int(settings.duration(window) * 1e9)) if window else start
    except (ValueError, OverflowError) as error:
        raise QueryError(f"window: {error}") from None
    buckets = usage.Buckets.between(start, evidence.now)
    finished = history.event_table(["time"], name="task.finished")["time"]
    others = history.event_table(["time", "name", "attributes"], name=["task.failed", "task.cancelled"])
    failed = others.filter(pc.equal(others["name"], "task.failed"))["time"]
    had_started = others.filter(pc.match_substring(others["attributes"], '"started":'))["time"]
    ended = pa.chunked_array([*finished.chunks, *had_started.chunks], pa.int64())
    deaths = history.event_table(["time"], name=["worker.dead", "node.dead"], severity="error")["time"]
    running = buckets.mean_open(history.event_table(["time"], name="task.running")["time"], ended)
    nodes, actors = evidence.records("node", limit=None), evidence.records("actor", limit=10_000)
    throughput = [Series("finished", buckets.per_second(finished))]
    failures = [
        Series("task attempts", buckets.counts(failed), "error"),
        Series("workers and nodes", buckets.counts(deaths), "warning"),
    ]
    failures = failures if len(deaths) else failures[:1]
    resources = [
        Series("tasks running", running, "ok"),
        Series("CPUs held by actors", buckets.level(actors, "CPU"), "c2"),
        Series("CPUs", buckets.level(nodes, "CPU"), "quiet"),
    ]
    return [
        Chart("Throughput, tasks a second", throughput, step=True, filled=True),
        Chart(f"Failures in each {wording.duration(buckets.width)}", failures, step=True, filled=True),
        Chart("Resources", resources, step=True, filled=True),
    ]


def _resources(evidence: Evidence) -> list[Block]:
    nodes = evidence.records("node", states=["ALIVE", "DRAINING"], limit=None)
    total: Counter[str] = Counter()
    for node in nodes:
        total.update(usage.visible(node.attributes.get("resources")))
    used: Counter[str] = sum(usage.held(evidence).values(), Counter())
    items = [
        (
            f"{name} held",
            Bar(
                used[name],
                quantity,
                f"{wording.amount(name, used[name])} of {wording.amount(name, quantity)}",
            ),
        )
        for name, quantity in total.items()
    ]
    return [Stats(items[:12])] if items else []


def _labels(by_label: dict[tuple[str, ...], int]) -> Table:
    totals: Counter[str] = Counter()
    for (label, _), number in by_label.items():
        totals[label] += number

    def cell(label: str, state: str) -> Href | None:
        number = by_label.get((label, state))
        return Href(f"{number:,}", url("/tasks", label=label, state=state)) if number else None

    rows = [
        [Href(label or "(none)", url("/tasks", label=label)), *(cell(label, state) for state in _TASK_STATES)]
        for label, _ in totals.most_common(_MOST_LABELS)
    ]
    note = f"The {_MOST_LABELS} commonest of {len(totals):,} labels." if len(totals) > _MOST_LABELS else ""
    columns = ["Label", *(state.title() for state in _TASK_STATES)]
    return Table("Task attempts by label", columns, rows, "No task has been submitted.", note=note)


PAGES = [Page("/", "Overview", overview, place=0)]
