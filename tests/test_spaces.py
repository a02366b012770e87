"""The environment's edge: which spaces train, which are refused, and how values are converted."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from helpers import ALL_RL, OFF_POLICY, Toy, checkpoint, each, metric, tiny, train_toy
from hypothesis import given, settings
from hypothesis import strategies as st

from algos import ac, ddpg, sac_v1, sac_v2, soft_q

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def edge(script, **toy):
    return script.Edge(Toy(script, **toy), script.Args())


@each(OFF_POLICY)
def test_action_scaling(script):
    translate = edge(script, actions=Box(np.float32([0, -1, 7]), np.float32([5, 3, 7]))).translate
    assert [translate(torch.full((3,), x)).tolist() for x in (-1.0, 0.0, 1.0)] == [[0, -1, 7], [2.5, 1, 7], [5, 3, 7]]


def test_noise_follows_the_action_range():
    torch.manual_seed(0)
    agent = ddpg.Agent([1], 5000, ddpg.Config(hidden=1))
    for weight in agent.actor.parameters():
        weight.data.zero_()
    actions = edge(ddpg, actions=Box(10, 20, (5000,))).translate(agent.act(torch.zeros(1)))
    assert (actions.mean(), actions.std()) == pytest.approx((15, 0.5), abs=0.03)


@each(OFF_POLICY)
@quick
@given(
    st.sampled_from([-0.3, 0.0, 10.0]) | st.floats(-1e4, 1e4),
    st.sampled_from([0.0, 1.2]) | st.floats(0, 1e4),
    st.sampled_from([(), (1,), (2, 3)]),
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([-1.0, 1.0]) | st.floats(-5, 5),
)
def test_every_action_is_inside_its_space(script, low, width, shape, dtype, value):
    space = Box(np.full(shape, low, dtype), np.full(shape, low + width, dtype), dtype=dtype)
    converter = edge(script, actions=space)
    action = converter.translate(torch.full((converter.action_size,), value))
    assert action in space and action.dtype == dtype and action.shape == shape


LEAVES = st.one_of(
    st.builds(Box, st.just(0), st.integers(1, 200), st.sampled_from([(), (3,), (2, 2, 2)]), st.sampled_from("dfBq")),
    st.builds(Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(MultiBinary, st.integers(1, 4)),
)
SPACES = st.recursive(
    LEAVES,
    lambda x: st.lists(x, min_size=1).map(Tuple) | st.dictionaries(st.sampled_from("abc"), x, min_size=1).map(Dict),
    max_leaves=5,
)


@each(ALL_RL)
@quick
@given(SPACES)
def test_every_observation_becomes_finite_float32(script, space):
    space.seed(0)
    obs = edge(script, observations=space).observe(space.sample())
    assert obs.dtype == torch.float32 and obs.shape == (gym.spaces.flatdim(space),) and obs.isfinite().all()


NESTED = Dict(a=Box(-1, 1, (2,), np.float64), b=Dict(c=Discrete(3), d=Tuple([Box(0, 9, (2,), int), Discrete(2)])))


@each(ALL_RL)
@pytest.mark.parametrize("space", [NESTED, Discrete(4), Box(0, 255, (7, 7, 3), np.uint8)])
def test_observations_train_and_load(script, space):
    train_toy(script, dict(observations=space))
    Path("run/checkpoint.pt").unlink()
    only_spaces = SimpleNamespace(observation_space=space, action_space=Toy(script).action_space)
    assert script.load_policy("run", only_spaces)(space.sample()) in only_spaces.action_space


@each([ac, soft_q])
def test_blackjack(script):
    script.train(tiny(script, env_id="Blackjack-v1"))
    env = gym.make("Blackjack-v1")
    assert script.Edge(env, script.Args()).obs_size == 45
    assert script.load_policy("run", env)(env.reset(seed=0)[0]) in env.action_space


@each(OFF_POLICY)
@pytest.mark.parametrize("space, size", [(Box(-0.3, 0.9, (2, 3)), 6), (Box(0, 1, (), np.float64), 1)])
def test_action_shapes_train(script, space, size):
    train_toy(script, dict(actions=space))
    assert checkpoint()["buffer"][1].shape == (40, size)
    assert sac_v2.Agent(1, edge(sac_v2, actions=space).action_size, sac_v2.Config()).target_entropy == -size


@each([ac, soft_q])
def test_discrete_actions_keep_their_start(script):
    converter = edge(script, actions=Discrete(3, start=-1))
    assert [converter.translate(torch.tensor(index)) for index in range(3)] == [-1, 0, 1]
    assert train_toy(script, dict(actions=Discrete(3, start=-1)))["updates"] > 0


def test_temperature_does_not_depend_on_units():
    for bound in 1, 100:
        rescaled = lambda b=bound: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-b), np.float32(b))  # noqa: E731
        sac_v2.train(tiny(sac_v2, total_timesteps=300, run_dir=str(bound)), rescaled)
    assert metric("losses/alpha", "1") == pytest.approx(metric("losses/alpha", "100"), rel=1e-4)
    assert metric("losses/alpha", "1")[-1] < 0.95


CAMERA, HUGE = Box(0, 255, (32, 40, 3), np.uint8), np.finfo(np.float32).max
REFUSALS = [
    *[(x, dict(actions=Box(-bound, bound, (2,))), "bounds") for x in OFF_POLICY for bound in (np.inf, HUGE)],
    *[(x, dict(actions=Discrete(2)), "ac.py and soft_q.py") for x in (ddpg, sac_v1, sac_v2)],
    (ac, dict(actions=Box(-1, 1, (2,))), "sac_v2.py"),
    *[(x, dict(actions=space), "no script") for x in ALL_RL for space in (Box(0, 3, (2,), int), MultiDiscrete([2, 2]))],
    *[(x, dict(observations=CAMERA), "ddpg.py") for x in (ac, soft_q, sac_v1, sac_v2)],
    *[(x, dict(observations=Dict(camera=CAMERA)), "whole observation") for x in ALL_RL],
    *[(x, dict(observations=Sequence(Discrete(2))), "fixed size") for x in ALL_RL],
]


@pytest.mark.parametrize("script, toy, cause", REFUSALS)
def test_refusals(script, toy, cause):
    with pytest.raises(script.RunError, match=cause):
        train_toy(script, toy)
    assert not Path("run").exists()


@pytest.mark.parametrize("shape, channels", [((32, 40, 3), 3), ((3, 32, 40), 3), ((32, 40, 1), 1), ((32, 40), 1)])
def test_ddpg_trains_on_images(shape, channels):
    space = Box(0, 255, shape, np.uint8)
    train_toy(ddpg, dict(observations=space), total_timesteps=12, image_size=36, frames=2)
    s, _, _, next_s, _ = checkpoint()["buffer"]
    assert s.dtype == torch.uint8 and s.shape == (12, 2 * channels, 32, 36)
    assert torch.equal(s[:, channels:], next_s[:, :channels])  # the stack moves on by one frame
    assert [torch.equal(*stack.chunk(2)) for stack in s] == [True, False, False] * 4  # and restarts with each episode
    policy, one, other = ddpg.load_policy("run", Toy(ddpg, observations=space)), space.sample(), space.sample()
    start, _, later = policy(one), policy(other), policy(one)
    assert policy(one, first=True) == start != later


def test_both_channel_orders_give_the_same_picture():
    image = CAMERA.sample()
    first = edge(ddpg, observations=Box(0, 255, (3, 32, 40), np.uint8)).observe(image.transpose(2, 0, 1))
    assert torch.equal(first, edge(ddpg, observations=CAMERA).observe(image))
    assert torch.equal(first[:3], torch.tensor(image).permute(2, 0, 1))
