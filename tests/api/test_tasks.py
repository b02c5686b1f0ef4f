import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import obsray
from obsray import exceptions
from tests.support.runtime import Gate, events, events_of
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2, num_gpus=2, resources={"disk": 1}):
        yield


@obsray.remote
def echo(value=None):
    return value


@obsray.remote
def held(gate, value=None):
    gate.wait()
    return value


def test_references_are_resolved_as_arguments_and_left_alone_inside_values():
    @obsray.remote
    def look(direct, nested, *, keyword):
        return direct, type(nested[0]).__name__, obsray.get(nested[0]), keyword

    ref = echo.remote(7)
    assert obsray.get(look.remote(ref, [ref], keyword=obsray.put(8))) == (7, "ObjectRef", 7, 8)


def test_several_returns():
    first, second = echo.options(num_returns=2).remote((1, 2))
    assert obsray.get([first, second]) == [1, 2]
    assert echo.options(num_returns=0).remote() is None
    with pytest.raises(ValueError, match="returned 3 objects, but num_returns=2"):
        obsray.get(echo.options(num_returns=2).remote((1, 2, 3)))


def test_tasks_nest_deeper_than_there_are_cpus():
    @obsray.remote
    def fibonacci(n):
        return n if n < 2 else sum(obsray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert obsray.get(fibonacci.remote(7)) == 13


def test_a_long_chain_finishes_and_a_failure_runs_down_one(tmp_path):
    @obsray.remote
    def add_one(value):
        return value + 1

    gate = Gate(tmp_path)
    good, bad = held.remote(gate, 0), held.remote(gate, "text")
    for _ in range(1500):
        good, bad = add_one.remote(good), add_one.remote(bad)
    gate.open()
    assert obsray.get(good) == 1500
    with pytest.raises(TypeError, match="can only concatenate"):
        obsray.get(bad)
    assert events_of(bad, "task.failed")[0].reason == "DEPENDENCY_FAILED"


def test_an_exception_is_raised_as_its_own_class_with_the_remote_traceback():
    class Refusal(KeyError):
        code = None

    @obsray.remote
    def refuse():
        error = Refusal("no")
        error.code = 41
        raise error

    ref = refuse.remote()
    with pytest.raises(Refusal) as caught:
        obsray.get(ref)
    assert isinstance(caught.value, exceptions.RayTaskError)
    assert (caught.value.code, caught.value.args, type(caught.value.cause)) == (41, ("no",), Refusal)
    assert f'File "{__file__}"' in str(caught.value)
    assert "raise error" in str(caught.value)
    (failed,) = events_of(ref, "task.failed")
    assert (failed.reason, failed.attributes["will_retry"]) == ("EXCEPTION", False)
    dependent = echo.remote(ref)
    with pytest.raises(Refusal):
        obsray.get(dependent)
    assert events_of(dependent, "task.failed")[0].caused_by == failed.id


@pytest.mark.parametrize(
    "make",
    [
        lambda: OSError(2, "gone", "f\udcff"),
        lambda: ExceptionGroup("both", [ValueError(1)]),
        lambda: b"\xff".decode(),
    ],
)
def test_unusual_built_in_exceptions_keep_their_class(make):
    def fail():
        raise make()

    with pytest.raises((OSError, ExceptionGroup, UnicodeDecodeError)) as local:
        fail()
    with pytest.raises(type(local.value)):
        obsray.get(obsray.remote(fail).remote())


def test_an_exception_that_cannot_be_pickled_keeps_its_text():
    @obsray.remote
    def fail():
        raise ValueError("the real story", threading.Lock())

    with pytest.raises(exceptions.UnserializableException, match="the real story"):
        obsray.get(fail.remote())


def test_retries(tmp_path):
    @obsray.remote
    def flaky(gate, action):
        gate.arrive()
        return len(gate.arrivals()) if len(gate.arrivals()) > 2 else action()

    def crash():
        os._exit(1)

    def divide():
        return 1 / 0

    assert obsray.get(flaky.remote(Gate(tmp_path, "a"), crash)) == 3
    assert (
        obsray.get(flaky.options(retry_exceptions=[ArithmeticError]).remote(Gate(tmp_path, "b"), divide)) == 3
    )
    for name, options in (("c", {}), ("d", {"retry_exceptions": [KeyError]})):
        with pytest.raises(ZeroDivisionError):
            obsray.get(flaky.options(**options).remote(Gate(tmp_path, name), divide))
        assert len(Gate(tmp_path, name).arrivals()) == 1
    ref = flaky.options(max_retries=1).remote(Gate(tmp_path, "e"), crash)
    with pytest.raises(exceptions.WorkerCrashedError, match="exited with code 1"):
        obsray.get(ref)
    assert [event.attributes["will_retry"] for event in events_of(ref, "task.failed")] == [True, False]


def test_max_calls_replaces_the_worker():
    pid = obsray.remote(max_calls=2)(lambda: os.getpid())
    pids = obsray.get([pid.remote() for _ in range(8)])
    assert max(pids.count(each) for each in pids) <= 2


def test_a_worker_that_has_run_max_calls_stays_for_what_it_owns():
    @obsray.remote(max_calls=1)
    def make():
        return [obsray.put("kept")]

    (inner,) = obsray.get(make.remote())
    obsray.get([make.remote() for _ in range(3)])
    assert obsray.get(inner) == "kept"


def test_gpus_are_assigned_whole_or_shared(tmp_path):
    @obsray.remote(num_cpus=0)
    def devices(gate):
        gate.wait()
        return os.environ["CUDA_VISIBLE_DEVICES"], obsray.get_gpu_ids()

    gate = Gate(tmp_path)
    refs = [devices.options(num_gpus=amount).remote(gate) for amount in (0.5, 0.5, 1)]
    gate.reached(3)
    gate.open()
    half, other_half, whole = obsray.get(refs)
    assert half == other_half
    assert sorted([half, whole]) == [("0", [0]), ("1", [1])]


def test_resources_limit_what_runs_at_once(tmp_path):
    gate = Gate(tmp_path)
    refs = [held.options(num_cpus=0.25, resources={"disk": 0.5}).remote(gate) for _ in range(3)]
    gate.reached(2)
    waiting = wait_until(
        lambda: [e for e in events("queue.waiting") if "disk" in e.attributes.get("resources", ())]
    )
    assert waiting[-1].reason in ("RESOURCES_BUSY", "WORKER_STARTING")
    assert len(gate.arrivals()) == 2
    assert "disk" not in obsray.available_resources()
    gate.open()
    obsray.get(refs)
    wait_until(lambda: obsray.available_resources() == obsray.cluster_resources())


def test_env_vars_reach_the_task_and_its_children_and_no_event(home):
    @obsray.remote
    def read():
        return os.environ.get("SECRET")

    @obsray.remote(runtime_env={"env_vars": {"SECRET": "hunter2-xyzzy"}})
    def parent():
        return os.environ["SECRET"], obsray.get(read.remote())

    assert obsray.get(parent.remote()) == ("hunter2-xyzzy", "hunter2-xyzzy")
    assert obsray.get(read.remote()) is None
    assert "xyzzy" not in repr(events())


def test_generators_stream(tmp_path):
    @obsray.remote
    def count(gate):
        yield 1
        gate.wait()
        yield bytes(200_000)
        raise KeyError("enough")

    gate = Gate(tmp_path)
    stream = count.remote(gate)
    assert obsray.get(next(stream)) == 1
    assert obsray.wait([stream], timeout=0) == ([], [stream])
    gate.open()
    assert obsray.wait([stream]) == ([stream], [])
    assert len(obsray.get(next(stream))) == 200_000
    with pytest.raises(KeyError):
        obsray.get(next(stream))
    assert list(stream) == []
    assert stream.is_finished()
    dynamic = obsray.get(obsray.remote(num_returns="dynamic")(lambda: (yield from "ab")).remote())
    assert obsray.get(list(dynamic)) == ["a", "b"]


def test_a_retried_generator_repeats_no_item(tmp_path):
    @obsray.remote(_generator_backpressure_num_objects=2)
    def count(gate):
        gate.arrive()
        for number in range(6):
            if number == 4 and len(gate.arrivals()) == 1:
                os._exit(1)
            yield number

    assert [obsray.get(ref) for ref in count.remote(Gate(tmp_path))] == list(range(6))


def test_a_generator_pauses_until_its_items_are_taken(tmp_path):
    @obsray.remote(_generator_backpressure_num_objects=2, num_cpus=2)
    def count(gate):
        for number in range(10):
            gate.arrive()
            yield number

    gate = Gate(tmp_path)
    stream = count.remote(gate)
    gate.reached(2)
    assert obsray.get(echo.remote("its CPUs are free meanwhile"))
    assert len(gate.arrivals()) == 2
    assert len(list(stream)) == 10


def test_wait(tmp_path):
    gate = Gate(tmp_path)
    slow, quick = held.remote(gate), echo.remote()
    assert obsray.wait([slow, quick]) == ([quick], [slow])
    assert obsray.wait([slow, quick], num_returns=2, timeout=0.01) == ([quick], [slow])
    with pytest.raises(exceptions.GetTimeoutError, match=r"DEPENDENCY.*held.*obsray why"):
        obsray.get(echo.remote(slow), timeout=0.01)
    gate.open()
    assert obsray.wait([slow, quick], num_returns=2) == ([slow, quick], [])
    assert obsray.wait([slow, quick]) == ([slow], [quick])


def test_what_wait_leaves_of_a_long_list_is_checked_again_once_changed():
    refs = [obsray.put(number) for number in range(300)]
    ready, rest = obsray.wait(refs, num_returns=3)
    assert (ready, rest) == (refs[:3], refs[3:])
    assert obsray.wait(rest) == ([refs[3]], refs[4:])
    assert type(obsray.get(echo.remote(rest))) is list
    rest.append(rest[0])
    with pytest.raises(ValueError, match="has one twice"):
        obsray.wait(rest)
    _, rest = obsray.wait(refs)
    rest[-1] = "text"
    with pytest.raises(TypeError, match="holds a str"):
        obsray.wait(rest)


def test_get_raises_without_waiting_for_the_others(tmp_path):
    gate = Gate(tmp_path)
    with pytest.raises(ZeroDivisionError):
        obsray.get([held.remote(gate), obsray.remote(lambda: 1 / 0).remote()])
    gate.open()


def test_cancel_queued_running_forced_and_recursive(tmp_path):
    @obsray.remote
    def stubborn(gate):
        while True:
            try:
                gate.wait()
            except KeyboardInterrupt:
                continue

    @obsray.remote
    def parent(gate):
        return obsray.get(held.options(name="child").remote(gate))

    gates = [Gate(tmp_path, name) for name in "abc"]
    queued = echo.options(resources={"absent": 1}).remote()
    running, forced = held.remote(gates[0]), stubborn.remote(gates[1])
    gates[0].reached(), gates[1].reached()
    obsray.cancel(queued), obsray.cancel(running), obsray.cancel(forced, force=True)
    nested = parent.remote(gates[2])
    gates[2].reached()
    obsray.cancel(nested)
    for ref in (queued, running, forced, nested):
        with pytest.raises(exceptions.TaskCancelledError):
            obsray.get(ref)
        assert [event.reason for event in events_of(ref, "task.cancelled")] == ["CANCELLED"]
    wait_until(lambda: [event for event in events("task.cancelled") if event.label == "child"])
    assert len(gates[1].arrivals()) <= 2


def test_cancelling_a_sleeper_twice_wakes_it_and_spares_the_next_task(tmp_path):
    @obsray.remote(num_cpus=2)
    def sleep(gate, seconds):
        gate.arrive()
        time.sleep(seconds)
        return "slept"

    gate = Gate(tmp_path)
    sleeper, following = sleep.remote(gate, 600), sleep.remote(gate, 0.2)
    gate.reached()
    obsray.cancel(sleeper), obsray.cancel(sleeper)
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(sleeper)
    obsray.cancel(sleeper)
    assert obsray.get(following) == "slept"


def test_references_are_awaitable_and_any_thread_may_submit():
    async def gather():
        return await asyncio.gather(
            echo.remote(1), asyncio.wrap_future(echo.remote(2).future()), obsray.put(bytes(200_000))
        )

    assert asyncio.run(gather()) == [1, 2, bytes(200_000)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: obsray.get(echo.remote(n)), range(400))) == list(range(400))


