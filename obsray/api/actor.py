"""Classes whose instances are actors."""

import copy
import inspect
import time
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from msgspec.structs import replace

from obsray.api import dag, options as opts
from obsray.api.actor_handle import ActorHandle, ActorInfo, MethodInfo, load_handle, queue_of
from obsray.api.lifecycle import ensure_session
from obsray.api.remote_function import pickled_code
from obsray.base import current, exceptions, ids, resources
from obsray.runtime.executor.running import NONE, ActorExit
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import makers_of
from obsray.runtime.session import arguments, kept_arguments, serialization
from obsray.runtime.session.session import Session
from obsray.telemetry import context, tracing
from obsray.wire.messages import control
from obsray.wire.messages.base import Failure, Refused

P = ParamSpec("P")
T = TypeVar("T")

METHOD_OPTIONS = "__obsray_options__"
_FOR_EACH_CALL = ("max_task_retries", "enable_task_events", "timeout_s")
_ASYNC_CONCURRENCY = 1000
_BUILT_IN = ("__ray_ready__", "__ray_terminate__", "__ray_call__")
_RESOURCE_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "object_store_memory")


class ActorClassInheritanceException(TypeError):
    pass


class _Blueprint:
    """What a class's `.options()` share: its methods, and its code, pickled once a session."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        members = inspect.getmembers_static(
            kind, lambda m: inspect.isfunction(m) or isinstance(m, staticmethod | classmethod)
        )
        self.methods = {name: MethodInfo(opts.Signature(None), False, {}) for name in _BUILT_IN}
        self.is_async = False
        for name, member in members:
            function = getattr(member, "__func__", member)
            inner = inspect.unwrap(function)
            yields = any(
                test(f)
                for f in (function, inner)
                for test in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
            )
            signature = opts.Signature(function, skip_first=not isinstance(member, staticmethod))
            self.methods[name] = MethodInfo(signature, yields, getattr(function, METHOD_OPTIONS, {}))
            self.is_async |= inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        constructor = self.methods.pop("__init__", None)
        self.constructor = constructor.signature if constructor else opts.Signature(kind)
        self._pickled: tuple[object, tuple[bytes, list[Ref]]] | None = None

    def pickled(self, session: Session) -> tuple[bytes, list[Ref]]:
        if self._pickled is None or self._pickled[0] is not session.code_version:
            self._pickled = (session.code_version, pickled_code(session, self.kind, self.kind.__name__))
        return self._pickled[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pickled": None}


class ActorClass(Generic[P, T]):
    """Made by `obsray.remote`. `.remote(...)` starts an actor and returns its handle."""

    def __init__(self, kind: type[T], options: opts.Options) -> None:
        self.__name__, self.__doc__, self.__module__ = kind.__name__, kind.__doc__, kind.__module__
        self.__ray_actor_class__ = kind
        self._blueprint = _Blueprint(kind)
        self._options = opts.checked(options, opts.ACTOR, "an actor")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is an actor class: call {self.__name__}.remote(...)")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise ActorClassInheritanceException(
            f"{self.__name__} is an actor class and cannot be inherited from; inherit from a plain class"
        )

    def __getattr__(self, name: str) -> Any:
        """Constants and static methods of the class stay within reach of its own methods."""
        if name.startswith("__") or "__ray_actor_class__" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.__ray_actor_class__, name)

    def options(self, **options: Any) -> "ActorClass[P, T]":
        other = copy.copy(self)
        other._options = opts.updated(self._options, options, opts.ACTOR, "an actor")
        return other

    def remote(self, *args: P.args, **kwargs: P.kwargs) -> ActorHandle[T]:
        session, options = ensure_session(), self._options
        self._blueprint.constructor.check(args, kwargs)
        if options.get("name") == "" or options.get("namespace") == "":
            raise ValueError("an actor's name or namespace cannot be empty")
        if not options.get("get_if_exists"):
            return self._create(session, args, kwargs)
        if "name" not in options:
            raise ValueError("get_if_exists=True needs the option name, by which the actor is found")
        while (found := find_actor(session, options["name"], options.get("namespace"))) is None:
            try:
                return self._create(session, args, kwargs)
            except exceptions.ActorAlreadyExistsError:
                continue
        return found

    def bind(self, *args: Any, **kwargs: Any) -> dag.ClassNode:
        """An actor as a step of a graph, to be started by `execute`."""
        self._blueprint.constructor.check(args, kwargs)
        return dag.ClassNode(self, self._blueprint.methods, args, kwargs)

    def _create(self, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActorHandle[T]:
        info = self._describe()
        spec = self._specify(session, info)
        data, inputs, held = arguments.pack(session, args, kwargs)
        inputs = inputs or []
        spec.makers = makers_of(inputs)
        if spec.detached and spec.max_restarts != 0:
            spec.kept_arguments = [ref._id for _, ref in inputs]
        session.check_size(control.RegisterActor(spec), f"the description of actor {info.class_name}")
        session.check_alive()
        work, queue, anchor = session.work, queue_of(session, info), None
        # The anchor comes first, so that the actor is ended even if this is interrupted.
        if not spec.detached:
            anchor = session.objects.new_ref()
            anchor._value = NONE
            failure = Failure("OUT_OF_SCOPE", "every handle to it was dropped")
            work.tie(anchor, control.KillActor(info.actor_id, failure, graceful=True))
        refs = [*(ref for _, ref in inputs), *(held or ()), *self._blueprint.pickled(session)[1]]
        creation = (queue, spec, None if spec.kept_arguments else (data, inputs), refs)
        if spec.name is None and not spec.detached:
            session.post(work.create_actor, *creation)
        elif isinstance(answer := session.request(work.create_actor, *creation), Refused):
            raise exceptions.ActorAlreadyExistsError(answer.why)
        if spec.kept_arguments:
            kept_arguments.provide(session, info.actor_id, data, inputs)
        handle: ActorHandle[T] = ActorHandle(session, info, anchor)
        handle._obsray_target.queue = queue
        return handle

    def _describe(self) -> ActorInfo:
        options, blueprint = self._options, self._blueprint
        concurrency = options.get("max_concurrency", _ASYNC_CONCURRENCY if blueprint.is_async else 1)
        concurrent = blueprint.is_async or concurrency > 1
        if concurrent and options.get("allow_out_of_order_execution") is False:
            raise ValueError("an async or threaded actor cannot have allow_out_of_order_execution=False")
        return ActorInfo(
            ids.random_id(16), self.__name__, options.get("name") or self.__name__, blueprint.methods,
            {name: options[name] for name in _FOR_EACH_CALL if name in options},
            tuple(options.get("concurrency_groups", ())), not options.get("allow_out_of_order_execution", concurrent),
            concurrency, options.get("max_pending_calls", -1),
        )  # fmt: skip

    def _specify(self, session: Session, info: ActorInfo) -> control.ActorSpec:
        options, caller, task_id = self._options, context.current(), session.task_ids.next()
        sized = any(name in options for name in _RESOURCE_OPTIONS)
        amounts = opts.amounts_of(options, 1 if sized else 0)
        demand, captures = opts.demand_of(options, amounts, info.label, opts.captured_group(session))
        if not sized and demand.strategy != "GROUP":
            demand.capacity = {"CPU": resources.UNIT}
        detached = options.get("lifetime") == "detached"
        return control.ActorSpec(
            info.actor_id,
            info.class_name,
            replace(session.job, detached_actor=info.actor_id) if detached else session.job,
            session.address,
            demand,
            code=self._blueprint.pickled(session)[0],
            handle=serialization.dumps(info),
            name=options.get("name"),
            namespace=options.get("namespace", session.job.namespace),
            detached=detached,
            max_restarts=options.get("max_restarts", 0),
            max_concurrency=info.concurrency,
            concurrency_groups=options.get("concurrency_groups", {}),
            is_async=self._blueprint.is_async,
            runtime_env=opts.environment_of(session, options),
            captured_group=demand.target if captures else None,
            recorded=options.get("enable_task_events", True),
            task_id=task_id,
            trace=tracing.outgoing(task_id, caller, f"{info.class_name}.__init__"),
            parent=caller.task_id if caller else None,
        )


def find_actor(session: Session, name: str, namespace: str | None) -> ActorHandle[Any] | None:
    """A handle found by name does not keep its actor alive."""
    found = session.call_gcs(control.FindActor(name, namespace or session.job.namespace))
    return None if found.value is None else load_handle(serialization.loads(found.value))


def has_unsent_replies() -> bool:
    """For libraries: whether this actor holds replies that would be lost if it were killed now."""
    executor = current.require_session().executor
    return executor is not None and not all(each.connection.is_delivered for each in list(executor.callers))


def has_lost_caller(within: float) -> bool:
    """For libraries: whether a connection has broken in the last so many seconds, perhaps with replies in it."""
    executor = current.require_session().executor
    return (
        executor is not None and executor.cut_at is not None and time.monotonic() - executor.cut_at < within
    )


def exit_actor() -> NoReturn:
    """End the calling actor, which is not restarted. Its pending calls fail with `ActorDiedError`."""
    session = current.session
    if session is None or session.executor is None or session.executor.actor is None:
        raise TypeError("exit_actor can only be called inside an actor")
    raise ActorExit(0)
