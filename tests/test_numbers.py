"""Known answers of the algorithms' parts."""

import math

import pytest
import torch
from helpers import each
from pytest import approx

from algos import ac, ddpg, sac_v1, sac_v2, siamese, soft_q


@each([sac_v1, sac_v2])
@pytest.mark.parametrize("mean, n, expected", [(1, 1, -0.051377), (10, 1, 17.6948), (20, 1, 37.6948), (0, 6, -5.51363)])
def test_log_probability(script, mean, n, expected, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    actor = script.Actor(1, n, script.Config())
    actor.net = torch.nn.Identity()
    output = torch.tensor([float(mean)] * n + [0.0] * n, requires_grad=True)
    log_pi = actor(output)[1]
    log_pi.backward()
    assert log_pi.item() == approx(expected, rel=1e-5)
    assert output.grad.isfinite().all()


class Function(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def test_soft_value():
    agent = soft_q.Agent(1, 2, soft_q.Config())
    agent.target = Function(lambda s, a: 0 * a.sum(-1))
    assert agent.soft_value(torch.zeros(3, 1)).tolist() == approx([1.38629] * 3, rel=1e-5)
    assert soft_q.soft_max(torch.tensor([1.0, 2.0]), 1).item() == approx(2.31326, rel=1e-5)
    assert soft_q.soft_max(torch.tensor([1.0, 2.0]), 0).item() == 2


def samples_after_training(q, alpha=1.0):
    torch.manual_seed(0)
    agent = soft_q.Agent(1, 1, soft_q.Config(alpha=alpha, hidden=32, policy_lr=3e-3))
    agent.critic = Function(lambda s, a: q(a.squeeze(-1)))
    for step in range(1000):
        agent.actor_adam.rate.fill_(5e-3 * (1 - step / 1000))
        agent.actor_adam.descend(agent.sampler_loss(torch.zeros(32, 1)))
    return agent.act(torch.zeros(10_000, 1))


@pytest.mark.parametrize("alpha, std", [(1, 0.1), (0.25, 0.05)])
def test_sampler_fits_a_peak(alpha, std):
    a = samples_after_training(lambda a: -((a - 0.3) ** 2) / 0.02, alpha)
    assert a.mean().item() == approx(0.3, abs=0.02)
    assert a.std().item() == approx(std, rel=0.2)


def test_sampler_is_uniform_where_q_is_flat():
    assert samples_after_training(lambda a: 0 * a).std().item() == approx(0.577, abs=0.04)


def test_sampler_keeps_both_peaks():
    a = samples_after_training(lambda a: torch.logaddexp(-8 * (a - 0.5) ** 2, -8 * (a + 0.5) ** 2))
    assert 0.4 < (a > 0).float().mean() < 0.6
    assert (a.abs() < 0.1).sum() < 0.6 * ((a - 0.5).abs() < 0.1).sum()


def test_discrete_actions_are_drawn_from_the_policy():
    torch.manual_seed(0)
    pi = torch.tensor([0.1, 0.2, 0.7])
    assert (ac.sample(pi.log().expand(20_000, 3)).bincount() / 20_000).tolist() == approx(pi.tolist(), abs=0.02)
    for alpha, updates, expected in (0.5, 0, pi.tolist()), (0, 0, [1 / 3] * 3), (0, 10**6, [0.1, 0.1, 0.8]):
        agent = soft_q.Agent(1, 3, soft_q.Config(alpha=alpha, end_e=0.3), discrete=True)
        agent.critic, agent.updates = Function(lambda s: 0.5 * pi.log()), torch.tensor(updates)
        drawn = torch.stack([agent.act(torch.zeros(1)) for _ in range(3000)])
        assert (drawn.bincount() / 3000).tolist() == approx(expected, abs=0.03)


@pytest.mark.parametrize("noise, kept", [("gaussian", 0), ("ou", 0.85)])
def test_exploration_noise(noise, kept):
    torch.manual_seed(0)
    agent = ddpg.Agent([1], 5000, ddpg.Config(noise=noise, hidden=1))
    agent.actor.net = Function(lambda s: torch.zeros(5000))
    last = torch.stack([agent.act(torch.zeros(1)) for _ in range(30)])[-2:]
    assert last.std().item() == approx(0.1 / math.sqrt(1 - kept**2), rel=0.05)
    assert last.corrcoef()[0, 1].item() == approx(kept, abs=0.05)


def test_contrastive_loss():
    same = torch.tensor([True, False])
    assert siamese.contrastive(torch.tensor([0.5, 0.25]), same, ~same, 1).item() == 0.40625


@pytest.mark.parametrize("loss", ["contrastive", "triplet", "nce"])
def test_identical_inputs_give_finite_gradients(loss):
    config = siamese.Config(loss=loss, noise=0)
    agent = siamese.Agent([siamese.Encoder("mlp", [3], config)], config)
    agent.update(torch.ones(2, 3), torch.ones(2, 3), torch.tensor([0, 1]))
    assert all(weight.isfinite().all() for weight in agent.parameters())
