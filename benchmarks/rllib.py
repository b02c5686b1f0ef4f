"""RLlib: how long PPO and DQN take to learn, with PPO on CartPole beside Ray's RLlib.

    python -m benchmarks.rllib [cartpole] [dqn] [pendulum] [--seeds 1 2 3] [--no-ray] [--quick]

Ray needs over two minutes a seed, so by default it runs the first seed only; `--all-ray` runs each.
"""

import argparse
import contextlib
import importlib
import sys
import time
from pathlib import Path

if not __package__:
    # Run as a file, as the harness does: this folder would hide packages that share a benchmark's name.
    sys.path[0] = str(Path(__file__).parent.parent)

import psutil

from benchmarks import harness

GOALS = {"cartpole": 450, "dqn": 200, "pendulum": -400}
STEP_LIMITS = {"cartpole": 300_000, "dqn": 60_000, "pendulum": 300_000}


def configure(task: str, package: str):
    """The same settings for both engines."""
    algorithms = f"{package}.rllib.algorithms"
    if task == "dqn":
        return (
            importlib.import_module(f"{algorithms}.dqn").DQNConfig()
            .environment("CartPole-v1")
            .training(n_step=3, train_batch_size_per_learner=64, target_network_update_freq=250, hiddens=[64])
            .training(epsilon=[(0, 1.0), (5000, 0.02)], lr=1e-3)
            .rl_module(model_config={"fcnet_hiddens": [64], "fcnet_activation": "relu"})
        )  # fmt: skip
    config = importlib.import_module(f"{algorithms}.ppo").PPOConfig().env_runners(num_env_runners=2)
    if task == "cartpole":
        return (
            config.environment("CartPole-v1")
            .training(lr=1e-3, lambda_=0.95, num_epochs=10, minibatch_size=256, vf_clip_param=1e6)
            .training(clip_param=0.2, use_kl_loss=False)
            .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
        )
    return (
        config.environment("Pendulum-v1")
        .env_runners(num_envs_per_env_runner=10)
        .training(lr=1e-3, gamma=0.95, lambda_=0.9, num_epochs=10, minibatch_size=256, vf_clip_param=1e6)
        .training(clip_param=0.2, use_kl_loss=False)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "free_log_std": True})
    )


def cpu_seconds() -> float:
    """Of this process and all that it has started, so that a busy machine does not count."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def learn(task: str, seed: int, limit: int) -> None:
    """The program that both engines run. The time is from `build_algo` until the goal is reached."""
    ray = harness.engine()
    config = configure(task, sys.argv[1]).debugging(seed=seed)
    ray.init(num_cpus=2)
    started, cpu = time.perf_counter(), cpu_seconds()
    algorithm, returns, steps = config.build_algo(), [], 0
    while steps < limit and not (returns and returns[-1] >= GOALS[task]):
        result = algorithm.train()
        returns.append(result["env_runners"]["episode_return_mean"])
        steps = result["num_env_steps_sampled_lifetime"]
    spent = {"seconds": time.perf_counter() - started, "cpu": cpu_seconds() - cpu}
    harness.report(**spent, steps=steps, first=returns[0], last=returns[-1])
    algorithm.stop()
    ray.shutdown()


def main() -> None:
    if sys.argv[1:2] in (["obsray"], ["ray"]):
        return learn(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="cartpole, dqn or pendulum; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--quick", action="store_true", help="one seed, and 4,000 steps")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--all-ray", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(GOALS):
        parser.error(f"no such task: {', '.join(unknown)}")
    rows = []
    for task in options.tasks or GOALS:
        for seed in options.seeds[: 1 if options.quick else None]:
            with_ray = (
                task == "cartpole" and not options.no_ray and (options.all_ray or seed == options.seeds[0])
            )
            for engine in ("obsray", "ray") if with_ray else ("obsray",):
                got = harness.run(
                    Path(__file__), engine, task, seed, 4000 if options.quick else STEP_LIMITS[task]
                )
                figures = (f"{got[name]:.0f}" for name in ("first", "last", "steps"))
                rows.append(
                    [task, GOALS[task], seed, engine, *figures, f"{got['seconds']:.1f}", f"{got['cpu']:.1f}"]
                )
    header = [
        "task",
        "goal",
        "seed",
        "engine",
        "first return",
        "last return",
        "steps",
        "seconds",
        "CPU seconds",
    ]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
