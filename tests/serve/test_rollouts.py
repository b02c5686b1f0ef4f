"""Versions and canaries, in the deciding code alone."""

import importlib
import os
import random

import pytest

from obsray import serve
from obsray.serve.canary import Tally, bucket, judge
from obsray.serve.exceptions import RayServeException
from obsray.serve.routing.balancer import Ticket
from obsray.serve.routing.versions import VersionChooser
from obsray.serve.wire import Table, VersionRoute
from tests.serve.simulation import simulate
from tests.serve.world import World, model


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("OBSRAY_TEST_SEEDS", "30"))), 577}))
def test_no_simulated_answer_mixes_versions_and_each_event_is_written_once(seed):
    assert simulate(seed)["answered"] > 0


def pair(front="1", back="1", count=1, **options):
    behind = model(name="Back", version=back, num_replicas=count, **options)
    return model(behind, name="Front", version=front, num_replicas=count)


def running(app, cpus=(100,)):
    world = World(cpus)
    world.deploy(app)
    world.run(5)
    assert world.app.stored.status == "RUNNING"
    return world


def ids(world, name):
    return set(world.state(name).stored.replicas)


def test_on_a_full_cluster_both_stages_roll_together_and_some_version_is_always_open():
    world, shares = running(pair(count=4), cpus=(8,)), []

    def check():
        assert sum(version.share for version in world.app.active) == pytest.approx(1)
        assert all(world.app.rollout.can_serve(version) for version in world.app.active if version.share)
        shares.append(world.app.version(2).share)

    world.deploy(pair("2", "2", count=4))
    world.run(check=check)
    assert sorted(set(shares)) == [0, 0.25, 0.5, 0.75, 1]
    assert (world.versions("Front"), world.versions("Back")) == (["2"] * 4, ["2"] * 4)


def test_a_version_that_cannot_fit_takes_no_request_and_no_replica_until_a_node_comes():
    world = running(pair(count=2), cpus=(5,))
    old = ids(world, "Front") | ids(world, "Back")
    world.deploy(pair("2", "2", count=3))
    world.run()
    assert "no room for 1 more of the replicas of" in world.app.stored.message
    assert old <= ids(world, "Front") | ids(world, "Back") and world.app.current.share == 1
    world.totals["n1"] = {"CPU": 1}
    world.run()
    assert (world.app.stored.status, world.versions("Back")) == ("RUNNING", ["2"] * 3)


def test_a_version_that_cannot_fit_is_undone_if_it_has_taken_the_room_of_the_old():
    world = running(pair(), cpus=(2,))
    world.deploy(pair("2", "2", count=3))
    world.run(5)
    world.kill(world.state("Back"), world.state("Back").serving()[0])
    world.run()
    assert world.named("application.deploy_failed")[0].fields["reason"] == "NO_ROOM"
    assert (world.versions("Front"), world.versions("Back")) == (["1"], ["1"])


@pytest.mark.parametrize("canary", [None, serve.Canary()])
def test_the_room_that_a_shrinking_deployment_frees_is_counted_from_the_start(canary):
    def app(fronts, backs, version):
        return model(
            model(name="Back", version=version, num_replicas=backs),
            name="Front",
            version="1",
            num_replicas=fronts,
        )

    def check():
        assert not world.app.rollout.lacking

    world = running(app(3, 1, "1"), cpus=(5,))
    world.deploy(app(1, 4, "2"), canary=canary)
    check()
    world.run(20, check)
    assert world.versions("Back") == (["1", "2"] if canary else ["2"] * 4)


def test_a_canary_never_takes_an_old_versions_last_replica():
    world = running(pair(), cpus=(2,))
    world.deploy(pair(back="2"), canary=serve.Canary())
    world.run()
    assert "A canary runs beside the old version" in world.app.stored.message
    assert world.versions("Back") == ["1"]


def test_requests_wait_for_a_new_config_only_once_all_else_is_up_unless_a_constructor_needs_it():
    world = running(pair(user_config="a"))
    world.deploy(pair(front="slow", user_config="b"))
    world.run(20)
    assert world.app.current.share == 1
    world.app.waited_for("Back", [world.state("Front").stored.spec.variant])
    world.run(3)
    assert world.state("Back").serving(world.state("Back").stored.spec.variant)


