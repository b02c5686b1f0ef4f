"""The libraries through a remote driver whose folder no process of the cluster can see."""

import subprocess
import sys

import pytest

from obsray.cluster_utils import Cluster
from tests.support.namespaces import unshare
from tests.support.programs import write_script

_START = """
import os, pathlib, tempfile
import obsray

os.environ["HOME"] = os.getcwd()
obsray.init()
pathlib.Path("secret").touch()
assert not obsray.get(obsray.remote(os.path.exists).remote(os.path.abspath("secret")))
"""

_CHECKPOINTS = """
def saving(report, Checkpoint, start, step):
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "weights").write_bytes(bytes([step]) * 5_000_000)
        report({"score": start + step}, checkpoint=Checkpoint.from_directory(folder))
"""

PROGRAMS = {
    "data": """
import pyarrow.parquet, pytest
from obsray import data
from obsray.data.io import paths

pathlib.Path("in.csv").write_text("n\\n" + "".join(f"{n}\\n" for n in range(50_000)))
squares = data.read_csv("in.csv").repartition(3).map_batches(lambda batch: {"n": batch["n"] ** 2})
squares.write_parquet("out")
assert sorted(pyarrow.parquet.read_table("out")["n"].to_pylist()) == [n * n for n in range(50_000)]
again = data.read_parquet("out")
assert again.sort("n", descending=True).take(1) == [{"n": 49_999**2}]
assert sum(len(batch["n"]) for batch in again.iter_batches()) == 50_000
assert list(obsray.events.query(name="dataset.finished"))

files = paths.locate("out")[0]
with pytest.raises(PermissionError, match="has not given"):
    obsray.get(obsray.remote(lambda path: files.delete_file(path)).remote(os.getcwd() + "/out/../secret"))
""",
    "serve": """
from obsray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Echo:
    def __call__(self, text):
        return text.upper()

    def letters(self, text):
        yield from text

handle = serve.run(Echo.bind())
assert handle.remote("hello").result() == "HELLO"
assert list(handle.options(stream=True).letters.remote("abc")) == ["a", "b", "c"]
assert serve.status().applications["default"].status == "RUNNING"
serve.shutdown()
""",
    "train": _CHECKPOINTS
    + """
from obsray import train
from obsray.train.data_parallel_trainer import DataParallelTrainer

def loop(config):
    with config["first"].as_directory() as folder:
        start = int(pathlib.Path(folder, "start").read_text())
    for step in range(2):
        saving(train.report, train.Checkpoint, start, step)

os.mkdir("first")
pathlib.Path("first/start").write_text("10")
config = {"first": train.Checkpoint.from_directory("first")}
result = DataParallelTrainer(loop, train_loop_config=config, scaling_config=train.ScalingConfig(num_workers=2)).fit()
obsray.shutdown()
assert result.metrics["score"] == 11 and result.path.startswith(os.getcwd())
with result.checkpoint.as_directory() as folder:
    assert pathlib.Path(folder, "weights").read_bytes() == bytes([1]) * 5_000_000
""",
    "tune": _CHECKPOINTS
    + """
from obsray import tune

def trial(config):
    saving(tune.report, tune.Checkpoint, config["start"], 1)

results = tune.Tuner(trial, param_space={"start": tune.grid_search([1, 5])}).fit()
best = results.get_best_result("score", "max")
assert (results.num_errors, best.metrics["score"]) == (0, 6)
assert pathlib.Path(best.checkpoint.path, "weights").stat().st_size == 5_000_000
assert len(tune.Tuner.restore(results.experiment_path, trial).get_results()) == 2

def diary(config):
    with open("diary", "a") as file:
        file.write("entry ")
    if pathlib.Path("diary").read_text() == "entry ":
        os.kill(os.getpid(), 9)
    tune.report({"score": 1})

again = tune.RunConfig(failure_config=tune.FailureConfig(max_failures=1))
(result,) = tune.Tuner(diary, run_config=again).fit()
assert result.error is None and pathlib.Path(result.path, "artifacts/diary").read_text() == "entry entry "
""",
}


@pytest.fixture(scope="module")
def shared(module_home):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 3})
    yield cluster
    cluster.shutdown()


@pytest.mark.parametrize("library", PROGRAMS)
def test_with_no_shared_disk(shared, tmp_path, monkeypatch, library):
    (disk := tmp_path / "laptop").mkdir()
    monkeypatch.setenv("OBSRAY_ADDRESS", f"ray://{shared.address}")
    monkeypatch.setenv("OBSRAY_TOKEN", shared.head_node.folder.token())
    monkeypatch.setenv("OBSRAY_HOME", str(disk / "home"))
    script = write_script(_START + PROGRAMS[library], tmp_path)
    own_disk = ["sh", "-c", 'mount -t tmpfs laptop "$0" && cd "$0" && exec "$@"', disk]
    done = subprocess.run(
        [*unshare("--mount"), *own_disk, sys.executable, script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert list(disk.iterdir()) == []
