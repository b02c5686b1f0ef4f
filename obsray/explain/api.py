"""`obsray.why` and `obsray.timeline`."""

import itertools
import os
from typing import Any, overload

from obsray.events import open_history
from obsray.explain import attempts, perfetto, subjects, survey
from obsray.explain.answers import Explanation, Report
from obsray.explain.evidence import Evidence


@overload
def why(subject: None = None, *, cluster: str | None = None) -> Report: ...
@overload
def why(subject: object, *, cluster: str | None = None) -> Explanation: ...
def why(subject: object = None, *, cluster: str | None = None) -> Explanation | Report:
    """Say why something waits, failed or was slow. With no subject, say what is wrong in the whole cluster.

    The subject is an object reference, an actor handle, a placement group, an id or a label. The answer prints
    as `obsray why` does. `cluster` is a cluster's id or a history folder. The default is the connected cluster,
    or else the newest one.
    """
    name = None if subject is None else subjects.name_of(subject)
    evidence = Evidence(open_history(cluster))
    return survey.survey(evidence) if name is None else subjects.explain(name, evidence)


def timeline(
    filename: str | os.PathLike[str] | None = None, *, job: str | None = None, cluster: str | None = None
) -> list[dict[str, Any]] | None:
    """Make a trace for Perfetto of what each worker ran. It is returned unless a file is named for it."""
    evidence = Evidence(open_history(cluster))
    job = job and attempts.job_named(job, evidence)
    slices = perfetto.trace(
        itertools.chain(attempts.ended(evidence, job), attempts.running(evidence, job)), evidence
    )
    if filename is None:
        return list(slices)
    perfetto.write(slices, filename)
    return None
