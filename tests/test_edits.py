"""The recipes of docs/changing.md, applied as printed, and other usual edits to a copy."""

import math
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from helpers import (
    ALL_RL,
    OFF_POLICY,
    ROOT,
    checkpoint,
    code_under,
    each,
    edited,
    main,
    metric,
    rows,
    same_weights,
    train,
    train_toy,
    transitions,
)
from test_updates import example, optimizers

from algos import sac_v2

LEARNING = ["Gradient clipping", "A schedule", "Another optimizer", "Layer norm", "n-step returns"]
GAMMA = "  # discount γ\n"


def with_recipe(heading):
    [diff] = code_under("changing.md", heading)
    changes = []
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        changes.append(["".join(x[1:] for x in lines if x[0] != sign) for sign in "+-"])
    return edited(sac_v2, *changes)


def check_it_continues(mine, **settings):
    """Return the result of a run that is extended, and must equal an unbroken one."""
    train(mine, "whole", total_timesteps=110, **settings)
    train(mine, **settings)
    result = train(mine, total_timesteps=110, **settings)
    assert same_weights("run", "whole") and str(rows()) == str(rows("whole"))
    return result


def loaded_return(mine):
    env = gym.make(mine.Args.env_id, max_episode_steps=10)
    policy, total, done = mine.load_policy("run", env), 0, False
    obs, _ = env.reset(seed=mine.derive_seed(1, 0, 1))
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, done = total + reward, terminated or truncated
    return total


def test_every_recipe_has_a_test():
    page = (ROOT / "docs/changing.md").read_text(encoding="utf-8")
    assert page.count("```diff") == len([*LEARNING, "flag", "info", "tracker"])


@pytest.mark.parametrize("heading", LEARNING)
def test_a_recipe_changes_learning_and_continues(heading):
    check_it_continues(with_recipe(heading))
    train(sac_v2, "original", total_timesteps=110)
    assert not same_weights("run", "original")


@pytest.mark.parametrize("compile", [False, True])
def test_clipping_bounds_the_step(compile, no_code_generation):
    train(with_recipe("Gradient clipping"), total_timesteps=11, compile=compile)
    moments = [x["exp_avg"].flatten() for x in checkpoint()["critic_optimizer"]["state"].values()]
    assert torch.cat(moments).norm().item() == pytest.approx(0.1 * 0.5, rel=1e-3)


def test_a_schedule_and_a_counter_do_not_recompile(no_code_generation):
    torch._dynamo.utils.counters.clear()
    train(with_recipe("A schedule"), compile=True)
    rate = checkpoint()["critic_optimizer"]["param_groups"][0]["lr"]
    assert rate == pytest.approx(3e-4 * 0.9999**30, rel=1e-9)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4


def test_a_schedule_inside_a_compiled_loss_still_works(no_code_generation):
    mine = edited(sac_v2, ("y = r + self", "y = r * (1 + self.updates / 9) + self"))
    train(mine, "eager", total_timesteps=22)
    with torch._dynamo.config.patch(recompile_limit=2):
        train(mine, compile=True, total_timesteps=22)
    torch.testing.assert_close(checkpoint()["agent"], checkpoint("eager")["agent"], rtol=0, atol=1e-4)


def test_layer_norm_keeps_the_twins_apart():
    agent, (s, a, *_) = example(with_recipe("Layer norm"))
    agent.critics(s, a)[0].sum().backward()
    assert sum(isinstance(layer, torch.nn.LayerNorm) for layer in agent.critics.net) == 2
    assert all(x.grad[0].any() and not x.grad[1].any() for x in agent.critics.parameters())


