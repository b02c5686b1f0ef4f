"""Functions that run as tasks."""

import copy
import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any, Generic, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from obsray.api import dag, options as opts
from obsray.api.lifecycle import ensure_session
from obsray.base import current, formatting
from obsray.runtime.environments import spec
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Function, Queue, Recipe
from obsray.runtime.session import provenance, reloading, serialization
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.session import Session
from obsray.wire.messages.calls import Callee
from obsray.wire.messages.leases import RequestLease

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
F_co = TypeVar("F_co", covariant=True)
OrRef: TypeAlias = A | ObjectRef[A]

LARGEST_CODE = 100 << 20
_DEFAULT_RETRIES = 3


def pickled_code(session: Session, code: object, name: str) -> tuple[bytes, list[Ref]]:
    """The code, and the references that it has captured."""
    refs: list[Ref] = []
    try:
        data = serialization.dumps(code, refs)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to a worker, since something that it uses cannot be pickled: {error}"
        ) from error
    if len(data) > (limit := min(LARGEST_CODE, session.frame_limit // 2)):
        raise ValueError(
            f"{name} is {formatting.size(len(data))} when pickled, and the limit is {formatting.size(limit)}. "
            "It probably refers to a large object: pass that as an argument, or with obsray.put"
        )
    provenance.record_code(code, name)
    reloading.warn_if_replaced(code)
    return data, refs


class _Code:
    """Pickled once a session, as it is at the first call, and shared by the function's `.options()`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = opts.Signature(function)
        self._pickled: tuple[object, Function] | None = None

    def pickled(self, session: Session, name: str) -> Function:
        if self._pickled is None or self._pickled[0] is not session.code_version:
            data, refs = pickled_code(session, self.function, name)
            function_id = hashlib.blake2b(data, digest_size=10).hexdigest()
            self._pickled = (
                session.code_version,
                session.work.function(function_id, data, refs),
            )
        return self._pickled[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pickled": None}


class _Wraps(Protocol[F_co]):
    @property
    def _function(self) -> F_co: ...


class RemoteFunction(Generic[P, R]):
    """Made by `obsray.remote`. `.remote(...)` submits a task and returns a reference to its result."""

    def __init__(self, function: Callable[P, R], options: opts.Options) -> None:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(
                "a task cannot be `async def`: call asyncio.run inside it, or use an async actor"
            )
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", None) or type(function).__name__
        self._code = _Code(function)
        self._options = opts.checked(options, opts.TASK, "a task")
        self._prepared: tuple[object, str | None, Recipe, Queue] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is a remote function: call {self._name}.remote(...)")

    def options(self, **options: Any) -> "RemoteFunction[P, R]":
        """The same function with other options, which go on top of the decorator's."""
        other = copy.copy(self)
        other._options = opts.updated(self._options, options, opts.TASK, "a task")
        return other

    # A reference may stand for an argument. Types cannot say so in general, so it is spelt out for up to four.
    @overload
    def remote(self, *args: P.args, **kwargs: P.kwargs) -> ObjectRef[R]: ...
    @overload
    def remote(self: _Wraps[Callable[[A], R]], a: OrRef[A], /) -> ObjectRef[R]: ...
    @overload
    def remote(self: _Wraps[Callable[[A, B], R]], a: OrRef[A], b: OrRef[B], /) -> ObjectRef[R]: ...
    @overload
    def remote(
        self: _Wraps[Callable[[A, B, C], R]], a: OrRef[A], b: OrRef[B], c: OrRef[C], /
    ) -> ObjectRef[R]: ...
    @overload
    def remote(
        self: _Wraps[Callable[[A, B, C, D], R]], a: OrRef[A], b: OrRef[B], c: OrRef[C], d: OrRef[D], /
    ) -> ObjectRef[R]: ...
    def remote(self, *args: Any, **kwargs: Any) -> ObjectRef[R]:
        session = current.session or ensure_session()
        captured = opts.captured_group(session) if session.executor else None
        prepared = self._prepared
        if prepared is None or prepared[0] is not session.code_version or prepared[1] != captured:
            prepared = self._prepared = (session.code_version, captured, *self._prepare(session, captured))
        signature = self._code.signature
        if kwargs or len(args) not in signature.accepted:
            signature.check(args, kwargs)
        result: ObjectRef[R] = session.submit(prepared[2], prepared[3], args, kwargs)
        return result

    def bind(self, *args: Any, **kwargs: Any) -> dag.FunctionNode:
        """The same call as a step of a graph, to be made by `execute`."""
        self._code.signature.check(args, kwargs)
        return dag.FunctionNode(self, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_prepared": None}

    def _prepare(self, session: Session, captured: str | None) -> tuple[Recipe, Queue]:
        options, label = self._options, self._options.get("name") or self._name
        amounts = opts.amounts_of(options, 1)
        demand, captures = opts.demand_of(options, amounts, label, captured)
        function = self._code.pickled(session, self._name)
        callee = Callee(
            label,
            function.function_id,
            # A GPU task's process goes with it, since libraries seldom give device memory back.
            max_calls=options.get("max_calls", 1 if "GPU" in amounts else 0),
            resources=amounts,
            placement_group=demand.group,
            capture_children=captures,
            function_name=f"{getattr(self._function, '__module__', '')}.{self._name}",
            **opts.call_fields(options, inspect.isgeneratorfunction(self._function)),
        )
        recipe = Recipe(callee, options.get("max_retries", _DEFAULT_RETRIES), function)
        env = opts.environment_of(session, options)
        if env is not session.runtime_env:
            session.check_size(RequestLease(0, demand, label, env), f"the runtime_env of {label}")
        return recipe, session.work.task_queue(demand, env, spec.digest(env))
