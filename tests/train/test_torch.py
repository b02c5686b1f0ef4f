"""Data-parallel PyTorch gives the weights that one process would, whatever happens on the way."""

import ipaddress
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.fs
import pytest

import obsray
from obsray import train
from tests.support.programs import ROOT, require_module, run_script
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

require_module("torch")
import torch  # noqa: E402
from fsspec.implementations.local import LocalFileSystem  # noqa: E402

pytestmark = pytest.mark.usefixtures("runtime")
EPOCHS = 5


def parts(batch_size):
    torch.manual_seed(0)
    x = torch.randn(64, 5, dtype=torch.float64)
    data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True).sin())
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.utils.data.DataLoader(data, batch_size)


def run_epoch(model, optimizer, loader, after_step=lambda: None):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        after_step()


def die_once(marker):
    if not os.path.exists(marker):
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


class DiesWhileWriting(LocalFileSystem):
    """In the middle of an attempt's third checkpoint."""

    def _open(self, path, mode="rb", **options):
        marker = self.storage_options["marker"]
        if "w" in mode and path.endswith("-3/state.pt") and not marker.exists():
            Path(path).write_bytes(b"half a file")
            die_once(marker)
        return super()._open(path, mode, **options)


def loop(config):
    model, optimizer, loader = parts(8)
    parallel, loader = train.torch.prepare_model(model), train.torch.prepare_data_loader(loader)
    rank, first = train.get_context().get_world_rank(), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
            assert sorted(os.listdir(folder)) == ["rank0", "rank1", "state.pt"]
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    for epoch in range(first, EPOCHS):
        doomed = config.get("marker") and (epoch, rank) == (1, 1)
        run_epoch(parallel, optimizer, loader, lambda doomed=doomed: doomed and die_once(config["marker"]))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"rank{rank}").touch()
            if rank == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, Path(folder, "state.pt"))
            train.report({"epoch": epoch}, train.Checkpoint.from_directory(folder))


def fit(function, folder, config=None, gpus=False, **run):
    run = train.RunConfig(**{"name": folder.name, "storage_path": folder} | run)
    scaling = train.ScalingConfig(2, use_gpu=gpus)
    return train.torch.TorchTrainer(
        function, train_loop_config=config, scaling_config=scaling, run_config=run
    ).fit()


def weights_of(result):
    with result.checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"), map_location="cpu")["model"]


def one_process():
    model, optimizer, loader = parts(16)
    for _ in range(EPOCHS):
        run_epoch(model, optimizer, loader)
    return model.state_dict()


def run_events(folder, name):
    return [event for event in events(f"train_run.{name}") if event.label == folder.name]


@pytest.fixture(scope="module")
def unbroken(runtime, tmp_path_factory):
    return weights_of(fit(loop, tmp_path_factory.mktemp("unbroken")))


def test_two_workers_reach_the_weights_of_one_process(unbroken):
    torch.testing.assert_close(unbroken, one_process(), rtol=0, atol=1e-12)


def test_a_run_killed_in_an_epoch_and_in_a_checkpoint_write_ends_the_same(unbroken, tmp_path):
    result = fit(
        loop,
        tmp_path,
        {"marker": str(tmp_path / "in epoch")},
        storage_filesystem=pyarrow.fs.PyFileSystem(
            pyarrow.fs.FSSpecHandler(DiesWhileWriting(marker=tmp_path / "in write"))
        ),
        failure_config=train.FailureConfig(max_failures=2),
    )
    torch.testing.assert_close(weights_of(result), unbroken, rtol=0, atol=0)
    restarts = run_events(tmp_path, "restarting")
    assert [(e.attributes["rank"], e.reason) for e in restarts] == [(1, "ACTOR_DIED"), (0, "ACTOR_DIED")]
    resumed = [e.attributes.get("resumed_from") for e in run_events(tmp_path, "pending")]
    by_epoch = {metrics["epoch"]: Path(each.path).name for each, metrics in result.best_checkpoints}
    assert resumed == [None, by_epoch[0], by_epoch[2]]
    assert not [name for name in os.listdir(result.path) if name.startswith(".")]


def test_why_sees_through_gradient_averaging_and_the_group_listens_on_loopback(tmp_path):
    gate = Gate(tmp_path)

    def uneven():
        model, optimizer, loader = parts(32)
        model, rank = train.torch.prepare_model(model), train.get_context().get_world_rank()
        assert train.torch.get_device() == torch.device("cpu")
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert listening
        assert all(ipaddress.ip_address(ip).is_loopback for ip in listening), listening
        for _ in range(4):
            time.sleep(0.6 * rank)
            run_epoch(model, optimizer, loader)
            train.report({})
        (tmp_path / f"paced{rank}").touch()
        if rank == 1:
            gate.wait()
        run_epoch(model, optimizer, loader)

    with ThreadPoolExecutor() as pool:
        fitted = pool.submit(fit, uneven, tmp_path)
        try:
            wait_until(lambda: fitted.done() or gate.arrivals())
            stuck = "rank 1 never reached report 5, which keeps rank 0 waiting in a collective"
            wait_until(lambda: fitted.done() or stuck in obsray.why(tmp_path.name).summary)
        finally:
            gate.open()
        fitted.result()
    assert "Rank 1 is the straggler" in obsray.why(tmp_path.name).summary


@pytest.mark.timeout(300)
def test_the_digits_example(tmp_path):
    require_module("sklearn")
    source = (ROOT / "examples/train_digits.py").read_text()
    done = run_script(source, tmp_path, tmp_path, timeout=280)
    assert float(done.stdout.split("accuracy on held-out images: ")[1].split()[0]) > 0.85
    assert "have made 8 reports" in " ".join(done.stdout.split())
