"""From a stored event to what a message says about it."""

import re
from collections.abc import Sequence

from obsray.base import terminal
from obsray.explain import chain, wording
from obsray.explain.evidence import Event, Evidence
from obsray.explain.notifications.outbox import Trouble
from obsray.telemetry.secrets import Secrets

_VARYING = re.compile(r"\b[0-9a-f]{8,}\b|\d+")
"""What differs between failures that are equal: ids and numbers."""


def of_finding(opened: Event, evidence: Evidence, secrets: Secrets) -> Trouble:
    title = (opened.reason or "") + (f" in {wording.first_line(opened.label, 80)}" if opened.label else "")
    return Trouble(
        f"finding {opened.reason} {opened.attributes.get('key') or opened.entity_id}",
        opened.entity_id or "",
        "error" if opened.severity == "error" else "warning",
        plain(title, secrets),
        _text([opened.message, opened.attributes.get("advice")], opened, evidence, secrets),
        lasts=True,
    )


def how_it_ended(closed: Event, secrets: Secrets) -> str:
    verb = "Cleared" if closed.attributes.get("ending") == "CLEARED" else "Ended"
    return plain(wording.paragraph(f"{verb}.", wording.sentence(closed.message)), secrets)


def of_deadlock(event: Event, evidence: Evidence, secrets: Secrets) -> Trouble:
    labels = sorted({each["label"] or "" for each in event.attributes["cycle"]})
    title = f"DEADLOCK in {wording.first_line(event.label, 80)}"
    text = _text([event.message], event, evidence, secrets)
    return Trouble(f"deadlock {labels}", event.id, "error", plain(title, secrets), text)


def of_failed_job(failed: Event, evidence: Evidence, secrets: Secrets) -> Trouble:
    """A submitted job and its driver both fail. They have one root cause, and count as one case."""
    job = evidence.as_left_by(failed)
    assert job is not None
    answer = chain.explain(job, evidence)
    root, script = answer.root, next(link for link in reversed(answer.chain) if link.entity == "job")
    cause = evidence.record(root.entity_id) or job
    # Each submission has a label of its own, and says what went wrong in the last line of its output.
    if cause.attributes.get("type") == "submission":
        where, error = "", (cause.message or "").strip().rpartition("\n")[2]
    else:
        where, error = script.label or "", f"{wording.own_label(root)} {wording.first_line(cause.message)}"
    sentences = [
        answer.summary,
        "" if root is answer.chain[0] else f"Root cause: {root.summary}",
        answer.advice,
    ]
    return Trouble(
        plain(f"job {where} {root.reason} {_VARYING.sub('#', error)}", secrets),
        job.attributes.get("submission_id") or job.entity_id,
        "error",
        plain(f"Job {wording.first_line(job.label, 80)} failed", secrets),
        _text(sentences, failed, evidence, secrets),
        script=script.label,
    )


def plain(text: str, secrets: Secrets) -> str:
    """One line, which may be a mail's header."""
    return terminal.safe(secrets.hide(text))


def _text(sentences: Sequence[str | None], event: Event, evidence: Evidence, secrets: Secrets) -> str:
    command = f"obsray why {event.entity_id} --cluster {wording.short(evidence.history.cluster_id)}"
    return "\n".join(
        [*(plain(each, secrets) for each in sentences if each), f"For the details, run: {command}"]
    )
