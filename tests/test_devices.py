"""The compiled path, and CUDA. The CUDA tests skip without a GPU."""

import copy
import shutil

import numpy as np
import pytest
import torch
from helpers import ALL_RL, Toy, each, tiny, train_toy
from test_updates import example

from algos import sac_v2, siamese

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def check_compiled(script, device):
    agent, batch = example(script)
    eager, batch = copy.deepcopy(agent.to(device)), [x.to(device) for x in batch]
    agent.gradients = script.accelerate(agent.gradients, script.Args(compile=True))
    for seed in range(3):
        for each_agent in agent, eager:
            torch.manual_seed(seed)
            each_agent.update(*batch)
        for weight, expected in zip(agent.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(weight.grad, expected.grad, rtol=1e-3, atol=1e-5)


@each(ALL_RL)
def test_update_traces_as_one_graph_and_agrees(script, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda fn, **options: compile_with(fn, backend="aot_eager", **options))
    check_compiled(script, "cpu")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_generated_code_agrees(device):
    with torch._inductor.config.patch(fallback_random=True):  # the same noise as eager
        check_compiled(sac_v2, device)


@cuda
@each(ALL_RL)
def test_a_run_moves_between_devices(script):
    for total, device in (30, "cuda"), (60, "cpu"), (90, "cuda:0"):
        assert train_toy(script, total_timesteps=total, device=device)["steps"] == total
    assert not any(weight.is_cuda for weight in torch.load("run/policy.pt").values())
    assert script.load_policy("run", env := Toy(script))(env.reset()[0]) in env.action_space


@cuda
@pytest.mark.parametrize("shape", [(5,), (6, 3), (16, 16)])
def test_siamese_moves_between_devices(shape):
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(90, *shape)), y=np.arange(90) % 30)
    for steps, device in (3, "cuda"), (6, "cpu"), (9, "cuda"):
        assert siamese.train(tiny(siamese, data="data.npz", steps=steps, device=device))["steps"] == steps
