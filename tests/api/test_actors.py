import asyncio
import os
import signal
import subprocess
import threading

import pytest

import obsray
from obsray import exceptions
from obsray.util import ActorPool
from obsray.util.queue import Empty, Full, Queue
from tests.support.leaks import is_gone
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@obsray.remote
class Log:
    def __init__(self, *items):
        self.items = list(items)

    def add(self, item):
        self.items.append(item)
        return list(self.items) if len(self.items) < 10 else None

    def read(self):
        return self.items

    def call(self, function, *args):
        return function(*args)

    @obsray.method(num_returns=2)
    def pair(self):
        return 1, 2


@obsray.remote
def held(gate, value=None):
    gate.wait()
    return value


def life(actor):
    return [
        (e.name, e.reason) for e in events("actor.*") if e.entity_id == actor and e.name != "actor.waiting"
    ]


def test_calls_keep_their_order_even_behind_a_late_argument(tmp_path):
    gate, log = Gate(tmp_path), Log.remote()
    log.add.remote(held.remote(gate, 0))
    for number in range(1, 500):
        log.add.remote(number)
    gate.open()
    assert obsray.get(log.read.remote()) == list(range(500))
    assert obsray.get(log.pair.remote()) == [1, 2]


def test_cancelling_a_call_that_waits_for_its_argument_lets_the_next_ones_run():
    never = held.options(resources={"absent": 1}).remote(None)
    log = Log.remote()
    first, second, third = log.add.remote(never), log.add.remote("b"), log.add.remote("c")
    obsray.cancel(first)
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(first, timeout=0)
    assert obsray.get([second, third]) == [["b"], ["b", "c"]]
    obsray.cancel(never)


def test_cancelling_a_call_that_is_queued_at_a_busy_actor(tmp_path):
    gate, log = Gate(tmp_path), Log.remote()
    busy, queued = log.call.remote(gate.wait), log.add.remote("never")
    gate.reached()
    obsray.cancel(queued)
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(queued)
    with pytest.raises(ValueError, match="force"):
        obsray.cancel(busy, force=True)
    gate.open()
    assert obsray.get(log.read.remote()) == []


def test_a_constructor_waits_for_its_arguments_and_fails_with_them(tmp_path):
    gate = Gate(tmp_path)
    log = Log.remote(held.remote(gate, "late"), obsray.put(bytes(200_000)))
    gate.open()
    assert obsray.get(log.read.remote()) == ["late", bytes(200_000)]
    with pytest.raises(exceptions.ActorDiedError, match="ZeroDivisionError"):
        obsray.get(Log.remote(obsray.remote(lambda: 1 / 0).remote()).read.remote())


def test_a_constructor_that_raises_is_not_restarted():
    @obsray.remote(max_restarts=3)
    class Broken:
        def __init__(self):
            raise KeyError("no config")

    broken = Broken.remote()
    with pytest.raises(exceptions.ActorDiedError, match="no config") as caught:
        obsray.get(broken.__ray_ready__.remote())
    assert isinstance(caught.value.cause.cause, KeyError)
    assert life(broken._actor_id.hex()) == [("actor.pending", None), ("actor.dead", "EXCEPTION")]


def test_async_calls_interleave_and_can_be_cancelled():
    @obsray.remote
    class Meeting:
        def __init__(self):
            self.arrived = asyncio.Barrier(3)
            self.loop = asyncio.get_running_loop()

        async def meet(self, refs):
            await self.arrived.wait()
            return await refs[0]

        async def forever(self):
            await asyncio.Event().wait()

        async def count(self, limit):
            for number in range(limit):
                yield number

    meeting = Meeting.remote()
    forever = meeting.forever.remote()
    assert obsray.get([meeting.meet.remote([obsray.put(n)]) for n in range(3)]) == [0, 1, 2]
    obsray.cancel(forever)
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(forever)

    async def collect():
        return [
            await ref async for ref in meeting.count.options(_generator_backpressure_num_objects=1).remote(4)
        ]

    assert asyncio.run(collect()) == [0, 1, 2, 3]


def test_threaded_calls_run_together():
    @obsray.remote(max_concurrency=3)
    class Meeting:
        def __init__(self):
            self.arrived = threading.Barrier(3)

        def meet(self):
            return self.arrived.wait(), obsray.get_runtime_context().get_task_id()

    meeting = Meeting.remote()
    refs = [meeting.meet.remote() for _ in range(3)]
    places, task_ids = zip(*obsray.get(refs), strict=True)
    assert sorted(places) == [0, 1, 2]
    assert list(task_ids) == [ref.task_id().hex() for ref in refs]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_concurrency_group_answers_while_the_default_one_is_blocked(tmp_path, asynchronous):
    class Service:
        def work(self, gate):
            gate.wait()

        @obsray.method(concurrency_group="health")
        def check(self):
            return "well"

    class AsyncService(Service):
        async def other(self):
            pass

    gate = Gate(tmp_path)
    service = obsray.remote(concurrency_groups={"health": 1})(
        AsyncService if asynchronous else Service
    ).remote()
    work = service.work.remote(gate)
    gate.reached()
    assert obsray.get(service.check.remote()) == "well"
    gate.open()
    obsray.get(work)


