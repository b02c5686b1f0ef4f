"""Going on without a part of a daemon that has failed, and saying so in the history."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

from obsray.base import terminal
from obsray.telemetry import recorder

_reported: set[tuple[str, type]] = set()


@contextlib.contextmanager
def guarded(part: str) -> Iterator[None]:
    """Each kind of exception is reported once for each part, since handling the report may raise it again."""
    try:
        yield
    except Exception as error:
        if (part, type(error)) not in _reported:
            _reported.add((part, type(error)))
            log(traceback.format_exc())
            message = f"obsray's {part} failed: {type(error).__name__}: {error}"
            recorder.record("telemetry.part_failed", None, label=part, message=message)


def log(text: str) -> None:
    with contextlib.suppress(OSError):  # Standard error is a file on a disk that may be full.
        print(terminal.safe(text, lines=True), file=sys.stderr)
