"""Runners and learners as actors. Each imports torch, so the tests start few."""

import os
import signal

import numpy as np
import pytest

import obsray
from obsray import tune
from obsray.rllib.algorithms import Algorithm, PPOConfig
from tests.rllib.environments import Echo
from tests.rllib.test_algorithms import dqn, ppo, running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def phases_of(entity_id):
    """For each iteration of an algorithm, the spans under it."""
    history = obsray.events.open_history()
    spans = history.spans()
    roots = [span for span in spans if entity_id in str(span["attributes"])]
    return [[span for span in spans if span["parent_span_id"] == root["span_id"]] for root in roots]


def test_training_goes_on_when_a_runner_dies_and_its_replacement_gets_the_weights():
    with running(ppo(Echo, lr=0.05).env_runners(num_env_runners=2)) as algorithm:
        group = algorithm.env_runner_group
        algorithm.train()
        pids = group.foreach_env_runner(lambda runner: os.getpid())
        os.kill(pids[0], signal.SIGKILL)
        with pytest.warns(UserWarning, match="EnvRunner 1 died and is replaced"):
            result = algorithm.train()
        assert result["env_runners"]["num_env_steps_sampled"] == 256
        assert result["fault_tolerance"] == {"num_healthy_workers": 1, "num_remote_worker_restarts": 1}
        wait_until(lambda: len(group.foreach_env_runner(lambda runner: None)) == 2, 120)
        ours = algorithm.get_module().get_state()
        for theirs in group.foreach_env_runner(lambda runner: runner.module.get_state()):
            assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
        assert [algorithm.train() for _ in range(4)][-1]["env_runners"]["episode_return_mean"] > 0.8
        answer = obsray.why("PPO")
        assert "EnvRunners have failed 1 time" in answer.summary
        assert "SIGKILL" in str(answer)
    phases = [[span["name"] for span in children] for children in phases_of(answer.entity_id)]
    assert phases == [["sampling", "learning", "weight_sync"]] * 6
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


def test_short_steps_are_summed_into_one_span_for_each_phase():
    with running(dqn(Echo)) as algorithm:
        algorithm.train()
    [children] = phases_of(obsray.why("DQN").entity_id)
    assert [span["name"] for span in children] == ["sampling", "learning", "weight_sync"]


def test_two_learners_reach_the_same_weights_as_one_on_the_same_batch():
    config = dqn(Echo).training(train_batch_size=32)
    with running(config) as one, running(config.learners(num_learners=2)) as two:
        one.train()
        two.set_state(one.get_state())
        for _ in range(3):
            batch = one.local_replay_buffer.sample(32, beta=1)[1]
            assert two.learn(batch)["td_error"] == pytest.approx(one.learn(batch)["td_error"], abs=1e-5)
        expected = one.get_weights()["default_policy"]
        for weights in two.learner_group.foreach_learner(lambda learner: learner.module.get_state()):
            for name, array in expected.items():
                assert weights[name] == pytest.approx(array, abs=1e-4)
        assert two.train()["learners"]["default_policy"]["num_target_updates"] > 0


def test_an_algorithm_is_a_trainable_with_an_environment_registered_in_the_driver(tmp_path):
    tune.register_env("echo", lambda config: Echo())
    config = ppo("echo").training(lr=tune.grid_search([0.0, 0.05]))
    search = tune.TuneConfig(
        "max", "env_runners/episode_return_mean", max_concurrent_trials=1, reuse_actors=True
    )
    settings = tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 4}, verbose=0)
    grid = tune.Tuner("PPO", param_space=config, tune_config=search, run_config=settings).fit()
    assert not grid.errors
    best = grid.get_best_result()
    assert best.config["lr"] == 0.05
    with running(Algorithm.from_checkpoint(best.checkpoint)) as algorithm:
        assert algorithm.train()["env_runners"]["episode_return_mean"] > 0.7
        assert algorithm.iteration == 5


def test_a_trial_reserves_room_for_every_runner_and_learner():
    config = PPOConfig().learners(num_learners=2, num_gpus_per_learner=1)
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1)
    assert config.algo_class.default_resource_request(config.to_dict()).required_resources == {
        "CPU": 4,
        "GPU": 2,
    }
