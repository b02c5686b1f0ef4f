import itertools

from hypothesis import given, strategies as st

from obsray.history.merge import TASK_ENDINGS, TASK_PROGRESS, merge, merge_all
from obsray.history.model import Event
from obsray.telemetry import catalogue

_numbers = itertools.count(1)


def event(name, writer="owner", entity_id="e1", time=0, inferred=False, severity=None, **fields):
    spec, number = catalogue.events().get(name), next(_numbers)
    severity = severity or (spec.severity if spec else "info")
    return Event(
        number, f"{writer}:{number}", time, name, severity, "test", inferred, name.partition(".")[0],
        entity_id, state=spec and spec.state, **fields,
    )  # fmt: skip


@st.composite
def any_events(draw):
    names = [*TASK_PROGRESS, *TASK_ENDINGS, "node.alive", "node.warning", "node.dead", "user.note"]
    names += [name for name in catalogue.events() if name.startswith(("actor.", "object.", "queue."))]
    return [
        event(
            name, draw(st.sampled_from("ab")), draw(st.sampled_from(["e1", "e2"])), draw(st.integers(0, 5)),
            inferred=draw(st.booleans()), attempt=draw(st.integers(0, 1)),
            reason=draw(st.sampled_from([None, "KILLED"])),
            attributes=draw(st.dictionaries(st.sampled_from(["version", "x"]), st.integers(0, 3))),
        )
        for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=12))
    ]  # fmt: skip


@given(any_events(), st.data())
def test_order_of_arrival_and_duplicates_change_nothing(events, data):
    again = data.draw(st.lists(st.sampled_from(events), max_size=6))
    assert merge_all(data.draw(st.permutations(events + again))) == merge_all(events)


@given(any_events(), st.data())
def test_clocks_do_not_decide_the_state(events, data):
    def states():
        return [(r.entity, r.entity_id, r.state, r.event_id) for r in merge_all(events) if r.state]

    before = states()
    for each in events:
        each.time = data.draw(st.integers(0, 100))
    assert states() == before


@given(any_events())
def test_an_observed_ending_is_final(events):
    ending = event("task.finished", attempt=0)
    others = [e for e in events if e.entity == "task" and (e.inferred or e.name not in TASK_ENDINGS)]
    record = merge([ending, *others])
    assert (record.state, record.inferred, record.open, record.event_id) == (
        "FINISHED",
        False,
        False,
        ending.id,
    )
    assert sum(step.name in TASK_ENDINGS for step in record.transitions) == 1


def test_two_attempts_give_the_same_records_in_every_order():
    events = [
        event(name, "worker" if name == "task.running" else "owner", attempt=attempt, time=9 - attempt)
        for attempt, ending in enumerate(["task.failed", "task.finished"])
        for name in ("task.submitted", "task.running", ending)
    ]
    expected = merge_all(events)
    assert [[step.state for step in record.transitions] for record in expected] == [
        ["PENDING", "RUNNING", "FAILED"],
        ["PENDING", "RUNNING", "FINISHED"],
    ]
    for order in itertools.permutations(events):
        assert merge_all([*order, *order[:3]]) == expected


def test_versions_let_an_actor_return_to_an_earlier_state():
    names = ["actor.pending", "actor.alive", "actor.restarting", "actor.alive", "actor.alive"]
    versions = [1, 2, 3, 4, 4]  # A restarted GCS can write its last change again.
    record = merge(event(name, attributes={"version": v}) for name, v in zip(names, versions, strict=True))
    assert [step.state for step in record.transitions] == ["PENDING", "ALIVE", "RESTARTING", "ALIVE"]


def test_a_later_version_outranks_an_inferred_ending():
    guess = event("actor.dead", inferred=True, attributes={"version": 2})
    assert merge([event("actor.alive", attributes={"version": 2}), guess]).state == "DEAD"
    assert merge([event("actor.alive", attributes={"version": 3}), guess]).state == "ALIVE"


def test_a_task_can_block_again():
    events = [event(f"task.{name}") for name in ("running", "blocked", "unblocked", "blocked")]
    assert merge(events).last == "task.blocked"


def test_a_pending_task_is_on_no_node():
    submitted = event("task.submitted", node_id="owners")
    assert merge([submitted]).node_id is None
    assert merge([submitted, event("task.running", node_id="other", worker_id="w")]).node_id == "other"


def test_a_repeated_warning_is_a_count_and_leaves_the_reason_alone():
    warnings = [event("node.warning", time=time, message="small /dev/shm") for time in (7, 3, 5)]
    record = merge([event("node.draining", reason="PREEMPTED"), *warnings, warnings[0]])
    assert (record.state, record.reason, record.message) == ("DRAINING", "PREEMPTED", None)
    assert [(r.message, r.count, r.first, r.last) for r in record.repeats] == [("small /dev/shm", 3, 3, 7)]


def test_only_warnings_of_users_are_folded():
    events = [event("user.slow", entity_id=None, severity=s) for s in ("warning", "warning", "info", "info")]
    assert [record.repeats[0].count for record in merge_all(events)] == [2, 1, 1]
