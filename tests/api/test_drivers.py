"""Whole programs, and every way in which one can end."""

import os
import signal
import textwrap

import pytest

import obsray
from obsray import exceptions
from tests.support import leaks
from tests.support.programs import cli_json, run_script, start_script
from tests.support.waiting import wait_until


def test_a_script_with_a_module_beside_it_needs_no_init_and_shows_all_output(tmp_path):
    (tmp_path / "helper.py").write_text("def triple(x):\n    return 3 * x\n")
    done = run_script(
        """
        import os, sys
        import obsray
        heavy = {"grpc", "pyarrow", "numpy", "duckdb", "opentelemetry.sdk"}
        import helper

        @obsray.remote
        def show(x):
            print("number", helper.triple(x))
            os.write(2, b"from C %d\\n" % x)
            print("no newline", x, end="")

        obsray.get([show.remote(x) for x in range(10)])
        assert not heavy & set(sys.modules)
        """,
        tmp_path,
        cwd="/",
    )
    for x in range(10):
        assert f") number {3 * x}\n" in done.stdout
        assert f") no newline {x}\n" in done.stdout
        assert f") from C {x}\n" in done.stderr
    assert [job["state"] for job in cli_json("list", "jobs")] == ["SUCCEEDED"]


def test_an_uncaught_exception_fails_the_job(tmp_path):
    done = run_script("import obsray\nobsray.init(num_cpus=1)\nraise KeyError('oops')", tmp_path, check=False)
    assert done.returncode == 1
    (job,) = cli_json("list", "jobs")
    assert (job["state"], job["reason"], job["message"]) == ("FAILED", "EXCEPTION", "KeyError: 'oops'")


def test_the_status_that_a_script_exits_with_decides_its_job(tmp_path):
    prelude = """
        import contextlib, sys, obsray
        def join():
            return obsray.init(sys.argv[1])
        def main(status):
            join()
            return status
    """
    endings = {
        "sys.exit(main(3))": "the driver exited with code 3",
        "join(); exit('no data')": "the driver exited with code 1: no data",
        "with join(): raise SystemExit(4)": "the driver exited with code 4",
        "join()\ntry: raise SystemExit(5)\nfinally: obsray.shutdown()": "the driver exited with code 5",
        "join()\nwith contextlib.suppress(SystemExit): sys.exit(3)": None,
    }
    context = obsray.init(num_cpus=0)
    scripts = {}
    for ending, message in endings.items():
        done = run_script(textwrap.dedent(prelude) + ending, tmp_path, context["address"], check=False)
        assert bool(done.returncode) == bool(message), done.stderr
        scripts[os.path.basename(done.args[1])] = (
            ("FAILED", "EXIT_CODE", message) if message else ("SUCCEEDED", None, None)
        )
    jobs = {job["label"]: job for job in cli_json("list", "jobs") if job["label"] in scripts}
    assert {label: (job["state"], job["reason"], job["message"]) for label, job in jobs.items()} == scripts
    assert "exited with code 3" in str(obsray.why(next(iter(scripts))))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("try: sys.exit(3)\nfinally: pass", 3),
        ("try: sys.exit(3)\nexcept SystemExit: raise", 3),
        ("import asyncio\nasync def main(): sys.exit(3)\nasyncio.run(main())", 3),
        ("try: sys.exit(3)\nexcept SystemExit: sys.exit()", 0),
        ("try: sys.exit(3)\nexcept SystemExit: pass\nraise SystemExit(0)", 0),
        ("import threading\nthreading.Thread(target=sys.exit, args=[3]).start()", 0),
        ("import pickle\nassert pickle.loads(pickle.dumps(sys.exit)) is sys.exit\nsys.exit(256)", 0),
    ],
)
def test_only_an_exit_that_ends_the_script_counts(tmp_path, ending, status):
    prelude = """
        import atexit, sys
        from obsray.base import exit_status
        atexit.register(lambda: print(exit_status.code_of(exit_status.fatal() or SystemExit())))
    """
    done = run_script(textwrap.dedent(prelude) + ending, tmp_path, check=False)
    assert (done.returncode, int(done.stdout)) == (status, status), done.stderr


