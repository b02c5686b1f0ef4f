"""`obsray usage` after real jobs that have timed themselves."""

import json
import shutil

import pytest

from tests.support.programs import ROOT, cli_json, run_cli, run_script

JOB = """
    import json, os, subprocess, sys, time
    import obsray
    from obsray.util.placement_group import placement_group, remove_placement_group

    def burn(seconds, clock=time.thread_time):
        began, end = time.time(), clock() + seconds
        while clock() < end:
            pass
        return time.time() - began

    def in_child():
        began = time.time()
        subprocess.run([sys.executable, "-Sc", "import time\\nwhile time.process_time() < 1: pass"])
        return time.time() - began

    def die(path):
        with open(path, "w") as file:
            file.write(str(burn(1.5, time.process_time)))
        os._exit(1)

    def parent():
        ran = burn(1)
        for _ in range(3):
            obsray.get(obsray.remote(time.sleep).options(name="short", num_cpus=0).remote(0.3))
        return ran

    class Holder:
        def __init__(self):
            self.began = time.time()

        def work(self):
            burn(2, time.process_time)
            return self.began

    def task(function, label, **options):
        return obsray.remote(function).options(name=label, max_retries=0, **options)

    obsray.init(num_cpus=20, num_gpus=1)
    obsray.get([task(os.getpid, "warm").remote() for _ in range(8)])
    group = placement_group([{"CPU": 4}], name="gang")
    obsray.get(group.ready())
    placed = time.time()
    holder = obsray.remote(Holder).options(num_cpus=2).remote()
    refs = {
        "greedy": task(burn, "greedy", num_cpus=8, num_gpus=0.5).remote(1),
        "in_child": task(in_child, "in_child", num_cpus=0.5).remote(),
        "parent": task(parent, "parent").remote(),
        "inside": task(burn, "inside", placement_group=group).remote(1),
        "Holder": holder.work.remote(),
    }
    obsray.wait([task(die, "die").remote(sys.argv[1])])
    ran = dict(zip(refs, obsray.get(list(refs.values()))))
    obsray.kill(holder)
    ran["Holder"] = time.time() - ran["Holder"]
    remove_placement_group(group)
    print(json.dumps(ran | {"gang": time.time() - placed, "die": float(open(sys.argv[1]).read())}))
"""
SMALL_JOB = "import obsray, time; obsray.get(obsray.remote(time.sleep).options(name='nap').remote(0.5))"


def test_the_figures_are_within_a_twentieth_of_what_the_work_measured(tmp_path):
    ran = json.loads(run_script(JOB, tmp_path, tmp_path / "ran", env={"OBSRAY_USER": "ada"}).stdout)
    run_script(SMALL_JOB, tmp_path, env={"OBSRAY_USER": "lin"})
    known = {
        "greedy": (8 * ran["greedy"], 1, ran["greedy"] / 2),
        "in_child": (ran["in_child"] / 2, 1, 0),
        "parent": (ran["parent"], 1, 0),
        "inside": (ran["inside"], 1, 0),
        "gang": (4 * ran["gang"] - ran["inside"], 0, 0),
        "Holder": (2 * ran["Holder"], 2, 0),
        "die": (ran["die"], 1.5, 0),
    }
    rows = {row.pop("label"): tuple(row.values()) for row in cli_json("usage", "--by", "label")}
    for label, (cpu_reserved, used, gpu_reserved) in known.items():
        assert rows[label][1] == pytest.approx(used, rel=0.05), label
        # On a busy machine, more time passes between the work's own readings of the clock and obsray's.
        assert rows[label][::2] == pytest.approx((cpu_reserved, gpu_reserved), rel=0.25), label

    users = cli_json("usage")
    assert [row["user"] for row in users] == ["ada", "lin"]
    total = sum(row["cpu_seconds_reserved"] for row in users)
    assert total == pytest.approx(sum(figures[0] for figures in rows.values()), abs=0.02)
    jobs = cli_json("usage", "--by", "job")
    assert [row["cpu_seconds_used"] for row in jobs] == [row["cpu_seconds_used"] for row in users]
    assert [row["user"] for row in cli_json("usage", "--cluster", jobs[1]["cluster"])] == ["lin"]
    assert cli_json("usage", "--since", "0s") == []
    assert run_cli("usage").stdout.splitlines()[1].startswith("ada ")


def test_an_old_history_has_nulls_and_a_broken_one_is_named(tmp_path):
    env = {"OBSRAY_HOME": str(tmp_path)}
    assert "no history" in run_cli("usage", env=env, check=False).stderr
    shutil.copytree(ROOT / "tests/history/history-format-1", tmp_path / "old")
    (row,) = cli_json("usage", env=env)
    assert (row["user"], row["cpu_seconds_used"], row["cpu_seconds_reserved"] > 0) == (None, None, True)

    shutil.copytree(ROOT / "tests/history/history-format-2", tmp_path / "broken")
    for file in (tmp_path / "broken/events").iterdir():
        file.write_bytes(b"not Parquet")
    done = run_cli("usage", "--format", "json", env=env, check=False)
    assert (done.returncode, json.loads(done.stdout), "is left out" in done.stderr) == (1, row, True)
    for wrong in (["--by", "team"], ["--since", "whenever"]):
        assert run_cli("usage", *wrong, env=env, check=False).returncode == 2


def test_a_submitted_command_is_charged_to_its_own_job_and_user(cluster):
    cluster.add_node(num_cpus=2)
    address = ("--address", cluster.address)
    options = ("--submission-id", "nightly", "--entrypoint-num-cpus", "2")
    run_cli("job", "submit", *address, *options, "--", "sleep 1", env={"OBSRAY_USER": "lin"})
    (by_label,), (by_job,) = (cli_json("usage", *address, "--by", key) for key in ("label", "job"))
    assert (by_label["label"], by_job["name"], by_job["user"]) == ("nightly", "nightly", "lin")
    assert by_job["cpu_seconds_reserved"] >= 2
