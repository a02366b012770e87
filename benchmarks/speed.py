"""Steps per second beside Stable-Baselines3 and SBX, at the same work.

    python -m benchmarks.speed --script sac_v2 --size standard

Each contender trains in its own process, through its public interface, with the same environment, layers,
batch and threads, and one update of actor and critics per step. The environment is the stopwatch: it lets
one contender at a time take a slice of steps, so that a noisy machine slows them all alike.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

import gymnasium as gym
import tyro

RANDOM_STEPS, WARM_STEPS = 300, 100
CONTENDERS = "plainrl", "plainrl --compile", "stable_baselines3", "sbx"


@dataclass(frozen=True)
class Work:
    env_id: str
    hidden: int
    batch: int
    threads: int
    slice_steps: int


SIZES = {
    "small": Work("Pendulum-v1", 64, 128, 1, 500),
    "standard": Work("HalfCheetah-v5", 256, 256, 2, 200),
    "large": Work("Humanoid-v5", 256, 256, 2, 150),
}


class Stopwatch(gym.Wrapper):
    """After the warm-up and after each slice, report the time taken and wait for the next turn."""

    def __init__(self, env: gym.Env, pipe: Connection, slice_steps: int, born: float) -> None:
        super().__init__(env)
        self.pipe, self.slice_steps, self.start = pipe, slice_steps, born
        self.count = -RANDOM_STEPS - WARM_STEPS

    def step(self, action: Any) -> Any:
        if self.count >= 0 and self.count % self.slice_steps == 0:
            self.pipe.send(time.time() - self.start)
            self.pipe.recv()
            self.start = time.time()
        self.count += 1
        return self.env.step(action)


def train_ours(script: str, env: gym.Env, work: Work, steps: int, folder: str, compiled: bool) -> int:
    module = importlib.import_module(f"algos.{script}")
    args = module.Args(hidden=work.hidden, batch_size=work.batch, threads=work.threads, compile=compiled)
    args.total_timesteps, args.learning_starts, args.run_dir, args.device = steps, RANDOM_STEPS, f"{folder}/run", "cpu"
    envs = iter([env, gym.make(work.env_id)])  # the second one is for the final evaluation
    return module.train(args, lambda: next(envs))["updates"]


def train_peer(library: str, script: str, env: gym.Env, work: Work, steps: int) -> int:
    import torch

    torch.set_num_threads(work.threads)
    algorithm = getattr(importlib.import_module(library), {"sac_v2": "SAC", "ddpg": "DDPG"}[script])
    settings = dict(batch_size=work.batch, learning_starts=RANDOM_STEPS, train_freq=1, gradient_steps=1, device="cpu")
    model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [work.hidden] * 2}, seed=1, **settings)
    return model.learn(steps)._n_updates


def contend(name: str, script: str, work: Work, rounds: int, pipe: Connection, born: float) -> None:
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for threads: it uses the cores that it is given
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: work.threads])
    steps = RANDOM_STEPS + WARM_STEPS + rounds * work.slice_steps + 1
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as sys.stdout:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache", JAX_PLATFORMS="cpu")  # a cold start
        env = Stopwatch(gym.make(work.env_id), pipe, work.slice_steps, born)
        if name.startswith("plainrl"):
            pipe.send(train_ours(script, env, work, steps, folder, "--compile" in name))
        else:
            pipe.send(train_peer(name, script, env, work, steps))


def take_turn(pipe: Connection) -> float:
    pipe.send(None)
    return pipe.recv()


def main(
    script: Literal["sac_v2", "ddpg"] = "sac_v2",
    size: Literal["small", "standard", "large"] = "standard",
    rounds: int = 15,
) -> None:
    """Print a table of speeds, and of ratios as the median over the rounds with the range of the middle half."""
    work, context, pipes, warm_up = SIZES[size], multiprocessing.get_context("spawn"), {}, {}
    for name in CONTENDERS:
        pipes[name], far_end = context.Pipe()
        context.Process(target=contend, args=(name, script, work, rounds, far_end, time.time()), daemon=True).start()
        far_end.close()
        warm_up[name] = pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for turn in range(rounds):
        for name in CONTENDERS[:: -1 if turn % 2 else 1]:
            time.sleep(0.05)  # let the last contender's threads stop spinning
            seconds[name].append(take_turn(pipes[name]))
    updates = {name: take_turn(pipe) for name, pipe in pipes.items()}
    if len(set(updates.values())) != 1:
        sys.exit(f"The contenders did not do the same work. Updates: {updates}")

    print(f"{script}, {work}, {rounds} rounds, {updates['plainrl']} updates each\n")
    print("| contender | steps/s | × Stable-Baselines3 | × SBX | warm-up |\n|---|---|---|---|---|")
    for name, own in seconds.items():
        cells = [name, f"{work.slice_steps / statistics.median(own):.0f}"]
        for peer in CONTENDERS[2:]:
            low, median, high = statistics.quantiles([a / b for a, b in zip(seconds[peer], own, strict=True)])
            cells.append(f"{median:.2f} ({low:.2f} to {high:.2f})" if peer != name else "1")
        print("|", " | ".join(cells), f"| {warm_up[name]:.1f} s |")


if __name__ == "__main__":
    tyro.cli(main)
