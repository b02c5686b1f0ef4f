"""What a job's page adds: its progress, its charts, its critical path, and how it differs from its last run."""

import functools
from collections.abc import Iterator

from obsray.dashboard import usage
from obsray.dashboard.pages import tasks, timeline
from obsray.explain import timing
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import Block, Cell, Duration, Href, Size, Stats, Table, Text
from obsray.explain.pages.page import View, url
from obsray.explain.profiles import comparison
from obsray.explain.profiles.runs import Run, Work
from obsray.history.model import HistoryError
from obsray.history.readers.history import History


class CountedRun(Run):
    """A run whose attempts are added up as columns, which is many times quicker for a large job."""

    @functools.cached_property
    def work(self) -> dict[str, Work]:
        return {
            each["label"] or "task": Work(
                each["attempts"], each["retries"], each["ran_in_all"] / 1e9, each["waited_to_start"] / 1e9,
                each["cpu_seconds"], each["peak_memory_bytes"], each["input_bytes"],
            )
            for each in tasks.by_label(self.evidence, self.job.entity_id)
        }  # fmt: skip


def _job(job: Record, view: View) -> list[Block]:
    evidence, job_id = view.evidence, job.entity_id
    totals = tasks.by_label(evidence, job_id)
    period = view.period(job.started, job.ended)

    def total(name: str) -> int:
        return sum(each[name] or 0 for each in totals)

    waited, ran = timing.waited_and_ran(job, evidence.now)
    figures: list[tuple[str, Cell] | tuple[str, Cell, str]] = [
        ("Waited to start", Duration(waited)),
        ("Ran", Duration(ran)),
        ("Tasks finished", total("FINISHED"), url("/tasks", job=job_id, state="FINISHED")),
        ("Tasks failed", total("FAILED") - total("retries"), url("/tasks", job=job_id, state="FAILED")),
        ("Retries", total("retries")),
        ("CPU time of tasks", Duration(total("cpu_seconds") * 1e9)),
    ]
    return [
        Stats(figures),
        tasks.progress(totals, job_id),
        *usage.task_charts(evidence, period, job_id),
        *usage.process_charts(view, period, "label", job_id=job_id),
        view.settled(("path", job_id), lambda: timeline.path_table(evidence, job_id)),
        *_difference(job, view),
    ]


def _difference(job: Record, view: View) -> list[Block]:
    """A job that still runs is not compared, since it has done only a part of its work."""
    if job.open or "pid" not in job.attributes:
        return []
    compare = functools.partial(_compare, CountedRun(job, view.evidence), view)
    return compare() if view.site is None else view.site.remember(("diff", job.entity_id), compare)


def _histories(view: View, before: int) -> Iterator[tuple[str, Evidence]]:
    """This one, and then the others of the home, the newest first; each with where its pages are."""
    yield "", view.evidence
    for folder in reversed(view.site.clusters(archived=False) if view.site else []):
        info = folder.info()
        if info and info.started < before and info.cluster_id != view.history.cluster_id:
            try:
                yield f"/cluster/{folder.name}", Evidence(History.open(folder, catch_up=False))
            except HistoryError:
                continue  # One damaged history must not hide the others.


def _compare(run: Run, view: View) -> list[Block]:
    for place, evidence in _histories(view, run.job.started):
        for job in sorted(evidence.records("job", limit=None), key=lambda each: -each.started):
            earlier = CountedRun(job, evidence)
            if (
                job.started < run.job.started
                and job.ended
                and "pid" in job.attributes
                and run.is_of_same_script(earlier)
            ):
                return _blocks(comparison.diff(earlier, run), url(f"{place}/job/{job.entity_id}"))
    return [Text("", "No earlier run of this script is kept, so there is nothing to compare it with.")]


def _blocks(diff: comparison.Diff, earlier: str) -> list[Block]:
    labels = [
        [
            each.label, each.before.attempts, each.after.attempts, Duration(each.before_seconds * 1e9),
            Duration(each.after_seconds * 1e9), Size(each.before.peak_memory_bytes), Size(each.after.peak_memory_bytes),
        ]
        for each in diff.labels
    ]  # fmt: skip
    functions = [
        [each.function, f"{each.file.rpartition('/')[2]}:{each.line}" * bool(each.file),
         Duration(each.before_seconds * 1e9), Duration(each.after_seconds * 1e9)]
        for each in diff.functions
    ]  # fmt: skip
    columns = [
        "Label",
        "Attempts then",
        "Attempts now",
        "Ran then",
        "Ran now",
        "Peak memory then",
        "Peak memory now",
    ]
    summary = diff.summary.replace(f"job {diff.before.job_id}", "the last run")
    link = Href("The last run", earlier)
    blocks: list[Block] = [
        Table("Difference from the last run", columns, labels, links=[link], lead=summary, page_size=10)
    ]
    if functions:
        blocks.append(Table("Time by function", ["Function", "Place", "Then", "Now"], functions, page_size=5))
    if len(diff.changes) > 3:
        blocks.append(
            Table(
                "What changed",
                ["Kind", "Message"],
                [[c.kind, c.summary.replace("`", "")] for c in diff.changes],
                page_size=10,
            )
        )
    return blocks


PANELS = {"job": _job}
