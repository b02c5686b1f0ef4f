"""Traces and log lines of a real cluster of two nodes, as a collector receives them."""

import asyncio
import contextlib
import functools
import inspect
import logging
import sys
from types import SimpleNamespace

import pytest
from opentelemetry import baggage, context, trace

import obsray
from obsray.telemetry.tracing import MAX_CHILDREN
from obsray.util.placement_group import placement_group, remove_placement_group
from tests.support.clusters import drain
from tests.support.otlp import Receiver
from tests.support.programs import cli_json, run_script
from tests.support.waiting import wait_until

tracer = trace.get_tracer("test")


@pytest.fixture(scope="module")
def stack(module_home):
    from obsray.cluster_utils import Cluster

    with contextlib.ExitStack() as ending:
        receiver = ending.enter_context(Receiver())
        patch = ending.enter_context(pytest.MonkeyPatch.context())
        for name, value in receiver.env().items():
            patch.setenv(name, value)
        cluster = Cluster()
        ending.callback(cluster.shutdown)
        cluster.add_node(num_cpus=4)
        cluster.add_node(num_cpus=0, resources={"far": 4})
        obsray.init(address=cluster.address, namespace="traces")
        ending.callback(obsray.shutdown)
        yield SimpleNamespace(cluster=cluster, receiver=receiver)


def ids(span):
    found = span.get_span_context()
    return f"{found.trace_id:032x}", f"{found.span_id:016x}"


def family(receiver, trace_id, size):
    """Each span of a trace as its name and its parent's, once `size` have come. The daemons' are left out."""

    def arrived():
        spans = {it.span_id: it for it in receiver.spans() if it.trace_id == trace_id}
        mine = [
            it for it in spans.values() if it.resource["service.name"] in ("obsray-driver", "obsray-worker")
        ]
        return len(mine) >= size and (spans, mine)

    spans, mine = wait_until(arrived)
    return sorted((it.name, getattr(spans.get(it.parent_span_id), "name", "")) for it in mine)


def test_one_trace_follows_a_request_across_nodes_with_its_baggage(stack):
    @obsray.remote
    class Store:
        def save(self):
            return dict(baggage.get_all())

    @obsray.remote(num_cpus=0, resources={"far": 1})
    def inner(store):
        with tracer.start_as_current_span("prepare"):
            return obsray.get(store.save.remote())

    @obsray.remote
    def outer(store):
        return obsray.get(inner.remote(store))

    store = Store.remote()
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with tracer.start_as_current_span("request") as root:
        assert obsray.get(outer.remote(store)) == {"tenant": "acme"}
    context.detach(token)
    assert obsray.get(store.save.remote()) == {}

    assert family(stack.receiver, ids(root)[0], 5) == [
        ("Store.save", "prepare"),
        ("inner", "outer"),
        ("outer", "request"),
        ("prepare", "inner"),
        ("request", ""),
    ]
    (first,), (second,) = stack.receiver.spans("outer"), stack.receiver.spans("inner")
    assert first.attributes["obsray.node_id"] != second.attributes["obsray.node_id"]
    assert first.attributes["obsray.run_seconds"] > second.attributes["obsray.wait_seconds"] > 0


def test_retries_are_siblings_and_the_failed_one_is_marked(stack, tmp_path):
    @obsray.remote(max_retries=1, retry_exceptions=True)
    def flaky():
        with tracer.start_as_current_span("try"):
            if not (tmp_path / "tried").exists():
                (tmp_path / "tried").touch()
                raise ConnectionError("reset")

    with tracer.start_as_current_span("request") as root:
        obsray.get(flaky.remote())
    expected = [*[("flaky", "request")] * 2, ("request", ""), *[("try", "flaky")] * 2]
    assert family(stack.receiver, ids(root)[0], 5) == expected
    statuses = {span.span_id: span.status.code for span in stack.receiver.spans("flaky")}
    assert sorted(statuses.values()) == [0, 2]
    assert {span.parent_span_id: span.status.code for span in stack.receiver.spans("try")} == statuses


