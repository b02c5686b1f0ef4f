"""The actor that is a replica.

User code runs on its default loop. The controller's checks have a loop of their own, so that a replica
which is busy computing is not taken for dead.
"""

import asyncio
import contextlib
import functools
import logging
import os
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

import obsray
from obsray.api.actor import has_lost_caller, has_unsent_replies
from obsray.api.call_parts import new_part
from obsray.base import pickling
from obsray.base.stored import loads as load_stored
from obsray.experimental import internal_kv
from obsray.serve import context, ingress_app, versioning, wire
from obsray.serve.config import LoggingConfig
from obsray.serve.context import ReplicaContext, ReplicaID, ReplicaRank
from obsray.serve.exceptions import RayServeException
from obsray.serve.replica import reporting
from obsray.serve.replica.http import HttpHandler
from obsray.serve.replica.observer import Observed, Observer, log
from obsray.serve.replica.reply_stream import ReplyStream
from obsray.serve.replica.servable import ContextExecutor, Servable, check_streaming
from obsray.serve.replica.slots import Slots
from obsray.serve.replica.streams import Streams
from obsray.serve.spec import DeploymentSpec
from obsray.util import metrics

CONTROL = "control"
MAX_QUIET_S = 0.5
POLL_S = 0.01
LOST_CALLER_S = 60.0
"""A caller whose connection broke has failed its unanswered calls by then."""

Produce = Callable[[ReplyStream], Coroutine[Any, Any, None]]

_IMMUTABLE = (str, bytes, int, float, bool, type(None))


async def _fault_of(what: str, work: Awaitable[Any]) -> str | None:
    """Faults travel as text: the controller may not be able to import the user's exception."""
    try:
        await work
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        return f"{what} raised {type(error).__name__}: {str(error)[:1000]}\n{trace[-4000:]}"
    return None


