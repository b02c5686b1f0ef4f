"""Corners of the API in which programs written for Ray rely on what Ray does."""

import asyncio
import json
import logging
import time

import numpy as np
import pytest

import obsray
from obsray import exceptions
from obsray.job_config import JobConfig
from tests.support.runtime import Gate, events, events_of, stored_objects
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    level, style = logging.root.level, obsray.LoggingConfig(encoding="JSON", log_level="INFO")
    obsray.init(num_cpus=4, logging_config=style, job_config=JobConfig(metadata={"team": "maps"}))
    yield
    obsray.shutdown()
    logging.root.setLevel(level)


def test_an_async_constructor_ends_before_the_first_call_begins():
    @obsray.remote
    class Counter:
        async def __init__(self, start):
            await asyncio.sleep(0.05)
            self.count, self.loop = 1 / start, asyncio.get_running_loop()

        def read(self):
            return self.count, self.loop is asyncio.get_running_loop()

    assert obsray.get(Counter.remote(obsray.put(2)).read.remote()) == (0.5, True)
    with pytest.raises(exceptions.ActorDiedError, match="ZeroDivisionError"):
        obsray.get(Counter.remote(0).read.remote())


@obsray.remote
def generate(items, error=None):
    yield from (obsray.put(7) if isinstance(item, str) else item for item in items)
    if error is not None:
        raise error


def test_a_generator_with_fixed_returns_keeps_what_it_yielded():
    before = stored_objects()
    large, inner, last = generate.options(num_returns=3).remote([np.ones(50_000), "ref"], KeyError("third"))
    assert obsray.get(large).sum() == 50_000 and obsray.get(obsray.get(inner)) == 7
    with pytest.raises(KeyError, match="third"):
        obsray.get(last)
    assert [event.name for event in events_of(last)][-1] == "task.failed"
    del large, inner, last
    wait_until(lambda: stored_objects() <= before, what="the stored result to be freed")


def test_a_generator_that_yields_too_few_or_too_many():
    first, second = generate.options(num_returns=2).remote([1])
    assert obsray.get(first) == 1
    with pytest.raises(ValueError, match="returned 1 objects, but num_returns=2"):
        obsray.get(second)
    refs = generate.options(num_returns=2).remote([1, 2, 3])
    assert obsray.get(refs) == [1, 2] and "more than 2" in events_of(refs[0], "task.failed")[0].message
    assert obsray.get(generate.options(num_returns=1).remote([5])) == 5


def test_the_results_of_a_generator_that_is_retried_all_come_from_its_last_attempt():
    @obsray.remote(num_returns=2, max_retries=1, retry_exceptions=True)
    def twice():
        yield np.full(50_000, attempt := obsray.get_runtime_context().get_attempt_number())
        yield 1 / attempt

    first, second = obsray.get(twice.remote())
    assert first[0] == second == 1


def test_a_dynamic_generator_ends_with_its_error():
    first, last = obsray.get(
        generate.options(num_returns="dynamic").remote([np.ones(50_000)], KeyError("late"))
    )
    assert obsray.get(first).sum() == 50_000
    with pytest.raises(KeyError, match="late"):
        obsray.get(last)
    with pytest.raises(KeyError, match="early"):
        obsray.get(generate.options(num_returns="dynamic").remote([], KeyError("early")))


def test_only_a_call_that_was_interrupted_raises_a_task_error_too(tmp_path):
    @obsray.remote
    class Sleeper:
        async def sleep(self, gate):
            gate.arrive()
            await asyncio.sleep(100)

    gate = Gate(tmp_path)
    running = [Sleeper.remote().sleep.remote(gate), obsray.remote(Gate.wait).remote(gate)]
    waiting, dependent = (
        obsray.remote(num_cpus=99)(time.time).remote(),
        obsray.remote(str.upper).remote(running[0]),
    )
    gate.reached(2)
    for ref in (*running, waiting):
        obsray.cancel(ref)
        with pytest.raises(exceptions.TaskCancelledError) as caught:
            obsray.get(ref)
        assert isinstance(caught.value, exceptions.RayTaskError) == (ref is not waiting)
        assert events_of(ref)[-1].name == "task.cancelled"
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(dependent)


def test_a_logging_config_applies_to_workers_and_a_jobs_metadata_is_recorded(capfd):
    @obsray.remote
    def speak():
        logging.getLogger("app").info("at work", extra={"shard": 3})
        logging.getLogger("app").debug("too quiet")

    obsray.get(ref := speak.remote())
    shown = []
    wait_until(lambda: shown.append(capfd.readouterr().err) or "at work" in "".join(shown), what="the line")
    (line,) = (line for line in "".join(shown).splitlines() if "at work" in line or "too quiet" in line)
    fields = json.loads(line[line.index("{") :])
    assert (fields["levelname"], fields["shard"], fields["task_id"]) == ("INFO", 3, ref.task_id().hex())
    assert events("job.running")[0].attributes["metadata"] == {"team": "maps"}


def test_an_actor_class_cannot_be_inherited_from():
    with pytest.raises(obsray.actor.ActorClassInheritanceException):

        class Child(obsray.remote(Gate)):
            pass
