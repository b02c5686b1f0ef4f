"""How a call learns which version of an application its request is in.

In a replica, the request's context has the version's tag. The tag is also put in OpenTelemetry's baggage,
which the runtime passes to tasks and actors. So a handle carries no version, and may be kept for ever.
"""

import contextvars
import enum
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from opentelemetry import baggage, context as otel_context
from opentelemetry.context import Context

from obsray.base import current
from obsray.serve import context
from obsray.telemetry.context import running

BAGGAGE_PREFIX = "obsray.serve.version."

_starter: contextvars.ContextVar[Any] = contextvars.ContextVar("obsray_serve_starter", default=None)
"""The actor's call that gave this thread its work."""


class Bond(enum.Enum):
    """How firmly a call belongs to its version, and so what becomes of it when that version goes."""

    REQUEST = enum.auto()
    """A running request made it. If the version has ended, it fails."""
    TASK = enum.auto()
    """A request's task or actor call made it. It fails only if the version was ended under its requests."""
    BACKGROUND = enum.auto()
    """No request is known to wait for it. It goes to another version once this one has finished its requests."""
    PREFERENCE = enum.auto()
    """It is a new request, which takes this version if that is still open."""


class Origin(NamedTuple):
    """What a call knows of its version. With nothing, it is a new request, and any open version may have it."""

    tag: str = ""
    bond: Bond = Bond.BACKGROUND
    variant: str = ""
    """The calling replica's. Failing a tag, the call goes to a version that this replica belongs to."""


NEW_REQUEST = Origin()


def origin_of_call(app_name: str) -> Origin:
    replica = context.replica
    if replica is None and not otel_context.get_current():
        return NEW_REQUEST
    at_home = replica is not None and replica.app_name == app_name
    if at_home and (request := context.request.get()) is not None and request.tag:
        return Origin(request.tag, Bond.BACKGROUND if request.finished else Bond.REQUEST, context.variant)
    if not at_home:
        tag = baggage.get_baggage(BAGGAGE_PREFIX + app_name)
        outlived = replica is None and (starter := _starter.get()) is not None and starter.ended
        return Origin(str(tag), Bond.BACKGROUND if outlived else Bond.TASK) if tag else NEW_REQUEST
    # A constructor, a background loop, or a long-lived thread that takes work from a queue.
    oldest = next(iter(list(context.running)), None)
    return Origin(oldest.tag if oldest else "", Bond.BACKGROUND, context.variant)


def _calls_overlap() -> bool:
    """Otherwise the runtime shows every thread the baggage of the one call."""
    session = current.session
    return session is not None and session.executor is not None and session.executor.progress.calls_overlap


def _tags() -> dict[str, object]:
    return {key: tag for key, tag in baggage.get_all().items() if key.startswith(BAGGAGE_PREFIX)}


@functools.cache
def follow_requests_into_threads() -> None:
    """Make this process's new threads and thread pools keep the request that gave them their work.

    Python does not, and a call from such a thread could then go to another version than its request's.
    """
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def in_this_request(function: Callable[..., Any]) -> Callable[..., Any]:
        request, tags, starter = context.request.get(), _tags(), running.get() or _starter.get()

        def run(*args: Any, **kwargs: Any) -> Any:
            context.request.set(request)
            began = _starter.set(starter)
            tagged = without_tags(otel_context.get_current())
            for key, tag in tags.items():
                tagged = baggage.set_baggage(key, tag, tagged)
            attached = otel_context.attach(tagged)
            try:
                return function(*args, **kwargs)
            finally:
                otel_context.detach(attached)
                _starter.reset(began)

        return run

    def start_in_request(thread: threading.Thread) -> None:
        if context.request.get() is not None or (context.replica is None and _calls_overlap() and _tags()):
            thread.run = in_this_request(thread.run)  # type: ignore[method-assign]
        start(thread)

    def submit_in_request(
        pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        has_context = isinstance(getattr(function, "__self__", None), contextvars.Context)
        follows = not has_context and (context.replica is not None or _calls_overlap())
        return submit(pool, in_this_request(function) if follows else function, *args, **kwargs)

    threading.Thread.start = start_in_request  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_in_request  # type: ignore[method-assign,assignment]


def with_tag(app_name: str, tag: str) -> Context:
    return baggage.set_baggage(BAGGAGE_PREFIX + app_name, tag)


def without_tags(parent: Context) -> Context:
    """A client's baggage must not choose a version."""
    for key in baggage.get_all(parent):
        if key.startswith(BAGGAGE_PREFIX):
            parent = baggage.remove_baggage(key, parent)
    return parent


if current.session is not None and current.session.executor is not None:  # Any actor may hold a handle.
    follow_requests_into_threads()
