"""What the tests share: tiny settings, a toy environment, and readers for run folders."""

import csv
import dataclasses
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from algos import ac, ddpg, sac_v1, sac_v2, soft_q

ROOT = Path(__file__).parent.parent
OFF_POLICY = [ddpg, soft_q, sac_v1, sac_v2]
ALL_RL = [ac, *OFF_POLICY]
TINY = dict(hidden=16, batch_size=16, learning_starts=10, total_timesteps=40, num_envs=2, eval_episodes=1)


def each(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.SCRIPT)


def tiny(script, **settings):
    """Args for a run of a moment. Defaults that the script has no flag for are left out."""
    names = {field.name for field in dataclasses.fields(script.Args)}
    return script.Args(**{k: v for k, v in TINY.items() if k in names} | {"run_dir": "run", "device": "cpu"} | settings)


def flags(script, **settings):
    changed = {k: v for k, v in vars(tiny(script, **settings)).items() if v != getattr(script.Args, k)}
    words = [["--" + k.replace("_", "-"), *([] if v is True else [str(v)])] for k, v in changed.items()]
    return sum(words, [])


def command(script, **settings):
    return [sys.executable, script.__file__, *flags(script, **settings)]


def shell(words):
    return subprocess.run(words, capture_output=True, text=True, timeout=300)


class Toy(gym.Env):
    """Pays 1 a step. Observations count the steps, unless a space for them is given. Checks every action."""

    def __init__(self, script, actions=None, observations=None, length=3, terminate=False, truncate=True, hook=None):
        default = spaces.Discrete(2) if script is ac else spaces.Box(-1, 1, (1,))
        self.action_space = default if actions is None else actions
        self.observation_space = spaces.Box(0, np.inf, (1,)) if observations is None else observations
        self.counting, self.length, self.ending, self.hook = observations is None, length, (terminate, truncate), hook
        self.count, self.steps = np.zeros(1, np.float32), 0

    def observe(self):
        return self.count if self.counting else self.observation_space.sample()  # always the same array

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.count[:] = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space and action.dtype == self.action_space.dtype
        self.count += 1
        self.steps += 1
        outcome = [self.observe(), 1.0, *(end and self.count[0] >= self.length for end in self.ending), {}]
        if self.hook:
            self.hook(self, outcome)
        return tuple(outcome)


def train_toy(script, toy=None, **settings):
    return script.train(tiny(script, **settings), lambda: Toy(script, **toy or {}))


def checkpoint(run="run"):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


def same_weights(one, other):
    a, b = checkpoint(one)["agent"], checkpoint(other)["agent"]
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def rows(run="run"):
    with open(Path(run, "metrics.csv")) as file:
        return [row for row in csv.DictReader(file) if row["name"] != "charts/SPS"]


def metric(name, run="run"):
    return [float(row["value"]) for row in rows(run) if row["name"] == name]


def snapshot(run="run"):
    return {path.name: path.read_bytes() for path in Path(run).iterdir()}
