"""What sac_plus.py adds to sac_v2.py: batch norm, delayed steps, the rates, the average, and the buffer's rows."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint, same_weights, train_toy, transitions
from test_updates import GAMMA, POLICY_LR, Q_LR, check, check_target, example, policy
from torch.testing import assert_close

from algos import sac_plus


def twins(critics, s, a, training=False):
    """Each critic by itself: PyTorch's own batch norm, corrected by the r and d of Ioffe 2017."""
    one, first, _, two, second, _, three = critics.net
    for i in range(2):
        x = torch.cat([s, a], 1)
        for layer, norm in (one, first), (two, second):
            x = x @ layer.weight[i] + layer.bias[i]
            if training:
                variance, mean = torch.var_mean(x.detach(), 0, correction=0)
                norm.mean[i, 0] = 0.99 * norm.mean[i, 0] + 0.01 * mean
                norm.variance[i, 0] = 0.99 * norm.variance[i, 0] + 0.01 * variance
                sigma = (norm.variance[i, 0] + 1e-5).sqrt()
                r, d = (variance + 1e-5).sqrt() / sigma, (mean - norm.mean[i, 0]) / sigma
                x = F.batch_norm(x, None, None, training=True) * r + d
            else:
                x = F.batch_norm(x, norm.mean[i, 0], norm.variance[i, 0])
            x = (norm.scale[i, 0] * x + norm.shift[i, 0]).relu()
        yield (x @ three.weight[i] + three.bias[i])[:, 0]


def test_the_update():
    def equations(m, s, a, r, next_s, d):
        alpha = m.log_alpha.exp()
        next_a, next_log_pi = policy(m.actor, next_s)
        y = 0.3 * r + GAMMA * (1 - d) * (torch.min(*twins(m.targets, next_s, next_a)) - alpha * next_log_pi)
        loss = sum(((q - y.detach()) ** 2).mean() for q in twins(m.critics, s, a, training=True))
        yield "qf_loss", loss, [w for w in m.critics.parameters() if w.requires_grad], Q_LR
        new_a, log_pi = policy(m.actor, s)
        loss = (alpha * log_pi - torch.min(*twins(m.critics, s, new_a))).mean()
        yield "actor_loss", loss, m.actor.parameters(), POLICY_LR
        yield "alpha_loss", (-alpha * (log_pi.detach() - 1)).mean(), [m.log_alpha], Q_LR

    agent, batch = example(sac_plus, alpha=0.3, tau=0.1, policy_frequency=1, weight_decay=0)
    # A unit that is always on has no gradient for its shift, and Adam would magnify float32's rounding there.
    before = check(agent.double(), [x.double() for x in batch], equations)
    check_target(agent.targets, before.targets, agent.critics, 0.1)
    check_target(agent.average, before.average, agent.actor, 0.1)


def test_a_rare_state_is_trained_at_the_value_that_the_actor_sees():
    agent, (s, a, *_) = example(sac_plus)
    s[0] *= 10
    assert_close(agent.critics.train()(s, a), agent.critics.eval()(s, a))


def test_a_batch_of_one_is_refused():
    with pytest.raises(ValueError, match="--batch-size"):
        train_toy(sac_plus, batch_size=1)


def test_only_the_critics_move_in_every_update():
    agent, batch = example(sac_plus)
    for moving in [{"critics"}, {"critics", "targets", "actor", "average", "log_alpha"}] * 2:
        before = copy.deepcopy(agent.state_dict())
        agent.update(*batch)
        assert {name.split(".")[0] for name, x in agent.state_dict().items() if not x.equal(before[name])} == moving


def rates(optimizers):
    return [group["lr"] for optimizer in optimizers for group in optimizer["param_groups"]]


@pytest.mark.parametrize("at, shares", [(3, [1, 1, 0.5, 0.5, 0.5] + [0.25] * 7), (0, [1] * 12)])
def test_the_rates_halve_twice(at, shares):
    agent, batch = example(sac_plus, halve_rates_at=at)
    for share in shares:
        agent.update(*batch)
        found = rates([agent.critic_optimizer.state_dict(), agent.actor_optimizer.state_dict()])
        assert found == [share * Q_LR, share * POLICY_LR, share * Q_LR]


def test_a_continued_run_keeps_its_halved_rates():
    found = []
    for total in 18, 19, 60:
        train_toy(sac_plus, total_timesteps=total, learning_starts=10, halve_rates_at=6, q_lr=0.4, policy_lr=0.08)
        found.append(rates([checkpoint()["critic_optimizer"], checkpoint()["actor_optimizer"]]))
    assert found == [[0.2, 0.04, 0.2], [0.2, 0.04, 0.2], [0.1, 0.02, 0.1]]


