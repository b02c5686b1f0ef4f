"""Work whose answers are known. Each kind runs rounds on a thread of its own while faults are made.

A round raises `AssertionError` for a wrong answer. It may end with an error in its kind's `documented`; any
other error is a fault of obsray's.
"""

import collections
import http.client
import itertools
import os
import random
import threading
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import numpy as np

import obsray
from obsray import data, exceptions, serve
from obsray.data.exceptions import ExecutionError
from obsray.experimental import internal_kv
from obsray.job_submission import JobSubmissionClient
from obsray.util import placement_group, remove_placement_group
from obsray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.waiting import wait_until

PATIENCE = 90
"""Seconds after which a wait is called a hang."""
_STORED = 200_000
_LOST_WORK = (exceptions.WorkerCrashedError, exceptions.NodeDiedError)


def mix(salt, size, *inputs):
    """Bytes that depend on every byte of the inputs."""
    for each in inputs:
        salt = zlib.crc32(each, salt)
    return salt.to_bytes(4) * (size // 4)


def get(refs):
    return obsray.get(refs, timeout=PATIENCE)


@obsray.remote(max_retries=-1, num_cpus=0.5)
def vertex(salt, size, *inputs):
    time.sleep(salt % 4 / 100)
    return mix(salt, size, *inputs)


@obsray.remote(max_retries=-1, num_cpus=0.5)
def parent(salt, size, *inputs):
    child = vertex.options(scheduling_strategy="SPREAD")
    return mix(salt, size, *obsray.get([child.remote(part, _STORED, *inputs) for part in range(2)]))


@obsray.remote(max_retries=-1, num_cpus=0.5, scheduling_strategy="SPREAD")
def stream(salt, count):
    for index in range(count):
        time.sleep(0.02)
        yield mix(salt + index, _STORED if index % 2 else 4)


class Workload:
    documented = ()

    def __init__(self, rng: random.Random, scratch: Path):
        self.rng, self.scratch = rng, scratch

    def round(self):
        raise NotImplementedError

    def close(self):
        pass


class Graphs(Workload):
    """Random graphs with stored values, nested tasks and a stream. With unlimited retries, none may fail."""

    def round(self):
        rng, values = self.rng, [mix(self.rng.getrandbits(30), _STORED)]
        refs = [obsray.put(values[0])]
        for _ in range(12):
            salt, size = rng.getrandbits(30), rng.choice([4, _STORED, 12 * _STORED])
            chosen = rng.sample(range(len(refs)), min(len(refs), rng.randint(1, 3)))
            inputs, function = [values[index] for index in chosen], vertex
            if rng.random() < 0.15:
                inputs, function = [mix(part, _STORED, *inputs) for part in range(2)], parent
            elif rng.random() < 0.5:
                function = vertex.options(scheduling_strategy="SPREAD")
            refs.append(function.remote(salt, size, *(refs[index] for index in chosen)))
            values.append(mix(salt, size, *inputs))
        items = [get(item) for item in stream.remote(salt, 4)]
        assert items == [mix(salt + index, _STORED if index % 2 else 4) for index in range(4)], (
            "a wrong stream"
        )
        assert get(refs) == values, "a wrong value in a graph"


@obsray.remote(max_retries=-1, num_cpus=0.5, scheduling_strategy="SPREAD")
def roll(size):
    return os.urandom(size)


@obsray.remote(max_retries=-1, num_cpus=0.5, scheduling_strategy="SPREAD")
def rolls():
    for size in (4, _STORED, 4):
        time.sleep(0.02)
        yield os.urandom(size)


class Dice(Workload):
    """Tasks that give another value on each attempt. All who read one, in this round or the next two, must agree."""

    documented = (exceptions.ObjectReconstructionFailedError,)

    def __init__(self, *args):
        super().__init__(*args)
        self._seen = collections.deque(maxlen=15)

    def round(self):
        try:
            for ref in itertools.chain((roll.remote(size) for size in (4, _STORED)), rolls.remote()):
                self._seen.append((ref, self._read(ref)))
            for ref, first in self._seen:
                assert self._read(ref) == first, "a value that had been read has changed"
        except Exception:
            self._seen.clear()
            raise

    def _read(self, ref):
        if self.rng.random() < 0.2:
            return mix(0, 4, get(ref))
        return get(vertex.options(scheduling_strategy="SPREAD").remote(0, 4, ref))

    def close(self):
        self._seen.clear()


@obsray.remote(num_cpus=0.5)
def leave_mark(path, number):
    with open(path, "a") as file:
        file.write(f"{number}\n")
    return number


class Effects(Workload):
    """Quick tasks with a side effect, which travel in batches. None may run more often than its retries allow."""

    documented = _LOST_WORK

    def __init__(self, *args):
        super().__init__(*args)
        self._allowed = []
        self._marks = self.scratch / "marks"

    def round(self):
        retries, first = self.rng.randint(0, 1), len(self._allowed)
        self._allowed += [retries + 1] * 60
        function = leave_mark.options(max_retries=retries)
        refs = [function.remote(str(self._marks), first + index) for index in range(60)]
        obsray.wait(refs, num_returns=len(refs), timeout=PATIENCE)
        assert obsray.get(refs, timeout=0) == list(range(first, first + 60)), "a wrong result"

    def close(self):
        preempted = collections.Counter(
            event.entity_id
            for event in obsray.events.query(name="task.failed")
            if event.reason == "PREEMPTED"
        )
        runs = collections.Counter(map(int, self._marks.read_text().split()))
        for number, count in runs.items():
            free = max(preempted.values(), default=0) if self._allowed[number] > 1 else 0
            assert count <= self._allowed[number] + free, f"task {number} ran {count} times"


@obsray.remote(num_cpus=0.25, scheduling_strategy="SPREAD")
class Counter:
    def __init__(self):
        self.life, self.calls = os.urandom(4), itertools.count()

    def call(self, salt, *inputs):
        time.sleep(0.005)
        return self.life, next(self.calls), mix(salt, 4, *inputs)


class LastingActors(Workload):
    """Actors that restart and retry without limit: one found by name, one in a placement group. None may fail."""

    def __init__(self, *args):
        super().__init__(*args)
        lasting = {"max_restarts": -1, "max_task_retries": -1}
        self._group = placement_group([{"CPU": 0.25}] * 2, "SPREAD")
        inside = PlacementGroupSchedulingStrategy(self._group, 1)
        self._actors = [
            Counter.options(name="lasting", **lasting).remote(),
            Counter.options(scheduling_strategy=inside, **lasting).remote(),
        ]

    def round(self):
        for actor in (obsray.get_actor("lasting"), self._actors[1]):
            call_in_order(actor, self.rng)

    def close(self):
        self._actors.clear()
        remove_placement_group(self._group)


class PassingActors(Workload):
    """An actor for each round, which dies with its process."""

    documented = (exceptions.ActorDiedError, exceptions.ActorUnavailableError)

    def round(self):
        call_in_order(Counter.remote(), self.rng)


def call_in_order(actor, rng):
    salts = [rng.getrandbits(30) for _ in range(10)]
    argument, value = vertex.remote(salts[0], _STORED), mix(salts[0], _STORED)
    answers = get([actor.call.remote(salt, argument) for salt in salts])
    assert [answer for _, _, answer in answers] == [mix(salt, 4, value) for salt in salts], "a wrong answer"
    for before, after in itertools.pairwise(answers):
        assert before[0] != after[0] or before[1] < after[1], "calls ran out of order"


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0.1}, graceful_shutdown_wait_loop_s=0.1)
class Square:
    def square(self, number):
        time.sleep(0.01)
        return number * number

    def __call__(self, request):
        return str(self.square(int(request.query_params["n"])))


