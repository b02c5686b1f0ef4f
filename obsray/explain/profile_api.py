"""`obsray.profile`, `obsray.diff`, `obsray.top` and `obsray.memory`: what the commands of those names print."""

import os
from pathlib import Path

from obsray.base import current
from obsray.events import Cluster, open_history
from obsray.explain import subjects
from obsray.explain.evidence import Evidence
from obsray.explain.profile_subjects import scope_of
from obsray.explain.profiles import comparison, formats, runs, samples, stored_objects, usage
from obsray.explain.profiles.comparison import Diff
from obsray.explain.profiles.model import Profile
from obsray.explain.profiles.stored_objects import CallSite
from obsray.explain.profiles.usage import TopRow
from obsray.history.times import Time, parse_time


def profile(
    subject: object = None,
    *,
    job: str | None = None,
    since: Time | None = None,
    until: Time | None = None,
    all_frames: bool = False,
    output: str | os.PathLike[str] | None = None,
    cluster: Cluster = None,
) -> Profile:
    """Say where some work spent its time, by function. With no subject, it is all the work of the cluster.

    The subject is an object reference, an actor handle, an id or a label. `output` is a file to write as well,
    whose name ends in `.html`, `.speedscope.json` or `.pprof`. `cluster` is as for `obsray.why`.
    """
    write = None if output is None else formats.writer_for(os.fspath(output))
    name = None if subject is None else subjects.name_of(subject)
    begin, end = (None if time is None else parse_time(time) for time in (since, until))
    evidence = Evidence(open_history(cluster))
    found = samples.read(
        scope_of(name, evidence, job), evidence, since=begin, until=end, all_frames=all_frames
    )
    if write is not None and output is not None:
        Path(output).write_bytes(write(found))
    return found


def diff(before: str | None = None, after: str | None = None, *, cluster: Cluster = None) -> Diff:
    """Compare two jobs, by their ids. With one, compare it with the run of its script before it.

    With none, it takes the last two runs of the newest job's script. That job is sought in `cluster`, or in the
    connected cluster, or else in the whole home.
    """
    first = Evidence(open_history(cluster)) if cluster or current.session else None
    return comparison.diff(*runs.pair(before, after, first))


def top(*, at: Time | None = None, cluster: Cluster = None) -> list[TopRow]:
    """Say what each running task, actor and driver uses. For an ended cluster, the default is its busiest moment."""
    history = open_history(cluster)
    moment = parse_time(at) if at is not None else None if history.live else usage.busiest(history)
    return usage.top_at(history, moment)


def memory(*, at: Time | None = None, cluster: Cluster = None) -> list[CallSite]:
    """Group the stored objects by the line that made them. For an ended cluster, the default is its fullest moment."""
    evidence = Evidence(open_history(cluster))
    return stored_objects.call_sites(stored_objects.moment(evidence, None if at is None else parse_time(at)))
