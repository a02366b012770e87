"""Seconds on one core from the start of a process to a good return: sac_plus.py against SBX and Stable-Baselines3.

    python -m benchmarks.race --tasks Hopper-v5 --out runs/race.csv

Imports and compilation count. Now and then the clock stops, and the greedy policy plays the same episodes for everyone.
Ours runs first. A peer is stopped once it has lost by a set factor. Repeat the command to go on.
"""

import json
import math
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmarks.helpers import standings, tables
from benchmarks.helpers.contenders import Contender, launch
from benchmarks.helpers.standings import OURS, TARGETS

EVERY, EPISODES = 2_500, 10  # steps between tests, and the episodes of each
MOST_STEPS = 1_000_000
PEERS = (
    "SBX CrossQ, our settings",
    "SBX SAC, our settings",
    "SBX CrossQ, published",
    "SBX SAC, published",
    "SB3 SAC, published",
)


def enter(entry: str, task: str, seed: int) -> Contender:
    """The published settings are RL Baselines3 Zoo's, but for CrossQ's critics, which have SBX's default width."""
    if entry == OURS:
        return Contender("plainrl --bf16", "sac_plus", dict(threads=1), MOST_STEPS, seed)
    library, algorithm = entry.partition(",")[0].split()
    settings: dict[str, Any] = dict(threads=1, algorithm=algorithm, hidden=256, learning_starts=10_000)
    if entry.endswith("our settings"):
        entropy = -gym.spaces.flatdim(gym.make(task).action_space) / 2
        n_steps = 1 if task.startswith("HalfCheetah") else 5  # as in sac_plus.py, 1 where nothing falls
        own = dict(gamma=0.995, n_steps=n_steps, policy_delay=2, ent_coef="auto_0.02", target_entropy=entropy)
        settings |= dict(q_lr=1e-3, batch_size=128, learning_starts=2_000, normalize=True, own=own)
    elif algorithm == "CrossQ":
        settings |= dict(q_lr=1e-3, learning_starts=5_000, layers=dict(pi=[256, 256], qf=[1024, 1024]))
    return Contender(library, "sac_v2", settings, MOST_STEPS, seed)


def score(contender: Contender, envs: list[gym.Env]) -> float:
    obs = np.stack([env.reset(seed=10_000 + index)[0] for index, env in enumerate(envs)])
    playing, total = set(range(len(envs))), 0.0
    while playing:
        actions = contender.act(obs)
        for index in sorted(playing):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += float(reward)
            playing -= {index} if terminated or truncated else set()
    return total / len(envs)


def run(pipe: Connection, born: float, contender: Contender, task: str, target: float, limit: float) -> None:
    """Send each test's seconds, steps and score, up to the first that reaches the target or passes the limit."""
    steps, tests = 0, []
    envs: list[gym.Env] = []

    class Referee(gym.Wrapper):
        def step(self, action: Any) -> Any:
            nonlocal steps, born
            steps += 1
            seconds = time.time() - born
            last = seconds > limit or steps == contender.steps
            if last or steps % EVERY == 0:
                envs[:] = envs or [gym.make(task) for _ in range(EPISODES)]
                mean = score(contender, envs)
                tests.append([round(seconds, 1), steps, round(mean, 1)])
                if last or mean >= target:
                    pipe.send(tests)
                    pipe.recv()  # until the process is ended
                born = time.time() - seconds  # the test took no time
            return self.env.step(action)

    contender.train(lambda: Referee(gym.make(task)))


def lap(contender: Contender, task: str, target: float, limit: float) -> list[list[float]]:
    process, pipe = launch(run, contender, task, target, limit)
    try:
        return pipe.recv()
    finally:
        process.kill()
        process.join()


def main(
    tasks: tuple[str, ...] = tuple(TARGETS),
    peers: tuple[str, ...] = PEERS,
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path = Path("runs/race.csv"),
    picture: Path | None = None,
) -> None:
    """Print each contender's median time to the target.

    Args:
        peers: each gets twice our median time, or with published settings on Hopper and Walker2d, ten times
        out: each run is kept in this file as it ends
        picture: draw return against minutes here
    """
    for kind, given, known in ("--tasks", tasks, TARGETS), ("--peers", peers, PEERS):
        if not set(given) <= set(known):
            raise SystemExit(f"error: {kind} takes any of {list(known)}")
    rows = tables.read(out) if out.exists() else []
    for task in tasks:
        for entry in OURS, *peers:
            factor = 10 if entry.endswith("published") and task != "HalfCheetah-v5" else 2
            limit = math.inf if entry == OURS else factor * standings.median(standings.laps(rows, task, OURS))[0]
            for seed in seeds:
                laps = standings.laps(rows, task, entry)
                lost = sum(not x.arrived for x in laps) > len(seeds) / 2  # then so has its median
                if not lost and seed not in [x.seed for x in laps]:
                    tests = lap(enter(entry, task, seed), task, TARGETS[task], limit)
                    rows.append(dict(task=task, contender=entry, seed=seed, tests=json.dumps(tests)))
                    tables.write(out, rows)
                    print(f"{task}, {entry}, seed {seed}: {standings.laps(rows, task, entry)[-1]}", flush=True)
    print(tables.markdown(standings.table(rows)))
    if picture:
        from benchmarks.helpers import pictures  # here, as each contender's process imports this file on its clock

        picture.parent.mkdir(parents=True, exist_ok=True)
        pictures.race(rows).savefig(picture, dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
