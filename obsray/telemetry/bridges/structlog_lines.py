"""Records structlog's lines with their fields, as the program's processors leave them for its renderer.

Each bound logger is given the program's processors with the last one wrapped. The program's own list, and
what `structlog.get_config` shows, stay as they are.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from obsray.telemetry import logs, recorder, setup

Processor = Callable[[Any, str, Any], Any]

# The record has these already.
_REPEATED = ("level", "timestamp")


def connect(structlog: ModuleType) -> None:
    create = structlog.BoundLoggerBase.__init__

    @functools.wraps(create)
    def create_recorded(bound: Any, logger: Any, processors: Iterable[Processor], context: Any) -> None:
        if type(processors) is not _Recorded and not isinstance(logger, structlog.ReturnLogger | None):
            processors = _Recorded(processors)
        create(bound, logger, processors, context)

    structlog.BoundLoggerBase.__init__ = create_recorded


class _Recorded:
    """A logger's processors. They are read afresh for each line, since programs change the list in place."""

    def __init__(self, processors: Iterable[Processor]) -> None:
        self._processors = processors

    def __iter__(self) -> Iterator[Processor]:
        if not setup.records_programs_logs or logs.echoing.get() or recorder.journal() is None:
            return iter(self._processors)
        *others, render = tuple(self._processors) or (_unchanged,)
        return iter((*others, functools.partial(_record_and_show, render)))

    def __repr__(self) -> str:
        return repr(self._processors)


def _unchanged(logger: Any, method: str, fields: Any) -> Any:
    return fields


def _record_and_show(render: Processor, logger: Any, method: str, fields: Any) -> Any:
    """Hands the line to the logger itself, so that what that prints is known to be stored already."""
    if _is_filtered(logger, method):
        return render(logger, method, fields)
    seen = dict(fields) if isinstance(fields, dict) else {"event": fields}
    match rendered := render(logger, method, fields):
        case str() | bytes() | bytearray():
            args, kwargs = (rendered,), {}
        case dict():
            args, kwargs = (), rendered  # type: ignore[assignment]
        case (args, kwargs):
            pass
        case _:
            return rendered  # structlog says what is wrong with it.
    _write(method, seen)
    token = logs.echoing.set(True)
    try:
        getattr(logger, method)(*args, **kwargs)
    finally:
        logs.echoing.reset(token)
    raise sys.modules["structlog"].DropEvent


def _is_filtered(logger: Any, method: str) -> bool:
    """Whether the line goes on to a `logging` logger whose level will drop it."""
    return hasattr(type(logger), "isEnabledFor") and not logger.isEnabledFor(logs.LEVELS.get(method, 20))


def _write(method: str, fields: dict[str, Any]) -> None:
    body = str(fields.pop("event", None) or fields.pop("message", ""))
    for key in _REPEATED:
        fields.pop(key, None)
    fields.update(logs.exception_attributes(fields.pop("exc_info", None)))
    logs.write("structlog", logs.severity_of(logs.LEVELS.get(method, 20)), body, fields)
