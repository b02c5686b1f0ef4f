import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

from obsray.train import files, settings
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from obsray.train.result import Result
from obsray.train.storage import RunStorage, StorageError

FIXTURE = Path(__file__).parent / "fixtures" / "run-format-1"


@pytest.fixture(params=["local", "subtree"])
def place(request, tmp_path):
    if request.param == "local":
        return fs.LocalFileSystem(), str(tmp_path / "run")
    return fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "bucket/run"


@pytest.fixture
def made(tmp_path_factory):
    def make(text, name="weights.gz"):
        folder = tmp_path_factory.mktemp("source")
        (folder / "deep").mkdir()
        (folder / "deep" / name).write_text(text)
        return Checkpoint.from_directory(folder)

    return make


def content(checkpoint, name="weights.gz"):
    with checkpoint.as_directory() as folder:
        return Path(folder, "deep", name).read_text()


def test_files_of_several_ranks_become_one_checkpoint(place, made):
    storage = RunStorage(*place).open()
    for rank in "01":
        pickle.loads(pickle.dumps(storage)).stage(made(rank, f"rank{rank}"), "t")
    storage.commit("t", {"loss": np.float32(0.5)}, state={"step": 7})
    latest = RunStorage(*place).load().latest
    assert (latest.metrics, latest.state) == ({"loss": 0.5}, {"step": 7})
    assert [content(latest.checkpoint, f"rank{rank}") for rank in "01"] == ["0", "1"]


def test_the_best_and_the_latest_are_kept(place, made):
    storage = RunStorage(*place, CheckpointConfig(2, "val/loss", "min")).open()
    for index, loss in enumerate([3, 1, float("nan"), 2, 9]):
        storage.stage(made(str(index)), f"t{index}")
        storage.commit(f"t{index}", {"val": {"loss": loss}})
    assert [content(entry.checkpoint) for entry in storage.checkpoints] == ["1", "3", "4"]
    assert len([name for name in files.names(*place) if name.startswith("checkpoint_")]) == 3
    assert content(Result.from_path(place[1], place[0]).get_best_checkpoint("val/loss", "min")) == "1"


@pytest.mark.parametrize("dies_in", ["remove_folder", "write"])
def test_an_interrupted_commit_leaves_the_previous_checkpoint(place, made, monkeypatch, dies_in):
    storage = RunStorage(*place, CheckpointConfig(num_to_keep=1)).open()
    storage.stage(made("old"), "a")
    storage.commit("a", {})
    storage.stage(made("torn", "leftover"), "b")

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, dies_in, die)
        storage.commit("b", {}, name="named")
    again = RunStorage(*place).open()
    assert content(again.latest.checkpoint) == "old"
    again.stage(made("new"), "b")
    assert files.names(place[0], again.commit("b", {}).checkpoint.path + "/deep") == ["weights.gz"]


def test_checkpoints_that_something_else_wrote_are_left_alone(tmp_path, made):
    (tmp_path / "checkpoint_000000").mkdir()
    (tmp_path / "checkpoint_000000" / "theirs").touch()
    storage = RunStorage(*files.locate(tmp_path)).open()
    storage.stage(made("ours"), "t")
    assert storage.commit("t", {}).checkpoint.path.endswith("checkpoint_000001")
    assert (tmp_path / "checkpoint_000000" / "theirs").exists()


def test_storage_that_is_not_shared_is_named_as_the_cause(place):
    with pytest.raises(StorageError, match="must be shared"):
        RunStorage(*place).open().commit("elsewhere", {})


def test_a_result_is_read_back_from_its_folder(place):
    storage = RunStorage(*place).open()
    storage.append_results([{"a": {"b": 1}}])
    storage.append_results([{"a": {"b": 2}}])
    storage.set_error(KeyError("lr"))
    result = Result.from_path(place[1], place[0])
    assert list(result.metrics_dataframe["a/b"]) == [1, 2]
    assert isinstance(result.error, KeyError)


def test_metadata_travels_with_the_files(made, tmp_path):
    checkpoint = made("x")
    checkpoint.set_metadata({"a": 1})
    checkpoint.update_metadata({"b": 2})
    assert Checkpoint(f"file://{checkpoint.to_directory(tmp_path / 'copy')}").get_metadata() == {
        "a": 1,
        "b": 2,
    }


def test_the_first_format_is_read_and_a_later_one_refused(tmp_path):
    result = Result.from_path(FIXTURE)
    assert result.metrics == {"loss": 0.25}
    assert content(result.checkpoint, "weights.txt") == "1\n"
    shutil.copytree(FIXTURE, tmp_path / "run")
    (tmp_path / "run" / "checkpoints.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(StorageError, match="format 2"):
        Result.from_path(tmp_path / "run")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: ScalingConfig(num_workers=0), "num_workers"),
        (lambda: ScalingConfig(resources_per_worker={"GPU": 1}), "use_gpu"),
        (lambda: CheckpointConfig(num_to_keep=0), "num_to_keep"),
        (lambda: FailureConfig(max_failures=1, fail_fast=True), "fail_fast"),
        (lambda: RunConfig(name="../up"), "name"),
    ],
)
def test_a_bad_setting_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()


def test_a_name_that_is_taken_or_given_by_one_rank_loses_and_mixes_no_file(place, made):
    storage = RunStorage(*place).open()
    place[0].create_dir(f"{place[1]}/best/deep")
    files.write(place[0], f"{place[1]}/best/deep/stale", b"")
    for token, name in (("a", "best"), ("b", "last")):
        storage.stage(made("0", "rank0"), token, name)
        storage.stage(made("1", "rank1"), token)
        assert storage.commit(token, {}, name=name).checkpoint.path == f"{place[1]}/{name}"
        assert files.names(place[0], f"{place[1]}/{name}/deep") == ["rank0", "rank1"]
    storage.stage(made("other", "rank0"), "c", "best")
    with pytest.raises(ValueError, match="already a checkpoint named 'best'"):
        storage.commit("c", {}, name="best")
    assert content(RunStorage(*place).open().checkpoints[0].checkpoint, "rank0") == "0"
    assert files.names(*place) == ["best", "checkpoints.json", "last"]


def test_a_url_that_went_through_pathlib_is_not_taken_for_a_local_folder():
    with pytest.raises(ValueError, match="lost a slash"):
        RunConfig(storage_path=Path("s3://bucket/runs")).locate("run")


def test_the_first_format_of_settings_is_read():
    assert settings.read(RunStorage(*files.locate(FIXTURE.with_name("settings-format-1")))) == (
        {"train_loop_config/lr": 0.1, "num_workers": 2},
        True,
    )
