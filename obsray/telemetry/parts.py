"""Going on without a part of a daemon that has failed, and saying so in the history."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

from obsray.base import libraries, terminal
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


def load(part: str, core: str) -> list[ModuleType]:
    """Like `libraries.load`, but a library whose module cannot be imported is reported and left out."""
    modules = [importlib.import_module(name) for name in libraries.modules_in(core)]
    for library, name in libraries.registered(part).items():
        with guarded(f"{library} {part}"):
            modules.append(importlib.import_module(name))
    return modules


def log(text: str) -> None:
    with contextlib.suppress(OSError):  # Standard error is a file on a disk that may be full.
        print(terminal.safe(text, lines=True), file=sys.stderr)
