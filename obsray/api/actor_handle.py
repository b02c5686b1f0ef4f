"""Handles to actors, and calls of their methods."""

from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from obsray.api import dag, options as opts
from obsray.base import current, exceptions
from obsray.runtime.owner.actor_queue import ActorQueue
from obsray.runtime.owner.task import Recipe
from obsray.runtime.session.identifiers import ActorID
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.session import Session
from obsray.wire.messages.calls import Callee

T = TypeVar("T")


class MethodInfo(NamedTuple):
    signature: opts.Signature
    yields: bool
    options: opts.Options


class ActorInfo(NamedTuple):
    """All that a caller needs to know of an actor. It does not need the class."""

    actor_id: str
    class_name: str
    label: str
    methods: dict[str, MethodInfo]
    defaults: opts.Options
    groups: tuple[str, ...]
    ordered: bool
    concurrency: int
    max_pending_calls: int

    def handle(self) -> "ActorHandle[Any]":
        """A handle that does not keep the actor alive."""
        return load_handle(self)


def queue_of(session: Session, info: ActorInfo) -> ActorQueue:
    return session.work.actor_queue(info.actor_id, info.label, info.ordered, info.concurrency)


class _Target:
    """What a handle and its methods share.

    They hold this and not one another, so dropping them frees the actor at once.
    """

    def __init__(self, session: Session, info: ActorInfo, anchor: ObjectRef[Any] | None) -> None:
        self.session = session
        self.info = info
        self.anchor = anchor
        self.queue: ActorQueue | None = None

    def __repr__(self) -> str:
        return f"Actor({self.info.class_name}, {self.info.actor_id})"


class ActorMethod:
    """One method of one actor, with its options. `.remote(...)` calls it, from any thread."""

    def __init__(self, target: _Target, name: str) -> None:
        self._target = target
        self._name = name
        self._method = target.info.methods[name]
        self._options = {**target.info.defaults, **self._method.options}
        self._recipe: Recipe | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is a method of an actor: call handle.{self._name}.remote(...)")

    def options(self, **options: Any) -> "ActorMethod":
        other = ActorMethod(self._target, self._name)
        other._options = {**self._options, **opts.checked(options, opts.METHOD, "an actor's method")}
        return other

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a reference; several with `num_returns`, or a generator of them if the method yields."""
        target = self._target
        recipe = self._recipe or self._prepare()
        if target.session.ended is not None:
            target.session.check_alive(target)
        queue = target.queue = target.queue or queue_of(target.session, target.info)
        signature = self._method.signature
        if kwargs or len(args) not in signature.accepted:
            signature.check(args, kwargs)
        if (limit := target.info.max_pending_calls) > 0 and target.session.work.pending_calls(queue) >= limit:
            raise exceptions.PendingCallsLimitExceeded(
                f"{target} has max_pending_calls={limit} calls pending"
            )
        return target.session.submit(recipe, queue, args, kwargs, target.anchor)

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        """The same call as a step of a graph, to be made by `execute`. Several steps, with `num_returns`."""
        self._method.signature.check(args, kwargs)
        target = self._target
        handle: ActorHandle[Any] = ActorHandle(target.session, target.info, target.anchor)
        node = dag.ClassMethodNode(handle, self._name, self._options, args, kwargs)
        return node.outputs(self._options.get("num_returns"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_method, (self._target.info, self._target.anchor, self._name, self._options)

    def _prepare(self) -> Recipe:
        info, options = self._target.info, self._options
        group = options.get("concurrency_group")
        if group is not None and group not in info.groups:
            raise ValueError(
                f"{info.class_name} has no concurrency group {group!r}; it has {list(info.groups)}"
            )
        full_name = f"{info.class_name}.{self._name}"
        fields = opts.call_fields(options, self._method.yields)
        if "tensor_transport" in options:
            fields["packer"] = self._packer(options["tensor_transport"], fields["returns"])
        callee = Callee(
            options.get("name") or full_name, self._name, group=group, function_name=full_name, **fields
        )
        self._recipe = Recipe(callee, options.get("max_task_retries", 0))
        return self._recipe

    def _packer(self, transport: str, returns: int) -> bytes | None:
        from obsray.api.tensors.packing import packer_for

        target = self._target
        if returns != 1:
            raise ValueError(
                f"{self._name} has a tensor transport, so it must return one value and not yield"
            )
        return packer_for(transport, ActorHandle(target.session, target.info, target.anchor), target.anchor)


class ActorHandle(Generic[T]):
    """The actor lives for as long as some process has the handle that created it, or a copy of that."""

    def __init__(self, session: Session, info: ActorInfo, anchor: ObjectRef[Any] | None) -> None:
        self._obsray_target = _Target(session, info, anchor)

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._obsray_target.info.actor_id)

    _ray_actor_id = _actor_id

    def __getattr__(self, name: str) -> ActorMethod:
        target = self.__dict__.get("_obsray_target")
        if target is None or name not in target.info.methods:
            raise AttributeError(f"{target or 'the actor'} has no method {name!r}")
        method = self.__dict__[name] = ActorMethod(target, name)
        return method

    def __dir__(self) -> list[str]:
        return list(self._obsray_target.info.methods)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor_id == self._actor_id

    def __hash__(self) -> int:
        return hash(self._obsray_target.info.actor_id)

    def __repr__(self) -> str:
        return repr(self._obsray_target)

    def __deepcopy__(self, memo: object) -> "ActorHandle[T]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        target = self._obsray_target
        target.session.check_alive(self)
        return load_handle, (target.info, target.anchor)


def load_handle(info: ActorInfo, anchor: ObjectRef[Any] | None = None) -> ActorHandle[Any]:
    return ActorHandle(current.require_session(), info, anchor)


def _load_method(
    info: ActorInfo, anchor: ObjectRef[Any] | None, name: str, options: opts.Options
) -> ActorMethod:
    method = ActorMethod(_Target(current.require_session(), info, anchor), name)
    method._options = options
    return method
