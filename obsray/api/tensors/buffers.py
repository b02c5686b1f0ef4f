"""Tensors and numpy arrays as plain bytes, and back. Imports neither library until it meets one's value."""

import math
import sys
from typing import Any

Spec = tuple[tuple[int, ...], Any]
"""A shape, and a torch or numpy dtype."""


def is_dense_tensor(value: Any) -> bool:
    """Parameters and sparse tensors pickle as dense ones inside a wrapper, so those parts are still moved."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def is_plain_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and type(value) is numpy.ndarray
        and not value.dtype.hasobject
        and value.itemsize > 0
    )


def device_of(value: Any) -> str | None:
    device = getattr(value, "device", None)
    return getattr(device, "type", device)


def spec_of(value: Any) -> Spec:
    return tuple(value.shape), value.dtype


def size_of(spec: Spec) -> int:
    return int(math.prod(spec[0]) * spec[1].itemsize)


def flat_tensor(tensor: Any) -> Any:
    """Its bytes as a tensor on the same device, which shares its memory if it is contiguous."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def flat_array(value: Any) -> Any:
    """Its bytes as a numpy array."""
    import numpy

    if isinstance(value, numpy.ndarray):
        return numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8)
    return flat_tensor(value).cpu().numpy()


def from_bytes(spec: Spec, data: memoryview) -> Any:
    """A tensor or an array that uses this writable memory."""
    import numpy

    shape, dtype = spec
    if isinstance(dtype, numpy.dtype):
        return numpy.ndarray(shape, dtype, data)
    import torch

    return torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def check_targets(specs: list[Spec], targets: list[Any]) -> None:
    given = [spec_of(target) for target in targets]
    if given != [(tuple(shape), dtype) for shape, dtype in specs]:
        raise ValueError(f"The targets' shapes and dtypes are {given}, but the value's are {specs}")


def copy_into(targets: list[Any], values: list[Any]) -> list[Any]:
    for target, value in zip(targets, values, strict=True):
        (target.detach() if hasattr(target, "detach") else target)[...] = value
    return targets