def test_weight_decay_shrinks_weights_and_not_statistics():
    (plain, batch), (decayed, _) = example(sac_plus, weight_decay=0), example(sac_plus, weight_decay=5)
    before = copy.deepcopy(plain.critics)
    for agent in plain, decayed:
        torch.manual_seed(1)
        agent.update(*batch)
    for old, a, b in zip(before.parameters(), plain.critics.parameters(), decayed.critics.parameters(), strict=True):
        assert_close(a - b, old.requires_grad * Q_LR * 5 * old)


def expected_rows(episodes, n, gamma):
    """Rows s, r, s', d by the definition, for episodes given as (length, terminated) whose rewards are 1, 2, 3…"""
    rows, after_a_fall = [], False
    for length, terminated in episodes:
        for t in range(length):
            m = min(n if after_a_fall else 1, length - t)
            total = sum(gamma**k * (t + k + 1) for k in range(m))
            discount = gamma**m * (not (terminated and t + m == length))
            rows.append([t, total, t + m, 1 - discount / gamma])
        after_a_fall = terminated
    return torch.tensor(rows)


@pytest.mark.parametrize("n, capacity", [(1, 99), (3, 99), (5, 99), (5, 7), (5, 2)])
def test_n_step_rows_stop_at_terminations_and_time_limits(n, capacity):
    episodes = [(4, True), (8, True), (2, True), (7, False), (3, True), (6, False)]
    buffer = sac_plus.Buffer(1, 1, sac_plus.Args(n_step=n, gamma=0.9, buffer_size=capacity), "cpu")
    for length, terminated in episodes:
        buffer.start_episode()
        for t in range(length):
            buffer.add(np.float32([t]), 0, t + 1, np.float32([t + 1]), terminated and t + 1 == length)
    oldest_first = buffer.state_dict()["rows"].roll(-(30 % capacity), 0)
    assert_close(oldest_first[:, [0, 2, 3, 4]], expected_rows(episodes, n, 0.9)[-capacity:])


def paying(env, outcome):
    outcome[1] = float(env.count[0])


def test_an_interrupted_episode_keeps_its_rows_and_the_next_does_not_join_them():
    toy = dict(length=6, terminate=True, hook=paying)
    for total in 9, 21:
        train_toy(sac_plus, toy, gamma=0.9, total_timesteps=total)
    assert_close(transitions()[[0, 2, 3, 4]].T, expected_rows([(6, True), (3, False), (6, True), (6, True)], 5, 0.9))


def test_a_run_continued_after_a_termination_is_the_unbroken_one():
    toy = dict(length=6, terminate=True, hook=paying)
    train_toy(sac_plus, toy, run_dir="whole", total_timesteps=36)
    for total in 18, 36:
        train_toy(sac_plus, toy, total_timesteps=total)
    assert same_weights("whole", "run") and transitions("whole").equal(transitions())


@pytest.mark.parametrize("recency, added", [(1, 100), (2, 100), (2, 250)])
def test_the_latest_quarter_is_replayed_as_often_as_recency_says(recency, added):
    buffer = sac_plus.Buffer(1, 1, sac_plus.Args(recency=recency, buffer_size=min(added + 9, 200)), "cpu")
    buffer.start_episode()
    for t in range(added):
        buffer.add(t, 0, 0, t + 1, False)
    torch.manual_seed(0)
    age, filled = added - 1 - buffer.sample(50_000)[0], min(added, 200)
    assert set(age.flatten().tolist()) == set(range(filled))
    assert (age < filled / 4).float().mean() == pytest.approx(0.25 ** (1 / recency), abs=0.01)


def test_sane_units_are_standardised_too_and_a_constant_stays_small():
    torch.manual_seed(0)
    normalizer = sac_plus.Normalizer(3, sac_plus.Args())
    s = torch.tensor([0.8, -0.5, 293.15]) + torch.tensor([0.2, 2.5, 0]) * torch.randn(5000, 3)
    normalizer.follow(s, torch.ones(5000))
    assert normalizer(s).mean(0).abs().max() < 0.5
    assert normalizer(s).std(0).tolist() == pytest.approx([0.8, 0.8, 0], abs=0.02)  # a Gaussian's spread is 1.25 σ


def test_the_saved_policy_is_the_average():
    train_toy(sac_plus, normalize=False)
    weights, saved = checkpoint()["agent"], torch.load("run/policy.pt")
    assert all(
        x.equal(weights["average." + name]) and not x.equal(weights["actor." + name]) for name, x in saved.items()
    )