class ReplicaLost(Exception):
    """Status 500, or a proxy that is being replaced."""


@serve.deployment(
    ray_actor_options={"num_cpus": 0.1}, graceful_shutdown_wait_loop_s=0.1, max_constructor_retry_count=3
)
class Stamp:
    def __init__(self, version, following=None):
        if version is None:
            raise OSError("no weights")
        self._version, self._following = version, following

    async def __call__(self):
        return [self._version, *(await self._following.remote() if self._following else [])]


class DeployFailed(Exception):
    """The replicas of a good version were killed too often as they started."""


class Rollouts:
    """Good and bad versions of an application of two stages, deployed under requests. No answer may mix two."""

    def __init__(self, rng):
        self._rng, self._numbers, self._good = rng, itertools.count(1), [0]
        self._handle = self._deploy(0, 0)

    def _deploy(self, front, back):
        stages = Stamp.options(name="Front").bind(front, Stamp.options(name="Back").bind(back))
        return serve.run(stages, name="stamps", route_prefix=None)

    def roll(self):
        version, bad, answers = next(self._numbers), self._rng.random() < 0.3, []
        done = threading.Event()
        asker = threading.Thread(target=self._ask_until, args=(done, answers), daemon=True)
        asker.start()
        try:
            self._deploy(None if bad else version, version)
        except RuntimeError as error:
            if not bad:
                raise DeployFailed from error
        else:
            assert not bad, "a bad version was deployed"
            self._good.append(version)
        finally:
            done.set()
            asker.join()
            allowed = [[each, each] for each in (*self._good[-2:], *[version] * (not bad))]
            wrong = [answer for answer in answers if answer not in allowed]
            assert not wrong, f"during the deploy of version {version}, requests got {wrong[:3]}"
        assert self._ask() == [self._good[-1]] * 2, "another version serves than the last good one"

    def _ask(self):
        return self._handle.remote().result(timeout_s=PATIENCE)

    def _ask_until(self, done, answers):
        while not done.wait(0.05):
            try:
                answers.append(self._ask())
            except exceptions.RayActorError:
                pass
            except Exception as error:
                answers.append(error)


