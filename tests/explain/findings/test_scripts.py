"""Drills that need a cluster of their own: short scripts, a kill, and libraries that wait for each other."""

import obsray
from obsray.base import layout
from obsray.explain.evidence import Evidence
from tests.support import leaks
from tests.support.programs import cli_json, run_script, start_script
from tests.support.waiting import wait_until


def test_a_script_that_has_become_slower_is_named_with_what_changed(tmp_path):
    script = tmp_path / "nightly.py"
    source = """
import time, obsray

@obsray.remote
def normalise():
    time.sleep({})

obsray.init(num_cpus=1)
obsray.get(normalise.remote())
"""
    reports = []
    for seconds in (0.1, 0.2, None):
        # However slow a busy machine made the earlier runs, the last is slower.
        jobs = (Evidence(obsray.events.open_history(r.cluster_id)) for r in reports)
        script.write_text(
            source.format(seconds or 2 + 2 * max(e.lasted(e.records("job")[0]) for e in jobs) / 1e9)
        )
        run_script(f"import os, sys; os.execv(sys.executable, [sys.executable, {str(script)!r}])", tmp_path)
        reports.append(obsray.why())
    assert [[problem.reason for problem in report.problems] for report in reports] == [[], [], ["REGRESSION"]]
    summary = reports[-1].problems[0].summary
    assert "`normalise` (nightly.py:6)" in summary and "The code of `normalise` changed" in summary


def test_trials_whose_trainers_can_never_start_are_a_deadlock_also_after_a_kill(tmp_path):
    source = """
        import sys, obsray
        from obsray import train, tune
        from obsray.train.data_parallel_trainer import DataParallelTrainer

        def search(config):
            run = train.RunConfig(storage_path=config["folder"])
            DataParallelTrainer(lambda: None, scaling_config=train.ScalingConfig(num_workers=2), run_config=run).fit()

        obsray.init(num_cpus=3)
        space = {"folder": sys.argv[1], "x": tune.grid_search([1, 2])}
        tune.Tuner(search, param_space=space, run_config=tune.RunConfig(storage_path=sys.argv[1])).fit()
    """

    def reasons():
        (report,) = cli_json("why")
        return [(problem["reason"], problem["summary"]) for problem in report["problems"]]

    with start_script(source, tmp_path, tmp_path, env={leaks.MARK: tmp_path.name}):
        wait_until(layout.running_nodes)
        wait_until(lambda: list(obsray.events.query(name="task.deadlocked")), 120)
        live = reasons()
        leaks.kill_all(leaks.marked_processes(tmp_path.name))
    wait_until(lambda: not layout.running_nodes() and not leaks.marked_processes(tmp_path.name))
    for (reason, summary), *_ in (live, reasons()):
        assert reason == "DEADLOCK" and "needs CPU: 2, which the actor of search.step" in summary


def test_a_heavy_key_is_named_in_a_job_too_short_for_the_watcher(tmp_path):
    source = """
        import obsray
        from obsray import data

        def visits(batch):
            return {"user": batch["id"] * (batch["id"] % 5 == 0)}

        obsray.init(num_cpus=2)
        rows = data.range(20_000, override_num_blocks=4)
        rows.sort("id").materialize()
        rows.map_batches(visits).sort("user").materialize()
        print(*(problem.reason for problem in obsray.why().problems))
    """
    assert run_script(source, tmp_path).stdout.split() == ["SKEW"]
    (problem,) = obsray.why().problems
    assert "the key 0 of user" in problem.summary and "of the 20,000 rows" in problem.summary
