import pytest
from hypothesis import given, strategies as st

from obsray.serve import series
from obsray.serve.config import AutoscalingPolicy
from obsray.serve.context import DeploymentID
from obsray.serve.wire import Report
from tests.serve.world import World, model

KEY = DeploymentID("Model", "app")


def autoscaled(**config):
    world = World()
    defaults = {"max_replicas": 10, "upscale_delay_s": 0, "downscale_delay_s": 0}
    world.deploy(model(autoscaling_config=defaults | config))
    world.run(1.5)
    return world


def load(world, seconds, running, queued=0):
    for _ in range(seconds):
        report = Report("caller", False, [(-30, running), (0, running)], [(-30, queued), (0, queued)])
        world.reconciler.scaler.report(KEY, report, world.now)
        world.run(1)
    return world.state().stored.wanted


@given(st.lists(st.tuples(st.floats(0.001, 2), st.integers(0, 50)), min_size=1, max_size=14))
def test_a_meter_keeps_the_exact_mean_however_short_the_requests(steps):
    meter, now, area = series.LoadMeter(0, 30), 0.0, 0.0
    for seconds, level in steps:
        meter.set(now, level)
        now, area = now + seconds, area + seconds * level
    assert series.aggregate(meter.series(now), "mean") == pytest.approx(area / now, abs=1e-6)


def test_a_meter_forgets_what_is_older_than_the_look_back_period():
    meter = series.LoadMeter(0, 30)
    for tick in range(100_000):
        meter.set(tick / 100, tick % 7)
    assert len(meter.series(1000)) < 70
    meter.set(1000, 0)
    assert {value for _, value in meter.series(1031)} == {0}


def test_series_are_added_as_step_functions_before_they_are_aggregated():
    summed = series.add([[(0, 4), (10, 0), (20, 0)], [(0, 0), (10, 6), (20, 6)], [(-50, 1)]])
    assert [series.aggregate(summed, how) for how in ("mean", "max", "min")] == [6, 7, 5]


def test_a_decision_records_its_figures():
    world = autoscaled()
    assert load(world, 1, running=3, queued=2) == 3
    fields = world.named("deployment.scaled")[-1].fields
    expected = {
        "from": 1,
        "to": 3,
        "ongoing_requests": 5,
        "queued_requests": 2,
        "desired": 2.5,
        "aggregation": "mean",
    }
    assert expected.items() <= fields["attributes"].items()
    assert fields["message"].startswith(
        "5 ongoing requests (2 of them queued; the mean over 30 s) at a target of 2"
    )


def test_requests_that_both_ends_report_are_counted_once():
    world = autoscaled()
    world.reconciler.scaler.report(KEY, Report("replica", True, [(-30, 6), (0, 6)]), world.now)
    assert load(world, 2, running=6) == 3


def test_a_direction_must_hold_for_the_whole_delay():
    world = autoscaled(upscale_delay_s=10, downscale_delay_s=20)
    assert load(world, 8, running=8) == 1
    assert load(world, 1, running=2) == 1
    assert load(world, 8, running=8) == 1
    assert load(world, 3, running=8) == 4
    assert load(world, 18, running=2) == 4
    assert load(world, 4, running=2) == 1


def test_zero_is_reached_from_one_and_left_without_delay():
    world = autoscaled(
        min_replicas=0,
        initial_replicas=4,
        upscale_delay_s=100,
        downscale_delay_s=2,
        downscale_to_zero_delay_s=9,
    )
    assert [load(world, seconds, 0) for seconds in (3, 5, 5)] == [1, 1, 0]
    world.reconciler.scaler.report(
        KEY, Report("caller", False, [(-30, 0), (0, 0)], [(-30, 0), (0, 1)]), world.now
    )
    world.step()
    assert world.state().stored.wanted == 1


def test_factors_damp_each_step_but_never_stall_it():
    world = autoscaled(upscaling_factor=0.5, downscaling_factor=0.01, max_replicas=8)
    load(world, 10, running=18)
    load(world, 20, running=2)
    targets = [event.fields["attributes"]["to"] for event in world.named("deployment.scaled")]
    assert targets == [1, 5, 7, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_silent_caller_stops_counting():
    world = autoscaled(metrics_interval_s=1)
    assert load(world, 1, running=8) == 4
    world.run(12)
    assert world.state().stored.wanted == 1
    assert world.reconciler.next_due() is None


def test_a_custom_policy_keeps_its_state_gets_custom_metrics_and_stays_in_bounds():
    def by_memory(ctx, step):
        calls = ctx.policy_state.get("calls", 0) + 1
        return (sum(ctx.aggregated_metrics.get("memory", {}).values()) * step if calls > 2 else 1), {
            "calls": calls
        }

    world = autoscaled(policy={"policy_function": by_memory, "policy_kwargs": {"step": 4}})
    world.reconciler.scaler.report(
        KEY, Report("replica", True, [], custom={"memory": [(-1, 3), (0, 3)]}), world.now
    )
    world.run(2)
    assert (
        world.named("deployment.scaled")[-1].fields["message"]
        == "The policy by_memory asked for 12; max_replicas is 10."
    )


@pytest.mark.parametrize("policy", [lambda ctx: 1 / 0, lambda ctx: 3, lambda ctx: (float("nan"), {})])
def test_a_failing_policy_is_reported_once_and_changes_nothing(policy):
    world = autoscaled(policy={"policy_function": policy}, initial_replicas=2)
    world.run(10)
    assert len(world.named("deployment.policy_failed")) == 1
    assert world.state().stored.wanted == 2


def test_an_application_policy_decides_for_its_deployments_together():
    def twice_the_front(contexts):
        front = contexts[DeploymentID("Model", "app")]
        return {front.deployment_id: 2, DeploymentID("Back", "app"): 2 * front.current_num_replicas}, {}

    config = {"max_replicas": 10, "upscale_delay_s": 0}
    back, other = (
        model(name="Back", autoscaling_config=config),
        model(name="Other", autoscaling_config=config),
    )
    world = World()
    policy = AutoscalingPolicy(policy_function=twice_the_front)
    world.deploy(model(back, other, autoscaling_config=config), autoscaling_policy=policy)
    world.run(5)
    assert [len(world.state(name).serving()) for name in ("Model", "Back", "Other")] == [2, 4, 1]


def test_a_restarted_controller_keeps_the_autoscaled_target():
    world = autoscaled(downscale_delay_s=60)
    load(world, 2, running=8)
    world.restart_controller()
    world.run(5)
    assert len(world.state().serving()) == 4
