import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from obsray.serve.context import DeploymentID
from obsray.serve.control.reconciler import ScaleRefused
from obsray.serve.exceptions import RayServeException
from tests.serve.world import World, model

FIXTURES = Path(__file__).parent / "fixtures"
KINDS = ("application", "deployment", "settings")


def running(cpus=(100,), **options):
    world = World(cpus)
    world.deploy(model(version="1", **options))
    world.run(5)
    assert world.app.overview().status == "RUNNING"
    return world


def test_a_rolling_update_never_has_fewer_replicas_than_the_target_nor_many_more():
    world, counts = running(num_replicas=10), []
    world.deploy(model(version="2", num_replicas=10))
    world.run(check=lambda: counts.append(len(world.state().serving())))
    assert world.versions() == ["2"] * 10
    assert 10 <= min(counts) <= max(counts) <= 12
    assert world.state().stored.trigger == "CONFIG_UPDATE_COMPLETED"


def test_a_broken_version_is_given_up_and_touches_no_old_replica():
    world = running(num_replicas=2)
    old = set(world.state().stored.replicas)
    world.deploy(model(version="broken", num_replicas=2))
    world.run()
    overview = world.app.overview()
    assert overview.status == "DEPLOY_FAILED"
    assert "previous one serves on" in overview.message and "no weights" in overview.message
    assert set(world.state().stored.replicas) == old
    assert (
        len([event for event in world.named("replica.stopping") if event.fields["severity"] == "error"]) == 6
    )
    assert world.reconciler.next_due() is None


def test_after_a_failed_update_a_lost_replica_is_replaced_by_the_old_version():
    world = running()
    world.deploy(model(version="broken"))
    world.run()
    state = world.state()
    world.kill(state, state.serving()[0])
    world.run()
    assert world.versions() == ["1"]


@pytest.mark.parametrize(("version", "outcome"), [("2", "2"), ("broken", "1")])
def test_an_update_on_a_full_cluster_takes_the_old_replicas_place_one_at_a_time(version, outcome):
    world, counts = running(cpus=(3,), num_replicas=3), []
    world.deploy(model(version=version, num_replicas=3))
    world.run(check=lambda: counts.append(len(world.state().serving())))
    assert world.versions() == [outcome] * 3
    assert min(counts) == 2


def test_a_version_that_fits_nowhere_stops_nothing_and_says_what_it_lacks():
    world = running(cpus=(1,))
    world.deploy(model(version="2", ray_actor_options={"num_gpus": 1}))
    world.run()
    assert world.versions() == ["1"]
    assert "none that takes work has CPU: 1, GPU: 1" in world.app.overview().message


def test_a_new_user_config_restarts_nothing_and_a_broken_one_is_tried_once_and_undone():
    world = running(num_replicas=10, user_config="a")
    ids = set(world.state().stored.replicas)
    world.deploy(model(version="1", num_replicas=10, user_config="b"))
    world.run()
    before = len(world.named("replica.updating"))
    world.deploy(model(version="1", num_replicas=10, user_config="broken"))
    world.run()
    assert world.state().stored.status == "DEPLOY_FAILED"
    (tried,) = world.named("replica.updating")[before:]
    assert [pickle.loads(r.spec.user_config) for r in world.state().serving()] == ["b"] * 10
    assert ids - set(world.state().stored.replicas) == {tried.entity_id}


def test_replicas_on_a_draining_node_serve_until_their_replacements_are_up():
    world, counts = running(cpus=(4, 4), num_replicas=4), []
    world.deadlines["n1"] = world.now + 30
    world.run(5, check=lambda: counts.append(len(world.state().serving())))
    assert [replica.node_id for replica in world.state().serving()] == ["n0"] * 4
    assert min(counts) == 4


def test_with_nowhere_to_go_a_replica_stops_before_its_nodes_deadline():
    world = running(cpus=(0, 1))
    deadline = world.deadlines["n1"] = world.now + 30
    world.run(40)
    (stop,) = world.named("replica.stopping")
    assert deadline - 15 < stop.time < deadline - 5


def test_scaling_down_empties_other_nodes_before_the_head():
    world = running(cpus=(2, 2, 2), num_replicas=6)
    world.deploy(model(version="1", num_replicas=2))
    world.run(5)
    assert [replica.node_id for replica in world.state().serving()] == ["n0", "n0"]


def test_max_replicas_per_node_holds_and_is_named_as_the_obstacle():
    world = World((8, 8))
    world.deploy(model(num_replicas=3, max_replicas_per_node=1))
    world.run(10)
    assert sorted(replica.node_id for replica in world.state().serving()) == ["n0", "n1"]
    assert "max_replicas_per_node" in world.state().stored.message
    world.totals["n2"] = {"CPU": 8}
    world.run(5)
    assert world.state().stored.status == "HEALTHY"


def test_the_old_ingress_keeps_the_route_until_a_new_one_is_up():
    world = running()
    world.deploy(model(name="Front", version="broken"))
    world.run()
    assert [world.app.spec.ingress] == ["Model"]
    assert world.versions() == ["1"]
    world.deploy(model(name="Front", version="2"))
    world.run()
    assert [world.app.spec.ingress] == ["Front"]
    assert list(world.app.overview().deployments) == ["Front"]


