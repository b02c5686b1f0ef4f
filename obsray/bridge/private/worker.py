"""Daft and prefect-ray ask whether they run in a driver, and Daft asks for the dashboard's address."""

from obsray.api.lifecycle import RayContext, ensure_session
from obsray.api.runtime_context import RuntimeContext
from obsray.base import current

SCRIPT_MODE, WORKER_MODE = 0, 1


class _Worker:
    @property
    def mode(self) -> int | None:
        if (session := current.session) is None:
            return None
        return SCRIPT_MODE if session.executor is None else WORKER_MODE


global_worker = _Worker()


class _Context(RuntimeContext):
    worker = global_worker


def get_runtime_context() -> RuntimeContext:
    return _Context(ensure_session())


def get_dashboard_url() -> str | None:
    return RayContext(ensure_session()).dashboard_url
