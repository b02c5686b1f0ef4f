"""The head's account of what it has left to relays."""

import random

import pytest

from obsray.aggregator.export.errands import Errands, Outcome
from obsray.history.sink_progress import Position


@pytest.mark.parametrize("seed", range(200))
def test_the_cursor_passes_each_row_once_and_only_after_someone_has_sent_it(seed):
    rng, errands = random.Random(seed), Errands()
    last = cursor = 0
    now, sent, unreported = 0.0, set(), []
    for step in range(10_000):
        now += rng.random()
        if step < 60:
            first, last = last + 1, last + rng.randint(1, 9)
            if rng.random() < 0.7:
                assert errands.add(str(first), first, last, now)
                unreported += [(first, last)] * (rng.random() < 0.9)
        if unreported and rng.random() < 0.7:
            first, end = unreported.pop(rng.randrange(len(unreported)))
            count = rng.choice([end - first + 1, rng.randint(0, end - first)])
            sent.update(range(first, first + count))
            errands.report(Outcome(str(first), Position(count)))
        for outcome in errands.settle(cursor, now):
            assert int(outcome.id) == cursor + 1
            cursor += outcome.done.cursor
        own = min(errands.next().first - 1 if errands.next() else last, cursor + rng.randint(1, 20))
        assert own >= cursor
        sent.update(range(cursor + 1, own + 1))
        cursor = own
        assert sent >= set(range(1, cursor + 1))
        if step >= 60 and cursor == last:
            break
    assert cursor == last and errands.next() is None
