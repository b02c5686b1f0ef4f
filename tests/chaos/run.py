"""One run, in a process of its own: `python -m tests.chaos.run FOLDER SEED MINUTES`. It writes `result.json`."""

import collections
import faulthandler
import gc
import json
import os
import random
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path

import obsray
from obsray import exceptions
from tests.chaos import heads, invariants, other_drivers, soak, workloads
from tests.chaos.stage import Stage

_SOAK_FAULTS = (Stage.kill_workers, Stage.pause_process, Stage.kill_collector, Stage.drain_node)


class Player(threading.Thread):
    """Plays rounds of one workload. Once the faults are over, one more must succeed."""

    def __init__(self, kind, seed, scratch, rest, *more):
        super().__init__(name=kind.__name__, daemon=True)
        self.warm, self.calm = threading.Event(), threading.Event()
        self.outcomes = collections.Counter()
        self.complaint = self.workload = None
        self._make = lambda: kind(random.Random(f"{seed} {self.name}"), scratch, *more)
        self._rest = rest

    def run(self):
        try:
            workload = self.workload = self._make()
            workload.round()
            self.warm.set()
            while not self.calm.wait(self._rest):
                self._play(workload)
            deadline = time.monotonic() + workloads.PATIENCE
            while not self._play(workload):
                assert time.monotonic() < deadline, f"it still fails after the faults: {self.outcomes}"
                time.sleep(self._rest)
            workload.close()
        except Exception:
            self.complaint = f"{self.name}: {traceback.format_exc()}"
        finally:
            self.workload = None
            self.warm.set()

    def _play(self, workload):
        try:
            workload.round()
        except Exception as error:
            cause = error
            while isinstance(cause, exceptions.RayTaskError):
                cause = cause.cause
            if not isinstance(cause, workload.documented):
                raise
            self.outcomes[type(cause).__name__] += 1
            return False
        self.outcomes["right"] += 1
        return True


def make_faults(stage):
    for fault in stage.plan():
        time.sleep(stage.rng.uniform(0, 0.6))
        stage.make(fault)
    return []


def make_soak(stage, minutes, drivers):
    """The daemons that are measured must live, so only the last node comes and goes."""
    stage.spared_workers = {pid for driver in drivers.values() for pid in driver.workers.values()}
    gauges, end = soak.Gauges(stage, drivers), time.monotonic() + minutes * 60
    stage.spared = 2
    while time.monotonic() < end:
        stage.make(stage.rng.choice(_SOAK_FAULTS))
        for _ in range(5):
            time.sleep(min(1.0, minutes))
            gauges.sample()
    return list(gauges.report())


def run(folder, seed, minutes):
    home = Path(os.environ["OBSRAY_HOME"])
    stage = (heads.HeadsStage if heads.STATE in os.environ else Stage)(random.Random(seed), home)
    rest = 0.3 if minutes else stage.rest
    drivers = {"remote driver": Player(stage.remote_driver, seed, folder, rest, stage, "ray://")}
    if minutes:
        drivers["driver"] = Player(other_drivers.OtherDriver, seed + 1, folder, rest, stage, "")
    players = [*(Player(kind, seed, folder, rest) for kind in stage.kinds), *drivers.values()]
    complaints = []
    try:
        for player in players:
            player.start()
        for player in players:
            player.warm.wait(workloads.PATIENCE)
        if minutes:
            complaints += make_soak(stage, minutes, {name: each.workload for name, each in drivers.items()})
        else:
            complaints += make_faults(stage)
        stage.calm()
        for player in players:
            player.calm.set()
        deadline = time.monotonic() + workloads.PATIENCE + 10
        for player in players:
            player.join(max(0, deadline - time.monotonic()))
            complaints.append(f"{player.name} hangs" if player.is_alive() else player.complaint)
        if any(complaints):
            faulthandler.dump_traceback()
        else:
            gc.collect()
            complaints += invariants.of_the_idle_cluster(stage)
        stage.wait_for_daemons()
    except Exception:
        complaints.append(traceback.format_exc())
    stage.shut_down()
    try:
        for complaint in stage.verdict():
            complaints.append(complaint)
    except Exception:
        complaints.append(traceback.format_exc())
    if any(complaints) and home.is_mount():
        shutil.copytree(home, folder / "kept")
    return {
        "faults": stage.log,
        "rounds": sum((player.outcomes for player in players), collections.Counter()),
        "events": obsray.events.open_history().count_events(),
        "absences": stage.absences,
        "complaints": list(filter(None, complaints)),
    }


if __name__ == "__main__":
    result = run(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    Path(sys.argv[1], "result.json").write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # A workload that hangs must not hold up the report of it.
