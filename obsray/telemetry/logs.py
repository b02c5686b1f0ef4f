"""Log lines, tied to the task, actor and span that wrote them; and the logger of obsray's own components."""

import sys
import time
import traceback
from collections.abc import Callable, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any

from obsray.base import terminal
from obsray.telemetry import active, context, recorder
from obsray.telemetry.catalogue.runtime_metrics import LOG_LEVEL
from obsray.telemetry.records import LogRecord
from obsray.telemetry.values import plain_attributes

LEVELS = {
    "debug": 10, "info": 20, "msg": 20, "warn": 30, "warning": 30,
    "err": 40, "error": 40, "exception": 40, "failure": 40, "critical": 50, "fatal": 50,
}  # fmt: skip

echoing: ContextVar[bool] = ContextVar("obsray_echoing", default=False)
"""True while a line that is already in the journal is being printed: it is shown, but not stored again."""


def severity_of(level: int) -> str:
    return "error" if level >= 40 else "warning" if level >= 30 else "info" if level >= 20 else "debug"


def write(stream: str, severity: str, body: str, attributes: Mapping[str, Any] | None = None) -> None:
    line = LogRecord(time.time_ns(), recorder.clip(body), stream, severity)
    line.attributes = plain_attributes(attributes)
    if (task := context.current()) is not None:
        line.actor_id = task.actor_id
        if task.recorded:
            line.task_id, line.attempt = task.task_id, task.attempt
    if (span := active.span()) is not None:
        line.trace_id, line.span_id = span.trace_id, span.span_id
    recorder.append(line)


def exception_attributes(exc_info: object) -> dict[str, str]:
    """OpenTelemetry's `exception.*`, from an exception, an `exc_info` tuple, or true for the current one."""
    error = exc_info[1] if isinstance(exc_info, tuple) and len(exc_info) == 3 else exc_info
    if error and not isinstance(error, BaseException):
        error = sys.exception()
    if not isinstance(error, BaseException):
        return {}
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    return {
        "exception.type": module + kind.__qualname__,
        "exception.message": recorder.clip(message),
        "exception.stacktrace": recorder.clip("".join(traceback.format_exception(error))),
    }


class Logger:
    """A structlog logger that imports structlog, which takes a while, at its first line that is kept.

    It has processors of its own, so a program's `structlog.configure` neither changes it nor is changed.
    """

    def __init__(self, bound: dict[str, Any]) -> None:
        self._bound = bound
        self._logger: Any = None

    def bind(self, **values: Any) -> "Logger":
        return Logger(self._bound | values)

    def __getattr__(self, method: str) -> Callable[..., None]:
        if method not in LEVELS:
            raise AttributeError(method)
        if LEVELS[method] < LEVELS[LOG_LEVEL.get()]:
            return _ignore
        if self._logger is None:
            import structlog

            self._logger = structlog.make_filtering_bound_logger(0)(None, [_to_journal], self._bound)  # type: ignore[call-arg]
        log: Callable[..., None] = getattr(self._logger, method)
        return log


def get_logger(name: str) -> Logger:
    return Logger({"logger": name})


def _ignore(*args: object, **values: object) -> None:
    pass


def _to_journal(logger: object, method: str, fields: MutableMapping[str, Any]) -> str:
    import structlog

    body, level = str(fields.pop("event", "")), LEVELS.get(method, 20)
    fields.update(exception_attributes(fields.pop("exc_info", None)))
    journal = recorder.journal()
    write("structlog", severity_of(level), body, fields)
    # A daemon's standard error is a file, which can be read when the history cannot.
    if level >= 30 and (journal is None or journal.writer.source not in ("driver", "worker")):
        stack = fields.pop("exception.stacktrace", "")
        details = " ".join(f"{key}={value!r}" for key, value in fields.items())
        text = f"{severity_of(level)}: {body} {details}\n{stack}".rstrip()
        print(terminal.safe(text, lines=True), file=sys.stderr)
    raise structlog.DropEvent
