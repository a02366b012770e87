# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "tyro>=1.0.1", "numpy>=2.0"]
# ///
"""Soft Actor-Critic with a value network (Haarnoja et al. 2018, arXiv:1801.01290).

soft_q.py needs many action samples for each soft value, and particles to train its sampler. Here
the policy is a tanh-Gaussian whose density is known, so one sample does both jobs, and a network V
learns the soft value. The smaller of two critics curbs overestimation. A reward scale c stands for
1/α. With ã ~ π(·|s), V̄ a target copy of V, and d = 1 on termination:

    value    ½ (V(s) − (min_i Q_i(s, ã) − log π(ã|s)))²         eq. 5
    critics  ½ (Q_i(s, a) − (c r + γ (1 − d) V̄(s')))²           eq. 7 and 8
    actor    log π(ã|s) − min_i Q_i(s, ã)                       eq. 12

Departures from the paper: observations are normalised, unless --no-normalize; V is stepped last,
on the sample that the actor uses; log σ is clamped; and the first steps take random actions.

Try it: python sac_v1.py --env-id Pendulum-v1
"""

import copy
import io
import json
import linecache
import math
import os
import random
import re
import signal
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from importlib.metadata import version
from importlib.util import find_spec
from operator import getitem
from pathlib import Path
from secrets import token_hex
from shlex import quote
from statistics import fmean, pstdev
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

Logs = dict[str, Tensor]
Scores = dict[str, float]
MakeEnv = Callable[..., gym.Env] | None


@dataclass
class Args:
    """Train SAC, then evaluate it. To continue or evaluate a run, give only its --run-dir."""

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or module:EnvId for a module in this folder
    env_kwargs: str = "{}"  # a JSON object of arguments for the environment
    seed: int = 1  # seeds the weights, the noise and the episodes
    total_timesteps: int = 15_000  # environment steps; suits Pendulum, MuJoCo needs 1_000_000

    gamma: float = 0.99  # discount γ
    tau: float = 0.005  # how far the target moves towards V in each update
    reward_scale: float = 5.0  # c, or 1/α; 5 suits rewards near 1, so divide it by their size
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 3e-4  # learning rate of the critics and of V
    hidden: int = 256  # width of the two hidden layers
    batch_size: int = 256  # transitions per update
    buffer_size: int = 1_000_000  # how many of the latest transitions are kept
    learning_starts: int = 1_000  # steps of random actions before the first update
    updates_per_step: int = 1  # gradient updates per environment step
    normalize: bool = True  # bring observations to a scale near 1; rewards are left alone

    run_dir: Path | None = None  # where the run goes; by default a new folder under runs/
    init_from: Path | None = None  # start from the networks of this run folder
    checkpoint_every: int = 20_000  # steps between checkpoints
    eval_every: int = 0  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation
    eval_max_steps: int = 10_000  # cap on an evaluation episode that has no time limit
    device: str = "auto"  # auto, cpu, cuda, cuda:1
    threads: int = 1  # CPU threads; more help wide networks, if the cores are idle; 0 is all
    compile: bool = False  # faster updates after a warm-up; needs a C++ compiler
    bf16: bool = False  # --compile, with wide layers in bfloat16 if the hardware has it
    cuda_graph: bool = False  # --compile, replayed as CUDA graphs; not yet tested on a GPU
    capture_video: bool = False  # record the first episode of each evaluation; needs moviepy
    tensorboard: bool = False  # also log for TensorBoard; needs tensorboard


def mlp(n_in: int, hidden: int, n_out: int, layer: type[nn.Module] = nn.Linear) -> nn.Sequential:
    return nn.Sequential(
        layer(n_in, hidden),
        nn.ReLU(inplace=True),
        layer(hidden, hidden),
        nn.ReLU(inplace=True),
        layer(hidden, n_out),
    )


