"""Why a Tune trial was stopped, paused, copied or failed, and how an experiment stands."""

from collections import Counter
from collections.abc import Iterable

from obsray.explain import endings, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section

_MOST_TRIALS = 10_000
_RESTORE = "To continue, call Tuner.restore({path!r}, trainable=...). Finished trials do not run again."


def shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def trials_of(experiment: Record, evidence: Evidence) -> list[Record]:
    return evidence.records("trial", attributes={"experiment": experiment.entity_id}, limit=_MOST_TRIALS)


def ranked(experiment: Record, trials: Iterable[Record]) -> list[Record]:
    """Those that have a score, the best first. After a restore, the best of the earlier trials are among them."""
    earlier = [
        Record(
            entity="trial",
            entity_id=each["id"],
            label=each["label"],
            started=experiment.started,
            attributes=each,
        )
        for each in experiment.attributes.get("best_before") or ()
    ]
    scored = [trial for trial in (*earlier, *trials) if trial.attributes.get("score") is not None]
    return sorted(
        scored, key=lambda t: t.attributes["score"], reverse=experiment.attributes.get("mode") == "max"
    )


def decisions(trial: Record, evidence: Evidence) -> list[Event]:
    kinds = ("continued", "paused", "exploited", "restarting", "stopped", "finished", "failed")
    found = (
        event for kind in kinds for event in evidence.events(trial.entity_id, name=f"trial.{kind}", limit=50)
    )
    return sorted((event for event in found if event.message), key=lambda event: event.cursor)


def _restore_advice(trial: Record, evidence: Evidence) -> str:
    experiment = evidence.record(trial.attributes.get("experiment", ""), "experiment")
    return _RESTORE.format(path=experiment.attributes.get("path")) if experiment else ""


def _live(record: Record, evidence: Evidence, name: str) -> Diagnosis:
    if record.state == "RUNNING":
        done = record.attributes.get("iteration")
        last = evidence.events(record.entity_id, name="trial.reported", limit=1)
        progress = (
            f"It reported iteration {done} {wording.duration(evidence.now - last[0].time)} ago."
            if last
            else "It has not reported yet."
        )
        return Diagnosis(f"{name} is running. {progress}", reason="", trouble=False)
    if record.state == "PAUSED":
        if record.reason in ("INTERRUPTED", "FAIL_FAST"):
            return Diagnosis(
                f"{name} was interrupted.", advice=_restore_advice(record, evidence), trouble=False
            )
        paused = evidence.events(record.entity_id, name="trial.paused", limit=1)
        return Diagnosis(
            f"{name} is {wording.sentence(paused[-1].message if paused else 'paused')}", trouble=False
        )
    starting = evidence.events(record.entity_id, name="trial.starting", limit=1)
    if not starting or starting[0].attributes["version"] != record.attributes["version"]:
        return Diagnosis(f"{name} is waiting for its turn to start.", trouble=False)
    asked, waited = starting[0].attributes, wording.duration(evidence.now - starting[0].time)
    wait = evidence.wait_of(asked["actor"])
    return Diagnosis(
        f"{name} has waited {waited} for its actor, which needs {wording.resources(asked['resources'])}.",
        reason=wait.reason if wait else None,
        cause=asked["actor"],
        trouble=bool(wait and wait.reason == "INFEASIBLE"),
    )


def _ended(record: Record, evidence: Evidence, name: str) -> Diagnosis:
    iterations = wording.count(record.attributes.get("iteration", 0), "iteration")
    message = wording.sentence(record.message)
    if record.inferred:
        return Diagnosis(
            f"{name} had done {iterations} when its driver ended.",
            cause=record.job_id,
            advice=_restore_advice(record, evidence),
        )
    if record.state == "FAILED":
        failures = record.attributes.get("failures", 1)
        times = f", {failures} times in all" if failures > 1 else ""
        if record.reason == "EXCEPTION":
            advice = "Fix the cause, then run it again with Tuner.restore(..., restart_errored=True)."
            return Diagnosis(f"{name} failed after {iterations}{times}: {message}", advice=advice)
        return Diagnosis(
            f"{name} lost its actor after {iterations}{times}.", cause=record.attributes.get("actor")
        )
    if record.reason == "OUTPERFORMED":
        verdict = f"was {message}" if message.startswith("stopped") else f"was stopped: {message}"
        return Diagnosis(f"{name} {verdict}", trouble=False)
    verb = "finished" if record.state == "FINISHED" else "was stopped"
    return Diagnosis(
        f"{name} {verb} after {iterations}" + (f": {message}" if message else "."), trouble=False
    )


