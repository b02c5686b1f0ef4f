"""Questions that someone on call asks of one cluster: while it runs, of a copy of its files, and after its end."""

import shutil
import socket
import sys
import time
from types import SimpleNamespace

import pytest

import obsray
from obsray import tune
from obsray.base import layout
from obsray.cli.main import run
from obsray.cli.options import connect
from obsray.cluster_utils import Cluster
from obsray.explain.evidence import Evidence
from obsray.explain.profile_subjects import scope_of
from obsray.job_submission import JobSubmissionClient
from tests.explain.story import Story
from tests.support.waiting import wait_until


def restore_a_search(folder):
    def objective(config):
        if config["x"] == 2 and not (folder / "fixed").exists():
            raise ValueError("not yet")
        tune.report({"loss": config["x"]})

    tune.Tuner(
        objective,
        param_space={"x": tune.grid_search([1, 2])},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(name="search", storage_path=str(folder), verbose=0),
    ).fit()
    (folder / "fixed").touch()
    tune.Tuner.restore(str(folder / "search"), objective, restart_errored=True).fit()


@pytest.fixture(scope="module")
def running(module_home, tmp_path_factory):
    folder, cluster = tmp_path_factory.mktemp("drills"), Cluster(True, False, {"num_cpus": 2})

    @obsray.remote
    def load(seconds):
        time.sleep(seconds)

    @obsray.remote
    class Cache:
        def hello(self):
            print("hello from the cache")

    try:
        client = JobSubmissionClient(cluster.address)
        driver = (
            "import obsray; obsray.init(); obsray.get(obsray.remote(lambda: print('from a task')).remote())"
        )
        client.submit_job(entrypoint=f'{sys.executable} -c "{driver}"', submission_id="nightly")
        client.submit_job(entrypoint="echo from a shell", submission_id="shell")
        with obsray.init(address=cluster.address):
            obsray.wait([load.remote(seconds) for seconds in (0, 0, 0, 0, -1)], num_returns=5)
        context = obsray.init(address=cluster.address)
        obsray.get([load.remote(0.2), load.remote(0.2)])
        cache = Cache.options(name="db").remote()
        obsray.get(cache.hello.remote())
        restore_a_search(folder)
        stuck = load.options(name="stuck", num_gpus=1).remote(0)
        wait_until(lambda: obsray.why(stuck).reason == "INFEASIBLE")
        wait_until(lambda: all(client.get_job_status(name).is_terminal() for name in ("nightly", "shell")))
        wait_until(lambda: list(obsray.events.open_history().logs(contains="from a task")))
        job = obsray.get_runtime_context().get_job_id()
        yield SimpleNamespace(cluster=cluster, context=context, job=job, folder=folder, keep=(cache, stuck))
    finally:
        obsray.shutdown()
        cluster.shutdown()


def said(capsys, *arguments):
    capsys.readouterr()
    assert run(list(map(str, arguments))) == 0
    return " ".join(capsys.readouterr().out.split())


def check_the_answers(running, capsys):
    search = obsray.why("search")
    assert "with loss 1." in search.summary and "1 trial had ended before" in search.summary

    load = obsray.why("load")
    assert load.state == "FINISHED" and "The median of 2 tasks" in load.summary
    assert scope_of("load", Evidence(obsray.events.open_history())).job_id == running.job

    assert obsray.why("db").entity == "actor" and obsray.why("Cache").label == "db"
    assert "hello from the cache" in said(capsys, "logs", "--for", "db")
    assert "actor.alive" in said(capsys, "events", "--for", "db")
    assert "ALIVE" in said(capsys, "list", "actors", "--filter", "name=db", "--format", "json")
    assert obsray.util.state.list_actors(filters=[("name", "=", "db")])

    assert said(capsys, "logs", "--for", "nightly").endswith("from a task")
    assert said(capsys, "logs", "--for", "shell").endswith("from a shell")
    assert "task.finished" in said(capsys, "events", "--job", "nightly")


def test_the_answers_while_the_cluster_runs(running, capsys):
    check_the_answers(running, capsys)


def test_status_tells_memory_in_use_from_memory_that_is_reserved(running, capsys):
    assert "MEMORY IN USE RESERVED" in (text := said(capsys, "status"))
    assert "(head) 0 B" not in text and "(head) -" not in text


def test_any_address_of_the_head_names_it(running, monkeypatch, tmp_path, capsys):
    head, token = connect(None, None)
    port, web = head.address.rpartition(":")[2], head.metrics_url.removesuffix("/metrics")
    for address in (
        web,
        f"{web}/?token=x",
        web[7:],
        head.aggregator_address,
        f"{socket.gethostname()}:{port}",
    ):
        assert connect(None, address) == (head, token)
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    monkeypatch.setenv("OBSRAY_TOKEN", token)
    assert [connect(None, address)[0] for address in (web, head.address)] == [head, head]
    assert "INFEASIBLE" in said(capsys, "why", "stuck", "--address", web)


def test_a_copy_of_a_running_cluster_ends_where_it_was_made(running, module_home, monkeypatch, capsys):
    obsray.events.flush()
    folder = layout.clusters()[-1]

    def copied(source, target):
        try:
            return shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        except shutil.Error:  # A file was replaced meanwhile.
            return None

    alone = wait_until(lambda: copied(folder.history, running.folder / "copy"))
    home = wait_until(lambda: copied(module_home, running.folder / "home"))
    for copy in (alone, home / folder.history.name):
        report = obsray.why(cluster=copy)
        assert "The record ends at" in str(report) and "CLUSTER_LOST" not in str(report)
        assert "INFEASIBLE" in [problem.reason for problem in report.problems]
        assert obsray.why("db", cluster=copy).state == "ALIVE"
        assert not list(obsray.events.query(cluster=copy, reason="CLUSTER_LOST"))
    monkeypatch.setenv("OBSRAY_HOME", str(home))
    assert "COPY" in said(capsys, "list", "clusters")


def test_the_answers_after_its_end(running, capsys):
    obsray.shutdown()
    running.cluster.shutdown()
    check_the_answers(running, capsys)


def test_a_training_run_has_waited_since_its_first_rank_arrived():
    story = Story()
    run_id, since = story.new_id()[:16], story.now
    story.add("train_run.running", run_id, label="fit", attributes={"version": 1})
    story.wait(4)
    story.add(
        "train_run.waiting", run_id, label="fit", message="late", attributes={"stacks": {}, "since": since}
    )
    story.wait(38)
    assert "has waited for 42 s" in story.why("fit").summary
