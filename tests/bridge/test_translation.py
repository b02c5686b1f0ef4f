"""Ray's events as ours."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings, strategies as st

from obsray.bridge import envelopes, meanings, tasks
from obsray.bridge.translator import Translator
from tests.bridge import fuzz
from tests.bridge.exports import (
    BODIES,
    DATA,
    TRUTH,
    at,
    body,
    defined,
    envelope,
    hex_of,
    moved,
    raw,
    steps,
    translate,
    whole_task,
)  # fmt: skip

ENVELOPES = [item for line in BODIES for item in json.loads(line)]


def named(events, name, label=None):
    return [event for event in events if event.name == name and label in (None, event.label)]


def story(events):
    return Counter(
        (event.name, event.entity_id, event.attempt, event.label, event.reason) for event in events
    )


def test_the_recorded_export_gives_whole_endings():
    observed, inferred = translate(BODIES)
    endings = named(observed, "task.finished") + named(observed, "task.failed")
    assert len(endings) == 18
    assert all(end.label and end.worker_id and end.attributes["submitted"] < end.time for end in endings)
    assert all("started" in end.attributes for end in endings)
    assert [(end.name, end.label, end.attempt) for end in inferred] == [
        ("task.finished", "Counter.__init__", 1)
    ]
    (boom,) = named(observed, "task.failed", "boom")
    assert (boom.reason, boom.message) == ("EXCEPTION", TRUTH["tasks"]["boom"]["error"])
    assert (boom.attributes["error_type"], boom.attributes["will_retry"]) == ("ValueError", False)
    assert "\x1b" not in boom.attributes["traceback"]
    assert [end.attributes["will_retry"] for end in named(observed, "task.failed", "flaky")] == [True, True]
    assert named(observed, "task.submitted", "in_group")[0].attributes["resources"] == {"CPU": 1}


def test_children_and_retries_share_a_trace():
    observed, _ = translate(BODIES)
    (parent,), children = (named(observed, "task.finished", label) for label in ("parent", "child"))
    assert [(end.trace_id, end.attributes["parent_span"]) for end in children] == [
        (parent.trace_id, parent.span_id)
    ] * 2
    assert "parent_span" not in parent.attributes
    tries = [event for event in observed if event.label == "flaky" and event.span_id]
    assert (len({end.trace_id for end in tries}), len({end.span_id for end in tries})) == (1, 3)


def test_children_past_the_limit_start_traces_with_a_link_back(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_CHILDREN", 1)
    family = [item for name in ("a", "b") for item in whole_task(name, parentTaskId=raw("top"))]
    top, first, second = named(translate([body(*whole_task("top"), *family)])[0], "task.finished")
    assert first.trace_id == top.trace_id != second.trace_id
    assert second.attributes["links"] == [[top.trace_id, top.span_id]]


@settings(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_order_and_repeats_change_no_ending(random):
    def endings(events):
        return story(event for event in events if not event.name.endswith(".waiting"))

    shuffled = [*ENVELOPES, *random.sample(ENVELOPES, 30)]
    random.shuffle(shuffled)
    latest = max(ENVELOPES, key=lambda item: item["timestamp"])
    bodies = [body(latest), *(body(*shuffled[start : start + 7]) for start in range(0, len(shuffled), 7))]
    assert list(map(endings, translate(bodies))) == list(map(endings, translate(BODIES)))


def test_an_ending_waits_for_its_start_but_not_for_ever():
    translator = Translator()

    def names(*items, elapsed=0):
        translator.take(envelopes.read(body(*items)))
        return [event.name for event in translator.release(elapsed).observed]

    def from_the_owner(name):
        return defined(name), moved(name, "SUBMITTED_TO_WORKER", "FINISHED", workerId=raw("w"))

    assert names(*from_the_owner("a"), *from_the_owner("b")) == ["task.submitted"] * 2
    assert names(moved("a", "RUNNING"), elapsed=1) == ["task.running", "task.finished"]
    assert names(elapsed=5) == ["task.finished"]
    assert names(moved("b", "RUNNING")) == ["task.running"]
    assert names(*from_the_owner("b"), elapsed=5) == []


def test_waits_are_explained_as_far_as_the_records_go():
    node = [
        envelope("node_definition", nodeId=raw("n"), labels={"zone": "a"}),
        envelope("node_lifecycle", nodeId=raw("n"), stateTransitions=steps("ALIVE", resources={"CPU": 2})),
    ]
    needs = {
        "gpu": {"requiredResources": {"GPU": 1}},
        "zone": {"labelSelector": {"zone": "in(b, c)"}},
        "cpu": {"requiredResources": {"CPU": 2}, "labelSelector": {"zone": "!b"}},
    }
    items = [defined("argument"), moved("argument", "PENDING_ARGS_AVAIL")]
    for name, need in needs.items():
        items += [defined(name, **need), moved(name, "PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT")]
    items += [
        envelope("actor_definition", actorId=raw("a", 16), className="Big", requiredResources={"CPU": 3}),
        envelope("actor_lifecycle", actorId=raw("a", 16), stateTransitions=steps("PENDING_CREATION")),
    ]
    observed, _ = translate([body(*node, *items)])
    waits = {
        e.label: (e.reason, e.attributes.get("ruled_out")) for e in observed if e.name.endswith("waiting")
    }
    assert waits == {
        "argument": ("DEPENDENCY", None), "gpu": ("INFEASIBLE", {"no GPU": 1}),
        "cpu": ("RESOURCES_BUSY", None),
        "zone": ("INFEASIBLE", {"label zone": 1}), "Big": ("INFEASIBLE", {"too little CPU": 1}),
    }  # fmt: skip


def test_a_job_that_ends_leaves_nothing_running():
    ended = envelope(
        "driver_job_lifecycle", 1, jobId=raw("j", 4), stateTransitions=steps("FINISHED", seconds=1)
    )
    job = envelope("driver_job_definition", jobId=raw("j", 4))
    bodies = [body(job, defined("a"), moved("a", "RUNNING")), body(ended), body(*whole_task("other", 60))]
    observed, inferred = translate([*bodies, body(moved("a", "FINISHED", seconds=1))])
    assert [(event.name, event.label, event.reason) for event in inferred] == [
        ("task.cancelled", "a", "JOB_ENDED")
    ]
    assert len(named(observed, "task.finished", "a")) == 1


@pytest.mark.parametrize(
    ("error", "name", "reason"),
    [
        ({"errorType": "TASK_CANCELLED"}, "task.cancelled", "CANCELLED"),
        ({"errorType": "OUT_OF_MEMORY"}, "task.failed", "OUT_OF_MEMORY"),
        ({"errorType": "OBJECT_LOST"}, "task.failed", "DEPENDENCY_FAILED"),
        ({}, "task.failed", "WORKER_DIED"),
        ({"errorType": "NEW_IN_A_LATER_RAY"}, "task.failed", None),
    ],
)
def test_errors_become_reasons(error, name, reason):
    ending = translate([body(defined("a"), moved("a", "FAILED", rayErrorInfo=error))])[0][-1]
    assert (ending.name, ending.reason) == (name, reason)
    assert ending.message


def test_the_exception_is_the_one_after_the_last_frame():
    text = 'ray::f()\n  File "a.py", line 1\nKeyError: 1\n\n'
    text += 'ray::g()\n  File "b.py", line 2\n    go()\nmy.Bad: one\nNote: two'
    _, message, details = meanings.raised(text)
    assert (details["error_type"], message) == ("my.Bad", "my.Bad: one\nNote: two")


def test_submitted_jobs_and_placement_groups():
    group = {"placementGroupId": raw("g", 18)}
    failure = steps("PENDING") + steps("FAILED", seconds=2, message="exit 3", driverExitCode=3)
    stuck = steps("PENDING") + steps("PENDING", seconds=1, schedulingState="INFEASIBLE")
    placed = steps("PREPARED", "CREATED", seconds=2, bundlePlacements=[{"nodeId": raw("n")}])
    items = [
        envelope("submission_job_definition", submissionId="nightly", entrypoint="python x.py --key hunter2"),
        envelope("submission_job_lifecycle", submissionId="nightly", stateTransitions=failure),
        envelope("placement_group_definition", **group, name="g", bundles=[{"unitResources": {"GPU": 1}}]),
        envelope(
            "placement_group_lifecycle", **group,
            stateTransitions=stuck + placed,
        ),
    ]  # fmt: skip
    observed, _ = translate([body(*items)])
    assert sorted((event.name, event.label, event.reason) for event in observed) == [
        ("job.failed", "nightly", "EXIT_CODE"), ("job.pending", "nightly", None),
        ("placement_group.created", "g", None), ("placement_group.pending", "g", None),
        ("placement_group.waiting", "g", "INFEASIBLE"),
    ]  # fmt: skip
    assert "hunter2" not in repr(observed)


def test_a_second_ray_cluster_is_not_taken_for_a_repeat():
    observed, _ = translate([body(*whole_task("a", session=session)) for session in ("one", "two", "one")])
    first, second = named(observed, "task.finished")
    assert first.entity_id == hex_of("a") != second.entity_id
    assert first.job_id != second.job_id


def test_protobufs_own_field_names_are_read_too():
    def snake(value, key=""):
        if isinstance(value, list):
            return [snake(item) for item in value]
        if not isinstance(value, dict) or key in ("resources", "requiredResources", "labels"):
            return value
        return {re.sub("([A-Z])", r"_\1", name).lower(): snake(item, name) for name, item in value.items()}

    assert translate([body(*snake(json.loads(line))) for line in BODIES]) == translate(BODIES)


@pytest.mark.parametrize(
    "bad",
    [
        None, 7, {}, {**defined("x"), "timestamp": "yesterday"}, {**defined("x"), "timestamp": at(0)[:-1]},
        {**defined("x"), "timestamp": "9999-01-01T00:00:00Z"}, {**defined("x"), "taskDefinitionEvent": []},
        envelope("task_lifecycle", taskId="not base64!"), envelope("task_lifecycle"),
        moved("x", "RUNNING", taskAttempt=-1), moved("x", "RUNNING", taskAttempt=2**40),
        defined("x", requiredResources={"CPU": "many"}), envelope("obsray_user", name="task.finished"),
        defined("x", actorTaskName="\ud800"), defined("x", requiredResources={"CPU": float("nan")}),
    ],
)  # fmt: skip
def test_a_bad_event_is_counted_and_spoils_no_other(bad):
    reading = envelopes.read(body(defined("a"), bad, envelope("future"), defined("b")))
    assert (len(reading.envelopes), reading.bad, reading.skipped) == (2, 1, 1)
    assert reading.problem


@pytest.mark.parametrize("path", sorted((DATA / "awkward").iterdir()), ids=lambda path: path.stem)
def test_awkward_inputs_pass_the_fuzzers_checks(path):
    fuzz.check(path.read_bytes())
