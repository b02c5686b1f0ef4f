"""Records structlog's lines with their fields, as the program's processors leave them for its renderer."""

from types import ModuleType
from typing import Any

from obsray.telemetry import logs, recorder

# The record has these already.
_REPEATED = ("level", "timestamp")


def connect(structlog: ModuleType) -> None:
    base = structlog.BoundLoggerBase
    proxy_to_logger = base._proxy_to_logger

    def record_and_proxy(bound: Any, method_name: str, event: Any = None, **event_kw: Any) -> Any:
        if logs.echoing.get() or recorder.journal() is None or _is_filtered(bound._logger, method_name):
            return proxy_to_logger(bound, method_name, event, **event_kw)
        seen: list[dict[str, Any]] = []

        def watch(logger: object, method: str, fields: Any) -> Any:
            seen.append(dict(fields) if isinstance(fields, dict) else {"event": fields})
            return fields

        processors = list(bound._processors)
        watched = base(bound._logger, [*processors[:-1], watch, *processors[-1:]], bound._context)
        try:
            args, kwargs = watched._process_event(method_name, event, event_kw)
        except structlog.DropEvent:
            return None
        _write(method_name, seen[0])
        token = logs.echoing.set(True)
        try:
            return getattr(bound._logger, method_name)(*args, **kwargs)
        finally:
            logs.echoing.reset(token)

    base._proxy_to_logger = record_and_proxy


def _is_filtered(logger: Any, method: str) -> bool:
    """Whether the line goes on to a `logging` logger whose level will drop it."""
    return hasattr(type(logger), "isEnabledFor") and not logger.isEnabledFor(logs.LEVELS.get(method, 20))


def _write(method: str, fields: dict[str, Any]) -> None:
    body = str(fields.pop("event", None) or fields.pop("message", ""))
    for key in _REPEATED:
        fields.pop(key, None)
    fields.update(logs.exception_attributes(fields.pop("exc_info", None)))
    logs.write("structlog", logs.severity_of(logs.LEVELS.get(method, 20)), body, fields)
