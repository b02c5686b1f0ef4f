"""How an RLlib algorithm stands: its returns, where its time goes, and what became of its runners."""

from collections.abc import Iterable

from obsray.explain import wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section

_PHASES = ("sampling", "learning", "weight_sync", "evaluation")
_FASTER = {
    "sampling": "Sampling takes most of its time: raise num_envs_per_env_runner or num_env_runners.",
    "learning": (
        "Learning takes most of its time: raise minibatch_size, lower num_epochs, or use a smaller network."
    ),
    "weight_sync": "Sending weights takes most of its time: raise rollout_fragment_length.",
    "evaluation": (
        "Evaluation takes most of its time: raise evaluation_interval, or lower evaluation_duration."
    ),
}


def _return(event: Event) -> str:
    mean = event.attributes.get("return_mean")
    return "none yet" if mean is None else f"{mean:.4g}"


def _progress(last: Event) -> tuple[str, str]:
    """In words, and the phase that took longest."""
    figures, seconds = last.attributes, last.attributes["seconds"]
    total = sum(seconds.values()) or 1
    shares = wording.listing(
        f"{seconds[name] / total:.0%} {wording.noun(name)}" for name in _PHASES if name in seconds
    )
    returns = (
        "no episode has ended" if figures["return_mean"] is None else f"the mean return is {_return(last)}"
    )
    text = (
        f"After {wording.count(figures['iteration'], 'iteration')} and {wording.count(figures['env_steps'], 'step')}, "
        f"{returns}. The last iteration took {wording.duration(total * wording.SECOND)}: {shares}."
    )
    return text, max(seconds, key=seconds.get, default="")


def _sections(iterations: list[Event], failures: list[Event]) -> list[Section]:
    rows = [
        [e.attributes["iteration"], e.attributes["env_steps"], _return(e)]
        + [wording.duration(e.attributes["seconds"].get(name, 0) * wording.SECOND) for name in _PHASES[:3]]
        for e in iterations
    ]
    columns = ["iteration", "steps", "mean return", "sampling", "learning", "weight sync"]
    lost = [[wording.clock(e.time), wording.short(e.attributes["actor"]), e.message] for e in failures[-10:]]
    return [
        Section("Last iterations", columns, rows),
        Section("EnvRunner failures", ["time", "actor", "message"], lost),
    ]


def algorithm(record: Record, evidence: Evidence) -> Diagnosis:
    def events(name: str, limit: int) -> list[Event]:
        return evidence.events(record.entity_id, name=f"algorithm.{name}", limit=limit)

    iterations, failures = events("iterated", 5), events("runner_failed", 1000)
    progress, slowest = _progress(iterations[-1]) if iterations else ("", "")
    name = f"{wording.titled(record)} on {record.attributes.get('env')}"
    replaced = f"Its EnvRunners have failed {wording.count(len(failures), 'time')}." if failures else ""
    sections = _sections(iterations, failures)
    latest = evidence.events(record.entity_id, limit=1)[-1]
    if record.inferred:
        return Diagnosis(
            wording.paragraph(f"{name} ended with its process, before `stop` was called.", progress),
            sections=sections,
            trouble=False,
        )
    if latest.name in ("algorithm.failed", "algorithm.errored"):
        sections.append(Section("Traceback", text=latest.attributes.get("traceback") or ""))
        summary = wording.paragraph(f"{name} failed: {wording.sentence(latest.message)}", progress, replaced)
        return Diagnosis(summary, reason="EXCEPTION", sections=sections)
    if latest.name == "algorithm.waiting":
        summary = wording.paragraph(f"{name} is waiting: {wording.sentence(latest.message)}", progress)
        return Diagnosis(summary, cause=latest.attributes["actor"], sections=sections)
    if record.state == "PENDING":
        actors = evidence.records("actor", states=["PENDING"], job_id=record.job_id)
        unplaced = [actor.entity_id for actor in actors if actor.label in ("EnvRunner", "LearnerActor")]
        waited = wording.duration(evidence.now - record.started)
        return Diagnosis(
            f"{name} has been starting for {waited}.", cause=next(iter(unplaced), None), trouble=False
        )
    running = record.state == "RUNNING"
    return Diagnosis(
        wording.paragraph(f"{name} {'is training' if running else 'has ended'}.", progress, replaced),
        reason="",
        advice=_FASTER.get(slowest, "") if running and not failures else "",
        cause=failures[-1].attributes["actor"] if failures and failures[-1].reason == "ACTOR_DIED" else None,
        sections=sections,
        trouble=False,
    )


def attention(evidence: Evidence) -> Iterable[Record]:
    return [record for record in evidence.records("algorithm", states=["FAILED"]) if not record.inferred]


EXPLAINERS = {"algorithm": algorithm}
