"""`why`, `stack` and `timeline` as a user runs them, and the warning that nobody asked for."""

import asyncio
import csv
import io
import json
import threading

import pytest

import obsray
from tests.support.programs import cli_json, run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")

HOSTILE = "=1+1 <b>'; drop table tasks;-- \x1b]0;title\x07\x1b[2J"


def test_hostile_text_is_exact_in_json_inert_on_a_terminal_and_no_formula_in_csv():
    def fail(text):
        print(text)
        raise ValueError(text)

    failed = obsray.remote(fail).options(name=HOSTILE).remote(HOSTILE)
    obsray.wait([failed])
    (answer,) = cli_json("why", HOSTILE)
    assert answer.keys() >= {"entity", "entity_id", "state", "reason", "summary", "advice", "chain"}
    assert (answer["entity_id"], answer["chain"][0]["label"]) == (failed.task_id().hex(), HOSTILE)
    assert answer == json.loads(json.dumps(obsray.why(failed).to_dict()))
    text = run_cli("why", failed.hex().upper(), env={"COLUMNS": "200"}).stdout
    assert "drop table tasks;-- \\x1b]0;title\\x07" in text
    assert not set(text) & set("\x1b\x07")
    (row,) = csv.DictReader(io.StringIO(run_cli("why", "--format", "csv").stdout))
    assert (row["reason"], row["label"][:2]) == ("EXCEPTION", "'=")


def test_a_name_that_means_nothing_gets_one_line():
    done = run_cli("why", "no_such_label", check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    with pytest.raises(TypeError, match="not int"):
        obsray.why(7)


def test_an_error_that_get_raised_again_is_followed_to_the_child():
    child = obsray.remote(lambda: 1 / 0).options(name="divide")
    failed = obsray.remote(lambda: obsray.get(child.remote())).options(name="report").remote()
    obsray.wait([failed])
    assert [link.label for link in obsray.why(failed).chain] == ["report", "divide"]


def test_stack_shows_where_a_task_is_and_refuses_one_that_has_ended():
    def ponder_deeply():
        threading.Event().wait()

    running = obsray.remote(lambda: ponder_deeply()).options(name="thinker").remote()
    wait_until(lambda: obsray.why(running).state == "RUNNING")
    text = run_cli("stack", "thinker").stdout
    assert "in ponder_deeply" in text
    assert "fork_server" not in text
    obsray.cancel(running, force=True)
    obsray.wait([running])
    done = run_cli("stack", running.task_id().hex()[:10], check=False)
    assert done.returncode == 1
    assert "is CANCELLED, so it has no stack" in done.stderr


def test_timeline_writes_a_trace_and_prints_the_critical_path(tmp_path):
    step = obsray.remote(lambda seconds, *_: threading.Event().wait(seconds))
    side = step.options(name="side").remote(0)
    obsray.wait([side])
    obsray.get(step.options(name="join").remote(0, side, step.options(name="long").remote(0.5)))
    path = cli_json("timeline", "-o", tmp_path / "trace.json")
    assert [(row["label"], row["after"]) for row in path][-1] == ("join", "argument")
    assert (path[-2]["label"], path[-2]["ran_seconds"] >= 0.5) == ("long", True)
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert trace == obsray.timeline()
    slices = {record["name"]: record for record in trace if record["ph"] == "X"}
    assert slices["long"]["ts"] + slices["long"]["dur"] <= slices["join"]["ts"]
    assert "its argument" in run_cli("timeline", cwd=tmp_path).stdout


@obsray.remote(num_cpus=0)
class Peer:
    def ask(self, other, me):
        return obsray.get(other.ask_back.remote(me))

    def ask_back(self, other):
        return obsray.get(other.answer.remote())

    def ask_patiently(self, me):
        return obsray.get(me.answer.remote(), timeout=600)

    def answer(self):
        return 1


@obsray.remote(num_cpus=0)
class Looper:
    async def stop_the_loop(self, me):
        return obsray.get(me.rest.remote())

    async def yield_the_loop(self, me):
        return await me.rest.remote()

    async def rest(self):
        await asyncio.Event().wait()


def test_deadlocks_warn_the_driver_unprompted_and_waits_that_may_end_do_not(capfd):
    patient, polite = Peer.remote(), Looper.remote()
    may_end = [patient.ask_patiently.remote(patient), polite.yield_the_loop.remote(polite)]
    wait_until(lambda: all(obsray.why(each).reason == "DEPENDENCY" for each in may_end))
    one, other, rude = Peer.remote(), Peer.remote(), Looper.remote()
    stuck = [one.ask.remote(other, one), rude.stop_the_loop.remote(rude)]
    printed = []
    wait_until(lambda: printed.append(capfd.readouterr().err) or "".join(printed).count("DEADLOCK") == 2, 120)
    assert "waits for its actor, which is busy with Peer.ask" in "".join(printed)
    alarms = list(obsray.events.query(name="task.deadlocked"))
    assert sorted(sorted(each["label"] for each in alarm.attributes["cycle"]) for alarm in alarms) == [
        ["Looper.rest", "Looper.stop_the_loop"],
        ["Peer.answer", "Peer.ask", "Peer.ask_back"],
    ]
    assert [obsray.why(each).reason for each in stuck] == ["DEADLOCK", "DEADLOCK"]
