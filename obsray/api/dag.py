"""Calls that are described now, with `bind`, and made later, with `execute`.

A graph is only a description. Executing it makes one ordinary call for each node, in the order in which the
nodes were bound, so retries, events and `why` are those of any other call.
"""

import contextvars
import copy
import io
import operator
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

from obsray.runtime.session import serialization

_Number = tuple[int, bytes]
"""A node's place in the order of binding, and random bytes that tell it from the nodes of other processes."""

_calling = contextvars.ContextVar("calling", default=False)


class _Numbers:
    """Numbers each node after all that this process has bound or received. Any thread may use it."""

    def __init__(self) -> None:
        self._lock, self._last = threading.Lock(), 0

    def next(self, after: int = 0) -> _Number:
        with self._lock:
            self._last = place = max(self._last, after) + 1
        return place, os.urandom(12)


_numbers = _Numbers()


def _replaced(value: Any, replace: "Callable[[DAGNode], Any]", within: tuple[int, ...] = ()) -> Any:
    """The value with each node in it replaced, through lists, tuples, sets and dicts.

    What holds no node is not copied. `within` has the ids of the containers around it, which it may hold again.
    """
    if isinstance(value, DAGNode):
        return replace(value)
    named = isinstance(value, tuple) and hasattr(value, "_make")
    plain = type(value) in (list, tuple, set, frozenset)
    if not (named or plain or isinstance(value, dict)) or id(value) in within:
        return value
    old, within = list(value.values() if isinstance(value, dict) else value), (*within, id(value))
    new = [_replaced(each, replace, within) for each in old]
    if all(map(operator.is_, old, new)):
        return value
    if not isinstance(value, dict):
        return value._make(new) if named else type(value)(new)
    copied = copy.copy(value)
    for key, each in zip(value, new, strict=True):
        copied[key] = each
    return copied


class DAGInputData:
    """What `execute` was given, unless that was one positional argument. Read it by position or by name."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def __getitem__(self, key: int | str) -> Any:
        try:
            return self._args[key] if isinstance(key, int) else self._kwargs[key]
        except LookupError:
            raise ValueError(f"the graph reads its input {key!r}, which `execute` was not given") from None


class DAGNode:
    """One step of a graph. It does not change once it is made, so any thread may execute it."""

    def __init__(
        self, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None, *after: "DAGNode"
    ) -> None:
        self._number = _numbers.next()
        self._args, self._kwargs = args, kwargs or {}
        self._needs = list(after)
        _replaced((self._args, self._kwargs), lambda node: self._needs.append(node) or node)  # type: ignore[func-returns-value]

    def get_args(self) -> tuple[Any, ...]:
        return self._args

    def get_kwargs(self) -> dict[str, Any]:
        return dict(self._kwargs)

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the calls that this node needs, and its own. Returns what its `.remote()` does."""
        return _execute(self._steps(), args, kwargs, compiled=False)

    def experimental_compile(self, enable_asyncio: bool = False, **tuning: Any) -> "CompiledDAG":
        """Ray's other options size its channels between actors. Ordinary calls need none."""
        for name in tuning.keys() - _CHANNEL_OPTIONS:
            raise TypeError(f"{name!r} is not an option of experimental_compile")
        return CompiledDAG(self._steps())

    def with_tensor_transport(
        self,
        transport: str = "auto",
        device: str = "default",
        _static_shape: bool = False,
        _direct_return: bool = False,
    ) -> Self:
        """Tensors in a graph pass through the object store, and arrive on the kind of device that they left."""
        if transport not in ("auto", "shm") or device != "default":
            raise ValueError(
                f"a graph cannot use transport={transport!r} with device={device!r}. "
                "Give the method a transport of its own: @obsray.method(tensor_transport=...)"
            )
        return self

    def _steps(self) -> "list[DAGNode]":
        """A node is bound after all that it needs, so the order of binding is one in which they can run."""
        found, todo = {self._number: self}, [self]
        while todo:
            for node in todo.pop()._needs:
                if node._number not in found:
                    found[node._number] = node
                    todo.append(node)
        if sum(isinstance(node, InputNode) for node in found.values()) > 1:
            raise ValueError("a graph can have only one InputNode")
        return [found[number] for number in sorted(found)]

    def _run(self, execution: "_Execution") -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        if _calling.get():
            raise TypeError(
                "a node of a graph is hidden in another object. As an argument of `bind`, "
                "give it alone, or inside a list, tuple, set or dict"
            )
        return _load_graph, (_dump_graph(self),)


