"""Run folders: repeating, continuing, refusing, and starting from another run."""

import errno
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ALL_RL,
    OFF_POLICY,
    Toy,
    at,
    checkpoint,
    command,
    each,
    metric,
    rows,
    same_weights,
    shell,
    snapshot,
    tiny,
    train,
    train_toy,
)

from algos import ac, sac_v1, sac_v2, soft_q


@each(ALL_RL)
def test_only_the_seed_decides_the_weights(script):
    train(script, "a")
    train(script, "b", eval_every=7, checkpoint_every=3)
    train(script, "c", seed=2)
    assert same_weights("a", "b") and not same_weights("a", "c")
    assert len(metric("eval/eval_return_mean", "b")) == 5


@each(OFF_POLICY)
@pytest.mark.parametrize("buffer_size", [25, 1000])
def test_an_extended_run_equals_a_long_one(script, buffer_size):
    train(script, "long", total_timesteps=110, buffer_size=buffer_size)
    train(script, buffer_size=buffer_size)
    result = train(script, total_timesteps=110, buffer_size=buffer_size, env_kwargs='{"max_episode_steps":10}')
    assert same_weights("long", "run") and rows("long") == rows() and result["updates"] == 100


@each(ALL_RL)
def test_a_second_process_leaves_a_running_folder_alone(script):
    def intrude(agent, *batch):
        if not attempts:
            before = Path("run/args.json").read_bytes(), Path("run/metrics.csv").read_bytes()
            attempts.append(shell(command(script, total_timesteps=60)))
            assert (Path("run/args.json").read_bytes(), Path("run/metrics.csv").read_bytes()) == before
        return update(agent, *batch)

    attempts, update = [], script.Agent.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Agent, "update", intrude)
        assert script.train(tiny(script))["steps"] == 40
    assert attempts[0].returncode == 1 and "another process is using run" in attempts[0].stderr


def test_a_file_system_without_locks_still_trains(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "lockf", refuse)
    assert train(sac_v2)["steps"] == 40


@each(ALL_RL)
def test_the_loaded_policy_earns_the_reported_return(script):
    result, env = train(script), gym.make(script.Args.env_id, max_episode_steps=10)
    policy, obs, total, over = (
        script.load_policy("run", env),
        env.reset(seed=script.derive_seed(1, 0, 1))[0],
        0,
        False,
    )
    while not over:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, over = total + reward, terminated or truncated
    assert total == pytest.approx(result["eval_return_mean"])
    with pytest.raises(script.RunError, match="obs_"):
        script.load_policy("run", Toy(script))


def test_soft_q_policies_sample_by_seed():
    train(soft_q)
    env = gym.make("Pendulum-v1")
    obs, (a, b, c) = (env.reset(seed=0)[0], (soft_q.load_policy("run", env, seed) for seed in (0, 0, 1)))
    assert (first := a(obs)) == b(obs) and first != c(obs) and first != a(obs)


