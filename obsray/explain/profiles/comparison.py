"""How one run of a job differs from another: in time, and in what might explain that."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from obsray.base import formatting
from obsray.explain import wording
from obsray.explain.profiles import stacks
from obsray.explain.profiles.runs import Run, Work
from obsray.history.model import iso
from obsray.telemetry.records import Frame

NOTICEABLE_SECONDS, NOTICEABLE_SHARE = 0.1, 0.1
"""A difference counts if it is at least this long, and at least this share of the larger figure."""
_MOST_FUNCTIONS = 100


class Job(msgspec.Struct):
    job_id: str
    cluster_id: str
    label: str | None
    state: str | None
    started: str
    seconds: float


class LabelChange(msgspec.Struct):
    """The seconds are run times, added up over the label's attempts."""

    label: str
    before_seconds: float
    after_seconds: float
    before: Work
    after: Work


class FunctionChange(msgspec.Struct):
    """Sampled time in one of the user's functions, with the packages that it calls."""

    function: str
    file: str
    line: int
    before_seconds: float = 0.0
    after_seconds: float = 0.0


class Change(msgspec.Struct):
    kind: str
    """code, package, python, arguments, input, tasks, retries, nodes or state."""
    name: str
    before: Any
    after: Any
    summary: str


class Diff(msgspec.Struct):
    """`labels` and `functions` have the largest change first."""

    summary: str
    before: Job
    after: Job
    labels: list[LabelChange]
    functions: list[FunctionChange]
    changes: list[Change]

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def __str__(self) -> str:
        return self.summary


def diff(before: Run, after: Run) -> Diff:
    labels = [
        LabelChange(label, round(old.run_seconds, 6), round(new.run_seconds, 6), old, new)
        for label in sorted({*before.work, *after.work})
        for old, new in [(before.work.get(label, Work()), after.work.get(label, Work()))]
    ]
    labels.sort(key=lambda each: -abs(each.after_seconds - each.before_seconds))
    found = Diff(
        "",
        _job(before),
        _job(after),
        labels,
        _functions(before, after),
        list(_changes(before, after, labels)),
    )
    found.summary = summary(found)
    return found


def is_noticeable(before: float, after: float) -> bool:
    return abs(after - before) >= max(NOTICEABLE_SECONDS, NOTICEABLE_SHARE * max(before, after))


def _job(run: Run) -> Job:
    job = run.job
    return Job(
        job.entity_id, run.evidence.history.cluster_id, job.label, job.state, iso(job.started), run.seconds
    )


def _functions(before: Run, after: Run) -> list[FunctionChange]:
    """Empty unless both runs were sampled. A function is known by its name and its file's, since scripts move."""
    if not (before.profile.spent and after.profile.spent):
        return []
    found: dict[tuple[str, str], FunctionChange] = {}
    for run, column in ((after, "after_seconds"), (before, "before_seconds")):
        for (frame,), seconds, *_ in run.profile.by_users_function():
            is_script = frame.file == run.job.attributes.get("script")
            key = (frame.function, "" if is_script else frame.file.rpartition("/")[2])
            row = found.setdefault(key, FunctionChange(frame.function, frame.file, frame.line))
            setattr(row, column, round(getattr(row, column) + seconds, 4))
    return sorted(found.values(), key=lambda row: -abs(row.after_seconds - row.before_seconds))[
        :_MOST_FUNCTIONS
    ]