class Traffic(Workload):
    """Requests by handle and over HTTP, and rollouts. A request fails if its replica or proxy dies under it."""

    documented = (exceptions.RayActorError, ReplicaLost, DeployFailed)
    location = "HeadOnly"

    def __init__(self, *args):
        super().__init__(*args)
        serve.start(http_options={"port": 0, "location": self.location})
        self._handle = serve.run(Square.bind())
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._rollouts = Rollouts(self.rng)

    def round(self):
        numbers = [self.rng.getrandbits(20) for _ in range(8)]
        responses = [self._handle.square.remote(number) for number in numbers]
        squares = [response.result(timeout_s=PATIENCE) for response in responses]
        assert squares == [number**2 for number in numbers], "a wrong response"
        url = self._url()
        if url is None:
            raise ReplicaLost
        for number in numbers:
            assert self._fetch(f"{url}/?n={number}") == number**2, "a wrong response over HTTP"
        if self.rng.random() < 0.3:
            self._rollouts.roll()

    def close(self):
        serve.shutdown()

    def _url(self):
        return next(iter(serve.proxy_urls().values()), None)

    def _fetch(self, url):
        try:
            with self._opener.open(url, timeout=PATIENCE) as response:
                return int(response.read())
        except urllib.error.HTTPError as error:
            raise ReplicaLost if error.code == 500 else error from None
        except (ConnectionError, http.client.IncompleteRead):
            raise ReplicaLost from None
        except urllib.error.URLError as error:
            raise ReplicaLost if isinstance(error.reason, ConnectionError) else error from None


class Pipeline(Workload):
    """A map and a shuffle. Data tries a task four times, and rebuilding a lost block spends one of them."""

    documented = (*_LOST_WORK, exceptions.ObjectReconstructionFailedError)

    def round(self):
        rows, factor = 60_000, self.rng.randint(2, 1000)
        scaled = data.range(rows, override_num_blocks=3).map_batches(
            lambda batch: {"value": batch["id"] * factor}, num_cpus=0.5
        )
        batches = scaled.sort("value", descending=True).iter_batches(batch_size=None)
        found = [value for batch in batches for value in batch["value"].tolist()]
        assert found == list(range((rows - 1) * factor, -1, -factor)), "wrong rows"


