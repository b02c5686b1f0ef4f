"""When the aggregator's watch reads the history, and what it takes to raise the alarm."""

from collections import Counter
from types import SimpleNamespace

import pytest

from obsray.explain import watch as component
from tests.explain.story import Story


class Aggregator:
    """Drives a watch, with a clock that moves a second at each tick."""

    def __init__(self, monkeypatch):
        self.story, self.seconds, self.looks, self.alarms, self.kept = Story(), 0.0, 0, [], None
        self.config = SimpleNamespace(daemons={})
        self.behind = False
        clock = SimpleNamespace(monotonic=lambda: self.seconds, thread_time=lambda: 0.0)
        monkeypatch.setattr(component, "time", clock)
        monkeypatch.setattr(component.DeadlockWatch, "_report", lambda _, cycle: self.alarms.append(cycle))
        self.restart()

    def restart(self):
        self.watch = component.DeadlockWatch(self)

    def saved(self, name):
        return self.kept

    def snapshot(self):
        self.looks += 1
        return self.story.snapshot()

    def catch_up(self):
        return not self.behind

    def run(self, seconds, *names):
        for _ in range(seconds):
            self.seconds += 1
            self.watch.ingest(SimpleNamespace(names=Counter(names)))
            self.watch.tick()
            if self.watch._thread:
                self.watch._thread.join()
            self.kept = self.watch.state() or self.kept

    def deadlock(self):
        actor = self.story.actor("Loop")
        call = self.story.run("Loop.outer", actor=actor)
        self.story.block(call, self.story.submit("Loop.inner", actor=actor))
        self.run(1, "task.blocked")
        return call


@pytest.fixture
def aggregator(monkeypatch):
    return Aggregator(monkeypatch)


def test_a_cluster_that_is_only_busy_is_never_examined(aggregator):
    aggregator.run(100, "task.submitted", "task.finished", "queue.waiting")
    assert aggregator.looks == 0


def test_a_long_ordinary_wait_is_examined_seldom_and_not_at_all_when_nothing_happens(aggregator):
    story = aggregator.story
    story.block(story.run("parent"), story.run("child"))
    aggregator.run(1, "task.blocked")
    aggregator.run(300)
    assert aggregator.looks == 1
    aggregator.run(300, "task.finished")
    assert aggregator.looks < 25
    assert aggregator.alarms == []


def test_a_deadlock_is_reported_once_even_across_a_restart(aggregator):
    aggregator.deadlock()
    aggregator.run(60, "task.finished")
    aggregator.restart()
    aggregator.run(60, "task.finished")
    assert len(aggregator.alarms) == 1


def test_a_cycle_that_only_late_events_made_is_not_reported(aggregator):
    call = aggregator.deadlock()
    aggregator.behind = True
    aggregator.run(10)
    aggregator.story.add("task.unblocked", call, attempt=0, worker_id=call[:16])
    aggregator.behind = False
    aggregator.run(30)
    assert aggregator.alarms == []
