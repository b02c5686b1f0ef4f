"""One-sided transport between processes that share a GPU: the reader maps the source's memory."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from obsray.api.tensors import buffers
from obsray.api.tensors.tensor_transport_manager import TensorTransportManager, TensorTransportMetadata
from obsray.base import current

_DEVICE = 6
"""The place of the device's index among the arguments of `rebuild_cuda_tensor`."""


@dataclass
class _Shared(TensorTransportMetadata):
    node_id: str = ""
    handles: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    """Each tensor's GPU, by UUID since indexes differ between processes, and what maps it."""


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


class CudaIpc(TensorTransportManager):
    """The `cuda_ipc` transport. It keeps no state."""

    def tensor_transport_backend(self) -> str:
        return "CUDA_IPC"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Shared:
        torch.cuda.synchronize()
        reduce: Any = reduce_tensor
        handles = [(_uuid(each.device.index), reduce(each.detach())[1]) for each in rdt_object]
        specs = [buffers.spec_of(each) for each in rdt_object]
        return _Shared(list(specs), "cuda", current.require_session().node.node_id, handles)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Shared,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        """Copies on the GPU, so that the result does not depend on the source staying alive."""
        shared = tensor_transport_metadata
        visible = {_uuid(index): index for index in range(torch.cuda.device_count())}
        if shared.node_id != current.require_session().node.node_id or any(
            g not in visible for g, _ in shared.handles
        ):
            raise ValueError(
                "cuda_ipc needs both actors on one GPU: give each a fraction of it, or use nccl between GPUs."
            )
        rebuild: Any = rebuild_cuda_tensor
        mapped = [
            rebuild(*args[:_DEVICE], visible[gpu], *args[_DEVICE + 1 :]) for gpu, args in shared.handles
        ]
        values = buffers.copy_into(target_buffers, mapped) if target_buffers else [t.clone() for t in mapped]
        torch.cuda.synchronize()
        return values

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]
