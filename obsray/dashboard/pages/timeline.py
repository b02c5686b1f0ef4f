"""Attempts by worker, a few thousand at a time."""

from obsray.explain import attempts, critical_path, wording
from obsray.explain.pages.blocks import Block, Duration, Field, Filters, Href, Ref, Table, Timeline
from obsray.explain.pages.page import Page, View

MOST_ATTEMPTS = 2000
MOST_STRETCHES = 15


def timeline(view: View) -> list[Block]:
    before = view.number("before")
    job = attempts.job_named(view.query["job"], view.evidence) if "job" in view.query else None
    ended, first_cursor = attempts.latest(view.evidence, MOST_ATTEMPTS, before=before, job=job)
    every = [*ended, *([] if before else attempts.running(view.evidence, job))]
    start = view.number("from") or min((attempt.started for attempt in every), default=0)
    end = view.number("to") or max((attempt.ended for attempt in every), default=0)
    shown = [attempt for attempt in every if attempt.started <= end and attempt.ended >= start]
    whole = {"from": None, "to": None}
    links = [
        *([Href("Zoom out", view.but(**whole))] if "from" in view.query else []),
        *([Href("Latest", view.but(before=None, **whole))] if before else []),
        *([Href("Earlier", view.but(before=first_cursor, **whole))] if first_cursor else []),
    ]
    note = f"{wording.count(len(shown), 'attempt')} in {wording.duration(end - start)}. Drag to zoom."
    blocks: list[Block] = [Filters([Field("job", "job")]), Timeline(shown, start, end, links, note)]
    if every and not before and not first_cursor:
        blocks.append(_critical_path(critical_path.critical_path(every)))
    return blocks


def _critical_path(path: list[critical_path.Stretch]) -> Table:
    kept = critical_path.longest(path, MOST_STRETCHES)
    rows = [
        [
            Ref("task", each.attempt.task_id, each.attempt.label),
            critical_path.AFTER[each.after],
            Duration(each.waited),
            Duration(each.ran),
        ]
        for each in kept
    ]
    note = f"The {len(kept)} longest of {len(path):,} steps, in order." if len(kept) < len(path) else ""
    return Table("Critical path", ["Task", "Came after", "Waited", "Ran"], rows, note=note)


PAGES = [Page("/timeline", "Timeline", timeline, place=20)]
