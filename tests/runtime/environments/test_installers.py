import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from obsray.runtime.environments import layers, packaging, spec
from obsray.runtime.environments.build import SetupFailed
from obsray.runtime.environments.builder import Builder
from tests.runtime.environments.packages import conda_channel, offline, wheel
from tests.support.leaks import is_gone
from tests.support.programs import require_program
from tests.support.waiting import wait_until


def printed(launch, expression):
    command = [launch.python, "-c", f"import obsray.runtime_env, msgspec, greeter; print({expression})"]
    return subprocess.check_output(
        command, env=os.environ | launch.env_vars, cwd=launch.cwd, text=True
    ).strip()


def micromamba(folder):
    root = {"MAMBA_ROOT_PREFIX": str(folder / "root"), "HOME": str(folder)}
    return {"CONDA_EXE": require_program("micromamba"), **root}


@pytest.fixture
def fake_uv(tmp_path, monkeypatch):
    """Installs a `uv` that notes its pid in the returned file, then runs the given shell commands."""

    def install(commands):
        (tmp_path / "uv").write_text(f"#!/bin/sh\necho $$ >> {tmp_path}/calls\n{commands}\n")
        (tmp_path / "uv").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return tmp_path / "calls"

    return install


def test_uv_installs_a_wheel_from_the_working_dir_beside_the_nodes_packages(tmp_path, kv, builder):
    uv_folder = os.path.dirname(require_program("uv"))
    name = wheel(tmp_path / "project", "greeter", "2.0").name
    env = {
        "working_dir": tmp_path / "project",
        "uv": ["--no-index", "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/" + name],
        "env_vars": {"UV_CACHE_DIR": str(tmp_path / "cache"), "PATH": f"${{PATH}}:{uv_folder}"},
    }
    launch = builder.acquire(packaging.upload(spec.validate(env), kv), "job")
    assert printed(launch, "greeter.__version__") == "2.0"
    assert launch.env_vars["PATH"] == f"{os.path.dirname(launch.python)}:{os.environ['PATH']}:{uv_folder}"


def test_conda_makes_an_environment_from_a_channel(tmp_path, builder):
    variables = micromamba(tmp_path)
    channels = [conda_channel(tmp_path / "channel"), "nodefaults"]
    launch = builder.acquire(
        {"conda": {"channels": channels, "dependencies": ["greeter=3"]}, "env_vars": variables}, "job"
    )
    assert printed(launch, "greeter.__version__") == "3.0"
    assert builder.acquire({"conda": launch.env_vars["CONDA_PREFIX"]}, "job").python == launch.python
    with pytest.raises(SetupFailed, match=r"(?s)installing with micromamba: greeter=4.*greeter"):
        builder.acquire(
            {"conda": {"channels": channels, "dependencies": ["greeter=4"]}, "env_vars": variables}, "job"
        )
    with pytest.raises(SetupFailed, match="no conda environment 'absent'"):
        builder.acquire({"conda": "absent", "env_vars": variables}, "job")


BUILD_AND_USE = """
import json, os, subprocess, sys
from pathlib import Path
from obsray.runtime.environments import spec
from obsray.runtime.environments.builder import Builder

launch = Builder(Path(sys.argv[1]), None).acquire(spec.validate(json.loads(sys.argv[2])), "job")
subprocess.run(sys.argv[3], shell=True, check=True, env=os.environ | launch.env_vars)
"""


