"""What kind of GPU this node has, by NVIDIA's management library."""

import contextlib
import re
from collections.abc import Sequence

_MODEL = re.compile(r"\b[A-Z]{1,3}\d+[A-Z]*\b")
_MAKERS = ("NVIDIA", "Tesla")


def detect(gpu_ids: Sequence[str]) -> str | None:
    """The type of the first of these devices. `None` without NVIDIA's driver, or without such a device."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            if gpu_ids[0].isdecimal():
                device = pynvml.nvmlDeviceGetHandleByIndex(int(gpu_ids[0]))
            else:
                device = pynvml.nvmlDeviceGetHandleByUUID(gpu_ids[0])
            return type_of(pynvml.nvmlDeviceGetName(device))
        finally:
            pynvml.nvmlShutdown()
    return None


def type_of(name: str) -> str | None:
    """`A100` for `NVIDIA A100-SXM4-40GB`. A name without such a model is kept: `GeForce-RTX-4090`."""
    words = [word for word in re.findall(r"[A-Za-z0-9]+", name) if word not in _MAKERS]
    if words and _MODEL.fullmatch(words[0]):
        return str(words[0])
    return "-".join(words)[:63].strip("-") or None
