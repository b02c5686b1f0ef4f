import pytest
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from obsray.base.ids import TaskIds
from obsray.telemetry import sampling, tracing
from obsray.telemetry.context import TaskContext
from tests.support.programs import write_plugin

LOW, HIGH = "f" * 16 + "0" * 16, "0" * 16 + "f" * 16


def sampler(name, argument=""):
    return sampling.from_environment({"OTEL_TRACES_SAMPLER": name, "OTEL_TRACES_SAMPLER_ARG": argument})


@pytest.mark.parametrize(
    ("name", "roots", "children"),
    [
        ("", (True, True), (True, False)),
        ("always_on", (True, True), (True, True)),
        ("ALWAYS_OFF", (False, False), (False, False)),
        ("parentbased_always_off", (False, False), (True, False)),
        ("traceidratio", (True, False), (False, False)),
        ("parentbased_traceidratio", (True, False), (True, False)),
    ],
)
def test_samplers_decide_as_the_specification_says(name, roots, children):
    keeps = sampler(name, "0.5").keeps
    assert (keeps(LOW), keeps(HIGH)) == roots
    assert (keeps(HIGH, True), keeps(HIGH, False)) == children


def test_a_ratio_keeps_the_same_traces_as_the_sdk():
    ids = TaskIds()
    traces = [ids.next() for _ in range(1000)]
    kept = [trace for trace in traces if sampler("traceidratio", "0.25").keeps(trace)]
    sdk = TraceIdRatioBased(0.25)
    assert kept == [it for it in traces if sdk.should_sample(None, int(it, 16), "").decision.is_sampled()]
    assert 230 < len(kept) < 270


@pytest.mark.parametrize(
    ("name", "argument"), [("xray", ""), ("traceidratio", "half"), ("traceidratio", "2")]
)
def test_a_wrong_value_is_named_and_keeps_every_trace(name, argument):
    with pytest.warns(UserWarning, match=argument or name):
        assert sampler(name, argument).keeps(HIGH)


def test_a_disabled_sdk_keeps_no_span():
    assert not sampling.from_environment({"OTEL_SDK_DISABLED": "TRUE"}).keeps(LOW, True)
    assert sampling.from_environment({"OTEL_SDK_DISABLED": "1"}).keeps(LOW)


def test_a_tasks_later_children_start_traces_that_link_back():
    caller = TaskContext("1" * 32, 0, "parent", None, "2" * 32, "3" * 16, baggage={"tenant": "a"})
    ids = TaskIds()
    first = [tracing.outgoing(ids.next(), caller) for _ in range(tracing.MAX_CHILDREN)]
    assert {(it.trace_id, it.span_id, it.link) for it in first} == {("2" * 32, "3" * 16, None)}
    late = tracing.outgoing(task_id := ids.next(), caller)
    assert (late.trace_id, late.span_id, late.link) == (task_id, None, ("2" * 32, "3" * 16))
    assert late.baggage == {"tenant": "a"}


def test_another_packages_sampler_is_asked(tmp_path, monkeypatch):
    source = """if True:
        from opentelemetry.sdk.trace import sampling
        class ByName(sampling.StaticSampler):
            def should_sample(self, parent_context, trace_id, name, *args, **kwargs):
                chosen = sampling.ALWAYS_OFF if name == self.skipped else sampling.ALWAYS_ON
                return chosen.should_sample(parent_context, trace_id, name)
        def create(argument):
            root = ByName(sampling.Decision.DROP)
            root.skipped = argument
            return sampling.ParentBased(root)
    """
    write_plugin(tmp_path, "by_name", source, "[opentelemetry_traces_sampler]\nby_name = by_name:create")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sampling, "sampler", sampler("by_name", "ping"))
    assert tracing.outgoing(HIGH, None, "work") is None
    assert not tracing.outgoing(HIGH, None, "ping").sampled
    assert tracing.outgoing(HIGH, TaskContext(LOW, 0, "work", None, LOW, "3" * 16), "ping").sampled
