"""Good and bad deploys of a three-stage application under traffic, on real processes.

    python -m tests.serve.deploys [--seeds 0-49]

Even seeds kill only the controller, and then no request may fail. Odd seeds kill replicas too. No answer may
ever mix versions. Each seed takes some tens of seconds.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import json
import os
import random
import signal
import sys
import threading
import time

import httpx

import obsray
from obsray import serve
from tests.serve.helpers import dashboard
from tests.support.waiting import wait_until

NAMES = ("Front", "Middle", "Back")
APP = "staged"


class Stage:
    def __init__(self, code, following=None):
        if code == "broken":
            raise OSError("no weights")
        self.code, self.following = code, following

    def reconfigure(self, config):
        self.config = config
        if config == "broken":
            raise KeyError("scale")

    async def __call__(self, request=None):
        if self.code == "failing":
            raise ValueError("wrong shape")
        before = self.config
        await asyncio.sleep(0.005)
        rest = await self.following.remote() if self.following else []
        return [f"{self.code}/{before}" if before == self.config else "changed under a request", *rest]


def application(stages):
    app = None
    for name, (code, config, count) in reversed(list(zip(NAMES, stages, strict=True))):
        options = {
            "version": code,
            "user_config": config,
            "num_replicas": count,
            "max_constructor_retry_count": 3,
        }
        resources = {"num_cpus": 0, "resources": {"slot": 1}}
        made = serve.deployment(
            Stage, name, ray_actor_options=resources, graceful_shutdown_wait_loop_s=0.1, **options
        )
        app = made.bind(code, app)
    return app


def answer_of(stages):
    return tuple(f"{code}/{config}" for code, config, _ in stages)


class Traffic:
    """Requests over HTTP and through a handle, until the block ends."""

    def __init__(self, url, handle):
        self.answers, self.failures = collections.Counter(), []
        self._client = httpx.Client(trust_env=False, timeout=120)
        self._done, self._lock = threading.Event(), threading.Lock()
        ways = [lambda: json.loads(self._client.get(url).raise_for_status().text)] * 2
        ways.append(lambda: handle.remote().result(timeout_s=120))
        self._threads = [threading.Thread(target=self._repeat, args=(way,)) for way in ways]

    def _repeat(self, request):
        while not self._done.wait(0.02):
            try:
                answer = tuple(request())
                with self._lock:
                    self.answers[answer] += 1
            except httpx.HTTPStatusError as error:
                self.failures.append(f"HTTP {error.response.status_code}: {error.response.text[:500]}")
            except Exception as error:
                self.failures.append(repr(error)[:500])

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._client.close()


def kill_controller():
    alive = [e for e in obsray.events.query(name="actor.alive") if e.label.startswith("SERVE_CONTROLLER")]
    kill(alive[-1].attributes["pid"])


def kill_replica(randomness):
    found = dashboard("GET", "/api/serve/applications/").json().get("applications", {}).get(APP, {})
    replicas = [replica for each in found.get("deployments", {}).values() for replica in each["replicas"]]
    if pids := [replica["pid"] for replica in replicas if replica["state"] == "RUNNING"]:
        kill(randomness.choice(pids))


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def change(stages, randomness, number, fault):
    stages = [list(stage) for stage in stages]
    for stage in randomness.sample(stages, randomness.randint(2, 3)):
        stage[randomness.randrange(2)] = str(number)
    if fault is not None:
        stage = randomness.choice(stages)
        stage[fault == "config"] = "failing" if fault == "requests" else "broken"
    return stages


def run_seed(seed, slots, url, deploys=3):
    """The cluster has `slots` of the resource `slot`. Returns the numbers of answers and of failures."""
    randomness, violent = random.Random(seed), seed % 2
    began = time.time_ns()
    counts = randomness.choice([[1, 1, 1], [1, 2, 1], [2, 2, 2], [1, slots - 2, 1]])
    good = [["0", "0", count] for count in counts]
    handle, allowed = serve.run(application(good), name=APP), {answer_of(good)}
    with Traffic(url, handle) as traffic:
        for number in range(1, deploys + 1):
            has_room = sum(counts) + 3 <= slots
            faults = ["code", "config", *["requests"] * (has_room and violent)]
            fault = randomness.choice(faults) if number == 2 or randomness.random() < 0.2 else None
            stages = change(good, randomness, number, fault)
            allowed.add(answer_of(stages))
            blows = [
                kill_controller,
                *[functools.partial(kill_replica, random.Random(number + seed))] * violent,
            ]
            timers = [threading.Timer(randomness.uniform(0, 2), blow) for blow in blows]
            for timer in timers:
                timer.start()
            try:
                serve.run(
                    application(stages), name=APP, canary={"share": 0.3} if fault == "requests" else None
                )
            except RuntimeError as error:
                assert fault or violent, error
            else:
                assert not fault, f"a deploy with bad {fault} succeeded"
                good = stages
            for timer in timers:
                timer.join()
            assert wait_until(lambda: ask(handle)) == answer_of(good)
    serve.delete(APP)
    assert set(traffic.answers) <= allowed, f"answers mix versions: {set(traffic.answers) - allowed}"
    assert violent or not traffic.failures, (traffic.failures, causes(began))
    return traffic.answers.total(), len(traffic.failures)


def causes(since):
    """The body of a 500 says nothing. These are the errors that replicas saw. With none, it arose in the proxy."""
    obsray.events.flush()
    failed = obsray.events.query(name="replica.request_failed")
    return [f"{event.label}: {event.message}" for event in failed if event.time >= since]


def ask(handle):
    with contextlib.suppress(obsray.exceptions.RayError):  # Its replica may just have been killed.
        return tuple(handle.remote().result(timeout_s=120))


def endings_written_twice():
    endings = collections.Counter(
        event.entity_id
        for entity in ("application", "deployment", "replica")
        for event in obsray.events.query(name=f"{entity}.stopped")
    )
    return [entity_id for entity_id, count in endings.items() if count > 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0-49", help="FIRST-LAST")
    first, _, last = parser.parse_args().seeds.partition("-")
    obsray.init(num_cpus=1, resources={"slot": 6}, log_to_driver=False)
    serve.start(http_options={"port": 0})
    url, failed = next(iter(serve.proxy_urls().values())), 0
    for seed in range(int(first), int(last or first) + 1):
        began = time.monotonic()
        try:
            outcome = "{} answers, {} failed requests".format(*run_seed(seed, 6, url))
        except AssertionError as error:
            outcome, failed = f"FAILED: {error}", failed + 1
            serve.delete(APP)
        print(f"seed {seed}: {outcome} ({time.monotonic() - began:.0f} s)", flush=True)
    if twice := endings_written_twice():
        print(f"FAILED: these ended twice: {twice}")
    serve.shutdown()
    sys.exit(bool(failed or twice))


if __name__ == "__main__":
    main()
