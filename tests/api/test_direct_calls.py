"""A call that is made alone may be ended by its caller's thread. Nobody must be able to tell."""

import collections
import itertools
import os
import sys
import threading

import pytest

import obsray
from obsray.base import current
from obsray.runtime.session import direct_calls, session_loop
from obsray.wire.connection import DirectExchange
from tests.support.runtime import events
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=1), pytest.MonkeyPatch.context() as patch:
        # A busy machine must not hide the path, and no timer must hide a missing wake-up.
        patch.setattr(direct_calls, "_PATIENCE_MS", 600_000)
        patch.setattr(session_loop, "_PATROL_SECONDS", 600)
        yield


@obsray.remote(num_cpus=0)
class Echo:
    def same(self, value):
        return value

    def fail(self):
        raise KeyError("no")

    def count(self):
        yield from range(3)

    def inside(self, value):
        return [obsray.put(value)]


@obsray.remote(max_retries=0)
def same(value):
    return os._exit(1) if value == "die" else value


def until_one_ends_on_this_thread(callee):
    def was_direct():
        names = []
        sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
        try:
            assert obsray.get(callee.remote(1)) == 1
        finally:
            sys.setprofile(None)
        return "take_back" in names

    wait_until(lambda: any(was_direct() for _ in range(20)))


@pytest.fixture(params=["actor", "task"])
def callee(request):
    callee = (Echo.remote().same if request.param == "actor" else same).options(name=request.node.name)
    until_one_ends_on_this_thread(callee)
    return callee


def test_each_call_has_its_three_events_wherever_the_io_thread_takes_over(callee):
    session, ids = current.session, set()
    for point in range(200):
        passed = itertools.count()

        def watch(frame, event, _, passed=passed, point=point):
            if event in ("call", "c_return") and next(passed) == point:
                session.call(int)

        obsray.get(callee.remote(0))
        sys.setprofile(watch)
        try:
            ref = callee.remote(point)
            assert obsray.get(ref) == point
        finally:
            sys.setprofile(None)
        ids.add(ref.task_id().hex())
    assert next(passed) < point
    for name in ("task.submitted", "task.running", "task.finished"):
        found = [each for each in events(name) if each.entity_id in ids]
        assert collections.Counter(each.entity_id for each in found) == dict.fromkeys(ids, 1)
    assert all(each.worker_id and each.attributes["started"] for each in found)


def test_threads_that_share_a_callee_each_get_their_own_answers(callee):
    answers = [[], [], []]

    def work(index):
        answers[index] += [obsray.get(callee.remote((index, number))) for number in range(300)]

    for thread in (threads := [threading.Thread(target=work, args=(index,)) for index in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == [[(index, number) for number in range(300)] for index in range(3)]


def test_other_replies_and_other_ways_to_wait_go_through_the_io_thread():
    echo = Echo.remote()
    uses = [
        lambda: obsray.get(echo.same.remote(bytes(90_000))) == bytes(90_000),
        lambda: obsray.get(echo.same.remote(bytes(500_000))) == bytes(500_000),
        lambda: obsray.get(obsray.get(echo.inside.remote(3))[0]) == 3,
        lambda: obsray.get(echo.same.remote(4), timeout=60) == 4,
        lambda: obsray.wait([echo.same.remote(5)], timeout=60)[0],
        lambda: obsray.get(list(echo.count.remote())) == [0, 1, 2],
        lambda: echo.same.remote(6).future().result(60) == 6,
    ]
    for use in uses:
        until_one_ends_on_this_thread(echo.same)
        assert use()
    until_one_ends_on_this_thread(echo.same)
    with pytest.raises(KeyError):
        obsray.get(echo.fail.remote())


def test_a_worker_that_dies_in_such_a_call_is_known_to_have_begun_it():
    until_one_ends_on_this_thread(same)
    with pytest.raises(obsray.exceptions.WorkerCrashedError):
        obsray.get(ref := same.remote("die"))
    assert len([each for each in events("task.running") if each.entity_id == ref.task_id().hex()]) == 1


def test_a_call_made_in_the_middle_of_a_step_leaves_its_connection_watched(callee):
    loop = current.session.loop
    before, after, go_on, finish = (threading.Event() for _ in range(4))

    def after_watching_again():
        after.set()
        finish.wait()

    def before_watching_again():
        loop.soon(after_watching_again)
        before.set()
        go_on.wait()

    def watch(frame, event, _):
        if event == "call" and frame.f_code is DirectExchange.mute.__code__:
            go_on.set()
            after.wait()
        elif event == "return" and frame.f_code.co_name == "stand_in":
            go_on.set()
            finish.set()

    loop.post(before_watching_again)
    before.wait()
    sys.setprofile(watch)
    try:
        assert obsray.get(callee.remote(7), timeout=60) == 7
    finally:
        sys.setprofile(None)
        go_on.set()
        finish.set()


def test_a_wait_with_no_time_has_the_io_thread_look_for_the_reply(callee):
    for number in range(20):
        until_one_ends_on_this_thread(callee)
        ref = callee.remote(number)
        wait_until(lambda ref=ref: obsray.wait([ref], timeout=0)[0])