class Actor(nn.Module):
    """The policy π(a|s): a Gaussian, squashed into [-1, 1] by tanh."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(obs_size, args.hidden, 2 * action_size)

    def forward(self, s: Tensor) -> Tensor:
        """The greedy action."""
        mean, _ = self.net(s).chunk(2, dim=-1)
        return mean.tanh()

    def sample(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """A random action a, and log π(a|s) as in appendix C."""
        mean, log_std = self.net(s).chunk(2, dim=-1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise  # reparameterised: gradients flow through the sample
        log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 − tanh² u), for any u
        return u.tanh(), (log_gaussian - log_slope).sum(-1)


class TwinLinear(nn.Module):
    """Two independent linear layers, run as one batched product."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = n_in**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(2, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, n_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Critics(nn.Module):
    """Q₁(s, a) and Q₂(s, a), with shape (2, batch). The two would share any other kind of layer."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(obs_size + action_size, args.hidden, 1, TwinLinear)

    def forward(self, s: Tensor, a: Tensor) -> Tensor:
        both = torch.cat([s, a], dim=-1).expand(2, -1, -1)
        return self.net(both).squeeze(-1)


class Agent(nn.Module):
    """Networks, losses and optimizers. Any optimizer or scheduler that is set on it is saved."""

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.updates = 0
        self.actor = Actor(obs_size, action_size, args)
        self.critics = Critics(obs_size, action_size, args)
        self.value = mlp(obs_size, args.hidden, 1)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        self.pairs = list(zip(self.target.parameters(), self.value.parameters(), strict=True))
        self.value_optimizer = torch.optim.Adam(self.value.parameters(), args.q_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, fused=True)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.policy_lr, fused=True)

    @torch.no_grad()
    def act(self, s: Tensor) -> Tensor:
        a, _ = self.actor.sample(s)
        return a

    def critic_backward(self, s: Tensor, a: Tensor, r: Tensor, next_s: Tensor, d: Tensor) -> Logs:
        """Equations 7 and 8: each critic learns the soft Bellman target y."""
        with torch.no_grad():
            next_value = self.target(next_s).squeeze(-1)
            y = self.args.reward_scale * r + self.args.gamma * (1 - d) * next_value
        q = self.critics(s, a)
        loss = 0.5 * (q - y).square().mean(1)
        loss.sum().backward()
        return dict(
            qf1_values=q[0], qf2_values=q[1], qf1_loss=loss[0], qf2_loss=loss[1], qf_loss=loss
        )

    def actor_backward(self, s: Tensor) -> Logs:
        """Equation 12: the actor seeks value and entropy."""
        a, log_pi = self.actor.sample(s)
        soft_value = self.critics(s, a).amin(0) - log_pi
        loss = -soft_value.mean()
        loss.backward(inputs=list(self.actor.parameters()))  # it moves the actor alone
        return dict(actor_loss=loss, entropy=-log_pi, soft_values=soft_value)

    def value_backward(self, s: Tensor, soft_value: Tensor) -> Logs:
        """Equation 5: V learns the soft value of the policy."""
        loss = 0.5 * F.mse_loss(self.value(s).squeeze(-1), soft_value.detach())
        loss.backward()
        return dict(value_loss=loss)

    def update(self, s: Tensor, a: Tensor, r: Tensor, next_s: Tensor, d: Tensor) -> Logs:
        """Learn from a batch. Return what is worth logging."""
        self.critic_optimizer.zero_grad()
        logs = self.critic_backward(s, a, r, next_s, d)
        self.critic_optimizer.step()

        self.actor_optimizer.zero_grad()
        logs |= self.actor_backward(s)
        self.actor_optimizer.step()

        self.value_optimizer.zero_grad()
        logs |= self.value_backward(s, logs["soft_values"])
        self.value_optimizer.step()

        with torch.no_grad():
            for target, weight in self.pairs:
                target.lerp_(weight, self.args.tau)  # ψ̄ ← (1 − τ) ψ̄ + τ ψ
        self.updates += 1
        return logs


class Buffer:
    """The latest transitions, one row (s, a, r, s', d) each, on the training device."""

    def __init__(self, obs_size: int, action_size: int, args: Args, device: str) -> None:
        self.capacity = args.buffer_size
        self.added = 0
        self.widths = [obs_size, action_size, 1, obs_size, 1]
        expected = min(args.buffer_size, args.total_timesteps)
        self.rows = torch.empty(expected, sum(self.widths), device=device)

    def add(self, s: Any, a: Any, r: float, next_s: Any, d: float) -> None:
        if self.added == len(self.rows):  # there may be more rows than steps
            self.rows.resize_(self.capacity, sum(self.widths))
        row = np.concatenate([s, a, r, next_s, d], axis=None, dtype=np.float32)
        self.rows[self.added % self.capacity] = torch.from_numpy(row)
        self.added += 1

    def sample(self, size: int) -> tuple[Tensor, ...]:
        chosen = torch.randint(min(self.added, self.capacity), (size,), device=self.rows.device)
        s, a, r, next_s, d = self.rows.index_select(0, chosen).split(self.widths, dim=1)
        return s, a, r[:, 0], next_s, d[:, 0]

    def state_dict(self) -> dict:
        filled = torch.from_dlpack(self.rows[: self.added].cpu())  # a slice would save every row
        return {"rows": filled, "added": self.added}

    def load_state_dict(self, state: dict) -> None:
        rows = state["rows"]
        self.rows.resize_(max(self.rows.shape, rows.shape))
        self.rows[: len(rows)] = rows
        self.added = state["added"]


def train(args: Args, make_env: MakeEnv = None) -> Scores:
    """Algorithm 1, then an evaluation. `make_env` takes the place of gym.make(args.env_id)."""
    with open_run(args, make_env) as run:  # however this block ends, the run is saved
        env = run.open_env()
        agent = Agent(env.obs_size, env.action_size, args).to(run.device)
        buffer = Buffer(env.obs_size, env.action_size, args, run.device)
        normalizer = Normalizer(env.obs_size, run.args).to(run.device)
        run.start(agent, agent.actor, buffer=buffer, normalizer=normalizer)  # restores a used run

        done = True
        while run.step < args.total_timesteps:
            if done:
                obs, _ = env.reset(seed=derive_seed(args.seed, run.step))
            if run.step < args.learning_starts:
                action = env.action_space.sample()
            else:
                s = normalizer(torch.as_tensor(obs, device=run.device))
                action = agent.act(s).cpu().numpy()

            next_obs, reward, terminated, truncated, info = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated)  # a time limit is no termination
            obs = next_obs
            done = terminated or truncated

            losses = {}
            if run.step >= args.learning_starts:
                for _ in range(args.updates_per_step):
                    batch = buffer.sample(args.batch_size)
                    losses = agent.update(*normalizer.batch(batch, agent.updates))

            run.step += 1
            if done:
                run.log("charts/", env.episode)
            run.end_step(losses, done)
        return run.finish()


