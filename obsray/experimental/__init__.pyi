from obsray.api.tensors.receiving import (
    set_target_device_for_ref as set_target_device_for_ref,
    set_target_for_ref as set_target_for_ref,
)
from obsray.api.tensors.registry import register_tensor_transport as register_tensor_transport
from obsray.api.tensors.source import wait_tensor_freed as wait_tensor_freed
from obsray.api.tensors.tensor_transport_manager import (
    CommunicatorMetadata as CommunicatorMetadata,
    TensorTransportManager as TensorTransportManager,
    TensorTransportMetadata as TensorTransportMetadata,
)
from obsray.experimental import collective as collective, internal_kv as internal_kv, tqdm_ray as tqdm_ray
