"""Takes the tensors out of a value, and leaves a pickle that fetches them when it is loaded."""

from functools import partial
from typing import Any

from obsray.api.tensors import buffers, receiving, registry
from obsray.api.tensors.registry import Transport
from obsray.api.tensors.source import own_source
from obsray.base import current
from obsray.runtime.owner.failures import OnLoad
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import serialization
from obsray.runtime.session.serialization import Packed


def packer_for(name: str, actor: Any, life: Ref | None) -> bytes | None:
    """For a caller: what the actor will pack a method's results with. It lives as long as `life` is held."""
    if (name := name.upper()) == registry.OFF:
        return None
    if name in ("GLOO", "NCCL"):
        # Not through `find`: a caller that only passes references along need not import torch.
        if registry.group_of(actor._actor_id.hex(), name) is None:
            raise ValueError(
                f"{actor} is in no {name} group: call obsray.experimental.collective.create_collective_group first"
            )
    elif name != "CUDA_IPC" and not registry.find(name).manager.actor_has_tensor_transport(actor):
        raise ValueError(
            f"{actor} cannot use the tensor transport {name}, because actor_has_tensor_transport returned False"
        )
    session = current.require_session()
    if life is None:
        return serialization.dumps(partial(pack, name, session.job_id))
    # By name: a reference that is pickled here would be kept for ever. Each call holds it until its result does.
    session.references.export(life, [])
    return serialization.dumps(partial(pack, name, session.job_id, life=(life._id, life._owner)))


def pack_for_put(name: str, value: object, object_id: str) -> Packed:
    if name.upper() == registry.OFF:
        return serialization.pack(value)
    if name.upper() in ("GLOO", "NCCL") or not registry.find(name).manager.is_one_sided():
        raise ValueError(f"put needs a one-sided transport, such as shm; {name} is two-sided")
    return pack(name, None, value, object_id)


def pack(
    name: str, job_id: str | None, value: object, object_id: str, life: tuple[str, str] | None = None
) -> Packed:
    transport, session = registry.find(name, job_id), current.require_session()
    tensors: list[Any] = []
    rest = serialization.pack(value, partial(_Splitter, transport, tensors))
    if not tensors:
        return rest
    devices = {device for each in tensors if (device := buffers.device_of(each)) is not None}
    if len(devices) > 1 or not devices <= set(transport.devices):
        raise ValueError(
            f"The {name.lower()} transport moves tensors that are all on one of {transport.devices}; "
            f"this value's are on {sorted(devices)}"
        )
    held, anchor = own_source().hold(object_id, transport, tensors)
    actor = receiving.own_actor(as_handle=bool(transport.job_id))
    location = receiving.Location(
        object_id,
        anchor._id,
        session.address,
        actor,
        transport.name,
        transport.job_id,
        held.size,
        len(tensors),
    )
    packed = serialization.pack(
        OnLoad(receiving.load, location, serialization.dumps(held.metadata), rest.joined())
    )
    packed.refs += rest.refs
    if life is not None:
        packed.refs.append(session.references.adopt(*life))
    session.owner.references.export(anchor, packed.refs)
    packed.direct = True
    return packed


class _Splitter(serialization.Pickler):
    """Pickles one value, and collects its tensors in a list instead of pickling them."""

    def __init__(self, transport: Transport, tensors: list[Any], *args: Any) -> None:
        super().__init__(*args)
        self._transport, self._tensors = transport, tensors

    def reducer_override(self, value: Any) -> Any:
        if not self._transport.carries(value):
            return super().reducer_override(value)
        self._tensors.append(value)
        return receiving.take, (len(self._tensors) - 1, getattr(value, "requires_grad", False) is True)