def test_the_runtime_context_names_what_the_events_do():
    @obsray.remote(name="who", num_cpus=0.5)
    def ask():
        context = obsray.get_runtime_context()
        return (
            context.get_task_id(),
            context.get_worker_id(),
            context.get_node_id(),
            context.get_assigned_resources(),
        )

    ref = ask.remote()
    task_id, worker_id, node_id, assigned = obsray.get(ref)
    submitted, *_, finished = sorted(events_of(ref), key=lambda event: event.time)
    assert (submitted.name, finished.name, finished.label) == ("task.submitted", "task.finished", "who")
    assert (finished.entity_id, finished.worker_id, finished.node_id) == (task_id, worker_id, node_id)
    assert finished.job_id == obsray.get_runtime_context().get_job_id()
    assert assigned == {"CPU": 0.5}


def test_workers_load_nothing_heavy():
    heavy = {"grpc", "numpy", "pyarrow", "duckdb", "opentelemetry.sdk"}
    fresh = obsray.remote(num_gpus=2)(lambda: set(sys.modules))
    assert not heavy & obsray.get(fresh.remote())


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: echo.remote(1, 2), TypeError, "too many positional"),
        (lambda: echo(1), TypeError, r"echo\.remote"),
        (lambda: echo.options(num_cpu=1), ValueError, "'num_cpu' is not an option"),
        (lambda: echo.options(num_cpus=-1), ValueError, "negative"),
        (lambda: echo.options(num_gpus=1.5), ValueError, "whole"),
        (lambda: echo.options(resources={"CPU": 1}), ValueError, "num_cpus"),
        (lambda: echo.options(label_selector={"a b": "c"}), ValueError, "not a label name"),
        (lambda: echo.remote(threading.Lock()), TypeError, "pickle"),
        (lambda: obsray.get([1]), TypeError, "ObjectRefs"),
        (lambda: obsray.put(obsray.put(1)), TypeError, "not an ObjectRef"),
        (lambda: obsray.wait([obsray.put(1)] * 2), ValueError, "unique"),
        (lambda: obsray.wait([obsray.put(1)], num_returns=2), ValueError, "num_returns"),
        (lambda: obsray.init(), RuntimeError, "twice"),
    ],
)
def test_mistakes_are_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()
