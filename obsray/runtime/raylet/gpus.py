"""How busy and how full the node's GPUs are, by NVIDIA's management library."""

import contextlib
from typing import Any


class GpuUse:
    """One device at one moment. A figure that its driver does not give is `None`."""

    def __init__(self) -> None:
        self.utilization: float | None = None
        self.used: int | None = None
        self.total: int | None = None
        self.by_pid: dict[int, int] = {}


class Gpus:
    """The node's devices, by the names in `CUDA_VISIBLE_DEVICES`. One thread reads them."""

    def __init__(self, names: list[str]) -> None:
        self._unopened = names
        self._devices: dict[str, Any] = {}

    def read(self) -> dict[str, GpuUse]:
        """Empty without NVIDIA's driver."""
        if not (self._unopened or self._devices):
            return {}
        import pynvml

        names, self._unopened = self._unopened, []
        for name in names:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._devices[name] = (
                    pynvml.nvmlDeviceGetHandleByIndex(int(name))
                    if name.isdecimal()
                    else pynvml.nvmlDeviceGetHandleByUUID(name)
                )
        found = {}
        for name, device in self._devices.items():
            use = found[name] = GpuUse()
            with contextlib.suppress(pynvml.NVMLError):
                use.utilization = pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100
            with contextlib.suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(device)
                use.used, use.total = memory.used, memory.total
            with contextlib.suppress(pynvml.NVMLError):
                running = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
                use.by_pid = {
                    each.pid: each.usedGpuMemory for each in running if each.usedGpuMemory is not None
                }
        return found
