"""When the deadlock watch reads the history, and what it takes to raise the alarm."""

from types import SimpleNamespace

import pytest

from obsray.explain import watch
from tests.explain.story import Story


class Watcher:
    """Drives a watch, with a clock that moves a second at each tick."""

    def __init__(self, monkeypatch):
        self.story, self.seconds, self.looks, self.alarms = Story(), 0.0, 0, []
        self.behind = False
        clock = SimpleNamespace(monotonic=lambda: self.seconds, thread_time=lambda: 0.0)
        monkeypatch.setattr(watch, "time", clock)
        monkeypatch.setattr(watch, "Evidence", self.evidence)
        monkeypatch.setattr(watch.liveness, "catch_up", lambda *_: not self.behind)
        monkeypatch.setattr(watch.History, "refreshed", lambda _: self.story.history())
        monkeypatch.setattr(watch.recorder, "record", self.alarm)
        monkeypatch.setattr(watch.DeadlockWatch, "_warn", lambda *_: None)
        self.restart()

    def restart(self):
        self.watch = watch.DeadlockWatch(SimpleNamespace(daemons={}, folder=None))

    def evidence(self, history):
        self.looks += 1
        return self.story.evidence()

    def alarm(self, name, entity_id, **fields):
        self.alarms.append(self.story.add(name, entity_id, **fields))

    def run(self, seconds, *names):
        for _ in range(seconds):
            self.seconds += 1
            for name in names:
                self.story.add(name, self.story.new_id(), attempt=0)
            self.watch.tick(self.story.history())

    def deadlock(self):
        actor = self.story.actor("Loop")
        call = self.story.run("Loop.outer", actor=actor)
        self.story.block(call, self.story.submit("Loop.inner", actor=actor))
        self.run(1)
        return call


@pytest.fixture
def watcher(monkeypatch):
    return Watcher(monkeypatch)


def test_a_cluster_that_is_only_busy_is_never_examined(watcher):
    watcher.run(20, "task.submitted", "task.finished", "queue.waiting")
    assert watcher.looks == 0


def test_a_long_ordinary_wait_is_examined_seldom_and_not_at_all_when_nothing_happens(watcher):
    story = watcher.story
    story.block(story.run("parent"), story.run("child"))
    watcher.run(1)
    watcher.run(300)
    assert watcher.looks == 1
    watcher.run(300, "task.finished")
    assert watcher.looks < 25
    assert watcher.alarms == []


def test_a_deadlock_is_reported_once_even_across_a_restart(watcher):
    watcher.deadlock()
    watcher.run(60, "task.finished")
    watcher.restart()
    watcher.run(60, "task.finished")
    assert len(watcher.alarms) == 1


def test_the_same_tasks_are_reported_again_if_they_block_again(watcher):
    call = watcher.deadlock()
    watcher.run(10)
    (blocked,) = watcher.story.history().events(name="task.blocked")
    watcher.story.add("task.unblocked", call, attempt=0, worker_id=call[:16])
    watcher.story.add("task.blocked", call, attempt=0, worker_id=call[:16], attributes=blocked.attributes)
    watcher.run(10)
    assert len(watcher.alarms) == 2


def test_a_cycle_that_only_late_events_made_is_not_reported(watcher):
    call = watcher.deadlock()
    watcher.behind = True
    watcher.run(10)
    watcher.story.add("task.unblocked", call, attempt=0, worker_id=call[:16])
    watcher.behind = False
    watcher.run(30)
    assert watcher.alarms == []
