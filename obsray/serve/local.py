"""Local testing mode: an application in the caller's own process, with no cluster and no HTTP.

Each deployment is one object, with an event loop on a thread of its own. Arguments and results are passed as
they are, so a test can bind a mock. Handles and responses are the ordinary ones, over another kind of call.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import copy
import dataclasses
import threading
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, NoReturn

from obsray.serve import context
from obsray.serve.build import check_application, unused_name
from obsray.serve.context import DeploymentID, ReplicaContext, ReplicaID, ReplicaRank, RequestContext
from obsray.serve.deployments import Application
from obsray.serve.exceptions import DeploymentUnavailableError, RayServeException
from obsray.serve.handle import DeploymentHandle
from obsray.serve.replica.servable import ContextExecutor, Servable, check_streaming
from obsray.serve.routing.call import new_id

_applications: dict[str, dict[str, "_Replica"]] = {}
"""By application and deployment, each in the order of construction. The ingress comes last."""


class _Replica:
    """One deployment's object and event loop. It stands in for a handle's router."""

    def __init__(self, key: DeploymentID, app: Application) -> None:
        self.key, self.closed = key, False
        self.servable = Servable()
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ContextExecutor())
        self.slots = asyncio.Semaphore(app.deployment.checked.max_ongoing_requests)
        self.context = ReplicaContext(ReplicaID("local", key), ReplicaRank(0), 1, "local")
        self._end = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=f"obsray-serve-{key.name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._end.wait())
        self.servable.close()

    def submit(self, work: Coroutine[Any, Any, Any]) -> "concurrent.futures.Future[Any]":
        own = contextvars.copy_context()
        own.run(context.local_replica.set, self.context)
        return own.run(asyncio.run_coroutine_threadsafe, work, self.loop)

    async def construct(self, app: Application, args: Any, kwargs: Any) -> None:
        options = app.deployment.checked
        self.servable.allow_threads(options.max_ongoing_requests)
        await self.servable.construct(app.deployment.func_or_class, args, kwargs, self.context)
        if options.user_config is not None:
            await self.servable.reconfigure(copy.deepcopy(options.user_config), self.context)

    def close(self) -> None:
        self.closed = True
        self.loop.call_soon_threadsafe(self._end.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(10)


class _Call:
    """One request to a local replica, with the part of `routing.call.Call` that a handle uses."""

    def __init__(
        self, replica: _Replica, loop: object, entry: str, method: str, model: str, route: str, origin: object
    ) -> None:
        self.request_id, self.actor, self.more = new_id(), replica, False
        self._streams, self._method, self._model = entry == "stream", method, model
        self._items: asyncio.Queue[list[tuple[bool, Any]]] = asyncio.Queue(1)
        self._work: concurrent.futures.Future[Any] | None = None

    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.actor.closed:
            raise DeploymentUnavailableError(f"The {self.actor.key} has been deleted.")
        self._work = self.actor.submit(self._serve(args, kwargs))

    async def _serve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        servable, request = self.actor.servable, RequestContext(self.request_id, "", self._model)
        context.request.set(request)
        try:
            async with self.actor.slots:
                result = await servable.call(servable.method(self._method), args, kwargs)
                check_streaming(self._method, result, self._streams)
                if not self._streams:
                    return result
                items: AsyncIterator[Any] = servable.iterate(result)
                async with contextlib.aclosing(items):  # type: ignore[type-var]
                    async for item in items:
                        await self._items.put([(False, item)])
        except asyncio.CancelledError:
            for call in list(request.calls):
                call.cancel()
            raise
        except Exception:
            if self._streams:
                await self._items.put([])
            raise
        await self._items.put([])

    async def reply(self) -> Any:
        assert self._work is not None
        if self._streams and (items := await asyncio.wrap_future(self.actor.submit(self._items.get()))):
            self.more = True
            return items
        self.more = False
        result = await asyncio.wrap_future(self._work)
        return [] if self._streams else result

    pull = reply

    def follow(self, earlier: object) -> None:
        """There is only one version."""

    def note_error(self, error: BaseException) -> None:
        """There is no canary."""

    def close(self) -> None:
        if self._work is not None and not self.actor.closed:
            self._work.cancel()


class _Handle(DeploymentHandle[Any]):
    def _find_router(self) -> Any:
        if (replica := _applications.get(self.app_name, {}).get(self.deployment_name)) is None:
            raise DeploymentUnavailableError(f"The {self.deployment_id} has been deleted.")
        return replica

    _call_type: Any = _Call

    def __reduce__(self) -> NoReturn:
        raise RayServeException("A handle of local testing mode works only in its own process.")


def run(app: Application, name: str) -> DeploymentHandle[Any]:
    """A constructor's exception is raised as it is."""
    check_application(app, name)
    delete(name)
    replicas = _applications[name] = {}
    names: dict[int, str] = {}

    def start(app: Application) -> DeploymentHandle[Any]:
        if id(app) not in names:
            own = names[id(app)] = unused_name(app.deployment.name, names.values())
            args, kwargs = with_handles((app.args, app.kwargs))
            replica = replicas[own] = _Replica(DeploymentID(own, name), app)
            replica.submit(replica.construct(app, args, kwargs)).result()
        return _Handle(names[id(app)], name)

    def with_handles(value: Any) -> Any:
        """The value itself, unless it holds an application."""
        if isinstance(value, Application):
            return start(value)
        if isinstance(value, list | tuple | set):
            items = [with_handles(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)} if is_record else value
        if not isinstance(fields, dict):
            return value
        changed = {key: new for key, old in fields.items() if (new := with_handles(old)) is not old}
        if not changed:
            return value
        return dataclasses.replace(value, **changed) if is_record else value | changed

    try:
        return start(app)
    except BaseException:
        delete(name)
        raise


def handle(app_name: str, deployment_name: str | None = None) -> DeploymentHandle[Any] | None:
    """`None` if no such application runs locally."""
    if not (replicas := _applications.get(app_name)):
        return None
    name = next(reversed(replicas)) if deployment_name is None else deployment_name
    if name not in replicas:
        raise KeyError(f"There is no {DeploymentID(name, app_name)}.")
    return _Handle(name, app_name)


def delete(name: str) -> bool:
    """Returns whether it ran locally."""
    replicas = _applications.pop(name, None)
    for replica in reversed((replicas or {}).values()):
        replica.close()
    return replicas is not None


def shutdown() -> None:
    for name in list(_applications):
        delete(name)