# ============ The algorithm ends here. Below: units, environments and the run folder. ============

SCRIPT = "sac_v1"
FORMAT = 2  # of the run folder
LOG_EVERY = 100  # steps between logged losses
FRACTIONS = {"gamma", "tau"}
NOT_NEGATIVE = {"seed", "learning_starts", "eval_every", "threads"}
POSITIVE = {
    "total_timesteps", "tau", "reward_scale", "policy_lr", "q_lr", "hidden", "batch_size",
    "buffer_size", "updates_per_step", "checkpoint_every", "eval_episodes", "eval_max_steps",
}  # fmt: skip
MAY_CHANGE = {  # all other settings must stay the same when a run is continued
    "total_timesteps", "run_dir", "checkpoint_every", "eval_every", "eval_episodes",
    "eval_max_steps", "device", "threads", "compile", "bf16", "cuda_graph", "capture_video",
    "tensorboard",
}  # fmt: skip
SHAPES = "hidden", "normalize", "obs_size", "obs_keys"  # these must match for --init-from
TRAINED = "checkpoint.pt", "policy.pt", "result.json"  # a folder with none of them starts afresh
REMEDIES = {  # for errors of the libraries, by words that they contain
    "InvalidCxxCompiler": "--compile and --bf16 need a C++ compiler: install g++",
    "to allocate": "too little memory: lower --buffer-size, --hidden or --batch-size",
    "expected 5, got 4": "step must return obs, reward, terminated, truncated and info",
}


class RunError(ValueError):
    """A problem that the user can fix. The command line shows it as one line."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def derive_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0] >> 1)


class Normalizer(nn.Module):
    """Running statistics that bring observations and rewards to a scale near 1.

    An observation whose mean is within ±1 and whose spread is 0.1 to 3 stays as it is: units
    that are sane already often say how much it matters. The further one lies outside, the nearer
    it is brought to mean 0 and spread 1.
    """

    def __init__(self, obs_size: int, args: Args) -> None:
        super().__init__()
        self.observations = args.normalize
        self.rewards = False  # their scale is the temperature
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(obs_size))
        self.square = nn.Buffer(torch.zeros(obs_size))  # of the deviation from the mean
        self.absolute = nn.Buffer(torch.zeros(obs_size))  # likewise
        self.reward_scale = nn.Buffer(torch.ones(()))
        self.low = nn.Buffer(-torch.ones(obs_size))
        self.high = nn.Buffer(torch.ones(obs_size))
        self.gain = nn.Buffer(torch.ones(obs_size))
        self.offset = nn.Buffer(torch.zeros(obs_size))

    def forward(self, s: Tensor) -> Tensor:
        if not self.observations:
            return s
        return self.offset.addcmul(self.gain, s.clamp(self.low, self.high))

    def batch(self, batch: tuple, updates: int) -> tuple:
        """Normalise a batch. To save time, only that of every 17th update moves the statistics."""
        s, a, r, next_s, d = batch
        if updates % 17 == 0:
            self.follow(s, r)
        if self.rewards:
            r = r / self.reward_scale.clamp_(min=r.abs().max() / 10)  # no reward ends up past 10
        return self(s), a, r, self(next_s), d

    def follow(self, s: Tensor, r: Tensor) -> None:
        weight = 1 / self.count.add_(1)
        reward_square = self.reward_scale.square().lerp(r.square().mean(), weight)
        self.reward_scale.copy_(reward_square.sqrt() + 1e-12)
        if not self.observations:
            return
        mean = self.mean.lerp_(s.mean(0), weight)
        self.square.lerp_((s - mean).square().mean(0), weight)
        self.absolute.lerp_((s - mean).abs().mean(0), weight)
        # This is near the standard deviation, but does not take a rare event for a small one.
        spread = self.square / (self.absolute + 1e-20)
        spread += 1e-6 * mean.abs() + 1e-12  # anything finer is float32's rounding
        nearest = spread.clamp(0.1, 3)
        new_spread = nearest ** torch.minimum(spread / nearest, nearest / spread)  # far out, 1
        new_mean = mean / mean.square().clamp(min=1)  # far out, 0
        self.low.copy_(mean - 10 * spread)
        self.high.copy_(mean + 10 * spread)
        self.gain.copy_(new_spread / spread)
        self.offset.copy_(new_mean - self.gain * mean)


def with_normalizer(normalizer: Normalizer, actor: nn.Module) -> nn.Module:
    return nn.Sequential(normalizer, actor) if normalizer.observations else actor


class FlatEnv(gym.Wrapper):
    """The environment as the agent sees it: flat float32 observations, and actions in [-1, 1]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.leaves = leaves(env.observation_space)
        self.obs_size = gym.spaces.flatdim(env.observation_space)
        self.bounds = action_bounds(env.action_space)
        self.action_size = self.bounds.shape[1]
        self.action_space = Box(-1, 1, (self.action_size,))
        self.layout = {  # what a stored policy must agree with
            "obs_size": self.obs_size,
            "obs_keys": str(list(self.leaves)),
            "action_bounds": self.bounds.tolist(),
        }

    def observation(self, obs: Any) -> np.ndarray:
        for keys, space in self.leaves.items():
            if isinstance(space, Discrete | MultiDiscrete):
                value = np.asarray(reduce(getitem, keys, obs), space.dtype)
                require(value in space, f"the observation {value} lies outside its space, {space}")
        flat = np.array(gym.spaces.flatten(self.env.observation_space, obs), np.float32)
        require(flat.size == self.obs_size, "an observation does not have the shape of its space")
        require(np.isfinite(flat).all(), "the environment gave an observation of NaN or infinity")
        return flat

    def action(self, action: np.ndarray) -> Any:
        require(np.isfinite(action).all(), "the policy gave a NaN action: training diverged")
        low, high = self.bounds
        scaled = low + (action.astype(float) + 1) / 2 * (high - low)
        space: Any = self.env.action_space
        return scaled.clip(low, high).astype(space.dtype).reshape(space.shape)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        """Each episode has its own seed, so no state of the environment needs saving."""
        self.action_space.seed(seed + 1)
        self.episode = {"episodic_return": 0.0, "episodic_length": 0}
        obs, info = self.env.reset(seed=seed, options=options)
        return self.observation(obs), info

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        reward = np.asarray(reward).item()
        require(math.isfinite(reward), "the environment gave a reward of NaN or infinity")
        self.episode["episodic_return"] += reward
        self.episode["episodic_length"] += 1
        return self.observation(obs), reward, bool(terminated), bool(truncated), info


