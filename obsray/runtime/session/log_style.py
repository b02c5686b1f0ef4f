"""Sets up `logging` in a process of a job that has a `LoggingConfig`. Each line says where it was written."""

import json
import logging
import sys
from typing import TYPE_CHECKING, Any

from obsray.telemetry import context
from obsray.wire.messages.base import LogStyle

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Handler(logging.Handler):
    """Writes to whatever `sys.stderr` is now, since a worker replaces it."""

    def __init__(self, session: "Session", style: LogStyle) -> None:
        super().__init__()
        self._style, self._formatter = style, logging.Formatter()
        self._ids = {
            "job_id": session.job_id,
            "worker_id": session.worker_id,
            "node_id": session.node.node_id,
        }

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = dict(self._ids)
        if (task := context.current()) is not None:
            fields |= {"task_id": task.task_id, "task_name": task.label}
            fields |= {"actor_id": task.actor_id} if task.actor_id else {}
        fields |= {
            name: value
            for name, value in vars(record).items()
            if name not in _STANDARD or name in self._style.fields
        }
        when, message = self._formatter.formatTime(record), record.getMessage()
        trace = self._formatter.formatException(record.exc_info) if record.exc_info else ""
        if self._style.as_json:
            start = {"asctime": when, "levelname": record.levelname, "message": message}
            place = {"filename": record.filename, "lineno": record.lineno}
            return json.dumps(start | place | ({"exc_text": trace} if trace else {}) | fields, default=str)
        pairs = " ".join(f"{name}={value}" for name, value in fields.items())
        return f"{when} {record.levelname} {record.filename}:{record.lineno} -- {message} {pairs}\n{trace}".rstrip()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def apply(session: "Session") -> None:
    """Takes the place of what an earlier session of this process set up."""
    root = logging.getLogger()
    for handler in [each for each in root.handlers if isinstance(each, _Handler)]:
        root.removeHandler(handler)
    if (style := session.job.log_style) is not None:
        root.setLevel(style.level)
        root.addHandler(_Handler(session, style))
