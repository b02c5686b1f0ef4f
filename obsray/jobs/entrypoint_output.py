"""The output of a submitted job that started no driver, as log lines. No process has written it to the history."""

from collections.abc import Iterator
from typing import Any

from obsray.history.model import Log
from obsray.history.readers import filters
from obsray.history.readers.history import History
from obsray.jobs import output
from obsray.runtime.environments import spec


def lines(history: History, name: str) -> list[Log] | None:
    """`None` unless `name` is such a job, and it has ended. Each line has the time of that ending."""
    meant = filters.ids_meant(history.snapshot, name)
    job = next(iter(history.lookup(meant)), None) if len(meant) == 1 else None
    if job is None or job.attributes.get("type") != "submission" or job.ended is None:
        return None
    # Away from the head's files, only the last lines of a job that failed are known.
    text = (job.message or "").partition("\n")[2]
    if history.folder is not None:
        folder = history.folder.private / "jobs" / spec.fingerprint(job.attributes["submission_id"])
        text = output.read(folder, 0, 1 << 40, final=True)[0] or text
    return [
        Log(
            number,
            f"{job.entity_id}:{number}",
            job.ended,
            line,
            "stdout",
            "info",
            "jobs",
            job.entity_id,
            job.node_id,
        )
        for number, line in enumerate(text.splitlines(), 1)
    ]


def matching(found: list[Log], given: dict[str, Any]) -> Iterator[Log]:
    wanted = filters.parse(filters.LogFilters, given)
    found = [
        line
        for line in found
        if wanted.stream in (None, line.stream)
        and wanted.severity in (None, "debug", "info")
        and (wanted.contains or "") in line.body
        and line.cursor > (wanted.after or 0)
        and (not isinstance(wanted.since, int) or line.time >= wanted.since)
        and (not isinstance(wanted.until, int) or line.time < wanted.until)
    ]
    if wanted.limit is None or wanted.after is not None:
        return iter(found[: wanted.limit])
    return iter(found[max(len(found) - wanted.limit, 0) :])