def _dump_graph(last: DAGNode) -> bytes:
    """One node after another, since a long chain is deeper than pickle can go."""
    nodes, seen = [last], {last._number}

    class Pickler(serialization.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, DAGNode):
                return None
            if value._number not in seen:
                seen.add(value._number)
                nodes.append(value)
            return type(value), value._number

    pickler = Pickler(file := io.BytesIO(), 5)
    for node in nodes:
        pickler.dump((node, vars(node)))
    return file.getvalue()


def _load_graph(data: bytes) -> DAGNode:
    nodes: dict[_Number, DAGNode] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> DAGNode:
            kind, number = name
            return nodes.setdefault(number, object.__new__(kind))

    unpickler, loaded = Unpickler(io.BytesIO(data)), 0
    while not nodes or loaded < len(nodes):
        node, state = unpickler.load()
        vars(node).update(state)
        loaded += 1
    _numbers.next(after=max(nodes)[0])
    return next(iter(nodes.values()))


_CHANNEL_OPTIONS = frozenset({
    "_submit_timeout", "_buffer_size_bytes", "_max_inflight_executions", "_max_buffered_results",
    "_overlap_gpu_communication", "_default_communicator",
})  # fmt: skip


class _Execution:
    """The input of one `execute`, and what each node has given so far."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> None:
        self.compiled = compiled
        self.input = args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)
        self._results: dict[_Number, Any] = {}

    def run(self, node: DAGNode) -> Any:
        result = self._results[node._number] = node._run(self)
        return result

    def result_of(self, node: DAGNode) -> Any:
        return self._results[node._number]

    def call(self, target: Any, node: DAGNode) -> Any:
        args, kwargs = _replaced((node._args, node._kwargs), self.result_of)
        token = _calling.set(True)
        try:
            return target.remote(*args, **kwargs)
        finally:
            _calling.reset(token)


def _execute(steps: list[DAGNode], args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
    if "_ray_cache_refs" in kwargs:
        raise ValueError("obsray does not support the option '_ray_cache_refs': use a MultiOutputNode")
    execution = _Execution(args, kwargs, compiled)
    return [execution.run(node) for node in steps][-1]


class InputNode(DAGNode):
    """Stands for what `execute` is given. `node[0]`, `node["key"]` and `node.name` stand for parts of that."""

    def __init__(self, input_type: Any = None) -> None:
        super().__init__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __getitem__(self, key: int | str) -> "InputAttributeNode":
        return InputAttributeNode(self, key, by_attribute=False)

    def __getattr__(self, name: str) -> "InputAttributeNode":
        if name.startswith("_"):
            raise AttributeError(name)
        return InputAttributeNode(self, name, by_attribute=True)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "the length of a graph's input is not known yet: take its parts as node[0], node[1]..."
        )

    def _run(self, execution: _Execution) -> Any:
        return execution.input


class InputAttributeNode(DAGNode):
    """An item or attribute of the input."""

    def __init__(self, whole: InputNode, key: int | str, by_attribute: bool) -> None:
        super().__init__((), None, whole)
        self.key, self._by_attribute = key, by_attribute

    def _run(self, execution: _Execution) -> Any:
        given = execution.input
        if isinstance(given, DAGInputData):
            return given[self.key]
        if self._by_attribute:
            return getattr(given, str(self.key))
        # As on Ray, a number is an index into the only argument, but a position once the graph is compiled.
        by_position = execution.compiled and isinstance(self.key, int)
        return (DAGInputData(given) if by_position else given)[self.key]


class FunctionNode(DAGNode):
    """A task. Made by `function.bind(...)`."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(args, kwargs)
        self._function = function

    def _run(self, execution: _Execution) -> Any:
        return execution.call(self._function, self)


