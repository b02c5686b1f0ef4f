import os
from pathlib import Path

import pytest

import obsray
from obsray.exceptions import RuntimeEnvSetupError
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def job(module_home, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "shipped.py").write_text("VALUE = 'from the working_dir'")
    obsray.init(
        num_cpus=4, runtime_env={"working_dir": project, "env_vars": {"A": "job", "B": "job", "C": "job"}}
    )
    yield
    obsray.shutdown()


def with_uv(folder, commands):
    """An environment whose `uv` is these shell commands."""
    (folder / "uv").write_text(f"#!/bin/sh\n{commands}\n")
    (folder / "uv").chmod(0o755)
    return {"uv": [folder.name], "env_vars": {"PATH": f"{folder}:${{PATH}}"}}


@obsray.remote
def look():
    import shipped

    return [os.environ.get(name) for name in "ABC"], shipped.VALUE, Path("shipped.py").exists()


@obsray.remote
class Parent:
    def child(self, **options):
        return obsray.get(look.options(**options).remote())


def test_children_inherit_the_environment_of_their_actor_and_job():
    parent = Parent.options(runtime_env={"env_vars": {"B": "actor", "C": "actor"}}).remote()
    seen = obsray.get(parent.child.remote(runtime_env={"env_vars": {"C": "task"}}))
    assert seen == (["job", "actor", "task"], "from the working_dir", True)
    assert obsray.get(look.remote())[0] == ["job", "job", "job"]
    assert len(list(obsray.events.query(name="runtime_env.finished", label="working_dir"))) == 1


def test_why_says_what_is_being_installed(tmp_path):
    env = with_uv(tmp_path, f"until test -e {tmp_path}/go; do sleep 0.05; done")
    ref = look.options(runtime_env=env).remote()
    answer = wait_until(
        lambda: f"installing with uv: {tmp_path.name}" in str(found := obsray.why(ref)) and found
    )
    assert answer.reason == "RUNTIME_ENV"
    assert obsray.get(look.remote())
    (tmp_path / "go").touch()
    assert obsray.get(ref)[1] == "from the working_dir"


def test_a_failed_build_fails_tasks_and_actors_with_the_installers_last_lines(tmp_path):
    env = with_uv(tmp_path, "echo 'no such package'; exit 1")
    for ref in (
        look.options(runtime_env=env).remote(),
        Parent.options(runtime_env=env).remote().child.remote(),
    ):
        with pytest.raises(RuntimeEnvSetupError, match="no such package"):
            obsray.get(ref)
        assert obsray.why(ref).chain[-1].entity == "runtime_env"


def test_the_setup_hook_runs_before_the_first_task():
    hook = {"worker_process_setup_hook": lambda: os.environ.update(A="hook")}
    assert obsray.get(look.options(runtime_env=hook).remote())[0][0] == "hook"
    with pytest.raises(RuntimeEnvSetupError, match="no_such_module"):
        obsray.get(look.options(runtime_env={"worker_process_setup_hook": "no_such_module.f"}).remote())