def leaves(space: Any, keys: tuple = ()) -> dict:
    """The parts of a nested space in the order of flattening, each by the keys that lead to it."""
    if not isinstance(space, Dict | Tuple):
        return {keys: space}
    found: dict = {}
    for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
        found |= leaves(part, (*keys, key))
    return found


def action_bounds(space: Any) -> np.ndarray:
    require(not isinstance(space, Discrete), "for Discrete actions, use ac.py or soft_q.py")
    continuous = isinstance(space, Box) and space.low.dtype.kind == "f"
    require(continuous, f"no script acts in {space}: map onto it with TransformAction")
    bounds = np.array([space.low, space.high], float).reshape(2, -1)
    require(abs(bounds).max() < 1e30, "the action bounds are infinite or huge: give real limits")
    return bounds


def check_observations(env: Any) -> None:
    """Refuse what would train to a poor or a wrong policy."""
    require(isinstance(env, gym.Env), "give one gymnasium.Env, as gym.make does, not a vector")
    for space in leaves(env.observation_space).values():
        require(space.shape is not None, f"{space} is no array: drop it with FilterObservation")
        require(
            sum(side >= 32 for side in space.shape) < 2,
            "only ddpg.py learns from images: one uint8 image as the whole observation, with "
            "continuous actions. Convert it with TransformObservation, or FlattenObservation",
        )
    while isinstance(env, gym.Wrapper):
        moving = isinstance(env, gym.wrappers.NormalizeObservation) and env.update_running_mean
        require(not moving, "NormalizeObservation is not saved: drop it, and use --normalize")
        env = env.env


@torch.no_grad()
def evaluate(run: "Run") -> Scores:
    """Score the policy without exploration, on an environment and seeds of its own."""
    args = run.args
    policy = copy.deepcopy(run.policy).cpu().eval()
    returns = []
    with seeded(args.seed, 0, 1):
        env = run.make_env()
        if not (env.spec and env.spec.max_episode_steps):
            env = gym.wrappers.TimeLimit(env, args.eval_max_steps)
        if args.capture_video:
            folder = f"{run.dir}/videos/step-{run.step}"
            env = gym.wrappers.RecordVideo(env, folder, lambda episode: episode == 0)
        with FlatEnv(env) as flat:
            for episode in range(args.eval_episodes):
                obs, _ = flat.reset(seed=derive_seed(args.seed, episode, 1))
                terminated = truncated = False
                while not (terminated or truncated):
                    action = policy(torch.from_numpy(obs)).numpy()
                    obs, _, terminated, truncated, _ = flat.step(action)
                returns.append(flat.episode["episodic_return"])
                if flat.episode["episodic_length"] == args.eval_max_steps:
                    say("An evaluation episode was stopped at the cap, --eval-max-steps.")
    return {"eval_return_mean": fmean(returns), "eval_return_std": pstdev(returns)}


