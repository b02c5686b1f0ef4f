"""Small conveniences."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import obsray
from obsray.api.lifecycle import ensure_session
from obsray.wire.messages.control import ListActorNames


def name_of(function: Any) -> str:
    """What to call a user's function in the history."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def get_node_ip_address() -> str:
    """The address of the node that this process runs on."""
    return ensure_session().node.host


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """Names in this job's namespace; or, for all namespaces, dicts of `name` and `namespace`."""
    session = ensure_session()
    names = session.call_gcs(ListActorNames()).names
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in names]
    return [name for namespace, name in names if namespace == session.job.namespace]


def as_completed(
    refs: Sequence["obsray.ObjectRef[Any]"], *, chunk_size: int = 10, yield_obj_refs: bool = False
) -> Iterator[Any]:
    """Results in the order in which they become ready."""
    return _completions(iter(refs), None, yield_obj_refs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
) -> Iterator[Any]:
    """`fn.remote(item)` for each item, with at most `backpressure_size` pending, as they become ready."""
    if backpressure_size is not None and backpressure_size < 1:
        raise ValueError(f"backpressure_size must be at least 1, not {backpressure_size}")
    return _completions(map(fn.remote, items), backpressure_size, yield_obj_refs)


def _completions(
    refs: Iterator["obsray.ObjectRef[Any]"], window: int | None, yield_refs: bool
) -> Iterator[Any]:
    pending = list(itertools.islice(refs, window))
    while pending:
        (ready,), pending = obsray.wait(pending)
        pending += itertools.islice(refs, 1)
        yield ready if yield_refs else obsray.get(ready)
