"""A run that reports and checkpoints across several scrapes."""

import tempfile
import time
from pathlib import Path

from obsray import train

REQUIRES = ("pyarrow",)


def _loop():
    for step in range(12):
        time.sleep(0.25)  # Rates need reports in more than one scrape.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            train.report({"loss": 1 / (step + 1)}, train.Checkpoint.from_directory(folder))


def run():
    with tempfile.TemporaryDirectory() as folder:
        train.DataParallelTrainer(_loop, run_config=train.RunConfig("example", folder)).fit()
