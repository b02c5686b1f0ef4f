"""Trainables that several tests run."""

import tempfile
from pathlib import Path

from obsray import tune


def report_with_checkpoint(metrics, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").write_text(str(text))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def read(checkpoint, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder:
        return Path(folder, "state").read_text()


def note(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


class Adder(tune.Trainable):
    """Its score is the sum of its rate over all its steps."""

    def setup(self, config):
        self.total = 0

    def step(self):
        self.total += self.config["rate"]
        if "log" in self.config:
            note(self.config["log"], f"{self.config['rate']} {self.iteration + 1}")
        return {"score": self.total}

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]


def adder(config):
    step, total = map(int, read(tune.get_checkpoint(), "0 0").split())
    while True:
        step, total = step + 1, total + config["rate"]
        if "log" in config:
            note(config["log"], f"{config['rate']} {step}")
        report_with_checkpoint({"score": total}, f"{step} {total}")
