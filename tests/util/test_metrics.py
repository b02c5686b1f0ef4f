"""`obsray.util.metrics`: what it refuses, and what it writes to the journal."""

import math
import pickle
import threading
from types import SimpleNamespace

import pytest

from obsray.telemetry import metrics, recorder, tracing
from obsray.telemetry.records import Writer
from obsray.util.metrics import Counter, Gauge, Histogram, instrument
from tests.support.waiting import wait_until


@pytest.fixture
def written(tmp_path):
    journal = recorder.open_journal(tmp_path, Writer("w", "worker", "n", 1))
    records = []
    journal.append = records.append

    def points(name):
        return [point for record in records for point in record.points if point.name == name]

    yield SimpleNamespace(records=records, points=points)
    recorder.close_journal()


@pytest.mark.parametrize(
    ("error", "words", "misuse"),
    [
        (ValueError, "not a metric name", lambda: Counter("")),
        (ValueError, "not a metric name", lambda: Counter("two words")),
        (TypeError, "give a tuple", lambda: Counter("a", tag_keys="model")),
        (TypeError, "must be a str", lambda: Counter("a", tag_keys=(1,))),
        (ValueError, "above 0", lambda: Counter("a").inc(0)),
        (ValueError, "above 0", lambda: Counter("a").inc(math.nan)),
        (TypeError, "not a str", lambda: Counter("a").inc("1")),
        (ValueError, r"no value for the tags \['k'\]", lambda: Counter("a", tag_keys=("k",)).inc()),
        (TypeError, "'k' must be a str", lambda: Counter("a", tag_keys=("k",)).inc(tags={"k": []})),
        (ValueError, "not among the tag keys", lambda: Gauge("a").set_default_tags({"k": "v"})),
        (ValueError, "merge is one of", lambda: Gauge("a", merge="mean")),
        (ValueError, "needs 1 to", lambda: Histogram("a")),
        (ValueError, "above 0", lambda: Histogram("a", boundaries=[0, 1])),
        (ValueError, "finite", lambda: Histogram("a", boundaries=[1]).observe(math.inf)),
        (ValueError, "not in the metric catalogue", lambda: instrument("obsray_nothing")),
    ],
)
def test_misuse_is_refused_with_its_cause(error, words, misuse):
    with pytest.raises(error, match=words):
        misuse()


def test_tags_fall_back_on_defaults_which_survive_pickling(written):
    counter = Counter("rows", "Rows read.", ("a", "b")).set_default_tags({"a": "1", "b": "2"})
    counter.inc()
    copy = pickle.loads(pickle.dumps(counter))
    copy.inc(2, {"b": "3", "undeclared": "4"})
    metrics.flush()
    assert [(dict(point.labels), point.value) for point in written.points("rows")] == [
        ({"a": "1", "b": "2"}, 1),
        ({"a": "1", "b": "3"}, 2),
    ]
    assert copy.info == {
        "name": "rows",
        "description": "Rows read.",
        "tag_keys": ("a", "b"),
        "default_tags": {"a": "1", "b": "2"},
    }


def test_a_burst_from_many_threads_is_gathered_and_whole_when_the_task_returns(written):
    histogram = Histogram("sizes", boundaries=[10, 1])

    def observe():
        for number in range(10_000):
            histogram.observe((1, 2, 11, 12)[number % 4])

    threads = [threading.Thread(target=observe) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    tracing.leave(None)
    points = written.points("sizes")
    assert [sum(it.counts.get(bucket, 0) for it in points) for bucket in range(3)] == [10_000, 10_000, 20_000]
    assert sum(point.value for point in points) == 260_000
    assert len(points) < 4000


def test_a_buffered_instrument_is_written_by_itself_and_skips_unchanged_values(written):
    objects = instrument("obsray_objects", buffered=True).labels({"node_id": "n"})
    objects.set(3)
    wait_until(lambda: written.points("obsray_objects"))
    objects.set(3)
    metrics.flush()
    objects.remove()
    recorder.close_journal()
    assert [point.value for point in written.points("obsray_objects")] == [3, None]
    assert "obsray-metrics" not in [thread.name for thread in threading.enumerate()]
