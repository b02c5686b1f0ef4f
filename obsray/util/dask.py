"""A scheduler for Dask: each task of a Dask graph becomes a task here, named as Dask names it."""

import contextvars
import functools
import graphlib
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import dask
import dask.core
from dask.utils import key_split

import obsray
from obsray.runtime.session import serialization

_HOOKS = ("presubmit", "postsubmit", "pretask", "posttask", "postsubmit_all", "finish")
_callbacks: list["RayDaskCallback"] = []
_enabled: list[Any] = []
_scheduling = contextvars.ContextVar("scheduling", default=False)


class RayDaskCallback:
    """Hooks around a computation, while this is entered or registered.

    Give them as `ray_presubmit=` and so on, or define `_ray_presubmit` and so on in a subclass.

    - `presubmit(task, key, deps)`: a result other than `None` is used in place of running the task.
    - `postsubmit(task, key, deps, object_ref)` and `postsubmit_all(object_refs, dsk)`.
    - `pretask(key, object_refs)`, and `posttask(key, result, pre_state)` with what that returned, in the worker.
    - `finish(result)`.
    """

    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, hook in hooks.items():
            if name not in [f"ray_{each}" for each in _HOOKS]:
                raise TypeError(f"{name!r} is not a hook of RayDaskCallback")
            if hook is not None:
                setattr(self, f"_{name}", hook)

    def register(self) -> None:
        _callbacks.append(self)

    def unregister(self) -> None:
        _callbacks.remove(self)

    def __enter__(self) -> Self:
        self.register()
        return self

    def __exit__(self, *error: object) -> None:
        self.unregister()


