import enum

import pytest

import obsray.events
from obsray.telemetry import context, recorder
from obsray.telemetry.records import Writer
from tests.aggregator.histories import Paper
from tests.support.programs import require_module, run_script


@pytest.fixture
def stored(home):
    """Call it to end the cluster and get what was emitted."""
    paper = Paper(home)
    recorder.open_journal(paper.folder.journals(paper.node_id), Writer("d1", "driver", paper.node_id, 1))

    def end():
        recorder.close_journal()
        paper.shut_down()
        return list(obsray.events.query(entity="user"))

    yield end
    recorder.close_journal()


def test_an_event_is_tied_to_the_running_task(stored):
    token = context.running.set(context.TaskContext("ab" * 16, 2, "train", None, "cd" * 16, "ef" * 8))
    event_id = obsray.events.emit("model.promoted", severity="warning", version=7, name="best")
    context.running.reset(token)
    (event,) = stored()
    assert (event.id, event.name, event.severity) == (event_id, "user.model.promoted", "warning")
    assert (event.entity_id, event.label, event.attempt, event.span_id) == ("ab" * 16, "train", 2, "ef" * 8)
    assert event.attributes == {"version": 7, "name": "best"}


def test_values_near_to_json_are_converted(stored):
    require_module("numpy")
    import numpy

    obsray.events.emit(
        "odd", loss=float("nan"), big=2**70, scalar=numpy.float32(0.5), pair=(1, {2: "\udc80"}),
        level=enum.IntEnum("Level", "LOW").LOW,
    )  # fmt: skip
    assert stored()[0].attributes == {
        "loss": "nan", "big": str(2**70), "scalar": 0.5, "pair": [1, {"2": "\\udc80"}], "level": 1,
    }  # fmt: skip


def test_what_cannot_be_stored_is_refused_by_name():
    loop = []
    loop.append(loop)
    for name, fields, error, complaint in [
        ("two words", {}, ValueError, "no spaces"),
        ("x", {"severity": "fatal"}, ValueError, "debug, info"),
        ("x", {"config": {"a": [object()]}}, TypeError, r"config\['a'\]\[0\] is a object"),
        ("x", {"loop": loop}, ValueError, "holds itself"),
        ("x", {"text": "x" * 70_000}, ValueError, "the limit is 65536"),
    ]:
        with pytest.raises(error, match=complaint):
            obsray.events.emit(name, **fields)


def test_emitting_needs_no_cluster_and_loads_nothing_heavy(tmp_path):
    source = """
        import sys, obsray.events
        assert obsray.events.emit("x") is None
        print(sorted({"pyarrow", "grpc", "duckdb", "numpy"} & set(sys.modules)))
    """
    assert run_script(source, tmp_path).stdout == "[]\n"
