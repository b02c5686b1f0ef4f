"""`obsray run`: a Ray program on obsray, and an obsray program on Ray."""

import json
import os
import sys
import textwrap
from collections import Counter

import pytest

from benchmarks import harness
from obsray.cli.main import run
from tests.support.programs import cli_json, missing, run_cli, write_script

HELPER = """
    import {name}
    from {name}.util.placement_group import placement_group

    def double(value):
        from {name}.exceptions import RayTaskError

        assert callable({name}.util.placement_group) and issubclass(RayTaskError, Exception)
        return 2 * {name}.get({name}.put(value))
"""
PROGRAM = """
    import json, sys
    import {name} as engine
    import helper

    engine.init(num_cpus=2)

    @engine.remote
    def double(value):
        return helper.double(value)

    @engine.remote
    def total(count):
        return sum(engine.get([double.remote(value) for value in range(count)]))

    @engine.remote(max_retries=1, retry_exceptions=True)
    def broken():
        raise ValueError("bad input")

    @engine.remote
    class Tally:
        def __init__(self):
            self.sum = 0

        def add(self, value):
            self.sum += value
            return self.sum

    tally = Tally.remote()
    sums = engine.get([tally.add.remote(total.remote(4)), tally.add.remote(1)])
    try:
        engine.get(broken.remote())
    except engine.exceptions.RayTaskError as error:
        failure = [isinstance(error, ValueError), str(error.cause)]
    if hasattr(engine, "events"):
        engine.events.emit("sums.known", last=sums[-1])
    print("RESULT", json.dumps([engine.init.__module__.partition(".")[0], sums, failure, sys.argv[1:]]))
"""
RESULT = [[12, 13], [True, "bad input"], ["--engine", "-m", "x y"]]
COUNTS = {
    ("double", "FINISHED"): 4, ("total", "FINISHED"): 1, ("broken", "FAILED"): 2,
    ("Tally.__init__", "FINISHED"): 1, ("Tally.add", "FINISHED"): 2,
}  # fmt: skip


def run_program(folder, name, *options, env=None):
    """The package that ran it, and what it computed."""
    (folder / "helper.py").write_text(textwrap.dedent(HELPER.format(name=name)))
    script = write_script(PROGRAM.format(name=name), folder)
    output = run_cli("run", *options, script, *RESULT[-1], env=env, timeout=400).stdout
    (line,) = (line for line in output.splitlines() if line.startswith("RESULT "))
    package, *result = json.loads(line.removeprefix("RESULT "))
    return package, result


def assert_recorded():
    assert Counter((task["label"], task["state"]) for task in cli_json("list", "tasks")) == COUNTS
    events = {event["name"]: event for event in cli_json("events", "--severity", "info")}
    assert events["user.sums.known"]["attributes"] == {"last": 13}
    assert "job.succeeded" in events


def test_a_ray_program_runs_on_obsray_even_where_ray_is_installed(tmp_path):
    installed = tmp_path / "site" / "ray"
    installed.mkdir(parents=True)
    (installed / "__init__.py").write_text("raise SystemExit('the real Ray was imported')")
    env = {"PYTHONPATH": os.pathsep.join([str(installed.parent), os.environ["PYTHONPATH"]])}
    assert run_program(tmp_path, "ray", env=env) == ("obsray", RESULT)
    assert_recorded()


def test_workers_of_a_cluster_that_was_already_running_get_the_alias(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    source = """
        import sys
        import ray

        # As if obsray were installed at another path on the driver's machine.
        sys.path[:] = [f"/elsewhere{entry}" if entry.endswith("bridge/path") else entry for entry in sys.path]

        @ray.remote
        def package():
            import ray.util.queue
            return ray.util.queue.Queue.__module__

        print(ray.get(package.remote()))
    """
    done = run_cli("run", write_script(source, tmp_path), env={"OBSRAY_ADDRESS": cluster.address})
    assert done.stdout.split() == ["obsray.util.queue"]


def test_what_libraries_ask_about_ray(tmp_path):
    source = """
        import importlib.metadata, importlib.util, pickle, sys

        def lazily(name):
            spec = importlib.util.find_spec(name)
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

        ray = lazily("ray")
        assert ray.is_initialized() is False and lazily("ray.dag").InputNode
        import obsray
        assert ray.__version__ == importlib.metadata.version("ray") == "2.61.0" != obsray.__version__
        assert importlib.util.find_spec("ray.absent") is None and not hasattr(ray, "absent")
        assert ray.ObjectID is ray._raylet.ObjectRef is obsray.ObjectRef and not hasattr(obsray, "_private")
        assert ray._private.worker.global_worker.mode is None
        assert pickle.loads(ray.cloudpickle.dumps(ray)) is ray
    """
    run_cli("run", write_script(source, tmp_path))


def test_workers_of_a_submitted_job_get_the_alias_where_obsray_is_installed(cluster, tmp_path):
    cluster.add_node(num_cpus=1)
    source = """
        import os, sysconfig
        import obsray, ray

        # As if this checkout were site-packages, which a driver does not send to its workers.
        paths = sysconfig.get_paths() | {"purelib": os.path.dirname(obsray.__path__[0])}
        sysconfig.get_paths = lambda: paths
        print("version", ray.get(ray.remote(lambda: __import__("ray").__version__).remote()))
    """
    command = [sys.executable, "-m", "obsray", "run", write_script(source, tmp_path).name]
    done = run_cli("job", "submit", "--working-dir", tmp_path, "--", *command)
    assert "version 2.61.0" in done.stdout


@pytest.mark.timeout(500)
def test_the_same_program_runs_on_ray_with_the_same_counts(tmp_path, home, monkeypatch):
    python = harness.peer_python() or missing("Ray (`make peers`)")
    with harness.quiet_environment() as env, monkeypatch.context() as patch:
        for name in os.environ.keys() - env.keys():
            patch.delenv(name)
        env["OBSRAY_HOME"] = str(home)
        assert run_program(tmp_path, "obsray", "--engine", "ray", "--python", python, env=env) == (
            "ray",
            RESULT,
        )
    assert_recorded()


def test_a_module_keeps_its_arguments_and_exit_status(tmp_path):
    source = """
        import sys
        try:
            import ray.no_such_part
        except ImportError as error:
            print(__name__, sys.argv[1:], error)
        sys.exit(3)
    """
    done = run_cli("run", "-m", write_script(source, tmp_path).stem, "--help", cwd=tmp_path, check=False)
    assert done.returncode == 3
    assert done.stdout.startswith(
        "__main__ ['--help'] No module named 'ray.no_such_part': this program runs on obsray"
    )


def test_mistakes_get_one_line(capsys, tmp_path):
    script = str(write_script("", tmp_path))
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "$@"\n')
    bare.chmod(0o755)
    for arguments, status, says in (
        (["absent.py"], 2, "there is no file"),
        (["--engine", "dask", script], 2, "--engine"),
        (["--engine", "ray", "--python", str(bare), script], 1, "lacks ray[default]"),
    ):
        assert run(["run", *arguments]) == status
        (line,) = capsys.readouterr().err.splitlines()
        assert says in line
