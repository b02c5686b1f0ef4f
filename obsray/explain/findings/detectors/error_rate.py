"""ERROR_RATE: tasks or actor calls of one label that keep raising, even if retries or their callers hide it."""

import collections
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Window
from obsray.explain.model import Finding
from obsray.explain.wording import SECOND

LEAST_FAILURES, LEAST_SHARE = 10, 0.1
_MOST_READ = 200


def find(window: Window) -> Iterator[Finding]:
    failures = window.event_table(["time", "job_id", "label", "reason"], "task.failed", SUSTAINED)
    groups = failures.group_by(["job_id", "label", "reason"], use_threads=False)
    for group in groups.aggregate([("time", "count"), ("time", "min"), ("time", "max")]).to_pylist():
        label, failed = group["label"], group["time_count"]
        # One burst is a failure, and `why` reports it as such. A rate goes on.
        if group["reason"] != "EXCEPTION" or failed < LEAST_FAILURES or not label:
            continue
        if group["time_max"] - group["time_min"] < SUSTAINED * SECOND // 2:
            continue
        total = failed + window.count("task.finished", SUSTAINED, label=label)
        if failed < LEAST_SHARE * total:
            continue
        events = window.events("task.failed", SUSTAINED, label=label, reason="EXCEPTION", limit=_MOST_READ)
        kind = collections.Counter(event.attributes.get("error_type") for event in events).most_common(1)[0][
            0
        ]
        last = next(event for event in reversed(events) if event.attributes.get("error_type") == kind)
        message = wording.first_line(last.message)
        error = message if message.startswith(kind or "") else f"{kind}: {message}"
        yield Finding(
            **Culprit.of(last)._replace(job_id=group["job_id"])._asdict(),
            key=label,
            since=group["time_min"],
            summary=f"{failed:,} of the last {total:,} attempts of {label} failed ({failed / total:.0%}), in "
            f"{SUSTAINED} s. "
            f"The commonest error is {wording.sentence(error)}",
            advice=f"`obsray why {wording.short(last.entity_id or '')}` shows the traceback of one.",
            affected=[key for key in [last.attributes.get("actor")] if key],
            evidence={"errors": failed, "attempts": total, "error_type": kind},
        )


DETECTORS = [Detector("ERROR_RATE", "error rates", find, "task")]