def test_killing_a_driver_whose_task_spins_ends_everything(tmp_path):
    source = """
        import obsray, subprocess
        obsray.init(num_cpus=1)

        @obsray.remote
        def spin():
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("spinning")
            sum(range(10**15))

        obsray.get(spin.remote())
    """
    with start_script(source, tmp_path) as driver:
        assert "spinning" in driver.stdout.readline()
        driver.kill()
    wait_until(lambda: not leaks.marked_processes(os.environ[leaks.MARK]))
    assert [(job["state"], job["reason"]) for job in cli_json("list", "jobs")] == [("FAILED", "DRIVER_DIED")]


def test_the_cluster_works_after_ctrl_c(tmp_path):
    source = """
        import obsray, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        obsray.init(num_cpus=2)
        try:
            obsray.get(obsray.remote(lambda: (print("sleeping"), time.sleep(600))).remote())
        except KeyboardInterrupt:
            print("again", obsray.get(obsray.remote(lambda: 5).remote()))
    """
    with start_script(source, tmp_path, start_new_session=True) as driver:
        assert "sleeping" in driver.stdout.readline()
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.stdout.read() == "again 5\n"
    assert driver.returncode == 0


def test_what_came_from_an_earlier_session_is_refused_at_once():
    import numpy as np

    @obsray.remote
    class Old:
        def ping(self):
            return "pong"

    same = obsray.remote(lambda value: value)
    obsray.init(num_cpus=1)
    ref, handle, view = same.remote(1), Old.remote(), obsray.get(obsray.put(np.ones(1 << 18)))
    obsray.shutdown()
    assert not obsray.is_initialized()
    assert leaks.runtime_threads() == []
    with obsray.init(num_cpus=1):
        uses = [obsray.get, same.remote, lambda old: same.remote([old]), lambda old: obsray.wait([old])]
        for use in [*uses, lambda _: handle.ping.remote(), lambda _: obsray.kill(handle)]:
            with pytest.raises(exceptions.RaySystemError, match="shut down"):
                use(ref)
        assert obsray.get([same.remote(2), Old.remote().ping.remote()]) == [2, "pong"]
    assert view.sum() == 1 << 18


def test_notebook_style_code_works(tmp_path):
    cell = textwrap.dedent("""
        class Point:
            x = 3
        @obsray.remote
        def make():
            return Point()
    """)
    run_script(
        f"""
        import obsray
        exec(compile({cell!r}, "<cell 1>", "exec"))
        assert type(obsray.get(make.remote())) is Point
        """,
        tmp_path,
    )


def test_a_very_long_home_and_a_small_shared_memory_folder(tmp_path):
    home = tmp_path.joinpath(*["long" * 20] * 4)
    done = run_script(
        """
        import obsray
        obsray.init(num_cpus=1)
        assert len(obsray.get(obsray.remote(lambda: bytes(1 << 20)).remote())) == 1 << 20
        """,
        tmp_path,
        env={"OBSRAY_HOME": str(home), "OBSRAY_SHM_DIR": "/proc"},
    )
    assert "the store is on disk" in done.stderr
    assert all(path.stat().st_mode & 0o777 == 0o700 for path in home.iterdir())


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"address": "auto"}, ConnectionError, "no obsray cluster is running"),
        ({"address": "ftp://head:21"}, ValueError, "not a head.s address"),
        ({"local_mode": True}, ValueError, "local_mode"),
        ({"num_cpus": -1}, ValueError, "negative"),
        ({"object_store_memory": 10}, ValueError, "at least"),
        ({"resources": {"CPU": 1}}, ValueError, "option of its own"),
    ],
)
def test_a_wrong_init_says_why_and_leaves_nothing(options, kind, words):
    with pytest.raises(kind, match=words):
        obsray.init(**options)
    assert not obsray.is_initialized()


def test_a_driver_that_raises_fails_its_job_although_an_atexit_function_shuts_down(tmp_path):
    script = """
        import obsray, obsray.cluster_utils
        obsray.cluster_utils.Cluster(initialize_head=True, connect=True)
        raise ValueError("uncaught")
    """
    run_script(script, tmp_path, check=False)
    (job,) = cli_json("list", "jobs")
    assert (job["state"], job["message"]) == ("FAILED", "ValueError: uncaught")
