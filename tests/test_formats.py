"""Run folders of every released format open whole. Never regenerate the archives.

In each archive, expected.json holds what the release that wrote it computed from these runs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, Toy, checkpoint, rows, snapshot, tiny, train_toy

from algos import ac, ddpg, sac_plus, sac_v1, sac_v2, soft_q

RUNS = {script.SCRIPT: (script, {}, {}) for script in (ac, ddpg, soft_q, sac_v1, sac_v2)} | {
    "dqn": (soft_q, dict(actions=Discrete(3)), dict(alpha=0, buffer_size=25)),
    "pixels": (ddpg, dict(observations=Box(0, 255, (32, 32), np.uint8)), dict(image_size=8, frames=2, buffer_size=25)),
    "sac_plus": (sac_plus, dict(terminate=True), dict(buffer_size=25, gamma=0.99)),
}
FORMAT_1 = [name for name in RUNS if name != "sac_plus"]
OLD_ADAMS = {  # for each weight's prefix, the name of its Adam in format 1; the first match counts
    "log_alpha": "alpha_adam",
    "actor.encoder": "critic_adam",
    "critic": "critic_adam",
    "actor": "actor_adam",
    "value": "value_adam",
}
each_run = pytest.mark.parametrize("name, format", [(name, 1) for name in FORMAT_1] + [(name, 2) for name in RUNS])


def unpack(format, name=None):
    archives = {1: ["format-1.zip", "format-1-more.zip"], 2: ["format-2.zip"]}
    for archive in ["format-2-sac-plus.zip"] if name == "sac_plus" else archives[format]:
        shutil.unpack_archive(ROOT / "tests" / archive)
    return json.loads(Path("expected.json").read_bytes())


def go_on(name, total, **more):
    script, toy, settings = RUNS[name]
    return train_toy(script, toy, hidden=4, run_dir=name, total_timesteps=total, **settings | more)


def actions(name):
    script, toy, _ = RUNS[name]
    policy = script.load_policy(name, env := Toy(script, **toy))
    space = env.observation_space
    observations = [np.full(space.shape, x, space.dtype) for x in (0, 1, 2, 9, 60, 250)]
    return [np.asarray(policy(obs)).item() for obs in observations]


def last_layer(name):
    weights = torch.load(f"{name}/policy.pt")
    return weights.get("net.4.weight", weights.get("1.net.4.weight")).flatten().tolist()


@each_run
def test_the_policy_acts_as_it_did(name, format):
    expected = unpack(format, name)[name]
    assert actions(name) == pytest.approx(expected["actions"], abs=1e-5)


@each_run
def test_evaluating_changes_nothing_but_the_score(name, format):
    unpack(format, name)
    before, weights = snapshot(name), torch.load(f"{name}/policy.pt")
    assert go_on(name, 40) == json.loads(before["result.json"])
    assert all(snapshot(name)[x] == before[x] for x in ("args.json", "checkpoint.pt", "metrics.csv"))
    torch.testing.assert_close(torch.load(f"{name}/policy.pt"), weights, rtol=0, atol=0)


@each_run
def test_training_goes_on_as_it_did(name, format):
    expected, old_rows = unpack(format, name)[name], rows(name)
    go_on(name, 50)
    assert rows(name)[: len(old_rows)] == old_rows
    # 0.1.1 drew discrete actions in another way, and sac_plus.py's update is free to improve.
    if "last_layer_at_step_50" in expected and name != "sac_plus":
        assert last_layer(name) == pytest.approx(expected["last_layer_at_step_50"], abs=2e-6)
    assert go_on(name, 60)["steps"] == 60  # the same call still continues it
    assert RUNS[name][0].stored_args(name).normalize == (format == 2)


def restored(name, monkeypatch):
    """The run as it is just before it goes on."""

    def look(run, settings):
        runs.append(run)
        raise InterruptedError

    runs = []
    monkeypatch.setattr(RUNS[name][0].Run, "begin", look)
    with pytest.raises(InterruptedError):
        go_on(name, 50)
    return runs[0]


def test_sac_plus_goes_on_from_all_that_was_stored(monkeypatch):
    unpack(2, "sac_plus")
    old, run = checkpoint("sac_plus"), restored("sac_plus", monkeypatch)
    assert run.agent.updates == old["updates"] > 0
    for name in "agent", "buffer", "normalizer":
        torch.testing.assert_close(run.parts[name].state_dict(), old[name], rtol=0, atol=0)
    for name in "actor_optimizer", "critic_optimizer":
        torch.testing.assert_close(run.parts[name].state_dict()["state"], old[name]["state"], rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMAT_1)
def test_format_1_keeps_its_weights_moments_and_buffer(name, monkeypatch):
    unpack(1)
    old, run = checkpoint(name), restored(name, monkeypatch)
    agent, parts = run.agent, run.parts
    assert agent.updates == old["updates"] > 0
    assert all(torch.equal(x, old["agent"][key]) for key, x in agent.state_dict().items())
    names = {weight: key for key, weight in agent.named_parameters() if weight.requires_grad}
    for optimizer in (x for x in parts.values() if isinstance(x, torch.optim.Optimizer)):
        for weights in (group["params"] for group in optimizer.param_groups):
            for index, weight in enumerate(weights):
                key = names.pop(weight)
                adam = next(adam for start, adam in OLD_ADAMS.items() if key.startswith(start))
                stored = "t", f"moments.{index}", f"moments.{len(weights) + index}"
                new = [optimizer.state[weight][x] for x in ("step", "exp_avg", "exp_avg_sq")]
                torch.testing.assert_close(new, [old["agent"][f"{adam}.{x}"] for x in stored])
    assert not names
    if name != "ac":
        monkeypatch.setattr(torch, "randint", lambda count, size, device: torch.arange(count))
        for new, column in zip(parts["buffer"].sample(1), old["buffer"], strict=True):
            assert torch.equal(new.flatten().float(), column.flatten().float())


def test_starting_from_format_1_keeps_raw_values():
    unpack(1)
    for total in 20, 30:
        train_toy(sac_v2, hidden=4, init_from="sac_v2", policy_lr=1e-12, total_timesteps=total)
    torch.testing.assert_close(torch.load("run/policy.pt"), torch.load("sac_v2/policy.pt"))


def test_a_stored_run_on_float_images_still_continues(monkeypatch):
    def make_env():
        return Toy(sac_v2, observations=Box(0, 1, (32, 32)))

    with monkeypatch.context() as patch:
        patch.setattr(sac_v2, "check_observations", lambda env: None)  # 0.1.1 flattened them
        sac_v2.train(tiny(sac_v2), make_env)
    assert sac_v2.train(tiny(sac_v2, total_timesteps=50), make_env)["steps"] == 50
