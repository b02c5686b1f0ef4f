"""Keeping a model busy with obsray.data, beside Ray Data and Daft.

    python -m benchmarks.inference [--images 4096]

inference: JPEG files are decoded in tasks, and a small convolutional network scores them in one actor.
training: the same files feed that network's training loop, in the driver.
The model's wait is the share of time, from its first batch to its last, in which it had no batch to work on.
The time before its first batch is given apart: for inference, most of it is the import of PyTorch.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import harness

SIDE, BATCH = 128, 64
ENGINES = {"obsray": "obsray", "ray": "Ray Data", "daft": "Daft"}


def write_images(folder: Path, count: int) -> None:
    from PIL import Image

    random = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8))
        coarse.resize((SIDE, SIDE)).save(folder / f"{index:06}.jpg", quality=90)


class Model:
    def __init__(self):
        import torch
        from torch import nn

        torch.set_num_threads(1)
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(3, 16, 5, 2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, 2),
        ]
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1))
        self.torch = torch

    def scores(self, images):
        return self.network(self.torch.tensor(np.asarray(images)).permute(0, 3, 1, 2) / 255)[:, 0]

    def infer(self, images):
        """For each image its score, and when its batch began and ended."""
        began = time.monotonic()
        with self.torch.no_grad():
            scores = self.scores(images).numpy()
        return np.stack(np.broadcast_arrays(scores, began, time.monotonic()), axis=1, dtype=np.float64)

    def __call__(self, batch):
        return {"result": self.infer(batch["image"])}

    def train(self, batches):
        optimizer, steps = self.torch.optim.SGD(self.network.parameters(), lr=0.01), []
        for images in batches:
            began = time.monotonic()
            optimizer.zero_grad()
            self.scores(images).square().mean().backward()
            optimizer.step()
            steps += [(0, began, time.monotonic())] * len(images)
        return np.array(steps)


def on_datasets(folder: str):
    ray = harness.engine()
    data = __import__(f"{ray.__name__}.data").data
    ray.init()
    data.DataContext.get_current().enable_progress_bars = False
    data.range(100).map_batches(lambda batch: batch).count()

    def inference():
        pool = data.ActorPoolStrategy(size=1)
        scored = data.read_images(folder).map_batches(Model, batch_size=BATCH, compute=pool, num_cpus=1)
        return np.concatenate([batch["result"] for batch in scored.iter_batches(batch_size=None)])

    return inference, lambda: (
        batch["image"] for batch in data.read_images(folder).iter_batches(batch_size=BATCH)
    )


def on_daft(folder: str):
    import daft
    from daft.functions import decode_image, download

    def images():
        decoded = decode_image(download(daft.col("path")), mode="RGB").cast(
            daft.DataType.image("RGB", SIDE, SIDE)
        )
        return daft.from_glob_path(f"{folder}/*.jpg").into_batches(BATCH).select(decoded.alias("image"))

    def arrays(column):
        return column.storage.flatten().to_numpy().reshape(-1, SIDE, SIDE, 3)

    @daft.cls(max_concurrency=1, use_process=True)
    class Scorer:
        def __init__(self):
            self.model = Model()

        @daft.method.batch(return_dtype=daft.DataType.list(daft.DataType.float64()), batch_size=BATCH)
        def score(self, images):
            return self.model.infer(arrays(images.to_arrow())).tolist()

    def inference():
        return np.array(
            images().select(Scorer().score(daft.col("image")).alias("result")).to_pydict()["result"]
        )

    return inference, lambda: (
        arrays(batch["image"]) for batch in images().into_batches(BATCH).to_arrow_iter()
    )


def program(engine: str, folder: str) -> None:
    """Runs in a process of its own, on one engine."""
    inference, batches = (on_daft if engine == "daft" else on_datasets)(folder)
    model = Model()
    model.train([np.zeros((1, SIDE, SIDE, 3), np.uint8)])
    for name, job in (("inference", inference), ("training", lambda: model.train(batches()))):
        started = time.monotonic()
        rows = job()
        calls = np.unique(rows[:, 1:], axis=0)
        wait = 1 - np.diff(calls).sum() / np.ptp(calls)
        figures = {
            "seconds": time.monotonic() - started,
            "first": calls.min() - started,
            "wait": wait,
            "rows": len(rows),
            "score": rows[:, 0].mean(),
        }
        harness.report(**{f"{name} {figure}": value for figure, value in figures.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=4096)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), count)
        found = harness.alternate(Path(__file__), folder, engines=list(ENGINES))
    for figures in found.values():
        assert figures["inference rows"] == figures["training rows"] == count, figures
        # JPEG decoders differ in the last bit.
        assert math.isclose(figures["inference score"], found["obsray"]["inference score"], rel_tol=0.01), (
            found
        )
    shown = {"seconds": "{}, s", "first": "{}: before the first batch, s", "wait": "{}: the model waits"}
    rows = [
        [
            title.format(name),
            *(format(f[f"{name} {figure}"], ".0%" if figure == "wait" else ".1f") for f in found.values()),
        ]
        for name in ("inference", "training")
        for figure, title in shown.items()
    ]
    harness.print_table([f"{count:,} images", *ENGINES.values()], rows)


if __name__ == "__main__":
    if harness.is_program():
        program(*sys.argv[1:])
    else:
        main()