def test_a_deployment_without_a_version_keeps_its_replicas_unless_it_or_a_module_changed(
    tmp_path, monkeypatch
):
    def app(factor):
        class Front:
            pass

        return serve.deployment(Front).bind(model(factor, name="Back"))

    def replaced(made):
        before = {name: ids(world, name) for name in ("Front", "Back")}
        world.deploy(made)
        world.run(5)
        return [name for name in before if ids(world, name) != before[name]]

    (tmp_path / "weights.py").write_text("SCALE = 1")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    importlib.invalidate_caches()
    world = running(app(1))
    assert replaced(app(2)) == ["Back"]
    assert replaced(app(2)) == ["Front", "Back"]
    (tmp_path / "weights.py").write_text("SCALE = 100")
    assert replaced(app(3)) == ["Front", "Back"]


def test_rollbacks_go_further_back_and_the_versions_say_what_changed():
    world = running(pair())
    with pytest.raises(RayServeException, match="can be restored: 1"):
        world.roll_back()
    for app in (pair(back="2"), pair(back="broken"), pair(back="2", count=2)):
        world.deploy(app)
        world.run(20)
    assert world.app.version(2).changes == ["Back: new replicas, version from 1 to 2"]
    assert world.app.version(4).changes == [f"{name}: num_replicas from 1 to 2" for name in ("Back", "Front")]
    for expected in (["2"], ["1"]):
        world.roll_back()
        world.run(10)
        assert world.versions("Back") == expected
    assert [v.state for v in world.app.stored.versions[2:]] == ["FAILED", "REPLACED", "REPLACED", "CURRENT"]
    with pytest.raises(RayServeException, match="cannot go back to version 3"):
        world.roll_back(3)


def test_a_rollback_to_a_version_that_is_still_finishing_takes_over_its_replicas_and_requests():
    world = running(pair())
    old, world.has_requests = ids(world, "Back"), lambda version: version.number == 1
    world.deploy(pair(back="2"))
    world.run(5)
    assert world.app.version(1).active and world.app.current.number == 2
    world.roll_back()
    world.run(5)
    assert (world.app.stored.status, ids(world, "Back")) == ("RUNNING", old)


def tally(count, seconds=0.02, errors=0, slow=0, hung=0):
    return Tally(
        errors, "KeyError", {bucket(seconds): count - errors - slow, bucket(5): slow}, {bucket(9): hung}
    )


@pytest.mark.parametrize(("new", "old", "elapsed", "verdict"), [
    (tally(100), tally(900), 59, "goes on"),
    (tally(100, errors=2), tally(900), 60, None),
    (tally(100, errors=3), tally(900), 30, "goes on"),
    (tally(100, errors=3), tally(900), 60, "CANARY_ERRORS"),
    (tally(5, errors=5), tally(45), 1, "CANARY_ERRORS"),
    (tally(100, errors=24), tally(900, errors=180), 60, None),
    (tally(100, 0.035), tally(900), 60, None),
    (tally(100, 0.06), tally(900), 5, "goes on"),
    (tally(100, 0.06), tally(900), 20, "CANARY_LATENCY"),
    (tally(100, slow=2), tally(900), 60, None),
    (tally(100, slow=20), tally(900), 60, "CANARY_LATENCY"),
    (tally(0, hung=50), tally(900), 20, "CANARY_LATENCY"),
    (tally(9), tally(81), 60, "TOO_FEW_REQUESTS"),
    (tally(50), tally(2), 60, "TOO_FEW_REQUESTS"),
    (Tally(), Tally(), 60, "TOO_FEW_REQUESTS"),
])  # fmt: skip
def test_a_canary_is_judged_against_the_old_version(new, old, elapsed, verdict):
    found = judge(serve.Canary(), new, old, elapsed)
    assert (found.reason if found else "goes on") == verdict


def test_a_canary_gets_its_share_to_within_one_request_even_from_callers_that_make_only_one():
    def chosen(seed, count):
        chooser, tickets = VersionChooser(random.Random(seed)), [Ticket("") for _ in range(count)]
        chooser.update(Table(routes=[VersionRoute("1:a", 0.9, "old"), VersionRoute("2:b", 0.1, "new")]))
        for ticket in tickets:
            chooser.choose(ticket)
        return sum(ticket.route.variant == "new" for ticket in tickets)

    assert all(abs(chosen(seed, 55) - 5.5) <= 1 for seed in range(20))
    assert 70 < sum(chosen(seed, 1) for seed in range(1000)) < 130