def test_every_kind_of_method_keeps_its_signature_its_result_and_its_parent(stack):
    def passed_on(method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            return method(*args, **kwargs)

        return wrapper

    def step(name):
        tracer.start_span(f"in {name}").end()

    @obsray.remote
    class Plain:
        def sync(self, *args, **kwargs):
            step("sync")
            return args, kwargs

        @passed_on
        @tracer.start_as_current_span("decorator")
        def wrapped(self, a, *, b=2):
            return a + b, str(inspect.signature(self.wrapped))

        def stream(self, count):
            for number in range(count):
                yield number
                step("stream")

    @obsray.remote
    class Async:
        def __init__(self):
            self.barrier = asyncio.Barrier(2)

        async def meet(self):
            await self.barrier.wait()
            return ids(trace.get_current_span())[0]

        async def stream(self):
            yield 1
            step("async stream")

    plain, concurrent = Plain.remote(), Async.remote()
    with tracer.start_as_current_span("other") as other:
        waiting = concurrent.meet.remote()
    with tracer.start_as_current_span("root") as root:
        assert obsray.get([waiting, concurrent.meet.remote()]) == [ids(other)[0], ids(root)[0]]
        assert obsray.get(plain.sync.remote(1, k=2)) == ((1,), {"k": 2})
        assert obsray.get(plain.wrapped.remote(1)) == (3, "(a, *, b=2)")
        assert obsray.get(list(plain.stream.remote(2))) == [0, 1]
        assert obsray.get(list(concurrent.stream.remote())) == [1]
    calls = ["Async.meet", "Async.stream", "Plain.stream", "Plain.sync", "Plain.wrapped"]
    assert family(stack.receiver, ids(root)[0], 11) == [
        *((call, "root") for call in calls),
        ("decorator", "Plain.wrapped"),
        ("in async stream", "Async.stream"),
        *[("in stream", "Plain.stream")] * 2,
        ("in sync", "Plain.sync"),
        ("root", ""),
    ]


def test_a_second_drivers_own_provider_is_left_alone_and_gives_the_parent(stack, tmp_path):
    @obsray.remote
    class Shared:
        def answer(self, question):
            return question * 2

    shared = Shared.options(name="shared").remote()
    obsray.get(shared.answer.remote(0))
    source = """
        import sys, obsray
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        obsray.init(address=sys.argv[1], namespace="traces")
        trace.set_tracer_provider(provider := TracerProvider())
        assert trace.get_tracer_provider() is provider
        with trace.get_tracer("theirs").start_as_current_span("theirs") as span:
            assert obsray.get(obsray.get_actor("shared").answer.remote(21)) == 42
        print(f"{span.context.trace_id:032x} {span.context.span_id:016x}")
    """
    theirs = tuple(run_script(source, tmp_path, stack.cluster.address).stdout.split())
    wait_until(
        lambda: theirs in {(it.trace_id, it.parent_span_id) for it in stack.receiver.spans("Shared.answer")}
    )
    assert stack.receiver.spans("theirs") == []


def test_a_sampler_drops_whole_traces_and_no_event(stack, tmp_path):
    source = """
        import sys, obsray

        @obsray.remote
        def sampled_child():
            from opentelemetry import trace
            trace.get_tracer("t").start_span("sampled step").end()

        @obsray.remote(num_cpus=0.5)
        def sampled_root():
            obsray.get(sampled_child.remote())

        obsray.init(address=sys.argv[1])
        for _ in range(20):
            obsray.get(sampled_root.remote())
    """
    env = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    run_script(source, tmp_path, stack.cluster.address, env=env)
    events = list(obsray.events.query(name="task.finished"))
    traces = [it.trace_id for it in events if it.label == "sampled_root"]
    assert len(traces) == sum(it.label == "sampled_child" for it in events) == 20
    kept = {trace_id for trace_id in traces if int(trace_id[16:], 16) < 1 << 63}
    assert 0 < len(kept) < 20
    # Spans go out in the order of the history, so these two come after any that should not.
    tracer.start_span("last span").end()
    obsray.get(obsray.remote(lambda: None).options(name="last task").remote())
    wait_until(lambda: stack.receiver.spans("last span") and stack.receiver.spans("last task"))
    for name in ("sampled_root", "sampled_child", "sampled step"):
        assert {span.trace_id for span in stack.receiver.spans(name)} == kept


def test_daemons_add_spans_for_their_own_work(stack):
    @obsray.remote(num_cpus=0, resources={"far": 1})
    class Distant:
        def large(self):
            return bytes(1 << 20)

    with tracer.start_as_current_span("set-up") as root:
        distant, group = Distant.remote(), placement_group([{"CPU": 1}])
        obsray.get([distant.large.remote(), group.ready()])
    remove_placement_group(group)

    def names(service):
        return {
            it.name for it in stack.receiver.spans() if it.resource["service.name"] == f"obsray-{service}"
        }

    wait_until(lambda: names("gcs") >= {"create actor", "place group"})
    wait_until(lambda: names("raylet") >= {"start worker", "transfer object"})
    assert ids(root) in {(it.trace_id, it.parent_span_id) for it in stack.receiver.spans("create actor")}


def test_lines_of_every_kind_are_stored_once_and_found_after_their_node_has_gone(stack):
    @obsray.remote(num_cpus=0, resources={"brief": 1}, max_retries=0)
    def doomed():
        import structlog

        print("to stdout")
        print("to stderr", file=sys.stderr)
        logging.getLogger("job").warning("through logging")
        with tracer.start_as_current_span("last step"):
            structlog.get_logger().error("through structlog", shard=7)
        raise ValueError("no such shard")

    node = stack.cluster.add_node(num_cpus=0, resources={"brief": 1})
    result = doomed.remote()
    with pytest.raises(ValueError, match="no such shard"):
        obsray.get(result)
    drain(node)
    wait_until(lambda: stack.receiver.spans("drain node"))
    task_id = result.task_id().hex()

    lines = cli_json("logs", "--for", task_id)
    assert sorted(
        (line["stream"], line["body"]) for line in lines if line["body"].startswith(("to", "thr"))
    ) == [
        ("logging", "through logging"),
        ("stderr", "to stderr"),
        ("stdout", "to stdout"),
        ("structlog", "through structlog"),
    ]
    assert sum("through" in line["body"] for line in cli_json("logs")) == 2
    (failure,) = obsray.events.query(name="task.failed", for_id=task_id)
    assert 'raise ValueError("no such shard")' in failure.attributes["traceback"]

    def exported():
        found = {
            it.body: it for it in stack.receiver.logs() if it.attributes.get("obsray.task_id") == task_id
        }
        return len(found) >= 4 and found

    found, (step,) = wait_until(exported), wait_until(lambda: stack.receiver.spans("last step"))
    assert {line.trace_id for line in found.values()} == {failure.trace_id}
    assert found["to stdout"].span_id == found["through logging"].span_id == failure.span_id
    assert (found["through structlog"].span_id, found["through structlog"].attributes["shard"]) == (
        step.span_id,
        7,
    )


def test_a_spans_later_children_start_traces_that_link_back(stack):
    @obsray.remote
    def leaf():
        pass

    with tracer.start_as_current_span("fan-out") as root:
        obsray.get([leaf.remote() for _ in range(MAX_CHILDREN + 3)])
    spans = wait_until(lambda: len(found := stack.receiver.spans("leaf")) >= MAX_CHILDREN + 3 and found)
    late = [span for span in spans if span.trace_id != ids(root)[0]]
    assert len({span.trace_id for span in late}) == len(late) == 3
    links = {(span.parent_span_id, it.trace_id.hex(), it.span_id.hex()) for span in late for it in span.links}
    assert links == {("", *ids(root))}
