"""An application's versions, as its events tell them."""

import dataclasses

from obsray.explain.evidence import Evidence

_STATES = {
    "application.canary_started": "CANARY",
    "application.canary_passed": "DEPLOYING",
    "application.promoted": "CURRENT",
    "application.rolled_back": "FAILED",
    "application.version_abandoned": "ABANDONED",
}


@dataclasses.dataclass
class Version:
    """One version, with the verdict on it if there was one."""

    number: int
    time: int
    changes: str
    state: str = "DEPLOYING"
    verdict: str = ""


def versions_of(application_id: str, evidence: Evidence) -> list[Version]:
    """Oldest first."""
    found: dict[int, Version] = {}
    for event in sorted(evidence.events(application_id), key=lambda event: event.time):
        number = event.attributes.get("application_version", 0)
        if event.name == "application.version_created":
            found[number] = Version(number, event.time, (event.message or "").partition(": ")[2])
        elif event.name in _STATES and number in found:
            for earlier in found.values() if event.name == "application.promoted" else ():
                earlier.state = "REPLACED" if earlier.state == "CURRENT" else earlier.state
            found[number].state = _STATES[event.name]
            if event.name not in ("application.promoted", "application.canary_started"):
                found[number].verdict = (event.message or "").partition("\n")[0]
    return list(found.values())