def test_an_application_is_deleted_ingress_first_and_cannot_be_scaled_meanwhile():
    world = World()
    world.deploy(model(model(name="Back")), external_scaler_enabled=True)
    world.run(5)
    world.reconciler.delete("app")
    world.step()
    with pytest.raises(ScaleRefused, match="being deleted"):
        world.reconciler.scale(DeploymentID("Back", "app"), 3)
    world.run(5)
    assert [event.fields["label"] for event in world.named("deployment.stopped")] == ["Model", "Back"]
    assert not world.reconciler.applications and not world.values.keys(b"application/")


def test_settled_deployments_are_not_looked_at():
    world = World((300,))
    for number in range(100):
        options = {"autoscaling_config": {"max_replicas": 3}} if number % 2 else {}
        world.deploy(model(**options), name=f"app{number}")
    world.run(3)
    assert world.reconciler.next_due() is None
    assert not world.step(3600)
    world.deploy(model(num_replicas=2), name="app0")
    assert [change.app.stored.name for change in world.step(1)] == ["app0"]


ACTIONS = st.one_of(
    st.tuples(
        st.just("deploy"),
        st.sampled_from(["1", "2", "broken"]),
        st.integers(0, 4),
        st.sampled_from(["a", "b", "broken"]),
    ),
    st.tuples(st.sampled_from(["advance", "advance", "crash"]), st.integers(0, 9)),
    st.tuples(st.sampled_from(["run", "wait", "restart", "drain", "delete"])),
)


@settings(max_examples=150)
@given(st.lists(ACTIONS, max_size=40), st.sampled_from([(4, 2), (20, 20)]))
def test_whatever_happens_the_last_good_target_is_reached_and_the_controller_rests(actions, cpus):
    world = World(cpus)
    for kind, *args in actions:
        replicas = world.replicas()
        if kind == "deploy":
            world.deploy(model(version=args[0], num_replicas=args[1], user_config=args[2]))
        elif args and replicas:
            state, replica = replicas[args[0] % len(replicas)]
            if kind == "crash":
                world.kill(state, replica)
            else:
                world.advance(state, replica)
        elif kind == "run":
            world.run(2)
        elif kind == "restart":
            world.restart_controller()
        elif kind == "drain":
            world.deadlines.setdefault("n1", world.now + 30)
        elif kind == "delete":
            world.reconciler.delete("app")
        world.step(3 if kind == "wait" else 0.1)
    world.deploy(model(version="2", num_replicas=3, user_config="a"))
    world.run(30)
    assert world.versions() == ["2"] * 3
    assert world.app.overview().status == "RUNNING"
    assert world.reconciler.next_due() is None
    assert len(world.named("replica.starting")) - len(world.named("replica.stopped")) == 3
    latest = {}
    for event in world.events:
        if (version := event.fields["attributes"].get("version")) is not None:
            assert version > latest.get(event.entity_id, 0)
            latest[event.entity_id] = version


def format_1(**changes):
    records = {kind: json.loads((FIXTURES / f"{kind}-1.json").read_text()) for kind in KINDS}
    for kind, fields in changes.items():
        records[kind] = fields and records[kind] | fields
    return {f"{kind}/{r['id']}".encode(): json.dumps(r).encode() for kind, r in records.items() if r}


def test_state_stored_in_format_1_is_carried_on_from():
    world = World(stored=format_1())
    world.run(2)
    assert world.app.overview().deployments["Model"].replica_states == {"RUNNING": 1}
    assert (world.app.overview().status, world.app.overview().version, world.app.current.share) == (
        "RUNNING",
        1,
        1,
    )
    assert not world.named("replica.starting")
    assert world.settings.http.port == 8000
    assert {json.loads(value)["format"] for value in world.values.values()} == {2}
    world.deploy(model(version="2"))
    world.run(5)
    world.roll_back()
    world.run(5)
    assert world.versions() == ["1"]


@pytest.mark.parametrize("given_up", [False, True])
def test_format_1_is_carried_on_from_in_the_middle_of_an_update_and_after_a_failed_one(given_up):
    app = json.loads((FIXTURES / "application-1.json").read_text())
    new = app["spec"]["deployments"][0] | {"version": "0123456789ab"}
    new["options"] = new["options"] | {"version": "2"}
    status = "DEPLOY_FAILED" if given_up else "DEPLOYING"
    stored = format_1(
        application={"status": status, "spec": app["spec"] | {"deployments": [new]}},
        deployment={"spec": new, "rolling": True, "given_up": given_up, "message": "It was given up."},
    )
    world = World(stored=stored)
    world.run(10)
    assert (world.versions(), world.app.stored.status) == (
        (["1"], status) if given_up else (["2"], "RUNNING")
    )


def test_a_format_1_deployment_that_outlived_its_application_is_deleted():
    world = World(stored=format_1(application=None))
    world.run(2)
    assert len(world.named("replica.stopped")) == 1 and not world.reconciler.applications


def test_state_stored_in_format_2_in_the_middle_of_a_canary_is_carried_on_from():
    stored = json.loads((FIXTURES / "state-2.json").read_text())
    world = World(stored={key.encode(): json.dumps(value).encode() for key, value in stored.items()})
    world.run(90)
    assert world.versions() == ["2", "2"]
    assert world.named("application.canary_passed")[0].fields["attributes"]["requests"] == 50


def test_state_of_a_later_format_is_refused():
    with pytest.raises(RayServeException, match="format 3"):
        World(stored={b"settings/a": b'{"format": 3}'})
