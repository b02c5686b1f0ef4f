"""A 100 MB tensor from one actor to another, by each transport, beside Ray's: python -m benchmarks.tensors

The time runs from the call that returns the tensor until the reader has summed all of it.
"""

import importlib
import statistics
import sys
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

COUNT = 25_000_000


def measure():
    import torch

    ray = harness.engine()
    ray.init()

    @ray.remote(enable_tensor_transport=True)
    class Stage:
        def __init__(self):
            self.tensor = torch.ones(COUNT, dtype=torch.int32)

        def give(self):
            return self.tensor

        def total(self, tensor):
            return int(tensor.sum(dtype=torch.int32))

    source, reader = Stage.remote(), Stage.remote()
    collective = importlib.import_module(f"{ray.__name__}.experimental.collective")
    collective.create_collective_group([source, reader], backend="gloo")
    for transport in ("object store", "gloo", "shm")[: 3 if ray.__name__ == "obsray" else 2]:
        give = source.give if transport == "object store" else source.give.options(tensor_transport=transport)
        times = []
        for _ in range(23):
            began = time.perf_counter()
            assert ray.get(reader.total.remote(give.remote())) == COUNT
            times.append(1000 * (time.perf_counter() - began))
            time.sleep(0.1)
        harness.report(**{transport: statistics.median(times[3:])})
    ray.shutdown()


def main():
    figures = harness.alternate(Path(__file__), rounds=2)
    ours, rays = figures["obsray"], figures["ray"]
    harness.print_table(
        ("By", "obsray, ms", "Ray, ms", "Beside Ray's gloo"),
        [
            (way, f"{took:.0f}", f"{rays[way]:.0f}" if way in rays else "", f"{rays['gloo'] / took:.1f}x")
            for way, took in ours.items()
        ],
    )


if __name__ == "__main__":
    measure() if harness.is_program() else main()
