"""Eager, compiled and graphed updates agree, and runs move between devices. The CUDA tests skip without a GPU."""

import copy
import shutil

import pytest
import torch
from helpers import ALL_RL, Toy, checkpoint, command, each, same_weights, shell, train_toy
from test_updates import B, example
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algos import ac, ddpg, sac_plus, sac_v1, sac_v2, soft_q

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
every_update = pytest.mark.parametrize(
    "script, settings",
    [(ac, {}), (ddpg, dict(noise="ou")), (ddpg, dict(obs=[2, 16, 16])), (sac_v1, {}), (sac_v2, {}), (sac_plus, {})]
    + [
        (soft_q, dict(target_network_frequency=2, **x)) for x in ({}, dict(discrete=True), dict(discrete=True, alpha=0))
    ],
    ids=["ac", "ddpg", "pixels", "sac_v1", "sac_v2", "sac_plus", "soft_q", "discrete", "dqn"],
)


@pytest.fixture(autouse=True)
def tracing_backward():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


def check_agreement(script, settings, device, **flags):
    agent, batch = example(script, q_lr=1e-3, policy_lr=1e-3, **settings)
    if script is sac_plus:  # under batch norm some gradients are 0, and Adam would magnify their rounding
        agent.critic_optimizer.param_groups[0]["eps"] = 1e-5
    eager, batch = copy.deepcopy(agent.to(device)), [x.to(device) for x in batch]
    script.accelerate(agent, script.Args(**flags), device)
    for seed in range(6):  # a CUDA graph is recorded on the second call, and replayed from the third
        outcomes, batch = [], [x.roll(1, 0) for x in batch[:2]] + batch[2:]
        for one in agent, eager:
            torch.manual_seed(seed)
            if script is ac:
                one.anneal(seed / 6)
            action = one.act(batch[0].clone() if script is ac else batch[0][0].clone()).cpu()
            logs = {name: x.detach().cpu() for name, x in one.update(*batch).items()}
            outcomes.append((action, logs, one.state_dict()))
        torch.testing.assert_close(*outcomes, rtol=2e-3, atol=1e-4)


@every_update
def test_each_method_traces_as_one_graph_and_agrees(script, settings, no_code_generation):
    torch._dynamo.utils.counters.clear()
    check_agreement(script, settings, "cpu", compile=True)
    assert not torch._dynamo.utils.counters["graph_break"]
    assert 2 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 7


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
    ddpg.accelerate(agent, ddpg.Args(compile=True), "cpu")
    agent.update(*batch)
    agent.args.gamma = 0.0
    expected = (agent.critic(*batch[:2]) - batch[2]).square().mean()
    torch.testing.assert_close(agent.update(*batch)["qf1_loss"], expected)


def test_a_missing_compiler_gets_one_line_and_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    [line] = shell(command(sac_v2, compile=True)).stderr.splitlines()
    assert "need a C++ compiler" in line and checkpoint()["step"] == 10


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
        result = op(*args, **kwargs or {})
        self.calls.append((op, [x for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)]))
        return result


@every_update
def test_losses_read_nothing_back_and_leave_no_tensor_on_the_cpu(script, settings, monkeypatch):
    for optimizer in torch.optim.AdamW, torch.optim.Adam:
        monkeypatch.setattr(optimizer, "step", lambda self: None)  # it has no kernel there
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # move in place, as to a GPU
    agent, batch = example(script, **settings)
    agent, batch = (agent.to("meta"), [x.to("meta") for x in batch])  # reading a value from this device raises
    with Spy() as spy:
        agent.update(*batch)
    assert spy.calls and all(x.is_meta for _, tensors in spy.calls for x in tensors)


def test_bf16_rounds_only_the_wide_products():
    agent, batch = example(sac_v2, hidden=128, q_lr=1e-4)
    exact = copy.deepcopy(agent)
    torch.manual_seed(0)
    with sac_v2.FastLayers(bf16=True), Spy() as spy:
        logs = agent.update(*batch)
    torch.manual_seed(0)
    torch.testing.assert_close(logs, exact.update(*batch), rtol=0.02, atol=0.02)
    products = [xs for op, xs in spy.calls if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)]
    assert {xs[0].dtype for xs in products if xs[-1].shape[-2:] == (B, 128)} >= {torch.bfloat16}
    assert {xs[0].dtype for xs in products if xs[-1].shape[-2:] == (B, 4)} == {torch.float32}  # μ, σ
    assert all(weight.dtype == torch.float32 for weight in agent.parameters())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("native", [True, False])
def test_bf16_needs_the_hardware(device, native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0) if native else (7, 5))
    monkeypatch.setattr(torch, "compile", lambda fn, **options: fn)
    agent, x = sac_v2.Agent(1, 1, sac_v2.Args()), torch.randn(4, 128)
    agent.act = (layer := torch.nn.Linear(128, 128)).forward
    sac_v2.accelerate(agent, sac_v2.Args(bf16=True), device)
    assert ((agent.act(x) - layer(x)).abs().max() > 1e-4) == native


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