@pytest.mark.parametrize("terminate", [False, True])
def test_n_step_returns(terminate):
    train_toy(with_recipe("n-step returns"), dict(length=4, terminate=terminate), gamma=0.5)
    s, _, r, next_s, d = transitions()[:, :4].tolist()
    assert (s, r, next_s) == ([0, 1, 2, 3], [1.75, 1.75, 1.5, 1], [3, 4, 4, 4])
    discounts = [0.5 * (1 - x) for x in d]
    assert discounts == ([0.125, 0, 0, 0] if terminate else [0.125, 0.125, 0.25, 0.5])


def test_a_new_flag_works_on_stored_runs_too():
    train(sac_v2, "original", total_timesteps=60)
    train(sac_v2)
    mine = with_recipe("A new flag")
    assert main(mine, "--run-dir", "run", "--total-timesteps", 60) is None
    assert "--action-cost 0.0, not 1.0" in main(mine, "--run-dir", "run", "--action-cost", 1)
    train(mine, "costly", total_timesteps=60, action_cost=-1.0)
    assert same_weights("run", "original") and not same_weights("costly", "original")


def test_logging_from_info():
    def succeed(env, outcome):
        outcome[4] = {"is_success": env.steps % 2 == 0 if env.steps < 9 else math.nan}

    mine = with_recipe("Logging from info")
    for total in 9, 12:
        train_toy(mine, dict(hook=succeed), total_timesteps=total)
    assert str(metric("charts/success")) == "[0.0, 1.0, nan, 0.0]"


def test_another_tracker(monkeypatch):
    sent = []
    wandb = SimpleNamespace(
        init=lambda name, config: nullcontext(sent.append((name, config["gamma"]))),
        log=lambda values, step: sent.extend((step, name) for name in values),
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    mine = with_recipe("Another tracker")
    for total in 40, 60:
        train(mine, total_timesteps=total)
    logged = [(int(row["step"]), row["name"]) for row in rows()]
    assert sent == [("run", 0.99), *logged[:8], ("run", 0.99), *logged[8:]]


@each(ALL_RL)
def test_flags_of_zero_and_below_and_one_for_the_activation(script):
    flags = "    zero: int = 0\n    below: float = -1.0\n    tanh: bool = False\n"
    choice = "        self.net[1] = nn.Tanh() if args.tanh else nn.ReLU()\n"
    source = (ROOT / f"algos/{script.SCRIPT}.py").read_text(encoding="utf-8")
    actor = source.split("class Sampler" if script.SCRIPT == "soft_q" else "class Actor")[1]
    start = actor[: actor.index("\n    def forward")]
    mine = edited(script, (GAMMA, GAMMA + flags), (start, start + choice))
    result = train(mine, tanh=True)
    assert loaded_return(mine) == pytest.approx(result["eval_return_mean"])
    network = mine.load_policy("run", gym.make(mine.Args.env_id)).network
    assert isinstance(network[1].net[1], torch.nn.Tanh)


@each(OFF_POLICY)
def test_dropout_leaves_the_loaded_policy_deterministic(script):
    last = "(hidden, n_out),\n"
    mine = edited(script, (last, last + "        nn.Dropout(0.5),\n"))
    result = train(mine)
    assert loaded_return(mine) == loaded_return(mine) == pytest.approx(result["eval_return_mean"])


@each(OFF_POLICY)
def test_two_rows_a_step_are_all_kept(script):
    step = "            obs = next_obs\n"
    again = "            buffer.add(obs, action, reward, next_obs, terminated)\n"
    check_it_continues(edited(script, (step, again + step)))
    assert len(checkpoint()["buffer"]["rows"]) == 220


def test_a_second_loss_with_its_own_backward_takes_effect():
    step = "        self.critic_optimizer.step()\n"
    mine = edited(sac_v2, (step, "        (7 * self.critics.net[0].bias).sum().backward()\n" + step))
    moments = []
    for script in sac_v2, mine:
        agent, batch = example(script)
        agent.update(*batch)
        moments.append(optimizers(agent)[0].state[agent.critics.net[0].bias]["exp_avg"])
    torch.testing.assert_close(moments[1], moments[0] + 0.7)