def load_policy(run_dir: str | Path, env: gym.Env, best: bool = False) -> Callable:
    """Return a function from one observation of `env` to one action that `env` accepts."""
    args = stored_args(run_dir)
    stand_in: gym.Env = gym.Env()  # of `env`, only the spaces are needed
    stand_in.observation_space = env.observation_space
    stand_in.action_space = env.action_space
    flat = FlatEnv(stand_in)
    check_settings(run_dir, flat.layout)
    actor = Actor(flat.obs_size, flat.action_size, args)
    network = with_normalizer(Normalizer(flat.obs_size, args), actor)
    network.load_state_dict(load(run_dir, "best.pt" if best else "policy.pt"))
    network.eval().requires_grad_(False)

    def policy(obs: Any) -> Any:
        return flat.action(network(torch.from_numpy(flat.observation(obs))).numpy())

    policy.network = network  # type: ignore[attr-defined]
    return policy


def accelerate(agent: Any, args: Args, device: str) -> None:
    """Compile `act`, and each method that ends in _backward. All else stays plain Python."""
    if device == "cpu":
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        native = torch.cuda.get_device_capability(device) >= (8, 0)

    def compiled(method: Callable, as_graph: bool) -> Callable:
        def rewritten(*batch: Any) -> Any:
            with FastLayers(args.bf16 and native):
                out = method(*batch)
            return {name: out[name].detach() for name in out} if isinstance(out, dict) else out

        rewritten.__code__ = rewritten.__code__.replace()  # its own cache of compiled graphs
        options: Any = {
            "fallback_random": True,  # the same random numbers as without compiling
            "pattern_matcher": False,  # or it would undo FastLayers
            "size_asserts": False,
            "triton.cudagraphs": as_graph,
        }
        return torch.compile(rewritten, dynamic=False, options=options)

    agent.act = compiled(agent.act, as_graph=False)
    for name in dir(agent):
        if name.endswith("_backward"):
            setattr(agent, name, compiled(getattr(agent, name), args.cuda_graph))

    def marked(*batch: Tensor, update: Callable = agent.update) -> Logs:
        torch.compiler.cudagraph_mark_step_begin()  # the graphs' outputs last for one update
        return update(*batch)

    agent.update = marked


@dataclass
class FastLayers(torch.overrides.TorchFunctionMode):
    """While compiling, this rewrites each layer's x w + bias in the form that runs fastest."""

    bf16: bool

    def __torch_function__(self, op: Any, types: Any, inputs: Any = (), options: Any = None) -> Any:
        match inputs:
            case bias, x, w if op is torch.baddbmm and not options:
                return self.product(x, w) + bias
            case x, w, bias if op is F.linear and bias is not None:
                return self.product(x, w.T) + bias
            case (loss,) if op is Tensor.backward:  # the compiler follows it only as a method
                return loss.backward(**options)
        return op(*inputs, **options or {})

    def product(self, x: Tensor, w: Tensor) -> Tensor:
        if x.ndim == 1 or w.shape[-1] == 1:  # as a plain sum, it fuses with its neighbours
            return (x * w.mT).sum(-1, keepdim=x.ndim > 1)
        if self.bf16 and w.shape[-1] >= 128:
            return (x.bfloat16() @ w.bfloat16()).float()
        return x @ w


@contextmanager
def seeded(*key: int) -> Iterator:
    """Seed the global generators of the CPU, and put them back afterwards."""
    with torch.random.fork_rng([]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
            seed(derive_seed(*key))
        yield


def this_code() -> dict:
    """The name and checksum of this file, by which a report tells a copy from its original."""
    file = train.__code__.co_filename  # a notebook has no __file__
    checksum = zlib.crc32("".join(linecache.getlines(file)).encode())
    return {"file": Path(file).name, "code": f"{checksum:08x}"}


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError:  # a closed pipe or terminal does not stop training
        sys.stdout = io.StringIO()


@contextmanager
def writing(path: Path) -> Iterator:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, content: Any) -> None:
    """Replace a file so that a crash or a full disk leaves the old one whole."""
    draft = Path(f"{path}.tmp")
    with writing(path):
        try:
            with draft.open("wb") as file:
                if path.suffix == ".pt":
                    torch.save(content, file)
                else:
                    file.write(content.encode())
                file.flush()
                os.fsync(file)
            draft.replace(path)
        except RuntimeError as error:  # torch.save puts its own error over the cause
            raise error.__context__ or error from None
        finally:
            draft.unlink(missing_ok=True)


def load(run_dir: str | Path, name: str) -> dict:
    path = Path(run_dir, name).expanduser()
    require(path.exists(), f"{path} is missing")
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return torch.load(path, "cpu", weights_only=True, mmap=name == "checkpoint.pt")