def test_names():
    log = Log.options(name="log").remote("first")
    assert obsray.get_actor("log") == log
    assert Log.options(name="log", get_if_exists=True).remote("second") == log
    assert obsray.util.list_named_actors() == ["log"]
    with pytest.raises(ValueError, match="already taken"):
        Log.options(name="log").remote()
    with pytest.raises(ValueError, match="Failed to look up"):
        obsray.get_actor("log", namespace="elsewhere")
    obsray.kill(log)
    assert obsray.get(Log.options(name="log").remote("third").read.remote()) == ["third"]


def test_an_actor_lives_while_any_process_has_its_handle(tmp_path):
    @obsray.remote
    class Keeper:
        def keep(self, handle):
            self.handle = handle

        def use(self):
            return obsray.get(self.handle.call.remote(os.getpid))

    @obsray.remote
    class Tidy(Log.__ray_actor_class__):
        def __ray_shutdown__(self):
            (tmp_path / "tidied").touch()

    tidy, keeper = Tidy.remote(), Keeper.remote()
    actor_id = tidy._actor_id.hex()
    obsray.get(keeper.keep.remote(tidy))
    del tidy
    obsray.available_resources()
    pid = obsray.get(keeper.use.remote())
    obsray.get(keeper.keep.remote(None))
    wait_until(lambda: is_gone(pid))
    assert life(actor_id)[-1] == ("actor.dead", "OUT_OF_SCOPE")
    assert (tmp_path / "tidied").exists()


def test_an_actor_dies_with_its_owner_unless_it_is_detached():
    parent = Log.remote()
    child = obsray.get(parent.call.remote(lambda: Log.options(max_restarts=-1).remote()))
    detached = obsray.get(parent.call.remote(lambda: Log.options(name="d", lifetime="detached").remote()))
    obsray.get([child.read.remote(), detached.read.remote()])
    obsray.kill(parent)
    wait_until(lambda: life(child._actor_id.hex())[-1] == ("actor.dead", "OWNER_DIED"))
    assert obsray.get(detached.read.remote()) == []
    obsray.kill(detached)


def test_exit_actor_is_final():
    log = Log.options(max_restarts=2).remote()
    with pytest.raises(exceptions.ActorDiedError, match="exit_actor"):
        obsray.get(log.call.remote(obsray.actor.exit_actor))
    with pytest.raises(exceptions.ActorDiedError):
        obsray.get(log.read.remote())


def test_restarts_and_retries(tmp_path):
    def crash_once(gate):
        gate.arrive()
        return len(gate.arrivals()) > 1 or os._exit(1)

    log = Log.options(max_restarts=2).remote("built")
    obsray.get(log.add.remote("lost"))
    with pytest.raises(exceptions.ActorUnavailableError):
        obsray.get(log.call.remote(os._exit, 1))
    retried = log.call.options(max_task_retries=1).remote(crash_once, Gate(tmp_path))
    behind = [log.add.options(max_task_retries=1).remote(number) for number in (1, 2)]
    assert obsray.get([retried, *behind]) == [True, ["built", 1], ["built", 1, 2]]
    assert obsray.get(log.call.remote(lambda: obsray.get_runtime_context().was_current_actor_reconstructed))
    with pytest.raises(exceptions.ActorDiedError, match="exited with code 7"):
        obsray.get(log.call.remote(os._exit, 7))
    assert [name for name, _ in life(log._actor_id.hex())].count("actor.restarting") == 2


def test_kill_may_allow_a_restart():
    log = Log.options(max_restarts=1).remote()
    before = obsray.get(log.call.remote(os.getpid))
    obsray.kill(log, no_restart=False)
    assert obsray.get(log.call.remote(os.getpid)) != before
    obsray.kill(log)
    with pytest.raises(exceptions.ActorDiedError, match="KILLED"):
        obsray.get(log.read.remote())


def test_every_cpu_comes_back_from_actors_that_are_killed_at_once():
    for _ in range(50):
        obsray.kill(Log.options(num_cpus=1).remote())
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


def test_a_killed_actor_takes_its_child_process_along():
    log = Log.remote()
    pid, child = obsray.get(log.call.remote(lambda: (os.getpid(), subprocess.Popen(["sleep", "600"]).pid)))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(child))


def test_max_pending_calls(tmp_path):
    gate, log = Gate(tmp_path), Log.options(max_pending_calls=2).remote()
    refs = [log.call.remote(gate.wait), log.read.remote()]
    with pytest.raises(exceptions.PendingCallsLimitExceeded):
        log.read.remote()
    gate.open()
    obsray.get(refs)
    assert obsray.get(log.read.remote()) == []


def test_actor_pool():
    pool = ActorPool([Log.remote(), Log.remote()])

    def double(actor, value):
        return actor.call.remote(lambda: value * 2)

    assert list(pool.map(double, range(7))) == [0, 2, 4, 6, 8, 10, 12]
    assert sorted(pool.map_unordered(double, range(3))) == [0, 2, 4]
    assert not pool.has_next()
    idle = pool.pop_idle()
    pool.push(idle)
    with pytest.raises(ValueError, match="already"):
        pool.push(idle)


def test_queue():
    queue = Queue(maxsize=2)
    with pytest.raises(Empty):
        queue.get(timeout=0.01)
    queue.put_nowait_batch([1, None])
    assert queue.full()
    with pytest.raises(Full):
        queue.put_nowait(3)
    producer = obsray.remote(lambda shared: shared.put(3)).remote(queue)
    assert [queue.get(), queue.get_nowait(), queue.get()] == [1, None, 3]
    obsray.get(producer)
    assert len(queue) == 0
    queue.shutdown()
