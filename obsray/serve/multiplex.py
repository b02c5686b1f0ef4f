"""`@serve.multiplexed`: many models behind one deployment, of which each replica holds a few."""

import asyncio
import collections
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from obsray.base import signatures
from obsray.serve import context, telemetry
from obsray.serve.replica.observer import log
from obsray.serve.replica.reporting import announce_models


class _Models:
    """The models that one replica has loaded or is loading. Only the replica's event loop may touch it."""

    def __init__(self, load: Callable[[str], Awaitable[Any]], limit: int) -> None:
        self._load = load
        self._limit = limit
        self._loaded: collections.OrderedDict[str, Any] = collections.OrderedDict()
        self._loading: dict[str, asyncio.Task[Any]] = {}
        self._lock = asyncio.Lock()

    async def get(self, model_id: str) -> Any:
        if not isinstance(model_id, str) or not model_id:
            raise ValueError(
                f"The model id must be a non-empty string; got {model_id!r}. Send the header "
                "serve_multiplexed_model_id, or use handle.options(multiplexed_model_id=...)."
            )
        if model_id in self._loaded:
            self._loaded.move_to_end(model_id)
            return self._loaded[model_id]
        if model_id not in self._loading:
            self._loading[model_id] = asyncio.create_task(self._load_and_keep(model_id))
        # Requests share one load, so it goes on when one of them is cancelled.
        return await asyncio.shield(self._loading[model_id])

    async def _load_and_keep(self, model_id: str) -> Any:
        first = context.request.get()
        loading = context.RequestContext(multiplexed_model_id=model_id, tag=first.tag if first else "")
        context.request.set(loading)
        try:
            # One at a time, and the old one out first: the limit is there because memory is short.
            async with self._lock:
                if len(self._loaded) == self._limit:
                    await self._unload(*self._loaded.popitem(last=False))
                with telemetry.tracer.start_as_current_span(
                    "load model", attributes={"obsray.serve.model": model_id}
                ):
                    model = self._loaded[model_id] = await self._load(model_id)
                telemetry.model_loads.add(1, telemetry.own_labels())
                return model
        finally:
            loading.finish()
            del self._loading[model_id]
            announce_models([*self._loaded, *self._loading])

    async def _unload(self, model_id: str, model: Any) -> None:
        """A plain `__del__` runs when the last request lets go of the model. An async one needs awaiting."""
        if inspect.iscoroutinefunction(release := getattr(model, "__del__", None)):
            try:
                await release()
            except Exception:
                log.exception("__del__ of model %r failed", model_id)


def multiplexed(func: Callable[..., Any] | None = None, max_num_models_per_replica: int = 3) -> Any:
    """Cache what an `async def load(model_id)` returns, dropping the least recently used. -1 keeps all."""
    limit = max_num_models_per_replica
    if not isinstance(limit, int) or (limit < 1 and limit != -1):
        raise ValueError(f"max_num_models_per_replica must be a positive integer, or -1; got {limit!r}.")

    def decorate(load: Callable[..., Any]) -> Any:
        if not inspect.iscoroutinefunction(load):
            raise TypeError("@serve.multiplexed works on an `async def` function or method.")
        signature = signatures.signature(load)
        if len(signature.parameters) not in (1, 2):
            raise TypeError("A @serve.multiplexed function takes one argument, the model id.")

        @functools.wraps(load)
        async def get(*args: Any, **kwargs: Any) -> Any:
            *instance, model_id = signature.bind(*args, **kwargs).arguments.values() if kwargs else args
            return await _models_of(instance, load, limit).get(model_id)

        return get

    return decorate if func is None else decorate(func)


def _models_of(instance: list[Any], load: Callable[..., Any], limit: int) -> _Models:
    store, name = vars(instance[0] if instance else load), f"_serve_models_{load.__name__}"
    if name not in store:
        store[name] = _Models(functools.partial(load, *instance), limit)
    return store[name]  # type: ignore[no-any-return]
