"""A call's arguments, packed by the caller and unpacked by the worker."""

import pickle
from typing import TYPE_CHECKING, Any

from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Inputs
from obsray.runtime.session import serialization
from obsray.runtime.session.refs import ObjectRef
from obsray.runtime.session.serialization import INLINE_LIMIT, PLAIN, Packed
from obsray.wire.messages.calls import Input

if TYPE_CHECKING:
    from obsray.runtime.session.session import Session

Args = tuple[Any, ...] | list[Any]
Kwargs = dict[str, Any]

_INPUT_BYTES = 256
"""What a reference among the arguments adds to a call, apart from its value."""


def pack(session: "Session", args: Args, kwargs: Kwargs) -> tuple[bytes, Inputs | None, list[Ref] | None]:
    """The pickled arguments, the references that stand for whole arguments, and those inside the others."""
    data, inputs, held = pickled(session, args, kwargs)
    return (b"", stored(session, data, inputs), None) if isinstance(data, Packed) else (data, inputs, held)


def stored(session: "Session", packed: Packed, inputs: Inputs | None) -> Inputs:
    return [(None, session.objects.put_packed(packed)), *(inputs or ())]


def pickled(
    session: "Session", args: Args, kwargs: Kwargs
) -> tuple[bytes | Packed, Inputs | None, list[Ref] | None]:
    """As `pack`, but arguments that are too large to travel inline are left for the caller to place."""
    if not args and not kwargs:
        return b"", None, None
    kinds = {*map(type, args), *map(type, kwargs.values())} if kwargs else set(map(type, args))
    inputs: Inputs | None = None
    if ObjectRef in kinds:
        kinds.remove(ObjectRef)
        places: tuple[tuple[Any, Any], ...] = (*enumerate(args), *kwargs.items())
        inputs = [(at, ref) for at, ref in places if type(ref) is ObjectRef]
        if len(inputs) > (most := session.frame_limit // 2 // _INPUT_BYTES):
            raise ValueError(
                f"a call can take {most} references as whole arguments, and this one has {len(inputs)}. "
                "Pass them in a list, or raise OBSRAY_MAX_FRAME"
            )
        for name in kwargs:
            name.encode()  # It travels as text, and must fail here if it is none.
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
    return packed, inputs, None


def references_among(session: "Session", inputs: list[Input]) -> list[Ref]:
    """The inputs whose values did not come inline. They are read like any other reference."""
    adopt = session.references.adopt
    return [
        adopt(each.object_id, each.owner, each.value)
        for each in inputs
        if each.value is None or each.value.data is None
    ]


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
