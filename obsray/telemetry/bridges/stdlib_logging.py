"""Records what `logging` passes to its handlers.

A handler on the root logger would miss loggers that do not propagate, and turn `basicConfig` into a no-op.
"""

from types import ModuleType
from typing import Any

from obsray.telemetry import logs, recorder


def connect(logging: ModuleType) -> None:
    call_handlers = logging.Logger.callHandlers
    usual = {*vars(logging.LogRecord("", 0, "", 0, "", None, None)), "message", "asctime"}

    def record_and_call_handlers(logger: Any, record: Any) -> None:
        if logs.echoing.get() or recorder.journal() is None:
            call_handlers(logger, record)
            return
        token = logs.echoing.set(True)
        try:
            # Handlers come first, since their filters may take secrets out of the record.
            call_handlers(logger, record)
        finally:
            _write(record, usual)
            logs.echoing.reset(token)

    logging.Logger.callHandlers = record_and_call_handlers


def _write(record: Any, usual: set[str]) -> None:
    try:
        body = record.getMessage()
    except Exception as error:
        body = f"{record.pathname}:{record.lineno}: this line could not be formatted ({type(error).__name__})"
    attributes = {
        "logger": record.name,
        "code.file.path": record.pathname,
        "code.line.number": record.lineno,
        **logs.exception_attributes(record.exc_info),
        **{key: value for key, value in vars(record).items() if key not in usual},
    }
    if record.stack_info:
        attributes["code.stacktrace"] = record.stack_info
    logs.write("logging", logs.severity_of(record.levelno or 0), body, attributes)
