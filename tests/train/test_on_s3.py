"""Train, Tune, RLlib and runtime environments on a real S3 server, under keys as people write them."""

import contextlib
import io
import os
import socket
import socketserver
import tempfile
import threading
import zipfile
from pathlib import Path

import pytest

import obsray
from obsray import train, tune
from obsray.base.uris import filesystem_of
from obsray.train.storage import RunStorage
from tests.support.programs import require_module
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.tune.trainables import Adder, read, report_with_checkpoint

FOLDER = "my runs/été #1"


class Tap(socketserver.BaseRequestHandler):
    """Passes a connection on to the server, and counts the copies that it asks for."""

    def handle(self):
        def answer():
            with contextlib.suppress(OSError):
                while data := upstream.recv(1 << 16):
                    self.request.sendall(data)
                self.request.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(self.server.upstream) as upstream, contextlib.suppress(OSError):
            threading.Thread(target=answer, daemon=True).start()
            while data := self.request.recv(1 << 16):
                self.server.copies += b"x-amz-copy-source" in data.lower()
                upstream.sendall(data)


@pytest.fixture(scope="module")
def tap(s3_server):  # noqa: F811
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tap)
    server.daemon_threads, server.upstream, server.copies = True, ("127.0.0.1", s3_server.port), 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            patch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        obsray.init(num_cpus=4)
        yield server
        obsray.shutdown()
        server.shutdown()


@pytest.fixture
def root(tap, bucket, tmp_path, monkeypatch):  # noqa: F811
    """S3 refuses to copy an object of over 5 GB, so none may be copied."""
    monkeypatch.chdir(tmp_path)
    tap.copies = 0
    yield f"s3://{bucket}/{FOLDER}"
    assert tap.copies == 0
    assert not Path("s3:").exists()


def test_the_tap_sees_a_move(tap, root):
    filesystem, path = filesystem_of(root)
    filesystem.open_output_stream(f"{path}/a").close()
    filesystem.move(f"{path}/a", f"{path}/b")
    assert tap.copies == 1
    tap.copies = 0


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("a b/é", "a b/é"),
        ("a%20b/%C3%A9", "a b/é"),
        ("100%/50%dead", "100%/50%dead"),
        ("50%de", "50%de"),
        ("c# d?/a+b=c&d", "c# d?/a+b=c&d"),
        ("a b?region=eu-west-1", "a b"),
    ],
)
def test_a_url_names_the_key_that_was_meant(tap, written, key):
    assert filesystem_of(f"s3://name/{written}")[1] == f"name/{key}"
    assert train.Checkpoint(train.Checkpoint(f"s3://name/{written}").uri).path == f"name/{key}"


def loop(config):
    rank, first = train.get_context().get_world_rank(), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first = int(Path(folder, f"modèle {rank}").read_text()) + 1
    for step in range(first, 4):
        if step == 2 and first == 0 and config.get("fails"):
            raise ZeroDivisionError
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"modèle {rank}").write_text(str(step))
            if step == 3 and rank == 0:
                Path(folder, "in parts").write_bytes(bytes(range(256)) * 45_000)
            train.report({"step": step}, train.Checkpoint.from_directory(folder))


def test_a_run_fails_resumes_and_keeps_only_its_latest_checkpoint(root, s3_server, bucket):  # noqa: F811
    trainer = train.DataParallelTrainer(
        loop,
        train_loop_config={"fails": True},
        scaling_config=train.ScalingConfig(2),
        run_config=train.RunConfig("run", root, checkpoint_config=train.CheckpointConfig(num_to_keep=1)),
    )
    with pytest.raises(train.TrainingFailedError, match="ZeroDivisionError"):
        trainer.fit()
    failed = train.Result.from_path(f"{root}/run")
    assert (failed.metrics, type(failed.error)) == ({"step": 1}, train.WorkerGroupError)
    RunStorage(failed.filesystem, failed.path).stage(failed.checkpoint, "never-committed")
    result = trainer.fit()
    assert list(result.metrics_dataframe["step"]) == [0, 1, 2, 3]
    name = os.path.basename(result.checkpoint.path)
    kept = [f"{name}/in parts", f"{name}/modèle 0", f"{name}/modèle 1"]
    own = ["checkpoints.json", "result.json", "settings.json"]
    assert s3_server.keys(bucket) == [f"{FOLDER}/run/{key}" for key in (*kept, *own)]
    with result.checkpoint.as_directory() as folder:
        assert Path(folder, "in parts").read_bytes() == bytes(range(256)) * 45_000


