"""A detached actor may restart long after its creator, and its creator's objects, have gone.

So the large arguments of its constructor are copied to the GCS, which keeps them for as long as the actor lives.
"""

import pickle
from typing import Any

from obsray.base import current
from obsray.runtime.owner.failures import OnLoad
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.task import Inputs
from obsray.runtime.session import serialization, session as sessions
from obsray.wire.gcs_kv import GcsKeyValue
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Value
from obsray.wire.messages.control import ARGUMENTS_NAMESPACE, KillActor


def provide(session: sessions.Session, actor_id: str, data: bytes, inputs: Inputs) -> None:
    """If the arguments are ready, the GCS has them when this returns. Otherwise it gets them once they are."""
    refs = [ref for _, ref in inputs]
    if all(ref._value is not None for ref in refs):
        _copy_all(session, actor_id, data, inputs)
    else:
        session.post(
            session.references.when_all_ready,
            refs,
            lambda: session.run_callback(_copy_all, session, actor_id, data, inputs),
        )


def load(object_id: str, chunks: int) -> Any:
    table = GcsKeyValue(current.require_session().call_gcs, ARGUMENTS_NAMESPACE)
    return serialization.loads(b"".join(table.get(_key(object_id, chunk)) or b"" for chunk in range(chunks)))


def _copy_all(session: sessions.Session, actor_id: str, data: bytes, inputs: Inputs) -> None:
    try:
        if not any(ref._value is not None and ref._value.failure for _, ref in inputs):
            inputs = [(position, _copy(session, ref)) for position, ref in inputs]
        session.request(session.work.provide_arguments, actor_id, data, inputs)
    except BaseException as error:
        why = f"its constructor's arguments could not be copied to the GCS: {error!r}"
        session.post(session.work.kill_actor, KillActor(actor_id, Failure("DEPENDENCY_FAILED", why)))
        if not isinstance(error, Exception):
            raise


def _copy(session: sessions.Session, ref: Ref) -> Ref:
    """A reference to a small value that loads as this one's."""
    if ref._value is not None and ref._value.direct:
        return ref
    content, size = session.objects.bytes_of(ref), session.inline_limit
    table = GcsKeyValue(session.call_gcs, ARGUMENTS_NAMESPACE)
    starts, there = range(0, len(content), size // 2), set(table.keys(ref._id.encode()))
    for chunk, start in enumerate(starts):
        if _key(ref._id, chunk) not in there:
            table.put(_key(ref._id, chunk), bytes(content[start : start + starts.step]))
    copy = session.objects.new_ref()
    copy._value = Value(pickle.dumps(OnLoad(load, ref._id, len(starts)), 5))
    return copy


def _key(object_id: str, chunk: int) -> bytes:
    return f"{object_id}/{chunk}".encode()
