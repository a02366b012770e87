"""Eager, compiled and graphed updates agree, and runs move between devices. The CUDA tests skip without a GPU."""

import copy
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ALL_RL, Toy, each, same_weights, tiny, train_toy
from test_updates import example
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algos import ac, ddpg, sac_v1, sac_v2, siamese, soft_q

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
every_update = pytest.mark.parametrize(
    "script, settings",
    [(ac, {}), (ddpg, dict(noise="ou")), (ddpg, dict(obs=[2, 16, 16])), (sac_v1, {}), (sac_v2, {})]
    + [
        (soft_q, dict(target_network_frequency=2, **x)) for x in ({}, dict(discrete=True), dict(discrete=True, alpha=0))
    ],
    ids=["ac", "ddpg", "pixels", "sac_v1", "sac_v2", "soft_q", "discrete", "dqn"],
)


@pytest.fixture
def no_code_generation(monkeypatch):
    """Trace as --compile does, with its guards, but run the graph without Inductor, which takes 10 s or more."""

    def trace(fn, options, compile=torch.compile, **more):
        return compile(fn, backend="aot_eager", options={"guard_filter_fn": options["guard_filter_fn"]}, **more)

    monkeypatch.setattr(torch, "compile", trace)


def check_agreement(script, settings, device, **flags):
    agent, batch = example(script, q_lr=1e-3, policy_lr=1e-3, **settings)
    eager, batch = copy.deepcopy(agent.to(device)), [x.to(device) for x in batch]
    accelerate = partial(script.accelerate, args=script.Args(**flags), device=torch.device(device))
    agent.act, agent.update = accelerate(agent.act), accelerate(agent.update)
    for seed in range(6):  # a CUDA graph is recorded on the second call, and replayed from the third
        outcomes, batch = [], [x.roll(1, 0) for x in batch[:2]] + batch[2:]
        for one in agent, eager:
            torch.manual_seed(seed)
            if script is ac:
                one.anneal(seed / 6)
            action = one.act(batch[0].clone() if script is ac else batch[0][0].clone()).cpu()
            logs = {name: x.cpu() for name, x in one.update(*batch).items()}
            outcomes.append((action, logs, one.state_dict()))
        torch.testing.assert_close(*outcomes, rtol=2e-3, atol=1e-4)


@every_update
def test_update_traces_as_one_graph_and_agrees(script, settings, no_code_generation):
    check_agreement(script, settings, "cpu", compile=True)


@compiler
def test_generated_code_agrees(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: (7 * x.detach()).sin())  # torch 2.11 may swap two real draws
    check_agreement(sac_v2, {}, "cpu", compile=True)


@cuda
@every_update
@pytest.mark.parametrize("flag", ["compile", "cuda_graph"])
def test_compiled_and_graphed_updates_agree_on_cuda(script, settings, flag, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch._inductor.config.triton, "cudagraph_or_error", True)  # never fall back in silence
    check_agreement(script, settings, "cuda", **{flag: True})


def test_a_compiled_update_notices_a_changed_setting(no_code_generation):
    agent, batch = example(ddpg)
    update = ddpg.accelerate(agent.update, ddpg.Args(compile=True), torch.device("cpu"))
    update(*batch)
    agent.config.tau = 1.0
    update(*batch)
    torch.testing.assert_close(agent.target_critic.state_dict(), agent.critic.state_dict())


@compiler
def test_a_compiled_run_continues_exactly():
    train_toy(ddpg, compile=True, total_timesteps=30, run_dir="whole")
    for total in 21, 30:
        train_toy(ddpg, compile=True, total_timesteps=total)
    assert same_weights("whole", "run")


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        on_meta = "_fused_adam" in str(op) and args[0][0].is_meta  # it has no kernel there
        result = None if on_meta else op(*args, **kwargs or {})
        self.calls.append((op, [x for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)]))
        return result


@every_update
def test_update_reads_nothing_back_and_leaves_no_tensor_on_the_cpu(script, settings, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # move in place, as to a GPU
    agent, batch = example(script, **settings)
    agent, batch = agent.to("meta"), [x.to("meta") for x in batch]  # reading a value from this device raises
    with Spy() as spy:
        agent.update(*batch)
    assert spy.calls and all(x.is_meta for _, tensors in spy.calls for x in tensors)


def test_bf16_rounds_only_the_wide_products():
    agent, batch = example(sac_v2, hidden=128, q_lr=1e-4)
    exact = copy.deepcopy(agent)
    torch.manual_seed(0)
    with sac_v2.Layers(bf16=True), Spy() as spy:
        logs = agent.update(*batch)
    torch.manual_seed(0)
    torch.testing.assert_close(logs, exact.update(*batch), rtol=0.02, atol=0.02)
    products = [tensors for op, tensors in spy.calls if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)]
    wide = {(any(x.shape[-2:] == (128, 128) for x in xs), xs[0].dtype) for xs in products}
    assert wide == {(True, torch.bfloat16), (False, torch.float32)}


@pytest.mark.parametrize("native", [True, False])
def test_bf16_needs_the_hardware(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch, "compile", lambda fn, **options: fn)
    layer, x = torch.nn.Linear(128, 128), torch.randn(4, 128)
    y = sac_v2.accelerate(layer, sac_v2.Args(bf16=True), torch.device("cpu"))(x)
    assert ((y - layer(x)).abs().max() > 1e-4) == native


def test_a_cuda_graph_needs_a_gpu():
    with pytest.raises(sac_v2.RunError, match="needs a GPU"):
        train_toy(sac_v2, cuda_graph=True)


@cuda
@each(ALL_RL)
def test_a_graphed_run_trains(script):
    assert train_toy(script, device="cuda", cuda_graph=True, total_timesteps=1200)["steps"] == 1200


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
