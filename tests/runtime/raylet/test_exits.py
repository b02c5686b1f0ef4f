"""The raylet asks, and waits, where a worker or an actor ends normally."""

import threading

import pytest

import obsray
from obsray import exceptions
from obsray.util import placement_group
from obsray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import leaks
from tests.support.programs import cli_json, run_script
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until


@obsray.remote(num_cpus=1, resources={"device": 1})
class Lingering:
    def start(self, gate):
        threading.Thread(target=lambda: (gate.wait(), print("thread done"))).start()

    def leave(self):
        obsray.actor.exit_actor()


def test_an_actor_that_waits_for_its_thread_fails_calls_at_once_and_keeps_all_but_its_cpu(tmp_path):
    obsray.init(num_cpus=1, resources={"device": 1})
    gate, actor = Gate(tmp_path), Lingering.remote()
    obsray.get(actor.start.remote(gate))
    with pytest.raises(exceptions.RayActorError, match="exit_actor"):
        obsray.get(actor.leave.remote(), timeout=20)
    assert obsray.get(obsray.remote(lambda: 1).remote(), timeout=20) == 1
    (pid,) = gate.reached()
    assert not leaks.is_gone(pid)
    assert not obsray.available_resources().get("device")
    gate.open()
    wait_until(lambda: obsray.available_resources().get("device"))
    (death,) = [event for event in events("worker.dead") if event.attributes["pid"] == pid]
    assert (death.attributes["exit_code"], death.attributes.get("cut_off")) == (0, None)


def test_the_event_says_when_the_deadline_cut_an_actor_off(tmp_path, monkeypatch):
    monkeypatch.setenv("OBSRAY_EXIT_DEADLINE", "1s")
    obsray.init(num_cpus=1, resources={"device": 1})
    inside = PlacementGroupSchedulingStrategy(placement_group([{"CPU": 1, "device": 1}]))
    actor = Lingering.options(scheduling_strategy=inside).remote()
    obsray.get(actor.start.remote(Gate(tmp_path)))
    del actor
    (death,) = wait_until(lambda: [event for event in events("worker.dead") if "actor" in event.attributes])
    assert (death.reason, death.severity, death.attributes["cut_off"]) == ("OUT_OF_SCOPE", "warning", True)
    assert "OBSRAY_EXIT_DEADLINE" in death.message


def test_at_the_end_of_a_job_idle_processes_end_as_python_does_and_busy_ones_are_killed(tmp_path):
    done = run_script(
        """
        import atexit, sys, threading, time, obsray
        from pathlib import Path
        from obsray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        folder = Path(sys.argv[1])

        def leave_work(name):
            def write():
                threading.main_thread().join()
                time.sleep(0.3)
                (folder / name).touch()

            threading.Thread(target=write).start()
            atexit.register(print, name, "said goodbye")

        def spin(name):
            (folder / name).touch()
            time.sleep(600)

        @obsray.remote(num_cpus=1)
        class Actor:
            def call(self, function, name):
                function(name)

        obsray.init(num_cpus=4)
        inside = PlacementGroupSchedulingStrategy(obsray.util.placement_group([{"CPU": 1}]))
        idle, busy = Actor.options(scheduling_strategy=inside).remote(), Actor.remote()
        running = [busy.call.remote(spin, "busy-actor"), obsray.remote(spin).remote("busy-task")]
        while len(list(folder.glob("busy-*"))) < 2:
            time.sleep(0.01)
        obsray.get([idle.call.remote(leave_work, "actor"), obsray.remote(leave_work).remote("worker")])
        """,
        tmp_path,
        tmp_path,
    )
    for name in ("actor", "worker"):
        assert (tmp_path / name).exists()
        assert f"{name} said goodbye" in done.stdout
    deaths = cli_json("events", "--name", "worker.dead")
    assert {death["reason"] for death in deaths} == {"JOB_ENDED"}
    assert [death["attributes"].get("signal") for death in deaths].count("SIGKILL") == 2
