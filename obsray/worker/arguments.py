"""A call's arguments, packed by the caller and unpacked by the worker."""

import pickle
from typing import TYPE_CHECKING, Any

from obsray.transport.messages.calls import Input
from obsray.worker import serialization
from obsray.worker.refs import ObjectRef
from obsray.worker.serialization import INLINE_LIMIT, PLAIN, Packed
from obsray.worker.task import Inputs

if TYPE_CHECKING:
    from obsray.worker.session import Session

Args = tuple[Any, ...] | list[Any]
Kwargs = dict[str, Any]


def pack(
    session: "Session", args: Args, kwargs: Kwargs
) -> tuple[bytes, Inputs | None, list[ObjectRef[Any]] | None]:
    """The pickled arguments, the references that stand for whole arguments, and those inside the others."""
    if not args and not kwargs:
        return b"", None, None
    kinds = {*map(type, args), *map(type, kwargs.values())} if kwargs else set(map(type, args))
    inputs: Inputs | None = None
    if ObjectRef in kinds:
        kinds.remove(ObjectRef)
        places: tuple[tuple[Any, Any], ...] = (*enumerate(args), *kwargs.items())
        inputs = [(at, ref) for at, ref in places if type(ref) is ObjectRef]
        for _, ref in inputs:
            if ref._session is not session:
                ref._session.check_alive(ref)
        args = [None if type(each) is ObjectRef else each for each in args]
        kwargs = {name: None if type(each) is ObjectRef else each for name, each in kwargs.items()}
    if kinds <= PLAIN:
        data = pickle.dumps((args, kwargs), 5)
        if len(data) <= INLINE_LIMIT:
            return data, inputs, None
        packed = Packed(data, [], [])
    else:
        packed = serialization.pack((args, kwargs))
        if packed.size <= INLINE_LIMIT:
            return packed.joined(), inputs, packed.refs or None
    return b"", [(None, session.objects.put_packed(packed)), *(inputs or ())], None


def references_among(session: "Session", inputs: list[Input]) -> list[ObjectRef[Any]]:
    """The inputs whose values did not come inline. They are read like any other reference."""
    refs = []
    with session.lock:
        for each in inputs:
            if each.value is None or each.value.data is None:
                ref = session.references.adopt(each.object_id, each.owner)
                if ref._value is None and ref._waiters is None and ref._owner != session.address:
                    ref._value = each.value
                refs.append(ref)
    return refs


def unpack(
    data: bytes, inputs: list[Input] | None = None, fetched: list[Any] | None = None
) -> tuple[Args, Kwargs]:
    """`fetched` has the values of `references_among(inputs)`."""
    loaded: Any = serialization.loads(data) if data else ((), {})
    args, kwargs = loaded
    remaining = iter(fetched or ())
    pulled: dict[str, Any] = {}
    for each in inputs or ():
        if each.value is None or (inline := each.value.data) is None:
            value = next(remaining)
        elif not each.value.direct:
            value = serialization.loads(inline)
        elif each.object_id in pulled:
            value = pulled[each.object_id]
        else:
            value = pulled[each.object_id] = serialization.loads(inline)
        if each.position is None:
            args, kwargs = value
        elif isinstance(each.position, int):
            args[each.position] = value
        else:
            kwargs[each.position] = value
    return args, kwargs