def shuffle_rows(batch):
    for ids in np.array_split(np.random.default_rng().permutation(batch["id"]), 3):
        yield {"id": ids}


class UnrepeatablePipeline(Workload):
    """Each attempt of a task gives its rows in another order. Each row comes once, or the dataset fails."""

    documented = (*Pipeline.documented, ExecutionError)

    def round(self):
        rows = 120_000
        mixed = data.range(rows, override_num_blocks=2).map_batches(shuffle_rows, num_cpus=0.5)
        mixed.context.target_max_block_size = 150_000
        found = np.concatenate([batch["id"] for batch in mixed.iter_batches(batch_size=None)])
        assert np.array_equal(np.sort(found), np.arange(rows)), "rows are missing or repeated"


KINDS = (Graphs, Dice, Effects, LastingActors, PassingActors, Traffic, Pipeline, UnrepeatablePipeline)


class TrafficBesideTheDriver(Traffic):
    """To the proxy of the driver's node, without a word to the controller unless that proxy is lost."""

    location = "EveryNode"
    _known = None

    def round(self):
        try:
            super().round()
        except ReplicaLost:
            self._known = None
            raise

    def _url(self):
        self._known = self._known or serve.proxy_urls().get(obsray.get_runtime_context().get_node_id())
        return self._known


class StoredValues(Workload):
    """Whatever a head has said that it stored, every later head has."""

    def __init__(self, *args):
        super().__init__(*args)
        self._keys = []

    def round(self):
        for _ in range(5):
            key = b"%d" % len(self._keys)
            internal_kv._internal_kv_put(key, mix(len(self._keys), 64), namespace="values")
            self._keys.append(key)
        assert sorted(internal_kv._internal_kv_list(b"", namespace="values")) == sorted(self._keys), (
            "lost keys"
        )

    def close(self):
        for number, key in enumerate(self._keys):
            assert internal_kv._internal_kv_get(key, namespace="values") == mix(number, 64), "a wrong value"


class JobLost(Exception):
    """It ran on a head, or in an actor, that died."""


class SubmittedJobs(Workload):
    """Commands on the head and in actors. None runs twice or is forgotten, and one that succeeded ran to its end."""

    documented = (JobLost,)

    def __init__(self, *args):
        super().__init__(*args)
        self._client, self._statuses = JobSubmissionClient(), {}

    def round(self):
        marks = self.scratch / f"job-{len(self._statuses)}"
        job = self._client.submit_job(
            entrypoint=f"echo began | tee -a {marks}; sleep {self.rng.choice([0, 1, 2])}; echo ended | tee -a {marks}",
            entrypoint_num_cpus=self.rng.choice([None, 0.1]),
        )
        wait_until(lambda: self._client.get_job_status(job).is_terminal(), PATIENCE, f"job {job} to end")
        details = self._client.get_job_info(job)
        self._statuses[job] = details.status, marks
        if details.error_type == "JOB_SUPERVISOR_ACTOR_DIED":
            raise JobLost
        assert details.status == "SUCCEEDED", details
        assert self._client.get_job_logs(job) == marks.read_text() == "began\nended\n", "wrong output"

    def close(self):
        listed = {each.submission_id: each.status for each in self._client.list_jobs() if each.submission_id}
        assert listed == {job: status for job, (status, _) in self._statuses.items()}, "jobs have changed"
        for job, (_, marks) in self._statuses.items():
            assert not marks.exists() or marks.read_text().count("began") == 1, f"job {job} ran twice"


KINDS_FOR_HEADS = (
    *(TrafficBesideTheDriver if kind is Traffic else kind for kind in KINDS),
    StoredValues,
    SubmittedJobs,
)