def stored_args(run_dir: str | Path) -> Args:
    """A setting that the run lacks takes its default, except that format 1 did not normalise."""
    stored: dict = {"normalize": False} | load(run_dir, "args.json")
    script = stored.get("script")
    require(script == SCRIPT, f"{run_dir} holds a run with script {script}, not {SCRIPT}")
    require(stored["format"] <= FORMAT, f"{run_dir} has the format of a later release")
    stored["env_kwargs"] = json.dumps(stored["env_kwargs"])
    stored["init_from"] = stored["init_from"] and Path(stored["init_from"])
    return Args(**{name: stored[name] for name in vars(Args()) if name in stored})


def check_settings(run_dir: str | Path, settings: dict) -> None:
    stored = settings | vars(stored_args(run_dir)) | load(run_dir, "args.json")
    for name, value in settings.items():
        same = name in MAY_CHANGE or stored[name] == value
        require(same, f"{run_dir} holds a run with {flag(name)} {stored[name]}, not {value}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-") if hasattr(Args, name) else name


def holds(run_dir: Path, *names: str) -> bool:
    return any(Path(run_dir, name).expanduser().exists() for name in names)


def upgrade(state: dict, parts: dict) -> None:
    """Format 1 kept Adam's moments in the agent, and the buffer in five tensors."""
    old = state["agent"]
    state["agent"] = {name: old[name] for name in parts["agent"].state_dict()}
    state["buffer"] = {"rows": torch.column_stack(state["buffer"]), "added": state["step"]}
    adams = (name.removesuffix(".t") for name in old if name.endswith("_adam.t"))
    for name, optimizer in parts.items():
        if isinstance(optimizer, torch.optim.Optimizer):
            new = state[name] = optimizer.state_dict()
            for group, adam in zip(new["param_groups"], adams, strict=False):
                step, *moments = (old[key] for key in old if key.startswith(adam))
                squares = moments[len(moments) // 2 :]
                for index, m, v in zip(group["params"], moments, squares, strict=False):
                    new["state"][index] = {"step": step.clone(), "exp_avg": m, "exp_avg_sq": v}


@contextmanager
def open_run(args: Args, make_env: MakeEnv) -> Iterator["Run"]:
    """However the block ends, the run is saved, and the process is left as it was."""
    for name, value in vars(args).items():
        require(name not in FRACTIONS or 0 <= value <= 1, flag(name) + " must be from 0 to 1")
        require(name not in NOT_NEGATIVE or value >= 0, flag(name) + " must be 0 or more")
        require(name not in POSITIVE or value > 0, flag(name) + " must be above 0")
    require(not args.tensorboard or find_spec("tensorboard"), "first pip install tensorboard")
    require(not args.capture_video or find_spec("moviepy"), "for video, pip install moviepy")
    with seeded(args.seed), Run(args, make_env) as run:
        sys.path.insert(0, os.getcwd())  # for --env-id module:EnvId
        run.callback(sys.path.remove, os.getcwd())
        run.tune_cpu()
        run.on_signals(run.stop)
        try:
            yield run
        finally:
            run.on_signals(signal.SIG_IGN)
            run.save()
            if 0 < run.step < args.total_timesteps:
                say("Saved. To go on, repeat the command with --run-dir " + quote(str(run.dir)))


class Run(ExitStack):
    """The run folder: settings, metrics and checkpoints. Opening a used one continues its run."""

    def __init__(self, args: Args, make_env: MakeEnv) -> None:
        super().__init__()
        task = re.sub(r"[^\w-]+", "_", args.env_id)[:60]
        stamp = time.strftime("%Y%m%d-%H%M%S-") + token_hex(3)
        self.dir = Path(args.run_dir or f"runs/{task}__{SCRIPT}__{args.seed}__{stamp}").expanduser()
        self.trained = holds(self.dir, *TRAINED)
        if holds(self.dir, "args.json", "metrics.csv", "best.pt"):
            stored_args(self.dir)  # refuses files that are not ours
        source = self.dir if self.trained else args.init_from
        if source and (args.init_from or "normalize" not in load(source, "args.json")):
            # Networks that have learned from raw values go on with raw values.
            args = replace(args, normalize=args.normalize and stored_args(source).normalize)
        self.args = args
        self.maker = make_env
        self.env_kwargs: Any = args.env_kwargs  # from Python, it may be a dict already
        with suppress(TypeError, ValueError):
            self.env_kwargs = json.loads(args.env_kwargs)
        require(isinstance(self.env_kwargs, dict), '--env-kwargs must be a JSON object: {"g": 9}')
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
        self.device = devices[0] if args.device == "auto" else args.device
        require(self.device in devices, f"--device must be one of {devices}")
        require(self.device != "cpu" or not args.cuda_graph, "--cuda-graph needs a GPU")
        self.envs: list[FlatEnv] = []
        self.returns: deque = deque(maxlen=10)
        self.step = self.saved_step = 0
        self.seconds = self.shown = 0.0
        self.best = -math.inf
        self.signalled = 0

    def stop(self, number: int, frame: Any = None) -> None:
        self.signalled = number  # compiled code may swallow the exit, so end_step repeats it
        if not isinstance(sys.exception(), SystemExit):  # unless it is stopping already
            sys.exit(128 + number)

    def on_signals(self, handler: Any) -> None:
        """Handle Ctrl-C, SIGTERM and, except under nohup, SIGHUP."""
        with suppress(ValueError, AttributeError):  # not the main thread; no SIGHUP on Windows
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, handler))
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                self.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, handler))

    def tune_cpu(self) -> None:
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.args.threads or torch.get_num_threads())
        for kind in np.float32, np.float64:
            np.finfo(kind)  # older NumPy measures this once, and warns if denormals are flushed
        self.callback(torch.set_flush_denormal, False)
        torch.set_flush_denormal(True)
        torch.empty(30 << 20, dtype=torch.uint8)  # having freed this, glibc keeps memory for reuse
        if self.device == "cpu" and self.args.hidden > 128:
            # On AMD, this switch sends float32 products to oneDNN, which is twice as fast.
            matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            self.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "bf16"
            probe = torch.eye(256) * 1.001
            if not probe.equal(probe @ torch.eye(256)):  # on this CPU, it would round them
                matmul.fp32_precision = "ieee"

    def make_env(self) -> gym.Env:
        video = {"render_mode": "rgb_array"} if self.args.capture_video else {}
        try:
            if self.maker:
                env = self.maker(**self.env_kwargs)
            else:
                env = gym.make(self.args.env_id, **self.env_kwargs | video)
            shared = any(env.unwrapped is other.unwrapped for other in self.envs)
            require(not shared, "make_env must return a new environment each time")
            if video:  # find out now, not after training
                env.reset(seed=0)
                require(env.render() is not None, "--capture-video needs render_mode='rgb_array'")
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise RunError(f"cannot make {self.args.env_id}: {error}") from error
        if not self.trained:
            check_observations(env)
        return env

    def open_env(self) -> FlatEnv:
        self.callback(self.close_envs)
        self.envs.append(FlatEnv(self.make_env()))
        return self.envs[-1]

    def close_envs(self) -> None:
        while self.envs:
            self.envs.pop().close()

    def start(self, agent: Any, policy: nn.Module, **parts: Any) -> None:
        """Take over the folder. The agent and the parts are restored from it, and saved to it."""
        args = self.args
        self.agent = agent
        self.policy = with_normalizer(parts["normalizer"], policy)
        optimizers = {name: x for name, x in vars(agent).items() if hasattr(x, "state_dict")}
        self.parts = dict(agent=agent, **optimizers, **parts)
        settings = vars(args) | self.envs[0].layout
        settings.update(env_kwargs=self.env_kwargs, make_env=bool(self.maker))
        settings = json.loads(json.dumps(settings, default=str))
        if self.trained:
            check_settings(self.dir, settings)
            settings = load(self.dir, "args.json") | {name: settings[name] for name in MAY_CHANGE}
        elif args.init_from:
            check_settings(args.init_from, {x: settings[x] for x in SHAPES if x in settings})
            weights = load(args.init_from, "checkpoint.pt")["agent"]
            agent.load_state_dict({x: weights[x] for x in weights if "." in x}, strict=False)
            self.policy.load_state_dict(load(args.init_from, "policy.pt"))
        self.lock()
        if self.trained:
            self.restore()
        say(f"Run folder {self.dir}, from step {self.step:,} of {args.total_timesteps:,}")
        if self.step < args.total_timesteps:
            self.begin(settings)

    def lock(self) -> None:
        """The lock ends with the process, even on kill -9."""
        with writing(self.dir):
            self.dir.mkdir(parents=True, exist_ok=True)
            file = self.enter_context((self.dir / "lock").open("a"))
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (AttributeError, OSError) as error:  # Windows and some file systems have no locks
            require(not isinstance(error, BlockingIOError), f"another process is using {self.dir}")

    def restore(self) -> None:
        state = load(self.dir, "result.json") if holds(self.dir, "result.json") else {"steps": 0}
        if state["steps"] >= self.args.total_timesteps and holds(self.dir, "policy.pt"):
            self.policy.load_state_dict(load(self.dir, "policy.pt"))  # it will only be evaluated
            state.update(step=state["steps"], seconds=state["train_seconds"])
        else:
            state = load(self.dir, "checkpoint.pt")
            if "format" not in state:
                upgrade(state, self.parts)
            for name in self.parts.keys() & state:
                if isinstance(self.parts[name], torch.optim.Optimizer):
                    state[name] = copy.deepcopy(state[name])  # or it would keep the file mapped
                self.parts[name].load_state_dict(state[name])
            torch.set_rng_state(state["rng"].clone())
        self.step = self.saved_step = state["step"]
        self.agent.updates = state["updates"]
        self.seconds = self.shown = state["seconds"]
        self.best = state.get("best", self.best)

    def begin(self, settings: dict) -> None:
        """Prepare to train. What the folder holds from after its checkpoint is dropped."""
        args = self.args
        versions = {name: version(name) for name in ("torch", "gymnasium", "numpy", "tyro")}
        settings.update(script=SCRIPT, format=FORMAT, versions=versions, **this_code())
        write(self.dir / "args.json", json.dumps(settings, indent=2))
        (self.dir / "result.json").unlink(missing_ok=True)
        if self.best == -math.inf:
            (self.dir / "best.pt").unlink(missing_ok=True)
        path = self.dir / "metrics.csv"
        rows = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
        rows = [row for row in rows if re.match(r"\d+\D", row)]  # a kill may have torn the last
        rows = [row for row in rows if int(re.split(r"\D", row)[0]) <= self.step]
        write(path, "\n".join(["step,name,value", *rows, ""]))
        self.metrics = self.enter_context(path.open("ab", buffering=0))
        if args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.enter_context(SummaryWriter(self.dir, purge_step=self.step + 1))
        if args.compile or args.bf16 or args.cuda_graph:
            self.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
            accelerate(self.agent, args, self.device)
        for seed in random.seed, np.random.seed, torch.cuda.manual_seed_all:  # these are not saved
            seed(derive_seed(args.seed, self.step, 2))
        self.origin = time.perf_counter() - self.seconds

    def log(self, prefix: str, values: dict) -> None:
        for name, value in values.items():
            mean = torch.as_tensor(value, dtype=torch.float64).mean().item()
            with writing(self.dir):
                self.metrics.write(f"{self.step},{prefix}{name},{mean:.7g}\n".encode())
            if self.args.tensorboard:
                self.board.add_scalar(prefix + name, mean, self.step)
            if name == "episodic_return":
                self.returns.append(mean)

    def due(self, every: int) -> bool:
        return every > 0 and self.step % every < len(self.envs)

    def end_step(self, losses: Logs, between_episodes: bool) -> None:
        """Log, evaluate, save and show progress, each when it is time."""
        if self.signalled:
            self.stop(self.signalled)
        args = self.args
        self.seconds = time.perf_counter() - self.origin
        speed = self.step / self.seconds
        if self.due(LOG_EVERY):
            self.check_weights()
            self.log("losses/", losses)
            self.log("charts/", {"SPS": speed})
        if self.due(args.eval_every):
            scores = evaluate(self)
            self.log("eval/", scores)
            if scores["eval_return_mean"] > self.best:
                self.save_policy("best.pt")
                self.best = scores["eval_return_mean"]
        if self.step - self.saved_step >= args.checkpoint_every * (1 if between_episodes else 2):
            self.save()
        if self.seconds > self.shown + 5:
            self.shown = self.seconds
            recent = f"{fmean(self.returns):.5g}" if self.returns else "-"
            left = (args.total_timesteps - self.step) / speed
            say(f"step {self.step:,} | return {recent} | {speed:.0f} steps/s | {left:.0f} s left")

    def check_weights(self) -> None:
        finite = all(weight.sum().isfinite() for weight in self.agent.parameters())
        require(finite, "a weight is NaN or infinite: training diverged")

    def save(self) -> None:
        if self.step > self.saved_step:
            self.check_weights()
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state.update(step=self.step, updates=self.agent.updates, seconds=self.seconds)
            state.update(format=FORMAT, best=self.best, rng=torch.get_rng_state())
            write(self.dir / "checkpoint.pt", state)
            self.save_policy("policy.pt")
            self.saved_step = self.step

    def save_policy(self, name: str) -> None:
        write(self.dir / name, copy.deepcopy(self.policy).cpu().state_dict())

    def finish(self) -> Scores:
        """Evaluate. The score goes on record, unless the record is of more episodes."""
        args = self.args
        self.save()
        self.close_envs()  # some simulators can be open only once
        result = dict(steps=self.step, updates=self.agent.updates, **evaluate(self))
        result["train_seconds"] = self.seconds
        say(" | ".join(f"{name} {round(value, 3)}" for name, value in result.items()))
        settings = load(self.dir, "args.json")
        if args.eval_episodes >= settings["eval_episodes"] or not holds(self.dir, "result.json"):
            settings.update(eval_episodes=args.eval_episodes, eval_max_steps=args.eval_max_steps)
            write(self.dir / "args.json", json.dumps(settings, indent=2))
            self.save_policy("policy.pt")  # again, as a kill may have come after the checkpoint
            write(self.dir / "result.json", json.dumps(result, indent=2))
        return result


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        args = tyro.cli(Args)
        if args.run_dir and holds(args.run_dir, *TRAINED):
            free = {name: getattr(args, name) for name in MAY_CHANGE - {"total_timesteps"}}
            args = tyro.cli(Args, default=replace(stored_args(args.run_dir), **free))
        train(args)
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        for words, remedy in REMEDIES.items():
            if words in cause:
                sys.exit(f"error: {remedy} ({cause})")
        if isinstance(error, RunError):
            sys.exit(f"error: {cause}")
        raise


if __name__ == "__main__":
    main()
