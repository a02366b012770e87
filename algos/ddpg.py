# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium>=1.1", "tyro>=1.0.1", "numpy>=2.0"]
# ///
"""Deep Deterministic Policy Gradient (Silver et al. 2014; Lillicrap et al., arXiv:1509.02971).

ac.py uses each transition once, and only picks among a few actions. Here the actor μ(s) gives a
continuous action and climbs the critic's slope. That works off-policy, so transitions are replayed
from a buffer, and slowly moving target copies Q̄ and μ̄ keep the critic's goal still. With d = 1 on
termination, and the equations numbered as in Lillicrap et al.:

    target   y = r + γ (1 − d) Q̄(s', μ̄(s'))         eq. 5
    critic   (Q(s, a) − y)²                         eq. 4
    actor    −Q(s, μ(s))                            eq. 6
    acting   a = μ(s) + x                           eq. 7

The noise is x = σ N(0, 1), or the paper's Ornstein-Uhlenbeck process x ← x − θ x + σ N(0, 1).

Departures from the paper: observations and rewards are normalised, unless --no-normalize; the
settings are those of Fujimoto's retuned DDPG (no L2, no batch norm, Gaussian noise); the first
steps take random actions; and from pixels, actor and critic share one encoder, which ends in a
layer norm and learns from the critic's loss alone.

Try it: python ddpg.py --env-id Pendulum-v1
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
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import sha1
from importlib.metadata import version
from importlib.util import find_spec
from operator import getitem
from pathlib import Path
from secrets import token_hex
from shlex import quote
from statistics import fmean, pstdev
from typing import Any, Literal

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
    """Train DDPG, then evaluate it. To continue or evaluate a run, give only its --run-dir."""

    env_id: str = "Pendulum-v1"  # a Gymnasium id, or module:EnvId for a module in this folder
    env_kwargs: str = "{}"  # a JSON object of arguments for the environment
    seed: int = 1  # seeds the weights, the noise and the episodes
    total_timesteps: int = 20_000  # environment steps; suits Pendulum, MuJoCo needs 1_000_000

    gamma: float = 0.99  # discount γ
    tau: float = 0.005  # how far the targets move towards the networks in each update
    noise: Literal["gaussian", "ou"] = "gaussian"  # independent, or Ornstein-Uhlenbeck
    exploration_noise: float = 0.1  # σ, for actions scaled to [-1, 1]
    ou_theta: float = 0.15  # θ: how strongly Ornstein-Uhlenbeck noise is pulled back to zero
    policy_lr: float = 3e-4  # learning rate of the actor
    q_lr: float = 3e-4  # learning rate of the critic and the encoder
    hidden: int = 256  # width of the two hidden layers
    batch_size: int = 256  # transitions per update
    buffer_size: int = 1_000_000  # how many of the latest transitions are kept
    learning_starts: int = 1_000  # steps of random actions before the first update
    updates_per_step: int = 1  # gradient updates per environment step
    normalize: bool = True  # bring observations and rewards to a scale near 1
    frames: int = 3  # for images: how many of the latest frames the agent sees
    image_size: int = 64  # for images: longer sides are shrunk to this many pixels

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


def mlp(n_in: int, hidden: int, n_out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(n_in, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, n_out),
    )


class Encoder(nn.Module):
    """From a stack of uint8 frames to a few features."""

    features = 50

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(channels, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(-3),
            nn.Linear(32 * (height // 8) * (width // 8), self.features),
            nn.LayerNorm(self.features),
            nn.Tanh(),
        )
        for layer in self.net:  # with PyTorch's initial weights, the biases drown the picture
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels / 255)


class Actor(nn.Module):
    """The policy μ(s), in [-1, 1]. Images pass through an encoder first."""

    def __init__(self, obs_shape: list[int], action_size: int, args: Args) -> None:
        super().__init__()
        pixels = len(obs_shape) == 3
        self.encoder = Encoder(*obs_shape) if pixels else nn.Identity()
        self.features = Encoder.features if pixels else obs_shape[0]
        self.net = mlp(self.features, args.hidden, action_size)

    def forward(self, s: Tensor) -> Tensor:
        return self.head(self.encoder(s))

    def head(self, features: Tensor) -> Tensor:
        return self.net(features).tanh()


class Critic(nn.Module):
    """Q(s, a), with shape (batch,). It reads s through the actor's encoder."""

    def __init__(self, features: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(features + action_size, args.hidden, 1)

    def forward(self, features: Tensor, a: Tensor) -> Tensor:
        return self.net(torch.cat([features, a], dim=-1)).squeeze(-1)


class Agent(nn.Module):
    """Networks, losses and optimizers. Any optimizer or scheduler that is set on it is saved."""

    def __init__(self, obs_shape: list[int], action_size: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.updates = 0
        self.noise = nn.Buffer(torch.zeros(action_size), persistent=False)
        self.actor = Actor(obs_shape, action_size, args)
        self.critic = Critic(self.actor.features, action_size, args)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        targets = [*self.target_actor.parameters(), *self.target_critic.parameters()]
        weights = [*self.actor.parameters(), *self.critic.parameters()]
        self.pairs = list(zip(targets, weights, strict=True))
        actor_weights = self.actor.net.parameters()
        critic_weights = [*self.critic.parameters(), *self.actor.encoder.parameters()]
        self.actor_optimizer = torch.optim.Adam(actor_weights, args.policy_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(critic_weights, args.q_lr, fused=True)

    @torch.no_grad()
    def act(self, s: Tensor) -> Tensor:
        """Equation 7."""
        kept = 1 - self.args.ou_theta if self.args.noise == "ou" else 0
        fresh = self.args.exploration_noise * torch.randn_like(self.noise)
        self.noise.copy_(kept * self.noise + fresh)
        return (self.actor(s) + self.noise).clamp(-1, 1)

    def critic_backward(self, s: Tensor, a: Tensor, r: Tensor, next_s: Tensor, d: Tensor) -> Logs:
        """Equations 4 and 5: the critic learns the Bellman target y."""
        with torch.no_grad():
            next_features = self.target_actor.encoder(next_s)
            next_q = self.target_critic(next_features, self.target_actor.head(next_features))
            y = r + self.args.gamma * (1 - d) * next_q
        features = self.actor.encoder(s)
        q = self.critic(features, a)
        loss = F.mse_loss(q, y)
        loss.backward()
        return dict(qf1_values=q, qf1_loss=loss, features=features.detach())

    def actor_backward(self, features: Tensor) -> Logs:
        """Equation 6: the gradient of this loss is the deterministic policy gradient."""
        loss = -self.critic(features, self.actor.head(features)).mean()
        loss.backward(inputs=list(self.actor.net.parameters()))  # it moves the actor alone
        return dict(actor_loss=loss)

    def update(self, s: Tensor, a: Tensor, r: Tensor, next_s: Tensor, d: Tensor) -> Logs:
        """Learn from a batch. Return what is worth logging."""
        self.critic_optimizer.zero_grad()
        logs = self.critic_backward(s, a, r, next_s, d)
        self.critic_optimizer.step()

        self.actor_optimizer.zero_grad()
        logs |= self.actor_backward(logs.pop("features"))
        self.actor_optimizer.step()

        with torch.no_grad():
            for target, weight in self.pairs:
                target.lerp_(weight, self.args.tau)  # θ̄ ← (1 − τ) θ̄ + τ θ
        self.updates += 1
        return logs


class Buffer:
    """The latest transitions, one row (s, a, r, s', d) each, on the training device."""

    def __init__(self, obs_shape: list[int], action_size: int, args: Args, device: str) -> None:
        self.capacity = args.buffer_size
        self.added = 0
        self.widths = [*obs_shape, action_size, 1, *obs_shape, 1]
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
        agent = Agent(env.obs_shape, env.action_size, args).to(run.device)
        kind = FrameBuffer if env.pixels else Buffer
        buffer = kind(env.obs_shape, env.action_size, args, run.device)
        normalizer = Normalizer(env.obs_shape, run.args).to(run.device)
        run.start(agent, agent.actor, buffer=buffer, normalizer=normalizer)  # restores a used run

        done = True
        while run.step < args.total_timesteps:
            if done:
                obs, _ = env.reset(seed=derive_seed(args.seed, run.step))
                agent.noise.zero_()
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

SCRIPT = "ddpg"
FORMAT = 2  # of the run folder
LOG_EVERY = 100  # steps between logged losses
FRACTIONS = {"gamma", "tau", "ou_theta"}
NOT_NEGATIVE = {"exploration_noise", "seed", "learning_starts", "eval_every", "threads"}
POSITIVE = {
    "total_timesteps", "tau", "policy_lr", "q_lr", "hidden", "frames", "batch_size", "buffer_size",
    "updates_per_step", "checkpoint_every", "eval_episodes", "eval_max_steps",
}  # fmt: skip
MAY_CHANGE = {  # all other settings must stay the same when a run is continued
    "total_timesteps", "run_dir", "checkpoint_every", "eval_every", "eval_episodes",
    "eval_max_steps", "device", "threads", "compile", "bf16", "cuda_graph", "capture_video",
    "tensorboard",
}  # fmt: skip
SHAPES = "hidden", "normalize", "obs_shape", "obs_keys"  # these must match for --init-from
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


class FrameBuffer(Buffer):
    """A buffer for images. It keeps each frame once, and a row holds the places of its frames."""

    def __init__(self, obs_shape: list[int], action_size: int, args: Args, device: str) -> None:
        super().__init__([args.frames], action_size, args, "cpu")
        self.device = device
        self.obs_shape = obs_shape
        self.depth = args.frames
        room = len(self.rows) * 9 // 8 + 1  # each episode has one more frame than steps
        self.frames = torch.empty(room, math.prod(obs_shape) // args.frames, dtype=torch.uint8)
        self.uses: OrderedDict = OrderedDict()  # hash: (place, last row to use it), oldest first

    def place(self, frame: np.ndarray) -> int:
        """Where the frame is. A new one takes the place of one that no row uses any more."""
        key = sha1(frame.data).hexdigest()
        if key in self.uses:
            place, _ = self.uses[key]
        else:
            place, last_row = next(iter(self.uses.values()), (0, math.inf))
            if last_row <= self.added - self.capacity:
                self.uses.popitem(last=False)
            else:
                place = len(self.uses)
            if place == len(self.frames):
                self.frames.resize_(2 * place, len(frame))
            self.frames[place] = torch.from_numpy(frame)
        self.uses[key] = place, self.added
        self.uses.move_to_end(key)
        return place

    def add(self, s: Any, a: Any, r: float, next_s: Any, d: float) -> None:
        frames = np.reshape([s, next_s], (2 * self.depth, -1))
        places = [self.place(frame) for frame in frames]
        super().add(places[: self.depth], a, r, places[self.depth :], d)

    def stacks(self, places: Tensor) -> Tensor:
        return self.frames.index_select(0, places.flatten().long()).view(-1, *self.obs_shape)

    def sample(self, size: int) -> tuple[Tensor, ...]:
        s, a, r, next_s, d = super().sample(size)
        return tuple(x.to(self.device) for x in (self.stacks(s), a, r, self.stacks(next_s), d))

    def state_dict(self) -> dict:
        filled = torch.from_dlpack(self.frames[: len(self.uses)])
        return super().state_dict() | {"frames": filled, "uses": self.uses}

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        frames = state["frames"]
        self.frames.resize_(max(self.frames.shape, frames.shape))
        self.frames[: len(frames)] = frames
        self.uses = state["uses"]


class Normalizer(nn.Module):
    """Running statistics that bring observations and rewards to a scale near 1.

    An observation whose mean is within ±1 and whose spread is 0.1 to 3 stays as it is: units
    that are sane already often say how much it matters. The further one lies outside, the nearer
    it is brought to mean 0 and spread 1.
    """

    def __init__(self, obs_shape: list[int], args: Args) -> None:
        super().__init__()
        obs_size = obs_shape[0]
        self.observations = args.normalize and len(obs_shape) == 1  # the encoder scales images
        self.rewards = args.normalize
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
    """The environment as the agent sees it: flat float32 or uint8 frames; actions in [-1, 1]."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.leaves = leaves(env.observation_space)
        self.obs_size = gym.spaces.flatdim(env.observation_space)
        self.obs_shape = [self.obs_size]
        self.pixels = is_camera(env.observation_space)
        self.frames: deque = deque(maxlen=args.frames)
        if self.pixels:
            require(args.image_size >= 8, "--image-size must be 8 or more")
            channels, *sides = channels_first(np.zeros(env.observation_space.shape or ())).shape
            self.obs_shape = [args.frames * channels, *(min(x, args.image_size) for x in sides)]
        self.bounds = action_bounds(env.action_space)
        self.action_size = self.bounds.shape[1]
        self.action_space = Box(-1, 1, (self.action_size,))
        self.layout = {  # what a stored policy must agree with
            "obs_shape": self.obs_shape,
            "obs_keys": str(list(self.leaves)),
            "action_bounds": self.bounds.tolist(),
        }

    def observation(self, obs: Any) -> np.ndarray:
        if self.pixels:
            return self.stack(obs)
        for keys, space in self.leaves.items():
            if isinstance(space, Discrete | MultiDiscrete):
                value = np.asarray(reduce(getitem, keys, obs), space.dtype)
                require(value in space, f"the observation {value} lies outside its space, {space}")
        flat = np.array(gym.spaces.flatten(self.env.observation_space, obs), np.float32)
        require(flat.size == self.obs_size, "an observation does not have the shape of its space")
        require(np.isfinite(flat).all(), "the environment gave an observation of NaN or infinity")
        return flat

    def stack(self, image: Any) -> np.ndarray:
        """The latest frames. The first of an episode fills the whole stack."""
        frame = channels_first(image)
        require(frame.dtype == torch.uint8, "the environment gave an image that is not uint8")
        frame = F.interpolate(frame[None], self.obs_shape[1:], mode="bilinear", antialias=True)[0]
        self.frames.append(frame)
        while len(self.frames) != self.frames.maxlen:
            self.frames.append(frame)
        return torch.cat(list(self.frames)).numpy()

    def action(self, action: np.ndarray) -> Any:
        require(np.isfinite(action).all(), "the policy gave a NaN action: training diverged")
        low, high = self.bounds
        scaled = low + (action.astype(float) + 1) / 2 * (high - low)
        space: Any = self.env.action_space
        return scaled.clip(low, high).astype(space.dtype).reshape(space.shape)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        """Each episode has its own seed, so no state of the environment needs saving."""
        self.action_space.seed(seed + 1)
        self.frames.clear()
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


def is_camera(space: Any) -> bool:
    return space.dtype == np.uint8 and sum(side >= 32 for side in space.shape) >= 2


def channels_first(image: Any) -> Tensor:
    """Copy an image, with its channels first, last or absent, to (channels, height, width)."""
    pixels = torch.from_numpy(np.array(image))
    if pixels.shape[-1] < 32:
        pixels = pixels.movedim(-1, 0)
    return pixels.reshape(-1, *pixels.shape[-2:])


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
    camera = is_camera(env.observation_space) and isinstance(env.action_space, Box)
    for space in leaves(env.observation_space).values():
        require(space.shape is not None, f"{space} is no array: drop it with FilterObservation")
        require(
            camera or sum(side >= 32 for side in space.shape) < 2,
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
        with FlatEnv(env, args) as flat:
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
    """Return a function from one observation of `env` to one action that `env` accepts.

    A policy for images remembers the latest frames: pass first=True when an episode starts.
    """
    args = stored_args(run_dir)
    stand_in: gym.Env = gym.Env()  # of `env`, only the spaces are needed
    stand_in.observation_space = env.observation_space
    stand_in.action_space = env.action_space
    flat = FlatEnv(stand_in, args)
    check_settings(run_dir, flat.layout)
    actor = Actor(flat.obs_shape, flat.action_size, args)
    network = with_normalizer(Normalizer(flat.obs_shape, args), actor)
    network.load_state_dict(load(run_dir, "best.pt" if best else "policy.pt"))
    network.eval().requires_grad_(False)

    def policy(obs: Any, first: bool = False) -> Any:
        if first:
            flat.frames.clear()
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
    columns = state.pop("buffer")
    if isinstance(buffer := parts["buffer"], FrameBuffer):
        buffer.added = state["step"] - len(columns[0])
        buffer.rows.resize_(max(len(buffer.rows), len(columns[0])), sum(buffer.widths))
        for step in range(buffer.added, state["step"]):
            buffer.add(*(column[step % buffer.capacity].numpy() for column in columns))
    else:
        state["buffer"] = {"rows": torch.column_stack(columns), "added": state["step"]}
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
        self.envs.append(FlatEnv(self.make_env(), self.args))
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