class ServeReplica:
    """Runs the user's code for each request that gets a slot."""

    def __init__(self, replica_id: ReplicaID, rank: int, world_size: int, version: str) -> None:
        self._context = context.replica = ReplicaContext(replica_id, ReplicaRank(rank), world_size, version)
        self._servable = Servable()
        self._executor = ContextExecutor()
        self._http = HttpHandler(self._servable)
        self._slots = Slots(replica_id.deployment_id)
        self._observer = Observer(replica_id)
        self._reporter = reporting.Reporter(replica_id, self._slots, self._servable)
        self._streams = Streams()
        self._tasks: dict[asyncio.Task[None], ReplyStream] = {}
        self._starting: asyncio.Task[str | None] | None = None
        self._variant = ""
        """What it answers as. Empty until it is up, and while it takes another `user_config`."""
        self._closed: dict[tuple[str, bool], int] = {}
        """The epoch before which a table is out of date: by a version's digest, and whether for background calls."""
        self._reconfiguring = asyncio.Lock()

    @obsray.method(concurrency_group=CONTROL)
    async def locate(self) -> tuple[str, int]:
        return obsray.get_runtime_context().get_node_id(), os.getpid()

    @obsray.method(concurrency_group=CONTROL)
    async def wait_for_exit(self) -> None:
        """Never returns, so its caller hears of this process's death at once."""
        await asyncio.Event().wait()

    @obsray.method(concurrency_group=CONTROL)
    async def check_health(self) -> str | None:
        if not self._servable.has("check_health"):
            return None
        check = _fault_of("check_health", self._servable.call_hook("check_health"))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(check, self._loop))

    async def start(self, spec: DeploymentSpec, code_key: bytes) -> str | None:
        """Construct the user's object, once: a restarted controller may ask again."""
        if self._starting is None:
            self._loop = asyncio.get_running_loop()
            self._loop.set_default_executor(self._executor)
            context.variant = spec.variant
            versioning.follow_requests_into_threads()
            self._starting = asyncio.create_task(self._start(spec, code_key))
        return await asyncio.shield(self._starting)

    async def _start(self, spec: DeploymentSpec, code_key: bytes) -> str | None:
        return (
            await _fault_of("Its constructor", self._construct(spec, code_key))
            or await self.reconfigure(spec, self._context.world_size)
            or await _fault_of("check_health", self._servable.call_hook("check_health"))
        )

    async def _construct(self, spec: DeploymentSpec, code_key: bytes) -> None:
        sys.path.extend(path for path in spec.sys_path if path not in sys.path and os.path.isdir(path))
        self._configure_logging(spec.options.logging_config or LoggingConfig())
        code = internal_kv._internal_kv_get(code_key, namespace=wire.NAMESPACE)
        if code is None:
            raise RayServeException("Its code is no longer stored: a newer version has replaced it.")
        definition, args, kwargs = load_stored(code)
        await self._servable.construct(definition, args, kwargs, self._context)
        await self._http.start(ingress_app.app_of(self._servable.instance))

    async def reconfigure(self, spec: DeploymentSpec, world_size: int) -> str | None:
        options, scaling = spec.options, spec.options.autoscaling_config
        self._context.world_size = world_size
        self._servable.allow_threads(options.max_ongoing_requests)
        self._slots.configure(options.max_ongoing_requests, scaling.look_back_period_s if scaling else None)
        self._reporter.configure(scaling)
        self._configure_logging(options.logging_config or LoggingConfig())
        async with self._reconfiguring:
            if spec.variant == self._variant:
                return None
            # Requests are handed back from here on, so that none sees two configs.
            self._variant = ""
            deadline = time.monotonic() + options.graceful_shutdown_timeout_s
            while self._slots.ongoing or (
                (self._servable.abandoned or self._executor.abandoned) and time.monotonic() < deadline
            ):
                await asyncio.sleep(POLL_S)
            context.variant = spec.variant
            if spec.user_config and (fault := await _fault_of("reconfigure", self._apply(spec.user_config))):
                return fault
            self._variant = spec.variant
        return None

    async def finish_version(self, digest: str, epoch: int, background: bool, timeout: float) -> None:
        """Refuse a version's new requests, or its background calls. Returns once none of its requests runs here."""
        self._closed[digest, background] = max(epoch, self._closed.get((digest, background), 0))
        deadline = time.monotonic() + timeout
        await asyncio.sleep(0)  # A request that has just been given a slot begins.
        while time.monotonic() < deadline and any(r.tag.endswith(digest) for r in list(context.running)):
            await asyncio.sleep(POLL_S)

    def _is_stale(self, header: wire.Header) -> bool:
        """Whether its caller's table is out of date. If so, its slot is given back."""
        closed = self._closed and 0 < abs(header[9]) < self._closed.get(
            (wire.digest_of(header[7]), header[9] < 0), 0
        )
        if header[8] == self._variant and not closed:
            return False
        self._slots.leave()
        return True

    async def _apply(self, user_config: bytes) -> None:
        await self._servable.reconfigure(load_stored(user_config), self._context)

    def _configure_logging(self, config: LoggingConfig) -> None:
        self._observer.access_log = config.enable_access_log
        for name in ("obsray.serve", "ray.serve"):
            level = config.log_level
            logging.getLogger(name).setLevel(level.upper() if isinstance(level, str) else level)

    async def drain(self, quiet: float) -> bool:
        """Hand new requests back, finish the others, and return once no caller has tried for a moment.

        True if the callers have the reply to every request that ran, and so may send the others again.
        """
        self._slots.close()
        quiet = min(quiet, MAX_QUIET_S)
        while self._slots.ongoing or self._streams or time.monotonic() - self._slots.last_arrival < quiet:
            await asyncio.sleep(0.02)
        for what, step in (
            ("Its shutdown", self._http.stop()),
            ("__del__", self._servable.call_hook("__del__")),
        ):
            if fault := await _fault_of(what, step):
                log.error("%s", fault)
        metrics.flush()
        while has_unsent_replies():  # Callers send again whatever has no reply when it is killed.
            await asyncio.sleep(POLL_S)
        return not has_lost_caller(LOST_CALLER_S)

    async def call(self, header: wire.Header, /, *args: Any, **kwargs: Any) -> wire.Reply:
        slots = self._slots
        if not slots.try_enter() and not await slots.wait_in_line(header[6]):
            return self._refusal()
        if (header[8] != self._variant or self._closed) and self._is_stale(header):
            return wire.STALE, slots.ongoing, None
        try:
            with Observed(self._observer, header):
                result = await self._servable.call(self._servable.method(header[2]), args, kwargs)
                check_streaming(header[2], result, False)
        finally:
            slots.leave()
        return wire.DONE, slots.ongoing, result

    async def stream(self, header: wire.Header, /, *args: Any, **kwargs: Any) -> wire.Reply:
        async def produce(replies: ReplyStream) -> None:
            source = await self._servable.call(self._servable.method(header[2]), args, kwargs)
            check_streaming(header[2], source, True)
            async with contextlib.aclosing(self._servable.iterate(source)) as items:  # type: ignore[type-var]
                async for item in items:
                    # Pickled now: the generator may change the object before it is sent.
                    plain = type(item) in _IMMUTABLE or isinstance(item, obsray.ObjectRef)
                    item = item if plain else pickling.dumps(item)
                    await replies.put((not plain, item), len(item) if isinstance(item, str | bytes) else 0)

        return await self._open(header, produce)

    async def http(self, header: wire.Header, scope: dict[str, Any], *body: bytes) -> wire.Reply:
        # The parts are joined only once the request has a slot.
        return await self._open(header, lambda replies: self._http.handle(scope, b"".join(body), replies))

    async def http_many(self, requests: list[wire.HttpRequest]) -> tuple[int, wire.Answers]:
        """Begin each request that finds a slot free, hand the others back, and then `collect`."""
        begun: list[str] = []
        answers: wire.Answers = {}
        for header, trace, scope, body in requests:
            if not self._slots.try_enter():
                answers[header[0]] = (wire.BUSY, None)
            elif (header[8] != self._variant or self._closed) and self._is_stale(header):
                answers[header[0]] = (wire.STALE, None)
            else:
                self._begin(header, functools.partial(self._http.handle, scope, body), new_part(trace))
                begun.append(header[0])
        if not answers:
            return await self.collect(begun)
        return self._slots.ongoing - self._streams.first_parts(begun, answers), answers

    async def collect(self, call_ids: list[str]) -> tuple[int, wire.Answers]:
        """The ongoing requests, and the beginnings of these responses, as soon as there is one."""
        answers: wire.Answers = {}
        await self._streams.any_ready(call_ids)
        return self._slots.ongoing - self._streams.first_parts(call_ids, answers), answers

    async def _open(self, header: wire.Header, produce: Produce) -> wire.Reply:
        slots = self._slots
        if not slots.try_enter() and not await slots.wait_in_line(header[6]):
            return self._refusal()
        if (header[8] != self._variant or self._closed) and self._is_stale(header):
            return wire.STALE, slots.ongoing, None
        replies = self._begin(header, produce)
        reply = await self.pull(header[0])
        if reply[0] == wire.MORE:
            self._streams.lease(replies)
        return reply

    def _begin(self, header: wire.Header, produce: Produce, part: Context | None = None) -> ReplyStream:
        replies = self._streams[header[0]] = ReplyStream(part)
        replies.start(self._loop, self._produce(header, produce, replies))
        self._tasks[replies.task] = replies
        replies.task.add_done_callback(self._produced)
        return replies

    async def _produce(self, header: wire.Header, produce: Produce, replies: ReplyStream) -> None:
        try:
            with Observed(self._observer, header) as observed:
                await produce(replies)
                observed.status = replies.status
        except asyncio.CancelledError:
            replies.finish(RayServeException("The request was cancelled inside its replica."))
        except context.STOPS:
            raise
        except BaseException as error:
            replies.finish(error)
        if not replies.finished:
            replies.finish()

    def _produced(self, task: "asyncio.Task[None]") -> None:
        self._tasks.pop(task).has_slot = False
        self._slots.leave()

    async def pull(self, call_id: str) -> wire.Reply:
        if (replies := self._streams.get(call_id)) is None:
            raise RayServeException(
                f"The stream was ended: its caller was silent for {wire.STREAM_LEASE_S:.0f} s."
            )
        try:
            items, more = await replies.take()
        except BaseException:
            await self.hang_up(call_id)
            raise
        if not more:
            self._streams.pop(call_id, None)
        # A task that has just ended gives its slot back on the loop's next turn.
        return wire.MORE if more else wire.DONE, self._slots.ongoing - (not more and replies.has_slot), items

    async def push(self, call_id: str, message: Any) -> None:
        if (replies := self._streams.get(call_id)) is not None:
            delivery = asyncio.ensure_future(replies.inbox.put(message))
            await asyncio.wait((delivery, replies.task), return_when=asyncio.FIRST_COMPLETED)
            delivery.cancel()

    async def hang_up(self, call_id: str) -> None:
        self._streams.end(call_id)

    @obsray.method(concurrency_group=CONTROL)
    async def renew(self, call_ids: list[str]) -> None:
        self._streams.renew(call_ids)

    def _refusal(self) -> wire.Reply:
        return wire.LEAVING if self._slots.closed else wire.BUSY, self._slots.ongoing, None
