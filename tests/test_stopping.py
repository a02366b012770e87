"""However a run stops, it is saved, and nothing good is overwritten."""

import errno
import math
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import (
    ALL_RL,
    OFF_POLICY,
    at,
    checkpoint,
    command,
    each,
    metric,
    rows,
    same_weights,
    snapshot,
    tiny,
    train,
    train_toy,
    transitions,
)

from algos import ac, sac_v2

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"]


@pytest.fixture(autouse=True)
def not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def press(*_):
    signal.raise_signal(signal.SIGINT)


def logged_step():
    path = Path("run/metrics.csv")
    whole_rows = path.read_text().split("\n")[1:-1] if path.exists() else []
    return int(whole_rows[-1].split(",")[0]) if whole_rows else 0


def wait_for_step(step, is_alive):
    while logged_step() < step:
        assert is_alive()
        time.sleep(0.005)


@each(ALL_RL)
@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_saves_at_once(script, name, capsys):
    number = getattr(signal, name)
    with pytest.raises(SystemExit) as stop:
        train_toy(script, at(15, lambda _: signal.raise_signal(number)))
    assert stop.value.code == 128 + number and "--run-dir run" in capsys.readouterr().out
    assert checkpoint()["step"] == (28 if script is ac else 14)
    assert train_toy(script)["steps"] == 40
    if script is not ac:  # no transition spans the break
        s, _, _, next_s, _ = transitions()
        assert torch.equal(next_s, s + 1) and s[12:16].tolist() == [0, 1, 0, 1]


@each(ALL_RL)
def test_a_signal_that_is_swallowed_still_stops_the_run(script):
    def swallow(_):
        with suppress(SystemExit):  # as the checks of compiled code do
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        train_toy(script, at(15, swallow))
    assert stop.value.code == 128 + signal.SIGTERM and checkpoint()["step"] == (30 if script is ac else 15)
    assert train_toy(script)["steps"] == 40


def test_nohup_is_respected():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert train_toy(sac_v2, at(15, lambda _: signal.raise_signal(signal.SIGHUP)))["steps"] == 40


@each(ALL_RL)
def test_an_error_of_the_environment_passes_through_and_loses_nothing(script):
    with pytest.raises(ZeroDivisionError):
        train_toy(script, at(15, lambda _: 1 / 0))
    assert checkpoint()["step"] == (28 if script is ac else 14)
    assert train_toy(script)["steps"] == 40


def test_ctrl_c_that_also_kills_the_simulator():
    def press_and_break(_):
        try:
            press()
        finally:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        train_toy(sac_v2, at(15, press_and_break))
    assert checkpoint()["step"] == 14


@pytest.mark.parametrize("first", [press, lambda _: 1 / 0])
def test_more_presses_do_not_spoil_the_save(first, monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *x, save=torch.save: press() or save(*x))
    with pytest.raises((SystemExit, ZeroDivisionError)):
        train_toy(sac_v2, at(15, first))
    assert checkpoint()["step"] == 14 and Path("run/policy.pt").exists()


def test_ctrl_c_during_a_routine_save(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda *x, save=torch.save: press() or save(*x))
    with pytest.raises(SystemExit):
        train_toy(sac_v2, checkpoint_every=12)
    assert checkpoint()["step"] == 12 and not list(Path("run").glob("*.tmp"))


@pytest.mark.parametrize("every, step", [(20, 20), (0, 40)])
def test_ctrl_c_during_an_evaluation_is_answered_at_once(every, step, monkeypatch):
    calls = []
    monkeypatch.setattr(sac_v2.Actor, "forward", lambda self, s: calls.append(1) or press())
    with pytest.raises(SystemExit):
        train_toy(sac_v2, eval_every=every)
    assert calls == [1] and checkpoint()["step"] == step


def test_ctrl_c_while_compiling(monkeypatch):
    def compile_slowly(fn, options, compile=torch.compile, **more):
        return compile(fn, backend=press, **more)

    monkeypatch.setattr(torch, "compile", compile_slowly)
    with pytest.raises(SystemExit):
        train_toy(sac_v2, compile=True)
    assert checkpoint()["step"] == 10


@pytest.mark.parametrize("stopped", [False, True])
def test_a_dead_pipe_stops_neither_training_nor_saving(stopped):
    words = command(sac_v2, total_timesteps=10**6 if stopped else 300)
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        if stopped:
            wait_for_step(100, lambda: process.poll() is None)
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == b""
    assert process.returncode == (130 if stopped else 0) and checkpoint()["step"] >= 100


@each(OFF_POLICY)
def test_twenty_kills_change_nothing(script):
    settings = dict(total_timesteps=1_000, checkpoint_every=20, eval_every=50)
    settings["env_kwargs"] = '{"max_episode_steps": 15}'
    script.train(tiny(script, run_dir="unbroken", **settings))
    context = multiprocessing.get_context("forkserver")  # so that twenty starts import torch once
    context.set_forkserver_preload(["torch._dynamo", "gymnasium", "tyro"])
    for step in range(100, 700, 30):
        process = context.Process(target=script.train, args=[tiny(script, **settings)])
        process.start()
        wait_for_step(step, process.is_alive)
        time.sleep(random.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and step - 45 <= checkpoint()["step"] < 1_000  # it landed in mid-run
    script.train(tiny(script, **settings))
    assert same_weights("run", "unbroken") and rows() == rows("unbroken")
    torch.testing.assert_close(*map(torch.load, ["run/best.pt", "unbroken/best.pt"]))


@each(ALL_RL)
def test_a_full_disk_keeps_the_last_checkpoint(script):
    import resource

    train(script)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))  # a write fails as on a full disk
    try:
        with pytest.raises(script.RunError, match="run/checkpoint.pt: File too large"):
            train(script, total_timesteps=80)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("run").glob("*.tmp"))
    assert checkpoint()["step"] == 40 and train(script, total_timesteps=80)["steps"] == 80


def test_a_read_only_folder(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(sac_v2.RunError, match="cannot write run: Read-only"):
        train(sac_v2)


@each(ALL_RL)
@pytest.mark.parametrize("index, value", [(0, [math.nan]), (0, [math.inf]), (1, math.nan), (1, -math.inf)])
def test_bad_numbers_from_the_environment_stop_the_run(script, index, value):
    with pytest.raises(script.RunError, match=f"gave an? {['observation', 'reward'][index]}"):
        train_toy(script, at(2, lambda outcome: outcome.__setitem__(index, value)))


@each(ALL_RL)
@pytest.mark.parametrize("total", [42, 3000])
def test_divergence_keeps_the_last_checkpoint(script, total, monkeypatch):
    def poison(agent, *batch):
        logs = update(agent, *batch)
        list(agent.parameters())[-1].data.fill_(math.nan)
        return logs

    train(script)
    before, update = snapshot(), script.Agent.update
    monkeypatch.setattr(script.Agent, "update", poison)
    with pytest.raises(script.RunError, match="diverged"):
        train(script, total_timesteps=total)
    assert all(snapshot()[name] == before[name] for name in ("checkpoint.pt", "policy.pt"))
    assert sum(metric("charts/episodic_length")) <= script.LOG_EVERY
