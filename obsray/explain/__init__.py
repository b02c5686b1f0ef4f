"""Answers read from the history: why something waits, failed or was slow, and where a job's time went."""

import itertools
import os
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from obsray.explain.model import Explanation, Report

__all__ = ["timeline", "why"]


@overload
def why(subject: None = None, *, cluster: str | None = None) -> "Report": ...
@overload
def why(subject: object, *, cluster: str | None = None) -> "Explanation": ...
def why(subject: object = None, *, cluster: str | None = None) -> "Explanation | Report":
    """Explain a reference, an actor handle, a placement group, an id or a label; or else the whole cluster.

    The answer prints as `obsray why` does. `cluster` is an id or a history folder; by default it is the
    connected cluster, or the newest.
    """
    from obsray.events import open_history
    from obsray.explain import subjects, survey
    from obsray.explain.evidence import Evidence

    name = None if subject is None else subjects.name_of(subject)
    evidence = Evidence(open_history(cluster))
    return survey.survey(evidence) if name is None else subjects.explain(name, evidence)


def timeline(
    filename: str | os.PathLike[str] | None = None, *, job: str | None = None, cluster: str | None = None
) -> list[dict[str, Any]] | None:
    """Task attempts by worker, as a trace that Perfetto opens: written to a file, or else returned."""
    from obsray.events import open_history
    from obsray.explain import attempts, perfetto
    from obsray.explain.evidence import Evidence

    evidence = Evidence(open_history(cluster))
    job = job and attempts.job_named(job, evidence)
    slices = perfetto.trace(
        itertools.chain(attempts.ended(evidence, job), attempts.running(evidence, job)), evidence
    )
    if filename is None:
        return list(slices)
    perfetto.write(slices, filename)
    return None