def test_a_search_is_restored_and_its_name_used_again(root):
    def objective(config):
        first = int(read(tune.get_checkpoint(), 0))
        for step in range(first, 3):
            if (config["n"], first, step) == (1, 0, 2):
                raise ZeroDivisionError
            report_with_checkpoint({"score": config["n"] + step}, step + 1)

    def search(*values):
        space, run = {"n": tune.grid_search(values)}, tune.RunConfig("search", root, verbose=0)
        return tune.Tuner(objective, param_space=space, run_config=run).fit()

    assert not tune.Tuner.can_restore(f"{root}/search")
    assert search(0, 1).num_errors == 1
    grid = tune.Tuner.restore(f"{root}/search", objective, resume_errored=True).fit()
    assert [list(result.metrics_dataframe["score"]) for result in grid] == [[0, 1, 2], [1, 2, 3]]
    assert read(grid.get_best_result("score", "max").checkpoint) == "3"
    search(7)
    assert [r.config for r in tune.Tuner.restore(f"{root}/search", objective).get_results()] == [{"n": 7}]


def test_a_kill_at_any_checkpoint_would_leave_all_results_up_to_it(root):
    stored = []

    class Look(tune.Callback):
        def on_checkpoint(self, trial, checkpoint, **info):
            rows = RunStorage(checkpoint.filesystem, os.path.dirname(checkpoint.path)).read_results()
            stored.append([row["score"] for row in rows])
            assert rows[-1]["checkpoint_dir_name"] == os.path.basename(checkpoint.path)

    def objective(config):
        for step in (0, 2):
            tune.report({"score": step})
            report_with_checkpoint({"score": step + 1}, step)

    tune.Tuner(objective, run_config=tune.RunConfig("search", root, verbose=0, callbacks=[Look()])).fit()
    assert stored == [[0, 1], [0, 1, 2, 3]]


def test_a_trainer_is_tuned(root):
    run = tune.RunConfig("search", root, verbose=0)
    (result,) = tune.Tuner(train.DataParallelTrainer(loop), run_config=run).fit()
    assert (result.error, result.metrics["step"]) == (None, 3)
    with result.checkpoint.as_directory() as folder:
        assert Path(folder, "modèle 0").read_text() == "3"


def test_a_trainable_saves_and_restores_itself(root):
    saved, fresh = Adder({"rate": 2}), Adder({"rate": 1})
    saved.train()
    saved.save(root)
    fresh.restore(root)
    assert (fresh.train()["score"], fresh.iteration) == (3, 2)


def test_an_algorithm_is_built_from_the_url_that_saving_it_returns(root):
    require_module("torch")
    require_module("gymnasium")
    from obsray.rllib.algorithms import Algorithm, PPOConfig

    saved = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).build_algo()
    restored = Algorithm.from_checkpoint(saved.save_to_path(root))
    pairs = zip(saved.get_module().parameters(), restored.get_module().parameters(), strict=True)
    assert all(before.equal(after) for before, after in pairs)
    saved.stop()
    restored.stop()


def test_a_working_dir_is_fetched(root):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("note", "from the bucket")
    filesystem, path = filesystem_of(f"{root}/code.zip")
    with filesystem.open_output_stream(path) as stream:
        stream.write(data.getvalue())
    task = obsray.remote(runtime_env={"working_dir": f"{root}/code.zip"})(lambda: Path("note").read_text())
    assert obsray.get(task.remote()) == "from the bucket"