class ClassNode(DAGNode):
    """An actor that each execution starts anew. Made by `Class.bind(...)`.

    Its calls are made in the order in which they were bound, whether or not their results are used.
    """

    def __init__(
        self, kind: Any, methods: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(args, kwargs)
        self._kind, self._methods = kind, methods
        self._last_call: DAGNode = self

    def __getattr__(self, name: str) -> "_Method":
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"the actor class has no method {name!r}")
        return _Method(self, name, {})

    def _run(self, execution: _Execution) -> Any:
        return execution.call(self._kind, self)


class _Method:
    """A method of an actor that does not exist yet."""

    def __init__(self, actor: ClassNode, name: str, options: dict[str, Any]) -> None:
        self._actor, self._name, self._options = actor, name, options

    def options(self, **options: Any) -> "_Method":
        return _Method(self._actor, self._name, self._options | options)

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        actor = self._actor
        node = actor._last_call = ClassMethodNode(
            actor, self._name, self._options, args, kwargs, actor._last_call
        )
        return node.outputs((actor._methods[self._name].options | self._options).get("num_returns"))


class ClassMethodNode(DAGNode):
    """A call of an actor. Made by `actor.method.bind(...)`, where `actor` is a handle or a `ClassNode`."""

    def __init__(
        self,
        actor: Any,
        name: str,
        options: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *after: DAGNode,
    ) -> None:
        super().__init__(args, kwargs, *after)
        self.actor, self._name, self._options = actor, name, options

    def on_same_actor(self, function: Callable[..., Any], *args: Any) -> "ClassMethodNode":
        """A step that runs `function(instance, *args)` in this call's actor."""
        return ClassMethodNode(
            self.actor, "__ray_call__", {"name": function.__name__}, (function, *args), {}, self
        )

    def get_method_name(self) -> str:
        return self._name

    def outputs(self, num_returns: object) -> "ClassMethodNode | tuple[DAGNode, ...]":
        """Itself, or a node for each of its results if it has several."""
        if isinstance(num_returns, int) and num_returns > 1:
            return tuple(_OneResult(self, index) for index in range(num_returns))
        return self

    def _run(self, execution: _Execution) -> Any:
        handle = execution.result_of(self.actor) if isinstance(self.actor, ClassNode) else self.actor
        method = getattr(handle, self._name)
        return execution.call(method.options(**self._options) if self._options else method, self)


class _OneResult(DAGNode):
    """One of the results of a call that has several."""

    def __init__(self, call: ClassMethodNode, index: int) -> None:
        super().__init__((), None, call)
        self._call, self._index = call, index

    def on_same_actor(self, function: Callable[..., Any], *args: Any) -> ClassMethodNode:
        return self._call.on_same_actor(function, *args)

    def _run(self, execution: _Execution) -> Any:
        return execution.result_of(self._call)[self._index]


class MultiOutputNode(DAGNode):
    """Ends a graph that has several results. Executing it gives a list of references."""

    def __init__(self, args: list[DAGNode] | tuple[DAGNode, ...]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes, not a {type(args).__name__}")
        super().__init__(tuple(args))

    def _run(self, execution: _Execution) -> Any:
        return list(_replaced(self._args, execution.result_of))


class CompiledDAG:
    """A graph whose steps are already in order. Its actors stay free to take other calls."""

    def __init__(self, steps: list[DAGNode]) -> None:
        self._steps: list[DAGNode] | None = steps

    def __reduce__(self) -> tuple[Any, ...]:
        if self._steps is None:
            raise RuntimeError("this graph has been torn down: compile it again")
        return DAGNode.experimental_compile, (self._steps[-1],)

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._steps is None:
            raise RuntimeError("this graph has been torn down: compile it again")
        return _execute(self._steps, args, kwargs, compiled=True)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Gives references, which can be awaited in turn."""
        return self.execute(*args, **kwargs)

    def teardown(self, kill_actors: bool = False) -> None:
        """Let go of the graph's actors, or with `kill_actors` end them once their calls are done."""
        steps, self._steps = self._steps or [], None
        if kill_actors:
            for actor in {node.actor for node in steps if isinstance(node, ClassMethodNode)}:
                if not isinstance(actor, ClassNode):
                    actor.__ray_terminate__.remote()
