"""Train a classifier of scikit-learn's handwritten digits on two workers, fed by obsray.data.

python examples/train_digits.py [FOLDER]

Checkpoints go to FOLDER/digits. Stop it half way and run it again: it resumes.
"""

import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import obsray.data
from obsray import train
from obsray.train.torch import TorchTrainer, prepare_model

TRAINING_IMAGES = 1500


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def train_loop(config):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    first_epoch = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1
    parallel = prepare_model(model)

    for epoch in range(first_epoch, config["epochs"]):
        losses = []
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=25):
            loss = torch.nn.functional.cross_entropy(parallel(batch["pixels"].float()), batch["digit"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if train.get_context().get_world_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, Path(folder, "state.pt"))
                checkpoint = train.Checkpoint.from_directory(folder)
            train.report({"epoch": epoch, "loss": sum(losses) / len(losses)}, checkpoint)


def main(folder):
    pixels, digits = load_digits(return_X_y=True)
    rows = [{"pixels": image / 16, "digit": digit} for image, digit in zip(pixels, digits, strict=True)]
    obsray.init(num_cpus=3)  # One for each worker, and one for the dataset's tasks.
    result = TorchTrainer(
        train_loop,
        train_loop_config={"lr": 0.01, "epochs": 8},
        scaling_config=train.ScalingConfig(num_workers=2),
        datasets={"train": obsray.data.from_items(rows[:TRAINING_IMAGES]).random_shuffle(seed=0)},
        run_config=train.RunConfig(
            name="digits",
            storage_path=folder,
            checkpoint_config=train.CheckpointConfig(2, "loss", "min"),
            failure_config=train.FailureConfig(max_failures=2),
        ),
    ).fit()

    model = network()
    with result.checkpoint.as_directory() as saved:
        model.load_state_dict(torch.load(Path(saved, "state.pt"))["model"])
    guesses = model(torch.tensor(pixels[TRAINING_IMAGES:] / 16).float()).argmax(1).numpy()
    print(f"accuracy on held-out images: {(guesses == digits[TRAINING_IMAGES:]).mean():.3f}")
    print(obsray.why("digits"))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "results").absolute())
