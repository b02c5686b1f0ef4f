"""Workloads whose driver is a process of its own. As a program, this is that driver: it plays a round for each line."""

import asyncio
import json
import os
import random
import subprocess
import sys
import traceback

import obsray
from obsray import exceptions
from obsray.base import system
from tests.chaos import workloads


class OtherDriver(workloads.Workload):
    def __init__(self, rng, scratch, stage, scheme):
        super().__init__(rng, scratch)
        self._stage, self._scheme = stage, scheme
        self.process = None
        self.workers = {}
        """The process id of each actor that it keeps, by the actor's class."""

    def round(self):
        if self.process is None:
            address, token = self._stage.access()
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, self._scheme + address, str(self.rng.getrandbits(30))],
                env=os.environ | {"OBSRAY_TOKEN": token},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        print(file=self.process.stdin, flush=True)
        outcome = json.loads(self.process.stdout.readline())
        if outcome.get("lost"):
            self.close()
            raise getattr(exceptions, outcome["lost"])(outcome["error"])
        assert "error" not in outcome, outcome["error"]
        self.workers = outcome

    def close(self):
        process, self.process = self.process, None
        process.communicate(timeout=workloads.PATIENCE)
        assert process.returncode == 0, f"the driver exited with {process.returncode}"


class DriverOfALosableHead(OtherDriver):
    """A remote driver's job ends with the head, or the raylet, that its proxy runs on. Another driver follows."""

    documented = (exceptions.ConnectionLostError, exceptions.LocalRayletDiedError)


@obsray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Adder:
    def call(self, salt, value):
        return os.getpid(), workloads.mix(salt, 4, obsray.get(obsray.put(value)))


@obsray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class AsyncAdder:
    async def call(self, salt, value):
        await asyncio.sleep(0)
        return os.getpid(), workloads.mix(salt, 4, value)


def play(address, rng):
    try:
        obsray.init(address, log_to_driver=False)
    except ConnectionError as error:  # The head, or its raylet, was lost while this driver joined.
        raise exceptions.ConnectionLostError(str(error)) from error
    graphs, on_the_head = workloads.Graphs(rng, None), {"obsray.io/head": "true"}
    actors = {
        "actor": Adder.options(label_selector=on_the_head).remote(),
        "async actor": AsyncAdder.options(label_selector=on_the_head).remote(),
    }
    while True:
        graphs.round()
        pids = {}
        for name, actor in actors.items():
            salt = rng.getrandbits(30)
            values = [workloads.mix(salt, size) for size in [4] * 20 + [200_000]]
            answers = workloads.get([actor.call.remote(salt, value) for value in values])
            assert [each for _, each in answers] == [workloads.mix(salt, 4, each) for each in values]
            pids[name] = answers[-1][0]
        system.give_back_freed_memory()  # Or a soak would measure the largest round's values, which glibc keeps.
        yield pids


def main():
    rounds = play(sys.argv[1], random.Random(sys.argv[2]))
    for _ in sys.stdin:
        try:
            outcome = next(rounds)
        except Exception as error:
            outcome = {
                "error": traceback.format_exc(),
                "lost": isinstance(error, DriverOfALosableHead.documented) and type(error).__name__,
            }
        print(json.dumps(outcome), flush=True)
    obsray.shutdown()


if __name__ == "__main__":
    main()
