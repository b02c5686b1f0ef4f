"""One run of a job as `diff` compares it, and finding runs among the clusters of the home."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec

from obsray.base import layout
from obsray.explain import attempts
from obsray.explain.evidence import Evidence, Record
from obsray.explain.profiles import samples
from obsray.explain.profiles.model import Profile
from obsray.explain.profiles.scope import Scope
from obsray.history import clusters
from obsray.history.model import HistoryError, QueryError
from obsray.history.readers.history import History
from obsray.history.store.selection import Selection, one_of


class _Figures(msgspec.Struct, gc=False):
    submitted: int | None = None
    started: int | None = None
    ended: int | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    input_bytes: int = 0
    will_retry: bool = False


class Work(msgspec.Struct):
    """The ended attempts of one label."""

    attempts: int = 0
    retries: int = 0
    run_seconds: float = 0.0
    wait_seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    input_bytes: int = 0


class Run:
    """A job, and the history that holds it. It remembers what it has read, so one thread uses it."""

    def __init__(self, job: Record, evidence: Evidence) -> None:
        self.job, self.evidence = job, evidence
        self.seconds = evidence.lasted(job) / 1e9

    def is_of_same_script(self, other: "Run") -> bool:
        """By path where both have one, since many scripts are called `main.py`."""
        paths = [run.job.attributes.get("script") for run in (self, other)]
        return paths[0] == paths[1] if all(paths) else self.job.label == other.job.label

    @functools.cached_property
    def work(self) -> dict[str, Work]:
        found = collections.defaultdict[str, Work](Work)
        endings = Selection(attempts.FINAL, tests=[one_of("job_id", [self.job.entity_id])])
        decode = msgspec.json.Decoder(_Figures).decode
        for rows in self.evidence.history.snapshot.scan(
            "events", endings, ["label", "attributes", "corrects"]
        ):
            for label, text, corrects in zip(*(column.to_pylist() for column in rows.columns), strict=True):
                work, figures = found[label or "task"], decode(text or "{}")
                work.attempts += not corrects
                work.retries += figures.will_retry
                work.input_bytes += figures.input_bytes
                if figures.started and figures.ended:
                    work.run_seconds += max(figures.ended - figures.started, 0) / 1e9
                    work.wait_seconds += (
                        max(figures.started - (figures.submitted or figures.started), 0) / 1e9
                    )
                if figures.cpu_seconds is not None:
                    work.cpu_seconds = (work.cpu_seconds or 0.0) + figures.cpu_seconds
                if figures.peak_memory_bytes:
                    work.peak_memory_bytes = max(work.peak_memory_bytes or 0, figures.peak_memory_bytes)
        return dict(found)

    @functools.cached_property
    def profile(self) -> Profile:
        return samples.read(Scope("", job_id=self.job.entity_id), self.evidence)

    def code(self) -> dict[str, str]:
        sent = self.evidence.history.events(name="code.sent", job=self.job.entity_id)
        return {name: digest for event in sent for name, digest in event.attributes["digests"].items()}

    def nodes(self) -> list[dict[str, Any]]:
        """The resources of each node that the cluster had while the job ran."""
        began, ended = self.job.started, self.job.ended or self.evidence.now
        return [
            node.attributes.get("resources") or {}
            for node in self.evidence.records("node", limit=None)
            if node.started <= ended and (node.ended or ended) >= began
        ]


def newest_first(first: Evidence | None = None, archived: bool = True) -> Iterator[Run]:
    """The jobs with a driver, in `first`, the home and the archive. A history is opened once it may hold the next."""
    found = list(_runs_in(first)) if first else []
    known = clusters.known(warnings.warn) if archived else layout.clusters()
    others = [each for each in known if not first or each.name != first.history.cluster_id]
    for written, folder in sorted(
        ((clusters.last_written(each), each) for each in others), key=lambda pair: -pair[0]
    ):
        found.sort(key=lambda run: -run.job.started)
        while found and found[0].job.started > written:
            yield found.pop(0)
        with contextlib.suppress(HistoryError):  # One damaged history must not hide the others.
            found += _runs_in(Evidence(History.open(folder)))
    yield from sorted(found, key=lambda run: -run.job.started)


def _runs_in(evidence: Evidence) -> Iterator[Run]:
    jobs = sorted(evidence.records("job", limit=None), key=lambda job: -job.started)
    return (Run(job, evidence) for job in jobs if "pid" in job.attributes)


def earlier(run: Run) -> Iterator[Run]:
    """Earlier runs of the same script, the newest first."""
    others = newest_first(run.evidence)
    return (other for other in others if other.job.started < run.job.started and run.is_of_same_script(other))


def named(name: str, first: Evidence | None = None) -> Run:
    """By a job's id, the start of it or its submission id; else the newest job of that script or cluster."""
    if not name.strip():
        raise QueryError("a job's id is needed. `obsray list jobs` shows them.")
    matches, fallback = [], None
    for run in newest_first(first):
        if name.lower() == run.job.entity_id or name == run.job.attributes.get("submission_id"):
            return run
        if run.job.entity_id.startswith(name.lower()):
            matches.append(run)
        elif name == run.job.label or run.evidence.history.cluster_id.startswith(name.lower()):
            fallback = fallback or run
    if len(matches) > 1:
        raise QueryError(f"{name!r} begins the ids of {len(matches)} jobs. Give more of the id.")
    if (found := matches[0] if matches else fallback) is None:
        raise HistoryError(
            f"no cluster in {layout.home()} has a job {name!r}. `obsray list jobs` shows a cluster's."
        )
    return found


def pair(before: str | None, after: str | None, first: Evidence | None = None) -> tuple[Run, Run]:
    """With one name, that run and the one before it. With none, the newest job, of `first` if that is given."""
    if before is not None and after is not None:
        return named(before, first), named(after, first)
    name = before if after is None else after
    if (
        later := next(_runs_in(first) if first else newest_first(), None)
        if name is None
        else named(name, first)
    ) is None:
        raise HistoryError("no job has run here yet, so there is nothing to compare.")
    if (previous := next(earlier(later), None)) is None:
        raise HistoryError(
            f"job {later.job.entity_id} is the only run of {later.job.label} in {layout.home()}. "
            "Run it again, or name two jobs: `obsray diff A B`."
        )
    return previous, later
