"""What a transport implements. Each process makes one instance, and may call it from several threads."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TensorTransportMetadata:
    """What a reader needs to know of one value's tensors. Subclass it to add more. It is pickled."""

    tensor_meta: list[tuple[Any, Any]] = field(default_factory=list)
    """Each tensor's shape and dtype."""
    tensor_device: Any = None


@dataclass
class CommunicatorMetadata:
    """What both ends need to know of one transfer. Subclass it to add more. It is pickled."""


class TensorTransportManager(ABC):
    """Subclass this to add a way of moving tensors, and pass it to `register_tensor_transport`."""

    @abstractmethod
    def tensor_transport_backend(self) -> str: ...

    @staticmethod
    @abstractmethod
    def is_one_sided() -> bool:
        """True if a reader needs no help from the source, so that `send_multiple_tensors` is never called."""

    @staticmethod
    def can_abort_transport() -> bool:
        return False

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        """Asked by a caller, before its first call of a method that uses this transport."""
        return True

    @abstractmethod
    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[Any]
    ) -> TensorTransportMetadata:
        """On the source, as the value is made."""

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        """On the reader, before each transfer. Either is `None` if that process is no actor."""
        return CommunicatorMetadata()

    @abstractmethod
    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        """On the reader."""

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        """On the source of a two-sided transport. A reader has one transfer from a source at a time."""
        raise NotImplementedError(f"{type(self).__name__} is two-sided, so it needs send_multiple_tensors")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:  # noqa: B027
        """On the source, once no reference is left and no send is under way."""

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:  # noqa: B027
        """On the reader, and on the source if two-sided, after a transfer has failed or timed out."""
