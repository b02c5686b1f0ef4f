"""What must stay out of a text that leaves the cluster: a report, or a notification."""

import os

from obsray.history.readers.history import History
from obsray.telemetry.secrets import Secrets


def secrets_of(history: History, token: str | None) -> Secrets:
    """Without the cluster's token, only this process's environment can be recognised."""
    events = history.events(name="environment.fingerprinted") if token else ()
    return Secrets(
        token or "", os.environ, {each for event in events for each in event.attributes["fingerprints"]}
    )