def _changes(before: Run, after: Run, labels: list[LabelChange]) -> Iterator[Change]:
    old, new = before.job.attributes, after.job.attributes
    old_code, new_code = before.code(), after.code()
    for name in sorted(old_code.keys() & new_code.keys()):
        if old_code[name] != new_code[name]:
            yield Change("code", name, old_code[name], new_code[name], f"The code of `{name}` changed.")
    if "packages" in old and "packages" in new:  # An older history has none of these.
        if old["arguments"] != new["arguments"]:
            were, are = (" ".join(each["arguments"]) or "none" for each in (old, new))
            text = f"The arguments changed from `{were}` to `{are}`."
            yield Change("arguments", "arguments", old["arguments"], new["arguments"], text)
        yield from _versions("python", {"Python": old["python"]}, {"Python": new["python"]})
        yield from _versions("package", old["packages"], new["packages"])
        yield from _inputs(labels)
    for each in labels:
        was, now = (work.attempts - work.retries for work in (each.before, each.after))
        if was != now:
            yield Change(
                "tasks",
                each.label,
                was,
                now,
                f"The number of `{each.label}` tasks went from {was:,} to {now:,}.",
            )
        if (was := each.before.retries) != (now := each.after.retries):
            yield Change(
                "retries",
                each.label,
                was,
                now,
                f"The retries of `{each.label}` went from {was:,} to {now:,}.",
            )
    if (had := _capacity(before)) != (has := _capacity(after)):
        yield Change("nodes", "nodes", had, has, f"The cluster went from {had} to {has}.")
    if before.job.state != after.job.state:
        text = f"The earlier run {wording.state(before.job.state)}, and the later {wording.state(after.job.state)}."
        yield Change("state", "state", before.job.state, after.job.state, text)


def _versions(kind: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Change]:
    for name in sorted({*old, *new}):
        if (was := old.get(name)) != (now := new.get(name)):
            what = (
                f"went from {was} to {now}"
                if was and now
                else f"{was} was removed"
                if was
                else f"{now} was added"
            )
            yield Change(kind, name, was, now, f"{name} {what}.")


def _inputs(labels: list[LabelChange]) -> Iterator[Change]:
    for each in labels:
        if each.before.attempts and each.after.attempts:
            was, now = (work.input_bytes // work.attempts for work in (each.before, each.after))
            if abs(now - was) > max(1024, NOTICEABLE_SHARE * max(was, now)):
                sizes = [formatting.size(size) if size else "under 1 KiB" for size in (was, now)]
                text = f"The input of each `{each.label}` task went from {sizes[0]} to {sizes[1]}."
                yield Change("input", each.label, was, now, text)


def _capacity(run: Run) -> str:
    nodes, total = run.nodes(), collections.Counter[str]()
    for resources in nodes:
        total.update({name: resources[name] for name in ("CPU", "GPU") if resources.get(name)})
    return f"{formatting.count(len(nodes), 'node')} with {wording.resources(total)}"


def summary(found: Diff) -> str:
    before, after, took = found.before, found.after, formatting.seconds
    verb = "has run for" if after.state == "RUNNING" else "took"
    opening = f"{after.label} {verb} {took(after.seconds)} in job {after.job_id}"
    if is_noticeable(before.seconds, after.seconds) and min(before.seconds, after.seconds) > 0:
        slower = after.seconds > before.seconds
        ratio = after.seconds / before.seconds
        how = f"{ratio:.1f} times as long as" if slower else f"{1 - ratio:.0%} less than"
        sentences = [f"{opening}, {how} the {took(before.seconds)} of job {before.job_id}."]
    else:
        sentences = [f"{opening}, about the same as the {took(before.seconds)} of job {before.job_id}."]
    queued = max(
        found.labels, key=lambda each: each.after.wait_seconds - each.before.wait_seconds, default=None
    )
    if label := next(
        (each for each in found.labels if is_noticeable(each.before_seconds, each.after_seconds)), None
    ):
        sentences.append(
            f"The run time of `{label.label}` went from {took(label.before_seconds)} to {took(label.after_seconds)}."
        )
    elif (
        queued
        and is_noticeable(queued.before.wait_seconds, queued.after.wait_seconds)
        and after.seconds > before.seconds
    ):
        waits = [took(work.wait_seconds) for work in (queued.before, queued.after)]
        sentences.append(
            f"The time that `{queued.label}` waited to start went from {waits[0]} to {waits[1]}."
        )
    if found.functions and is_noticeable((top := found.functions[0]).before_seconds, top.after_seconds):
        where = stacks.describe(
            Frame(top.function, top.file, top.line, 0, "") if top.file else stacks.RUNTIME
        )
        sentences.append(
            f"The largest change is in {where}, from {took(top.before_seconds)} to {took(top.after_seconds)}."
        )
    sentences += [change.summary for change in found.changes[:3]]
    if (more := len(found.changes) - 3) > 0:
        sentences.append(f"There {'is' if more == 1 else 'are'} {formatting.count(more, 'more change')}.")
    return " ".join(sentences)
