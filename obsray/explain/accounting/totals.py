"""Adding up charges over clusters, by user, job or label."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from obsray.explain.accounting import holdings, tasks
from obsray.explain.accounting.charges import Charge, Period
from obsray.explain.accounting.processes import Processes
from obsray.explain.evidence import Evidence, Record

Key = Literal["user", "job", "label"]
FIGURES = ("cpu_seconds_reserved", "cpu_seconds_used", "gpu_seconds_reserved")


def charges(evidence: Evidence, since: int) -> Iterator[Charge]:
    """Work in a placement group is charged with what it asked for, and the group with the rest of its bundles."""
    history, period = evidence.history, Period(since, evidence.now)
    if period.now <= since:
        return
    processes, groups = Processes(history, period), holdings.groups(history, period)
    work = itertools.chain(
        tasks.charges(history, period, processes), holdings.actors(history, period, processes)
    )
    for charge in work:
        if charge.group is not None and (group := groups.get(charge.group)) is not None:
            groups[charge.group] = group._replace(
                cpu_reserved=max(group.cpu_reserved - charge.cpu_reserved, 0.0),
                gpu_reserved=max(group.gpu_reserved - charge.gpu_reserved, 0.0),
            )
        yield charge
    yield from (group for group in groups.values() if group.cpu_reserved or group.gpu_reserved)


def _of_submission(charge: Charge, jobs: Mapping[str, Record]) -> Charge:
    """A submitted job's command runs in an actor that is named by the job's id, and belongs to a helper job."""
    helper, submitted = jobs.get(charge.job_id or ""), jobs.get(charge.label or "")
    if helper and submitted and (helper.label or "").startswith("resources of "):
        return charge._replace(job_id=submitted.entity_id, label=submitted.label)
    return charge


class Totals:
    """The rows of `obsray usage`, to which one cluster is added at a time."""

    def __init__(self, by: Key, since: int) -> None:
        self._by, self._since = by, since
        self._rows: dict[object, dict[str, Any]] = {}

    def add(self, evidence: Evidence) -> None:
        """Adds nothing if the history cannot be read to its end."""
        found = list(charges(evidence, self._since))
        jobs = {job.entity_id: job for job in evidence.records("job", limit=None)} if found else {}
        cluster_id = evidence.history.cluster_id
        for charge in (_of_submission(each, jobs) for each in found):
            job = jobs.get(charge.job_id or "")
            about = {"user": job and job.attributes.get("user")}
            if self._by == "label":
                about = {"label": charge.label}
            elif self._by == "job":
                name = job and (job.attributes.get("submission_id") or job.label)
                about = {"job": charge.job_id, **about, "name": name, "cluster": cluster_id}
            row = self._rows.setdefault(tuple(about.values()), about | dict.fromkeys(FIGURES, 0.0))
            amounts = (charge.cpu_reserved, charge.cpu_used, charge.gpu_reserved)
            for figure, amount in zip(FIGURES, amounts, strict=True):
                # A sum of only the known parts would make the rest look idle.
                row[figure] = None if amount is None or row[figure] is None else row[figure] + amount

    def rows(self) -> list[dict[str, Any]]:
        """The largest reservation first."""
        ordered = sorted(self._rows.values(), key=lambda row: [-(row[figure] or 0) for figure in FIGURES])
        return [
            row | {figure: row[figure] and round(row[figure], 3) for figure in FIGURES} for row in ordered
        ]