@each(ALL_RL)
def test_a_used_folder_refuses_another_run(script):
    train(script)
    before, other = snapshot(), sac_v2 if script is sac_v1 else sac_v1
    env_id = "Acrobot-v1" if script is ac else "MountainCarContinuous-v0"
    for cause, attempt in {
        f"--gamma {script.Args.gamma}, not 0.5": lambda: train(script, gamma=0.5),
        "--normalize": lambda: train(script, normalize=False),
        "--env-id": lambda: train(script, env_id=env_id),
        "--env-kwargs": lambda: train(script, env_kwargs="{}"),
        "script": lambda: train(other),
        "make_env": lambda: script.train(
            tiny(script, env_kwargs='{"max_episode_steps": 10}'), lambda **kwargs: gym.make(script.Args.env_id)
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            attempt()
    assert snapshot() == before


@each(ALL_RL)
@pytest.mark.parametrize("damage", ["cut checkpoint.pt", "remove checkpoint.pt", "remove args.json"])
def test_a_damaged_folder_is_left_alone(script, damage):
    train(script)
    how, path = damage.split()[0], Path("run", damage.split()[1])
    path.write_bytes(path.read_bytes()[:999]) if how == "cut" else path.unlink()
    before = snapshot()
    with pytest.raises((RuntimeError, OSError) if how == "cut" else script.RunError):
        train(script, total_timesteps=80)
    assert snapshot() == before


def test_metrics_survive_a_spreadsheet_and_a_torn_row():
    train(sac_v2, "long", total_timesteps=80)
    train(sac_v2)
    path = Path("run/metrics.csv")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"50,charts/episodic_return,-1\n5")
    train(sac_v2, total_timesteps=80)
    assert rows() == rows("long")


@each(OFF_POLICY)
def test_a_buffer_costs_what_it_holds(script):
    with pytest.raises(RuntimeError, match="alloc"):
        train(script, buffer_size=10**14, total_timesteps=10**14)
    assert not Path("run").exists()
    with pytest.raises(SystemExit):
        train_toy(script, at(5, lambda _: signal.raise_signal(signal.SIGINT)), total_timesteps=10**6)
    assert Path("run/checkpoint.pt").stat().st_size < 100_000


@each(ALL_RL)
def test_new_folders_are_safe_and_distinct(script):
    for _ in range(2):
        train_toy(script, env_id="pkg:../ns/Env-v0", run_dir=None)
    assert [path.parent.name.split("__")[0] for path in Path("runs").glob("*/args.json")] == ["pkg_ns_Env-v0"] * 2


@each(ALL_RL)
def test_starting_from_another_run(script):
    train(script, "source")
    train(script, init_from="source", seed=2, policy_lr=1e-12, q_lr=1e-12)
    new, old = checkpoint()["agent"], checkpoint("source")["agent"]
    weights = [name for name in old if name.startswith(("actor.", "critic"))]
    weights = [name for name in weights if not name.endswith((".mean", ".variance"))]  # batch norm's move at any rate
    torch.testing.assert_close([new[name] for name in weights], [old[name] for name in weights])
    assert checkpoint()["normalizer"]["count"] == 2 * checkpoint("source")["normalizer"]["count"]
    with pytest.raises(script.RunError, match="--hidden"):
        train(script, "other", init_from="source", hidden=8)
    assert not Path("other").exists()


def test_starting_from_another_run_keeps_the_given_temperature():
    train(sac_v2, "source")
    train(sac_v2, init_from="source", alpha=0.25, autotune=False)
    assert checkpoint()["agent"]["log_alpha"].exp() == 0.25


def process_state():
    return (
        list(sys.path),
        torch.get_num_threads(),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch._dynamo.config.trace_autograd_ops,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


def test_the_callers_process_is_left_as_it_was(no_code_generation):
    compiled = []
    mine = torch._dynamo.optimize(lambda graph, inputs: compiled.append(1) or graph)(lambda x: x + 1)
    mine(torch.ones(1))
    before = process_state()
    train(sac_v2, hidden=256, threads=3, compile=True, total_timesteps=12, eval_every=5)
    mine(torch.ones(1))
    assert process_state() == before and compiled == [1]


@pytest.mark.parametrize("rounds", [False, True])
def test_default_flags_use_one_thread_and_exact_products(rounds, monkeypatch):
    def look(_):
        x = torch.randn(256, 256)
        seen.append(((x @ x - x.double() @ x.double()).abs().max(), torch.get_num_threads()))

    def product_with_amx(a, b):
        rounding = torch.backends.mkldnn.matmul.fp32_precision == "bf16" and a.dtype == torch.float
        return torch.mm(a.bfloat16(), b.bfloat16()).float() if rounding else torch.mm(a, b)

    seen = []
    if rounds:
        monkeypatch.setattr(torch.Tensor, "__matmul__", product_with_amx)
    train_toy(sac_v2, at(5, look), hidden=256, batch_size=256, total_timesteps=5)
    assert seen[0][0] < 1e-3 and seen[0][1] == 1


def test_training_outside_the_main_thread():
    thread = threading.Thread(target=train, args=[sac_v2])
    thread.start()
    thread.join()
    assert json.loads(Path("run/result.json").read_bytes())["steps"] == 40


@each(ALL_RL)
def test_env_kwargs_may_be_a_dict(script):
    assert train(script, env_kwargs={"max_episode_steps": 10}) == train(script)
    assert max(metric("charts/episodic_length")) <= 10


def test_the_users_own_files_are_untouched():
    Path("lock").write_text("mine")
    train(sac_v2, ".")
    assert Path("lock").read_text() == "mine"
    for name in "args.json", "metrics.csv", "best.pt", "result.json":
        Path(name[:4]).mkdir()
        Path(name[:4], name).write_text("{}")
        with pytest.raises(sac_v2.RunError):
            train(sac_v2, name[:4])
        assert snapshot(name[:4]) == {name: b"{}"}
