"""A training step under Train, which reports every step, beside plain torchrun: python -m benchmarks.train

Two ranks with one thread each train a perceptron of 1.3 million weights over gloo.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import harness

STEPS, ROUNDS = 300, 5


def step_milliseconds(prepare, report):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = (nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    model = prepare(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, classes = torch.randn(256, 256), torch.randint(10, (256,))
    for step in range(-20, STEPS):
        if not step:
            began = time.perf_counter()
        loss = nn.functional.cross_entropy(model(inputs), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report({"loss": loss.item()})
    return 1000 * (time.perf_counter() - began) / STEPS


def under_train():
    from obsray import train
    from obsray.train.torch import TorchTrainer, prepare_model

    with tempfile.TemporaryDirectory() as folder:
        result = TorchTrainer(
            lambda: train.report({"step": step_milliseconds(prepare_model, train.report)}),
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=folder),
        ).fit()
    harness.report(step=result.metrics["step"])


def under_torchrun():
    import torch

    torch.distributed.init_process_group("gloo")
    took = step_milliseconds(torch.nn.parallel.DistributedDataParallel, bool)
    if torch.distributed.get_rank() == 0:
        print(took)
    torch.distributed.destroy_process_group()


def main():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        __file__,
    ]
    env, ours, plain = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, [], []
    for _ in range(ROUNDS):
        ours.append(harness.run(Path(__file__), "obsray")["step"])
        plain.append(float(subprocess.run(command, env=env, check=True, capture_output=True).stdout))
    for name, times in (("Train", ours), ("torchrun", plain)):
        print(f"{name}: {statistics.median(times):.1f} ms a step ({min(times):.1f} to {max(times):.1f})")
    print(f"Difference: {statistics.median(ours) / statistics.median(plain) - 1:+.1%}")


if __name__ == "__main__":
    if harness.is_program():
        under_train()
    else:
        under_torchrun() if "TORCHELASTIC_RUN_ID" in os.environ else main()
