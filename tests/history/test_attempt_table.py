"""The table that is kept up to date commit by commit, against the merged records of the same history."""

import random

import pytest

from obsray.explain import timing
from obsray.history.readers import attempt_table
from obsray.history.readers.history import History
from tests.explain.story import Story


@pytest.mark.parametrize("most_kept", [0, 1000])
def test_it_equals_the_merged_records_after_every_commit(monkeypatch, most_kept):
    monkeypatch.setattr(attempt_table, "MOST_KEPT", most_kept)
    rng, story, history = random.Random(most_kept), Story(), None
    queued, running, late = {}, {}, []
    for _ in range(12):
        for task, began in late:  # A dead worker's journal can arrive after its owner's record of the death.
            story.now, now = began, story.now
            story.add("task.running", task, label="work", attempt=0, worker_id=task[:16])
            story.now = now
        late.clear()
        for _ in range(rng.randint(1, 4)):
            queued[story.submit("work")] = story.now - 1000
        for task in rng.sample(list(running), len(running) // 2):
            times = running.pop(task) | {"ended": story.now}
            story.add("task.finished", task, label="work", attempt=0, worker_id=task[:16], attributes=times)
        for task in rng.sample(list(queued), len(queued) // 2):
            times, fields = (
                {"submitted": queued.pop(task)},
                {"label": "work", "attempt": 0, "worker_id": task[:16]},
            )
            if rng.random() < 0.4:
                late.append((task, story.now))
                story.wait(1)
                story.add("task.failed", task, **fields, reason="NODE_DIED", attributes=times)
            else:
                running[task] = times | {"started": story.now}
                story.add("task.running", task, **fields)
        story.wait(1)
        history = History(story.snapshot(), earlier=history)
        attempt_table.keep_in_memory(history)
        rows = attempt_table.AttemptTable(history, story.now).query(
            "select entity_id, state, waited, ran from attempts", {}
        )
        merged = [
            (r.entity_id, r.state, *timing.waited_and_ran(r, story.now))
            for r in story.history().records("task")
        ]
        assert sorted(tuple(row.values()) for row in rows) == sorted(merged)
