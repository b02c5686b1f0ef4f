"""Wrote the files beside it, when it was run on the first release."""

import importlib
import inspect
from pathlib import Path

import cloudpickle

import obsray
from obsray import get, serve, tune
from obsray.runtime_env import RuntimeEnv
from obsray.util.metrics import Counter
from obsray.util.scheduling_strategies import In, NodeLabelSchedulingStrategy

PUBLIC = """actor autoscaler.sdk cluster_utils data data.aggregate data.expressions events exceptions experimental
experimental.collective experimental.internal_kv job_config job_submission remote_function rllib.algorithms
rllib.callbacks.callbacks rllib.core.learner rllib.core.rl_module rllib.utils.replay_buffers runtime_context
runtime_env serve serve.config serve.exceptions serve.handle train train.torch tune tune.schedulers tune.search
tune.stopper util util.metrics util.queue util.scheduling_strategies util.state util.tracing"""


@obsray.remote(max_retries=1)
def double(number):
    return 2 * number


@obsray.remote
class Adder:
    def __init__(self, start):
        self.start = start

    @obsray.method(num_returns=1)
    def add(self, number):
        return self.start + number


def program(number, rows=Counter("stored_rows")):  # noqa: B008
    rows.inc()
    adder = Adder.options(num_cpus=0).remote(get(obsray.put(1)))
    return obsray.get(adder.add.remote(double.options(name="twice").remote(number)))


def fail():
    raise obsray.exceptions.GetTimeoutError("too late")


def names():
    for name in ("obsray", *(f"obsray.{name}" for name in PUBLIC.split())):
        module = importlib.import_module(name)
        for key in getattr(module, "__all__", None) or [key for key in vars(module) if key[0] != "_"]:
            value = getattr(module, key)
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            if is_code and (hasattr(module, "__all__") or value.__module__ == name):
                yield f"{value.__module__} {value.__qualname__}\n"


if __name__ == "__main__":
    obsray.init(num_cpus=1)
    try:
        get(obsray.remote(fail).remote())
    except obsray.exceptions.RayTaskError as error:
        failure = error
    failure.traceback_str = "fail() was too late"
    values = {
        "program": program,
        "error": failure,
        "job": obsray.JobID.from_hex("0123abcd"),
        "environment": RuntimeEnv(env_vars={"A": "1"}),
        "strategy": NodeLabelSchedulingStrategy({"zone": In("a")}),
        "resources": tune.PlacementGroupFactory([{"CPU": 1}]),
        "space": tune.loguniform(1, 10),
        "deployment": serve.deployment(num_replicas=2)(fail),
    }
    Path("values.pkl").write_bytes(cloudpickle.dumps(values))
    answers = obsray.why("fail"), obsray.why()
    answers[0].sections = []  # The traceback holds this machine's paths.
    Path("answers.pkl").write_bytes(cloudpickle.dumps(answers))
    Path("names.txt").write_text("".join(sorted(set(names()))))