def throwaway_node(folder):
    """A virtual environment with obsray, pip, greeter 1.0 and its `greet` command."""
    layers.create_venv(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    shutil.unpack_archive(wheel(folder.parent / "old", "greeter", "1.0"), packages, "zip")
    scripts = {
        "greet": "import greeter; print('greeter is', greeter.__version__)",
        "pip": "import runpy; runpy.run_module('pip', run_name='__main__')",
    }
    for name, source in scripts.items():
        (folder / "bin" / name).write_text(f"#!{folder}/bin/python\n{source}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder


def files_of(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize("tool", ["pip", "conda"])
def test_neither_a_build_nor_pip_run_inside_it_changes_the_nodes_interpreter(tool, tmp_path):
    node = throwaway_node(tmp_path / "venv")
    before = files_of(node)
    wheel(tmp_path / "new", "greeter", "2.0")
    env = {"pip": [*offline(tmp_path / "new"), "greeter==2.0"]}
    if tool == "conda":
        channels = [conda_channel(tmp_path / "channel"), "nodefaults"]
        env = {"conda": {"channels": channels, "dependencies": [env]}, "env_vars": micromamba(tmp_path)}
    entrypoint = "greet && pip uninstall -qy greeter && pip uninstall -qy greeter && greet"
    output = subprocess.check_output(
        [node / "bin/python", "-c", BUILD_AND_USE, tmp_path / "node", json.dumps(env), entrypoint],
        env=os.environ | {"PATH": f"{node}/bin"},
        text=True,
    )
    assert files_of(node) == before
    assert output.splitlines() == ["greeter is 2.0", "greeter is 1.0"]


def test_a_failure_of_pip_carries_its_last_lines(tmp_path, builder):
    wheel(tmp_path, "greeter", "1.0")
    with pytest.raises(
        SetupFailed, match=r"(?s)installing with pip: .*No matching distribution found for greeter==9"
    ):
        builder.acquire(spec.validate({"pip": [*offline(tmp_path), "greeter==9"]}), "job")


def test_packages_are_installed_once_a_node_whatever_else_differs(tmp_path, kv, builder, fake_uv):
    calls = fake_uv("sleep 0.3")
    builders = [builder, Builder(tmp_path / "node", kv)]
    envs = [spec.validate({"uv": ["x"], "env_vars": {"RANK": str(rank // 4)}}) for rank in range(8)]
    with ThreadPoolExecutor(8) as threads:
        launches = list(threads.map(lambda n: builders[n % 2].acquire(envs[n], "job"), range(8)))
    assert len(calls.read_text().split()) == len({launch.python for launch in launches}) == 1
    builder.acquire(spec.validate({"uv": ["x"], "env_vars": {"UV_INDEX": "other"}}), "job")
    assert len(calls.read_text().split()) == 2
    builders[1].close()


def test_a_failed_build_is_tried_afresh_by_the_next_to_ask(tmp_path, builder, fake_uv):
    fake_uv(f"test -e {tmp_path}/repaired || {{ seq 100; exit 3; }}")
    with pytest.raises(SetupFailed, match=r"(?s)\(exit status 3\):\n76\n.*\n100$"):
        builder.acquire(env := spec.validate({"uv": ["x"]}), "job")
    (tmp_path / "repaired").touch()
    assert builder.acquire(env, "job").python != sys.executable


def test_an_installer_that_hangs_is_ended_with_its_children_at_the_timeout(tmp_path, builder, fake_uv):
    calls = fake_uv(f"echo resolving; sleep 600 & echo $! >> {tmp_path}/calls; wait")
    with pytest.raises(SetupFailed, match=r"(?s)not ready after 2 s, while installing with uv: x.*resolving"):
        builder.acquire(spec.validate({"uv": ["x"], "config": {"setup_timeout_seconds": 2}}), "job")
    wait_until(lambda: all(is_gone(int(pid)) for pid in calls.read_text().split()))


def test_closing_ends_a_build_in_progress(builder, fake_uv):
    calls = fake_uv("exec sleep 600")
    with ThreadPoolExecutor(1) as threads:
        building = threads.submit(builder.acquire, spec.validate({"uv": ["x"]}), "job")
        pid = int(wait_until(lambda: calls.exists() and calls.read_text()))
        builder.close()
        assert "was stopped" in str(building.exception(60))
    assert is_gone(pid)


@pytest.mark.parametrize(("tool", "is_shipped"), [("pip", True), ("pip", False), ("uv", True), ("uv", False)])
def test_constraints_and_relative_paths_mean_what_they_do_to_pip(
    tmp_path, kv, builder, monkeypatch, tool, is_shipped
):
    project = tmp_path / "my project"
    for version in ("1.0", "2.0"):
        wheel(project / "deps/my wheels", "greeter", version)
    local = wheel(project / "dist", "local", "1.0", ["greeter"])
    (project / "deps/pins é.txt").write_text("greeter<2\nnever-installed==1\n")
    (project / "deps/all.txt").write_text(
        f'--no-index\n-f "my wheels"\n# not continued \\\n--constraint="pins é.txt"\n./dist/{local.name}\n'
    )
    monkeypatch.chdir(project)
    variables = {
        "UV_CACHE_DIR": str(tmp_path / "cache"),
        "PATH": f"$PATH:{os.path.dirname(require_program('uv'))}",
    }
    env = spec.validate(
        {tool: "deps/all.txt", "env_vars": variables, "working_dir": "." if is_shipped else None}
    )
    env = packaging.upload(env, kv)
    monkeypatch.chdir(tmp_path)
    if is_shipped:
        shutil.rmtree(project)
    assert spec.validate(env) == env
    assert printed(builder.acquire(env, "job"), "greeter.__version__") == "1.0"


def test_variables_are_expanded_with_or_without_braces(builder, monkeypatch):
    monkeypatch.setenv("KNOWN", "/bin")
    given = {"A": "/opt:$KNOWN", "B": "${KNOWN}x${UNKNOWN}", "C": "pa$$word$UNKNOWN $5$"}
    assert builder.acquire({"env_vars": given}, "job").env_vars == given | {"A": "/opt:/bin", "B": "/binx"}
