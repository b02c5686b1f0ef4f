"""How the build of a runtime environment stands."""

from obsray.explain import endings, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis


def runtime_env(record: Record, evidence: Evidence) -> Diagnosis:
    title = f"The runtime environment ({record.label})"
    where = f" on node {wording.short(record.node_id)}" if record.node_id else ""
    lasted = wording.duration(evidence.lasted(record))
    if record.state == "RUNNING":
        return Diagnosis(
            wording.sentence(f"{title} has been building{where} for {lasted}, and is now {record.message}"),
            "RUNTIME_ENV",
            "A node builds an environment once, and later work finds it ready. "
            "To limit the wait, set config={'setup_timeout_seconds': ...} in the runtime_env.",
            trouble=False,
        )
    if record.state == "FAILED":
        first, _, rest = (record.message or "").partition("\n")
        last = rest.rpartition("\n")[2].strip()
        return Diagnosis(
            wording.paragraph(f"{title} could not be built{where}.", wording.sentence(f"{first} {last}")),
            advice="Correct the runtime_env, or install what the node lacks. The next use builds it again.",
            sections=endings.text_section("The installer's last lines", rest),
        )
    if record.state == "FINISHED":
        return Diagnosis(f"{title} was built{where} in {lasted}.", trouble=False)
    return Diagnosis(f"{title} was not finished{where}: its build was stopped after {lasted}.", trouble=False)


EXPLAINERS = {"runtime_env": runtime_env}