def trial(record: Record, evidence: Evidence) -> Diagnosis:
    name, attributes = wording.titled(record), record.attributes
    diagnosis = _live(record, evidence, name) if record.ended is None else _ended(record, evidence, name)
    made = decisions(record, evidence)
    if copied := next((event for event in reversed(made) if event.name == "trial.exploited"), None):
        when = f"At iteration {copied.attributes['iteration']} it"
        diagnosis.summary = wording.paragraph(diagnosis.summary, f"{when} {wording.sentence(copied.message)}")
    sections = [
        Section(
            title,
            ["name", "value"],
            [[key, shown(value)] for key, value in (attributes.get(part) or {}).items()],
        )
        for title, part in (("Configuration", "config"), ("Last result", "metrics"))
    ]
    rows = [[wording.clock(e.time), shown(e.attributes.get("iteration")), e.message] for e in made[-20:]]
    sections.append(Section("Decisions", ["time", "iteration", "decision"], rows))
    if record.state == "FAILED" and record.reason == "EXCEPTION":
        sections += endings.text_section("Traceback", attributes.get("traceback"))
    diagnosis.sections = sections
    return diagnosis


def experiment(record: Record, evidence: Evidence) -> Diagnosis:
    trials, attributes = trials_of(record, evidence), record.attributes
    counts = Counter(each.state for each in trials)
    tally = wording.listing((f"{n} {wording.state(state, n)}" for state, n in counts.most_common()), 6)
    best = ranked(record, trials)[:5] if attributes.get("mode") else []
    before = attributes.get("finished_before")
    summary = wording.paragraph(
        f"{wording.titled(record)} {wording.state(record.state)}"
        + (f": {wording.sentence(record.message)}" if record.message else "."),
        f"Of its trials, {tally}." if tally else "" if before else "It has no trials yet.",
        f"It was restored, and {wording.count(before, 'trial')} had ended before that." if before else "",
        f"The best is {wording.named(best[0])}, with {attributes['metric']} "
        f"{shown(best[0].attributes['score'])}."
        if best
        else "",
    )
    rows = [
        [
            wording.named(t),
            shown(t.attributes["score"]),
            ", ".join(f"{k}={shown(v)}" for k, v in t.attributes["config"].items()),
        ]
        for t in best
    ]
    sections = [Section("Best trials", ["trial", attributes.get("metric") or "", "configuration"], rows)]
    sections += endings.text_section("Traceback", attributes.get("traceback"))
    failed = [each for each in trials if each.state == "FAILED" and not each.inferred]
    stuck = [each for each in trials if each.state == "PENDING"] if not counts["RUNNING"] else []
    cause = record.job_id if record.inferred else next((each.entity_id for each in (*stuck, *failed)), None)
    cut_short = record.inferred or record.reason in ("INTERRUPTED", "FAIL_FAST")
    advice = _RESTORE.format(path=attributes.get("path")) if cut_short else ""
    return Diagnosis(summary, advice=advice, cause=cause, sections=sections, trouble=record.state == "FAILED")


def attention(evidence: Evidence) -> Iterable[Record]:
    failed = evidence.records("trial", states=["FAILED"], limit=100)
    return [
        *(each for each in failed if not each.inferred),
        *evidence.records("experiment", states=["FAILED"]),
    ]


EXPLAINERS = {"trial": trial, "experiment": experiment}
