"""What the first release pickled still opens, though its modules have moved."""

import importlib
import pickle
import sys
from pathlib import Path

import pytest

import obsray
from obsray import serve, tune
from obsray.base import stored
from obsray.runtime_env import RuntimeEnv
from tests.support.programs import require_module

FIXTURE = Path(__file__).with_name("pickles-format-1")


@pytest.mark.parametrize("needs_torch", [False, True])
def test_every_public_class_and_function_of_the_release_is_found(needs_torch):
    if needs_torch:
        require_module("torch")
        require_module("gymnasium")
    names = [line.split() for line in (FIXTURE / "names.txt").read_text().splitlines() if "<" not in line]
    names = [
        pair for pair in names if pair[0].startswith(("obsray.rllib", "obsray.train.torch")) == needs_torch
    ]
    assert len(names) > 10
    for pair in names:
        module, name = stored.current_name(*pair)
        assert hasattr(importlib.import_module(module), name), pair


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="pickled code runs only on the Python that made it"
)
def test_code_and_values_that_the_release_pickled_still_work():
    data = (FIXTURE / "values.pkl").read_bytes()
    with pytest.raises((ModuleNotFoundError, AttributeError)):
        pickle.loads(data)
    values = stored.loads(data)
    with obsray.init(num_cpus=2):
        assert values["program"](20) == 41
        assert obsray.get(obsray.remote(values["program"]).remote(1)) == 3
    assert isinstance(values["error"], obsray.exceptions.RayTaskError)
    assert isinstance(values["error"].cause, obsray.exceptions.GetTimeoutError)
    assert values["job"] == obsray.JobID.from_hex("0123abcd")
    assert isinstance(values["environment"], RuntimeEnv) and values["environment"].env_vars() == {"A": "1"}
    assert values["resources"] == tune.PlacementGroupFactory([{"CPU": 1}])
    assert 1 <= values["space"].sample() <= 10
    assert list(values["strategy"].hard) == ["zone"]
    assert isinstance(values["deployment"], serve.Deployment) and values["deployment"].num_replicas == 2


def test_the_answers_of_why_that_the_release_pickled_still_print():
    explanation, report = stored.loads((FIXTURE / "answers.pkl").read_bytes())
    assert explanation.root.reason == report.problems[0].reason == "EXCEPTION"
    assert "too late" in str(explanation) and "too late" in str(report)


def test_a_missing_module_of_the_users_is_still_an_error():
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        stored.loads(b"ccloudpickle.cloudpickle\nsubimport\n(Vno_such_package\ntR.")
