"""Parts of the API that Ray calls experimental."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obsray.experimental import collective
    from obsray.experimental.rdt.holder import wait_tensor_freed
    from obsray.experimental.rdt.receiving import set_target_device_for_ref, set_target_for_ref
    from obsray.experimental.rdt.registry import register_tensor_transport
    from obsray.experimental.rdt.tensor_transport_manager import (
        CommunicatorMetadata,
        TensorTransportManager,
        TensorTransportMetadata,
    )

_HOMES = {
    "wait_tensor_freed": "holder",
    "set_target_device_for_ref": "receiving",
    "set_target_for_ref": "receiving",
    "register_tensor_transport": "registry",
    "CommunicatorMetadata": "tensor_transport_manager",
    "TensorTransportManager": "tensor_transport_manager",
    "TensorTransportMetadata": "tensor_transport_manager",
}

__all__ = [
    "CommunicatorMetadata", "TensorTransportManager", "TensorTransportMetadata", "collective",
    "register_tensor_transport", "set_target_device_for_ref", "set_target_for_ref", "wait_tensor_freed",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("collective", "internal_kv"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"obsray.experimental has no {name!r}; see docs/ray-compatibility.md")
    return getattr(importlib.import_module(f"{__name__}.rdt.{_HOMES[name]}"), name)