def _pickled(task: Any) -> tuple[bytes, list[Any]]:
    """The task, and the references anywhere inside it. Dask fuses a persisted chunk into the task that reads it."""
    refs: list[Any] = []
    data = serialization.dumps(task, refs)
    if not refs:
        return data, []
    positions = {ref: index for index, ref in enumerate(dict.fromkeys(refs))}

    class Pickler(serialization.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return positions[value] if isinstance(value, obsray.ObjectRef) else None

    Pickler(file := io.BytesIO(), 5).dump(task)
    return file.getvalue(), list(positions)


def _run_task(
    key: Hashable, pickled: bytes, names: list[Hashable], hooks: list[tuple[Any, Any]], *values: Any
) -> Any:
    """`values` are those of the keys in `names`, and then those of the references that were inside the task."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return values[len(names) + position]

    task, inputs = Unpickler(io.BytesIO(pickled)).load(), dict(zip(names, values, strict=False))
    states = [before and before(key, inputs) for before, _ in hooks]
    (result,) = dask.core.get({key: task}, [key], dict(inputs))
    for (_, after), state in zip(hooks, states, strict=True):
        if after is not None:
            after(key, result, state)
    return result


_TASK = obsray.remote(_run_task)


def _nested(keys: Any, value_of: Callable[[Hashable], Any]) -> Any:
    return tuple(_nested(each, value_of) for each in keys) if isinstance(keys, list) else value_of(keys)


def _graph_and_options(dsk: Any) -> tuple[dict[Hashable, Any], dict[Hashable, Mapping[str, Any]]]:
    """The tasks, and what `dask.annotate(ray_remote_args=...)` gave each key."""
    if isinstance(dsk, Mapping):
        graph, written = dict(dsk), [dsk]
    else:
        context = contextvars.copy_context()
        context.run(_scheduling.set, True)
        graph = dict(context.run(dsk.__dask_graph__))
        written = [each.hlg for each in dsk.walk() if hasattr(type(each), "hlg")]
    found: dict[Hashable, Mapping[str, Any]] = {}
    for layer in (layer for each in written for layer in getattr(each, "layers", {}).values()):
        notes = layer.annotations or {}
        if notes.get("resources"):
            raise ValueError("give `resources` as dask.annotate(ray_remote_args={'resources': ...})")
        if options := notes.get("ray_remote_args"):
            found |= {key: options(key) if callable(options) else options for key in layer}
    if (
        found
    ):  # Dask's optimiser fuses tasks and drops their annotations, so the tasks run as they were written.
        for each in written:
            graph.update(each)
    return graph, found


def _optimize_array(optimize: Any, dsk: Any, keys: Any, **options: Any) -> Any:
    """Dask also optimises an array when it converts one, and then no scheduler sees the annotations."""
    import dask.array

    layers = getattr(dsk, "layers", {}).values()
    if not _scheduling.get() and any("ray_remote_args" in (layer.annotations or {}) for layer in layers):
        raise ValueError(
            "Dask would drop this array's ray_remote_args here. Call persist(ray_persist=True) on the array "
            "first, or pass optimize_graph=False where Dask takes it."
        )
    return (optimize or dask.array.optimize)(dsk, keys, **options)


def _needed(graph: Mapping[Hashable, Any], keys: list[Hashable]) -> dict[Hashable, list[Hashable]]:
    """The keys that these need, themselves included, each with its dependencies."""
    found: dict[Hashable, list[Hashable]] = {}
    todo = list(keys)
    while todo:
        if (key := todo.pop()) not in found:
            found[key] = list(dask.core.get_dependencies(graph, key))
            todo += found[key]
    return found


def ray_dask_get(
    dsk: Any,
    keys: Any,
    *,
    ray_remote_args: Mapping[str, Any] | None = None,
    ray_persist: bool = False,
    num_workers: int | None = None,
    pool: Any = None,
    **of_dask: Any,
) -> Any:
    """Use as `collection.compute(scheduler=ray_dask_get)`. With `ray_persist`, results stay references.

    Dask passes on every other keyword of `compute`, which were meant for its optimisers.
    """
    if "resources" in of_dask:
        raise ValueError("give `resources` as ray_remote_args={'resources': ...}")
    graph, annotated = _graph_and_options(dsk)
    wanted = list(dask.core.flatten([keys]))
    hooks = {name: [getattr(each, f"_ray_{name}", None) for each in _callbacks] for name in _HOOKS}
    in_worker = [pair for pair in zip(hooks["pretask"], hooks["posttask"], strict=True) if any(pair)]
    needs, functions = _needed(graph, wanted), {}
    results: dict[Hashable, Any] = {}
    for key in graphlib.TopologicalSorter(needs).static_order():
        task, inputs = graph[key], {name: results[name] for name in needs[key]}
        given = (hook(task, key, inputs) for hook in filter(None, hooks["presubmit"]))
        results[key] = next((each for each in given if each is not None), None)
        if results[key] is None and isinstance(literal := getattr(task, "value", task), obsray.ObjectRef):
            results[key] = literal
        if results[key] is not None:
            continue
        label, own = key_split(key), annotated.get(key)
        if (label, id(own)) not in functions:
            functions[label, id(own)] = _TASK.options(
                **{"name": label, **(ray_remote_args or {}), **(own or {})}
            )
        pickled, refs = _pickled(task)
        results[key] = functions[label, id(own)].remote(
            key, pickled, list(inputs), in_worker, *inputs.values(), *refs
        )
        for hook in filter(None, hooks["postsubmit"]):
            hook(task, key, inputs, results[key])
    # Dropping the other references lets each value be freed as soon as its readers have run.
    results, inputs = {key: results[key] for key in wanted}, {}
    for hook in filter(None, hooks["postsubmit_all"]):
        hook(_nested(keys, results.__getitem__), graph)
    if not ray_persist:
        stored = {key: value for key, value in results.items() if isinstance(value, obsray.ObjectRef)}
        results |= zip(stored, obsray.get(list(stored.values())), strict=True)
    answer = _nested(keys, results.__getitem__)
    for hook in filter(None, hooks["finish"]):
        hook(answer)
    return answer


ray_dask_get_sync = ray_dask_get


def enable_dask_on_ray(shuffle: str | None = "tasks", use_shuffle_optimization: bool | None = True) -> Any:
    """Make this Dask's default scheduler. The result is also a context manager, which undoes that."""
    # Dask's own default shuffles through the local disk, which other nodes cannot read.
    settings = {"scheduler": ray_dask_get, "dataframe.shuffle.method": shuffle}
    optimize = functools.partial(_optimize_array, dask.config.get("array_optimize", None))
    setting = dask.config.set(settings, array_optimize=optimize)
    _enabled.append(setting)
    return setting


def disable_dask_on_ray() -> None:
    while _enabled:
        _enabled.pop().__exit__(None, None, None)
