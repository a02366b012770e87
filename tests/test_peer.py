"""sac_v2.py beside Stable-Baselines3's SAC: from the same weights, batches and noise, both must learn the same."""

import gymnasium as gym
import pytest
import torch

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.logger import Logger  # noqa: E402

from algos import sac_v2  # noqa: E402

UPDATES, BATCH, HIDDEN = 100, 64, 32


def as_ours(model):
    """Its actor, critics and targets, by the names of our Agent."""
    state = {}
    for name in "weight", "bias":
        heads = model.actor.mu, model.actor.log_std
        state[f"actor.net.4.{name}"] = torch.cat([getattr(head, name) for head in heads])
        for layer in 0, 2:
            state[f"actor.net.{layer}.{name}"] = getattr(model.actor.latent_pi[layer], name)
        for ours, theirs in ("critics", model.critic), ("targets", model.critic_target):
            for layer in 0, 2, 4:
                both = torch.stack([getattr(net[layer], name) for net in theirs.q_networks])
                state[f"{ours}.net.{layer}.{name}"] = both.mT if name == "weight" else both[:, None]
    return {name: value.detach().clone() for name, value in state.items()}


def gaps(monkeypatch, **settings):
    """For each network, how far ours ends from theirs, as a share of how far theirs has moved."""
    options = dict(ent_coef=0.2, policy_kwargs=dict(net_arch=[HIDDEN, HIDDEN]), seed=1, device="cpu")
    model = sb3.SAC("MlpPolicy", gym.make("Pendulum-v1"), learning_starts=1_000, **options).learn(1_000)
    model.set_logger(Logger(None, []))
    model.replay_buffer.dones[::7] = 1  # Pendulum itself never terminates
    agent = sac_v2.Agent(3, 1, sac_v2.Args(hidden=HIDDEN, alpha=0.2, autotune=False, **settings))
    agent.load_state_dict((start := as_ours(model)) | dict(log_alpha=agent.log_alpha))

    sample, noises = model.replay_buffer.sample, []
    monkeypatch.setattr(torch, "randn_like", lambda mean: noises.pop())
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda normal: normal.loc + normal.scale * noises.pop())
    for _ in range(UPDATES):
        batch, now, later = sample(BATCH), torch.randn(BATCH, 1), torch.randn(BATCH, 1)
        model.replay_buffer.sample = lambda size, env, batch=batch: batch
        noises[:] = now, later, later, now  # taken from the end: theirs samples at s first, and ours at s'
        model.train(1, BATCH)
        agent.update(batch.observations, batch.actions, batch.rewards[:, 0], batch.next_observations, batch.dones[:, 0])

    def flat(state, network):
        return torch.cat([state[name].flatten() for name in start if name.startswith(network)])

    own, end = agent.state_dict(), as_ours(model)
    networks = "actor", "critics", "targets"
    return [float(flat(own, x).dist(flat(end, x)) / flat(start, x).dist(flat(end, x))) for x in networks]


def test_at_a_fixed_temperature_the_updates_are_the_same(monkeypatch):
    assert max(gaps(monkeypatch)) < 1e-3


@pytest.mark.parametrize("setting", [dict(gamma=0.95), dict(tau=0.0055), dict(policy_lr=3.3e-4)], ids=str)
def test_a_small_change_would_show(monkeypatch, setting):
    assert max(gaps(monkeypatch, **setting)) > 1e-3
