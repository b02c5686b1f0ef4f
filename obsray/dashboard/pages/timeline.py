"""Attempts by node and worker, at any zoom; and the critical path."""

from obsray.dashboard.pages import tasks
from obsray.dashboard.pages.tasks import Choice
from obsray.explain import attempts, critical_path, wording
from obsray.explain.attempts import Attempt
from obsray.explain.evidence import Evidence
from obsray.explain.pages.blocks import Block, Duration, Field, Filters, Href, Ref, Table, Timeline
from obsray.explain.pages.page import Page, View

MOST_APART = 3000
"""With more attempts than this in view, those that are too close to tell apart share a bar."""
MOST_WORKERS = 40
MOST_ON_PATH = 10_000
"""The critical path is looked for among a job's last so many attempts."""
_FILTERS = ("label", "job", "node", "worker")
_COLUMNS = ", ".join(attempts.COLUMNS)


def timeline(view: View) -> list[Block]:
    evidence, now = view.evidence, view.evidence.now
    filters = {name: view.query[name] for name in _FILTERS if name in view.query}
    if "job" in filters:
        filters["job"] = attempts.job_named(filters["job"], evidence)
    low, high = view.number("from"), view.number("to")

    def in_view() -> Choice:
        choice = Choice(evidence, filters).require(f"coalesce(ended, {now}) >= ?", low or 0)
        return choice.require("started <= ?", high or 2**62)

    figures = f"count(*) as number, min(started) as first, max(coalesce(ended, {now})) as last"
    figures += f", arg_max(job_id, coalesce(ended, {now})) as job_id"
    workers = in_view().select(f"node_id, worker_id, {figures}", "group by all order by node_id, worker_id")
    start = low or min((each["first"] for each in workers), default=0)
    end = max(high or max((each["last"] for each in workers), default=0), start + 1000)
    first = min(view.number("workers") or 0, max(len(workers) - 1, 0))
    shown = workers[first : first + MOST_WORKERS]
    number = sum(each["number"] for each in shown)
    choice = in_view()
    if len(shown) < len(workers):
        choice.require("list_contains(?, worker_id)", [each["worker_id"] for each in shown])
    width = None if number <= MOST_APART else (end - start) // min(600, 2 * MOST_APART // len(shown)) + 1
    bars, counts = _bars(choice, start, width, now)
    note = wording.paragraph(
        f"{wording.count(number, 'attempt')} in {wording.duration(end - start)}.",
        f"Workers {first + 1} to {first + len(shown)} of {len(workers):,}."
        if len(shown) < len(workers)
        else "",
        "Drag to zoom. Click a bar to " + ("open its task." if width is None else "zoom in on it."),
    )
    links = _moves(view, start, end, first, len(workers)) if workers or low else []
    kept = {name: value for name, value in view.query.items() if name in ("from", "to")}
    blocks: list[Block] = [
        Filters([Field(name, name) for name in _FILTERS], kept=kept),
        Timeline(bars, start, end, links, note if bars else "", counts),
        tasks.table("Attempts in view", in_view(), view, 10),
    ]
    if low is None and filters.keys() <= {"job"} and workers:
        latest = max(workers, key=lambda each: each["last"])
        blocks.append(
            view.settled(("path", latest["job_id"]), lambda: path_table(evidence, latest["job_id"]))
        )
    return blocks


def _bars(choice: Choice, start: int, width: int | None, now: int) -> tuple[list[Attempt], list[int]]:
    """Attempts share a bar if they have one worker and state, begin within one `width`, and last about as long."""
    if width is None:
        rows = choice.select(_COLUMNS)
        return [attempts.from_row(list(row.values()), now) for row in rows], [1] * len(rows)
    shared = {
        "entity_id": "any_value(entity_id)", "attempt": "0", "label": "arg_max(label, ran)", "state": "state",
        "reason": "any_value(reason)", "job_id": "null", "node_id": "node_id", "worker_id": "worker_id",
        "submitted": "0", "started": "min(started)", "ended": f"max(coalesce(ended, {now}))", "parent": "null",
        "actor": "any_value(actor)", "arguments": "null",
    }  # fmt: skip
    columns = ", ".join(f"{shared[name]} as bar_{name}" for name in attempts.COLUMNS)
    alike = f"node_id, worker_id, state, greatest(started - {start}, 0) // {width}, floor(log2(ran // {width} + 1))"
    rows = choice.select(f"{columns}, count(*) as number", f"group by {alike}")
    counts = [row.pop("number") for row in rows]
    return [attempts.from_row(list(row.values()), now) for row in rows], counts


def _moves(view: View, start: int, end: int, first: int, workers: int) -> list[Href]:
    span = end - start

    def to(text: str, low: int, high: int) -> Href:
        return Href(text, view.but(**{"from": max(low, 1), "to": high, "attempts-in-view.page": None}))

    links = [to("Zoom in", start + span // 3, end - span // 3)]
    if "from" in view.query:
        links += [
            to("Zoom out", start - span, end + span),
            to("Earlier", start - span // 2, end - span // 2),
            to("Later", start + span // 2, end + span // 2),
            Href("Show all", view.but(**{"from": None, "to": None})),
        ]
    if first:
        links.append(Href("Previous workers", view.but(workers=max(first - MOST_WORKERS, 0) or None)))
    if first + MOST_WORKERS < workers:
        links.append(Href("Next workers", view.but(workers=first + MOST_WORKERS)))
    return links


def path_table(evidence: Evidence, job_id: str | None) -> Table:
    choice = (
        Choice(evidence, {}).require("started is not null").require("job_id is not distinct from ?", job_id)
    )
    # Sorting one column to find where the last so many begin is several times quicker than sorting whole rows.
    before = choice.select("ended", f"order by ended desc nulls first limit 1 offset {MOST_ON_PATH}")
    if before:
        choice.require("ended is null or ended > ?", before[0]["ended"])
    found = choice.select(_COLUMNS, f"limit {MOST_ON_PATH}")
    last = [attempts.from_row(list(row.values()), evidence.now) for row in found]
    path = critical_path.critical_path(last)
    rows = [
        [
            step,
            Ref("task", attempt.task_id, attempt.label),
            critical_path.AFTER[after],
            Duration(waited),
            Duration(ran),
        ]
        for step, (attempt, after, waited, ran) in enumerate(path, 1)
    ]
    waited, ran = (wording.duration(sum(getattr(each, part) for each in path)) for part in ("waited", "ran"))
    note = wording.paragraph(
        f"This chain leads to the job's latest task: {ran} running and {waited} waiting." if path else "",
        f"This covers its last {MOST_ON_PATH:,} attempts, and `obsray timeline` all." if before else "",
    )
    columns = ["Step", "Task", "Came after", "Waited", "Ran"]
    return Table("Critical path", columns, rows, "No task has run.", note=note, page_size=10)


PAGES = [Page("/timeline", "Timeline", timeline, place=20)]
