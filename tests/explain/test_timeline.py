import itertools

from hypothesis import given, strategies as st

from obsray.explain import perfetto
from obsray.explain.attempts import Attempt
from obsray.explain.critical_path import critical_path
from tests.explain.story import Story


def attempt(name, submitted, started, ended, worker=None, number=0, **relations):
    return Attempt(
        name, number, name, "FINISHED", None, "j", "n", worker or name, submitted, started, ended, **relations
    )


def steps(*attempts):
    return [(each.attempt.label, each.after, each.waited, each.ran) for each in critical_path(attempts)]


def test_the_path_goes_through_the_last_argument():
    assert steps(
        attempt("quick", 0, 1, 3),
        attempt("slow", 0, 2, 10),
        attempt("join", 1, 11, 12, arguments=("slow", "quick")),
    ) == [("slow", "start", 2, 8), ("join", "argument", 1, 1)]


def test_the_path_goes_through_a_busy_worker_a_retry_and_the_driver():
    assert steps(
        attempt("first", 0, 0, 5, "w"),
        attempt("second", 1, 5, 7, "w"),
        attempt("second", 7, 8, 9, "v", number=1),
        attempt("later", 20, 21, 22),
    ) == [
        ("first", "start", 0, 5),
        ("second", "worker", 0, 2),
        ("second", "retry", 1, 1),
        ("later", "driver", 12, 1),
    ]


def test_a_parent_is_split_around_the_child_that_it_waited_for():
    assert steps(attempt("parent", 0, 0, 10), attempt("child", 2, 3, 9, parent="parent")) == [
        ("parent", "start", 0, 2),
        ("child", "parent", 1, 6),
        ("parent", "child", 0, 1),
    ]


@st.composite
def jobs(draw, skew=0):
    made = []
    for index in range(draw(st.integers(1, 8))):
        arguments = draw(st.lists(st.sampled_from(made), max_size=2)) if made else []
        submitted = draw(st.integers(0, 20))
        started = max([submitted, *(each.ended for each in arguments)]) + draw(st.integers(-skew, 3))
        parent = draw(st.sampled_from([None, *(each.task_id for each in made)])) if skew else None
        relations = {"arguments": tuple(each.task_id for each in arguments), "parent": parent}
        ended = started + draw(st.integers(0, 9))
        made.append(attempt(f"t{index}", submitted, started, ended, draw(st.sampled_from("vw")), **relations))
    return made


@given(jobs())
def test_the_path_accounts_for_all_the_time_from_its_start_to_the_end(job):
    path = critical_path(job)
    assert (
        sum(each.waited + each.ran for each in path) == max(a.ended for a in job) - path[0].attempt.submitted
    )


@given(jobs(skew=30))
def test_clocks_that_disagree_give_no_negative_time(job):
    assert all(each.waited >= 0 and each.ran >= 0 for each in critical_path(job))


EMPTY = Story()


@given(jobs())
def test_slices_on_one_track_never_overlap(job):
    scaled = [each._replace(started=each.started * 1000, ended=each.ended * 1000) for each in job]
    records = list(perfetto.trace(scaled, EMPTY.evidence()))
    slices = sorted((r["tid"], r["ts"], r["ts"] + r["dur"]) for r in records if r["ph"] == "X")
    assert len(slices) == len(job)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(slices))
    assert {tid for tid, _, _ in slices} == {r["tid"] for r in records if r["name"] == "thread_name"}
