"""Whole programs: their output and tracebacks, and how two runs differ."""

import contextlib
import runpy
import subprocess
import sys

import pytest

import obsray
from obsray.base import layout
from obsray.runtime.session import provenance, unwinding
from tests.support.programs import cli_json, run_cli, run_script, write_plugin

NIGHTLY = """
import sys, time, obsray

def normalise():
    time.sleep({pause})

def load():
    time.sleep(0.2)

@obsray.remote
def transform(data):
    load()
    normalise()

obsray.init(num_cpus={cpus})
kept = obsray.put(bytes(300_000))
obsray.get(transform.remote(bytes({size})))
"""


def test_diff_names_the_label_the_function_and_what_else_changed(tmp_path):
    script, packages = tmp_path / "nightly.py", tmp_path / "site-packages"
    packages.mkdir()

    def run(*arguments, **values):
        script.write_text(NIGHTLY.format(**values))
        environment = ["env", f"PYTHONPATH={':'.join([str(packages), *sys.path])}"]
        subprocess.run([*environment, sys.executable, script, *arguments], check=True)

    run("--day", "1", pause=0.1, cpus=1, size=10)
    with pytest.raises(obsray.events.HistoryError, match=r"is the only run of nightly\.py"):
        obsray.diff()
    write_plugin(packages, "fastmath", "", "")
    run("--day", "2", "--api-key", "hunter2", pause=2.0, cpus=2, size=50_000)
    (found,) = cli_json("diff")
    assert (found["labels"][0]["label"], found["functions"][0]["function"]) == ("transform", "normalise")
    assert found["functions"][0]["after_seconds"] - found["functions"][0]["before_seconds"] > 1.4
    assert [(change["kind"], change["name"]) for change in found["changes"]] == [
        ("code", "normalise"), ("arguments", "arguments"), ("package", "fastmath"), ("input", "transform"),
        ("nodes", "nodes"),
    ]  # fmt: skip
    assert "`normalise` (nightly.py:5)" in found["summary"] and "hunter2" not in str(found)
    jobs = [found[side]["job_id"] for side in ("after", "before")]
    assert obsray.diff(*jobs).functions[0].after_seconds == found["functions"][0]["before_seconds"]
    assert "The code of `normalise` changed." in run_cli("diff", jobs[0]).stdout
    assert [site.call_site for site in obsray.memory()] == [f"{script}:16"]


def test_a_drivers_output_and_traceback_are_stored_once_and_sampling_can_be_off(tmp_path):
    program = """
        import logging, sys, threading, time, obsray
        kept = sys.stdout
        try:
            with obsray.init(num_cpus=1):
                assert sys.stdout is kept
                print("from", "the driver", file=kept)
                logging.warning("logged")
                print("http://dashboard/?token=open-sesame")
                obsray.get(obsray.remote(lambda: print("from a task") or time.sleep(0.1)).remote())
                assert "obsray-sampler" not in [thread.name for thread in threading.enumerate()]
                print("unfinished", end="")
                raise KeyError("inside with")
        except KeyError:
            assert "write" not in vars(sys.stdout)
        try:
            try:
                obsray.init(num_cpus=0)
                raise OSError("before finally")
            finally:
                obsray.shutdown()
        except OSError:
            pass
        obsray.init(num_cpus=0)
        raise ValueError("at the top")
    """
    done = run_script(
        program, tmp_path, env={"OBSRAY_PROFILING": "0", "OBSRAY_TOKEN": "open-sesame"}, check=False
    )
    assert done.stderr.endswith("ValueError: at the top\n") and done.stdout.count("from the driver") == 1
    first, unwound, second = (obsray.events.open_history(folder.history) for folder in layout.clusters())
    assert [line.body for line in unwound.logs()].count("OSError: before finally") == 1
    assert unwound.sql("select state from jobs").to_pylist() == [{"state": "FAILED"}]
    lines = [line.body for line in first.logs()]
    for text in (
        "from the driver",
        "logged",
        "token=***",
        "from a task",
        "unfinished",
        "KeyError: 'inside with'",
    ):
        assert sum(line.endswith(text) for line in lines) == 1, text
    assert [
        (line.source, line.stream) for line in second.logs() if line.body == "ValueError: at the top"
    ] == [("driver", "stderr")]
    assert first.sql("select count(*) as n from profiles").to_pylist() == [{"n": 0}]
    assert first.sql("select cpu_seconds from tasks")[0][0].as_py() is not None


@pytest.mark.parametrize(
    ("ending", "passes"),
    [("finally: look()", True), ("except KeyError: look(); raise", True), ("except KeyError: look()", False)],
)
def test_an_exception_that_the_program_has_caught_does_not_fail_its_job(tmp_path, ending, passes):
    (script := tmp_path / "job.py").write_text(f"try: raise KeyError\n{ending}\n")
    seen = []
    with contextlib.suppress(KeyError):
        runpy.run_path(str(script), {"look": lambda: seen.append(unwinding.passing_exception())})
    assert [isinstance(error, KeyError) for error in seen] == [passes]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--rows 5 in.csv", "--rows 5 in.csv"),
        (
            "--token abc --password=abc DB_SECRET=abc --day 3",
            "--token *** --password=*** DB_SECRET=*** --day 3",
        ),
        (
            "--db=postgres://me:abc@host/db https://host/f?sig=abc",
            "--db=postgres://***@host/db https://host/f?***",
        ),
    ],
)
def test_arguments_lose_their_secrets(given, kept):
    assert " ".join(provenance.masked(given.split())) == kept


def test_code_is_hashed_by_what_it_does_and_not_where_it_stands():
    def digests(source):
        exec(compile(source, "/home/me/job.py", "exec"), names := {"__name__": "__main__"})
        return provenance.digests_of(names["task"])

    source = (
        "LIMIT = 5\ndef helper(): return LIMIT in {'a', 'b'}\ndef task(): return [helper() for _ in 'xy']"
    )
    before = digests(source)
    assert digests(f"# moved\n\n{source}") == before
    for edited in (source.replace("5", "6"), source.replace(" in {", " not in {")):
        assert [name for name, digest in digests(edited).items() if digest != before[name]] == ["helper"]
    for setting in ("{'sizes': [1, 5]}", "5 * 10**5000"):
        given = source.replace("5", setting)
        assert digests(given)["helper"] != digests(given.replace("5", "6", 1))["helper"]
