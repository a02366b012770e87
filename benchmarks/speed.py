"""Steps per second beside Stable-Baselines3 (SB3), SBX and rltools, at the same work.

    python -m benchmarks.speed --scripts sac_v2 --sizes standard

Each contender trains in its own process, with the same environment, layers, batch and threads, and one update of
every network per step. The environment is the stopwatch: it lets one contender at a time take a slice of steps,
so that a noisy machine slows them all alike.
"""

import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import tyro

from benchmarks.envs import PixelPendulum, with_buttons
from benchmarks.helpers import tables
from benchmarks.helpers.contenders import Contender, launch

RANDOM_STEPS, WARM_STEPS, ENVS = 300, 50, 16
SIZES: dict[str, tuple[str, int, dict[str, Any]]] = {  # the task, the steps in a slice, and the settings
    "small": ("Pendulum-v1", 120, dict(hidden=64, batch_size=128)),
    "standard": ("HalfCheetah-v5", 50, dict(hidden=256, batch_size=256)),
    "large": ("Humanoid-v5", 30, dict(hidden=256, batch_size=256)),
    "pixels": ("pixels", 12, dict(hidden=256, batch_size=64, frames=3, buffer_size=5_000)),
}


class Stopwatch(gym.Wrapper):
    """After the warm-up and after each slice, report the time taken and wait for the next turn."""

    def __init__(self, env: gym.Env, pipe: Connection, slice_steps: int, born: float, timed: list[gym.Env]) -> None:
        super().__init__(env)
        self.pipe, self.slice_steps, self.start, self.timed = pipe, slice_steps, born, timed
        self.count = -RANDOM_STEPS - WARM_STEPS

    def step(self, action: Any) -> Any:
        self.timed[:] = self.timed or [self]  # of a contender's environments, the first to step keeps the time
        if self.timed[0] is self and self.count >= 0 and self.count % self.slice_steps == 0:
            self.pipe.send(time.time() - self.start)
            self.pipe.recv()
            self.start = time.time()
        self.count += 1
        return self.env.step(action)


def contend(
    pipe: Connection, born: float, name: str, script: str, size: str, rounds: int, threads: int, device: str
) -> None:
    (task, slice_steps, settings), timed = SIZES[size], list[gym.Env]()
    settings = settings | dict(threads=threads)
    steps = RANDOM_STEPS + WARM_STEPS + rounds * slice_steps + 1
    if script == "ac":
        steps, settings = (steps * ENVS, dict(hidden=settings["hidden"], threads=settings["threads"], num_envs=ENVS))
    else:
        settings = settings | dict(learning_starts=RANDOM_STEPS)
        settings |= dict(alpha=0, exploration_updates=1) if script == "soft_q" else {}

    def make_env() -> gym.Env:
        make = with_buttons if script in ("ac", "soft_q") else gym.make
        env = gym.wrappers.TimeLimit(PixelPendulum(64), 200) if task == "pixels" else make(task)
        return Stopwatch(env, pipe, slice_steps, born, timed)

    pipe.send(Contender(name, script, settings, steps, device=device).train(make_env))


def field(script: str, size: str, device: str) -> list[str]:
    """Who takes part. SBX has no A2C, and no DDPG for images. At width 64, --bf16 is --compile."""
    if device != "cpu":
        return ["plainrl --device cpu", "plainrl", "plainrl --compile", "plainrl --cuda-graph", "SB3"]
    ours = ["", " --compile"] if size == "small" else ["", " --bf16"]
    peers = ["SB3"] if script == "ac" or size == "pixels" else ["SB3", "SBX"] + ["rltools"] * (script == "sac_v2")
    return [f"plainrl{flag}" for flag in ours] + peers


def take_turn(pipe: Connection) -> Any:
    pipe.send(None)
    return pipe.recv()


def measure(
    script: str, size: str, rounds: int, names: list[str], threads: int, device: str = "cpu"
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """For each contender, the seconds of each turn, and those of its warm-up."""
    processes, pipes, warm_up = {}, {}, {}
    for name in names:
        processes[name], pipes[name] = launch(contend, name, script, size, rounds, threads, device)
        warm_up[name] = pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            time.sleep(0.02)  # let the last contender's threads stop spinning
            seconds[name].append(take_turn(pipes[name]))
    updates = {name: take_turn(pipe) for name, pipe in pipes.items()}
    for process in processes.values():
        process.join()
    if len(set(updates.values()) - {None}) != 1:
        sys.exit(f"The contenders did not do the same work. Updates: {updates}")
    return seconds, warm_up


def compare(script: str, size: str, rounds: int, names: list[str], threads: int, device: str) -> tables.Rows:
    seconds, warm_up = measure(script, size, rounds, names, threads, device)
    steps, rows = SIZES[size][1] * (ENVS if script == "ac" else 1), []
    for name, own in seconds.items():
        row = dict(script=script, size=size, contender=name) | {"steps/s": f"{steps / statistics.median(own):.0f}"}
        for peer in "SB3", "SBX", "rltools":
            if peer in names and "plainrl" in name:
                row[f"× {peer}"] = tables.ratio(seconds[peer], own)
        rows.append(row | {"warm-up": f"{warm_up[name]:.1f} s"})
    return rows


def main(
    scripts: tuple[Literal["sac_v2", "ddpg", "soft_q", "ac"], ...] = ("sac_v2", "ddpg", "soft_q", "ac"),
    sizes: tuple[Literal["small", "standard", "large", "pixels"], ...] = ("small", "standard", "large", "pixels"),
    rounds: int = 15,
    contenders: tuple[str, ...] = (),
    threads: int = 1,
    device: Literal["cpu", "cuda"] = "cpu",
    csv: Path | None = None,
) -> None:
    """Print speeds, and ratios as the median over the rounds with the range of the middle half.

    Args:
        contenders: for example plainrl "plainrl --compile" plainrl/sac_plus SB3; by default, all that can do the work
        threads: for each contender; 1 is our scripts' default
        device: where plainrl and SB3 train
        csv: also keep the rows in this file
    """
    for script in scripts:
        for size in sizes:
            if size != "pixels" or script == "ddpg":
                names = list(contenders) or field(script, size, device)
                rows = compare(script, size, rounds, names, threads, device)
                tables.show(rows, csv, ["script", "size", "contender"])


if __name__ == "__main__":
    tyro.cli(main)
