"""The first page: what needs attention, then what the cluster has been doing."""

from collections import Counter
from typing import Any

from obsray.dashboard import usage
from obsray.dashboard.pages import lists, tasks
from obsray.explain import survey, wording
from obsray.explain.evidence import Evidence
from obsray.explain.pages.blocks import Attention, Bar, Block, Heading, Href, Stats
from obsray.explain.pages.page import Page, View, url
from obsray.explain.profiles import usage as measured

_MOST_RESOURCES = 12
_GAUGE_WRITTEN_WITHIN = 70 * wording.SECOND


def overview(view: View) -> list[Block]:
    evidence, period = view.evidence, view.period()
    totals = tasks.by_label(evidence)
    jobs = lists.table("Jobs", "job", evidence.records("job", limit=None)[::-1], view, 5)
    jobs.links = [Href("All jobs", "/jobs")]
    return [
        Heading("Overview", beside=view.windows()),
        Attention(view.settled("survey", lambda: survey.survey(evidence))),
        _figures(view, totals),
        *usage.task_charts(evidence, period),
        tasks.progress(totals),
        *_resources(evidence),
        *usage.process_charts(view, period, "node_id"),
        jobs,
    ]


def _figures(view: View, totals: list[dict[str, Any]]) -> Stats:
    def total(name: str) -> int:
        return sum(each[name] for each in totals)

    items: list[tuple[str, object, str]] = [
        (
            f"{'Attempts' if state == 'FAILED' else 'Tasks'} {state.lower()}",
            total(state),
            url("/tasks", state=state),
        )
        for state in ("PENDING", "RUNNING", "FINISHED", "FAILED")
    ]
    for entity in ("actor", "node"):
        states = view.history.count(entity)
        if view.evidence.live:
            items.append((f"{entity.title()}s alive", states.get(("ALIVE",), 0), f"/{entity}s?state=ALIVE"))
        else:
            items.append((f"{entity.title()}s", sum(states.values()), f"/{entity}s"))
    return Stats(items)


def _resources(evidence: Evidence) -> list[Block]:
    total: Counter[str] = Counter()
    for node in evidence.records("node", states=["ALIVE", "DRAINING"], limit=None):
        total.update(usage.visible(node.attributes.get("resources")))
    used: Counter[str] = sum(evidence.once(usage.held).values(), Counter()) if total else Counter()
    items = [
        (
            f"{name} reserved",
            Bar(used[name], most, f"{wording.amount(name, used[name])} of {wording.amount(name, most)}"),
        )
        for name, most in total.items()
    ]
    return [Stats([*items[:_MOST_RESOURCES], *_memory_in_use(evidence)])] if items else []


def _memory_in_use(evidence: Evidence) -> list[tuple[str, Bar]]:
    points = measured.points(evidence, "obsray_node_memory_bytes", evidence.now - _GAUGE_WRITTEN_WITHIN)
    latest = {tuple(sorted(point.labels.items())): point for point in points}.values()
    used, most = (
        sum(p.level or 0 for p in latest if p.labels.get("state") == state) for state in ("used", "limit")
    )
    return (
        [("memory in use", Bar(used, most, f"{wording.size(used)} of {wording.size(most)}"))] if most else []
    )


PAGES = [Page("/", "Overview", overview, place=0)]
